"""Kernels that read a ring. `rows` is its flat bytes."""

from __future__ import annotations

from ..shared import shared
from ..shared.layout import BAD_INDEX, OK
from ..shared.ring import unwritten
from ..shared.signatures import Bytes, Ints, Mutable
from ..shared.trajectory import LINE_WORDS, follow_line, steps_of
from ..shared.tree import Pointer
from .intrinsics import copy_bytes, prefetch, shifted
from .jit import kernel

BYTES_A_DRAW = 128  # Copying this much takes about as long as a draw.
_BURST = 800  # Bytes prefetched between two rounds of copying. A longer burst would stall.
_AHEAD = 3  # How many bursts the prefetches are ahead.
LINE = 64
_AT, _SIZE, _FIRST, _COUNT, _START, _STRIDE, _WORDS = range(7)  # A column of `gather`'s plan.


@kernel(lambda slots: len(slots) // 4)
def find_windows(
    marks: Ints,
    written: Ints,
    rules: Ints,
    lines: Ints,
    key: int,
    counter: int,
    indices: Ints,
    slots: Mutable[Ints],
    masks: Mutable[Bytes],
    steps: Mutable[Ints],
) -> None:
    """For steps that were drawn from `counter` on, fill `steps`, and follow each of `lines`."""
    for j in range(len(indices)):
        steps[j] = steps_of(rules, marks, indices[j])
    for at in range(0, len(lines), LINE_WORDS):
        line = shifted(lines, at)
        for j in range(len(indices)):
            follow_line((rules, marks, written), line, j, indices[j], key, counter, (slots, masks))


@kernel()
def check_written(written: Ints, capacity: int, indices: Ints, slots: Mutable[Ints]) -> int:
    """Copy `indices` to `slots`, and refuse any that the ring has not written."""
    bad = False
    for j in range(len(indices)):
        slots[j] = indices[j]
        bad |= unwritten(written, len(written), capacity, slots[j])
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


@kernel(lambda out: len(out) // BYTES_A_DRAW)
def gather(rows: Bytes, slots: Ints, plan: Ints, out: Mutable[Bytes]) -> None:
    """Copy columns into the uint8 `out`, each column contiguous.

    A column of `plan` is six int64: where slot 0 has it in `rows`, and its size; the first entry of `slots`
    that it reads, and how many; where it starts in `out`; and the distance between slots in `rows`. Starts
    are rising multiples of 64, and so is `len(out)`.
    """
    column = 0
    while column < len(plan):
        # Neighbouring columns that read the same rows go together, so each row is fetched once.
        first, count, width = plan[column + _FIRST], plan[column + _COUNT], plan[column + _STRIDE]
        low, high, end = plan[column + _AT], plan[column + _AT], column
        while (
            end < len(plan)
            and plan[end + _FIRST] == first
            and plan[end + _COUNT] == count
            and plan[end + _STRIDE] == width
        ):
            low, high = min(low, plan[end + _AT]), max(high, plan[end + _AT] + plan[end + _SIZE])
            end += _WORDS
        high = min(high, low + 8 * LINE)  # The hardware takes over on a long row.
        chosen = shifted(slots, first)
        block = _BURST // (high - low + LINE // 2)
        ahead = _AHEAD * block
        for start in range(-ahead, count, block):
            for j in range(start + ahead, min(start + ahead + block, count)):
                for offset in range(low, high - 1, LINE):
                    prefetch(rows, chosen[j] * width + offset)
                prefetch(rows, chosen[j] * width + high - 1)
            for k in range(column, end if start >= 0 else column, _WORDS):
                size = plan[k + _SIZE]
                target = shifted(out, plan[k + _START] + start * size)
                copy_values(
                    target,
                    shifted(rows, plan[k + _AT]),
                    width,
                    shifted(chosen, start),
                    min(block, count - start),
                    size,
                )
        column = end
