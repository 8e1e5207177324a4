"""Kernels that write a ring. `rows` is its flat bytes, and `journal` its undo log.

New values come as `source` and `plan`. A column of `plan` has the words named below. If `source` is empty,
its START is an address, and otherwise an offset in `source`.
"""

from __future__ import annotations

import math

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_CAST, BAD_INDEX, BAD_VALUE, CAPACITY, DEPTH, FAN_BITS, OK, SERIAL
from ..shared.priority import accepts_update, serial_after
from ..shared.ring import advanced, next_row, unwritten
from ..shared.signatures import Bytes, Floats, Ints, Ints32, Mutable
from ..shared.trajectory import (
    AHEAD,
    RULE_WORDS,
    SLOT_BITS,
    SLOT_MASK,
    end_episode,
    moved,
    next_slot,
    record_step,
)
from ..shared.tree import Pointer, bad_index
from .gather import BYTES_A_DRAW
from .intrinsics import address_of, copy_bytes, pointer_at, scratch, shifted
from .jit import kernel, routine
from .journal import MARKS, NODES, ROWS, STAMPS, WRITTEN, commit, keep
from .priority import any_bad_priority, new_masses, set_slot
from .walk import CHUNK, refresh_all

AT, STRIDE, SIZE = 0, 1, 2  # Where slot 0 has the column in `rows`, the distance between slots, its bytes.
START, STEP = 3, 4  # Where the first new item has it, and the distance between new items.
NARROW = 5  # 1 if it comes as float64 and is stored as float32.
COLUMN_WORDS = 6

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # Half a step past the largest.


@shared
def _columns(source: Pointer, plan: Pointer) -> tuple[int, Pointer, int]:
    return address_of(source) if len(source) else 0, plan, len(plan) // COLUMN_WORDS


@shared
def _work(plan: Pointer, count: int) -> int:
    size = BYTES_A_DRAW
    for at in range(0, len(plan), COLUMN_WORDS):
        size += plan[at + SIZE]
    return count * size // BYTES_A_DRAW


@routine
def _overflows(new: tuple, count: int) -> bool:
    base, plan, columns = new
    bad = False
    for number in range(columns):
        column = shifted(plan, number * COLUMN_WORDS)
        for j in range(count if column[NARROW] else 0):
            values = pointer_at(base + column[START] + j * column[STEP], np.float64)
            for k in range(column[SIZE] >> 2):
                bad |= (abs(values[k]) >= _FLOAT32_OVERFLOW) & (abs(values[k]) < math.inf)
    return bad


@routine
def _put(rows: Pointer, journal: Pointer, slot: int, new: tuple, j: int) -> None:
    """Copy new item j into a slot."""
    base, plan, columns = new
    for number in range(columns):
        column = shifted(plan, number * COLUMN_WORDS)
        at, size = column[AT] + slot * column[STRIDE], column[SIZE]
        start = base + column[START] + j * column[STEP]
        keep(journal, ROWS, rows, at, size)
        if column[NARROW]:
            narrow, wide = pointer_at(address_of(rows) + at, np.float32), pointer_at(start, np.float64)
            for k in range(size >> 2):
                narrow[k] = wide[k]
        elif size == 4:
            copy_bytes(shifted(rows, at), pointer_at(start, np.uint8), 4)
        elif size == 1:
            rows[at] = pointer_at(start, np.uint8)[0]
        else:
            copy_bytes(shifted(rows, at), pointer_at(start, np.uint8), size)


@routine
def _change(policy: tuple, journal: Pointer, touched: Pointer, slot: int, mass: float, stamp: int) -> None:
    """Set a slot, and list it in `touched` unless a sibling was listed just before.

    `touched[0]` counts the slots after it, whose ancestors the caller has to recompute in the end.
    """
    nodes, meta, stamps = policy
    keep(journal, STAMPS, stamps, 4 * slot, 4)
    keep(journal, NODES, nodes, 8 * slot, 8 if meta[DEPTH] else 0)
    set_slot(nodes, meta, stamps, slot, mass, stamp)
    count = touched[0]
    for k in range(max(count - 1, 1), count + 1):
        if touched[k] >> FAN_BITS == slot >> FAN_BITS:
            return
    if count == CHUNK - 1:
        refresh_all(nodes, meta, shifted(touched, 1), count)
        count = 0
    touched[0], touched[count + 1] = count + 1, slot


@kernel(_work)
def append_items(
    nodes: Mutable[Floats],
    meta: Mutable[Ints],
    stamps: Mutable[Ints32],
    rows: Mutable[Bytes],
    written: Mutable[Ints],
    journal: Mutable[Ints],
    source: Bytes,
    plan: Ints,
    count: int,
    priorities: Floats,
) -> int:
    """Write items at the cursor and enter them as `add_slots` does. There may be more than the ring holds."""
    policy, new, given = (nodes, meta, stamps), _columns(source, plan), len(priorities) > 0
    if _overflows(new, count):
        return BAD_CAST
    if any_bad_priority(meta, priorities, len(priorities)):
        return BAD_VALUE
    meta[SERIAL] = serial_after(meta[SERIAL], 1)
    masses, touched = scratch(CHUNK, np.float64), scratch(CHUNK, np.int64)
    touched[0] = 0
    for j in range(count):
        if j % CHUNK == 0:
            new_masses(meta, shifted(priorities, j), given, min(CHUNK, count - j), masses)
        slot = next_row(written[0], meta[CAPACITY])
        _put(rows, journal, slot, new, j)
        _change(policy, journal, touched, slot, masses[j % CHUNK], meta[SERIAL])
        keep(journal, WRITTEN, written, 0, 8)
        written[0] = advanced(written[0], 1, meta[CAPACITY])
        commit(journal)
    refresh_all(nodes, meta, shifted(touched, 1), touched[0])
    return OK


@routine
def _keep_marks(rules: Pointer, marks: Pointer, journal: Pointer, slot: int, rows: int) -> None:
    for distance in range(rows):
        keep(journal, MARKS, marks, 16 * moved(rules, slot, -distance), 16)


@routine
def _apply(
    policy: tuple, journal: Pointer, touched: Pointer, changes: Pointer, count: int, mass: float
) -> None:
    for j in range(count):
        stamp = changes[j] >> SLOT_BITS
        _change(policy, journal, touched, changes[j] & SLOT_MASK, mass if stamp else 0.0, stamp)


@kernel(_work)
def append_steps(
    nodes: Mutable[Floats],
    meta: Mutable[Ints],
    stamps: Mutable[Ints32],
    rows: Mutable[Bytes],
    written: Mutable[Ints],
    journal: Mutable[Ints],
    marks: Mutable[Ints],
    rules: Mutable[Ints],
    envs: Ints,
    source: Bytes,
    plan: Ints,
    final_source: Bytes,
    final_plan: Ints,
    count: int,
) -> int:
    """Write `count` steps, of each of `envs` in turn, and work out which steps are drawable now.

    The last column of `plan` is `done`, and is not stored. If `final_plan` has columns, a step that ends its
    episode is written once more, with those replaced. `rules` is on the host for either device, and has
    room for `most_changes` after its words.
    """
    policy, new, finals = (nodes, meta, stamps), _columns(source, plan), _columns(final_source, final_plan)
    if _overflows(new, count) or _overflows(finals, count):
        return BAD_CAST
    base, _, columns = new
    flags, changes = shifted(plan, (columns - 1) * COLUMN_WORDS), shifted(rules, RULE_WORDS)
    mass, touched = scratch(1, np.float64), scratch(CHUNK, np.int64)
    touched[0] = 0
    new_masses(meta, mass, False, 1, mass)
    for first in range(0, count, len(envs)):
        stamp = meta[SERIAL] = serial_after(meta[SERIAL], 1)
        for j in range(first, first + len(envs)):
            env = envs[j - first]
            done = pointer_at(base + flags[START], np.uint8)[j * flags[STEP]] != 0
            keep(journal, WRITTEN, written, 8 * env, 8)
            for final in range(2):
                slot = next_slot(rules, written, env)
                _put(rows, journal, slot, (base, plan, columns - 1), j)
                if final:
                    _put(rows, journal, slot, finals, j)
                _keep_marks(rules, marks, journal, slot, rules[AHEAD] + 1 if done else 1)
                changed = record_step(rules, marks, written, env, done, stamp, changes)
                _apply(policy, journal, touched, changes, changed, mass[0])
                if finals[2] == 0 or marks[2 * slot + 1] != 0:
                    break
        commit(journal)
    refresh_all(nodes, meta, shifted(touched, 1), touched[0])
    return OK


@kernel("envs")
def end_episodes(
    nodes: Mutable[Floats],
    meta: Mutable[Ints],
    stamps: Mutable[Ints32],
    written: Mutable[Ints],
    journal: Mutable[Ints],
    marks: Mutable[Ints],
    rules: Mutable[Ints],
    envs: Ints,
) -> None:
    """Cut the open episode of each of `envs` at its last row."""
    changes, mass, touched = shifted(rules, RULE_WORDS), scratch(1, np.float64), scratch(CHUNK, np.int64)
    touched[0] = 0
    new_masses(meta, mass, False, 1, mass)
    stamp = meta[SERIAL] = serial_after(meta[SERIAL], 1)
    for j in range(len(envs)):
        last = moved(rules, next_slot(rules, written, envs[j]), -1)
        _keep_marks(rules, marks, journal, last, rules[AHEAD] + 1)
        changed = end_episode(rules, marks, written, envs[j], stamp, changes)
        _apply((nodes, meta, stamps), journal, touched, changes, changed, mass[0])
    commit(journal)
    refresh_all(nodes, meta, shifted(touched, 1), touched[0])


@kernel(lambda plan, indices: _work(plan, len(indices)))
def write_items(
    stamps: Ints32,
    rows: Mutable[Bytes],
    written: Ints,
    journal: Mutable[Ints],
    source: Bytes,
    plan: Ints,
    indices: Ints,
    drawn: Ints32,
) -> int:
    """Replace columns in slots that still have the stamp in `drawn`; if that is empty, in written slots."""
    new, capacity = _columns(source, plan), len(stamps)
    for j in range(len(indices)):
        slot = indices[j]
        if bad_index(slot, capacity) if len(drawn) else unwritten(written, len(written), capacity, slot):
            return BAD_INDEX
    if _overflows(new, len(indices)):
        return BAD_CAST
    for j in range(len(indices)):
        if len(drawn) == 0 or accepts_update(stamps[indices[j]], drawn[j]):
            _put(rows, journal, indices[j], new, j)
            commit(journal)
    return OK
