"""Arrow columns, read through their offsets. Arrow is used only once the caller has imported it."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .stacking import Origin, check_same

if TYPE_CHECKING:
    import pyarrow

    Column: TypeAlias = pyarrow.Array | pyarrow.ChunkedArray

_LISTS = ("ListType", "LargeListType", "FixedSizeListType", "ListViewType", "LargeListViewType")


def is_arrow_type(cls: type) -> bool:
    arrow = sys.modules.get("pyarrow")
    if arrow is None:
        return False
    # The classes are missing while another thread is still importing Arrow.
    return issubclass(cls, (getattr(arrow, "Array", ()), getattr(arrow, "ChunkedArray", ())))


def checked(column: Column, origin: Origin) -> Column:
    """Refuse a null, and return the column's values without an extension type or a dictionary around them."""
    arrow = sys.modules["pyarrow"]
    if isinstance(column.type, arrow.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    if isinstance(column.type, arrow.DictionaryType):
        column = column.cast(column.type.value_type)
    if column.null_count:
        index = int(np.argmax(np.asarray(column.is_null())))
        raise ValueError(f"{origin.name(index)} is null. Fill the nulls in, or filter them out.")
    return column


def opened(column: Column, origin: Origin) -> tuple[np.ndarray, Column]:
    """Return the length of each list in a column, and the column of all their members."""
    column = checked(column, origin)
    if not _holds_lists(column):
        if not len(column):  # The members of lists that are all empty have no type of their own.
            return np.empty(0, np.int64), column
        raise TypeError(f"{origin.name(0)} is of Arrow type {column.type}, where a list is needed.")
    compute = importlib.import_module("pyarrow.compute")
    return np.array(compute.list_value_length(column), np.int64), compute.list_flatten(column)


def rows_of_column(column: Column, origin: Origin) -> np.ndarray:
    """Return a column as NumPy, with its lists as further axes. It may be a read-only view."""
    column, types = checked(column, origin), sys.modules["pyarrow"].types
    if _holds_lists(column):
        lengths, members = opened(column, origin)
        if lengths.size and lengths.min() != lengths.max():
            check_same(lengths.tolist(), "length", origin)
        rows = rows_of_column(members, origin.inside(lengths))
        width = lengths[0] if lengths.size else getattr(column.type, "list_size", 0)
        return rows.reshape(len(lengths), width, *rows.shape[1:])
    if types.is_integer(column.type) or types.is_floating(column.type) or types.is_boolean(column.type):
        return np.asarray(column)
    if "string" in str(column.type).partition("<")[0]:
        return np.asarray(column).astype(str)
    if not len(column):
        return np.empty(0, np.int64)
    raise TypeError(f"{origin.name(0)} is of Arrow type {column.type}. {origin.type_remedy}")


def as_list_or_array(column: Column, origin: Origin) -> list[Any] | np.ndarray:
    """Return what a column stands for when it is one member of a Python list."""
    column = checked(column, origin)
    if _holds_lists(column):
        return [member.values for member in column]
    rows = rows_of_column(column, origin)
    return rows.tolist() if rows.dtype.kind == "U" or not rows.size else rows


def _holds_lists(column: Column) -> bool:
    return type(column.type).__name__ in _LISTS
