"""One hop of a sampled subgraph. Drawing, gathering and relabelling are apart, so their cache misses overlap.

`kernels.shared.subgraph` describes the arrays. An unweighted graph's `weights` and `meta` are empty.
"""

from __future__ import annotations

import numpy as np

from ..shared.graph import distinct_scratch
from ..shared.layout import COUNTER, KEY
from ..shared.philox import philox
from ..shared.signatures import Floats, Ints, Ints32, Mutable
from ..shared.subgraph import ID_BITS, ID_MASK, TOP_MARK, Graph, choose_edges, edge_count
from .intrinsics import prefetch, shifted
from .jit import kernel
from .walk import AHEAD

_LAG = 96  # Edges between the prefetch of a pair and its use.


@kernel("nodes")
def mark_nodes(marks: Mutable[Ints32], nodes: Ints, present: bool) -> None:
    """Give each of `nodes` the mark of its first place among them, or else take its mark away."""
    for j in range(len(nodes) - 1, -1, -1):
        prefetch(marks, nodes[max(j - AHEAD, 0)])
        marks[nodes[j]] = np.int32(TOP_MARK - j if present else 0)


@kernel("frontier")
def count_edges(offsets: Ints32, frontier: Ints, fanout: int, replace: bool, bounds: Mutable[Ints]) -> int:
    """Find where each node's edges begin among those of the hop, and return how many those are."""
    total = bounds[0] = 0
    for k in range(len(frontier)):
        prefetch(offsets, frontier[min(k + AHEAD, len(frontier) - 1)])
        total += edge_count(offsets[frontier[k] + 1] - offsets[frontier[k]], fanout, replace)
        bounds[k + 1] = total
    return total


@kernel(
    "ids",
    scratch=lambda graph, fanout, replace: distinct_scratch(
        graph[1].size, graph[2].size > 0, 0 if replace else max(fanout, 0)
    ),
)
def draw_edges(
    graph: Graph,
    frontier: Ints,
    first_place: int,
    bounds: Ints,
    fanout: int,
    replace: bool,
    stream: Mutable[Ints],
    sources: Mutable[Ints],
    targets: Mutable[Ints],
    ids: Mutable[Ints],
    sums: Mutable[Floats],
    links: Mutable[Ints],
) -> None:
    """Draw edges into `frontier`, whose places count from `first_place`. The `sources` are still nodes."""
    (offsets, pairs, _, _), key, counter, total = graph, stream[KEY], stream[COUNTER], len(ids)
    for j in range(total // 2):
        first, second = philox(key, counter + j, 0)
        ids[2 * j], ids[2 * j + 1] = np.int64(first), np.int64(second)
    if total % 2:
        ids[total - 1] = np.int64(philox(key, counter + total // 2, 0)[0])
    draws = fanout, replace, key, sums, links
    gathered = 0
    for k in range(len(frontier)):
        prefetch(offsets, frontier[min(k + AHEAD, len(frontier) - 1)])
        start, stop = bounds[k], bounds[k + 1]
        choose_edges(graph, draws, frontier[k], counter + start, shifted(ids, start), stop - start)
        for j in range(start, stop):
            prefetch(pairs, ids[j])
            targets[j] = first_place + k
        while gathered < (stop - _LAG if stop < total else total):
            pair = pairs[ids[gathered]]
            sources[gathered], ids[gathered] = pair >> ID_BITS, pair & ID_MASK
            gathered += 1
    stream[COUNTER] = counter + total


@kernel("sources")
def place_sources(marks: Mutable[Ints32], nodes: Mutable[Ints], known: int, sources: Mutable[Ints]) -> int:
    """Replace `sources` by their places, add the new ones to `nodes[:known]`, and return how many it has.

    `nodes` needs one spare entry, since a branch on whether a node is new could not be predicted.
    """
    for j in range(len(sources)):
        prefetch(marks, sources[min(j + AHEAD, len(sources) - 1)])
        node = nodes[known] = sources[j]
        place = min(TOP_MARK - marks[node], known)
        sources[j], marks[node] = place, np.int32(TOP_MARK - place)
        known += place == known
    return known
