"""Chainer's alias sampler."""

from __future__ import annotations

import numpy as np

from .._arrays.frameworks import Array, ArrayLike
from .._arrays.host import to_numpy
from .._checks.arguments import Size
from .._samplers.alias import AliasSampler


class WalkerAlias:
    """Draws int32 indices in proportion to `probs`. The seed comes from NumPy's global generator.

    Args:
        probs: One finite, non-negative weight for each item, with any sum above 0.

    >>> from arraysample.compat import WalkerAlias
    >>> WalkerAlias([0, 2, 0]).sample((3,))
    array([1, 1, 1], dtype=int32)
    """

    def __init__(self, probs: ArrayLike) -> None:
        self._sampler = AliasSampler(probs)
        # Seeded last, so that bad weights leave the global generator as it was.
        self._sampler.reseed(int(np.random.randint(2**63, dtype=np.int64)))

    @property
    def use_gpu(self) -> bool:
        """Whether draws are made on the GPU."""
        return self._sampler._backend.device != "cpu"

    @property
    def threshold(self) -> Array:
        """The float32 chance that slot `i` gives `values[2 * i]` rather than `values[2 * i + 1]`."""
        return self._decoded()[0]

    @property
    def values(self) -> Array:
        """The two int32 items of each slot."""
        return self._decoded()[1]

    def to_gpu(self) -> None:
        """Move to the current GPU, continuing the random stream."""
        if not self.use_gpu:
            self._sampler = self._sampler.to("cuda")

    def to_cpu(self) -> None:
        """Move to the CPU, continuing the random stream."""
        if self.use_gpu:
            self._sampler = self._sampler.to("cpu")

    def sample(self, shape: Size) -> Array:
        """Draw indices with replacement: a NumPy array, or CuPy's after `to_gpu`.

        Args:
            shape: The shape of the result, or a count.
        """
        backend, drawn = self._sampler._backend, self._sampler.sample(shape)
        with backend.lock:
            result = backend.empty(drawn.shape, np.int32)
            backend.assign(result, drawn)
            return backend.export(result)

    def sample_cpu(self, shape: Size) -> np.ndarray:
        """Draw indices into a NumPy array.

        Args:
            shape: The shape of the result, or a count.
        """
        return to_numpy(self.sample(shape))

    def sample_gpu(self, shape: Size) -> Array:
        """Draw indices into a CuPy array, after `to_gpu`.

        Args:
            shape: The shape of the result, or a count.
        """
        if not self.use_gpu:
            raise RuntimeError("This WalkerAlias is on the CPU. Call to_gpu() before sample_gpu().")
        return self.sample(shape)

    def _decoded(self) -> tuple[Array, Array]:
        backend = self._sampler._backend
        with backend.lock:
            table = backend.get(self._sampler._state.table)
            threshold = ((table >> np.uint64(32)) / 2**32).astype(np.float32)
            values = np.column_stack([np.arange(len(table), dtype=np.int32), table.astype(np.int32)]).ravel()
            # The draws do not read these, so a write would be lost without notice.
            threshold.flags.writeable = values.flags.writeable = False
            return backend.put(threshold), backend.put(values)
