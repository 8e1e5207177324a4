"""What both buffers share. Their leaves are the arrays that an ordinary store declares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._buffers.gather import Part
from ..._buffers.store import Store
from ..._checks.arguments import Size
from ..._checks.inputs import host_integers
from ..._nesting.structure import Structure
from ..._samplers.policies import MOST_EXPONENT, no_priorities, priorities_gone, strata_for
from ..._samplers.results import Batch, Draw, register_with_jax
from ..._schema.conform import conform
from ..._schema.fields import Field, Leading
from ..._schema.schema import named_values
from ..._state.stateful import State
from ...kernels.cpu.journal import RECORDS
from ...kernels.shared.layout import NONZERO, USED
from ._calls import Call
from ._examples import schema_from, schema_like, skeleton, structure_of, treedefs_in
from ._inputs import array_of, as_pairs, beta_of, draws_of, in_jax, indices_of, key_of, values_for
from ._plan import Plan, new_store
from ._program import FOREIGN, Array, Entries, Table, expectation_error
from ._pytree import Device, Place, Pytree, find_place, host, within_plan, zeros
from ._values import as_copied, staged

Self = TypeVar("Self", bound="Buffer")

SLOTS = "nodes", "meta", "stamps"

register_with_jax()


class Buffer(Pytree):
    __slots__ = ()
    __iter__ = None  # Python would index on and on, since a bad index raises no IndexError here.

    def _open(self, settings: State, example: Any, device: Device) -> None:
        place, store = find_place(device), new_store(settings)
        plan = Plan(store, schema_like(store.item_name, store.capacity, example))
        # These are made by JAX, so that a buffer that is built under `jit` is no constant of the program.
        leaves = {name: zeros(place, plan.length(name)) for name in plan.arrays}
        self._fill(place, plan, {**leaves, "meta": as_pairs(store.meta)}, 0)

    def _fill(self, place: Place, plan: Plan, leaves: Mapping[str, Any], count: int) -> None:
        self._hold(place, plan, **leaves, **{plan.layout: np.array([plan.digest], np.int32)})

    @classmethod
    def from_state_dict(
        cls: type[Self], state: Mapping[str, Any], *, example: Any = None, device: Device = None
    ) -> Self:
        """Return a buffer that holds a copy of a state. Its random stream is ignored.

        Args:
            state: What `state_dict` returned, in this class or the ordinary one of its name.
            example: A pytree with the items' treedef. Without it, None and the nodes that a state cannot
                name come back as dicts or named tuples.
            device: "cpu", "cuda", "cuda:N" or a `jax.Device`; by default JAX's own.
        """
        store: Store = cls._ORDINARY._checked_state(state, host())
        if not store.settle():
            raise ValueError(
                f"This state is of a buffer that never had an item, so it has no fields. Build a "
                f"{cls.__name__} with an example instead."
            )
        schema, stored = schema_from(store.schema, store.capacity, example)
        plan, made = Plan(store, schema), object.__new__(cls)
        made._fill(find_place(device), plan, plan.leaves_of(store, stored), store.count())
        return made

    def _ordinary(self) -> Any:
        return self._ORDINARY._over(self._plan.store_over(self._arrays()))

    def _pickled_options(self) -> State:
        own = self._plan.schema.structure
        named = structure_of(skeleton(Structure.from_json(own.to_json(), own.types())))
        return {} if treedefs_in(named) == treedefs_in(own) else {"example": skeleton(own)}

    def check(self) -> None:
        super().check()
        if jnp.any(self._named()[self._plan.layout] != self._plan.digest):
            raise expectation_error(FOREIGN)

    def _arrays(self) -> dict[str, jax.Array]:
        arrays, plan = super()._arrays(), self._plan
        most = as_pairs(np.full(plan.envs, 2 * plan.capacity // plan.envs - 1, np.int64))
        written, meta = jnp.minimum(arrays["written"], most), within_plan(arrays["meta"], plan.meta)
        return arrays | {"written": written, "meta": meta}

    def _begin(self, shape: tuple[int, ...], fields: Sequence[Field] = ()) -> Call:
        """Begin a call on entries of this shape, which brings new values of `fields`."""
        plan, names = self._plan, tuple(field.name for field in fields if field.size)
        for field in plan.schema.fields:
            if jax.dtypes.canonicalize_dtype(field.dtype) != field.dtype:
                raise ValueError(
                    f"{field.name} has dtype {field.dtype}, which JAX lacks now that x64 is off. Turn it on "
                    "again, or rebuild the buffer with from_state_dict(buffer.state_dict())."
                )
        call = self._call(Entries(shape, plan.capacity, plan.bounds, names))
        call.run("expect", *call.leaves(plan.layout), plan.digest, None, FOREIGN)
        return call

    def _stage(
        self, fields: Sequence[Field], leaves: Sequence[Any], leading: Leading
    ) -> tuple[Call, tuple[int, ...], tuple[Any, ...]]:
        """Begin a call that writes. Return it, the leading axes, and its `ring`, `source` and `columns`."""
        arrays, axes = conform(fields, leaves, leading, array_of)
        call = self._begin(axes, fields)
        ring = *call.leaves("rows", "written"), Table((0,) * RECORDS)
        return call, axes, (ring, *staged(call, self._plan.schema, fields, arrays))

    def _new_priorities(self, priorities: ArrayLike, axes: tuple[int, ...]) -> Any:
        if priorities is not None and not self._plan.prioritized:
            raise no_priorities("A priority")
        return None if priorities is None else values_for(priorities, axes, "priorities")

    def _gather(
        self, call: Call, slots: Array, parts: Sequence[Part], *others: Array
    ) -> tuple[list[jax.Array], Iterator[jax.Array]]:
        """End a call. Return some `others` of its arrays, and the parts of the ring."""
        copied = [part._replace(field=as_copied(part.field)) for part in parts if part.field.size]
        results = call.results(*others, *call.gather(call.leaves("rows")[0], slots, copied))
        flats = iter(results[len(others) :])
        return results[: len(others)], (
            (next(flats).view(field.dtype) if field.size else jnp.zeros(0, field.dtype)).reshape(
                shape + field.shape
            )
            for field, _, shape in parts
        )

    def _items(self, call: Call, slots: Array, shape: tuple[int, ...], *others: Array) -> list[Any]:
        """`_gather` for whole items, which come last."""
        schema = self._plan.schema
        found, leaves = self._gather(call, slots, [Part(field, 0, shape) for field in schema.fields], *others)
        return [*(array.reshape(shape) for array in found), schema.structure.build(leaves)]

    def _batch(self, call: Call, key: Any, shape: tuple[int, ...], draw: Sequence[Array]) -> Batch:
        return Batch(*self._items(call, draw[0], shape, *draw))

    @property
    def num_drawable(self) -> jax.Array:
        """The number of slots that `sample` can return, as an int32."""
        word = NONZERO if "nodes" in self._plan.arrays else USED
        return self._named()["meta"][..., 2 * word].astype(np.int32)

    def sample(
        self, key: jax.Array, size: Size, beta: ArrayLike = 0.4, stratified: bool | None = None
    ) -> Batch[jax.Array]:
        """Draw items with their importance weights. With nothing to draw, the weights and stamps are 0.

        A `TrajectoryBuffer` draws among the steps whose windows are complete, and also gives `masks`,
        `steps`, `next` and `future`.

        Args:
            key: One JAX key. The same key gives the same draws.
            size: How many to draw, or a shape. It cannot be traced.
            beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully. It may be
                traced.
            stratified: By default a prioritized buffer draws once from each of `size[-1]` equal slices of the
                total, in random order. True leaves them in slot order, and False makes the draws independent.
        """
        words, (shape, width) = key_of(key), draws_of(size)
        strata, call = strata_for(self._plan.prioritized, width, stratified), self._begin(shape)
        draw = [call.empty(math.prod(shape), dtype) for dtype in (np.int64, np.float32, np.int32)]
        held = call.hold(words)
        call.run("keyed_draw_slots", *call.leaves(*SLOTS), held, strata, beta_of(beta), MOST_EXPONENT, *draw)
        return self._batch(call, held, shape, draw)

    def update(self: Self, batch: Draw | ArrayLike, priorities: ArrayLike) -> Self:
        """Return the buffer with new priorities for drawn slots, skipping those that were rewritten since.

        No update makes an empty slot drawable. Among duplicates the last wins.

        Args:
            batch: What `sample` returned. Plain indices of any shape serve too, but have no check for
                rewritten slots.
            priorities: Non-negative numbers, such as `abs(td_error)`: one for each index, or one for all.
        """
        if not self._plan.prioritized:
            raise no_priorities("update")
        shape, indices, drawn = _slots_of(batch)
        values, call = values_for(priorities, shape, "priorities"), self._begin(shape)
        if drawn is not None:
            # A loss on a batch from an empty buffer may well be NaN, and `vmap` computes it under any `cond`.
            numbers = values.reshape(drawn.size, 2 if values.dtype == np.uint32 else 1)
            values = jnp.where(drawn[:, None] == 0, 0, numbers).ravel()
        call.run("update_slots", *call.leaves(*SLOTS), indices, drawn, values)
        return self._with(**call.changed())

    def priorities(self, indices: ArrayLike) -> jax.Array:
        """Return the slots' priorities, rounded to float32 without x64; 0 for a slot that is not in use.

        Args:
            indices: Slots, of any shape. The result has that shape.
        """
        if not self._plan.settings["alpha"]:
            raise priorities_gone() if self._plan.prioritized else no_priorities("priorities")
        shape, flat = indices_of(indices)
        call = self._begin(shape)
        return call.compute(np.float64, "read_slots", *call.leaves(*SLOTS), 1, flat)

    def __getitem__(self, indices: ArrayLike) -> Any:
        """Return the items in these slots, as they were added.

        Args:
            indices: Written slots, of any shape.
        """
        if type(indices) in (slice, tuple):
            raise TypeError(f"indices is a {type(indices).__name__}; pass an array of slots.")
        shape, flat = indices_of(indices)
        call = self._begin(shape)
        slots = call.empty(math.prod(shape), np.int64)
        call.run("check_written", *call.leaves("written"), self._plan.capacity, flat, slots)
        return self._items(call, slots, shape)[0]

    def write(self: Self, draw_or_indices: Draw | ArrayLike, values: Mapping[Any, Any]) -> Self:
        """Return the buffer with some top-level fields of stored items replaced, and the same priorities.

        Among duplicates the last wins.

        Args:
            draw_or_indices: What `sample` returned, of which slots that were rewritten since are skipped;
                or written slots, of any shape.
            values: New values by field name, with the indices' shape as their leading axes.
        """
        schema, values = self._plan.schema, named_values(values, "values")
        (shape, indices, drawn), fields = _slots_of(draw_or_indices), schema.fields_in(values, "values")
        call, _, new = self._stage(fields, schema.leaves_in(values, "values"), shape)
        call.run("write_items", *call.leaves("stamps"), *new, indices, drawn, False)
        return self._with(**call.changed())


def _slots_of(draw: Draw | ArrayLike) -> tuple[tuple[int, ...], Any, Any]:
    """Return the shape of a draw, and its flat slots and stamps. Plain indices have no stamps."""
    if not isinstance(draw, Draw):
        return *indices_of(draw), None
    (shape, indices), stamps = indices_of(draw.indices), in_jax(draw.stamps)
    stamps = host_integers(draw.stamps, "stamps") if stamps is None else stamps
    if stamps.shape != shape:
        raise ValueError(f"batch.stamps has shape {stamps.shape} but batch.indices has {shape}.")
    return shape, indices, stamps.astype(np.int32).ravel()
