"""What both buffers share: a ring of stored items under prioritized slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from .._arrays.dtypes import as_dtype, dtype_name
from .._arrays.frameworks import ArrayLike
from .._checks.arguments import item_count, whole_number
from .._checks.inputs import index_error
from .._devices.backend import Raw
from .._nesting.structure import key_from_json, key_to_json
from .._samplers.prioritized import Prioritized
from .._state.stateful import State
from ..kernels.shared.layout import CURSOR, FILLED
from .storage import Gather, Part, Storage

_MOST_PLANS = 32  # Plans are kept by batch shape, and a program uses a few.


class Buffer(Prioritized):
    __slots__ = ("_dtypes", "_plans", "_storage")

    _ITEM: ClassVar[str]  # What errors call the argument of `add`.

    def _start_empty(self, dtypes: Mapping[Any, Any] | None) -> None:
        if not isinstance(dtypes, (Mapping, type(None))):
            raise TypeError(f'dtypes is {dtypes!r}; pass a mapping such as {{"reward": np.float32}}.')
        self._dtypes = {
            key_from_json(key_to_json(key)): as_dtype(dtype) for key, dtype in (dtypes or {}).items()
        }
        self._storage: Storage | None = None
        self._plans: dict[Any, Any] = {}

    def _snapshot(self) -> State:
        filled = len(self)
        return {
            **self._snapshot_slots(filled),
            "filled": filled,
            "cursor": self._word(CURSOR),
            "dtypes": [[key_to_json(key), dtype_name(dtype)] for key, dtype in self._dtypes.items()],
            **({"fields": None} if self._storage is None else self._storage.snapshot(filled)),
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        capacity = item_count(state["capacity"])
        filled = whole_number(state["filled"], "filled", most=0 if state["fields"] is None else capacity)
        cursor = whole_number(state["cursor"], "cursor", most=capacity - 1)
        if filled < capacity and cursor != filled:
            raise ValueError(f"its cursor is {cursor} with {filled} slots filled")
        self._restore_slots(state, filled, {CURSOR: cursor, FILLED: filled})
        self._start_empty({key_from_json(key): dtype for key, dtype in state["dtypes"]})
        if state["fields"] is not None:
            self._storage = Storage.from_state(self._backend, capacity, state, filled, self._ITEM)

    def _item_types(self) -> list[type]:
        return [] if self._storage is None else self._storage.structure.types()

    def _new_storage(self, item: Any, batched: bool, count: int | None) -> Storage:
        capacity = self._nodes.capacity
        return Storage.for_item(self._backend, capacity, item, batched, self._dtypes, self._ITEM, count)

    def _append(self, storage: Storage, new_rows: Raw, extra: Any) -> None:
        """Write packed rows, or raise and change nothing. The caller holds the lock."""
        raise NotImplementedError

    def _store(self, item: Any, batched: bool, count: int | None, extra: Any) -> None:
        """Check and append one item, or a batch of `count` (None: of any length)."""
        backend = self._backend
        while True:
            nodes, known = self._nodes, self._storage
            storage = known or self._new_storage(item, batched, count)
            leaves = storage.structure.leaves(item, self._ITEM)
            row = None if batched else storage.pack_quickly(leaves)
            if row is None:
                leaves, length = storage.conform(leaves, batched, count)
            with backend.lock:
                if self._storage is not known or self._nodes is not nodes:
                    continue  # Another thread added the first item, or loaded a state.
                rows = (
                    backend.pack(storage.fields, leaves, length, storage.width)
                    if row is None
                    else backend.put(row)
                )
                if known is None and rows.size:
                    return self._append_first(storage, rows, extra)
                return self._append(storage, rows, extra)

    def _append_first(self, storage: Storage, rows: Raw, extra: Any) -> None:
        """The storage is in place before any slot is drawable, even if a signal comes between the two."""
        try:
            self._storage = storage
            self._append(storage, rows, extra)
            self._backend.check()
        finally:
            if not len(self):  # A refused first item must not fix the fields.
                self._storage, self._plans = None, {}

    def _plan(self, make: Callable[[Storage, tuple[int, ...]], Any], shape: tuple[int, ...]) -> Any:
        """Return `make(storage, shape)`, cached. The caller holds the lock."""
        key = (make.__name__, shape)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            assert self._storage is not None
            plan = self._plans[key] = make(self._storage, shape)
        return plan

    def _plan_rows(self, storage: Storage, shape: tuple[int, ...]) -> Gather:
        return Gather(self._backend, storage.rows, [Part(field, 0, shape) for field in storage.fields])

    def _items(self, slots: Raw, shape: tuple[int, ...]) -> Any:
        """Return the items in `slots`; None before the first item, when nothing has a shape yet."""
        if self._storage is None:
            return None
        return self._storage.structure.build(self._plan(self._plan_rows, shape).run(slots))

    def _need_items(self, count: int) -> None:
        if count and self._storage is None:
            raise ValueError("The buffer is empty. Add items before drawing from it.")

    def __len__(self) -> int:
        return self._word(FILLED)

    def __getitem__(self, indices: ArrayLike) -> Any:
        """Return the items in these slots, as they were added: integers of any shape, or a slice."""
        backend = self._backend
        if type(indices) is tuple:
            raise TypeError(f"indices is the tuple {indices}; a buffer has one axis. Pass a list of slots.")
        if type(indices) is slice:
            indices = range(len(self))[indices]
        indices = backend.indices(indices, "indices", 0 if self._storage is None else self._nodes.capacity)
        with backend.lock:
            slots = backend.empty(indices.size, indices.dtype)
            if backend.kernels.check_filled(self._nodes.meta, indices.ravel(), slots):
                raise index_error(indices, "indices", len(self))
            return self._items(slots, indices.shape)
