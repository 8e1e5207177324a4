"""Sum, min and max trees."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, cast, overload

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import Integer, Size, item_count, shape_of
from .._checks.inputs import (
    PREFIX_SUMS,
    Bounds,
    check_indices,
    check_item_limit,
    index_error,
    no_mass_error,
    value_error,
    weight_bounds,
)
from .._devices.backend import Backend, Device, Raw, broadcast, open_backend, values_for
from .._state.stateful import Seeded, State, Stateful, stored_array
from .._state.stream import Seed, Stream
from ..kernels.shared.layout import BAD_INDEX, MAX, MIN, NO_MASS, NONZERO, SUM
from .nodes import InNumba, Nodes

_INT64 = np.dtype(np.int64)


class TreeState(NamedTuple):
    nodes: Nodes
    bounds: Bounds
    stream: Stream  # None in a min or max tree.


class Tree(Stateful):
    """Leaves that can be set, read and combined over ranges."""

    __slots__ = ()

    _OP: ClassVar[int]
    _state: TreeState

    @classmethod
    def _built(
        cls,
        backend: Backend,
        capacity: int,
        stream: Stream | None = None,
        leaves: ArrayLike = None,
        name: str = "values",
    ) -> TreeState:
        bounds = weight_bounds(name, capacity) if cls._OP == SUM else Bounds(name, -math.inf, math.inf)
        leaves = None if leaves is None else backend.floats(leaves, bounds)
        nodes = Nodes(backend, capacity, bounds, leaves, cls._OP)
        return TreeState(nodes, bounds._replace(name="values"), cast(Stream, stream))

    def _snapshot(self) -> State:
        nodes, _, stream = self._state
        return {"leaves": nodes.values[: nodes.capacity], **(stream.state() if stream else {})}

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> TreeState:
        stream = Stream.from_state(state) if cls._OP == SUM else None
        leaves = stored_array(state, "leaves", np.float64)
        return cls._built(backend, item_count(leaves.shape[0]), stream, leaves[:], "leaves")

    def _size_text(self) -> str:
        return f"capacity={self.capacity}"

    def _root(self) -> float:
        with self._backend.lock:
            return self._backend.item(self._state.nodes.values, self._state.nodes.root)

    @property
    def capacity(self) -> int:
        """The number of leaves, which is also `len(tree)`."""
        return self._state.nodes.capacity

    def __len__(self) -> int:
        return self._state.nodes.capacity

    def __setitem__(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Set leaves. Among duplicates the last wins.

        Args:
            indices: Integers of any shape, or a slice.
            values: One for each index, or one for all.
        """
        self._before_change()
        backend, state = self._backend, self._state
        bounds, capacity = state.bounds, state.nodes.capacity
        if type(indices) is slice:
            indices = np.arange(*indices.indices(capacity))
        flat_indices = indices = backend.indices(indices, "indices", capacity)
        flat_values = values = backend.floats(values, bounds, True)
        if not (values.ndim == 1 == indices.ndim and values.size == indices.size):
            flat_indices = indices.ravel()
            flat_values = values_for(backend, values, indices.shape, "values").ravel()
        with backend.lock:
            nodes = self._state.nodes
            fault = backend.kernels.write(
                nodes.values, nodes.meta, flat_indices, flat_values, bounds.low, bounds.high
            )
        if fault == BAD_INDEX:
            raise index_error(indices, "indices", capacity)
        if fault:
            raise value_error(values, bounds)

    def __getitem__(self, indices: ArrayLike) -> Array:
        """Return leaves.

        Args:
            indices: Integers of any shape, or a slice. The result has that shape.
        """
        backend, capacity = self._backend, self._state.nodes.capacity
        if type(indices) is slice:
            indices = np.arange(*indices.indices(capacity))
        indices = backend.indices(indices, "indices", capacity)
        with backend.lock:
            nodes, out = self._state.nodes, backend.empty(indices.shape, np.float64)
            if backend.kernels.read(nodes.values, nodes.capacity, -1, indices.ravel(), out.ravel()):
                raise index_error(indices, "indices", capacity)
            return backend.export(out)

    def reduce(self, start: ArrayLike, stop: ArrayLike) -> Array:
        """Combine the leaves from `start` up to, not including, `stop`.

        An empty range (`start >= stop`) gives the value of an unset leaf.

        Args:
            start: The first leaf of each range, from 0 to `capacity`, of any shape.
            stop: The leaf after each range, likewise. The two broadcast together.
        """
        backend, limit = self._backend, self._state.nodes.capacity + 1
        starts, stops = backend.indices(start, "start", limit), backend.indices(stop, "stop", limit)
        try:
            shape = np.broadcast_shapes(starts.shape, stops.shape)
        except ValueError:
            raise ValueError(f"start has shape {starts.shape} but stop has {stops.shape}.") from None
        ends = [
            (end if end.shape == shape else broadcast(backend, end, shape)).ravel() for end in (starts, stops)
        ]
        with backend.lock:
            out = backend.empty(shape, np.float64)
            if backend.kernels.reduce(self._state.nodes.values, self._state.nodes.meta, *ends, out.ravel()):
                check_indices(backend.get(starts), "start", limit)
                raise index_error(stops, "stop", limit)
            return backend.export(out)


class _ExtremeTree(Tree):
    __slots__ = ()

    def __init__(self, capacity: Integer, *, device: Device = "cpu", framework: Framework = None) -> None:
        capacity = item_count(capacity)
        self._backend = open_backend(device, framework)
        self._state = self._built(self._backend, capacity)


class MinTree(_ExtremeTree):
    """The minimum of `capacity` values, or of any range of them. Unset values are +inf; NaN is refused.

    Args:
        capacity: The number of leaves.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.

    >>> tree = MinTree(4)
    >>> tree[[0, 2]] = [3, 5]
    >>> tree.min
    3.0
    """

    __slots__ = ()
    _KIND, _OP = "MinTree", MIN

    @property
    def min(self) -> float:
        """The smallest value."""
        return self._root()


class MaxTree(_ExtremeTree):
    """The maximum of `capacity` values, or of any range of them. Unset values are -inf; NaN is refused.

    Args:
        capacity: The number of leaves.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.

    >>> tree = MaxTree(4)
    >>> tree[[0, 2]] = [-3, -5]
    >>> tree.max
    -3.0
    """

    __slots__ = ()
    _KIND, _OP = "MaxTree", MAX

    @property
    def max(self) -> float:
        """The largest value."""
        return self._root()


class SumTree(Tree, Seeded, InNumba):
    """Weights that change: `capacity` of them, all 0 at first, with O(log n) updates and draws.

    Every sum is recomputed from its children in float64, so it depends on the weights alone.

    Args:
        capacity: The number of weights.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.

    >>> tree = SumTree(4, seed=0)
    >>> tree[[1, 3]] = [0.0, 2.5]
    >>> tree.total, tree.sample(3)
    (2.5, array([3, 3, 3]))
    """

    __slots__ = ()
    _KIND, _OP = "SumTree", SUM

    def __init__(
        self, capacity: Integer, *, device: Device = "cpu", framework: Framework = None, seed: Seed = None
    ) -> None:
        capacity = item_count(capacity)
        stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._state = self._built(self._backend, capacity, stream)

    @classmethod
    def from_weights(
        cls, weights: ArrayLike, *, device: Device = "cpu", framework: Framework = None, seed: Seed = None
    ) -> SumTree:
        """Return a tree that holds a copy of `weights`.

        Args:
            weights: Finite and non-negative, `[capacity]`.
            device: "cpu", "cuda", "cuda:N" or a `torch.device`.
            framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
            seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.
        """
        check_item_limit(weights, "weights")
        tree = object.__new__(cls)
        stream = Stream.from_seed(seed)
        tree._backend = open_backend(device, framework)
        leaves: Raw = tree._backend.floats(weights, weight_bounds("weights", 1))
        if leaves.ndim != 1 or leaves.size == 0:
            raise ValueError(f"weights has shape {leaves.shape}; pass a 1-D array of at least one weight.")
        tree._state = cls._built(tree._backend, leaves.size, stream, leaves, "weights")
        return tree

    @property
    def total(self) -> float:
        """The sum of the weights."""
        return self._root()

    @property
    def count_nonzero(self) -> int:
        """The number of weights above 0."""
        with self._backend.lock:
            return self._backend.item(self._state.nodes.meta, NONZERO)

    def search(self, prefix_sums: ArrayLike) -> Array:
        """Return the item that each prefix sum falls in. It never has weight 0.

        Args:
            prefix_sums: Numbers from 0 to `total`, of any shape. The result has that shape.

        >>> SumTree.from_weights([1, 0, 3]).search([0.5, 1.0])
        array([0, 2])
        """
        backend = self._backend
        targets = backend.floats(prefix_sums, PREFIX_SUMS)
        with backend.lock:
            nodes = self._state.nodes
            out = backend.empty(targets.shape, _INT64)
            if fault := backend.kernels.search(nodes.values, nodes.meta, targets, out):
                if fault == NO_MASS:
                    raise no_mass_error()
                raise value_error(targets, PREFIX_SUMS._replace(high=self.total))
            return backend.export(out)

    @overload
    def sample(self, size: None = None, replace: bool = True, stratified: bool = False) -> int: ...
    @overload
    def sample(self, size: Size, replace: bool = True, stratified: bool = False) -> Array: ...
    def sample(self, size: Size | None = None, replace: bool = True, stratified: bool = False) -> Array | int:
        """Draw items in proportion to their weights. Each row along the last axis is a draw of its own.

        Args:
            size: How many to draw, or a shape. Without it the result is one int.
            replace: With False, a row holds distinct items, as if each were removed once drawn.
            stratified: A row holds one item from each of `size[-1]` equal slices of the total, in order.

        Raises:
            ValueError: Too few weights are above 0.

        >>> SumTree.from_weights([1, 0, 1, 2]).sample(4, stratified=True)
        array([0, 2, 3, 3])
        """
        if stratified and not replace:
            raise ValueError("stratified=True draws with replacement; drop it or replace=False.")
        backend = self._backend
        if size is None:
            with backend.lock:
                nodes, _, stream = self._state
                item = backend.kernels.sample_one(nodes.values, nodes.meta, stream.for_draw())
            if item < 0:
                raise no_mass_error()
            return item
        shape, count, width = shape_of(size)
        with backend.lock:
            nodes = self._state.nodes
            if count and not replace and width > self.count_nonzero:
                raise ValueError(
                    f"size asks for {width} distinct items, but only {self.count_nonzero} have a weight "
                    "above 0. Draw fewer, or pass replace=True."
                )
            out = backend.empty(shape, np.int64)
            if count:
                draw = backend.kernels.sample if replace else backend.kernels.sample_distinct
                row = width if stratified or not replace else 0
                if draw(nodes.values, nodes.meta, self._state.stream.for_draw(), row, out.ravel()):
                    raise no_mass_error()
            return backend.export(out)
