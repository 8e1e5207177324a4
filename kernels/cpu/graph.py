"""Neighbours. A chunk of draws goes through each stage together, so its cache misses overlap.

`kernels.shared.graph` describes the arrays. An unweighted graph's `weights`, `table` and `totals` are empty.
"""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.graph import (
    aim,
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
from ..shared.tree import Pointer
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import AHEAD, CHUNK

Array = np.ndarray


@shared
def as_graph(offsets: Array, columns: Array, weights: Array, table: Array) -> tuple:
    return pointer(offsets), pointer(columns), pointer(weights), pointer(table), len(table) > 0


@shared
def any_bad_node(nodes: Array, offsets: Array) -> bool:
    bad = False
    for j in range(len(nodes)):
        bad |= bad_node(nodes[j], len(offsets) - 1)
    return bad


@routine
def propose_all(graph: tuple, key: int, lanes: tuple, count: int, found: Pointer, spares: Pointer) -> None:
    """Give the results of `propose` for at most CHUNK `lanes`, which are `(nodes, counters, attempts)`."""
    (offsets, columns, weights, table, weighted), (nodes, counters, attempts) = graph, lanes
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


@routine
def draw_neighbours(
    graph: tuple, given: Pointer, count: int, width: int, key: int, counter: int, out: Pointer
) -> None:
    nodes, counters, attempts = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    spares = scratch(CHUNK, np.float64)
    row = column = 0
    for start in range(0, count * width, CHUNK):
        size = min(CHUNK, count * width - start)
        for j in range(size):
            nodes[j], counters[j], attempts[j] = given[row], counter + start + j, 0
            column += 1
            if column == width:
                prefetch(graph[0], given[min(row + AHEAD, count - 1)])
                row, column = row + 1, 0
        propose_all(graph, key, (nodes, counters, attempts), size, shifted(out, start), spares)


@kernel
def sample_neighbours(
    offsets: Array, columns: Array, weights: Array, table: Array, nodes: Array, stream: Array, out: Array
) -> int:
    """Draw as many neighbours of each of `nodes`, with replacement."""
    if any_bad_node(nodes, offsets):
        return BAD_INDEX
    caller = begin_work(len(out))
    graph, width = as_graph(offsets, columns, weights, table), len(out) // max(len(nodes), 1)
    draw_neighbours(graph, pointer(nodes), len(nodes), width, stream[KEY], stream[COUNTER], pointer(out))
    stream[COUNTER] += len(out)
    end_work(caller)
    return OK


@kernel
def _distinct_neighbours(
    offsets: Array,
    columns: Array,
    weights: Array,
    table: Array,
    meta: Array,
    nodes: Array,
    stream: Array,
    width: int,
    out: Array,
    sums: Array,
    links: Array,
) -> int:
    if any_bad_node(nodes, offsets):
        return BAD_INDEX
    caller = begin_work(len(out) * (8 if len(table) else 1))
    graph, own = as_graph(offsets, columns, weights, table), (pointer(sums), pointer(links))
    result, key, counter = pointer(out), stream[KEY], stream[COUNTER]
    per_node = len(out) // max(len(nodes), 1)
    for k in range(len(nodes)):
        prefetch(graph[0], nodes[min(k + AHEAD, len(nodes) - 1)])
        for first in range(k * per_node, (k + 1) * per_node, max(width, 1)):
            distinct_edges(
                graph, pointer(meta), own, nodes[k], key, counter + first, shifted(result, first), width
            )
    for j in range(len(out)):
        prefetch(graph[1], result[min(j + CHUNK, len(out) - 1)])
        result[j] = graph[1][result[j]] if result[j] >= 0 else -1
    stream[COUNTER] += len(out)
    end_work(caller)
    return OK


def distinct_neighbours(
    offsets: Array,
    columns: Array,
    weights: Array,
    table: Array,
    meta: Array,
    nodes: Array,
    stream: Array,
    width: int,
    out: Array,
) -> int:
    """`sample_neighbours`, where every run of `width` is drawn without replacement."""
    sums, links = distinct_scratch(len(columns), len(table) > 0, width)
    own = np.empty(sums), np.empty(links, np.int64)
    return _distinct_neighbours(offsets, columns, weights, table, meta, nodes, stream, width, out, *own)
