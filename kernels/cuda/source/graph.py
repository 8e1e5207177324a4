"""Neighbours and walks. A node that is out of range rejects the call, and is taken for -1."""

from __future__ import annotations

from ...shared import shared
from ...shared.graph import bad_node, distinct_edges, propose
from ...shared.layout import BAD_INDEX
from ...shared.node2vec import step
from ...shared.signatures import Floats, Ints, Ints32, Words
from .common import kernel, reject, shifted, thread, threads


@shared
def _check_nodes(nodes: Ints, count: int, size: int, call: tuple) -> None:
    for k in range(thread(), count, threads()):
        if bad_node(nodes[k], size):
            reject(call, BAD_INDEX, k, nodes[k], size)


@shared
def _safe(node: int, size: int) -> int:
    return -1 if bad_node(node, size) else node


@kernel
def sample_neighbours(
    offsets: Ints,
    columns: Ints32,
    weights: Floats,
    table: Words,
    weighted: int,
    size: int,
    nodes: Ints,
    count: int,
    per_node: int,
    key: int,
    counter: int,
    out: Ints,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    _check_nodes(nodes, count, size, (status, report, ticket))
    graph = offsets, columns, weights, table, weighted != 0
    for j in range(thread(), count * per_node, threads()):
        out[j] = propose(graph, _safe(nodes[j // per_node], size), key, counter + j, 0)[0]


@kernel
def distinct_neighbours(
    offsets: Ints,
    columns: Ints32,
    weights: Floats,
    table: Words,
    weighted: int,
    size: int,
    nodes: Ints,
    count: int,
    per_node: int,
    key: int,
    counter: int,
    out: Ints,
    meta: Ints,
    width: int,
    sums: Floats,
    sums_each: int,
    links: Ints,
    links_each: int,
    workers: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Each of the first `workers` threads draws runs of `width` neighbours, with scratch of its own."""
    _check_nodes(nodes, count, size, (status, report, ticket))
    graph = offsets, columns, weights, table, weighted != 0
    own = shifted(sums, thread() * sums_each), shifted(links, thread() * links_each)
    for first in range(
        thread() * width, count * per_node if thread() < workers else 0, max(workers * width, 1)
    ):
        node = _safe(nodes[first // per_node], size)
        distinct_edges(graph, meta, own, node, key, counter + first, shifted(out, first), width)
        for j in range(first, first + width):
            out[j] = columns[out[j]] if out[j] >= 0 else -1


@kernel
def walk_graph(
    offsets: Ints,
    columns: Ints32,
    weights: Floats,
    table: Words,
    weighted: int,
    size: int,
    starts: Ints,
    count: int,
    width: int,
    key: int,
    counter: int,
    out: Ints,
    totals: Floats,
    p: float,
    q: float,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    _check_nodes(starts, count, size, (status, report, ticket))
    graph = offsets, columns, weights, table, weighted != 0
    for k in range(thread(), count, threads()):
        previous, node = -1, _safe(starts[k], size)
        out[k * width] = node
        for j in range(k * width, (k + 1) * width - 1):
            previous, node = node, step(graph, totals, p, q, previous, node, key, counter + j)
            out[j + 1] = node
