"""Neighbours and random walks in a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import Integer, Size, flag, real_number, shape_of, shown, whole_number
from .._checks.inputs import LARGEST, index_error
from .._devices.backend import Backend, Device, open_backend
from .._state.stateful import Seeded, State, stored_array
from .._state.stream import Seed, Stream
from ..kernels.cpu import entries
from ..kernels.shared.layout import FAN_BITS
from .sparse import Sparse, plain_tree, read_sparse, rows_of


def _bias(value: float, name: str) -> float:
    with contextlib.suppress(ValueError):
        if number := real_number(value, name, LARGEST):
            return number
    raise ValueError(f"{name} is {shown(value)}; it must be a finite number above 0. 1 gives no bias.")


class GraphState:
    """`arrays` is the kernels' `offsets`, `columns`, `weights` and `table`, and `meta` that of `weights`."""

    __slots__ = ("arrays", "meta", "size", "stream", "totals")

    def __init__(self, backend: Backend, adjacency: Sparse, stream: Stream) -> None:
        offsets, columns, values = read_sparse(adjacency, "adjacency")
        self.size, self.stream = len(offsets) - 1, stream
        totals: np.ndarray
        # Edges that weigh the same within each node need no weights, as in a matrix of ones.
        if values is None or np.array_equal(values, values[offsets[rows := rows_of(offsets)]]):
            weights, self.meta = backend.put(np.empty(0)), backend.put(np.empty(0, np.int64))
            table, totals = np.empty(0, np.uint64), np.empty(0)
        else:
            weights, self.meta = plain_tree(backend, backend.put(values))
            bounds = (offsets >> FAN_BITS) + np.arange(len(offsets))
            masses = np.bincount((np.arange(len(values)) >> FAN_BITS) + rows, values, bounds[-1])
            table, totals = np.empty(len(masses), np.uint64), np.bincount(rows, values, self.size)
            entries.build_alias(masses, bounds, table)
        self.arrays = backend.put(offsets), backend.put(columns), weights, backend.put(table)
        self.totals = backend.put(totals)


class GraphSampler(Seeded):
    """Draws neighbours and random walks, along edges chosen in proportion to their weights.

    Results are nodes. -1 stands where there is none, and is accepted as a node without neighbours, so one
    call's result can be the next one's input. `len(graph)` is the number of nodes.

    Args:
        adjacency: A square SciPy sparse matrix, or CSR arrays as a tuple `(offsets, columns)` or
            `(offsets, columns, values)`. Row a has the edges that leave a. Repeated entries add up, unless
            they are bools, and an entry of 0 is no edge.
        device: Where the graph lives: "cpu" (the default), "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None, the default, takes fresh entropy.

    >>> path = GraphSampler(([0, 1, 2, 2], [1, 2]))
    >>> path.walk([0, 1], 3)
    array([[ 0,  1,  2, -1],
           [ 1,  2, -1, -1]])
    >>> path.neighbours(0, 2, replace=False)
    array([ 1, -1])
    """

    __slots__ = ()
    _KIND = "GraphSampler"
    _state: GraphState

    def __init__(
        self, adjacency: Sparse, *, device: Device = "cpu", framework: Framework = None, seed: Seed = None
    ) -> None:
        stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._state = GraphState(self._backend, adjacency, stream)

    def _snapshot(self) -> State:
        offsets, columns, weights, table = self._state.arrays
        values = {"weights": weights[: columns.size]} if table.size else {}
        arrays = {"offsets": offsets, "columns": columns, **values}
        return {**arrays, "weighted": bool(values), **self._state.stream.state()}

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> GraphState:
        adjacency = [stored_array(state, "offsets", np.int64)[:], stored_array(state, "columns", np.int32)[:]]
        if flag(state["weighted"], '"weighted"'):
            adjacency.append(stored_array(state, "weights", np.float64)[:])
        return GraphState(backend, tuple(adjacency), Stream.from_state(state))

    def _size_text(self) -> str:
        _, columns, _, table = self._state.arrays
        return f"{len(self)} nodes, {columns.size} {'weighted ' if table.size else ''}edges"

    def __len__(self) -> int:
        return self._state.size

    def neighbours(self, nodes: ArrayLike, size: Size, replace: bool = True) -> Array:
        """Draw neighbours of each of `nodes`, as an array of shape `nodes.shape + size`.

        Args:
            nodes: Nodes or -1, in any shape.
            size: How many to draw for each, or a shape.
            replace: Whether a neighbour can come up again (the default). If not, those along the last axis
                are ordered as successive draws that each remove their edge, and are -1 once none is left.
        """
        shape, _, width = shape_of(size)
        replace, backend = flag(replace, "replace"), self._backend
        nodes = backend.indices(nodes, "nodes", len(self), -1)
        with backend.lock:
            state, out = self._state, backend.empty(nodes.shape + shape, np.int64)
            kernels, stream = backend.kernels, state.stream.for_draw()
            if replace:
                fault = kernels.sample_neighbours(state.arrays, nodes.ravel(), stream, out.ravel())
            else:
                fault = kernels.distinct_neighbours(
                    state.arrays, state.meta, nodes.ravel(), stream, width, out.ravel()
                )
            if fault:
                raise index_error(nodes, "nodes", len(self), -1)
            return backend.export(out)

    def walk(self, starts: ArrayLike, length: Integer, p: float = 1, q: float = 1) -> Array:
        """Walk from each of `starts`, and return the nodes in the shape `starts.shape + (length + 1,)`.

        A walk begins with its start, and is -1 after a dead end. `p` and `q` are node2vec's: having come
        from t, the edge to x is scaled by 1/p if x is t, by 1 if t has an edge to x, and else by 1/q.

        Args:
            starts: Nodes or -1, in any shape.
            length: The number of steps.
            p: Below 1 a walk tends to step straight back, and above 1 it avoids that. The default is 1.
            q: Below 1 a walk tends to move outwards, and above 1 it stays near. The default is 1.
        """
        length, p, q = whole_number(length, "length"), _bias(p, "p"), _bias(q, "q")
        backend = self._backend
        starts = backend.indices(starts, "starts", len(self), -1)
        with backend.lock:
            state, out = self._state, backend.empty((*starts.shape, length + 1), np.int64)
            if backend.kernels.walk_graph(
                state.arrays, state.totals, starts.ravel(), p, q, state.stream.for_draw(), out.ravel()
            ):
                raise index_error(starts, "starts", len(self), -1)
            return backend.export(out)
