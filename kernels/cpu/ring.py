"""Kernels for a ring of rows: `rows` is uint8 `[capacity, row bytes]`, and new rows come as flat bytes."""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_INDEX, BAD_VALUE, CAPACITY, CURSOR, FILLED, OK, SERIAL
from ..shared.priority import next_serial
from ..shared.trajectory import AHEAD as ROWS_AHEAD
from ..shared.trajectory import BACK as ROWS_BACK
from ..shared.trajectory import ENVS, most_changes, record_step, steps_of, window_slot
from ..shared.tree import Pointer
from .intrinsics import begin_work, copy_bytes, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel
from .priority import enter_all, new_item_mass, set_slot
from .walk import CHUNK, any_bad_index, any_bad_value, refresh_all

Array = np.ndarray

_BYTES_A_DRAW = 128  # Copying this much takes about as long as a draw.
_BLOCK = 32  # Rows prefetched while the ones before them are copied.
_LINE = 64


@shared
def _advance(meta: Pointer, count: int) -> None:
    meta[CURSOR] = (meta[CURSOR] + count) % meta[CAPACITY]
    meta[FILLED] = min(meta[FILLED] + count, meta[CAPACITY])


@kernel
def append_items(
    nodes: Array,
    meta: Array,
    stamps: Array,
    rows: Array,
    new_rows: Array,
    priorities: Array,
    alpha: float,
    eps: float,
    high: float,
) -> int:
    """Write rows at the cursor and enter them as `add_slots` does. There may be more than the ring holds."""
    tree, words, values = pointer(nodes), pointer(meta), pointer(priorities)
    width = rows.shape[1]
    count = len(new_rows) // width
    if any_bad_value(values, len(priorities), 0.0, high):
        return BAD_VALUE
    caller = begin_work(count + len(new_rows) // _BYTES_A_DRAW)
    words[SERIAL] = next_serial(words[SERIAL])
    slots = scratch(CHUNK, np.int64)
    start = 0
    while start < count:
        cursor = words[CURSOR]
        size = min(CHUNK, count - start, words[CAPACITY] - cursor)
        copy_bytes(
            shifted(pointer(rows), cursor * width), shifted(pointer(new_rows), start * width), size * width
        )
        for j in range(size):
            slots[j] = cursor + j
        enter_all(
            tree, words, pointer(stamps), slots, size, shifted(values, start), len(priorities) > 0, alpha, eps
        )
        refresh_all(tree, words, slots, size)
        _advance(words, size)
        start += size
    end_work(caller)
    return OK


@kernel
def _append_steps(
    nodes: Array,
    meta: Array,
    stamps: Array,
    rows: Array,
    new_rows: Array,
    marks: Array,
    rules: Array,
    done: Array,
    alpha: float,
    eps: float,
    scratch_changes: Array,
) -> None:
    tree, words, changes = pointer(nodes), pointer(meta), pointer(scratch_changes)
    caller = begin_work(len(new_rows) // _BYTES_A_DRAW)
    cursor = words[CURSOR]
    copy_bytes(shifted(pointer(rows), cursor * rows.shape[1]), pointer(new_rows), len(new_rows))
    count = np.int64(0)
    for env in range(rules[ENVS]):
        count = record_step(
            pointer(rules), pointer(marks), cursor + env, words[FILLED], done[env] != 0, changes, count
        )
    words[SERIAL] = next_serial(words[SERIAL])
    mass = new_item_mass(words, alpha, eps)
    for j in range(count):
        drawable = changes[j] & 1
        changes[j] >>= 1
        set_slot(tree, words, pointer(stamps), changes[j], mass * drawable, words[SERIAL] * drawable)
    refresh_all(tree, words, changes, count)
    _advance(words, rules[ENVS])
    end_work(caller)


def append_steps(
    nodes: Array,
    meta: Array,
    stamps: Array,
    rows: Array,
    new_rows: Array,
    marks: Array,
    rules: Array,
    done: Array,
    alpha: float,
    eps: float,
) -> None:
    """Write one row for each environment and work out which steps are drawable now.

    `rules` is a host array on either device. `done` is one bool an environment.
    """
    changes = np.empty(len(done) * most_changes(rules.item(ROWS_BACK), rules.item(ROWS_AHEAD)), np.int64)
    _append_steps(nodes, meta, stamps, rows, new_rows, marks, rules, done, alpha, eps, changes)


@kernel
def find_windows(
    marks: Array, rules: Array, lines: Array, indices: Array, slots: Array, masks: Array, steps: Array
) -> None:
    """For drawn steps, fill `steps`, and one run of `len(indices)` entries in `slots` for each line.

    A line is three int64: its offset, 1 if that counts from `next`, and where its run starts in the
    uint8 `masks` (-1: it has none).
    """
    count = len(indices)
    caller = begin_work(len(slots) // 4)
    for j in range(count):
        steps[j] = steps_of(pointer(rules), pointer(marks), indices[j])
    for line in range(len(lines)):
        offset, of_next, mask_at = lines[line, 0], lines[line, 1], lines[line, 2]
        for j in range(count):
            slots[line * count + j], real = window_slot(
                pointer(rules), pointer(marks), indices[j], offset, of_next
            )
            if mask_at >= 0:
                masks[mask_at + j] = real
    end_work(caller)


@kernel
def check_filled(meta: Array, indices: Array, slots: Array) -> int:
    """Copy `indices` to `slots`, and refuse any that the ring has not written."""
    for j in range(len(indices)):
        slots[j] = indices[j]
    return BAD_INDEX if any_bad_index(pointer(slots), len(slots), meta[FILLED]) else OK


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
def _copy_values(out: Pointer, rows: Pointer, width: int, slots: Pointer, count: int, size: int) -> None:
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
    """Copy columns of rows into the uint8 `out`, each column contiguous.

    A column of `plan` is five int64: its offset and size in a row, the first entry of `slots` that it
    reads and how many, and where it starts in `out`. Starts are rising multiples of 64, and so is
    `len(out)`.
    """
    store, width = pointer(rows), rows.shape[1]
    caller = begin_work(len(out) // _BYTES_A_DRAW)
    column = 0
    while column < len(plan):
        # Neighbouring columns that read the same slots go together, so each row is fetched once.
        first, count = plan[column, 2], plan[column, 3]
        low, high, end = plan[column, 0], plan[column, 0], column
        while end < len(plan) and plan[end, 2] == first and plan[end, 3] == count:
            low, high = min(low, plan[end, 0]), max(high, plan[end, 0] + plan[end, 1])
            end += 1
        high = min(high, low + 8 * _LINE)  # The hardware takes over on a long row.
        chosen = shifted(pointer(slots), first)
        for start in range(-_BLOCK, count, _BLOCK):
            for j in range(start + _BLOCK, min(start + 2 * _BLOCK, count)):
                for offset in range(low, high - 1, _LINE):
                    prefetch(store, chosen[j] * width + offset)
                prefetch(store, chosen[j] * width + high - 1)
            for k in range(column, end if start >= 0 else column):
                size = plan[k, 1]
                target = shifted(pointer(out), plan[k, 4] + start * size)
                _copy_values(
                    target,
                    shifted(store, plan[k, 0]),
                    width,
                    shifted(chosen, start),
                    min(_BLOCK, count - start),
                    size,
                )
        column = end
    end_work(caller)
