"""A column: one field on its way into a ring or out of it. Kernels take an int64 array of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from . import shared
from .power import float_of
from .tree import Pointer


class Column(NamedTuple):
    """Offsets and sizes are in bytes. The columns that are stored come first, and a step's `done` last."""

    at: int  # Where the ring has the field of slot 0.
    stride: int  # From one slot to the next. It is 0 for `final` and `done`, which have no place there.
    size: int
    start: int = 0  # Where the values outside the ring begin.
    step: int = 0  # From one new value to the next. Gathered values are contiguous.
    narrow: int = 0  # 1 if new values come as float64, and are stored as float32.
    first: int = 0  # The first slot that it is gathered from, or which array has its new values on a GPU.
    entries: int = 0  # How many slots it is gathered from.
    after: int = 0  # The words from here to the column of the same field in `final`, or 0 if it has none.
    kept: int = 0  # Where an environment's row of `finals` has the field.
    flag: int = 0  # Where that row says whether it has it.
    unit: int = 0  # The size of one float in it, or 0 if it has none.
    infinity: int = 0  # The bits of such a float's infinity.
    loose: int = 0  # 1 if a step may differ from its `final` by rounding.


COLUMN_WORDS = len(Column._fields)
AT, STRIDE, SIZE, START, STEP, NARROW, FIRST, ENTRIES = range(8)
AFTER, KEPT, FLAG, UNIT, INFINITY, LOOSE = range(8, COLUMN_WORDS)

_ROUNDING = 1e-5  # Of a number, or of 1 if that is larger.


def as_words(columns: Iterable[Column]) -> np.ndarray:
    return np.array(list(columns), np.int64).reshape(-1, COLUMN_WORDS)


@shared
def _magnitude(values: Pointer, unit: int) -> int:
    """Return the bits of a little-endian float, without its sign."""
    bits = np.int64(values[unit - 1]) & 0x7F
    for k in range(unit - 2, -1, -1):
        bits = bits << 8 | np.int64(values[k])
    return int(bits)


@shared
def _finite_value(values: Pointer, unit: int, infinity: int) -> float:
    bits, whole = _magnitude(values, unit), infinity & -infinity  # `whole` is the exponent's lowest bit.
    exponent, bias = bits // whole, infinity // whole >> 1
    size = (bits % whole / whole + min(exponent, 1)) * float_of(1023 + max(exponent, 1) - bias << 52)
    return -size if values[unit - 1] & 0x80 else size


@shared
def are_equal_floats(column: Pointer, one: Pointer, other: Pointer) -> bool:
    """Whether two floats of a column whose bytes differ are both zero, both NaN, or close enough."""
    unit, infinity = column[UNIT], column[INFINITY]
    first, second = _magnitude(one, unit), _magnitude(other, unit)
    if column[LOOSE] and max(first, second) < infinity:
        x, y = _finite_value(one, unit, infinity), _finite_value(other, unit, infinity)
        return abs(x - y) <= max(_ROUNDING, 2 / (infinity & -infinity)) * max(abs(x), 1.0)
    return first | second == 0 or min(first, second) > infinity
