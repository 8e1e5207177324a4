"""Arrow columns, read through their offsets. Arrow is used only once the caller has imported it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._nesting.containers import is_from
from .._nesting.origins import Origin, check_same

if TYPE_CHECKING:
    import pyarrow

    Column: TypeAlias = pyarrow.Array | pyarrow.ChunkedArray

_LISTS = ("ListType", "LargeListType", "FixedSizeListType", "ListViewType", "LargeListViewType")


def is_column(value: object) -> bool:
    return is_from("pyarrow", value, "Array", "ChunkedArray")


def is_arrow(value: object) -> bool:
    return is_from("pyarrow", value, "Array", "ChunkedArray", "Scalar")


def unwrapped(value: Any) -> Any:
    """Return a Hugging Face `Column` as Arrow, or in the format that it has, and all else as it is."""
    if not is_from("datasets", value, "Column"):
        return value
    source = value.source
    if is_from("datasets", source, "Dataset"):
        return value[:] if source.format["type"] else source.with_format("arrow")[value.column_name]
    structs = unwrapped(source)
    if not is_column(structs):
        return [member[value.column_name] for member in source]
    return importlib.import_module("pyarrow.compute").struct_field(structs, [value.column_name])


def read(value: Any, name: str) -> Any:
    """Return a column or a scalar as NumPy. Arrow's own conversions round integers beside a null."""
    if is_column(value):
        return rows_of_column(value, Origin.of(name))
    return rows_of_column(sys.modules["pyarrow"].repeat(value, 1), Origin(lambda _: name))[0]


def without_arrow(values: Sequence[Any], origin: Origin) -> list[Any]:
    return [read(one, origin.name(index)) if is_arrow(one) else one for index, one in enumerate(values)]


def checked(column: Column, origin: Origin) -> Column:
    """Refuse a null, and return the column's values without an extension type or a dictionary around them."""
    arrow, kind = sys.modules["pyarrow"], column.type
    if isinstance(kind, arrow.BaseExtensionType):
        column = column.cast(kind.storage_type)
    if isinstance(column.type, arrow.DictionaryType):
        values = arrow.large_string() if "string" in str(column.type) else column.type.value_type
        column = column.cast(arrow.dictionary(arrow.int64(), values)).cast(values)  # It cannot index views.
    if column.null_count:
        raise null_error(origin.name(int(np.argmax(np.asarray(column.is_null())))))
    if is_from("pyarrow", kind, "FixedShapeTensorType"):  # It becomes lists, one level for each axis.
        tensors = rows_of_column(column, origin).reshape(-1, *kind.shape)
        tensors = tensors.transpose(0, *np.add(kind.permutation or range(len(kind.shape)), 1))
        column = arrow.array(tensors.ravel())
        for size in reversed(tensors.shape[1:]):
            column = arrow.FixedSizeListArray.from_arrays(column, size)
    return column


def null_error(label: str) -> ValueError:
    return ValueError(f"{label} is null. Fill the nulls in, or filter them out.")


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
    if types.is_nested(column.type):
        raise TypeError(f"{origin.name(0)} is of Arrow type {column.type}. {origin.type_remedy}")
    if types.is_null(column.type):  # The members of lists that are all empty.
        return np.empty(0, np.int64)
    return np.asarray(column).astype(str) if "string" in str(column.type) else np.asarray(column)


def as_list_or_array(column: Column, origin: Origin) -> list[Any] | np.ndarray:
    """Return what a column stands for when it is one member of a Python list."""
    column = checked(column, origin)
    if _holds_lists(column):
        return [member.values for member in column]
    rows = rows_of_column(column, origin)
    return rows.tolist() if rows.dtype.kind == "U" or not rows.size else rows


def _holds_lists(column: Column) -> bool:
    return type(column.type).__name__ in _LISTS
