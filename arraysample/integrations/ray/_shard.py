"""The actor that holds one shard, and the form in which arrays and fields travel to and from it."""

from __future__ import annotations

import json
import os
import struct
from typing import Any

import numpy as np

from ..._buffers.layout import Layout
from ..._buffers.replay import ReplayBuffer
from ..._devices.backend import Backend, open_backend
from ..._devices.fields import banks
from ..._nesting.structure import key_from_json
from ..._samplers.results import Draw
from ..._state.container import reading, write_file
from ...kernels.shared.layout import LEAST_GAP, TOP
from ...kernels.shared.tree import root, scale

Wire = bytes | np.ndarray

SETTINGS = ("dtypes", "alpha", "eps", "normalize")
WEIGHED = struct.Struct("3d")  # The largest priority, the total mass and the least positive mass.

_INLINE = 100_000  # Ray sends smaller values inside the call, and larger ones through its object store.
_DENORMAL = 1e-280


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


def settings_of(buffer: ReplayBuffer) -> dict[str, Any]:
    """Return the constructor's arguments that all shards share, as JSON values."""
    state = buffer._snapshot()
    return {name: state[name] for name in SETTINGS}


def _unseen(path: str) -> FileNotFoundError:
    return FileNotFoundError(f"A shard's node cannot reach {path}. Use a folder that all nodes share.")


class Shard:
    """One `ReplayBuffer`. Ray runs its calls one at a time, and the handle has checked their arguments.

    `top` is the largest priority that the caller knows of. The reply has the largest that the shard knows.
    """

    _buffer: ReplayBuffer
    _layout: str | None

    def create(self, capacity: int, settings: dict[str, Any]) -> dict[str, Any]:
        dtypes = {key_from_json(key): name for key, name in settings["dtypes"]}
        return self._hold(ReplayBuffer(capacity, **{**settings, "dtypes": dtypes}))

    def load(self, path: str) -> dict[str, Any]:
        if not os.path.isfile(path):
            raise _unseen(path)
        with reading(path, [ReplayBuffer]) as (_, state):
            return self._hold(ReplayBuffer._from_state(state, open_backend("cpu", None)))

    def _hold(self, buffer: ReplayBuffer) -> dict[str, Any]:
        self._buffer = buffer
        self._policy, _, self._ring = buffer._state
        self._layout = self._ring.layout and text_of(self._ring.layout)
        return {
            "capacity": buffer.capacity,
            "settings": settings_of(buffer),
            "layout": self._layout,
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
        words = self._policy.meta.view(np.float64)
        words[TOP] = top = max(top, words.item(TOP))
        return top

    def _total_and_least(self) -> list[float]:
        """The least positive mass is kept only for `normalize="buffer"`, which alone uses it."""
        nodes, meta = self._policy.nodes, self._policy.meta
        return [nodes.item(root(meta)), nodes.item(root(meta) + meta[LEAST_GAP])]

    def extend(self, top: float, layout: str, rows: Wire, priorities: Wire | None) -> float:
        self.fix_fields(layout)
        self._exchange_top(top)
        fields, width = self._ring.layout.fields, self._ring.layout.width
        source = bytes(rows)
        plan = np.array(
            [(at, stride, size, offset, width, 0) for at, stride, offset, size in banks(fields)], np.int64
        )
        given = None if priorities is None else _from_wire(priorities, np.float64)
        self._ring.append(self._policy, (source, plan.reshape(-1, 6), len(source) // width, (), ()), given)
        return self._exchange_top(top)

    def update(self, top: float, slots: Wire, stamps: Wire | None, priorities: Wire) -> float:
        indices = _from_wire(slots, np.int64)
        draw = indices if stamps is None else Draw(indices, None, _from_wire(stamps, np.int32))
        self._buffer.update(draw, _from_wire(priorities, np.float64))
        return self._exchange_top(top)

    def weigh(self, top: float = 0.0, with_layout: bool = False) -> bytes:
        """The first round of a sample: return `WEIGHED`, then the layout if it is wanted and known."""
        layout = (self._layout or "") if with_layout else ""
        return WEIGHED.pack(self._exchange_top(top), *self._total_and_least()) + layout.encode()

    def draw(self, fractions: Wire) -> Wire | None:
        """The second round: return the items at these fractions of the total, or None if that is now 0."""
        policy, ring = self._policy, self._ring
        total, least = self._total_and_least()
        if total == 0 or ring.layout is None:
            return None
        points = np.frombuffer(fractions, np.float64)
        count, width = len(points), ring.layout.width
        reply = np.zeros(16 + count * (20 + width), np.uint8)
        sums, slots, masses, stamps, rows = parts_of_draw(reply, count)
        # A plain product rounds unfairly among denormals.
        targets = points * total if total > _DENORMAL else np.array([scale(x, total) for x in points])
        policy.backend.kernels.search(policy.nodes, policy.meta, targets, slots)
        sums[:], masses[:], stamps[:] = (total, least), policy.nodes[slots], policy.stamps[slots]
        for at, stride, offset, size in banks(ring.layout.fields):
            bank = np.ndarray((ring.capacity, size), np.uint8, ring.rows, at, (stride, 1))
            rows.reshape(count, width)[:, offset : offset + size] = bank[slots]
        return to_wire(reply)
