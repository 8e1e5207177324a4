"""The kernels that work out slots in a ring."""

from __future__ import annotations

from ...shared.layout import BAD_INDEX, CURSOR, FILLED
from ...shared.trajectory import ENVS, record_step, steps_of, window_slot
from ...shared.tree import bad_index
from ..protocol import REJECTED
from .common import Bytes, Ints, kernel, reject, thread, threads


@kernel
def record_steps(
    meta: Ints, marks: Ints, rules: Ints, done: Bytes, changes: Ints, most: int, status: Ints, ticket: int
) -> None:
    """Give each environment `most` entries of `changes`, padded with -1."""
    if status[REJECTED] == ticket:
        return
    for env in range(thread(), rules[ENVS], threads()):
        end = record_step(rules, marks, meta[CURSOR] + env, meta[FILLED], done[env] != 0, changes, env * most)
        for j in range(end, (env + 1) * most):
            changes[j] = -1


@kernel
def find_windows(
    marks: Ints,
    rules: Ints,
    lines: Ints,
    line_count: int,
    indices: Ints,
    count: int,
    slots: Ints,
    masks: Bytes,
    steps: Ints,
) -> None:
    for j in range(thread(), count, threads()):
        steps[j] = steps_of(rules, marks, indices[j])
    for k in range(thread(), line_count * count, threads()):
        line = k // count
        j = k - line * count
        offset, of_next, mask_at = lines[3 * line], lines[3 * line + 1], lines[3 * line + 2]
        slots[k], real = window_slot(rules, marks, indices[j], offset, of_next)
        if mask_at >= 0:
            masks[mask_at + j] = real


@kernel
def check_filled(
    meta: Ints, indices: Ints, count: int, slots: Ints, status: Ints, report: Ints, ticket: int
) -> None:
    for j in range(thread(), count, threads()):
        slot = indices[j]
        if bad_index(slot, meta[FILLED]):
            reject((status, report, ticket), BAD_INDEX, j, slot, meta[FILLED])
            slot = 0
        slots[j] = slot
