"""A column: one field on its way into a ring or out of it. Kernels take an int64 array of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from . import shared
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


COLUMN_WORDS = len(Column._fields)
AT, STRIDE, SIZE, START, STEP, NARROW, FIRST, ENTRIES, AFTER, KEPT, FLAG, UNIT, INFINITY = range(COLUMN_WORDS)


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
def are_equal_floats(column: Pointer, one: Pointer, other: Pointer) -> bool:
    """Whether two floats of a column whose bytes differ are both zero, or both NaN."""
    first, second = _magnitude(one, column[UNIT]), _magnitude(other, column[UNIT])
    return first | second == 0 or min(first, second) > column[INFINITY]
