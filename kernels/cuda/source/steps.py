"""The kernels that check the steps of episodes and record them."""

from __future__ import annotations

from numba import cuda

from ...shared import shared
from ...shared.columns import AFTER, AT, COLUMN_WORDS, FLAG, KEPT, SIZE, STRIDE, UNIT, are_equal_floats
from ...shared.layout import BAD_END, BAD_JOIN, BAD_VALUE, DEPTH, FAULT_BITS, HIGH, SERIAL, TOP
from ...shared.power import bits_of, float_of
from ...shared.priority import serial_after
from ...shared.signatures import Bytes, Floats, Floats32, Ints, Ints32
from ...shared.trajectory import (
    FILL,
    NEEDS_FINAL,
    NO_PRIORITY,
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
from ...shared.tree import bad_value
from ..protocol import ADD, CHANGED, CLAIM, REFRESH, REJECTED
from .common import Arrays, kernel, reject, shifted, thread, threads
from .ring import new_value, store_column
from .write import apply_phase, value_at

Priorities = tuple[int, Floats, Floats32]  # Their size in bytes, or 0 for none; and the array of that size.


@shared
def _is_done(source: Arrays, columns: Ints, total: int, j: int) -> bool:
    return new_value(source, shifted(columns, (total - 1) * COLUMN_WORDS), j)[0] != 0


@shared
def _differs_at(column: Ints, one: Bytes, other: Bytes, byte: int) -> bool:
    if one[byte] == other[byte] or column[UNIT] == 0:
        return one[byte] != other[byte]
    start = byte - byte % column[UNIT]
    return not are_equal_floats(column, shifted(one, start), shifted(other, start))


@kernel
def check_steps(
    meta: Ints,
    rules: Ints,
    finals: Bytes,
    final_width: int,
    envs: Ints,
    width: int,
    source: Arrays,
    columns: Ints,
    total: int,
    count: int,
    has_final: int,
    priorities: Priorities,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Reject `count` steps, of each of the `width` `envs` in turn, for what the CPU's kernel would."""
    call = status, report, ticket
    for j in range(thread(), count, threads()):
        if priorities[0] and bad_value(value_at(priorities, j), 0.0, float_of(meta[HIGH])):
            reject(call, BAD_VALUE, j, bits_of(value_at(priorities, j)), meta[HIGH])
        if rules[NEEDS_FINAL] and not has_final and _is_done(source, columns, total, j):
            reject(call, BAD_END, j, 0, 0)
    for number in range(total):
        column = shifted(columns, number * COLUMN_WORDS)
        compared = 0 if column[STRIDE] == 0 else count if column[AFTER] else width
        for k in range(thread(), compared * column[SIZE], threads()):
            j = k // column[SIZE]
            if j < width:
                row = shifted(finals, envs[j] * final_width)
                follows, before = (
                    row[final_width - 1] != 0 and row[column[FLAG]] != 0,
                    shifted(row, column[KEPT]),
                )
            else:
                follows = not _is_done(source, columns, total, j - width)
                before = new_value(source, shifted(column, column[AFTER]), j - width)
            if follows and _differs_at(column, new_value(source, column, j), before, k - j * column[SIZE]):
                reject(call, BAD_JOIN + ((j * total + number) << FAULT_BITS), j, envs[j % width], 0)


@shared
def _find_priorities(
    meta: Ints, episodes: tuple, changes: Ints, values: Floats, start: int, stop: int
) -> int:
    for j in range(start, stop):
        bits = entering_priority(episodes, changes[j] & SLOT_MASK, meta[TOP], meta[HIGH])
        values[j] = float_of(bits) if changes[j] >> SLOT_BITS else 0.0
    return stop


@kernel
def record_steps(
    meta: Ints,
    rules: Ints,
    marks: Ints,
    written: Ints,
    waiting: Ints,
    finals: Bytes,
    final_width: int,
    envs: Ints,
    width: int,
    done: Bytes,
    start: int,
    stride: int,
    first: int,
    count: int,
    parts: int,
    priorities: Priorities,
    slots: Ints,
    changes: Ints,
    values: Floats,
    most: int,
    nodes: Floats,
    owners: Ints32,
    stamps: Ints32,
    serials: int,
    status: Ints,
) -> None:
    """Record `count` steps from `first` on, of each of the `width` `envs` in turn; or end their episodes.

    `slots` has `parts` runs of `count`: each step's slot, and then that of its final observation, or -1. With
    no steps it has the latter for each environment. Each environment has `most` entries of `changes`, padded
    with -1, whose priorities are `values`. With `serials`, the launch is one block, and applies them too.
    """
    if status[REJECTED]:
        return
    episodes = rules, marks, written, waiting
    for k in range(thread(), width, threads()):
        env, own, own_values, used = envs[k], shifted(changes, k * most), shifted(values, k * most), 0
        stamp, is_open = serial_after(meta[SERIAL], 1), shifted(finals, (env + 1) * final_width - 1)
        if count == 0:
            if ends_on_final(episodes, env, is_open[0] != 0):
                slots[k] = next_slot(rules, written, env)
                used = end_step(episodes, last_slot(rules, written, env), stamp, own, 0)
                used = record_step(episodes, env, False, NO_PRIORITY, stamp, own, used)
            else:
                slots[k], used = -1, cut_episode(episodes, env, stamp, own, 0)
            _find_priorities(meta, episodes, own, own_values, 0, used)
            is_open[0] = 0
        for j in range(k, count, width):
            wanted, ends = True, done[start + (first + j) * stride] != 0
            for part in range(parts):
                slot = next_slot(rules, written, env)
                slots[part * count + j] = slot if wanted else -1
                if wanted:
                    is_given = priorities[0] != 0 and part == 0
                    word = waiting_word(value_at(priorities, first + j)) if is_given else NO_PRIORITY
                    changed = record_step(episodes, env, ends, word, stamp, own, used)
                    used = _find_priorities(meta, episodes, own, own_values, used, changed)
                    wanted = marks[2 * slot + 1] == 0
            is_open[0] = parts == 2 and not ends
            stamp = serial_after(stamp, 1)
        for j in range(used, most):
            own[j], own_values[j] = -1, 0.0
    change = ADD, (CHANGED, changes, width * most), (8, values, priorities[2])
    for phase in range(CLAIM, REFRESH + meta[DEPTH] + 1 if serials else 0):
        cuda.syncthreads()
        apply_phase((nodes, meta, owners, stamps), change, (stamps, stamps, 0), serials, phase)


@kernel
def store_steps(
    rows: Bytes,
    rules: Ints,
    finals: Bytes,
    final_width: int,
    envs: Ints,
    width: int,
    source: Arrays,
    columns: Ints,
    total: int,
    first: int,
    count: int,
    has_final: int,
    slots: Ints,
    status: Ints,
) -> None:
    """Write the rows in the `slots` of `record_steps`, and keep the `final` of the last steps in `finals`."""
    for number in range(0 if status[REJECTED] else total):
        column = shifted(columns, number * COLUMN_WORDS)
        store_column(rows, source, column, first, count, slots, 0)
        size = column[SIZE] if has_final and column[STRIDE] else 0
        is_zero = rules[FILL] == ZERO and column[AFTER] == 0
        for k in range(thread(), count * size, threads()):
            j, byte = k // size, k % size
            value = new_value(source, shifted(column, column[AFTER]), first + j)[byte]
            if slots[count + j] >= 0:
                rows[column[AT] + slots[count + j] * column[STRIDE] + byte] = 0 if is_zero else value
            if j >= count - width and not _is_done(source, columns, total, first + j):
                row = shifted(finals, envs[j % width] * final_width)
                row[column[FLAG]] = column[AFTER] != 0
                if column[AFTER]:
                    row[column[KEPT] + byte] = value


@kernel
def close_episodes(
    rows: Bytes,
    rules: Ints,
    finals: Bytes,
    final_width: int,
    envs: Ints,
    width: int,
    columns: Ints,
    total: int,
    slots: Ints,
    status: Ints,
) -> None:
    """Write the final-observation rows in `slots` from what `finals` has kept."""
    if status[REJECTED]:
        return
    for number in range(total):
        column = shifted(columns, number * COLUMN_WORDS)
        for k in range(thread(), width * column[SIZE], threads()):
            j, byte = k // column[SIZE], k % column[SIZE]
            if slots[j] >= 0:
                row, field = shifted(finals, envs[j] * final_width), shifted(rows, column[AT] + byte)
                other = 0 if rules[FILL] == ZERO else field[moved(rules, slots[j], -1) * column[STRIDE]]
                field[slots[j] * column[STRIDE]] = row[column[KEPT] + byte] if row[column[FLAG]] else other


@kernel
def note_removals(
    stamps: Ints32,
    rules: Ints,
    marks: Ints,
    written: Ints,
    waiting: Ints,
    slots: Ints,
    count: int,
    status: Ints,
) -> None:
    if status[REJECTED]:
        return
    for j in range(thread(), count, threads()):
        if slots[j] >= 0 and stamps[slots[j]] == 0:
            note_removal((rules, marks, written, waiting), slots[j])
