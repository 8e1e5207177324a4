"""The least that each operation could cost here, and where the rest of its time goes.

A floor is one kernel call that makes the operation's unavoidable random memory accesses and nothing
else. The split times the public call, its kernels called directly, and those kernels with no items.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from unittest import mock

import numba
import numpy as np

from arraysample import AliasSampler, ReplayBuffer, SumTree
from arraysample.kernels.cpu import entries
from benchmarks import draws, replay, trees
from benchmarks.timing import Fed, duration, print_header, race

MILLION = 10**6
ROW_WORDS = 21  # The 165 bytes of a transition, padded to a multiple of 8.
rng = np.random.default_rng(0)


@numba.njit(_nrt=False)
def _touch_paths(nodes: np.ndarray, items: int, indices: np.ndarray) -> None:
    """Change one word at each level of an eight-way tree that is too large for the L1 cache."""
    offset, shift = np.uint64(0), np.uint64(0)
    while shift == 0 or items >> shift > 4096:
        for index in indices:
            nodes[offset + (index >> shift)] += 1.0
        offset += np.uint64(items >> shift)
        shift += np.uint64(3)


@numba.njit(_nrt=False)
def _touch_slots(nodes: np.ndarray, stamps: np.ndarray, rows: np.ndarray, indices: np.ndarray) -> int:
    """As `_touch_paths`, and read the stamp and each cache line of the row."""
    _touch_paths(nodes, len(stamps), indices)
    total = 0
    for index in indices:
        total += (
            stamps[index] + rows[index, 0] + rows[index, 8] + rows[index, 16] + rows[index, ROW_WORDS - 1]
        )
    return total


@numba.njit(_nrt=False)
def _read_entries(table: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(indices)):
        out[j] = table[indices[j]]


def _fed(work: Callable, items: int, batch: int) -> Fed:
    return Fed(work, lambda calls: zip(rng.integers(0, items, (calls, batch), np.uint32)))


def tree_floor(items: int, batch: int) -> Fed:
    return _fed(partial(_touch_paths, np.ones(items + items // 7 + 8), items), items, batch)


def replay_floor(items: int, batch: int) -> Fed:
    arrays = np.ones(items + items // 7 + 8), np.ones(items, np.int32), np.ones((items, ROW_WORDS), np.int64)
    return _fed(partial(_touch_slots, *arrays), items, batch)


def alias_floor(items: int, batch: int) -> Fed:
    table, out = np.ones(items, np.int64), np.ones(batch, np.int64)
    return _fed(lambda indices: _read_entries(table, indices, out), items, batch)


def _tree_kernels(batch: int) -> Fed:
    nodes, out = SumTree.from_weights(trees.weights(MILLION))._state.nodes, np.empty(batch, np.int64)

    def step(targets: np.ndarray, values: np.ndarray) -> None:
        entries.search(nodes.values, nodes.meta, targets, out)
        entries.write(nodes.values, nodes.meta, out, values, 0.0, 2.0)

    return Fed(step, trees.feed(MILLION, batch))


def _replay_kernels(buffer: ReplayBuffer, batch: int) -> Fed:
    """Record the arguments that a public step gives its three kernels, and pass those again."""
    spies = {
        name: mock.Mock(wraps=getattr(entries, name)) for name in ("draw_slots", "gather", "update_slots")
    }
    with mock.patch.multiple(entries, **spies):
        buffer.update(buffer.sample(batch, replay.BETA), np.ones(batch))
    draw, gather, update = (spy.call_args.args for spy in spies.values())
    update = update[:-1]

    def step(priorities: np.ndarray) -> None:
        entries.draw_slots(*draw)
        entries.gather(*gather)
        entries.update_slots(*update, priorities)

    return Fed(step, lambda calls: zip(rng.random((calls, batch)) + 0.01))


def _alias_kernels(batch: int) -> Callable:
    state, out = AliasSampler(draws.zipf(MILLION))._state, np.empty(batch, np.int64)
    return partial(entries.sample_alias, state.table, state.stream.words, out)


def _print_split(
    work: str, ours: Fed | Callable, kernels: Callable[[int], Fed | Callable], batch: int, floor: Fed
) -> None:
    times = race({"ours": ours, "kernels": kernels(batch), "dispatch": kernels(0), "floor": floor})
    python, kernel = times["ours"] - times["kernels"], times["kernels"] - times["dispatch"]
    cells = [
        duration(max(seconds, 0))
        for seconds in (times["ours"], python, times["dispatch"], kernel, times["floor"])
    ]
    print(f"| {work} | {' | '.join(cells)} | {times['ours'] / times['floor']:.1f}× |", flush=True)


def main() -> None:
    print_header(
        "Where the time goes", ("Work", "Ours", "Python", "Dispatch", "Kernels", "Floor", "Over floor")
    )
    step = trees.steps(MILLION)["ours"]
    for batch in (32, 256, 4096):
        ours = Fed(step, trees.feed(MILLION, batch))
        _print_split(f"tree, batch {batch}", ours, _tree_kernels, batch, tree_floor(MILLION, batch))
    data = replay.transitions(MILLION)
    step, buffer = replay.our_step(data), replay.our_buffer(data)
    for batch in (32, 256, 4096):
        ours, floor = Fed(step, replay.feed(batch)), replay_floor(MILLION, batch)
        _print_split(f"replay, batch {batch}", ours, partial(_replay_kernels, buffer), batch, floor)
    sampler = AliasSampler(draws.zipf(MILLION))
    floor = alias_floor(MILLION, MILLION)
    _print_split("a million alias draws", lambda: sampler.sample(MILLION), _alias_kernels, MILLION, floor)
