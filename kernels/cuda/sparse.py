"""Draws from a sparse matrix: negatives, neighbours and walks."""

from __future__ import annotations

import numpy as np

from ..shared import graph, negatives
from ..shared.layout import OK
from .launcher import Array, Launcher, take_draws

Arrays = tuple[Array, ...]

_SCRATCH_WORDS = 2**24  # About 130 MB. Past that, fewer threads share the rows.


def _workers(runs: int, words: int) -> int:
    """Return how many threads can each have `words` of scratch."""
    return max(1, min(runs, _SCRATCH_WORDS // max(words, 1)))


def sample_negatives(
    gpu: Launcher, arrays: tuple, chosen: Array, stream: np.ndarray, width: int, needed: int, out: Array
) -> int:
    lengths = negatives.distinct_scratch(needed) if needed > 1 and out.size else (0, 0, 0)
    workers = _workers(out.size // max(needed, 1), sum(lengths))
    own = map(gpu.driver.empty, (workers * length for length in lengths), (np.float64, np.int64, np.int64))
    draws = (chosen, chosen.size, *take_draws(stream, out.size), width, needed, out)
    call = gpu.new_call("sample_negatives")
    table, rows, trees, drawable = arrays
    sampler = table, *rows, *trees, drawable, drawable.size
    gpu.spread("sample_negatives", workers, *sampler, *draws, *own, workers, *call)
    return OK


distinct_negatives = sample_negatives


def read_negatives(
    gpu: Launcher,
    rows: Arrays,
    weights: Array,
    size: int,
    left: Array,
    chosen: Array,
    items: Array,
    out: Array,
) -> int:
    sampler = (*rows, weights, size, left, left.size)
    asked = (chosen, chosen.size, items, items.size // max(chosen.size, 1), out)
    gpu.spread("read_negatives", out.size, *sampler, *asked, *gpu.new_call("read_negatives"))
    return OK


def _graph_call(arrays: Arrays, nodes: Array, stream: np.ndarray, out: Array) -> tuple:
    """Return the arguments that every graph kernel begins with."""
    offsets, _, _, table = arrays
    given = (nodes, nodes.size, out.size // max(nodes.size, 1))
    return *arrays, table.size, offsets.size - 1, *given, *take_draws(stream, out.size), out


def sample_neighbours(gpu: Launcher, edges: Arrays, nodes: Array, stream: np.ndarray, out: Array) -> int:
    arguments = _graph_call(edges, nodes, stream, out)
    gpu.spread("sample_neighbours", out.size, *arguments, *gpu.new_call("sample_neighbours"))
    return OK


def distinct_neighbours(
    gpu: Launcher, edges: Arrays, meta: Array, nodes: Array, stream: np.ndarray, width: int, out: Array
) -> int:
    sums, links = graph.distinct_scratch(edges[1].size, edges[3].size > 0, width)
    workers = _workers(out.size // max(width, 1), sums + links)
    empty = gpu.driver.empty
    own = (empty(workers * sums, np.float64), sums, empty(workers * links, np.int64), links, workers)
    arguments = _graph_call(edges, nodes, stream, out)
    gpu.spread(
        "distinct_neighbours", workers, *arguments, meta, width, *own, *gpu.new_call("sample_neighbours")
    )
    return OK


def walk_graph(
    gpu: Launcher,
    edges: Arrays,
    totals: Array,
    starts: Array,
    p: float,
    q: float,
    stream: np.ndarray,
    out: Array,
) -> int:
    arguments = _graph_call(edges, starts, stream, out)
    gpu.spread("walk_graph", starts.size, *arguments, totals, p, q, *gpu.new_call("walk_graph"))
    return OK
