"""A ring: a buffer's rows, and where each environment writes next. Its methods are called under the lock."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._arrays.dtypes import as_dtype, dtype_name
from .._checks.arguments import whole_number
from .._checks.inputs import check_values, first_of, index_error
from .._devices.backend import Backend, Raw
from .._devices.fields import Field, Leading, New, as_stored, column, unwritten_error
from .._devices.pieces import store_in_pieces
from .._nesting.structure import key_from_json, key_to_json
from .._samplers.policies import Policy
from .._state.stateful import State, chunks, stored_array
from ..kernels.cpu.journal import RECORDS
from ..kernels.shared.layout import BAD_CAST, BAD_VALUE, HIGH, SERIAL
from .intake import refuse_cast
from .layout import Layout

Self = TypeVar("Self", bound="Ring")

NO_COLUMNS = np.empty((0, 6), np.int64)  # A plan.


class Memory:
    """Where a ring keeps its rows, unless that is a folder: the device's own memory."""

    shared = False

    def __init__(self) -> None:
        self.journal = np.zeros(RECORDS, np.int64)  # Not kept, since nothing here outlives the process.
        self._offered: Layout | None = None

    def offer(self, ring: Ring, layout: Layout) -> Raw:
        """Return zeroed rows for a first item, which fixes the fields only if it is then stored."""
        self._offered = layout
        return layout.backend.allocate(layout.size, np.uint8)

    def fixed(self, ring: Ring, stored: bool) -> tuple[Layout, Raw] | None:
        """Return the layout and the rows if an item has been `stored` in them, or had been before."""
        return (self._offered, ring.rows) if stored and self._offered else None

    def adopt(self, old: Any, new: Any) -> Any:
        """Return the state to hold in place of `old`, which has the policy and the cursors of `new`."""
        return new


class Ring:
    """Slot = row * envs + env. `layout` is None until `settle` finds that an item has fixed the fields."""

    item_name: ClassVar[str] = "item"  # What errors call the argument of `add`.

    def __init__(self, backend: Backend, capacity: int, envs: int, dtypes: Any, home: Memory) -> None:
        if not isinstance(dtypes, (Mapping, type(None))):
            raise TypeError(f'dtypes is {dtypes!r}; pass a mapping such as {{"reward": np.float32}}.')
        self.dtypes = {
            key_from_json(key_to_json(key)): as_dtype(dtype) for key, dtype in (dtypes or {}).items()
        }
        self.backend, self.capacity, self.envs, self.home = backend, capacity, envs, home
        self.written = backend.allocate(envs, np.int64)
        self.layout: Layout | None = None
        self.rows: Raw = None

    @staticmethod
    def written_of(state: Mapping[str, Any], capacity: int, envs: int) -> np.ndarray:
        """Read a state's cursors. They are slots if all environments are level, and else lists of rows."""
        rows, level = capacity // envs, not isinstance(state["filled"], list)
        most = 0 if state["fields"] is None else capacity if level else rows
        filled, cursors = (
            np.array(
                [whole_number(value, key, most=limit) for value in ([state[key]] if level else state[key])],
                np.int64,
            )
            for key, limit in (("filled", most), ("cursor", capacity - 1 if level else rows - 1))
        )
        if level and not (filled % envs or cursors % envs):
            filled, cursors = (filled // envs).repeat(envs), (cursors // envs).repeat(envs)
        if filled.shape != (envs,) or cursors.shape != (envs,):
            raise ValueError("its ring does not hold whole rows of environments")
        if ((filled < rows) & (cursors != filled)).any():
            raise ValueError(f"its cursor is {state['cursor']} with {state['filled']} filled")
        return np.where(filled < rows, filled, rows + cursors).astype(np.int64)

    def restore(self, state: Mapping[str, Any], written: np.ndarray, extent: int) -> None:
        """Fill a new ring from a state whose arrays cover the first `extent` slots."""
        self.backend.assign(self.written, written)
        if state["fields"] is not None:
            layout = self.fix(Layout.from_json(self.backend, self.capacity, state, self.item_name))
            for number, field in enumerate(layout.fields):
                target = self._stored_column(field, extent)
                source = stored_array(state, f"field_{number}", target.dtype, target.shape)
                for part in chunks(target):
                    self.backend.assign(target[part], source[part])

    def snapshot(self, extent: int) -> State:
        written, rows = self.backend.get(self.written), self.capacity // self.envs
        level = (written == written[0]).all()
        filled, cursors = np.minimum(written, rows), written % rows
        state = {
            "filled": int(filled[0]) * self.envs if level else filled.tolist(),
            "cursor": int(cursors[0]) * self.envs if level else cursors.tolist(),
            "dtypes": [[key_to_json(key), dtype_name(dtype)] for key, dtype in self.dtypes.items()],
        }
        layout = self.settle()
        if layout is None:
            return {**state, "fields": None}
        columns = {f"field_{n}": self._stored_column(field, extent) for n, field in enumerate(layout.fields)}
        return {**state, **layout.to_json(), **columns}

    def _stored_column(self, field: Field, count: int) -> Raw:
        return column(self.backend.view, self.rows, as_stored(field), (count,))

    def filled(self) -> np.ndarray:
        """Return the number of rows that each environment holds."""
        written = self.backend.get(self.written)
        self.backend.check()
        return np.minimum(written, self.capacity // self.envs)

    def count(self) -> int:
        if self.envs == 1:
            return min(self.backend.item(self.written, 0), self.capacity)
        return int(self.filled().sum())

    def slots_at(self, positions: slice) -> np.ndarray:
        """Return a slice of the written slots, in slot order."""
        filled = self.filled()
        if filled.min() == filled.max():
            return np.arange(*positions.indices(int(filled.sum())), dtype=np.int64)
        return np.flatnonzero(np.arange(filled.max())[:, None] < filled)[positions].astype(np.int64)

    def index_error(self, indices: Raw) -> IndexError:
        filled, slots = self.filled(), self.backend.get(indices)
        if filled.min() == filled.max():
            return index_error(slots, "indices", int(filled.sum()))
        bad = (slots < 0) | (slots // self.envs >= filled[slots % self.envs])
        return unwritten_error(*first_of(bad, slots, "indices"))

    def cleared(self: Self) -> Self:
        """Return a ring over the same rows that has written none of them."""
        self.settle()
        ring = copy.copy(self)
        ring.written = self.backend.allocate(self.envs, np.int64)
        return ring

    def journal_size(self, layout: Layout) -> int:
        """Return the most bytes that the kernels log between two commits."""
        return 8 * RECORDS + self.envs * self._logged(layout)

    def _logged(self, layout: Layout) -> int:
        """One item: its fields, stamp, mass and cursor. A record adds at most 32 bytes."""
        return layout.width + 32 * (len(layout.fields) + 3)

    def layout_for(self, items: Any, leading: Leading) -> Layout:
        """Return the layout that these items would fix. It needs no lock."""
        return Layout.for_item(self.backend, self.capacity, items, leading, self.dtypes, self.item_name)

    def settle(self) -> Layout | None:
        """Return the layout, if the fields are fixed.

        The kernel that stores the first item is what fixes them, so that neither a refusal nor an interrupt
        can leave fields without an item, or an item without fields.
        """
        if self.layout is None:
            layout, self.rows = self.home.fixed(self, self.count() > 0) or (None, None)
            self.layout = layout
        return self.layout

    def fix(self, layout: Layout) -> Layout:
        """Fix the fields without an item."""
        self.rows = self.home.offer(self, layout)
        self.layout, self.rows = self.home.fixed(self, True) or (layout, self.rows)
        return self.layout

    def append_first(self, layout: Layout, count: int, append: Callable[[], None]) -> None:
        """Call `append`, which stores `count` items of this layout, in a ring that has no fields yet."""
        try:
            if count:
                self.rows = self.home.offer(self, layout)
            append()
        finally:
            self.settle()

    def append(self, policy: Policy, new: New, priorities: Raw | None) -> None:
        source, plan, count, _, _ = new
        flat = policy.no_priorities if priorities is None else policy.flat_priorities(priorities, (count,))
        if plan is None:
            return self._append_in_pieces(policy, new, flat)
        if count and (
            fault := self.backend.kernels.append_items(
                policy.nodes, policy.meta, policy.stamps, self.rows, self.written, self.home.journal,
                source, plan, count, flat,
            )
        ):  # fmt: skip
            if fault == BAD_CAST:
                refuse_cast(new)
            raise policy.refusal(BAD_VALUE, None, priorities)

    def _append_in_pieces(self, policy: Policy, new: New, priorities: Raw) -> None:
        check_values(priorities, policy.bounds._replace(high=policy.setting(HIGH)))
        arrays = policy.nodes, policy.meta, policy.stamps, self.rows, self.written, self.home.journal
        append = partial(self.backend.kernels.append_items, *arrays)
        # All the items of a call take one stamp.
        rewind = partial(policy.meta.__setitem__, SERIAL, policy.word(SERIAL))
        store_in_pieces(
            [new],
            lambda part, *plan: [rewind, partial(append, *plan, part.stop - part.start, priorities[part])],
        )

    def write(self, policy: Policy, new: New, indices: Raw, stamps: Raw) -> None:
        """Replace the fields that `new` has. With `stamps`, skip the slots that no longer have them."""
        source, plan, count, _, _ = new
        write = partial(
            self.backend.kernels.write_items, policy.stamps, self.rows, self.written, self.home.journal
        )
        slots, drawn = indices.ravel(), stamps.ravel()
        # With no columns, the kernel only checks the slots.
        if fault := count and write(source, NO_COLUMNS if plan is None else plan, slots, drawn):
            if fault == BAD_CAST:
                refuse_cast(new)
            raise index_error(indices, "indices", self.capacity) if stamps.size else self.index_error(indices)
        if plan is None:
            store_in_pieces([new], lambda part, *plan: [partial(write, *plan, slots[part], drawn[part])])
