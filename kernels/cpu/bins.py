"""Fitting sequences into bins of one width, and copying their rows there."""

from __future__ import annotations

import numpy as np

from .intrinsics import begin_work, end_work
from .jit import kernel, routine

Array = np.ndarray

# A piece is a line of a table: its first flat row, its number of rows and its sequence.
START, LENGTH, OWNER, COLUMNS = range(4)
# An open bin is one integer: its free space above its number. So bins compare by space, and then by age.
_SHIFT = 32
_NUMBER = (1 << _SHIFT) - 1
_BYTES_PER_DRAW = 64  # Copying so many takes about as long as a draw, the unit of `begin_work`.


@routine
def _push(heap: Array, size: int, key: int) -> None:
    """Add `key` to a max-heap that holds `size` keys."""
    at = size
    while at > 0 and heap[(at - 1) >> 1] < key:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = key


@routine
def _pop(heap: Array, size: int) -> int:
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


@kernel
def cut(lengths: Array, width: int, pieces: Array) -> None:
    """Cut sequences into full pieces and remainders."""
    piece = start = 0
    for sequence in range(len(lengths)):
        end = start + lengths[sequence]
        while start < end:
            length = min(end - start, width)
            pieces[piece, START], pieces[piece, LENGTH], pieces[piece, OWNER] = start, length, sequence
            start += length
            piece += 1


@kernel
def sort_by(keys: Array, pieces: Array, bounds: Array, result: Array) -> None:
    """Write the pieces to `result` by rising key, with ties in order, and each key's range to `bounds`.

    `bounds` is all zeros, and two longer than the largest key. Moving whole pieces reads memory in order,
    which sorting their indices and then gathering them would not.
    """
    for key in keys:
        bounds[key] += 1
    for key in range(1, len(bounds)):
        bounds[key] += bounds[key - 1]
    for piece in range(len(keys) - 1, -1, -1):
        place = bounds[keys[piece]] = bounds[keys[piece]] - 1
        for column in range(COLUMNS):
            result[place, column] = pieces[piece, column]


@kernel
def best_fit(pieces: Array, width: int, roomy: Array, tight: Array, bins: Array) -> int:
    """Put each piece in the fullest bin that has room, the oldest among equals, or else in a new one.

    The lengths fall, and are from 1 to `width`. Each piece's bin is written to `bins`, and the number of
    bins is returned. The other two arrays are scratch space of the same size.

    Bins too full for the current length wait in the heap `tight`. As the lengths fall they leave it, most
    space first, and each has less space than all that left before. So the bins with room form a stack,
    `roomy`, with the best on top, and no table as long as `width` is needed.
    """
    caller = begin_work(len(pieces))
    opened = stacked = waiting = 0
    for piece in range(len(pieces)):
        needed = np.int64(pieces[piece, LENGTH]) << _SHIFT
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
        elif key >> _SHIFT >= pieces[-1, LENGTH]:  # With less space than the shortest piece, a bin is done.
            _push(tight, waiting, key)
            waiting += 1
    end_work(caller)
    return opened


@kernel
def copy_runs(source: Array, starts: Array, sizes: Array, places: Array, target: Array) -> None:
    """Copy `sizes[i]` bytes from `starts[i]` in `source` to `places[i]` in `target`, for every i."""
    caller = begin_work(len(target) // _BYTES_PER_DRAW)
    for run in range(len(sizes)):
        theirs, ours = source[starts[run] :], target[places[run] :]
        for byte in range(sizes[run]):
            ours[byte] = theirs[byte]
    end_work(caller)
