"""Kernels that read a ring. `rows` is its flat bytes."""

from __future__ import annotations

from ..shared import shared
from ..shared.columns import AT, COLUMN_WORDS, ENTRIES, FIRST, SIZE, START, STRIDE
from ..shared.layout import BAD_INDEX, BAD_RANGE, OK
from ..shared.ring import unwritten
from ..shared.signatures import Bytes, Ints, Mutable
from ..shared.trajectory import PROBE_WORDS, follow_probe, steps_of
from ..shared.tree import Pointer
from .intrinsics import copy_bytes, prefetch, shifted
from .jit import kernel

BYTES_A_DRAW = 128  # Copying this much takes about as long as a draw.
_BURST = 800  # Bytes prefetched between two rounds of copying. A longer burst would stall.
_AHEAD = 3  # How many bursts the prefetches are ahead.
LINE = 64


@kernel(lambda slots: len(slots) // 4)
def find_windows(
    marks: Ints,
    written: Ints,
    rules: Ints,
    probes: Ints,
    key: int,
    counter: int,
    indices: Ints,
    slots: Mutable[Ints],
    masks: Mutable[Bytes],
    steps: Mutable[Ints],
) -> None:
    """For steps that were drawn from `counter` on, fill `steps`, and follow each of `probes`."""
    for j in range(len(indices)):
        steps[j] = steps_of(rules, marks, indices[j])
    for at in range(0, len(probes), PROBE_WORDS):
        probe = shifted(probes, at)
        for j in range(len(indices)):
            follow_probe((rules, marks, written), probe, j, indices[j], key, counter, (slots, masks))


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
def gather(rows: Bytes, slots: Ints, columns: Ints, out: Mutable[Bytes]) -> None:
    """Copy columns into `out`."""
    column = 0
    while column < len(columns):
        # Neighbouring columns that read the same rows go together, so each row is fetched once.
        first, count, width = columns[column + FIRST], columns[column + ENTRIES], columns[column + STRIDE]
        low, high, end = columns[column + AT], columns[column + AT], column
        while (
            end < len(columns)
            and columns[end + FIRST] == first
            and columns[end + ENTRIES] == count
            and columns[end + STRIDE] == width
        ):
            low, high = min(low, columns[end + AT]), max(high, columns[end + AT] + columns[end + SIZE])
            end += COLUMN_WORDS
        high = min(high, low + 8 * LINE)  # The hardware takes over on a long row.
        chosen = shifted(slots, first)
        block = _BURST // (high - low + LINE // 2)
        ahead = _AHEAD * block
        for start in range(-ahead, count, block):
            for j in range(start + ahead, min(start + ahead + block, count)):
                for offset in range(low, high - 1, LINE):
                    prefetch(rows, chosen[j] * width + offset)
                prefetch(rows, chosen[j] * width + high - 1)
            for k in range(column, end if start >= 0 else column, COLUMN_WORDS):
                size = columns[k + SIZE]
                target = shifted(out, columns[k + START] + start * size)
                copy_values(
                    target,
                    shifted(rows, columns[k + AT]),
                    width,
                    shifted(chosen, start),
                    min(block, count - start),
                    size,
                )
        column = end


@kernel(lambda out: len(out) // BYTES_A_DRAW)
def pad_values(heap: Bytes, spans: Ints, row_size: int, out: Mutable[Bytes], mask: Mutable[Bytes]) -> int:
    """Copy each start and size of `spans` to an equal share of `out`, pad it with 0, and mark its rows."""
    count = len(spans) >> 1
    for j in range(count):
        start, size, length = spans[2 * j], spans[2 * j + 1], len(mask) // count
        if not (0 <= size <= length * row_size and 0 <= start <= len(heap) - size):
            return BAD_RANGE
        ahead = 2 * min(j + _AHEAD, count - 1)
        for offset in range(0, min(spans[ahead + 1], 2 * _BURST), LINE):
            prefetch(heap, spans[ahead] + offset)
        target, flags = shifted(out, j * length * row_size), shifted(mask, j * length)
        copy_bytes(target, shifted(heap, start), size)
        for k in range(size, length * row_size):
            target[k] = 0
        for k in range(size // row_size):
            flags[k] = 1
        for k in range(size // row_size, length):
            flags[k] = 0
    return OK
