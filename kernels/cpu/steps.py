"""Kernels that write the steps of episodes. New values come as for `ring`.

`rules` is on the host for either device, and has room for `most_changes` after its words.
"""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.columns import AFTER, AT, COLUMN_WORDS, FLAG, KEPT, NARROW, SIZE, STRIDE, UNIT, are_equal_floats
from ..shared.layout import (
    BAD_CAST,
    BAD_END,
    BAD_INDEX,
    BAD_JOIN,
    BAD_VALUE,
    FAULT_BITS,
    HIGH,
    OK,
    SERIAL,
    TOP,
)
from ..shared.power import float_of
from ..shared.priority import accepts_update, serial_after
from ..shared.signatures import Bytes, Floats, Ints, Ints32, Mutable
from ..shared.trajectory import (
    AHEAD,
    ENVS,
    FILL,
    NEEDS_FINAL,
    NO_PRIORITY,
    RULE_WORDS,
    SLOT_BITS,
    SLOT_MASK,
    ZERO,
    cut_episode,
    end_step,
    ends_on_final,
    entering_priority,
    last_slot,
    moved,
    next_slot,
    note_removal,
    record_step,
    waiting_word,
)
from ..shared.tree import Pointer
from .intrinsics import address_of, copy_bytes, pointer_at, scratch, shifted
from .jit import kernel, routine
from .journal import FINALS, IS_KEPT, MARKS, RECORDS, WAITING, WRITTEN, commit, keep
from .priority import any_bad_priority, masses_of
from .ring import (
    Ring,
    Slots,
    any_bad_target,
    base_of,
    change_slot,
    copy_value,
    open_place,
    overflows,
    put_item,
    refresh_touched,
    value_address,
    work_of,
)
from .walk import CHUNK

# rules, marks, waiting, finals. They are all empty for a ring of independent items.
Episodes = tuple[Mutable[Ints], Mutable[Ints], Mutable[Ints], Mutable[Bytes]]


@shared
def _is_done(base: int, columns: Pointer, j: int) -> bool:
    return pointer_at(value_address(base, shifted(columns, len(columns) - COLUMN_WORDS), j), np.uint8)[0] != 0


@shared
def _has_final(columns: Pointer) -> bool:
    words = 0
    for at in range(0, len(columns), COLUMN_WORDS):
        words |= columns[at + AFTER]
    return words != 0


@shared
def _float32_at(address: int, narrow: int, k: int) -> np.float32:
    return np.float32(pointer_at(address, np.float64)[k]) if narrow else pointer_at(address, np.float32)[k]


@routine
def _differs(column: Pointer, address: int, other_address: int, other_narrow: int) -> bool:
    """Compare a new value of a column with another in the stored dtype, with NaN equal to itself."""
    differs, unit = False, column[UNIT]
    if column[NARROW] or other_narrow:
        for k in range(column[SIZE] >> 2):
            x, y = _float32_at(address, column[NARROW], k), _float32_at(other_address, other_narrow, k)
            differs |= (x != y) & ((x == x) | (y == y))
        return differs
    one, other = pointer_at(address, np.uint8), pointer_at(other_address, np.uint8)
    for k in range(column[SIZE]):
        differs |= one[k] != other[k]
    for k in range(column[SIZE] if differs and unit else 0):
        start = k - k % unit
        if one[k] != other[k] and not are_equal_floats(column, shifted(one, start), shifted(other, start)):
            return True
    return differs and unit == 0


@routine
def _episode_fault(
    rules: Pointer, finals: Pointer, envs: Pointer, base: int, columns: Pointer, count: int
) -> int:
    """Look for an episode that ends in an unknown way, or a step that is not the `final` before it."""
    for j in range(count if rules[NEEDS_FINAL] and not _has_final(columns) else 0):
        if _is_done(base, columns, j):
            return BAD_END
    width, total = len(finals) // rules[ENVS], len(columns) // COLUMN_WORDS
    for number in range(total):
        column = shifted(columns, number * COLUMN_WORDS)
        for j in range(0 if column[STRIDE] == 0 else count if column[AFTER] else len(envs)):
            if j < len(envs):
                row = shifted(finals, envs[j] * width)
                follows = row[width - 1] != 0 and row[column[FLAG]] != 0
                before, narrow = address_of(row) + column[KEPT], 0
            else:
                final = shifted(column, column[AFTER])
                follows = not _is_done(base, columns, j - len(envs))
                before, narrow = value_address(base, final, j - len(envs)), final[NARROW]
            if follows and _differs(column, value_address(base, column, j), before, narrow):
                return BAD_JOIN + ((j * total + number) << FAULT_BITS)
    return OK


@routine
def _keep_final(episodes: tuple, journal: Pointer, env: int, base: int, columns: Pointer, j: int) -> None:
    """Note the `final` of step j, which the environment's next step will have to equal."""
    rules, _, _, finals = episodes
    width = len(finals) // rules[ENVS]
    row, is_open = shifted(finals, env * width), _has_final(columns) and not _is_done(base, columns, j)
    if is_open or row[width - 1]:
        keep(journal, FINALS, finals, env * width, width)
        row[width - 1] = is_open
    for at in range(0, len(columns) if is_open else 0, COLUMN_WORDS):
        column = shifted(columns, at)
        if column[STRIDE]:
            row[column[FLAG]] = column[AFTER] != 0
            if column[AFTER]:
                copy_value(shifted(row, column[KEPT]), base, shifted(column, column[AFTER]), j)


@kernel(work_of)
def check_steps(
    episodes: Episodes, envs: Ints, source: Bytes, columns: Ints, count: int, found: Mutable[Ints]
) -> None:
    """Rehearse a piece of `append_steps` on a copy of `finals`, and leave any first fault in `found[0]`.

    `found[1]` counts the steps that have passed.
    """
    base, no_journal = base_of(source), scratch(RECORDS, np.int64)
    no_journal[IS_KEPT] = 0
    if found[0] == OK:
        found[0] = _episode_fault(episodes[0], episodes[3], envs, base, columns, count)
        found[1] += 0 if found[0] else count
    for k in range(len(envs)):
        _keep_final(episodes, no_journal, envs[k], base, columns, count - len(envs) + k)


@routine
def _fill_field(rules: Pointer, ring: tuple, column: Pointer, slot: int) -> None:
    """Write a field of a final-observation row for which `final` has no value."""
    target = open_place(ring, column, slot)
    step = shifted(ring[0], column[AT] + moved(rules, slot, -1) * column[STRIDE])
    is_zero = rules[FILL] == ZERO
    for k in range(column[SIZE]):
        target[k] = 0 if is_zero else step[k]


@routine
def _keep_episode(episodes: tuple, journal: Pointer, env: int, slot: int, rows: int) -> None:
    """Log an environment's cursor and waiting steps, and its marks from `slot` back."""
    rules, marks, written, waiting = episodes
    if journal[IS_KEPT]:
        keep(journal, WRITTEN, written, 8 * env, 8)
        keep(journal, WAITING, waiting, 8 * env * (rules[AHEAD] + 1), 8 * (rules[AHEAD] + 1))
        for distance in range(rows):
            keep(journal, MARKS, marks, 16 * moved(rules, slot, -distance), 16)


@routine
def _apply(slots: tuple, journal: Pointer, own: tuple, touched: Pointer, count: int, default: tuple) -> None:
    """Make the changes that lie after the rules. `default` is the bits of a priority, and its mass."""
    meta, changes, mass = slots[1], shifted(own[0], RULE_WORDS), scratch(1, np.float64)
    for j in range(count):
        slot, stamp = changes[j] & SLOT_MASK, changes[j] >> SLOT_BITS
        mass[0] = default[1] if stamp else 0.0
        bits = entering_priority(own, slot, default[0], meta[HIGH]) if stamp else default[0]
        if bits != default[0]:
            meta[TOP], mass[0] = max(meta[TOP], bits), float_of(bits)
            masses_of(meta, mass, 1, mass)
        change_slot(slots, journal, touched, slot, mass[0], stamp)


@routine
def _default_of(meta: Pointer) -> tuple[int, float]:
    mass = scratch(1, np.float64)
    mass[0] = float_of(meta[TOP])
    masses_of(meta, mass, 1, mass)
    return meta[TOP], mass[0]


@kernel(work_of)
def append_steps(
    slots: Slots,
    ring: Ring,
    episodes: Episodes,
    envs: Ints,
    source: Bytes,
    columns: Ints,
    count: int,
    priorities: Floats,
) -> int:
    """Write `count` steps, of each of `envs` in turn, and work out which steps are drawable now.

    With a `final`, a step that ends its episode is followed by its final-observation row.
    """
    meta, (_, written, journal), (rules, marks, waiting, finals) = slots[1], ring, episodes
    own, base, changes = (rules, marks, written, waiting), base_of(source), shifted(rules, RULE_WORDS)
    if overflows(base, columns, count):
        return BAD_CAST
    if any_bad_priority(meta, priorities, len(priorities)):
        return BAD_VALUE
    fault = _episode_fault(rules, finals, envs, base, columns, count)
    if fault:
        return fault
    touched, default, parts = scratch(CHUNK, np.int64), _default_of(meta), 1 + _has_final(columns)
    touched[0] = 0
    for first in range(0, count, len(envs)):
        stamp = meta[SERIAL] = serial_after(meta[SERIAL], 1)
        default = default if default[0] == meta[TOP] else _default_of(meta)
        for j in range(first, first + len(envs)):
            env, done = envs[j - first], _is_done(base, columns, j)
            for is_final in range(parts):
                slot = next_slot(rules, written, env)
                if not is_final:
                    put_item(ring, slot, base, columns, j)
                for at in range(0, len(columns) if is_final else 0, COLUMN_WORDS):
                    column = shifted(columns, at)
                    if column[AFTER]:
                        copy_value(open_place(ring, column, slot), base, shifted(column, column[AFTER]), j)
                    elif column[STRIDE]:
                        _fill_field(rules, ring, column, slot)
                _keep_episode(own, journal, env, slot, rules[AHEAD] + 1 if done else 1)
                word = waiting_word(priorities[j]) if len(priorities) and not is_final else NO_PRIORITY
                changed = record_step(own, env, done, word, stamp, changes, 0)
                _apply(slots, journal, own, touched, changed, default)
                if marks[2 * slot + 1] != 0:
                    break
            if journal[IS_KEPT] or first + len(envs) == count:
                _keep_final(episodes, journal, env, base, columns, j)
        commit(journal)
    refresh_touched(slots, touched)
    return OK


@kernel("envs")
def end_episodes(slots: Slots, ring: Ring, episodes: Episodes, envs: Ints, columns: Ints) -> None:
    """End the open episode of each of `envs`: on its last `final`, or else at its last row."""
    meta, (_, written, journal), (rules, marks, waiting, finals) = slots[1], ring, episodes
    own, changes, width = (
        (rules, marks, written, waiting),
        shifted(rules, RULE_WORDS),
        len(finals) // rules[ENVS],
    )
    touched, default = scratch(CHUNK, np.int64), _default_of(meta)
    touched[0] = 0
    stamp = meta[SERIAL] = serial_after(meta[SERIAL], 1)
    for j in range(len(envs)):
        env = envs[j]
        row, last, slot = (
            shifted(finals, env * width),
            last_slot(rules, written, env),
            next_slot(rules, written, env),
        )
        _keep_episode(own, journal, env, last, rules[AHEAD] + 1)
        if ends_on_final(own, env, row[width - 1] != 0):
            for at in range(0, len(columns), COLUMN_WORDS):
                column = shifted(columns, at)
                if row[column[FLAG]]:
                    copy_bytes(open_place(ring, column, slot), shifted(row, column[KEPT]), column[SIZE])
                else:
                    _fill_field(rules, ring, column, slot)
            keep(journal, MARKS, marks, 16 * slot, 16)
            changed = record_step(
                own, env, False, NO_PRIORITY, stamp, changes, end_step(own, last, stamp, changes, 0)
            )
        else:
            changed = cut_episode(own, env, stamp, changes, 0)
        _apply(slots, journal, own, touched, changed, default)
        keep(journal, FINALS, finals, (env + 1) * width - 1, 1)
        row[width - 1] = 0
    commit(journal)
    refresh_touched(slots, touched)


@kernel("indices")
def remove_items(slots: Slots, ring: Ring, episodes: Episodes, indices: Ints, drawn: Ints32) -> int:
    """Make slots undrawable: those that `write_items` would write."""
    stamps, (_, written, journal), (rules, marks, waiting, _) = slots[2], ring, episodes
    if any_bad_target(written, len(stamps), indices, len(drawn) > 0):
        return BAD_INDEX
    touched = scratch(CHUNK, np.int64)
    touched[0] = 0
    for j in range(len(indices)):
        if len(drawn) == 0 or accepts_update(stamps[indices[j]], drawn[j]):
            if len(marks) and stamps[indices[j]] == 0:
                note_removal((rules, marks, written, waiting), indices[j])
            change_slot(slots, journal, touched, indices[j], 0.0, 0)
            commit(journal)
    refresh_touched(slots, touched)
    return OK
