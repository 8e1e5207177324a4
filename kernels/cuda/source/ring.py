"""The kernels that work out slots in a ring, and write into them."""

from __future__ import annotations

from ...shared.layout import BAD_INDEX, SERIAL
from ...shared.priority import accepts_update, serial_after
from ...shared.ring import level_count, unwritten
from ...shared.signatures import Bytes, Ints, Ints32, Words
from ...shared.trajectory import LINE_WORDS, end_episode, follow_line, next_slot, record_step, steps_of
from ...shared.tree import bad_index
from ..protocol import CHECK, CLAIM, REJECTED
from .common import atomic_max, kernel, reject, shifted, thread, threads


@kernel
def record_steps(
    meta: Ints,
    marks: Ints,
    written: Ints,
    rules: Ints,
    envs: Ints,
    width: int,
    done: Bytes,
    stride: int,
    count: int,
    parts: int,
    slots: Ints,
    changes: Ints,
    most: int,
    status: Ints,
    ticket: int,
) -> None:
    """Record `count` steps, of each of the `width` `envs` in turn. With no steps, end their episodes.

    `slots` has `parts` runs of `count`: each step's slot, and then that of its final observation, or -1.
    Each environment has `most` entries of `changes`, padded with -1.
    """
    if status[REJECTED]:
        return
    for k in range(thread(), width, threads()):
        env, own, used = envs[k], shifted(changes, k * most), 0
        stamp = serial_after(meta[SERIAL], 1)
        if count == 0:
            used = end_episode(rules, marks, written, env, stamp, own)
        for j in range(k, count, width):
            wanted = True
            for part in range(parts):
                slot = next_slot(rules, written, env)
                slots[part * count + j] = slot if wanted else -1
                if wanted:
                    ends = done[j * stride] != 0
                    used += record_step(rules, marks, written, env, ends, stamp, shifted(own, used))
                    wanted = marks[2 * slot + 1] == 0
            stamp = serial_after(stamp, 1)
        for j in range(used, most):
            own[j] = -1


@kernel
def scatter(
    rows: Bytes,
    row_words: Words,
    at: int,
    stride: int,
    source: Bytes,
    source_words: Words,
    start: int,
    step: int,
    size: int,
    slots: Ints,
    count: int,
    capacity: int,
    status: Ints,
    ticket: int,
) -> None:
    """Copy `size` bytes of each of `count` items to its slot, unless that is -1.

    With a `capacity`, `slots` is a ring's `written`, and the items go just before its cursor. The two
    arrays come both as bytes and as words, which are copied where everything is aligned.
    """
    if status[REJECTED]:
        return
    shift = 0 if (at | stride | start | step | size) & 7 else 3
    units = size >> shift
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
    lines: Ints,
    line_count: int,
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
    for k in range(thread(), line_count * count, threads()):
        number = k // count
        j, line = k - number * count, shifted(lines, number * LINE_WORDS)
        follow_line((rules, marks, written), line, j, indices[j], key, counter, (slots, masks))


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
