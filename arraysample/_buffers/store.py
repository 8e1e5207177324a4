"""A store: all of a buffer's arrays, and what changes them. But for `stage`, call it under the lock."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from .._checks.inputs import check_indices, check_values, first_of, index_error
from .._checks.slots import slots_error, undrawable_error
from .._devices.backend import Backend, Raw
from .._samplers.policies import Policy
from .._samplers.results import Batch
from .._schema.fields import Leading
from .._schema.first_item import Choices, schema_for
from .._schema.schema import Schema
from .._state.stream import Stream
from ..kernels.cpu.journal import RECORDS
from ..kernels.shared.columns import Column, as_words
from ..kernels.shared.layout import BAD_CAST, BAD_VALUE, HIGH, META_WORDS, SERIAL
from .gather import Gather, Part, gather_for
from .heap import HEADER, place_values
from .homes.memory import Memory
from .pieces import Call, in_pieces, run_whole
from .staged import Staged
from .staging import Intakes

Self = TypeVar("Self", bound="Store")
Made = TypeVar("Made")

_MOST_GATHERS = 32  # They are kept by batch shape and choice of fields, and a program uses a few.


class Declared(NamedTuple):
    dtype: type
    shape: tuple[int, ...]
    stored: int | None = None  # How many of its first entries are stored, if not all. The rest are rebuilt.


class Store(Policy):
    """A policy over a ring, in which slot = row * envs + env.

    `schema` is None until `settle` finds that an item has fixed the fields.
    """

    item_name: ClassVar[str] = "item"  # What errors call the argument of `add`.
    envs = 1

    def __init__(
        self,
        backend: Backend,
        state: Mapping[str, Any],
        stream: Stream,
        home: Memory | None = None,
        count: int = 0,
    ) -> None:
        """Begin with a state's settings and the masses and stamps of its `count` slots, in an empty ring."""
        self.choices, self.home = Choices.from_json(state), home or Memory()
        self.schema: Any = None
        self.intakes: Any = None
        self.gathers: dict[Any, Any] = {}
        self.rows = self.finals = self.heap = backend.allocate(0, np.uint8)
        self.written = self.marks = self.waiting = self.rules = backend.allocate(0, np.int64)
        self.journal = np.zeros(RECORDS, np.int64)  # Only a folder keeps one.
        super().__init__(backend, state, stream, count, state.get("gaps", False))
        self.allocate({name: kind for name, kind in self.arrays().items() if not getattr(self, name).size})

    def arrays(self) -> dict[str, Declared]:
        """Declare the arrays that a store has from the start. A home, a state or a pytree walks these."""
        return {
            "written": Declared(np.int64, (self.envs,)),
            "meta": Declared(np.int64, (META_WORDS,), stored=HIGH),
            "stamps": Declared(np.int32, (self.capacity,)),
            **({"nodes": Declared(np.float64, self.nodes.shape, self.capacity)} if self.has_tree else {}),
        }

    def item_arrays(self, schema: Schema) -> dict[str, Declared]:
        """Declare those that come with the first item. The heap grows later."""
        heap = {"heap": Declared(np.uint8, (HEADER,))} if schema.varying else {}
        return {"rows": Declared(np.uint8, (schema.size,)), **heap}

    def allocate(self, arrays: Mapping[str, Declared]) -> None:
        made = {name: self.backend.allocate(kind.shape, kind.dtype) for name, kind in arrays.items()}
        if "heap" in made:  # Only an array that owns its memory can be resized.
            made["heap"] = made["heap"].copy()
        self.hold(**made)

    def hold(self, **arrays: Raw) -> None:
        super().hold(**arrays)
        self.ring = self.rows, self.written, self.journal
        self.episodes = self.rules, self.marks, self.waiting, self.finals

    def journal_size(self, schema: Schema) -> int:
        """Return the most bytes that the kernels log between two commits. A record adds at most 32."""
        return 8 * RECORDS + schema.width + 32 * (len(schema.fields) + 3)

    def kernel_names(self) -> list[str]:
        """Return what a repair, `add`, `sample` and `update` may call."""
        draws = ["fill", "draw_slots", "update_slots" if self.prioritized else "draw_uniform"]
        return ["append_items", "gather", *draws, *(["pad_values"] if self.choices.ragged else [])]

    def filled(self) -> np.ndarray:
        """Return the number of rows that each environment holds."""
        written = self.backend.get(self.written)
        self.backend.check()
        return np.minimum(written, self.capacity // self.envs)

    def count(self) -> int:
        if self.envs == 1:
            return min(self.backend.item(self.written, 0), self.capacity)
        return int(self.filled().sum())

    def extent(self) -> int:
        """Return the number of first slots among which all the written ones lie."""
        return int(self.filled().max()) * self.envs

    def slots_at(self, positions: slice) -> np.ndarray:
        """Return a slice of the written slots, in slot order."""
        filled = self.filled()
        if filled.min() == filled.max():
            return np.arange(*positions.indices(int(filled.sum())), dtype=np.int64)
        return np.flatnonzero(np.arange(filled.max())[:, None] < filled)[positions].astype(np.int64)

    def index_error(self, indices: Raw, has_stamps: bool = False) -> IndexError:
        filled, slots = self.filled(), self.backend.get(indices)
        return index_error(slots, "indices", self.capacity) if has_stamps else slots_error(slots, filled)

    def peek(self, array: Raw, slots: np.ndarray) -> np.ndarray:
        """Return `array[slots]` on the host."""
        if isinstance(array, np.ndarray):
            return array[slots]
        backend, size = self.backend, array.itemsize
        out, column = backend.empty(slots.size, array.dtype), Column(0, size, size, entries=slots.size)
        backend.kernels.gather(array, backend.put(slots), backend.put(as_words([column])), [out])
        return backend.get(out)

    def drawable_stamps(self, slots: np.ndarray) -> np.ndarray:
        """Return the stamps of slots, and 0 for those that cannot be drawn."""
        stamps = self.peek(self.stamps, slots)
        return stamps * (self.peek(self.nodes, slots) > 0) if self.prioritized else stamps

    def cleared(self: Self) -> Self:
        """Return a store over the same rows that has written none. Its stamps go on counting."""
        schema, store = self.settle(), self.rebuilt(0, max_priority=1.0)
        arrays = self.arrays() | (self.item_arrays(schema) if schema else {})
        store.allocate({name: arrays[name] for name in ("written", "finals", "heap") if name in arrays})
        return store

    def check_schema(self, schema: Schema) -> Intakes:
        """Return the intakes for a schema, or refuse it."""
        return Intakes(self.backend, schema)

    def _first_intakes(self, items: Any, leading: Leading) -> Intakes:
        return self.check_schema(
            schema_for(self.item_name, self.capacity, items, leading, self.choices, self.backend.data)
        )

    def settle(self) -> Schema | None:
        """Return the schema, if the fields are fixed.

        The kernel that stores the first item is what fixes them, so that neither a refusal nor an interrupt
        can leave fields without an item, or an item without fields.
        """
        if self.intakes is None:
            self._take_schema(self.home.fixed(self, self.count() > 0))
        return self.schema

    def _take_schema(self, schema: Schema | None) -> None:
        if schema:
            self.schema, self.intakes = schema, self.check_schema(schema)
        elif self.rows.size:  # Give back the space of a first item that was refused.
            self.hold(rows=self.backend.allocate(0, np.uint8))

    def fix(self, schema: Schema) -> Schema:
        """Fix the fields without an item."""
        self.check_schema(schema)
        self.home.offer(self, schema)
        self._take_schema(self.home.fixed(self, True))
        return self.schema

    def stage(self, items: Any, leading: Leading) -> tuple[Intakes, Staged, Any]:
        """Return the intakes that new items have met, the items, and what else `append` needs."""
        intakes = self.intakes or self._first_intakes(items, leading)
        intake, leaves = intakes.whole, intakes.schema.structure.leaves(items, "item")
        return intakes, intake.quick(leaves, leading) or intake.take(leaves, leading), None

    def append_first(self, schema: Schema, new: Staged, priorities: Raw | None, envs: Any) -> None:
        try:
            if new.count:
                self.home.offer(self, schema)
            self.append(new, priorities, envs)
        finally:
            self.settle()

    def append(self, new: Staged, priorities: Raw | None, envs: Any = None) -> None:
        flat = self.no_priorities if priorities is None else self.flat_priorities(priorities, (new.count,))
        if new.finish and new.count:
            (new,) = place_values(self, [new])
        append = self.backend.kernels.append_items
        if new.columns is None and new.count:
            check_values(self.backend.get(flat), self.bounds._replace(high=self.setting(HIGH)))
            rewind = partial(self.meta.__setitem__, SERIAL, self.word(SERIAL))  # All pieces take one stamp.
            piece = partial(append, self.slots, self.ring)
            calls = in_pieces(
                new, lambda at, *ready: [rewind, partial(piece, *ready, at.stop - at.start, flat[at])]
            )
            run_whole(calls, bool(new.uploader))
        elif fault := new.count and append(self.slots, self.ring, new.source, new.columns, new.count, flat):
            raise new.cast_error() if fault == BAD_CAST else self.refusal(BAD_VALUE, None, priorities)

    def writes(self, new: Staged, slots: Raw, drawn: Raw, chosen: bool) -> list[Call]:
        """Return the calls of `write_items` that store staged values. One alone may refuse."""
        write = partial(self.backend.kernels.write_items, self.stamps, self.ring)
        if new.columns is not None:
            return [partial(write, new.source, new.columns, slots, drawn, chosen)]
        return in_pieces(new, lambda at, *ready: [partial(write, *ready, slots[at], drawn[at], chosen)])

    def write(self, new: Staged, indices: Raw, stamps: Raw) -> None:
        """Replace the fields that `new` has. With `stamps`, skip the slots that no longer have them."""
        if not new.count:
            return
        if new.finish:
            (new,) = place_values(self, [new])
        slots, drawn, is_ready = indices.ravel(), stamps.ravel(), new.columns is not None
        # With no columns, the kernel only checks the slots.
        values = (new.source, new.columns) if is_ready else (b"", as_words([]))
        if fault := self.backend.kernels.write_items(self.stamps, self.ring, *values, slots, drawn, False):
            raise new.cast_error() if fault == BAD_CAST else self.index_error(indices, stamps.size > 0)
        if not is_ready:
            run_whole(self.writes(new, slots, drawn, False))

    def check_targets(self, indices: Raw, stamps: Raw) -> None:
        """Refuse, on the host, what `remove` would in a ring of one environment."""
        check_indices(self.backend.get(indices), "indices", self.capacity if stamps.size else self.count())

    def remove(self, indices: Raw, stamps: Raw) -> None:
        """It needs a tree."""
        if self.backend.kernels.remove_items(
            self.slots, self.ring, self.episodes, indices.ravel(), stamps.ravel()
        ):
            raise self.index_error(indices, stamps.size > 0)

    def references(self) -> list[np.ndarray]:
        """Return the references to all values that the heap must keep, as arrays of `[N, 3]`."""
        slots, fields = self.slots_at(slice(None)), self.schema.varying if self.schema else ()
        return [field.within(self.rows, (self.capacity,))[slots] for field in fields]

    def kept(self, key: Any, make: Callable[[], Made]) -> Made:
        """Return `make()`, which is kept in `gathers` under `key`."""
        if key not in self.gathers:
            if len(self.gathers) >= _MOST_GATHERS:
                self.gathers.clear()
            self.gathers[key] = make()
        return self.gathers[key]

    def item_gather(self, shape: tuple[int, ...], names: tuple[Any, ...] | None = None) -> Gather:
        """Return what gathers items of this leading shape: whole, or these top-level fields."""

        def make() -> Gather:
            fields = self.schema.fields if names is None else self.schema.fields_of(names, "fields")
            return gather_for(self.backend, [Part(field, 0, shape) for field in fields])

        return self.kept(shape if names is None else ("get", shape, names), make)

    def pick(self, indices: Raw) -> tuple[Raw, Raw, Raw]:
        """Return drawable slots as a flat draw with weights of 1."""
        backend, count = self.backend, indices.size
        drawn = (
            backend.empty(count, np.int64),
            backend.empty(count, np.float32),
            backend.empty(count, np.int32),
        )
        if backend.kernels.pick_slots(*self.slots, indices.ravel(), *drawn):
            slots = backend.get(indices)
            inside = slots.clip(0, self.capacity - 1)
            bad = (inside != slots) | (self.drawable_stamps(inside.ravel()) == 0).reshape(slots.shape)
            raise undrawable_error(*first_of(bad, slots, "indices"))
        return drawn

    def batch(self, shape: tuple[int, ...], indices: Raw, weights: Raw, stamps: Raw) -> Batch:
        """Return the batch of a flat draw."""
        gather = self.gathers.get(shape) or self.item_gather(shape)
        if len(shape) == 1:
            results = gather.run(self.rows, self.heap, indices, indices, weights, stamps)
        else:
            results = gather.run(self.rows, self.heap, indices, *shaped(shape, indices, weights, stamps))
        batch = Batch(next(results), next(results), next(results), self.schema.structure.build(results))
        batch._origin = self.origin
        return batch

    def draws_in_batch(self) -> bool:
        """Whether `batch` draws, with the counters just before the stream's."""
        return False


def shaped(shape: tuple[int, ...], *arrays: Raw) -> list[Raw]:
    return [array.reshape(shape) for array in arrays]
