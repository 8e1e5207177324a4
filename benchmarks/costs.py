"""What is paid besides steady-state time: the first call, and memory."""

from __future__ import annotations

import os
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from arraysample import AliasSampler, ReplayBuffer, SumTree, TrajectoryBuffer
from benchmarks import beside
from benchmarks.timing import duration, print_header

MILLION = 10**6

FIRST_CALLS = {
    "`import arraysample`": "",
    "Import, build a tree, search, update": "tree = SumTree.from_weights([1]); tree[tree.search([0])] = 1",
    "Import, build an alias table, draw": "AliasSampler([1]).sample(1)",
    "Import, `add`, `sample`, `update`": "b = ReplayBuffer(8); b.add(1); b.update(b.sample(1), 1)",
}


def _in_new_process(code: str, cache: str) -> float:
    script = f"""
import time
start = time.perf_counter()
from arraysample import *
{code}
print(time.perf_counter() - start)
"""
    return beside.in_new_process(script, cache)


def _bytes_kept(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        result = work()
        kept = tracemalloc.get_traced_memory()[0]
        del result
        return kept
    finally:
        tracemalloc.stop()


def _buffer(cls: type) -> object:
    buffer = cls(MILLION, normalize="buffer")
    buffer.add(
        *((np.zeros(165, np.uint8),) if cls is ReplayBuffer else (np.zeros((1, 165), np.uint8), [False]))
    )
    return buffer


def _growth_over_a_million_steps() -> int:
    """In resident bytes, which unlike `tracemalloc` count torch's own allocations. Linux only."""
    buffer, parameter = ReplayBuffer(1000, framework="torch"), torch.ones(32, requires_grad=True)
    resident = []
    for steps in (10_000, MILLION):
        for _ in range(steps):
            buffer.add({"obs": np.zeros(17, np.float32), "reward": 0.0})
            batch = buffer.sample(32)
            buffer.update(batch, parameter * batch.weights)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    return resident[1] - resident[0]


def main() -> None:
    print_header("The first call", ("Work", "First process", "Later processes"))
    for work, code in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (_in_new_process(code, cache) for _ in range(4))
        print(f"| {work} | {duration(first)} | {duration(statistics.median(later))} |", flush=True)

    print_header("Memory, a million items", ("Object", "Bytes an item"))
    weights = np.ones(MILLION)
    for name, build, payload in (
        ("`SumTree`", lambda: SumTree.from_weights(weights), 0),
        ("`AliasSampler`", lambda: AliasSampler(weights), 0),
        ("`ReplayBuffer`, beyond a payload of 165", lambda: _buffer(ReplayBuffer), 165),
        ("`TrajectoryBuffer`, beyond a payload of 165", lambda: _buffer(TrajectoryBuffer), 165),
    ):
        build()  # Compiling allocates too.
        print(f"| {name} | {_bytes_kept(build) / MILLION - payload:.1f} |", flush=True)
    growth = _growth_over_a_million_steps()
    print(f"\nGrowth over a million steps with priorities that require gradients: {growth:,} bytes")
