"""What it costs to take arrays from a framework, and to hand results to one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np

import arraysample
from benchmarks import released
from benchmarks.timing import print_header, print_row, race

CAPACITY = 4096
BATCH = 32


def filled_buffer(
    package: ModuleType, framework: str, bits: int = 32, repeats: int = 1
) -> arraysample.ReplayBuffer:
    """Return a buffer of CartPole's transitions, with each field `repeats` times as wide."""
    rng = np.random.default_rng(0)
    widths = {"obs": 4, "next_obs": 4, "reward": 1}
    items = {name: rng.random((CAPACITY, width * repeats), f"float{bits}") for name, width in widths.items()}
    items["action"] = rng.integers(0, 4, (CAPACITY, repeats), f"int{bits}")
    buffer = package.ReplayBuffer(CAPACITY, framework=framework, seed=0)
    buffer.extend(items)
    return buffer


def calls(package: ModuleType, framework: str) -> dict[str, Callable[[], object]]:
    """Return small calls, whose time is mostly the hand-off, with inputs of the framework."""
    rng = np.random.default_rng(0)
    buffer = filled_buffer(package, framework)
    tree = package.SumTree.from_weights(rng.random(CAPACITY), framework=framework, seed=0)
    indices, values = tree.sample(BATCH), package.convert(rng.random(BATCH, np.float32), framework)
    batch, _ = buffer.sample(BATCH), buffer.sample(BATCH)  # As with a prefetch, not the latest batch.
    item = buffer[0]
    return {
        "`tree.sample`": partial(tree.sample, BATCH),
        "`tree[indices] = values`": partial(tree.__setitem__, indices, values),
        "`buffer.sample`": partial(buffer.sample, BATCH),
        "`buffer.update`": partial(buffer.update, batch, values),
        "`buffer.add`": partial(filled_buffer(package, framework).add, item),
        "`convert` of an item": partial(package.convert, filled_buffer(package, "numpy")[0], framework),
    }


def list_calls(package: ModuleType) -> dict[str, Callable[[], object]]:
    tree, buffer = package.SumTree(CAPACITY), package.ReplayBuffer(CAPACITY)
    return {
        "`tree[index] = value`": partial(tree.__setitem__, 3, 0.5),
        "`tree[list] = list`": partial(tree.__setitem__, list(range(BATCH)), [0.5] * BATCH),
        "`buffer.add` of lists": partial(buffer.add, {"obs": [0.5] * 4, "tokens": [1, 2, 3]}),
    }


def main() -> None:
    timed = partial(race, rounds=61, turn=0.004)
    print_header("A batch of 64-bit fields to torch, against one of 32-bit fields")
    wide = filled_buffer(arraysample, "torch", 64)
    for peer, repeats in (("as many bytes", 2), ("as many values", 1)):
        narrow = filled_buffer(arraysample, "torch", 32, repeats)
        for size in (32, 256):
            times = timed({"ours": partial(wide.sample, size), peer: partial(narrow.sample, size)})
            print_row(f"`buffer.sample({size})`", times, 1)

    print_header(f"Hand-offs at batch {BATCH}, against the first release")
    for inputs, make in {
        **{name: partial(calls, framework=name) for name in ("numpy", "torch", "jax")},
        "Python numbers": list_calls,
    }.items():
        ours, theirs = make(arraysample), make(released.package())
        for work in ours:
            print_row(f"{work}, {inputs}", timed({"ours": ours[work], released.COMMIT: theirs[work]}), 0.97)
