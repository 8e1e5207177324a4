"""`RowSampler`: fixed weights in many rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import Size, shape_of
from .._checks.inputs import checked_offsets, index_error
from .._devices.backend import Backend, Device, broadcast, open_backend
from .._state.stateful import Seeded, State, stored_array
from .._state.stream import Seed, Stream
from .alias import AliasState, weight_vector


class RowSampler(Seeded):
    """Draws within the rows of a CSR array, such as the weighted neighbours of a graph's nodes.

    Row r owns `weights[offsets[r]:offsets[r + 1]]`. `len(sampler)` is the number of rows.

    Args:
        offsets: Where each row starts, `[rows + 1]`. They run from 0 to `len(weights)` and never fall.
        weights: Finite and non-negative, 1-D. They are copied.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.

    >>> RowSampler([0, 2, 2, 3], [0, 5, 1]).sample([0, 1, 2], 2)
    array([[ 1,  1],
           [-1, -1],
           [ 2,  2]])
    """

    __slots__ = ()
    _KIND = "RowSampler"
    _state: AliasState

    def __init__(
        self,
        offsets: ArrayLike,
        weights: ArrayLike,
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._state = self._built(self._backend, offsets, weights, stream)

    @staticmethod
    def _built(backend: Backend, offsets: ArrayLike, weights: ArrayLike, stream: Stream) -> AliasState:
        vector = weight_vector(weights)
        return AliasState(backend, vector, checked_offsets(offsets, "offsets", len(vector)).copy(), stream)

    def _snapshot(self) -> State:
        return {"offsets": self._state.offsets, **self._state.snapshot()}

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> AliasState:
        offsets = stored_array(state, "offsets", np.int64)[:]
        weights = stored_array(state, "weights", np.float64)[:]
        return cls._built(backend, offsets, weights, Stream.from_state(state))

    def _size_text(self) -> str:
        return f"{len(self)} rows, {self._state.size} weights"

    def __len__(self) -> int:
        return len(self._state.offsets) - 1

    def sample(self, rows: ArrayLike, size: Size, replace: bool = True) -> Array:
        """Return positions in `weights`, drawn within each of `rows`, in the shape `rows.shape + size`.

        A position is -1 where the row is empty, all zero or, with `replace=False`, used up.

        Args:
            rows: Row numbers, of any shape.
            size: How many to draw from each row, or a shape.
            replace: With False, the draws along the last axis are distinct, as if each were removed once
                drawn.
        """
        shape, count, width = shape_of(size)
        backend = self._backend
        rows = backend.indices(rows, "rows", len(self))
        with backend.lock:
            state, flat = self._state, rows.ravel()
            out = backend.empty(rows.shape + shape, np.int64)
            stream = state.stream.for_draw()
            if out.size == 0:
                fault = 0
            elif replace:
                fault = backend.kernels.sample_rows(
                    state.table, state.offsets, flat, stream, count, out.ravel()
                )
            else:
                if count != width:
                    flat = broadcast(backend, flat[:, None], (len(flat), count // width)).ravel()
                tree = state.tree(backend)
                ranges = tree.values, tree.meta, tree.capacity, state.offsets, flat
                fault = backend.kernels.sample_ranges(*ranges, False, False, stream, width, out.ravel())
            if fault:
                raise index_error(rows, "rows", len(self))
            return backend.export(out)
