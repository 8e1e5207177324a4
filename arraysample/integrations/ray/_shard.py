"""The actor that holds one shard, and the form in which arrays and fields travel to and from it."""

from __future__ import annotations

import json
import os
import struct
from collections import OrderedDict

import numpy as np

from ..._buffers.replay import ReplayBuffer
from ..._buffers.store import Store
from ..._devices.backend import open_backend
from ..._schema.schema import Schema
from ..._state.container import reading, write_file
from ..._state.stateful import State
from ..._state.stream import Stream
from ...kernels.shared.layout import LEAST_GAP, TOP
from ...kernels.shared.tree import root, scale

Wire = bytes | np.ndarray

SETTINGS = ("dtypes", "alpha", "eps", "normalize", "prioritized")
WEIGHED = struct.Struct("3d")  # The largest priority, the total mass and the least positive mass.

_INLINE = 100_000  # Ray sends smaller values inside the call, and larger ones through its object store.
_DENORMAL = 1e-280
_MOST_TOKENS = 4096  # A write that is sent again comes long before this many others.


def to_wire(array: np.ndarray) -> Wire:
    """Ray sends bytes without pickling, which suits small arrays, and large arrays with fewer copies."""
    return array.tobytes() if array.nbytes < _INLINE else np.ascontiguousarray(array)


def _from_wire(wire: Wire, dtype: type) -> np.ndarray:
    """Kernels are compiled for writeable arrays."""
    return np.frombuffer(wire, dtype).copy()


def parts_of_draw(reply: Wire, count: int) -> tuple[np.ndarray, ...]:
    """Return views of a draw's reply: total and least mass, slots, masses, stamps, and the rows' bytes."""
    return (
        np.frombuffer(reply, np.float64, 2),
        np.frombuffer(reply, np.int64, count, 16),
        np.frombuffer(reply, np.float64, count, 16 + 8 * count),
        np.frombuffer(reply, np.int32, count, 16 + 16 * count),
        np.frombuffer(reply, np.uint8, -1, 16 + 20 * count),
    )


def text_of(schema: Schema) -> str:
    """Return an item's containers, shapes and dtypes as text, so that a shard needs none of its classes."""
    return json.dumps(list(schema.to_json().values()))


def schema_from(text: str, capacity: int) -> Schema:
    structure, fields = json.loads(text)
    return Schema.from_json("item", capacity, {"structure": structure, "fields": fields})


def new_store(capacity: int, settings: State) -> Store:
    state = {"format": ReplayBuffer._FORMAT, "capacity": capacity, "ragged": [], "compress": [], **settings}
    return Store(open_backend("cpu", None), state, Stream.from_seed(None))


def settings_of(store: Store) -> State:
    """Return the constructor's arguments that all shards share, as JSON values."""
    state = store.slot_state(0) | store.choices.to_json()
    return {name: state[name] for name in SETTINGS}


def _columns(schema: Schema, rows: np.ndarray) -> list[np.ndarray]:
    """Return a view of each field in flat packed rows."""
    return [field.packed(schema.width).within(rows, (len(rows) // schema.width,)) for field in schema.fields]


def _unseen(path: str) -> FileNotFoundError:
    return FileNotFoundError(f"A shard's node cannot reach {path}. Use a folder that all nodes share.")


class Shard:
    """One store. Ray runs its calls one at a time, and the handle has checked their arguments.

    `top` is the largest priority that the caller knows of. The reply has the largest that the shard knows.
    """

    _store: Store
    _schema: str | None
    _tokens: OrderedDict[int, None]  # Those of the latest calls of `extend`.

    def create(self, capacity: int, settings: State) -> State:
        return self._hold(new_store(capacity, settings))

    def warm_up(self) -> None:
        """Load every kernel, so that no later call's timeout has to cover their compilation."""
        self._store.backend.kernels.load("append_items", "gather", "search", "update_slots")

    def load(self, path: str) -> State:
        if not os.path.isfile(path):
            raise _unseen(path)
        with reading(path) as (_, state):
            return self._hold(ReplayBuffer._checked_state(state, open_backend("cpu", None)))

    def _hold(self, store: Store) -> State:
        self._store, self._tokens = store, OrderedDict()
        self._schema = store.schema and text_of(store.schema)
        return {
            "capacity": store.capacity,
            "settings": settings_of(store),
            "schema": self._schema,
            "origin": store.origin,
            "highest": store.bounds.high,
            "top": self._exchange_top(0.0),
        }

    def save(self, path: str) -> None:
        if not os.path.isdir(os.path.dirname(path)):
            raise _unseen(path)
        write_file(ReplayBuffer._over(self._store), path)

    def length(self) -> int:
        return self._store.count()

    def fix_fields(self, schema: str | None) -> str | None:
        """Adopt `schema` unless there is one already, and return the one in force."""
        if self._schema is None and schema is not None:
            self._store.fix(schema_from(schema, self._store.capacity))
            self._schema = schema
        return self._schema

    def _exchange_top(self, top: float) -> float:
        store = self._store
        if store.prioritized and top > store.real(TOP):
            store.set_max_priority(top)
        return store.real(TOP)

    def _total_and_least(self) -> tuple[float, float]:
        """The least positive mass is kept only for `normalize="buffer"`, which alone uses it."""
        if not self._store.prioritized:
            return self._store.count(), 1.0
        nodes, meta = self._store.nodes, self._store.meta
        return nodes.item(root(meta)), nodes.item(root(meta) + meta[LEAST_GAP])

    def extend(self, token: int, top: float, schema: str, rows: Wire, priorities: Wire | None) -> float:
        """Store packed rows, unless a call with this `token` has stored them already."""
        if token not in self._tokens:
            self._tokens[token] = None
            if len(self._tokens) > _MOST_TOKENS:
                self._tokens.popitem(last=False)
            self.fix_fields(schema)
            self._exchange_top(top)
            new = self._store.intakes.whole.take(
                _columns(self._store.schema, np.frombuffer(rows, np.uint8)), (None,)
            )
            given = None if priorities is None else _from_wire(priorities, np.float64)
            self._store.append(new, given)
        return self._exchange_top(top)

    def update(self, top: float, slots: Wire, stamps: Wire | None, priorities: Wire) -> float:
        drawn = self._store.no_stamps if stamps is None else _from_wire(stamps, np.int32)
        self._store.update(_from_wire(slots, np.int64), drawn, _from_wire(priorities, np.float64))
        return self._exchange_top(top)

    def weigh(self, top: float = 0.0, with_schema: bool = False) -> bytes:
        """The first round of a sample: return `WEIGHED`, then the schema if it is wanted and known."""
        schema = (self._schema or "") if with_schema else ""
        return WEIGHED.pack(self._exchange_top(top), *self._total_and_least()) + schema.encode()

    def _find(self, points: Wire, total: float) -> np.ndarray:
        if not self._store.prioritized:
            return _from_wire(points, np.int64)
        fractions, store = np.frombuffer(points, np.float64), self._store
        # A plain product rounds unfairly among denormals.
        targets = fractions * total if total > _DENORMAL else np.array([scale(x, total) for x in fractions])
        slots = np.empty(len(targets), np.int64)
        store.backend.kernels.search(store.nodes, store.meta, targets, slots)
        return slots

    def draw(self, points: Wire) -> Wire | None:
        """The second round: return the items at these fractions of the total, or None if that is now 0.

        Without priorities the points are slots.
        """
        store, fields = self._store, self._store.schema
        total, least = self._total_and_least()
        if total == 0:
            return None
        found = self._find(points, total)
        reply = np.zeros(16 + len(found) * (20 + fields.width), np.uint8)
        sums, slots, masses, stamps, rows = parts_of_draw(reply, len(found))
        sums[:], slots[:], stamps[:] = (total, least), found, store.stamps[found]
        masses[:] = store.nodes[found] if store.prioritized else 1
        leaves = store.item_gather(found.shape).run(store.rows, store.heap, found)
        for target, leaf in zip(_columns(fields, rows), leaves, strict=True):
            target[...] = leaf
        return to_wire(reply)
