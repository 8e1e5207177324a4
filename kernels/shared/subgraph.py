"""One hop of a sampled subgraph.

The edges that enter node n are `pairs[offsets[n]:offsets[n + 1]]`, each a source above a 32-bit edge id. A
weighted graph has their weights as the leaves of a sum tree. During a call `marks[n]` is TOP_MARK less the
node's place in the subgraph, or 0 if it has none, so that the largest of several claims is the earliest.
"""

from __future__ import annotations

import numpy as np

from . import shared
from .alias import slot_of
from .graph import shuffle
from .signatures import Floats, Ints, Ints32
from .tree import Pointer
from .without_replacement import draw_from_range

ALL = -1  # The fan-out that takes every edge.
TOP_MARK = 2**31 - 1
ID_BITS, ID_MASK = 32, 2**32 - 1

Graph = tuple[Ints32, Ints, Floats, Ints]  # `offsets`, `pairs`, `weights` and their `meta`.

_MOST_COMPARED = 64  # Up to this many draws, comparing each with those before it beats a hash table.


@shared
def edge_count(degree: int, fanout: int, replace: bool) -> int:
    return degree if fanout == ALL or degree == 0 or (degree < fanout and not replace) else fanout


@shared
def choose_edges(graph: Graph, draws: tuple, node: int, counter: int, out: Pointer, count: int) -> None:
    """Replace the random words in `out[:count]` by positions of edges that enter `node`."""
    (offsets, _, weights, meta), (fanout, replace, key, sums, links) = graph, draws
    start, stop = offsets[node] + 0, offsets[node + 1] + 0  # Adding widens them to 64 bits.
    degree, weighted = stop - start, len(weights) > 0
    if fanout == ALL or (count == degree and not replace and not weighted):
        for j in range(count):
            out[j] = start + j
    elif weighted:
        draw_from_range(weights, meta, sums, links, start, stop, replace, key, counter, out, 0, count)
    elif replace:
        for j in range(count):
            out[j] = start + slot_of(degree, np.uint64(out[j]))
    elif count > _MOST_COMPARED:
        shuffle(links, start, stop, key, counter, out, count)
    else:
        # Floyd's algorithm: each draw has one more edge to choose from, and takes that one if it repeats.
        for j in range(count):
            newest = degree - count + j
            edge = start + slot_of(newest + 1, np.uint64(out[j]))
            for k in range(j):
                edge = start + newest if out[k] == edge else edge
            out[j] = edge
