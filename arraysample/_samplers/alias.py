"""Samplers for weights that do not change."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._arrays.host import aligned_empty
from .._checks.arguments import Size, shape_of
from .._checks.inputs import (
    LARGEST,
    Bounds,
    check_item_limit,
    first_of,
    host_floats,
    host_integers,
    index_error,
    value_error,
    weight_bounds,
)
from .._devices.backend import Device, Raw, broadcast, open_backend
from .._state.stateful import Seeded, State, stored_array
from .._state.stream import Seed, Stream
from ..kernels.cpu.alias_table import build_alias
from ..kernels.shared.layout import BAD_INDEX
from .nodes import Nodes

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
    check_item_limit(weights, "weights")
    array = host_floats(weights, "weights")
    if array.ndim != 1:
        raise ValueError(f"weights has shape {array.shape}; pass a 1-D array.")
    return summable(array)


class _FixedSampler(Seeded):
    """Weights with their alias tables. A sum tree over them is built by the first draw that needs one."""

    __slots__ = ("_size", "_table", "_tree", "_weights")

    def _set_weights(self, weights: np.ndarray, offsets: np.ndarray) -> float:
        """Return the total, which is also kept, after the weights."""
        size = len(weights)
        kept = np.empty(size + 1)
        kept[:size] = weights
        table = aligned_empty(size, np.uint64)
        total = kept[size] = build_alias(kept[:size], offsets, table)
        self._size = size
        self._weights: Raw = self._backend.put(kept)
        self._table: Raw = self._backend.put(table)
        self._tree: Nodes | None = None
        return total

    def _sum_tree(self) -> Nodes:
        if self._tree is None:
            self._tree = Nodes(self._backend, max(self._size, 1), FINITE_WEIGHTS, self._weights[: self._size])
        return self._tree

    def _snapshot(self) -> State:
        return {"weights": self._weights[: self._size], **self._stream.state()}


class AliasSampler(_FixedSampler):
    """Draws from fixed 1-D `weights` in O(1) each, within 2**-30 of them in total variation.

    >>> sampler = AliasSampler([1, 0, 3], seed=0)
    >>> sampler.probabilities([0, 1, 2])
    array([0.25, 0.  , 0.75])
    >>> sampler.sample((2, 3), exclude=[[0], [2]])
    array([[2, 2, 2],
           [0, 0, 0]])
    """

    __slots__ = ()
    _KIND = "AliasSampler"

    def __init__(
        self, weights: ArrayLike, *, device: Device = "cpu", framework: Framework = None, seed: Seed = None
    ) -> None:
        self._stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._set_up(weights)

    def _set_up(self, weights: ArrayLike) -> None:
        vector = weight_vector(weights)
        if not self._set_weights(vector, np.array([0, len(vector)], np.int64)):
            raise ValueError(f"None of the {len(vector)} weights is above 0, so nothing could be drawn.")

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._stream = Stream.from_state(state)
        self._set_up(stored_array(state, "weights", np.float64)[:])

    def _size_text(self) -> str:
        return f"{self._size} weights"

    def __len__(self) -> int:
        return self._size

    def probabilities(self, indices: ArrayLike) -> Array:
        """Return each item's weight divided by the total."""
        backend = self._backend
        indices = backend.indices(indices, "indices", self._size)
        with backend.lock:
            out = backend.empty(indices.shape, np.float64)
            if backend.kernels.read(self._weights, self._size, self._size, indices.ravel(), out.ravel()):
                raise index_error(indices, "indices", self._size)
            return backend.export(out)

    def sample(self, size: Size, exclude: ArrayLike = None) -> Array:
        """Draw items with replacement.

        `exclude` has shape `size[:-1] + (m,)` and is padded with -1. Each row is then drawn from the
        weights renormalised without its excluded items, however much of the mass those hold.
        """
        shape, count, width = shape_of(size)
        backend = self._backend
        if exclude is not None:
            exclude = backend.indices(exclude, "exclude", self._size, -1)
            if exclude.ndim == 0 or exclude.shape[:-1] != shape[:-1]:
                wanted = "".join(f"{length}, " for length in shape[:-1])
                raise ValueError(
                    f"exclude has shape {exclude.shape}; size {shape} needs ({wanted}m), padded with -1."
                )
        with backend.lock:
            out = backend.empty(shape, np.int64)
            key, counter = self._stream.position()
            if count and exclude is None:
                backend.kernels.sample_alias(self._table, key, counter, out.ravel())
            elif count:
                tree = self._sum_tree()
                fault = backend.kernels.sample_excluding(
                    self._table,
                    tree.values,
                    tree.meta,
                    exclude.ravel(),
                    exclude.shape[-1],
                    key,
                    counter,
                    width,
                    out.ravel(),
                )
                if fault == BAD_INDEX:
                    raise index_error(exclude, "exclude", self._size, -1)
                if fault:
                    raise self._nothing_left(backend.get(exclude))
            self._stream.counter += count
            return backend.export(out)

    def _nothing_left(self, exclude: np.ndarray) -> ValueError:
        drawable = np.flatnonzero(self._backend.get(self._weights)[: self._size])
        empty = np.asarray(np.apply_along_axis(lambda row: np.isin(drawable, row).all(), -1, exclude))
        label, _ = first_of(empty, empty, "exclude")
        return ValueError(f"{label} lists every item of weight above 0, which leaves nothing to draw.")


class RowSampler(_FixedSampler):
    """Draws within the rows of a CSR array, such as the weighted neighbours of a graph's nodes.

    Row r owns `weights[offsets[r]:offsets[r + 1]]`. `len(sampler)` is the number of rows.

    >>> RowSampler([0, 2, 2, 3], [0, 5, 1]).sample([0, 1, 2], 2)
    array([[ 1,  1],
           [-1, -1],
           [ 2,  2]])
    """

    __slots__ = ("_offsets",)
    _KIND = "RowSampler"

    def __init__(
        self,
        offsets: ArrayLike,
        weights: ArrayLike,
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        self._stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._set_up(offsets, weights)

    def _set_up(self, offsets: ArrayLike, weights: ArrayLike) -> None:
        check_item_limit(offsets, "offsets")
        vector = weight_vector(weights)
        bounds = host_integers(offsets, "offsets").copy()
        if bounds.ndim != 1 or bounds.size == 0:
            raise ValueError(f"offsets has shape {bounds.shape}; pass a 1-D array, one longer than the rows.")
        if bounds[0] != 0 or bounds[-1] != len(vector):
            raise ValueError(
                f"offsets run from {bounds[0]} to {bounds[-1]}; they must run from 0 to len(weights), "
                f"{len(vector)}."
            )
        falls = np.append(False, bounds[1:] < bounds[:-1])
        if falls.any():
            label, value = first_of(falls, bounds, "offsets")
            raise ValueError(f"{label} is {value}, less than the one before it; offsets must not fall.")
        self._set_weights(vector, bounds)
        self._offsets: Raw = self._backend.put(bounds)

    def _snapshot(self) -> State:
        return {"offsets": self._offsets, **super()._snapshot()}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._stream = Stream.from_state(state)
        self._set_up(
            stored_array(state, "offsets", np.int64)[:], stored_array(state, "weights", np.float64)[:]
        )

    def _size_text(self) -> str:
        return f"{len(self)} rows, {self._size} weights"

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def sample(self, rows: ArrayLike, size: Size, replace: bool = True) -> Array:
        """Return `[len(rows), size]` positions in `weights`, drawn within each of `rows`.

        A position is -1 where the row is empty, all zero or, with `replace=False`, used up.
        """
        shape, count, width = shape_of(size)
        backend = self._backend
        rows = backend.indices(rows, "rows", len(self))
        with backend.lock:
            out = backend.empty(rows.shape + shape, np.int64)
            key, counter = self._stream.position()
            flat = rows.ravel()
            if out.size == 0:
                fault = 0
            elif replace:
                fault = backend.kernels.sample_rows(
                    self._table, self._offsets, flat, key, counter, count, out.ravel()
                )
            else:
                if count != width:
                    flat = broadcast(backend, flat[:, None], (len(flat), count // width)).ravel()
                tree = self._sum_tree()
                fault = backend.kernels.sample_ranges(
                    tree.values,
                    tree.meta,
                    tree.capacity,
                    self._offsets,
                    flat,
                    False,
                    False,
                    key,
                    counter,
                    width,
                    out.ravel(),
                )
            if fault:
                raise index_error(rows, "rows", len(self))
            self._stream.counter += out.size
            return backend.export(out)
