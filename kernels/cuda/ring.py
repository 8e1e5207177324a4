"""Kernels that write a ring. No other process shares GPU memory, so they keep no journal.

New values come as `source`, an array for each field, and a `plan` that packs those into rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..shared.layout import OK
from ..shared.trajectory import ROWS, RULE_WORDS
from .launcher import Array, Call, Launch, Launcher, spread
from .protocol import ADD, AT_CURSOR, CHANGED, CHECK, CLAIM, STORE
from .writes import write_batch

_MOST_CHANGES = 2**22  # A longer `extend` goes in blocks of steps, which reuse their scratch.


class Plan(Protocol):
    width: int  # Of a packed row.
    # What to store of it: where slot 0 has that in the ring, the distance between slots, its offset in the
    # packed row, and its size.
    spans: Sequence[tuple[int, int, int, int]]

    def pack(self, source: Any, count: int, call: Call) -> tuple[Array, list[Launch]]:
        """Return the packed rows, and the launches that reject `call` if a cast has changed a value."""


def _scatter(
    rows: Array, packed: Array, plan: Plan, first: int, slots: Array, count: int, capacity: int, call: Call
) -> list[Launch]:
    """Plan to copy `count` packed rows, from number `first` on."""
    status, _, ticket = call
    ring, new = (rows, rows.view(np.uint64)), (packed, packed.view(np.uint64))
    return [
        spread(
            "scatter", count * (size if size % 8 else size // 8), *ring, at, stride, *new,
            first * plan.width + offset, plan.width, size, slots, count, capacity, status, ticket,
        )
        for at, stride, offset, size in plan.spans
    ]  # fmt: skip


def append_items(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    rows: Array,
    written: Array,
    journal: Array,
    source: Any,
    plan: Plan,
    count: int,
    priorities: Array,
) -> int:
    call, kept = gpu.new_call("append_items"), min(count, stamps.size)
    packed, launches = plan.pack(source, count, call)
    launches += write_batch(
        gpu, call, nodes, meta, ADD, count, written, priorities, stamps=stamps, source=AT_CURSOR, serials=1
    )
    gpu.run(launches + _scatter(rows, packed, plan, count - kept, written, kept, stamps.size, call))
    return OK


def _record(
    gpu: Launcher,
    call: Call,
    policy: tuple,
    ring: tuple,
    envs: Array,
    steps: tuple,
    changes: Array,
    serials: int,
) -> list[Launch]:
    """Plan `record_steps`, whose arguments from `done` to `slots` are `steps`, and then its changes."""
    (nodes, meta, stamps), (marks, written, rules), (status, _, ticket) = policy, ring, call
    chosen = (meta, marks, written, gpu.uploaded(rules), envs, envs.size)
    return [
        spread(
            "record_steps", envs.size, *chosen, *steps, changes, changes.size // envs.size, status, ticket
        ),
        *write_batch(
            gpu, call, nodes, meta, ADD, changes.size, changes, stamps=stamps, source=CHANGED, serials=serials
        ),
    ]


def append_steps(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    rows: Array,
    written: Array,
    journal: Array,
    marks: Array,
    rules: Array,
    envs: Array,
    source: Any,
    plan: Plan,
    final_source: Any,
    final_plan: Plan,
    count: int,
) -> int:
    call = gpu.new_call("append_steps")
    packed, launches = plan.pack(source, count, call)
    parts = 2 if final_source else 1
    if final_source:
        finals, checks = final_plan.pack(final_source, count, call)
        launches += checks
    # A block must not come round to its own rows, since its threads write them in no order.
    per_step = envs.size * parts * (len(rules) - RULE_WORDS)
    block = max(1, min(count // envs.size, rules.item(ROWS) // parts, _MOST_CHANGES // per_step))
    slots = gpu.driver.empty(block * envs.size * parts, np.int64)
    changes = gpu.driver.empty(block * per_step, np.int64)
    for first in range(0, count, block * envs.size):
        size = min(block * envs.size, count - first)
        done = packed[first * plan.width + plan.width - 8 :]  # The last word of a packed row.
        steps = (done, plan.width, size, parts, slots)
        launches += _record(
            gpu, call, (nodes, meta, stamps), (marks, written, rules), envs, steps, changes, size // envs.size
        )
        launches += _scatter(rows, packed, plan, first, slots, size, 0, call)
        if final_source:
            launches += _scatter(rows, packed, plan, first, slots[size:], size, 0, call)
            launches += _scatter(rows, finals, final_plan, first, slots[size:], size, 0, call)
    gpu.run(launches)
    return OK


def end_episodes(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    written: Array,
    journal: Array,
    marks: Array,
    rules: Array,
    envs: Array,
) -> None:
    changes = gpu.driver.empty(envs.size * (len(rules) - RULE_WORDS), np.int64)
    call, no_steps = gpu.new_call("end_episodes"), (None, 0, 0, 0, None)
    gpu.run(_record(gpu, call, (nodes, meta, stamps), (marks, written, rules), envs, no_steps, changes, 1))


def write_items(
    gpu: Launcher,
    stamps: Array,
    rows: Array,
    written: Array,
    journal: Array,
    source: Any,
    plan: Plan,
    indices: Array,
    drawn: Array,
) -> int:
    call, count = gpu.new_call("write_items"), indices.size
    packed, launches = plan.pack(source, count, call)
    slots = gpu.driver.empty(count, np.int64)
    checked = (written, written.size, stamps.size, indices, count, slots, stamps, drawn, drawn.size)
    owners = gpu.owners(stamps.size)
    launches += [
        spread("check_slots", count, *checked, owners, phase, *call) for phase in (CHECK, CLAIM, STORE)
    ]
    gpu.run(launches + _scatter(rows, packed, plan, 0, slots, count, 0, call))
    return OK
