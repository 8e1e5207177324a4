"""The leaves of a buffer's items as columns of a row of bytes, and packing host values into rows."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dtypes import is_extension, is_inexact, is_numeric
from .._checks.inputs import first_of


class Field(NamedTuple):
    name: str  # As the user would spell it: item["obs"].
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # Bytes from the start of a row.
    size: int  # Bytes.


def lay_out(leaves: Sequence[tuple[str, tuple[int, ...], np.dtype]]) -> tuple[list[Field], int]:
    """Return the fields for (name, shape, dtype) triples, in their order, and the width of a row.

    In the row, sizes with more factors of two come first, which aligns every field without gaps.
    """
    sizes = [math.prod(shape) * dtype.itemsize for _, shape, dtype in leaves]
    offsets = [0] * len(leaves)
    end = 0
    for number in sorted(range(len(leaves)), key=lambda number: -math.gcd(sizes[number], 16)):
        offsets[number] = end
        end += sizes[number]
    unit = max(8, *(math.gcd(dtype.itemsize, 16) for _, _, dtype in leaves))
    fields = [Field(*leaf, offset, size) for leaf, offset, size in zip(leaves, offsets, sizes, strict=True)]
    return fields, max(unit, -(-end // unit) * unit)


def column(view: Callable[..., Any], rows: Any, field: Field, count: int, width: int) -> Any:
    """Return a field in the first `count` rows as a strided array. `view` is the backend's."""
    inner = [math.prod(field.shape[axis + 1 :]) * field.dtype.itemsize for axis in range(len(field.shape))]
    return view((count, *field.shape), field.dtype, rows, field.offset if count else 0, (width, *inner))


def as_stored(field: Field) -> Field:
    """Return the field as states hold it: as bytes, if its dtype is one that not all frameworks have."""
    if is_numeric(field.dtype) and not is_extension(field.dtype):
        return field
    return field._replace(shape=(*field.shape, field.dtype.itemsize), dtype=np.dtype(np.uint8))


# The flags of a trajectory's `add` are checked and packed like a field.
DONE = Field("done", (), np.dtype(bool), 0, 1)


def survival_error(label: str, value: Any, field: Field) -> ValueError:
    if field is DONE:
        return ValueError(f"{label} is {value}; done must be true or false.")
    return ValueError(
        f"{label} is {value}, which would not survive in the field's dtype, {field.dtype}. The first item "
        "fixed that dtype; choose another with dtypes= when you build the buffer."
    )


def _changed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return where a cast would do more to `values` than round them to a float."""
    if values.dtype == object:  # Integers that no dtype holds exactly.
        if not all(isinstance(value, (int, float)) and abs(value) < 1e308 for value in values.flat):
            return np.ones(values.shape, bool)
        if dtype.kind in "iu":
            return (values % 1 != 0) | (values < np.iinfo(dtype).min) | (values > np.iinfo(dtype).max)
        values = values.astype(np.float64)
    if not (is_numeric(dtype) and is_numeric(values.dtype)):
        if dtype.kind != values.dtype.kind:
            return np.ones(values.shape, bool)
        try:
            back = values.astype(dtype).astype(values.dtype)
        except OverflowError:  # A date beyond the field's range, which before NumPy 2.5 wraps around.
            return np.ones(values.shape, bool)
        return (back != values) & (values == values)  # NaT equals nothing.
    if values.dtype.kind == "c" and dtype.kind != "c":
        return (values.imag != 0) | _changed(values.real, dtype)
    if is_extension(values.dtype):
        values = values.astype(np.float32)
    cast = values.astype(dtype)
    if not is_inexact(dtype):
        return cast != values
    return (np.isinf(values) != np.isinf(cast)) | (np.isnan(values) != np.isnan(cast))


def pack_on_host(fields: Sequence[Field], leaves: Sequence[np.ndarray], count: int, width: int) -> np.ndarray:
    """Return `count` rows, flat, that hold each leaf in its field."""
    rows = np.zeros(count * width, np.uint8)
    for field, values in zip(fields, leaves, strict=True):
        target = column(np.ndarray, rows, field, count, width)
        if values.dtype == field.dtype:
            target[...] = values
            continue
        with np.errstate(all="ignore"):
            changed = np.asarray(_changed(values, field.dtype))
            if changed.any():
                raise survival_error(*first_of(changed, values, field.name), field)
            target[...] = values.real if values.dtype.kind == "c" and field.dtype.kind != "c" else values
    return rows


class RowPacker:
    """Packs one item whose leaves already match their fields, several times faster than `pack_on_host`."""

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        self._padding = bytes(width - sum(field.size for field in fields))
        order = sorted(range(len(fields)), key=lambda number: fields[number].offset)
        self._steps = [(n, fields[n].dtype, fields[n].shape, *_number_packer(fields[n])) for n in order]

    def pack(self, leaves: Sequence[Any]) -> np.ndarray | None:
        """Return the row, or None if any leaf needs a closer look."""
        parts = []
        try:
            for number, dtype, shape, number_types, pack_number in self._steps:
                leaf = leaves[number]
                cls = type(leaf)
                if cls in number_types:
                    parts.append(pack_number(leaf))
                elif (cls is np.ndarray or cls is dtype.type) and leaf.dtype is dtype and leaf.shape == shape:
                    parts.append(leaf.tobytes())
                else:
                    return None
        except (struct.error, OverflowError):
            return None
        parts.append(self._padding)
        return np.frombuffer(bytearray().join(parts), np.uint8)


def _number_packer(field: Field) -> tuple[tuple[type, ...], Any]:
    """Return the types of number that `struct` packs into this field or refuses, and its function."""
    kind, size = field.dtype.kind, field.dtype.itemsize
    if field.shape or is_extension(field.dtype) or kind not in "biuf" or size > 8:
        return (), None
    code = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": " efd"}[kind][size.bit_length() - 1]
    others = {"b": (), "f": (float, np.float64, int)}.get(kind, (int, np.int64))
    return (*others, field.dtype.type, bool), struct.Struct("=" + code).pack
