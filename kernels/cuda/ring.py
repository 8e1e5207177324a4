"""Kernels that write a ring. No other process shares GPU memory, so they keep no journal.

New values come as `source`, an array for each column, and `columns`, which says where the kernels find them.
"""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from ..shared.columns import Column
from ..shared.layout import OK
from ..shared.trajectory import AHEAD, ENVS, HAD_PRIORITIES, ROWS, RULE_WORDS
from .launcher import ONE_BLOCK, Array, Call, Launch, Launcher, one_block, spread
from .protocol import ADD, AT_CURSOR, CHANGED, CHECK, CLAIM, REMOVE, STORE
from .writes import floats, write_batch

_MOST_CHANGES = 2**22  # A longer `extend` goes in blocks of steps, which reuse their scratch.


class Columns(Protocol):
    widest: int  # The largest size of a column.
    has_final: bool

    def pack(self, source: Any, count: int, call: Call) -> tuple[list[Array], Array, Column]:
        """Return arrays, their columns, and the last of those. A cast that changes a value rejects `call`."""


def append_items(
    gpu: Launcher, slots: tuple, ring: tuple, source: Any, columns: Columns, count: int, priorities: Array
) -> int:
    (nodes, meta, stamps), (rows, written, _) = slots, ring
    call, kept = gpu.new_call("append_items"), min(count, stamps.size)
    arrays, words, _ = columns.pack(source, count, call)
    launches = write_batch(
        gpu, call, nodes, meta, ADD, count, written, priorities, stamps=stamps, source=AT_CURSOR, serials=1
    )
    stored = rows, *arrays, words, len(source), count - kept, kept, written, stamps.size, call[0]
    gpu.run([*launches, spread("scatter", kept * columns.widest // 4, *stored)])
    return OK


def _finals(gpu: Launcher, episodes: tuple, envs: Array) -> tuple:
    """Return the arguments from `rules` to `width` that several kernels have."""
    rules, _, _, finals = episodes
    return gpu.uploaded(rules), finals, finals.size // rules.item(ENVS), envs, envs.size


def _record(
    gpu: Launcher,
    call: Call,
    slots: tuple,
    written: Array,
    episodes: tuple,
    envs: Array,
    steps: tuple,
    scratch: tuple,
    serials: int,
) -> list[Launch]:
    """Return `record_steps`, whose arguments from `done` to `slots` are `steps`, and then its changes."""
    (nodes, meta, stamps), (_, marks, waiting, _) = slots, episodes
    rules, *finals = _finals(gpu, episodes, envs)
    size, owners = scratch[0].size, gpu.owners(nodes.size)
    arguments = meta, rules, marks, written, waiting, *finals, *steps, *scratch, size // envs.size
    arguments += nodes, owners, stamps
    if size <= ONE_BLOCK:
        return [("record_steps", 1, one_block(size), (*arguments, serials, call[0]))]
    entries = ADD, size, scratch[0], scratch[1]
    applied = write_batch(gpu, call, nodes, meta, *entries, stamps=stamps, source=CHANGED, serials=serials)
    return [spread("record_steps", envs.size, *arguments, 0, call[0]), *applied]


def append_steps(
    gpu: Launcher,
    slots: tuple,
    ring: tuple,
    episodes: tuple,
    envs: Array,
    source: Any,
    columns: Columns,
    count: int,
    priorities: Array,
) -> int:
    (rows, written, _), rules, call = ring, episodes[0], gpu.new_call("append_steps")
    arrays, words, done = columns.pack(source, count, call)
    given, values = (*_finals(gpu, episodes, envs), *arrays, words, len(source)), floats(priorities)
    parts = 1 + columns.has_final
    launches = [
        spread("check_steps", count * columns.widest, slots[1], *given, count, parts - 1, *values, *call)
    ]
    # A block must not come round to its own rows, since its threads write them in no order.
    per_step = envs.size * parts * (len(rules) - RULE_WORDS)
    block = max(1, min(count // envs.size, rules.item(ROWS) // parts, _MOST_CHANGES // per_step))
    places = gpu.driver.empty(block * envs.size * parts, np.int64)
    scratch = gpu.driver.empty(block * per_step, np.int64), gpu.driver.empty(block * per_step, np.float64)
    # While steps of earlier calls enter, each time step may raise the priority that the next one takes.
    first, singly = 0, rules.item(HAD_PRIORITIES) * rules.item(AHEAD) * envs.size
    while first < count:
        size = min(envs.size if first < singly else block * envs.size, count - first)
        steps = arrays[done.first], done.start, done.step, first, size, parts, *values, places
        launches += _record(gpu, call, slots, written, episodes, envs, steps, scratch, size // envs.size)
        stored = rows, *given, first, size, parts - 1, places, call[0]
        launches.append(spread("store_steps", size * columns.widest, *stored))
        first += size
    gpu.run(launches)
    return gpu.outcome() if all(isinstance(leaf, np.ndarray) for leaf in source) else OK


def end_episodes(
    gpu: Launcher, slots: tuple, ring: tuple, episodes: tuple, envs: Array, columns: Array
) -> None:
    (rows, written, _), call = ring, gpu.new_call("end_episodes")
    size, places = envs.size * (len(episodes[0]) - RULE_WORDS), gpu.driver.empty(envs.size, np.int64)
    scratch = gpu.driver.empty(size, np.int64), gpu.driver.empty(size, np.float64)
    no_steps = None, 0, 0, 0, 0, 0, *floats(None), places
    launches = _record(gpu, call, slots, written, episodes, envs, no_steps, scratch, 1)
    closed = (rows, *_finals(gpu, episodes, envs), columns, len(columns), places, call[0])
    gpu.run([*launches, spread("close_episodes", episodes[3].size, *closed)])


def _targets(
    gpu: Launcher, call: Call, stamps: Array, written: Array, indices: Array, drawn: Array
) -> tuple[Array, list[Launch]]:
    """Return the slots to change, with -1 for stale and repeated ones, and the launches that find them."""
    count, owners = indices.size, gpu.owners(stamps.size)
    targets = gpu.driver.empty(count, np.int64)
    checked = (written, written.size, stamps.size, indices, count, targets, stamps, drawn, drawn.size, owners)
    return targets, [spread("check_slots", count, *checked, phase, *call) for phase in (CHECK, CLAIM, STORE)]


def write_items(
    gpu: Launcher,
    stamps: Array,
    ring: tuple,
    source: Any,
    columns: Columns,
    indices: Array,
    drawn: Array,
    chosen: bool,
) -> int:
    (rows, written, _), call = ring, gpu.new_call("write_items")
    arrays, words, _ = columns.pack(source, indices.size, call)
    targets, launches = (indices, []) if chosen else _targets(gpu, call, stamps, written, indices, drawn)
    stored = rows, *arrays, words, len(source), 0, indices.size, targets, 0, call[0]
    gpu.run([*launches, spread("scatter", indices.size * columns.widest // 4, *stored)])
    return gpu.outcome() if chosen else OK


def remove_items(
    gpu: Launcher, slots: tuple, ring: tuple, episodes: tuple, indices: Array, drawn: Array
) -> int:
    (nodes, meta, stamps), written, (rules, marks, waiting, _) = slots, ring[1], episodes
    call, count = gpu.new_call("remove_items"), indices.size
    targets, launches = _targets(gpu, call, stamps, written, indices, drawn)
    if marks.size:
        noted = (stamps, gpu.uploaded(rules), marks, written, waiting, targets, count, call[0])
        launches.append(spread("note_removals", count, *noted))
    gpu.run(
        launches + write_batch(gpu, call, nodes, meta, REMOVE, count, targets, stamps=stamps, source=CHANGED)
    )
    return OK
