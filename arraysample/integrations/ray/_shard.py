"""The actor that holds one shard, and the form in which arrays and fields travel to and from it."""

from __future__ import annotations

import json
import os
import struct
from collections import OrderedDict

import numpy as np

from ..._buffers.buffer import plan_items
from ..._buffers.layout import Layout
from ..._buffers.replay import ReplayBuffer
from ..._devices.backend import Backend, open_backend
from ..._devices.fields import column
from ..._nesting.structure import key_from_json
from ..._state.container import reading, write_file
from ..._state.stateful import State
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


def text_of(layout: Layout) -> str:
    """Return an item's containers, shapes and dtypes as text, so that a shard needs none of its classes."""
    return json.dumps(list(layout.to_json().values()))


def layout_from(text: str, backend: Backend, capacity: int) -> Layout:
    structure, fields = json.loads(text)
    return Layout.from_json(backend, capacity, {"structure": structure, "fields": fields}, "item")


def settings_of(buffer: ReplayBuffer) -> State:
    """Return the constructor's arguments that all shards share, as JSON values."""
    state = buffer._snapshot()
    return {name: state[name] for name in SETTINGS}


def _columns(layout: Layout, rows: np.ndarray) -> list[np.ndarray]:
    """Return a view of each field in flat packed rows."""
    leading = (len(rows) // layout.width,)
    return [column(np.ndarray, rows, field.packed(layout.width), leading) for field in layout.fields]


def _unseen(path: str) -> FileNotFoundError:
    return FileNotFoundError(f"A shard's node cannot reach {path}. Use a folder that all nodes share.")


class Shard:
    """One `ReplayBuffer`. Ray runs its calls one at a time, and the handle has checked their arguments.

    `top` is the largest priority that the caller knows of. The reply has the largest that the shard knows.
    """

    _buffer: ReplayBuffer
    _layout: str | None
    _tokens: OrderedDict[int, None]  # Those of the latest calls of `extend`.

    def create(self, capacity: int, settings: State) -> State:
        dtypes = {key_from_json(key): name for key, name in settings["dtypes"]}
        return self._hold(ReplayBuffer(capacity, **{**settings, "dtypes": dtypes}))

    def warm_up(self) -> None:
        """Use every kernel once, so that no later call's timeout has to cover their compilation."""
        rehearsal = Shard()
        rehearsal._hold(ReplayBuffer(1, prioritized=self._policy.prioritized))
        layout = text_of(Layout.for_item(self._ring.backend, 1, 0, (), {}, "item"))
        rehearsal.extend(0, 1.0, layout, bytes(8), None)
        rehearsal.draw(bytes(8))
        if self._policy.prioritized:
            rehearsal.update(1.0, bytes(8), None, bytes(8))

    def load(self, path: str) -> State:
        if not os.path.isfile(path):
            raise _unseen(path)
        with reading(path, [ReplayBuffer]) as (_, state):
            return self._hold(ReplayBuffer._from_state(state, open_backend("cpu", None)))

    def _hold(self, buffer: ReplayBuffer) -> State:
        self._buffer, self._tokens = buffer, OrderedDict()
        self._policy, _, self._ring = buffer._state
        self._layout = self._ring.layout and text_of(self._ring.layout)
        return {
            "capacity": buffer.capacity,
            "settings": settings_of(buffer),
            "layout": self._layout,
            "origin": self._policy.origin,
            "highest": self._policy.bounds.high,
            "top": self._exchange_top(0.0),
        }

    def save(self, path: str) -> None:
        if not os.path.isdir(os.path.dirname(path)):
            raise _unseen(path)
        write_file(self._buffer, path)

    def length(self) -> int:
        return len(self._buffer)

    def fix_fields(self, layout: str | None) -> str | None:
        """Adopt `layout` unless there is one already, and return the one in force."""
        buffer = self._buffer
        if self._layout is None and layout is not None:
            self._ring.fix(layout_from(layout, buffer._backend, buffer.capacity))
            self._layout = layout
        return self._layout

    def _exchange_top(self, top: float) -> float:
        policy = self._policy
        if policy.prioritized and top > policy.real(TOP):
            self._buffer.max_priority = top
        return policy.real(TOP)

    def _total_and_least(self) -> tuple[float, float]:
        """The least positive mass is kept only for `normalize="buffer"`, which alone uses it."""
        if not self._policy.prioritized:
            return self._ring.count(), 1.0
        nodes, meta = self._policy.nodes, self._policy.meta
        return nodes.item(root(meta)), nodes.item(root(meta) + meta[LEAST_GAP])

    def extend(self, token: int, top: float, layout: str, rows: Wire, priorities: Wire | None) -> float:
        """Store packed rows, unless a call with this `token` has stored them already."""
        if token not in self._tokens:
            self._tokens[token] = None
            if len(self._tokens) > _MOST_TOKENS:
                self._tokens.popitem(last=False)
            self.fix_fields(layout)
            self._exchange_top(top)
            fields, packed = self._ring.layout, np.frombuffer(rows, np.uint8)
            new = fields.intake.take(_columns(fields, packed), (len(packed) // fields.width,))
            given = None if priorities is None else _from_wire(priorities, np.float64)
            self._ring.append(self._policy, new, given)
        return self._exchange_top(top)

    def update(self, top: float, slots: Wire, stamps: Wire | None, priorities: Wire) -> float:
        drawn = self._policy.no_stamps if stamps is None else _from_wire(stamps, np.int32)
        self._policy.update(_from_wire(slots, np.int64), drawn, _from_wire(priorities, np.float64))
        return self._exchange_top(top)

    def weigh(self, top: float = 0.0, with_layout: bool = False) -> bytes:
        """The first round of a sample: return `WEIGHED`, then the layout if it is wanted and known."""
        layout = (self._layout or "") if with_layout else ""
        return WEIGHED.pack(self._exchange_top(top), *self._total_and_least()) + layout.encode()

    def _find(self, points: Wire, total: float) -> np.ndarray:
        if not self._policy.prioritized:
            return _from_wire(points, np.int64)
        fractions, policy = np.frombuffer(points, np.float64), self._policy
        # A plain product rounds unfairly among denormals.
        targets = fractions * total if total > _DENORMAL else np.array([scale(x, total) for x in fractions])
        slots = np.empty(len(targets), np.int64)
        policy.backend.kernels.search(policy.nodes, policy.meta, targets, slots)
        return slots

    def draw(self, points: Wire) -> Wire | None:
        """The second round: return the items at these fractions of the total, or None if that is now 0.

        Without priorities the points are slots.
        """
        policy, ring, fields = self._policy, self._ring, self._ring.layout
        total, least = self._total_and_least()
        if total == 0:
            return None
        found = self._find(points, total)
        reply = np.zeros(16 + len(found) * (20 + fields.width), np.uint8)
        sums, slots, masses, stamps, rows = parts_of_draw(reply, len(found))
        sums[:], slots[:], stamps[:] = (total, least), found, policy.stamps[found]
        masses[:] = policy.nodes[found] if policy.prioritized else 1
        leaves = plan_items(fields, found.shape).run(ring.rows, found)
        for target, leaf in zip(_columns(fields, rows), leaves, strict=True):
            target[...] = leaf
        return to_wire(reply)
