"""Neighbours. A chunk of draws goes through each stage together, so its cache misses overlap.

`kernels.shared.graph` describes the arrays. An unweighted graph's `weights`, `table` and `totals` are empty.
"""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.graph import (
    Edges,
    aim,
    as_graph,
    bad_node,
    coin_and_fraction,
    distinct_edges,
    distinct_scratch,
    edge_in_group,
    edges_of,
    group_of,
    table_entry,
)
from ..shared.layout import BAD_INDEX, COUNTER, KEY, OK
from ..shared.signatures import Floats, Ints, Mutable
from ..shared.tree import Pointer
from .intrinsics import prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import AHEAD, CHUNK


@shared
def any_bad_node(nodes: Pointer, edges: Edges) -> bool:
    bad = False
    for j in range(len(nodes)):
        bad |= bad_node(nodes[j], len(edges[0]) - 1)
    return bad


@routine
def propose_all(graph: tuple, key: int, draws: tuple, count: int, found: Pointer, spares: Pointer) -> None:
    """Give the results of `propose` for at most CHUNK `draws`, which are `(nodes, counters, attempts)`."""
    (offsets, columns, weights, table, weighted), (nodes, counters, attempts) = graph, draws
    starts, stops, edges = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    for j in range(count):
        starts[j], stops[j] = edges_of(offsets, nodes[j])
    if weighted:
        coins, fractions = scratch(CHUNK, np.uint64), scratch(CHUNK, np.float64)
        for j in range(count):
            edges[j], spares[j] = aim(starts[j], stops[j], True, key, counters[j], attempts[j])
        for j in range(count):
            prefetch(table, table_entry(nodes[j], starts[j], edges[j]))
        for j in range(count):
            coins[j], fractions[j] = coin_and_fraction(key, counters[j], attempts[j])
        for j in range(count):
            entry = table[table_entry(max(nodes[j], 0), starts[j], edges[j])]
            edges[j] = group_of(entry, starts[j], edges[j], coins[j])
            prefetch(weights, edges[j])
            prefetch(columns, edges[j])
        for j in range(count):
            if starts[j] < stops[j]:
                edges[j] = edge_in_group(weights, edges[j], starts[j], stops[j], fractions[j])
    else:
        for j in range(count):
            slot, spares[j] = aim(starts[j], stops[j], False, key, counters[j], attempts[j])
            edges[j] = starts[j] + slot
        for j in range(count):
            prefetch(columns, edges[j])
    for j in range(count):
        found[j] = columns[edges[j]] if starts[j] < stops[j] else -1


@kernel("out")
def sample_neighbours(edges: Edges, nodes: Ints, stream: Mutable[Ints], out: Mutable[Ints]) -> int:
    """Draw as many neighbours of each of `nodes`, with replacement."""
    if any_bad_node(nodes, edges):
        return BAD_INDEX
    graph, width, key, counter = as_graph(edges), len(out) // max(len(nodes), 1), stream[KEY], stream[COUNTER]
    sources, counters, attempts = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    spares = scratch(CHUNK, np.float64)
    row = column = 0
    for start in range(0, len(out), CHUNK):
        size = min(CHUNK, len(out) - start)
        for j in range(size):
            sources[j], counters[j], attempts[j] = nodes[row], counter + start + j, 0
            column += 1
            if column == width:
                prefetch(graph[0], nodes[min(row + AHEAD, len(nodes) - 1)])
                row, column = row + 1, 0
        propose_all(graph, key, (sources, counters, attempts), size, shifted(out, start), spares)
    stream[COUNTER] += len(out)
    return OK


@kernel(
    lambda edges, out: len(out) * (8 if len(edges[3]) else 1),
    scratch=lambda edges, width: distinct_scratch(edges[1].size, edges[3].size > 0, width),
)
def distinct_neighbours(
    edges: Edges,
    meta: Ints,
    nodes: Ints,
    stream: Mutable[Ints],
    width: int,
    out: Mutable[Ints],
    sums: Mutable[Floats],
    links: Mutable[Ints],
) -> int:
    """`sample_neighbours`, where every run of `width` is drawn without replacement."""
    if any_bad_node(nodes, edges):
        return BAD_INDEX
    graph, own, key, counter = as_graph(edges), (sums, links), stream[KEY], stream[COUNTER]
    per_node = len(out) // max(len(nodes), 1)
    for k in range(len(nodes)):
        prefetch(graph[0], nodes[min(k + AHEAD, len(nodes) - 1)])
        for first in range(k * per_node, (k + 1) * per_node, max(width, 1)):
            distinct_edges(graph, meta, own, nodes[k], key, counter + first, shifted(out, first), width)
    for j in range(len(out)):
        prefetch(graph[1], out[min(j + CHUNK, len(out) - 1)])
        out[j] = graph[1][out[j]] if out[j] >= 0 else -1
    stream[COUNTER] += len(out)
    return OK
