"""Starting, a replay step and a tree step, beside any earlier commit."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np

import arraysample
from benchmarks import released
from benchmarks.timing import Fed, print_header, print_row, race

MILLION = 10**6

_FIRST_BATCH = """
import importlib, sys, time
sys.path.append(sys.argv[1])
start = time.perf_counter()
buffer = importlib.import_module(sys.argv[2]).ReplayBuffer(8)
buffer.add({"obs": [0.5, 1.5], "reward": 1.0})
buffer.update(buffer.sample(1), 1)
print(time.perf_counter() - start)
"""


def in_new_process(script: str, cache: str, *arguments: object) -> float:
    """Return the number that a script prints, with its kernels cached in `cache` alone."""
    environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "XDG_CACHE_HOME": cache}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return float(subprocess.check_output(command, env=environment, cwd=released.ROOT))


def starting(commit: str, rounds: int) -> None:
    """Time new processes by turns: in each round one with an empty cache, and three with what that left."""
    folders = {"ours": released.ROOT / "arraysample", commit: released.unpacked(commit)}
    samples: list[dict[str, list[float]]] = [{name: [] for name in folders} for _ in range(2)]
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for warm in (False, True, True, True):
                for name, folder in folders.items():
                    own = os.path.join(cache, folder.name)
                    samples[warm][name].append(in_new_process(_FIRST_BATCH, own, folder.parent, folder.name))
    print_header("Import, and the first `add`, `sample` and `update`")
    for label, times in zip(("empty cache", "warm cache"), samples, strict=True):
        print_row(label, {name: statistics.median(each) for name, each in times.items()})


def steps(commit: str) -> None:
    rng = np.random.default_rng(0)
    shapes = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()}
    items = {name: rng.random((MILLION, *shape), np.float32) for name, shape in shapes.items()}
    weights, replay, trees = rng.uniform(0.5, 2, MILLION), {}, {}
    for name, package in (("ours", arraysample), (commit, released.package(commit))):
        buffer, tree = package.ReplayBuffer(MILLION, seed=0), package.SumTree.from_weights(weights)
        buffer.extend(items, weights)
        replay[name] = lambda values, _, buffer=buffer: buffer.update(buffer.sample(len(values)), values)
        trees[name] = lambda values, targets, tree=tree: tree.__setitem__(tree.search(targets), values)

    print_header("One step, a million items")
    for work, entrants in (("sample + update", replay), ("search + update", trees)):
        for size in (32, 256, 4096):

            def feed(calls: int, size: int = size) -> zip:
                return zip(
                    *(rng.uniform(low, high, (calls, size)) for low, high in ((0.5, 2), (0, MILLION))),
                    strict=True,
                )

            print_row(
                f"{work}, batch {size}", race({name: Fed(step, feed) for name, step in entrants.items()})
            )
