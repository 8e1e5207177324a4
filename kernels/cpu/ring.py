"""Kernels that write a ring. `rows` is its flat bytes, and `journal` its undo log.

New values come as `source` and `columns`. If `source` is empty, a column's START is an address, and
otherwise an offset in `source`.
"""

from __future__ import annotations

import math

import numpy as np

from ..shared import shared
from ..shared.columns import AT, COLUMN_WORDS, NARROW, SIZE, START, STEP, STRIDE
from ..shared.layout import BAD_CAST, BAD_INDEX, BAD_VALUE, CAPACITY, DEPTH, FAN_BITS, OK, SERIAL
from ..shared.priority import accepts_update, serial_after
from ..shared.ring import advanced, next_row, unwritten
from ..shared.signatures import Bytes, Floats, Ints, Ints32, Mutable
from ..shared.tree import Pointer, bad_index
from .gather import BYTES_A_DRAW
from .intrinsics import address_of, copy_bytes, pointer_at, scratch, shifted
from .jit import kernel, routine
from .journal import NODES, ROWS, STAMPS, WRITTEN, commit, keep
from .priority import any_bad_priority, new_masses, set_slot
from .walk import CHUNK, refresh_all

Slots = tuple[Mutable[Floats], Mutable[Ints], Mutable[Ints32]]  # nodes, meta, stamps
Ring = tuple[Mutable[Bytes], Mutable[Ints], Mutable[Ints]]  # rows, written, journal

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # Half a step past the largest.


@shared
def base_of(source: Pointer) -> int:
    return address_of(source) if len(source) else 0


@shared
def value_address(base: int, column: Pointer, j: int) -> int:
    return base + column[START] + j * column[STEP]


@shared
def work_of(columns: Pointer, count: int) -> int:
    size = BYTES_A_DRAW
    for at in range(0, len(columns), COLUMN_WORDS):
        size += columns[at + SIZE]
    return count * size // BYTES_A_DRAW


@routine
def overflows(base: int, columns: Pointer, count: int) -> bool:
    bad = False
    for at in range(0, len(columns), COLUMN_WORDS):
        column = shifted(columns, at)
        for j in range(count if column[NARROW] else 0):
            values = pointer_at(value_address(base, column, j), np.float64)
            for k in range(column[SIZE] >> 2):
                bad |= (abs(values[k]) >= _FLOAT32_OVERFLOW) & (abs(values[k]) < math.inf)
    return bad


@routine
def copy_value(target: Pointer, base: int, column: Pointer, j: int) -> None:
    """Copy a column's new value j, in its stored dtype."""
    start, size = value_address(base, column, j), column[SIZE]
    if column[NARROW]:
        narrow, wide = pointer_at(address_of(target), np.float32), pointer_at(start, np.float64)
        for k in range(size >> 2):
            narrow[k] = wide[k]
    elif size == 4:
        copy_bytes(target, pointer_at(start, np.uint8), 4)
    elif size == 1:
        target[0] = pointer_at(start, np.uint8)[0]
    else:
        copy_bytes(target, pointer_at(start, np.uint8), size)


@shared
def open_place(ring: tuple, column: Pointer, slot: int) -> Pointer:
    """Return a column's bytes in a slot, which are about to be overwritten."""
    rows, _, journal = ring
    at = column[AT] + slot * column[STRIDE]
    keep(journal, ROWS, rows, at, column[SIZE])
    return shifted(rows, at)


@routine
def put_item(ring: tuple, slot: int, base: int, columns: Pointer, j: int) -> None:
    for at in range(0, len(columns), COLUMN_WORDS):
        column = shifted(columns, at)
        if column[STRIDE]:
            copy_value(open_place(ring, column, slot), base, column, j)


@routine
def change_slot(slots: tuple, journal: Pointer, touched: Pointer, slot: int, mass: float, stamp: int) -> None:
    """Set a slot, and list it in `touched` unless a sibling was listed just before.

    `touched[0]` counts the slots after it, whose ancestors the caller has to `refresh_touched` in the end.
    """
    nodes, meta, stamps = slots
    keep(journal, STAMPS, stamps, 4 * slot, 4)
    keep(journal, NODES, nodes, 8 * slot, 8 if meta[DEPTH] else 0)
    set_slot(nodes, meta, stamps, slot, mass, stamp)
    for k in range(max(touched[0] - 1, 1), touched[0] + 1):
        if touched[k] >> FAN_BITS == slot >> FAN_BITS:
            return
    if touched[0] == CHUNK - 1:
        refresh_touched(slots, touched)
    touched[0] += 1
    touched[touched[0]] = slot


@shared
def refresh_touched(slots: tuple, touched: Pointer) -> None:
    refresh_all(slots[0], slots[1], shifted(touched, 1), touched[0])
    touched[0] = 0


@kernel(work_of)
def append_items(
    slots: Slots, ring: Ring, source: Bytes, columns: Ints, count: int, priorities: Floats
) -> int:
    """Write items at the cursor and enter them as `add_slots` does. There may be more than the ring holds."""
    meta, (_, written, journal), base = slots[1], ring, base_of(source)
    if overflows(base, columns, count):
        return BAD_CAST
    if any_bad_priority(meta, priorities, len(priorities)):
        return BAD_VALUE
    meta[SERIAL] = serial_after(meta[SERIAL], 1)
    masses, touched = scratch(CHUNK, np.float64), scratch(CHUNK, np.int64)
    touched[0] = 0
    for j in range(count):
        if j % CHUNK == 0:
            new_masses(meta, shifted(priorities, j), len(priorities) > 0, min(CHUNK, count - j), masses)
        slot = next_row(written[0], meta[CAPACITY])
        put_item(ring, slot, base, columns, j)
        change_slot(slots, journal, touched, slot, masses[j % CHUNK], meta[SERIAL])
        keep(journal, WRITTEN, written, 0, 8)
        written[0] = advanced(written[0], 1, meta[CAPACITY])
        commit(journal)
    refresh_touched(slots, touched)
    return OK


@routine
def any_bad_target(written: Pointer, capacity: int, indices: Pointer, has_stamps: bool) -> bool:
    """A draw's slots must be in range, since its stamps tell the rest. Plain indices must be written."""
    for j in range(len(indices)):
        slot = indices[j]
        if bad_index(slot, capacity) if has_stamps else unwritten(written, len(written), capacity, slot):
            return True
    return False


@kernel(lambda columns, indices: work_of(columns, len(indices)))
def write_items(
    stamps: Ints32, ring: Ring, source: Bytes, columns: Ints, indices: Ints, drawn: Ints32, chosen: bool
) -> int:
    """Replace columns in slots that still have the stamp in `drawn`; if that is empty, in written slots.

    Indices that the caller has `chosen` are distinct written slots, or -1 for a value to pass over.
    """
    base = base_of(source)
    if not chosen and any_bad_target(ring[1], len(stamps), indices, len(drawn) > 0):
        return BAD_INDEX
    if overflows(base, columns, len(indices)):
        return BAD_CAST
    for j in range(len(indices)):
        if indices[j] >= 0 and (len(drawn) == 0 or accepts_update(stamps[indices[j]], drawn[j])):
            put_item(ring, indices[j], base, columns, j)
            commit(ring[2])
    return OK
