"""The kernels that work out slots in a ring, and write into them."""

from __future__ import annotations

from ...shared.columns import AT, COLUMN_WORDS, SIZE, START, STEP, STRIDE
from ...shared.layout import BAD_INDEX
from ...shared.priority import accepts_update
from ...shared.ring import level_count, unwritten
from ...shared.signatures import Bytes, Ints, Ints32, Words
from ...shared.trajectory import PROBE_WORDS, follow_probe, steps_of
from ...shared.tree import bad_index
from ..protocol import CHECK, CLAIM, REJECTED
from .common import atomic_max, kernel, reject, shifted, thread, threads


@kernel
def scatter(
    rows: Bytes,
    row_words: Words,
    source: Bytes,
    source_words: Words,
    columns: Ints,
    total: int,
    count: int,
    slots: Ints,
    capacity: int,
    status: Ints,
) -> None:
    """Copy each of `count` packed rows to its slot, unless that is -1.

    With a `capacity`, `slots` is a ring's `written`, and the items go just before its cursor. The two
    arrays come both as bytes and as words, which are copied where everything is aligned.
    """
    if status[REJECTED]:
        return
    for number in range(total):
        column = shifted(columns, number * COLUMN_WORDS)
        at, stride, start, step = column[AT], column[STRIDE], column[START], column[STEP]
        shift = 0 if (at | stride | start | step | column[SIZE]) & 7 else 3
        units = column[SIZE] >> shift if stride else 0
        for k in range(thread(), count * units, threads()):
            j = k // units
            slot = (slots[0] + capacity - count + j) % capacity if capacity else slots[j]
            if slot >= 0:
                target = ((at + slot * stride) >> shift) + k - j * units
                origin = ((start + j * step) >> shift) + k - j * units
                if shift:
                    row_words[target] = source_words[origin]
                else:
                    rows[target] = source[origin]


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
