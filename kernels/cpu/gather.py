"""Kernels that read a ring. `rows` is its flat bytes."""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_INDEX, OK
from ..shared.ring import unwritten
from ..shared.trajectory import LINE_WORDS, follow_line, steps_of
from ..shared.tree import Pointer
from .intrinsics import begin_work, copy_bytes, end_work, pointer, prefetch, shifted
from .jit import kernel

Array = np.ndarray

BYTES_A_DRAW = 128  # Copying this much takes about as long as a draw.
_BURST = 800  # Bytes prefetched between two rounds of copying. A longer burst would stall.
_AHEAD = 3  # How many bursts the prefetches are ahead.
LINE = 64


@kernel
def find_windows(
    marks: Array,
    written: Array,
    rules: Array,
    lines: Array,
    key: int,
    counter: int,
    indices: Array,
    slots: Array,
    masks: Array,
    steps: Array,
) -> None:
    """For steps that were drawn from `counter` on, fill `steps`, and follow each of `lines`."""
    caller = begin_work(len(slots) // 4)
    ring, drawn = (pointer(rules), pointer(marks), pointer(written)), pointer(indices)
    for j in range(len(indices)):
        steps[j] = steps_of(pointer(rules), pointer(marks), drawn[j])
    for number in range(len(lines)):
        line = shifted(pointer(lines), number * LINE_WORDS)
        for j in range(len(indices)):
            follow_line(ring, line, j, drawn[j], key, counter, (pointer(slots), pointer(masks)))
    end_work(caller)


@kernel
def check_written(written: Array, capacity: int, indices: Array, slots: Array) -> int:
    """Copy `indices` to `slots`, and refuse any that the ring has not written."""
    bad = False
    for j in range(len(indices)):
        slots[j] = indices[j]
        bad |= unwritten(pointer(written), len(written), capacity, slots[j])
    return BAD_INDEX if bad else OK


@shared
def _copy_ends(
    out: Pointer, rows: Pointer, width: int, slots: Pointer, count: int, size: int, piece: int
) -> None:
    """Copy values of one to two pieces as a first and a last piece, which need no call to `memcpy`."""
    for j in range(count):
        source, target = shifted(rows, slots[j] * width), shifted(out, j * size)
        copy_bytes(target, source, piece)
        copy_bytes(shifted(target, size - piece), shifted(source, size - piece), piece)


@shared
def copy_values(out: Pointer, rows: Pointer, width: int, slots: Pointer, count: int, size: int) -> None:
    if size == 1:
        _copy_ends(out, rows, width, slots, count, 1, 1)
    elif size == 4:
        _copy_ends(out, rows, width, slots, count, 4, 4)
    elif 8 <= size <= 16:
        _copy_ends(out, rows, width, slots, count, size, 8)
    elif 16 < size <= 32:
        _copy_ends(out, rows, width, slots, count, size, 16)
    elif 32 < size <= 64:
        _copy_ends(out, rows, width, slots, count, size, 32)
    elif 64 < size <= 128:
        _copy_ends(out, rows, width, slots, count, size, 64)
    else:
        for j in range(count):
            copy_bytes(shifted(out, j * size), shifted(rows, slots[j] * width), size)


@kernel
def gather(rows: Array, slots: Array, plan: Array, out: Array) -> None:
    """Copy columns into the uint8 `out`, each column contiguous.

    A column of `plan` is six int64: where slot 0 has it in `rows`, and its size; the first entry of `slots`
    that it reads, and how many; where it starts in `out`; and the distance between slots in `rows`. Starts
    are rising multiples of 64, and so is `len(out)`.
    """
    store = pointer(rows)
    caller = begin_work(len(out) // BYTES_A_DRAW)
    column = 0
    while column < len(plan):
        # Neighbouring columns that read the same rows go together, so each row is fetched once.
        first, count, width = plan[column, 2], plan[column, 3], plan[column, 5]
        low, high, end = plan[column, 0], plan[column, 0], column
        while end < len(plan) and plan[end, 2] == first and plan[end, 3] == count and plan[end, 5] == width:
            low, high = min(low, plan[end, 0]), max(high, plan[end, 0] + plan[end, 1])
            end += 1
        high = min(high, low + 8 * LINE)  # The hardware takes over on a long row.
        chosen = shifted(pointer(slots), first)
        block = _BURST // (high - low + LINE // 2)
        ahead = _AHEAD * block
        for start in range(-ahead, count, block):
            for j in range(start + ahead, min(start + ahead + block, count)):
                for offset in range(low, high - 1, LINE):
                    prefetch(store, chosen[j] * width + offset)
                prefetch(store, chosen[j] * width + high - 1)
            for k in range(column, end if start >= 0 else column):
                size = plan[k, 1]
                target = shifted(pointer(out), plan[k, 4] + start * size)
                copy_values(
                    target,
                    shifted(store, plan[k, 0]),
                    width,
                    shifted(chosen, start),
                    min(block, count - start),
                    size,
                )
        column = end
    end_work(caller)
