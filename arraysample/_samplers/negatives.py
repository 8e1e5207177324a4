"""Negatives that are never a row's own positives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._arrays.host import aligned_empty
from .._checks.arguments import MAX_ITEMS, Size, flag, shape_of
from .._checks.inputs import first_of, index_error, too_few_negatives
from .._devices.backend import Backend, Device, Raw, open_backend
from .._state.stateful import Seeded, State, stored_array
from .._state.stream import Seed, Stream
from ..kernels.cpu import entries
from ..kernels.shared.layout import BAD_INDEX, COUNTER
from ..kernels.shared.negatives import BUCKET, LOAD_BITS
from ..kernels.shared.sparse import EMPTY
from .alias import one_table, weight_vector
from .sparse import Sparse, plain_tree, read_sparse


def _range_sums(backend: Backend, tree: tuple[Raw, Raw], starts: np.ndarray, stops: np.ndarray) -> Raw:
    with backend.lock:
        sums = backend.empty(len(starts), np.float64)
        backend.kernels.reduce(*tree, backend.put(starts), backend.put(stops), sums)
    return sums


class NegativeState:
    """`rows` and `arrays` are what the kernels take. Each row can draw `drawable` items, of mass `left`."""

    __slots__ = ("alias", "arrays", "drawable", "left", "rows", "stream")

    def __init__(self, backend: Backend, weights: ArrayLike, positives: Sparse, stream: Stream) -> None:
        vector = weight_vector(weights)
        self.stream, self.alias = stream, one_table(backend, vector, stream)
        offsets, columns, _ = read_sparse(positives, "positives", len(vector))
        height = len(offsets) - 1
        if len(columns) + height > MAX_ITEMS:
            raise ValueError(
                f"positives has more than {MAX_ITEMS} rows and entries together. Split its rows."
            )

        buckets = aligned_empty(((len(columns) >> LOAD_BITS) + height) * BUCKET, np.int32)
        buckets.fill(EMPTY)
        entries.fill_buckets(offsets, columns, buckets)
        self.rows = backend.put(offsets), backend.put(columns), backend.put(buckets)

        items = plain_tree(backend, self.alias.weights[: len(vector)])
        ends = columns.astype(np.int64)
        starts, stops = np.insert(ends + 1, offsets[:-1], 0), np.insert(ends, offsets[1:], len(vector))
        gaps = plain_tree(backend, _range_sums(backend, items, starts, stops))
        gap_offsets = offsets + np.arange(height + 1)
        self.left = _range_sums(backend, gaps, gap_offsets[:-1], gap_offsets[1:])

        lost = np.diff(np.append(0, (vector > 0)[columns].cumsum())[offsets])
        self.drawable = backend.put((np.count_nonzero(vector) - lost).astype(np.int64))
        self.arrays = (self.alias.table, self.rows, (*items, *gaps), self.drawable)


class NegativeSampler(Seeded):
    """Draws items by their weights for rows, such as users, that never draw their own positives.

    A row follows the weights renormalised without its positives, in bounded time however many those are
    and however much of the mass they hold. `len(sampler)` is the number of rows.

    Args:
        weights: One for each item, finite and non-negative.
        positives: A SciPy sparse matrix with a column for each item, or CSR arrays as a tuple
            `(offsets, columns)` or `(offsets, columns, values)`. Every entry above 0 is a positive.
        device: Where the sampler lives: "cpu" (the default), "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None, the default, takes fresh entropy.

    >>> sampler = NegativeSampler([1, 1, 2], ([0, 2, 3], [0, 1, 2]))
    >>> sampler.sample([0], 3)
    array([[2, 2, 2]])
    >>> sampler.probabilities(1, [0, 1, 2])
    array([0.5, 0.5, 0. ])
    """

    __slots__ = ()
    _KIND = "NegativeSampler"
    _state: NegativeState

    def __init__(
        self,
        weights: ArrayLike,
        positives: Sparse,
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._state = NegativeState(self._backend, weights, positives, stream)

    def _snapshot(self) -> State:
        offsets, columns, _ = self._state.rows
        return {"offsets": offsets, "columns": columns, **self._state.alias.snapshot()}

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> NegativeState:
        positives = stored_array(state, "offsets", np.int64)[:], stored_array(state, "columns", np.int32)[:]
        weights = stored_array(state, "weights", np.float64)[:]
        return NegativeState(backend, weights, positives, Stream.from_state(state))

    def _size_text(self) -> str:
        return f"{len(self)} rows, {self._state.alias.size} weights, {self._state.rows[1].size} positives"

    def __len__(self) -> int:
        return self._state.drawable.size

    def sample(self, rows: ArrayLike, size: Size, replace: bool = True) -> Array:
        """Draw items for each of `rows`, as an array of shape `rows.shape + size`.

        Args:
            rows: Rows of `positives`, in any shape.
            size: How many to draw for each, or a shape.
            replace: Whether an item can come up again (the default). If not, the items along the last axis
                are distinct, and ordered as successive draws that each remove their item.

        Raises:
            ValueError: A row has too few items left that are no positive and have a weight above 0.
        """
        shape, count, width = shape_of(size)
        needed = min(count, 1 if flag(replace, "replace") else width)
        backend = self._backend
        rows = backend.indices(rows, "rows", len(self))
        with backend.lock:
            state, out = self._state, backend.empty(rows.shape + shape, np.int64)
            stream = state.stream.for_draw()
            counter = stream.item(COUNTER)
            draw = backend.kernels.distinct_negatives if needed > 1 else backend.kernels.sample_negatives
            fault = draw(state.arrays, rows.ravel(), stream, count, needed, out.ravel())
            if fault:
                stream[COUNTER] = counter  # A GPU moves it before it knows of the fault.
                if fault == BAD_INDEX:
                    raise index_error(rows, "rows", len(self))
                raise self._too_few(rows, needed)
            return backend.export(out)

    def _too_few(self, rows: Raw, needed: int) -> ValueError:
        rows, drawable = self._backend.get(rows), self._backend.get(self._state.drawable)
        label, row = first_of(np.asarray(drawable[rows] < needed), rows, "rows")
        return too_few_negatives(f"{label} is {row}, which", drawable[row], needed)

    def probabilities(self, rows: ArrayLike, items: ArrayLike) -> Array:
        """Return the chance that one draw for a row gives an item, in the shape of `items`.

        It is 0 for the row's positives. Its logarithm is the logQ of sampled softmax.

        Args:
            rows: Rows of `positives`, in any shape.
            items: Items for each row, of shape `rows.shape` followed by any more axes.
        """
        backend = self._backend
        rows = backend.indices(rows, "rows", len(self))
        items = backend.indices(items, "items", self._state.alias.size)
        if items.shape[: rows.ndim] != rows.shape:
            raise ValueError(f"items has shape {items.shape}; it must begin with that of rows, {rows.shape}.")
        with backend.lock:
            state, out = self._state, backend.empty(items.shape, np.float64)
            weights, size = state.alias.weights, state.alias.size
            fault = backend.kernels.read_negatives(
                state.rows, weights, size, state.left, rows.ravel(), items.ravel(), out.ravel()
            )
            if fault == BAD_INDEX:
                raise index_error(rows, "rows", len(self))
            if fault:
                raise index_error(items, "items", size)
            return backend.export(out)
