"""`SubgraphSampler`: GraphSAGE's mini-batches, in PyG's convention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import MAX_ITEMS, Integer, flag, whole_number
from .._checks.inputs import check_indices, host_integers
from .._devices.backend import Backend, Device, Raw, open_backend
from .._state.stateful import Seeded, State
from .._state.stream import Seed, Stream
from ..kernels.shared.layout import COUNTER
from ..kernels.shared.subgraph import ALL
from .edge_lists import Incoming, read_edges, stored_edges
from .sparse import plain_tree


class Subgraph(NamedTuple):
    """The edges that were drawn around some seeds, with the nodes numbered anew.

    Args:
        nodes: The seeds, and then the other nodes in order of first appearance, `[n]`.
        edge_index: Each edge's source and target as places in `nodes`, hop by hop, `[2, e]`.
        edge_ids: Each edge's column in the graph's `edge_index`, `[e]`.
        nodes_per_hop: The number of seeds, and then of the nodes that each hop reached first.
        edges_per_hop: The number of edges that each hop drew.
    """

    nodes: Array
    edge_index: Array
    edge_ids: Array
    nodes_per_hop: list[int]
    edges_per_hop: list[int]


def checked_nodes(nodes: ArrayLike, name: str, size: int) -> np.ndarray:
    array = host_integers(nodes, name)
    if array.ndim > 1:
        raise ValueError(f"{name} has shape {array.shape}; pass a 1-D array of nodes.")
    check_indices(array, name, size)
    return array.ravel()


def checked_fanouts(fanouts: Sequence[Integer], name: str) -> list[int]:
    if isinstance(fanouts, Mapping):
        raise TypeError(f"{name} is a mapping; heterogeneous graphs are not supported. Pass one list.")
    if not isinstance(fanouts, Sequence) and getattr(fanouts, "ndim", 0) != 1:
        raise TypeError(f"{name} is {fanouts!r}; pass a list with a number for each hop, such as [15, 10].")
    return [whole_number(fanout, f"{name}[{hop}]", ALL) for hop, fanout in enumerate(fanouts)]


def _widened(backend: Backend, array: Raw, length: int) -> Raw:
    wider = backend.empty((*array.shape[:-1], length), np.int64)
    backend.assign(wider[..., : array.shape[-1]], array)
    return wider


class SubgraphState:
    """`graph` is the kernels' `offsets`, `pairs`, `weights` and `meta`.

    `marks` is all zeros, or None. A call takes it away until it is clean again, so a failure spoils nothing.
    """

    __slots__ = ("graph", "largest_degree", "marks", "size", "stream")

    def __init__(self, backend: Backend, edges: Incoming, stream: Stream) -> None:
        self.size, self.largest_degree = len(edges.offsets) - 1, int(np.diff(edges.offsets).max(initial=0))
        if edges.weights is None:
            tree = backend.put(np.empty(0)), backend.put(np.empty(0, np.int64))
        else:
            tree = plain_tree(backend, backend.put(edges.weights))
        self.graph, self.stream = (backend.put(edges.offsets), backend.put(edges.pairs), *tree), stream
        self.marks: Raw = None


class SubgraphSampler(Seeded):
    """Draws the neighbourhoods of some nodes, hop by hop, as one relabelled subgraph for a GNN.

    A call's time follows the subgraph and not the graph. `len(sampler)` is the number of nodes.

    Args:
        edge_index: Integers `[2, E]`: the sources, and then the targets. Parallel edges stay distinct.
        num_nodes: The number of nodes; by default one more than the largest in `edge_index`.
        weights: What each edge is drawn in proportion to, `[E]`; by default all alike. An edge of weight 0
            is absent.
        device: Where the graph lives: "cpu" (the default), "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None, the default, takes fresh entropy.

    Raises:
        ValueError: An edge is out of range, or a weight is negative, infinite or NaN.

    >>> sampler = SubgraphSampler([[5, 7, 7], [3, 3, 5]])
    >>> sub = sampler.sample([3], [2, 2])
    >>> sub.nodes, sub.edge_ids
    (array([3, 5, 7]), array([0, 1, 2]))
    >>> sub.edge_index
    array([[1, 2, 2],
           [0, 0, 1]])
    """

    __slots__ = ()
    _KIND = "SubgraphSampler"
    _state: SubgraphState

    def __init__(
        self,
        edge_index: ArrayLike,
        num_nodes: Integer | None = None,
        weights: ArrayLike | None = None,
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._state = SubgraphState(self._backend, read_edges(edge_index, num_nodes, weights), stream)

    def _snapshot(self) -> State:
        offsets, pairs, weights, _ = self._state.graph
        values = {"weights": weights[: pairs.size]} if weights.size else {}
        return {
            "offsets": offsets,
            "pairs": pairs,
            **values,
            "weighted": bool(values),
            **self._state.stream.state(),
        }

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> SubgraphState:
        return SubgraphState(backend, stored_edges(state), Stream.from_state(state))

    def _size_text(self) -> str:
        _, pairs, weights, _ = self._state.graph
        return f"{len(self)} nodes, {pairs.size} {'weighted ' if weights.size else ''}edges"

    def __len__(self) -> int:
        return self._state.size

    def sample(self, seeds: ArrayLike, fanouts: Sequence[Integer], replace: bool = False) -> Subgraph:
        """Draw edges that enter the seeds, then edges that enter the nodes which those reached, and so on.

        Args:
            seeds: Distinct nodes, `[n]`.
            fanouts: For each hop, how many edges to draw into each node that the hop before reached first.
                -1 takes them all, whatever `replace` is.
            replace: Whether an edge can be drawn again. If not (the default), a node with too few edges gives
                all that it has, and weighted draws are successive, each removing its edge.

        Raises:
            IndexError: A seed is out of range.
            ValueError: A seed is repeated, a fan-out is below -1, or the subgraph would be too large.
        """
        seeds = checked_nodes(seeds, "seeds", len(self))
        ordered = np.sort(seeds)
        if (repeats := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            raise ValueError(
                f"seeds has the node {repeats[0]} repeated; pass each once, as np.unique gives them."
            )
        return self._around(seeds, checked_fanouts(fanouts, "fanouts"), flag(replace, "replace"))

    def _around(self, seeds: np.ndarray, fanouts: list[int], replace: bool) -> Subgraph:
        """`sample` for checked input. A repeated seed draws anew, and as a source has its first place."""
        backend = self._backend
        with backend.lock:
            state, kernels = self._state, backend.kernels
            check_indices(seeds, "seeds", state.size)  # Another thread may have loaded a smaller graph.
            stream = state.stream.for_draw().copy()  # The real one moves once nothing can fail.
            marks, state.marks = state.marks, None
            marks = backend.allocate(state.size, np.int32) if marks is None else marks
            nodes, edges = _widened(backend, seeds, len(seeds)), backend.empty((3, 0), np.int64)
            kernels.mark_nodes(marks, nodes, True)
            nodes_per_hop, edges_per_hop = [len(seeds)], []
            for wanted in fanouts:
                known, drawn = nodes.size, edges.shape[1]
                first, fanout = (
                    known - nodes_per_hop[-1],
                    min(wanted, MAX_ITEMS if replace else state.largest_degree),
                )
                frontier, bounds = nodes[first:], backend.empty(known - first + 1, np.int64)
                count = kernels.count_edges(state.graph[0], frontier, fanout, replace, bounds)
                if len(seeds) + drawn + count > MAX_ITEMS:
                    raise ValueError(
                        f"The subgraph would pass {MAX_ITEMS} edges and seeds. Lower the fanouts."
                    )
                edges = _widened(backend, edges, drawn + count)
                sources, targets, ids = (edges[row, drawn:] for row in range(3))
                kernels.draw_edges(
                    state.graph, frontier, first, bounds, fanout, replace, stream, sources, targets, ids
                )
                nodes = _widened(backend, nodes, known + min(count, state.size) + 1)
                nodes = nodes[: kernels.place_sources(marks, nodes, known, sources)]
                nodes_per_hop.append(nodes.size - known)
                edges_per_hop.append(count)
            kernels.mark_nodes(marks, nodes, False)
            state.marks = marks
            arrays = backend.export(nodes), backend.export(edges[:2]), backend.export(edges[2])
            state.stream.words[COUNTER] = stream[COUNTER]
            return Subgraph(*arrays, nodes_per_hop, edges_per_hop)
