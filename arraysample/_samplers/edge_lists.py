"""Users' lists of edges as checked arrays on the host, grouped by target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._checks.arguments import MAX_ITEMS, Integer, flag, whole_number
from .._checks.inputs import check_item_limit, check_rising, first_of, host_integers
from .._state.stateful import stored_array
from ..kernels.shared.subgraph import ID_BITS, ID_MASK
from .alias import weight_vector


class Incoming(NamedTuple):
    """The arrays that `kernels.shared.subgraph` describes. Every weight is above 0."""

    offsets: np.ndarray
    pairs: np.ndarray
    weights: np.ndarray | None


def _checked_edges(edge_index: ArrayLike, num_nodes: Integer | None) -> tuple[np.ndarray, int]:
    if isinstance(edge_index, Mapping):
        raise TypeError("edge_index is a mapping; heterogeneous graphs are not supported. Pass one array.")
    check_item_limit(edge_index, "edge_index", 2 * MAX_ITEMS)
    edges = host_integers(edge_index, "edge_index")
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(
            f"edge_index has shape {edges.shape}; pass [2, E], the sources and then the targets. "
            "Transpose a list of pairs."
        )
    needed = int(edges.max(initial=-1)) + 1
    size = (
        min(needed, MAX_ITEMS) if num_nodes is None else whole_number(num_nodes, "num_nodes", most=MAX_ITEMS)
    )
    if edges.min(initial=0) < 0 or needed > size:
        label, node = first_of((edges < 0) | (edges >= size), edges, "edge_index")
        raise ValueError(f"{label} is {node}, which is out of range: the {size} nodes count from 0.")
    return edges, size


def read_edges(edge_index: ArrayLike, num_nodes: Integer | None, weights: ArrayLike | None) -> Incoming:
    """Each node's edges keep their order. Those of weight 0 are dropped."""
    (sources, targets), size = _checked_edges(edge_index, num_nodes)
    keys = targets << ID_BITS
    keys |= np.arange(len(keys), dtype=np.int64)
    if weights is not None:
        weights = weight_vector(weights)
        if len(weights) != len(keys):
            raise ValueError(f"There are {len(weights)} weights for {len(keys)} edges; pass one for each.")
        keys = keys[weights > 0]
    keys.sort()
    offsets = np.searchsorted(keys, np.arange(size + 1, dtype=np.int64) << ID_BITS).astype(np.int32)
    ids = np.bitwise_and(keys, ID_MASK, out=keys)
    return Incoming(offsets, sources[ids] << ID_BITS | ids, None if weights is None else weights[ids])


def stored_edges(state: Mapping[str, Any]) -> Incoming:
    """Check and copy the arrays of a state, which the kernels will trust."""
    offsets = np.array(stored_array(state, "offsets", np.int32)[:])
    pairs = np.array(stored_array(state, "pairs", np.int64)[:])
    check_rising(offsets, '"offsets"')
    if offsets[0] != 0 or offsets[-1] != len(pairs):
        raise ValueError(f'"offsets" do not run from 0 to {len(pairs)}')
    if ((pairs < 0) | (pairs >> ID_BITS >= len(offsets) - 1) | (pairs & ID_MASK >= MAX_ITEMS)).any():
        raise ValueError('"pairs" holds an edge that is out of range')
    if not flag(state["weighted"], '"weighted"'):
        return Incoming(offsets, pairs, None)
    weights = weight_vector(stored_array(state, "weights", np.float64, pairs.shape)[:])
    if not weights.all():
        raise ValueError('"weights" holds 0')
    return Incoming(offsets, pairs, weights)
