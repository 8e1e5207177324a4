"""Random walks. A chunk of walkers advances together, so that their cache misses overlap."""

from __future__ import annotations

import numpy as np

from ..shared.graph import Edges, as_graph, edges_of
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
from ..shared.signatures import Floats, Ints, Mutable
from ..shared.tree import Pointer
from .graph import any_bad_node, propose_all
from .intrinsics import prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import CHUNK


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
    """Give the results of `find` for the walkers in `asking`, which is used up. No source may lack edges."""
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
        # From the last, so that a walker that has ended can give its place to one that has had its turn.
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


@kernel(lambda p, q, out: len(out) * (1 if p == 1.0 == q else 8), parts=["starts", "out"])
def walk_graph(
    edges: Edges, totals: Floats, starts: Ints, p: float, q: float, stream: Mutable[Ints], out: Mutable[Ints]
) -> int:
    """Fill a row of `out` for each of `starts`. The step from `out[j]` has the stream's counter plus j."""
    if any_bad_node(starts, edges):
        return BAD_INDEX
    count, width = len(starts), len(out) // max(len(starts), 1)
    graph, key, counter = as_graph(edges), stream[KEY], stream[COUNTER]
    for k in range(count):
        out[k * width] = starts[k]
    if (p != 1.0 or q != 1.0) and width > 2:
        walk_with_bias(graph, totals, p, q, count, width, key, counter, out)
    else:
        walk_together(graph, count, width, key, counter, out)
    stream[COUNTER] += len(out)
    return OK
