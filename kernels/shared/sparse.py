"""Finding things in the sorted `columns` of a sparse matrix, and in a small hash table of one call."""

from __future__ import annotations

import numpy as np

from . import shared
from .philox import HALF, LOW
from .tree import Pointer

EMPTY = -1  # A cell of a hash table that holds nothing.

_GOLDEN = np.uint64(0x9E3779B9)  # 2**32 over the golden ratio, which spreads runs of keys evenly.


@shared
def lower_bound(columns: Pointer, start: int, stop: int, item: int) -> int:
    """Return the first position from `start` whose column is at least `item`, or else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        if columns[middle] < item:
            start = middle + 1
        else:
            stop = middle
    return start


@shared
def find(columns: Pointer, start: int, stop: int, item: int) -> int:
    """Return the position of `item` from `start` up to `stop`, or -1."""
    position = lower_bound(columns, start, stop, item)
    return position if position < stop and columns[position] == item else -1


@shared
def gallop(columns: Pointer, start: int, stop: int, item: int) -> int:
    """`lower_bound`, in a time that depends only on how far from `start` the answer is."""
    step = 1
    while start + step <= stop and columns[start + step - 1] < item:
        start += step
        step *= 2
    return lower_bound(columns, start, min(start + step - 1, stop), item)


@shared
def hashed(key: int, size: int) -> int:
    """Return a number below `size`, which has at most 32 bits."""
    return np.int64((((np.uint64(key) * _GOLDEN) & LOW) * np.uint64(size)) >> HALF)  # type: ignore[return-value]


@shared
def clear(cells: Pointer, size: int) -> None:
    for cell in range(size):
        cells[cell] = EMPTY


@shared
def cell_of(cells: Pointer, size: int, key: int) -> int:
    """Return the cell whose upper half is `key`, or else the empty one where it belongs."""
    cell = hashed(key, size)
    while cells[cell] != EMPTY and cells[cell] >> 32 != key:
        cell = cell + 1 if cell + 1 < size else 0
    return cell
