"""`ReplayBuffer` as a pytree."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._buffers import replay
from ..._checks.arguments import Integer
from ..._schema.fields import Leading
from ._buffer import SLOTS, Buffer
from ._plan import Plan
from ._pytree import Device, Place


class ReplayBuffer(Buffer):
    """A ring of items, filled from slot 0 and drawn by priority or uniformly, as an immutable pytree.

    A slot is drawn in proportion to its mass, `(priority + eps) ** alpha`.

    Args:
        capacity: The number of items that it holds before it writes over the oldest.
        example_item: Any pytree of arrays and numbers. It fixes the treedef, shapes and dtypes of all items,
            and is not stored. A `jax.ShapeDtypeStruct` or a list of numbers can stand for an array.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the batch ("batch"), or the
            largest among all drawable slots ("buffer").
        prioritized: False gives plain replay: independent uniform draws, weights of 1, and no priorities.
        device: "cpu", "cuda", "cuda:N" or a `jax.Device`; by default JAX's own.

    >>> import jax
    >>> buffer = ReplayBuffer(1000, {"obs": [0.0, 0.0], "reward": 0.0})
    >>> buffer = buffer.add({"obs": [0.5, 1.5], "reward": 1})
    >>> batch = buffer.sample(jax.random.key(0), 2)
    >>> batch.data["reward"].tolist()
    [1.0, 1.0]
    >>> buffer = buffer.update(batch, [0.3, 0.3])
    """

    __slots__ = ()
    _ORDINARY = replay.ReplayBuffer

    def __init__(
        self,
        capacity: Integer,
        example_item: Any,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        prioritized: bool = True,
        *,
        device: Device = None,
    ) -> None:
        settings = {"capacity": capacity, "alpha": alpha, "eps": eps, "normalize": normalize}
        self._open({**settings, "prioritized": prioritized}, example_item, device)

    def _fill(self, place: Place, plan: Plan, leaves: Mapping[str, Any], count: int) -> None:
        super()._fill(place, plan, {**leaves, "size": np.int32(count)}, count)

    @property
    def size(self) -> jax.Array:
        """The number of items held, as an int32. On the CPU, `vmap` batches it only if it was before."""
        return self._named()["size"]

    def _append(self, items: Any, leading: Leading, priorities: ArrayLike) -> ReplayBuffer:
        schema, capacity = self._plan.schema, self._plan.capacity
        call, axes, new = self._stage(schema.fields, schema.structure.leaves(items, "item"), leading)
        count = math.prod(axes)
        call.run("append_items", call.leaves(*SLOTS), *new, count, self._new_priorities(priorities, axes))
        changed, added = call.changed(), min(count, capacity)
        if self._static.platform == "cuda":  # Only there does a program run on after a refusal.
            return self._with(**changed, size=jnp.minimum(changed["written"][0], capacity).astype(np.int32))
        return self._with(**changed, size=jnp.minimum(self.size, capacity - added) + added)

    def add(self, item: Any, priority: ArrayLike = None) -> ReplayBuffer:
        """Return the buffer with one more item, over the oldest if the ring is full.

        Args:
            item: A structure like `example_item`.
            priority: One non-negative number; by default the largest so far, and at least 1.
        """
        return self._append(item, (), priority)

    def extend(self, items: Any, priorities: ArrayLike = None) -> ReplayBuffer:
        """Return the buffer with a batch of items added in order.

        Args:
            items: A structure like `example_item`, whose every field has a leading batch axis.
            priorities: One for each item, or one for all; by default the largest so far, and at least 1.
        """
        return self._append(items, (None,), priorities)
