"""Draws among the edges of a node.

`graph` is `(offsets, columns, weights, table, weighted)`. A weighted graph's `weights` are the leaves of a
sum tree, and so lie in groups of FAN. Each node has an alias table over the groups that its edges touch,
from `(offsets[node] >> FAN_BITS) + node` on. A draw picks a group and then an edge in it, which takes O(1)
like a table over the edges and an eighth of the memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import shared
from .alias import resolve, slot_and_coin
from .layout import FAN, FAN_BITS
from .philox import LOW, philox
from .signatures import Floats, Ints, Ints32, Words
from .sparse import EMPTY, cell_of, clear
from .tree import Pointer, scale
from .without_replacement import LINKS, draw_from_range, scratch_groups

_SPARE_BITS = np.uint64(11)

Edges = tuple[Ints, Ints32, Floats, Words]  # `offsets`, `columns`, `weights` and `table`.


@shared
def as_graph(edges: Edges) -> tuple:
    offsets, columns, weights, table = edges
    return offsets, columns, weights, table, len(table) > 0


@shared
def _fraction(bits: Any) -> float:
    return np.float64(np.int64(bits >> _SPARE_BITS)) * 2.0**-53


@shared
def bad_node(node: int, size: int) -> bool:
    return (node < -1) | (node >= size)


@shared
def edges_of(offsets: Pointer, node: int) -> tuple[int, int]:
    """Return the range of a node's edges. The node -1 has none."""
    return offsets[max(node, 0)], offsets[node + 1]


@shared
def aim(start: int, stop: int, weighted: bool, key: int, counter: int, attempt: int) -> tuple[int, float]:
    """Return a uniform slot among a range's edges or groups, and a spare uniform fraction."""
    size = (stop >> FAN_BITS) - (start >> FAN_BITS) + 1 if weighted else stop - start
    return slot_and_coin(size, key, counter, 2 * attempt)[0], _fraction(philox(key, counter, 2 * attempt)[1])


@shared
def coin_and_fraction(key: int, counter: int, attempt: int) -> tuple[Any, float]:
    """Return what a weighted draw needs besides its slot."""
    first, second = philox(key, counter, 2 * attempt + 1)
    return first & LOW, _fraction(second)


@shared
def table_entry(node: int, start: int, slot: int) -> int:
    return (start >> FAN_BITS) + node + slot


@shared
def group_of(entry: Any, start: int, slot: int, coin: Any) -> int:
    """Return the position of the first weight in the group that an entry of the table gives."""
    return ((start >> FAN_BITS) + resolve(entry, slot, coin)) * FAN


@shared
def edge_in_group(weights: Pointer, first: int, start: int, stop: int, fraction: float) -> int:
    """Choose among those edges of the group at `first` that lie from `start` up to `stop`."""
    total = 0.0
    for k in range(FAN):
        total += weights[first + k] * ((first + k >= start) & (first + k < stop))
    target = scale(fraction, total)
    running, edge = 0.0, first
    for k in range(FAN - 1):
        running += weights[first + k] * ((first + k >= start) & (first + k < stop))
        edge += running <= target
    return min(edge, stop - 1)


@shared
def propose(graph: tuple, node: int, key: int, counter: int, attempt: int) -> tuple[int, float]:
    """Return a neighbour in proportion to its weight, or -1 if there is none, and a spare fraction."""
    offsets, columns, weights, table, weighted = graph
    start, stop = edges_of(offsets, node)
    if start == stop:
        return -1, 0.0
    slot, spare = aim(start, stop, weighted, key, counter, attempt)
    edge = start + slot
    if weighted:
        coin, fraction = coin_and_fraction(key, counter, attempt)
        first = group_of(table[table_entry(node, start, slot)], start, slot, coin)
        edge = edge_in_group(weights, first, start, stop, fraction)
    return columns[edge] + 0, spare


def distinct_scratch(edges: int, weighted: bool, width: int) -> tuple[int, int]:
    """Return the lengths of one row's `sums` and `links` in `distinct_edges`."""
    groups = scratch_groups(edges, width)
    return (groups * FAN, groups * LINKS) if weighted else (0, 2 * min(width, edges))


@shared
def shuffle(cells: Pointer, start: int, stop: int, key: int, counter: int, out: Pointer, width: int) -> None:
    """Begin a Fisher-Yates shuffle, and keep only the entries that have moved, in a hash table."""
    count = min(width, stop - start)
    clear(cells, 2 * count)
    for j in range(count):
        out[j] = j + slot_and_coin(stop - start - j, key, counter + j, 0)[0]
    for j in range(count):
        other = out[j]
        own, cell = cells[cell_of(cells, 2 * count, j)], cell_of(cells, 2 * count, other)
        out[j] = start + (other if cells[cell] == EMPTY else cells[cell] & 0xFFFFFFFF)
        cells[cell] = other << 32 | (j if own == EMPTY else own & 0xFFFFFFFF)
    for j in range(count, width):
        out[j] = -1


@shared
def distinct_edges(
    graph: tuple, meta: Pointer, scratch: tuple, node: int, key: int, counter: int, out: Pointer, width: int
) -> None:
    """Fill `out[:width]` with positions of a node's edges, without replacement, and -1 once none is left."""
    (offsets, _, weights, _, weighted), (sums, links) = graph, scratch
    start, stop = edges_of(offsets, node)
    if weighted:
        draw_from_range(weights, meta, sums, links, start, stop, False, key, counter, out, 0, width)
    else:
        shuffle(links, start, stop, key, counter, out, width)
