"""Neighbours and walks. A chunk of draws goes through each stage together, so its cache misses overlap.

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
from ..shared.node2vec import (
    REJECTED,
    exact_step,
    height_of,
    levels_of,
    most_attempts,
    question,
    verdict,
    verdict_in_strip,
)
from ..shared.tree import Pointer
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import AHEAD, CHUNK

Array = np.ndarray


@shared
def _graph(offsets: Array, columns: Array, weights: Array, table: Array) -> tuple:
    return pointer(offsets), pointer(columns), pointer(weights), pointer(table), len(table) > 0


@shared
def _any_bad_node(nodes: Array, offsets: Array) -> bool:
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
    if _any_bad_node(nodes, offsets):
        return BAD_INDEX
    caller = begin_work(len(out))
    graph, width = _graph(offsets, columns, weights, table), len(out) // max(len(nodes), 1)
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
    if _any_bad_node(nodes, offsets):
        return BAD_INDEX
    caller = begin_work(len(out) * (8 if len(table) else 1))
    graph, own = _graph(offsets, columns, weights, table), (pointer(sums), pointer(links))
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


@routine
def walk_together(graph: tuple, count: int, width: int, key: int, counter: int, out: Pointer) -> None:
    """Continue walks without bias, whose rows of `out` begin with their starts."""
    nodes, counters, attempts = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    spares = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size, walks = min(CHUNK, count - start), shifted(out, start * width)
        for j in range(size):
            nodes[j], counters[j], attempts[j] = walks[j * width], counter + (start + j) * width, 0
        for step in range(1, width):
            propose_all(graph, key, (nodes, counters, attempts), size, nodes, spares)
            for j in range(size):
                prefetch(graph[0], nodes[j])
                walks[j * width + step] = nodes[j]
                counters[j] += 1


@routine
def find_all(
    graph: tuple, asking: Pointer, count: int, sources: Pointer, targets: Pointer, edges: Pointer
) -> None:
    """Give the results of `find` for the lanes in `asking`, which is used up. No source may lack edges."""
    offsets, columns = graph[0], graph[1]
    sizes = scratch(CHUNK, np.int64)
    for k in range(count):
        j = asking[k]
        edges[j], sizes[j] = offsets[sources[j]], offsets[sources[j] + 1] - offsets[sources[j]]
        prefetch(columns, edges[j] + (sizes[j] >> 1))
    while count:
        kept = 0
        for k in range(count):
            j = asking[k]
            half = sizes[j] >> 1
            difference = targets[j] - columns[edges[j] + half]
            # Masks rather than branches, which would be mispredicted half of the time.
            before, beyond = difference >> 63, -difference >> 63
            edge = edges[j] + (half & ~before) - beyond
            size = (half & before) | ((sizes[j] - half - 1) & beyond)
            prefetch(columns, edge + (size >> 1))
            edges[j], sizes[j] = edge | ((before | beyond) & ((size - 1) >> 63)), size
            asking[kept] = j
            kept += size > 0
        count = kept


@routine
def walk_with_bias(
    graph: tuple,
    totals: Pointer,
    p: float,
    q: float,
    count: int,
    width: int,
    key: int,
    counter: int,
    out: Pointer,
) -> None:
    """`walk_together` by node2vec's `step`. A round is one attempt of each walker, wherever it has got to."""
    offsets, weighted, levels = graph[0], graph[4], levels_of(p, q)
    nodes, counters, attempts = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    previous, lasts, shares = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64), scratch(CHUNK, np.float64)
    found, heights, asking = scratch(CHUNK, np.int64), scratch(CHUNK, np.float64), scratch(CHUNK, np.int64)
    sources, targets, edges = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    begun = size = 0
    while True:
        while size < CHUNK and begun < count:
            place = begun * width
            previous[size], nodes[size], shares[size], attempts[size] = -1, out[place], 1.0, 0
            counters[size], lasts[size] = counter + place, counter + place + width - 1
            begun, size = begun + 1, size + 1
        if size == 0:
            return
        propose_all(graph, key, (nodes, counters, attempts), size, found, heights)
        asked = 0
        for j in range(size):
            start, stop = edges_of(offsets, nodes[j])
            edges[j] = -1
            if previous[j] < 0 or found[j] < 0:
                heights[j] = -1.0  # Below every level.
            elif attempts[j] == most_attempts(levels, stop - start):
                found[j], heights[j] = exact_step(graph, p, q, previous[j], nodes[j], key, counters[j]), -1.0
            else:
                heights[j] = height_of(levels, weighted, stop - start, shares[j], heights[j])
                needed, sources[j], targets[j] = question(levels, previous[j], nodes[j], found[j], heights[j])
                asking[asked] = j
                asked += needed
        find_all(graph, asking, asked, sources, targets, edges)
        moving = 0
        for j in range(size):
            if heights[j] >= 1.0:
                found[j], shares[j] = verdict_in_strip(
                    graph, totals, levels, previous[j], nodes[j], heights[j], edges[j]
                )
            else:
                found[j] = verdict(levels, previous[j], found[j], heights[j], edges[j])
            attempts[j] += 1
            asking[moving] = j
            moving += found[j] != REJECTED
        # From the last, so that a walker that has ended can give its lane to one that has had its turn.
        for k in range(moving - 1, -1, -1):
            j = asking[k]
            prefetch(offsets, found[j])
            previous[j], nodes[j], shares[j], attempts[j] = nodes[j], found[j], 1.0, 0
            counters[j] += 1
            out[counters[j] - counter] = found[j]
            if counters[j] == lasts[j]:
                size -= 1
                previous[j], nodes[j], shares[j] = previous[size], nodes[size], shares[size]
                counters[j], lasts[j], attempts[j] = counters[size], lasts[size], attempts[size]


@kernel
def walk_graph(
    offsets: Array,
    columns: Array,
    weights: Array,
    table: Array,
    totals: Array,
    starts: Array,
    p: float,
    q: float,
    stream: Array,
    out: Array,
) -> int:
    """Fill a row of `out` for each of `starts`. The step from `out[j]` has the stream's counter plus j."""
    if _any_bad_node(starts, offsets):
        return BAD_INDEX
    count, width = len(starts), len(out) // max(len(starts), 1)
    biased = (p != 1.0 or q != 1.0) and width > 2
    caller = begin_work(len(out) * (8 if biased else 1))
    graph, key, counter = _graph(offsets, columns, weights, table), stream[KEY], stream[COUNTER]
    for k in range(count):
        out[k * width] = starts[k]
    if biased:
        walk_with_bias(graph, pointer(totals), p, q, count, width, key, counter, pointer(out))
    else:
        walk_together(graph, count, width, key, counter, pointer(out))
    stream[COUNTER] += len(out)
    end_work(caller)
    return OK
