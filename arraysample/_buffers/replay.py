"""A replay buffer of independent items."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from .._arrays.frameworks import ArrayLike, Framework
from .._checks.arguments import Integer, Size, item_count, shape_of
from .._devices.backend import Backend, Device
from .._devices.fields import Leading
from .._samplers.results import Batch
from .._state.container import PathLike
from .._state.stream import Seed
from .buffer import Buffer, empty_batch, empty_error, plan_items, shaped
from .ring import Memory, Ring


class ReplayBuffer(Buffer):
    """A ring of items, filled from slot 0 and drawn by priority or uniformly.

    An item is an array, a number or a nested structure of them. The first fixes keys, shapes and dtypes.
    A slot is drawn in proportion to its mass, `(priority + eps) ** alpha`.

    Args:
        capacity: The number of items that it holds before it writes over the oldest.
        dtypes: The dtype to store a field in, by its name at any depth; by default that of the first item.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the batch ("batch"), or the
            largest among all drawable slots ("buffer").
        prioritized: False gives plain replay: independent uniform draws, weights of 1, and no priorities.
        folder: An absent or empty folder to keep the buffer in, as files that processes share; by default
            it lives in memory.
        storage_device: "cpu" keeps items and priorities on the host, so that `device` only says where batches
            go; by default they are on `device`.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.

    >>> buffer = ReplayBuffer(1000, dtypes={"reward": np.float32}, seed=0)
    >>> buffer.add({"obs": [0.5, 1.5], "reward": 1})
    >>> batch = buffer.sample(2)
    >>> batch.data["reward"]
    array([1., 1.], dtype=float32)
    >>> buffer.update(batch, [0.3, 0.3])
    """

    __slots__ = ()
    _KIND, _HAS_GAPS = "ReplayBuffer", False

    def __init__(
        self,
        capacity: Integer,
        dtypes: Mapping[Any, Any] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        prioritized: bool = True,
        folder: PathLike | None = None,
        storage_device: Device = None,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        settings = {
            "capacity": capacity,
            "alpha": alpha,
            "eps": eps,
            "normalize": normalize,
            "prioritized": prioritized,
        }
        self._open(settings, dtypes, seed, device, framework, storage_device, folder)

    @staticmethod
    def _new_ring(backend: Backend, state: Mapping[str, Any], dtypes: Any, home: Memory) -> Ring:
        return Ring(backend, item_count(state["capacity"]), 1, dtypes, home)

    def _store(self, items: Any, leading: Leading, priorities: ArrayLike) -> None:
        self._before_change()
        backend = self._backend
        if priorities is not None:
            priorities = backend.floats(priorities, self._state.policy.bounds, True)
        while True:
            seen = self._state.ring
            layout = seen.layout or self._layout() or seen.layout_for(items, leading)
            leaves, intake = layout.structure.leaves(items, "item"), layout.intake
            new = intake.quick(leaves, leading) or intake.take(leaves, leading)
            with backend.lock:
                policy, _, ring = self._state
                if ring.layout is layout:
                    return ring.append(policy, new, priorities)
                if ring is seen and not ring.settle():
                    return ring.append_first(layout, new[2], partial(ring.append, policy, new, priorities))
            # Another thread or process has added the first item, or loaded a state.

    def add(self, item: Any, priority: ArrayLike = None) -> None:
        """Store one item, over the oldest if the ring is full.

        Args:
            item: An array, a number or a nested structure of them, like the first item.
            priority: One non-negative number; by default `max_priority`.
        """
        self._store(item, (), priority)

    def extend(self, items: Any, priorities: ArrayLike = None) -> None:
        """Store a batch of items.

        Args:
            items: One structure whose every field has a leading batch axis.
            priorities: One for each item, or one for all; by default `max_priority`.
        """
        self._store(items, (None,), priorities)

    def sample(self, size: Size, beta: float = 0.4, stratified: bool | None = None) -> Batch:
        """Draw items with their importance weights. Each field of `data` is contiguous.

        Args:
            size: How many to draw, or a shape.
            beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully.
            stratified: Draw once from each of `size` equal slices of the total. The batch is then in slot
                order. By default True if the buffer is prioritized, and otherwise False.

        Raises:
            ValueError: Nothing can be drawn yet.
        """
        with self._backend.lock:
            policy, stream, ring = self._state
            layout = ring.layout or ring.settle()
            if layout is None and shape_of(size)[1]:
                raise empty_error()
            shape, indices, weights, stamps = policy.draw(stream, size, beta, stratified)
            if layout is None:
                return empty_batch(self._backend, shape, indices, weights, stamps)
            try:
                gather = layout.plans.get(shape) or plan_items(layout, shape)
                if len(shape) == 1:
                    results = gather.run(ring.rows, indices, indices, weights, stamps)
                else:
                    results = gather.run(ring.rows, indices, *shaped(shape, indices, weights, stamps))
            except Exception:  # The framework cannot hold a value, or memory is short.
                stream.advance(-len(indices))
                raise
            batch = Batch(next(results), next(results), next(results), layout.structure.build(results))
            batch._origin = policy.origin
            return batch
