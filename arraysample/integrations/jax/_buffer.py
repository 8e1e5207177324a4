"""`ReplayBuffer` as a pytree. The kernels keep its slot policy and its rows, and JAX its cursor."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._buffers import replay
from ..._buffers.gather import Part
from ..._checks.arguments import Integer, Size, flag, item_count
from ..._checks.inputs import PRIORITIES, host_integers
from ..._devices.backend import open_backend
from ..._samplers.policies import MOST_EXPONENT, Policy, no_priorities, strata_for
from ..._samplers.results import Batch, Draw, register_with_jax
from ..._state.stream import Stream
from ...kernels.cpu.journal import RECORDS
from ...kernels.shared.layout import ALPHA, EPS, HIGH, NONZERO, SERIAL, TOP, USED
from ._calls import Call
from ._inputs import as_pairs, beta_of, draws_of, from_pairs, in_jax, indices_of, key_of, values_for
from ._items import Items, cast
from ._program import Array, Entries, Table
from ._pytree import Device, Place, Pytree, find_place, within_plan, zeros

register_with_jax()


class Plan(NamedTuple):
    capacity: int
    meta: bytes  # The policy's, with 0 in the words that change.
    prioritized: bool
    normalize: str
    items: Items

    def real(self, word: int) -> float:
        return np.frombuffer(self.meta, np.float64).item(word)


class Arrays(NamedTuple):
    """A buffer's leaves."""

    nodes: jax.Array
    meta: jax.Array
    stamps: jax.Array
    rows: jax.Array
    cursor: jax.Array
    size: jax.Array


class ReplayBuffer(Pytree):
    """A ring of items, filled from slot 0 and drawn by priority or uniformly, as an immutable pytree.

    A slot is drawn in proportion to its mass, `(priority + eps) ** alpha`.

    Args:
        capacity: The number of items that it holds before it writes over the oldest.
        example_item: An array, a number, or dicts, tuples and dataclasses of them. It fixes the keys, shapes
            and dtypes of all items, and is not stored. A `jax.ShapeDtypeStruct` can stand for an array.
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
        place, items = find_place(device), Items.like(item_count(capacity), example_item)
        settings = {"capacity": capacity, "alpha": alpha, "eps": eps, "normalize": normalize}
        settings["prioritized"] = flag(prioritized, "prioritized")
        policy = Policy(open_backend("cpu", None), settings, Stream.from_seed(0), gaps=False)
        # These are made by JAX, so that a buffer that is built under `jit` is no constant of the program.
        nodes = zeros(place, (2 * max(policy.nodes.size, 1),), np.uint32)
        stamps = zeros(place, (policy.capacity,), np.int32)
        rows = zeros(place, (items.size // 4,), np.uint32)
        self._fill(place, policy, items, Arrays(nodes, as_pairs(policy.meta), stamps, rows, 0, 0))

    def _fill(self, place: Place, policy: Policy, items: Items, arrays: Arrays) -> None:
        meta = policy.meta.copy()
        meta[[TOP, SERIAL, USED, NONZERO]] = 0
        plan = Plan(policy.capacity, meta.tobytes(), policy.prioritized, policy.normalize, items)
        self._hold(
            place,
            plan,
            **arrays._replace(cursor=np.int32(arrays.cursor), size=np.int32(arrays.size))._asdict(),
        )

    def _adopt(self, ordinary: replay.ReplayBuffer, place: Place) -> None:
        policy = ring = ordinary._state
        layout = ring.settle()
        if layout is None:
            raise ValueError(
                "This state is of a buffer that never had an item, so it has no fields. Build a ReplayBuffer "
                "with an example_item instead."
            )
        layout.refuse_varying("a buffer in JAX", "Pad or encode it to a fixed shape.")
        items = Items(
            policy.capacity, layout.structure, [(field.shape, field.dtype) for field in layout.fields]
        )
        size, rows = len(ordinary), np.zeros(items.size, np.uint8)
        for old, new in zip(
            layout.fields, items.fields, strict=True
        ):  # Without x64 a new one may be narrower.
            new.within(rows, (size,))[...] = cast(new, old.within(ring.rows, (size,)))
        nodes = as_pairs(policy.nodes if policy.has_tree else np.zeros(1))
        cursor = ring.written.item() % policy.capacity
        arrays = Arrays(nodes, as_pairs(policy.meta), policy.stamps, as_pairs(rows), cursor, size)
        self._fill(place, policy, items, arrays)

    def _ordinary(self) -> replay.ReplayBuffer:
        plan, arrays = self._static.plan, self._parts()
        capacity, size = plan.capacity, int(arrays.size)
        settings = plan.real(ALPHA), plan.real(EPS), plan.normalize
        ordinary = replay.ReplayBuffer(capacity, None, *settings, prioritized=plan.prioritized, seed=0)
        policy = ring = ordinary._state
        ring.fix(plan.items.schema)
        ring.rows[:] = from_pairs(arrays.rows, np.uint8)
        ring.written[0] = size if size < capacity else capacity + int(arrays.cursor)
        policy.nodes[:] = from_pairs(arrays.nodes, np.float64)[: policy.nodes.size]
        policy.meta[:], policy.stamps[:] = from_pairs(arrays.meta, np.int64), arrays.stamps
        return ordinary

    def _parts(self) -> Arrays:
        arrays = Arrays(*self._arrays())
        return arrays._replace(meta=within_plan(arrays.meta, self._static.plan.meta))

    def _call(self, shape: tuple[int, ...], arrays: Arrays) -> tuple[Call, list[Array]]:
        """Begin a call on entries of this shape. It holds the policy's arrays, as kernels take them."""
        plan = self._static.plan
        bounds = PRIORITIES._replace(high=plan.real(HIGH))
        call = Call(self._static.platform, Entries(shape, plan.capacity, bounds))
        return call, list(map(call.hold, arrays[:3]))

    @property
    def size(self) -> jax.Array:
        """The number of items held, as an int32. Under `vmap` it is batched only if the given state's is."""
        return self._leaves[Arrays._fields.index("size")]

    def _store(self, items: Any, priorities: ArrayLike, batched: bool) -> ReplayBuffer:
        plan, arrays = self._static.plan, self._parts()
        count, fields = plan.items.take(items, batched)
        if priorities is not None and not plan.prioritized:
            raise no_priorities("A priority")
        shape = (count,) if batched else ()
        given = None if priorities is None else values_for(priorities, shape, "priorities")
        call, policy = self._call(shape, arrays)
        # In uint32 the sum of two slots cannot overflow, and no remainder is negative.
        capacity = np.uint32(plan.capacity)
        start = arrays.cursor.astype(np.uint32) % capacity
        rows, new = (
            call.hold(arrays.rows),
            call.columns(
                plan.items.copied, list(map(plan.items.schema.column_of, plan.items.copied)), fields
            ),
        )
        ring = rows, start.astype(np.int32)[None], Table((0,) * RECORDS)
        nodes = policy[0] if plan.prioritized else None
        call.run("append_items", (nodes, *policy[1:]), ring, *new, count, given)
        changed = call.results(*policy, rows)
        cursor = ((start + np.uint32(count % plan.capacity)) % capacity).astype(np.int32)
        added = min(count, plan.capacity)
        return self._with(*changed, cursor, jnp.minimum(arrays.size, plan.capacity - added) + added)

    def add(self, item: Any, priority: ArrayLike = None) -> ReplayBuffer:
        """Return the buffer with one more item, over the oldest if the ring is full.

        Args:
            item: A structure like `example_item`.
            priority: One non-negative number; by default the largest so far, and at least 1.
        """
        return self._store(item, priority, False)

    def extend(self, items: Any, priorities: ArrayLike = None) -> ReplayBuffer:
        """Return the buffer with a batch of items added in order.

        Args:
            items: A structure like `example_item`, whose every field has a leading batch axis.
            priorities: One for each item, or one for all; by default the largest so far, and at least 1.
        """
        return self._store(items, priorities, True)

    def sample(
        self, key: jax.Array, size: Size, beta: ArrayLike = 0.4, stratified: bool | None = None
    ) -> Batch[jax.Array]:
        """Draw items with their importance weights. With nothing to draw, the weights and stamps are 0.

        Args:
            key: One JAX key. The same key gives the same draws.
            size: How many to draw, or a shape. It cannot be traced.
            beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully. It may be
                traced.
            stratified: By default a prioritized buffer draws once from each of `size[-1]` equal slices of the
                total, in random order. True leaves them in slot order, and False makes the draws independent.
        """
        plan, arrays = self._static.plan, self._parts()
        plan.items.check_held()
        words, (shape, width) = key_of(key), draws_of(size)
        strata = strata_for(plan.prioritized, width, stratified)
        (call, policy), count = self._call(shape, arrays), math.prod(shape)
        draw = [call.empty(count, dtype) for dtype in (np.int64, np.float32, np.int32)]
        call.run("keyed_draw_slots", *policy, words, strata, beta_of(beta), MOST_EXPONENT, *draw)
        parts = [Part(field, 0, shape) for field in plan.items.copied]
        results = call.results(*draw, *call.gather(call.hold(arrays.rows), draw[0], parts))
        indices, weights, stamps = (result.reshape(shape) for result in results[:3])
        return Batch(indices, weights, stamps, plan.items.build(shape, results[3:]))

    def update(self, batch: Draw | ArrayLike, priorities: ArrayLike) -> ReplayBuffer:
        """Return the buffer with new priorities for drawn slots, skipping those that were rewritten since.

        No update makes an empty slot drawable. Among duplicates the last wins.

        Args:
            batch: What `sample` returned. Plain indices of any shape serve too, but have no check for
                rewritten slots.
            priorities: Non-negative numbers, such as `abs(td_error)`: one for each index, or one for all.
        """
        arrays, drawn = self._parts(), None
        if not self._static.plan.prioritized:
            raise no_priorities("update")
        shape, indices = indices_of(batch.indices if isinstance(batch, Draw) else batch)
        values = values_for(priorities, shape, "priorities")
        if isinstance(batch, Draw):
            stamps = in_jax(batch.stamps)
            stamps = host_integers(batch.stamps, "stamps") if stamps is None else stamps
            if stamps.shape != shape:
                raise ValueError(f"batch.stamps has shape {stamps.shape} but batch.indices has {shape}.")
            drawn = stamps.astype(np.int32).ravel()
            # A loss on a batch from an empty buffer may well be NaN, and `vmap` computes it under any `cond`.
            numbers = values.reshape(stamps.size, 2 if values.dtype == np.uint32 else 1)
            values = jnp.where(drawn[:, None] == 0, 0, numbers).ravel()
        call, policy = self._call(shape, arrays)
        call.run("update_slots", *policy, indices, drawn, values)
        return self._with(*call.results(*policy[:2]))
