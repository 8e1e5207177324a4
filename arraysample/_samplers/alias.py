"""`AliasSampler`, and the alias tables that it shares with `RowSampler`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._arrays.host import aligned_empty
from .._checks.arguments import Size, shape_of
from .._checks.inputs import (
    LARGEST,
    Bounds,
    first_of,
    host_floats,
    index_error,
    value_error,
    vector,
    weight_bounds,
)
from .._devices.backend import Backend, Device, open_backend
from .._state.stateful import Seeded, State, stored_array
from .._state.stream import Seed, Stream
from ..kernels.cpu import entries
from ..kernels.shared.layout import BAD_INDEX
from .exclusions import exclusions
from .nodes import InNumba, Nodes

FINITE_WEIGHTS = Bounds("weights", 0.0, LARGEST)


def summable(weights: np.ndarray) -> np.ndarray:
    """Check host weights, and return them scaled by a power of two if their sum could overflow."""
    largest = weights.max(initial=0)
    if not (weights.min(initial=0) >= 0 and largest <= LARGEST):
        raise value_error(weights, FINITE_WEIGHTS)
    if largest <= weight_bounds("weights", max(weights.size, 1)).high:
        return weights
    with np.errstate(under="ignore"):
        return np.where(weights > 0, np.maximum(weights * 2.0**-33, math.ulp(0)), 0.0)


def weight_vector(weights: ArrayLike) -> np.ndarray:
    return summable(vector(host_floats(weights, "weights"), "weights"))


class AliasState:
    """Weights with an alias table for each row. The first draw that needs a sum tree builds one."""

    __slots__ = ("_tree", "offsets", "size", "stream", "table", "total", "weights")

    def __init__(self, backend: Backend, weights: np.ndarray, offsets: np.ndarray, stream: Stream) -> None:
        self.size = size = len(weights)
        kept = np.empty(size + 1)  # The kernels find the total after the weights.
        kept[:size] = weights
        table = aligned_empty(size, np.uint64)
        self.total = kept[size] = entries.build_alias(kept[:size], offsets, table)
        self.weights, self.table, self.offsets = backend.put(kept), backend.put(table), backend.put(offsets)
        self.stream = stream
        self._tree: Nodes | None = None

    def tree(self, backend: Backend) -> Nodes:
        if self._tree is None:
            self._tree = Nodes(backend, max(self.size, 1), FINITE_WEIGHTS, self.weights[: self.size])
        return self._tree

    def snapshot(self) -> State:
        return {"weights": self.weights[: self.size], **self.stream.state()}


def one_table(backend: Backend, weights: np.ndarray, stream: Stream) -> AliasState:
    state = AliasState(backend, weights, np.array([0, len(weights)], np.int64), stream)
    if not state.total:
        raise ValueError(f"None of the {len(weights)} weights is above 0, so nothing could be drawn.")
    return state


class AliasSampler(Seeded, InNumba):
    """Draws from fixed 1-D `weights` in O(1) each, within 2**-30 of them in total variation.

    Args:
        weights: Finite and non-negative, `[n]`, with at least one above 0. They are copied.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.

    >>> sampler = AliasSampler([1, 0, 3], seed=0)
    >>> sampler.probabilities([0, 1, 2])
    array([0.25, 0.  , 0.75])
    >>> sampler.sample((2, 3), exclude=[[0], [2]])
    array([[2, 2, 2],
           [0, 0, 0]])
    """

    __slots__ = ()
    _KIND = "AliasSampler"
    _state: AliasState

    def __init__(
        self, weights: ArrayLike, *, device: Device = "cpu", framework: Framework = None, seed: Seed = None
    ) -> None:
        stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._state = one_table(self._backend, weight_vector(weights), stream)

    def _snapshot(self) -> State:
        return self._state.snapshot()

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> AliasState:
        weights = weight_vector(stored_array(state, "weights", np.float64)[:])
        return one_table(backend, weights, Stream.from_state(state))

    def _size_text(self) -> str:
        return f"{self._state.size} weights"

    def __len__(self) -> int:
        return self._state.size

    def probabilities(self, indices: ArrayLike) -> Array:
        """Return each item's weight divided by the total.

        Args:
            indices: Items, of any shape. The result has that shape.
        """
        backend = self._backend
        indices = backend.indices(indices, "indices", self._state.size)
        with backend.lock:
            state, out = self._state, backend.empty(indices.shape, np.float64)
            if backend.kernels.read(state.weights, state.size, state.size, indices.ravel(), out.ravel()):
                raise index_error(indices, "indices", state.size)
            return backend.export(out)

    @overload
    def sample(self, size: None = None, exclude: ArrayLike = None) -> int: ...
    @overload
    def sample(self, size: Size, exclude: ArrayLike = None) -> Array: ...
    def sample(self, size: Size | None = None, exclude: ArrayLike = None) -> Array | int:
        """Draw items with replacement.

        Args:
            size: How many to draw, or a shape. Without it the result is one int.
            exclude: The items that each row along the last axis must not hold: an array of shape
                `size[:-1] + (m,)` that is padded with -1, a list of any length for each row, or a `Padded`.
                A row follows the weights renormalised without them, however much of the mass they hold.

        Raises:
            ValueError: A row excludes every item of weight above 0.
        """
        backend = self._backend
        if size is None and exclude is None:
            with backend.lock:
                state = self._state
                return backend.kernels.sample_one_alias(state.table, state.stream.for_draw())
        shape, count, width = shape_of(1 if size is None else size)
        if exclude is not None:
            exclude = exclusions(backend, exclude, shape, self._state.size)
        with backend.lock:
            out = backend.empty(shape, np.int64)
            state = self._state
            stream = state.stream.for_draw()
            if count and exclude is None:
                backend.kernels.sample_alias(state.table, stream, out.ravel())
            elif count:
                tree, before = state.tree(backend), stream.copy()
                lists = exclude.ravel(), exclude.shape[-1]
                fault = backend.kernels.sample_excluding(
                    state.table, tree.values, tree.meta, *lists, stream, width, out.ravel()
                )
                if fault:
                    stream[:] = before  # A GPU moves it before it knows of the fault.
                if fault == BAD_INDEX:
                    raise index_error(exclude, "exclude", self._state.size, -1)
                if fault:
                    raise self._nothing_left(backend.get(exclude))
            return backend.item(out, 0) if size is None else backend.export(out)

    def _nothing_left(self, exclude: np.ndarray) -> ValueError:
        drawable = np.flatnonzero(self._backend.get(self._state.weights)[: self._state.size])
        empty = np.asarray(np.apply_along_axis(lambda row: np.isin(drawable, row).all(), -1, exclude))
        label, _ = first_of(empty, empty, "exclude")
        return ValueError(f"{label} lists every item of weight above 0, which leaves nothing to draw.")


def draws_at(sampler: AliasSampler, seed: Seed, start: int, count: int) -> np.ndarray:
    """Return what a sampler on the CPU would draw with this seed, from its draw number `start` on."""
    stream, out = Stream.from_seed(seed), np.empty(count, np.int64)
    stream.advance(start)
    sampler._backend.kernels.sample_alias(sampler._state.table, stream.words, out)
    return out
