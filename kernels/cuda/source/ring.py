"""The kernels that work out slots in a ring, and write and read them."""

from __future__ import annotations

from ...shared import shared
from ...shared.columns import AT, COLUMN_WORDS, ENTRIES, FIRST, SIZE, START, STEP, STRIDE
from ...shared.layout import BAD_INDEX
from ...shared.priority import accepts_update
from ...shared.ring import level_count, unwritten
from ...shared.signatures import Bytes, Ints, Ints32
from ...shared.trajectory import PROBE_WORDS, follow_probe, steps_of
from ...shared.tree import bad_index
from ..protocol import CHECK, CLAIM, REJECTED
from .common import (
    Arrays,
    address_of,
    atomic_max,
    copy_eight,
    copy_four,
    kernel,
    reject,
    shifted,
    thread,
    threads,
)


@shared
def new_value(source: Arrays, column: Ints, j: int) -> Bytes:
    return shifted(source[column[FIRST]], column[START] + j * column[STEP])


@shared
def _unit(column: Ints, values: Bytes) -> int:
    """Return the most bytes that one thread can copy at once, between the ring and `values`."""
    odd = column[AT] | column[STRIDE] | column[SIZE] | column[STEP] | address_of(values)
    return 1 if odd & 3 else 4 if odd & 4 else 8


@shared
def _copy(target: Bytes, origin: Bytes, unit: int) -> None:
    if unit == 8:
        copy_eight(target, origin)
    elif unit == 4:
        copy_four(target, origin)
    else:
        target[0] = origin[0]


@shared
def store_column(
    rows: Bytes, source: Arrays, column: Ints, first: int, count: int, slots: Ints, capacity: int
) -> None:
    """Copy `count` values from `first` on to their slots, but for a slot of -1.

    With a `capacity`, `slots` is a ring's `written`, and the values go just before its cursor.
    """
    values = new_value(source, column, first)
    unit = _unit(column, values)
    units = column[SIZE] // unit if column[STRIDE] else 0
    for k in range(thread(), count * units, threads()):
        j = k // units
        slot = (slots[0] + capacity - count + j) % capacity if capacity else slots[j]
        if slot >= 0:
            byte = (k - j * units) * unit
            target = shifted(rows, column[AT] + slot * column[STRIDE] + byte)
            _copy(target, shifted(values, j * column[STEP] + byte), unit)


@kernel
def scatter(
    rows: Bytes,
    source: Arrays,
    columns: Ints,
    total: int,
    first: int,
    count: int,
    slots: Ints,
    capacity: int,
    status: Ints,
) -> None:
    for number in range(0 if status[REJECTED] else total):
        store_column(rows, source, shifted(columns, number * COLUMN_WORDS), first, count, slots, capacity)


@kernel
def gather(rows: Bytes, slots: Ints, columns: Ints, first: int, total: int, outs: Arrays) -> None:
    """Copy each of `total` columns from `first` on into an array of its own."""
    for number in range(total):
        column, out = shifted(columns, (first + number) * COLUMN_WORDS), outs[number]
        unit = _unit(column, out)
        units = column[SIZE] // unit
        for k in range(thread(), column[ENTRIES] * units, threads()):
            j = k // units
            at = column[AT] + slots[column[FIRST] + j] * column[STRIDE] + (k - j * units) * unit
            _copy(shifted(out, k * unit), shifted(rows, at), unit)


@kernel
def find_windows(
    marks: Ints,
    written: Ints,
    rules: Ints,
    probes: Ints,
    probe_count: int,
    key: int,
    counter: int,
    indices: Ints,
    count: int,
    slots: Ints,
    masks: Bytes,
    steps: Ints,
) -> None:
    for j in range(thread(), count, threads()):
        steps[j] = steps_of(rules, marks, indices[j])
    for k in range(thread(), probe_count * count, threads()):
        number = k // count
        j, probe = k - number * count, shifted(probes, number * PROBE_WORDS)
        follow_probe((rules, marks, written), probe, j, indices[j], key, counter, (slots, masks))


@kernel
def check_slots(
    written: Ints,
    envs: int,
    capacity: int,
    indices: Ints,
    count: int,
    slots: Ints,
    stamps: Ints32,
    drawn: Ints32,
    has_drawn: int,
    owners: Ints32,
    phase: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """CHECK copies `indices` to `slots` and rejects an unwritten one; with `has_drawn`, one out of range.

    For a write, CLAIM and then STORE turn each stale entry, and each duplicate but the last, into -1.
    """
    if phase != CHECK and status[REJECTED]:
        return
    for j in range(thread(), count, threads()):
        slot = indices[j] if phase == CHECK else slots[j]
        if phase == CHECK:
            if bad_index(slot, capacity) if has_drawn else unwritten(written, envs, capacity, slot):
                limit = capacity if has_drawn else level_count(written, envs, capacity)
                reject((status, report, ticket), BAD_INDEX, j, slot, limit)
                slot = 0
            slots[j] = slot
        elif phase == CLAIM:
            if not has_drawn or accepts_update(stamps[slot], drawn[j]):
                atomic_max(owners, slot, j + 1)
        elif owners[slot] == j + 1:
            owners[slot] = 0
        else:
            slots[j] = -1
