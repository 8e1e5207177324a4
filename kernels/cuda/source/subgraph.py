"""One hop of a sampled subgraph. The host has checked the seeds, so nothing here rejects a call."""

from __future__ import annotations

import numpy as np
from numba import cuda

from ...shared.philox import philox
from ...shared.signatures import Floats, Ints, Ints32
from ...shared.subgraph import ID_BITS, ID_MASK, TOP_MARK, Graph, choose_edges, edge_count
from .common import Draws, atomic_max, kernel, own, shifted, thread, threads, twin


@kernel
def running_sums(values: Ints, count: int, partials: Ints) -> None:
    """One block replaces each of `values[: count + 1]` by the sum of those before it."""
    each = (count + threads() - 1) // threads()
    start, stop, total = thread() * each, min((thread() + 1) * each, count), 0
    for j in range(start, stop):
        total += values[j]
    partials[thread()] = total
    cuda.syncthreads()
    total = 0
    for other in range(thread()):
        total += partials[other]
    for j in range(start, stop):
        values[j], total = total, total + values[j]
    if thread() == threads() - 1:
        values[count] = total


@kernel
def count_edges(offsets: Ints32, frontier: Ints, count: int, fanout: int, replace: int, counts: Ints) -> None:
    for k in range(thread(), count, threads()):
        counts[k] = edge_count(offsets[frontier[k] + 1] - offsets[frontier[k]], fanout, replace != 0)


@twin
def draw_edges(
    graph: Graph,
    frontier: Ints,
    first_place: int,
    bounds: Ints,
    fanout: int,
    replace: bool,
    stream: Draws,
    sources: Ints,
    targets: Ints,
    ids: Ints,
    sums: Floats,
    links: Ints,
) -> None:
    pairs, (key, counter) = graph[1], stream
    draws = fanout, replace != 0, key, own(sums), own(links)
    for k in range(thread(), len(frontier), threads()):
        start, stop = bounds[k], bounds[k + 1]
        for j in range(start, stop):
            first, second = philox(key, counter + (j >> 1), 0)
            ids[j] = np.int64(second if j & 1 else first)
        choose_edges(graph, draws, frontier[k], counter + start, shifted(ids, start), stop - start)
        for j in range(start, stop):
            pair = pairs[ids[j]]
            sources[j], targets[j], ids[j] = pair >> ID_BITS, first_place + k, pair & ID_MASK


@kernel
def mark_nodes(marks: Ints32, nodes: Ints, count: int, first_place: int, present: int) -> None:
    for j in range(thread(), count, threads()):
        if present:
            atomic_max(marks, nodes[j], np.int32(TOP_MARK - first_place - j))
        else:
            marks[nodes[j]] = 0


@kernel
def flag_new_nodes(marks: Ints32, sources: Ints, count: int, known: int, flags: Ints) -> None:
    """Source j has claimed the place `known + j`, and is a first appearance if its claim stands."""
    for j in range(thread(), count, threads()):
        flags[j] = TOP_MARK - marks[sources[j]] == known + j


@kernel
def place_sources(
    marks: Ints32, sources: Ints, count: int, known: int, new_before: Ints, nodes: Ints
) -> None:
    for j in range(thread(), count, threads()):
        claim = TOP_MARK - marks[sources[j]]
        place = claim if claim < known else known + new_before[claim - known]
        if claim == known + j:
            nodes[place] = sources[j]
        sources[j] = place
