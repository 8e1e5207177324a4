"""One draw and two updates in a user's compiled loop, against a plain binary sum tree written in Numba."""

from __future__ import annotations

from functools import partial

import numba
import numpy as np

from arraysample import SumTree
from benchmarks.timing import print_header, print_row, race

STEPS = 20_000


@numba.njit
def _ours(tree: SumTree, weights: np.ndarray) -> None:
    last = len(tree) - 1
    for weight in weights:
        item = tree.sample()
        tree[item] = weight
        tree[(item + 1) & last] = weight


@numba.njit
def _set(heap: np.ndarray, item: int, weight: float) -> None:
    node = item + len(heap) // 2
    heap[node] = weight
    while node > 1:
        node >>= 1
        heap[node] = heap[2 * node] + heap[2 * node + 1]


@numba.njit
def _plain(heap: np.ndarray, weights: np.ndarray) -> None:
    items = len(heap) // 2
    for weight in weights:
        node, target = 1, np.random.random() * heap[1]
        while node < items:
            node *= 2
            if heap[node] <= target:
                target -= heap[node]
                node += 1
        _set(heap, node - items, weight)
        _set(heap, (node + 1) & (items - 1), weight)


def _heap(leaves: np.ndarray) -> np.ndarray:
    levels = [leaves]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0].reshape(-1, 2).sum(1))
    return np.concatenate([[0.0], *levels])


def main() -> None:
    print_header("In a user's own Numba code")
    rng = np.random.default_rng(0)
    for bits in (10, 20):
        leaves, weights = rng.uniform(0.5, 2, 2**bits), rng.uniform(0.5, 2, STEPS)
        entrants = {
            "ours": partial(_ours, SumTree.from_weights(leaves), weights),
            "binary tree": partial(_plain, _heap(leaves), weights),
        }
        print_row(f"Inside `njit`: {STEPS:,} times draw one and set two, of {2**bits:,}", race(entrants))
