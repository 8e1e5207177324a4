"""`search`, then an update of what it found, against torchrl's and tianshou's trees."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tianshou.data import SegmentTree
from torchrl._torchrl import SumSegmentTreeFp64

from arraysample import SumTree
from benchmarks.timing import Fed, print_header, print_row, race

rng = np.random.default_rng(0)


def weights(shape: int | tuple[int, ...]) -> np.ndarray:
    """From 0.9 to 1.1, so that 0.9 times the items is below the total whatever is updated."""
    return rng.uniform(0.9, 1.1, shape)


def feed(items: int, batch: int) -> Callable:
    return lambda calls: zip(
        rng.uniform(0, 0.9 * items, (calls, batch)), weights((calls, batch)), strict=True
    )


def step_of(tree: SumTree) -> Callable:
    def step(targets: np.ndarray, values: np.ndarray) -> None:
        tree[tree.search(targets)] = values

    return step


def steps(items: int) -> dict[str, Callable]:
    start, everything = weights(items), np.arange(items)
    ours, torchrl, tianshou = SumTree.from_weights(start), SumSegmentTreeFp64(items), SegmentTree(items)
    torchrl.update(everything, start)
    tianshou[everything] = start

    def torchrl_step(targets: np.ndarray, values: np.ndarray) -> None:
        torchrl.update(torchrl.scan_lower_bound(targets), values)

    def tianshou_step(targets: np.ndarray, values: np.ndarray) -> None:
        tianshou[tianshou.get_prefix_sum_idx(targets)] = values

    return {"ours": step_of(ours), "torchrl": torchrl_step, "tianshou": tianshou_step}


def main() -> None:
    print_header("Sum tree, a million items")
    entrants = steps(10**6)
    for batch in (1, 32, 256, 4096):
        times = race({name: Fed(step, feed(10**6, batch)) for name, step in entrants.items()})
        print_row(f"Tree search + update, batch {batch}", times)
