"""The kernels that check the steps of episodes and record them. `source` has their packed rows."""

from __future__ import annotations

from ...shared import shared
from ...shared.columns import (
    AFTER,
    AT,
    COLUMN_WORDS,
    FLAG,
    KEPT,
    SIZE,
    START,
    STEP,
    STRIDE,
    UNIT,
    are_equal_floats,
)
from ...shared.layout import BAD_END, BAD_JOIN, BAD_VALUE, FAULT_BITS, HIGH, SERIAL, TOP
from ...shared.power import bits_of, float_of
from ...shared.priority import serial_after
from ...shared.signatures import Bytes, Floats, Ints, Ints32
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
from ..protocol import REJECTED
from .common import kernel, reject, shifted, thread, threads


@shared
def _value(source: Bytes, column: Ints, j: int) -> Bytes:
    return shifted(source, column[START] + j * column[STEP])


@shared
def _is_done(source: Bytes, columns: Ints, total: int, j: int) -> bool:
    return _value(source, shifted(columns, (total - 1) * COLUMN_WORDS), j)[0] != 0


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
    source: Bytes,
    columns: Ints,
    total: int,
    count: int,
    has_final: int,
    priorities: Floats,
    has_priorities: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Reject `count` steps, of each of the `width` `envs` in turn, for what the CPU's kernel would."""
    call = status, report, ticket
    for j in range(thread(), count, threads()):
        if has_priorities and bad_value(priorities[j], 0.0, float_of(meta[HIGH])):
            reject(call, BAD_VALUE, j, bits_of(priorities[j]), meta[HIGH])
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
                before = _value(source, shifted(column, column[AFTER]), j - width)
            if follows and _differs_at(column, _value(source, column, j), before, k - j * column[SIZE]):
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
    stride: int,
    count: int,
    parts: int,
    priorities: Floats,
    has_priorities: int,
    slots: Ints,
    changes: Ints,
    values: Floats,
    most: int,
    status: Ints,
) -> None:
    """Record `count` steps, of each of the `width` `envs` in turn. With no steps, end their episodes.

    `slots` has `parts` runs of `count`: each step's slot, and then that of its final observation, or -1. With
    no steps it has the latter for each environment. Each environment has `most` entries of `changes`, padded
    with -1, whose priorities are `values`.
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
            wanted, ends = True, done[j * stride] != 0
            for part in range(parts):
                slot = next_slot(rules, written, env)
                slots[part * count + j] = slot if wanted else -1
                if wanted:
                    word = waiting_word(priorities[j]) if has_priorities and part == 0 else NO_PRIORITY
                    changed = record_step(episodes, env, ends, word, stamp, own, used)
                    used = _find_priorities(meta, episodes, own, own_values, used, changed)
                    wanted = marks[2 * slot + 1] == 0
            is_open[0] = parts == 2 and not ends
            stamp = serial_after(stamp, 1)
        for j in range(used, most):
            own[j], own_values[j] = -1, 0.0


@kernel
def store_finals(
    rows: Bytes,
    rules: Ints,
    finals: Bytes,
    final_width: int,
    envs: Ints,
    width: int,
    source: Bytes,
    columns: Ints,
    total: int,
    count: int,
    slots: Ints,
    status: Ints,
) -> None:
    """Write the final-observation rows in `slots`, and keep the `final` of the last steps in `finals`."""
    if status[REJECTED]:
        return
    for number in range(total):
        column = shifted(columns, number * COLUMN_WORDS)
        size, is_zero = column[SIZE] if column[STRIDE] else 0, rules[FILL] == ZERO and column[AFTER] == 0
        for k in range(thread(), count * size, threads()):
            j, byte = k // size, k % size
            value = _value(source, shifted(column, column[AFTER]), j)[byte]
            if slots[j] >= 0:
                rows[column[AT] + slots[j] * column[STRIDE] + byte] = 0 if is_zero else value
            if j >= count - width and not _is_done(source, columns, total, j):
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
