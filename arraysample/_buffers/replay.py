"""A prioritized replay buffer of independent items."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._arrays.frameworks import ArrayLike, Framework
from .._checks.arguments import Size, shape_of
from .._checks.inputs import value_error
from .._devices.backend import Device, Raw, values_for
from .._samplers.results import Batch
from .._state.stream import Seed
from .buffer import Buffer
from .storage import Storage


class ReplayBuffer(Buffer):
    """A ring of `capacity` items, filled from slot 0 and drawn as `PrioritizedSampler` draws.

    An item is an array, a number or a nested structure of them. The first fixes keys, shapes and dtypes;
    `dtypes` overrides those of the fields that it names, at any depth.

    >>> buffer = ReplayBuffer(1000, dtypes={"reward": np.float32}, seed=0)
    >>> buffer.add({"obs": [0.5, 1.5], "reward": 1})
    >>> batch = buffer.sample(2)
    >>> batch.data["reward"]
    array([1., 1.], dtype=float32)
    >>> buffer.update(batch, [0.3, 0.3])
    """

    __slots__ = ()
    _KIND, _ITEM = "ReplayBuffer", "item"

    def __init__(
        self,
        capacity: int,
        dtypes: Mapping[Any, Any] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        self._start_empty(dtypes)
        self._open(capacity, alpha, eps, normalize, device, framework, seed)

    def _append(self, storage: Storage, new_rows: Raw, priorities: Raw) -> None:
        backend, nodes = self._backend, self._nodes
        flat = self._no_priorities
        if priorities is not None:
            flat = values_for(backend, priorities, (len(new_rows) // storage.width,), "priorities").ravel()
        if len(new_rows) and backend.kernels.append_items(
            nodes.values,
            nodes.meta,
            self._stamps,
            storage.rows,
            new_rows,
            flat,
            self._alpha,
            self._eps,
            self._bounds.high,
        ):
            raise value_error(priorities, self._bounds)

    def add(self, item: Any, priority: ArrayLike = None) -> None:
        """Store one item, over the oldest if the ring is full. By default it takes the largest priority."""
        self._store(
            item, False, None, None if priority is None else self._backend.floats(priority, self._bounds)
        )

    def extend(self, items: Any, priorities: ArrayLike = None) -> None:
        """Store a batch: one structure whose every field has a leading batch axis."""
        self._store(
            items, True, None, None if priorities is None else self._backend.floats(priorities, self._bounds)
        )

    def sample(self, size: Size, beta: float = 0.4, stratified: bool = True) -> Batch:
        """Draw items with their importance weights. Each field of `data` is contiguous."""
        with self._backend.lock:
            if self._storage is None:
                self._need_items(shape_of(size)[1])
            shape, indices, weights, stamps = self._draw(size, beta, stratified)
            data = self._items(indices, shape)
            self._stream.counter += len(indices)
            return Batch(*self._export_draw(shape, indices, weights, stamps), data)
