"""Fitting sequences into bins of one width, and copying their rows there."""

from __future__ import annotations

import numpy as np

from ..shared.signatures import Bytes, Ints, Ints32, Mutable
from ..shared.tree import Pointer
from .intrinsics import copy_bytes, shifted
from .jit import kernel, routine

# A piece is three numbers: its first flat row, its number of rows and its sequence.
START, LENGTH, OWNER, COLUMNS = range(4)
# An open bin is one integer: its free space above its number. So bins compare by space, and then by age.
_SHIFT = 32
_NUMBER = (1 << _SHIFT) - 1
_BYTES_PER_DRAW = 64  # Copying so many takes about as long as a draw.


@routine
def _push(heap: Pointer, size: int, key: int) -> None:
    """Add `key` to a max-heap that holds `size` keys."""
    at = size
    while at > 0 and heap[(at - 1) >> 1] < key:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = key


@routine
def _pop(heap: Pointer, size: int) -> int:
    """Remove and return the largest key of a max-heap, which then holds `size` keys."""
    largest, key, at, child = heap[0], heap[size], 0, 1
    while child < size:
        child += heap[child + 1] > heap[child]  # At worst that is `key` itself, which ends the descent.
        if heap[child] <= key:
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = key
    return largest


@kernel()
def cut(lengths: Ints, width: int, pieces: Mutable[Ints32]) -> None:
    """Cut sequences into full pieces and remainders."""
    at = start = 0
    for sequence in range(len(lengths)):
        end = start + lengths[sequence]
        while start < end:
            length = min(end - start, width)
            pieces[at + START], pieces[at + LENGTH], pieces[at + OWNER] = start, length, sequence
            start += length
            at += COLUMNS


@kernel()
def sort_by(keys: Ints32, pieces: Ints32, bounds: Mutable[Ints], result: Mutable[Ints32]) -> None:
    """Write the pieces to `result` by rising key, with ties in order, and each key's range to `bounds`.

    `bounds` is all zeros, and two longer than the largest key. Moving whole pieces reads memory in order,
    which sorting their indices and then gathering them would not.
    """
    for piece in range(len(keys)):
        bounds[keys[piece]] += 1
    for key in range(1, len(bounds)):
        bounds[key] += bounds[key - 1]
    for piece in range(len(keys) - 1, -1, -1):
        place = bounds[keys[piece]] = bounds[keys[piece]] - 1
        for column in range(COLUMNS):
            result[place * COLUMNS + column] = pieces[piece * COLUMNS + column]


@kernel("bins", scratch=lambda bins: [bins.size] * 2)
def best_fit(
    pieces: Ints32, width: int, bins: Mutable[Ints32], roomy: Mutable[Ints], tight: Mutable[Ints]
) -> int:
    """Put each piece in the fullest bin that has room, the oldest among equals, or else in a new one.

    The lengths fall, and are from 1 to `width`. Each piece's bin is written to `bins`, and the number of
    bins is returned.

    Bins too full for the current length wait in the heap `tight`. As the lengths fall they leave it, most
    space first, and each has less space than all that left before. So the bins with room form a stack,
    `roomy`, with the best on top, and no array as long as `width` is needed.
    """
    opened = stacked = waiting = 0
    for piece in range(len(bins)):
        needed = np.int64(pieces[piece * COLUMNS + LENGTH]) << _SHIFT
        while waiting and tight[0] >= needed:
            waiting -= 1
            roomy[stacked] = _pop(tight, waiting)
            stacked += 1
        if stacked:
            stacked -= 1
            key = roomy[stacked] - needed
        else:
            key = (width << _SHIFT | opened) - needed
            opened += 1
        bins[piece] = key & _NUMBER
        if key >= needed:
            roomy[stacked] = key
            stacked += 1
        elif key >> _SHIFT >= pieces[len(pieces) - COLUMNS + LENGTH]:  # Or not even the shortest fits.
            _push(tight, waiting, key)
            waiting += 1
    return opened


@kernel(lambda target: len(target) // _BYTES_PER_DRAW)
def copy_runs(source: Bytes, starts: Ints, sizes: Ints, places: Ints, target: Mutable[Bytes]) -> None:
    """Copy `sizes[i]` bytes from `starts[i]` in `source` to `places[i]` in `target`, for every i."""
    for run in range(len(sizes)):
        copy_bytes(shifted(target, places[run]), shifted(source, starts[run]), sizes[run])
