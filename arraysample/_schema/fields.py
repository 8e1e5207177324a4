"""A field: one leaf of a buffer's items, as a column of rows of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.casts import changed
from .._arrays.dtypes import is_extension, is_numeric
from .._checks.inputs import first_of

# A field of more bytes than this lies apart from the smaller ones, so that reading those stays cheap.
_WIDE = 512

# The axes before each field's own. None in the first place stands for any length.
Leading = tuple[int | None, ...]


class Varying(NamedTuple):
    """Values whose size varies. They lie in the heap, and their field holds a reference to each."""

    form: str  # "ragged", "str", "bytes", or "array" for one of fixed shape that is compressed.
    shape: tuple[int, ...]  # Of the array, or of one row of a ragged one.
    dtype: np.dtype
    compressed: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


# A reference is where a value starts in the heap, its size, and the checksum of a compressed one.
REFERENCE = (3,), np.dtype(np.int64)


class Field(NamedTuple):
    """`lay_out` fills in what follows `varying`. Offsets and sizes are in bytes."""

    name: str  # As the user would spell it: item["obs"].
    shape: tuple[int, ...]
    dtype: np.dtype
    labels: tuple[str, ...] = ()  # Those of its last axis, if the first item had a frame there.
    varying: Varying | None = None
    number: int = 0  # Its place among the item's fields.
    size: int = 0
    offset: int = 0  # Where a packed row has it. That is one item's fields, side by side.
    at: int = 0  # Where a ring has the field of slot 0.
    stride: int = 0  # From one slot of a ring to the next; 0 for values that are not stored as they come.

    def packed(self, width: int) -> Field:
        """Return the field as it lies in packed rows that are `width` apart."""
        return self._replace(at=self.offset, stride=width)

    def as_stored(self) -> Field:
        """Return the field as states hold it: as bytes, if its dtype is one that not all frameworks have."""
        if is_numeric(self.dtype) and not is_extension(self.dtype):
            return self
        return self._replace(shape=(*self.shape, self.dtype.itemsize), dtype=np.dtype(np.uint8))

    def within(self, rows: Any, leading: tuple[int, ...], view: Callable[..., Any] = np.ndarray) -> Any:
        """Return the field in the first slots of `rows` as a strided array. `view` is the backend's."""
        strides = [
            math.prod(shape[axis + 1 :]) * unit
            for shape, unit in ((leading, self.stride), (self.shape, self.dtype.itemsize))
            for axis in range(len(shape))
        ]
        return view(leading + self.shape, self.dtype, rows, 0 if 0 in leading else self.at, tuple(strides))

    def survival_error(self, label: str, value: Any) -> ValueError:
        if self.number == DONE.number:
            return ValueError(f"{label} is {value}; done must be true or false.")
        return ValueError(
            f"{label} is {value}, which would not survive in the field's dtype, {self.dtype}. The first item "
            "fixed that dtype; choose another with dtypes= when you build the buffer."
        )

    def cast(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in the field's dtype, or refuse one that would not survive."""
        dtype = self.dtype
        if values.dtype == dtype:
            return values
        if values.size and values.dtype != object and is_numeric(dtype) and not is_numeric(values.dtype):
            # No entry is named, since in a list one string turns the numbers beside it into strings too.
            raise ValueError(f"{self.name} holds text or dates ({values.dtype}). Put numbers in their place.")
        lost = changed(values, dtype)
        if lost.any():
            raise self.survival_error(*first_of(lost, values, self.name))
        with np.errstate(all="ignore"):
            return (values.real if values.dtype.kind == "c" and dtype.kind != "c" else values).astype(
                dtype, "C"
            )


DONE = Field("done", (), np.dtype(bool), number=-1, size=1)  # A step's flag comes in with its fields.


def lay_out(fields: Sequence[Field], slots: int) -> tuple[list[Field], int]:
    """Return the fields with their places in a ring of `slots`, and the width of a packed row.

    A ring has a bank of `slots` rows for the small fields, then one for the wide fields. In a row, sizes
    with more factors of two come first, which aligns every field without gaps.
    """
    sizes = [math.prod(field.shape) * field.dtype.itemsize for field in fields]
    unit = max(8, *(math.gcd(field.dtype.itemsize, 16) for field in fields))
    order = sorted(range(len(fields)), key=lambda number: -math.gcd(sizes[number], 16))
    placed, start = list(fields), 0
    for wide in (False, True):
        bank = [number for number in order if (sizes[number] > _WIDE) == wide]
        stride, within = -(-sum(sizes[number] for number in bank) // unit) * unit, 0
        for number in bank:
            placed[number] = fields[number]._replace(
                number=number,
                size=sizes[number],
                offset=start + within,
                at=start * slots + within,
                stride=stride,
            )
            within += sizes[number]
        start += stride
    return placed, max(unit, start)


def pack_rows(fields: Sequence[Field], leaves: Sequence[np.ndarray], count: int, width: int) -> np.ndarray:
    """Return `count` packed rows, flat, that hold each leaf in its field."""
    rows = np.zeros(count * width, np.uint8)
    for field, values in zip(fields, leaves, strict=True):
        leading = values.shape[: values.ndim - len(field.shape)]
        field.packed(width).within(rows, leading)[...] = field.cast(values)
    return rows
