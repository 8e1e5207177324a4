"""Neighbours and walks. A node that is out of range rejects the call, and is taken for -1."""

from __future__ import annotations

from ...shared import shared
from ...shared.graph import Edges, as_graph, bad_node, distinct_edges, propose
from ...shared.layout import BAD_INDEX
from ...shared.node2vec import step
from ...shared.signatures import Floats, Ints
from .common import Call, Draws, own, reject, shifted, thread, threads, twin


@shared
def _check_nodes(nodes: Ints, edges: Edges, call: Call) -> None:
    for k in range(thread(), len(nodes), threads()):
        if bad_node(nodes[k], len(edges[0]) - 1):
            reject(call, BAD_INDEX, k, nodes[k], len(edges[0]) - 1)


@shared
def _safe(node: int, edges: Edges) -> int:
    return -1 if bad_node(node, len(edges[0]) - 1) else node


@twin
def sample_neighbours(edges: Edges, nodes: Ints, stream: Draws, out: Ints, call: Call) -> None:
    _check_nodes(nodes, edges, call)
    (key, counter), per_node = stream, len(out) // max(len(nodes), 1)
    for j in range(thread(), len(out), threads()):
        out[j] = propose(as_graph(edges), _safe(nodes[j // per_node], edges), key, counter + j, 0)[0]


@twin
def distinct_neighbours(
    edges: Edges,
    meta: Ints,
    nodes: Ints,
    stream: Draws,
    width: int,
    out: Ints,
    sums: Floats,
    links: Ints,
    call: Call,
) -> None:
    _check_nodes(nodes, edges, call)
    (key, counter), per_node, scratch = stream, len(out) // max(len(nodes), 1), (own(sums), own(links))
    for first in range(thread() * width, len(out), max(threads() * width, 1)):
        node = _safe(nodes[first // per_node], edges)
        distinct_edges(as_graph(edges), meta, scratch, node, key, counter + first, shifted(out, first), width)
        for j in range(first, first + width):
            out[j] = edges[1][out[j]] if out[j] >= 0 else -1


@twin
def walk_graph(
    edges: Edges, totals: Floats, starts: Ints, p: float, q: float, stream: Draws, out: Ints, call: Call
) -> None:
    _check_nodes(starts, edges, call)
    (key, counter), width = stream, len(out) // max(len(starts), 1)
    for k in range(thread(), len(starts), threads()):
        previous, node = -1, _safe(starts[k], edges)
        out[k * width] = node
        for j in range(k * width, (k + 1) * width - 1):
            previous, node = node, step(as_graph(edges), totals, p, q, previous, node, key, counter + j)
            out[j + 1] = node
