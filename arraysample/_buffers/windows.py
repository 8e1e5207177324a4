"""Which steps around a drawn one a trajectory buffer returns, and the plan that gathers them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._checks.arguments import integer, item_count, one_of
from .._devices.backend import Backend, Raw
from .._nesting.structure import key_from_json, key_to_json
from ..kernels.shared import trajectory
from .storage import Gather, Part, Storage, round_up


class Windows:
    """The settings of a `TrajectoryBuffer`, checked. `rules` is their form for the kernels."""

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        windows: Any,
        period: int,
        n_step: int,
        next_fields: Any,
        autoreset: str,
    ) -> None:
        self.num_envs = item_count(num_envs, "num_envs")
        self.period, self.n_step = item_count(period, "period"), item_count(n_step, "n_step")
        self.autoreset = one_of(autoreset, "autoreset", ("next_step", "same_step"))
        rows = -(-item_count(capacity) // self.num_envs)
        self.capacity = item_count(rows * self.num_envs)
        if not isinstance(windows, (Mapping, type(None))):
            raise TypeError(f'windows is {windows!r}; pass a mapping such as {{"obs": range(-3, 1)}}.')
        self.offsets = {name: _offsets(name, window) for name, window in (windows or {}).items()}
        self.next_fields = list(dict.fromkeys([next_fields] if isinstance(next_fields, str) else next_fields))
        if self.next_fields and autoreset == "same_step":
            raise ValueError(
                'next_fields needs the final observations, which autoreset="same_step" does not store. '
                "Add them to each step as a field of their own, such as next_obs."
            )

        every = [0, *itertools.chain(*self.offsets.values())]
        next_reach = max(
            (max(self.offsets.get(name, [0])) for name in self.next_fields), default=-self.n_step
        )
        back, ahead = -min(every), max(max(every), self.n_step + next_reach, self.n_step - 1)
        if back + ahead >= rows:
            raise ValueError(
                f"windows and n_step span {back + ahead + 1} steps, but the ring holds {rows} for each "
                f"environment. Raise capacity to at least {(back + ahead + 1) * self.num_envs}."
            )
        words = {
            trajectory.ENVS: self.num_envs,
            trajectory.ROWS: rows,
            trajectory.PERIOD: self.period,
            trajectory.N_STEP: self.n_step,
            trajectory.FINAL_ROW: autoreset == "next_step",
            trajectory.BACK: back,
            trajectory.AHEAD: ahead,
            trajectory.WINDOW_REACH: max(every),
            trajectory.NEXT_REACH: next_reach,
        }
        self.rules = np.array([words[word] for word in range(trajectory.RULE_WORDS)], np.int64)

    def to_json(self) -> dict[str, Any]:
        return {
            "num_envs": self.num_envs,
            "windows": [[key_to_json(name), offsets] for name, offsets in self.offsets.items()],
            "period": self.period,
            "n_step": self.n_step,
            "next_fields": [key_to_json(name) for name in self.next_fields],
            "autoreset": self.autoreset,
        }

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Windows:
        windows = {key_from_json(name): offsets for name, offsets in state["windows"]}
        next_fields = [key_from_json(name) for name in state["next_fields"]]
        return cls(
            state["capacity"],
            state["num_envs"],
            windows,
            state["period"],
            state["n_step"],
            next_fields,
            state["autoreset"],
        )

    def check_names(self, storage: Storage) -> None:
        known = storage.structure.keys
        for argument, names in (("windows", self.offsets), ("next_fields", self.next_fields)):
            for name in names:
                if name not in known:
                    raise ValueError(
                        f"{argument} names {name!r}, but a step's top-level fields are {list(known)}."
                    )


def _offsets(name: Any, window: Any) -> list[int]:
    label = f"windows[{name!r}]"
    if not isinstance(window, Iterable):
        raise TypeError(f"{label} is {window!r}; pass offsets from the drawn step, such as range(-3, 1).")
    if isinstance(window, range) and window:
        item_count(abs(window[-1] - window[0]) + 1, f"The span of {label}")
    offsets = [integer(offset, f"An offset of {label}") for offset in window]
    if not offsets:
        raise ValueError(f"{label} is empty; give it at least one offset.")
    return offsets


class WindowGather:
    """Frame stacks, n-step targets and sequences for one batch shape: find the slots, then one gather.

    A line is one offset for the whole batch. Line 0 is the drawn steps themselves.
    """

    def __init__(self, backend: Backend, storage: Storage, windows: Windows, shape: tuple[int, ...]) -> None:
        self._backend, self._structure, self._rules = backend, storage.structure, windows.rules
        self._shape, self._count = shape, math.prod(shape)
        self._masks: dict[Any, tuple[tuple[int, ...], int]] = {}
        self._mask_bytes = 0
        lines = [(0, 0, -1)]

        def add_lines(name: Any, of_next: bool) -> tuple[int, tuple[int, ...]]:
            """Return the first slot and the leading shape of a top-level field."""
            if name not in windows.offsets and not of_next:
                return 0, shape
            first, offsets = len(lines) * self._count, windows.offsets.get(name, [0])
            for row, offset in enumerate(offsets):
                lines.append((offset, of_next, -1 if of_next else self._mask_bytes + row * self._count))
            if not of_next:
                self._masks[name] = (len(offsets), *shape), self._mask_bytes
                self._mask_bytes += round_up(len(offsets) * self._count)
            return first, (len(offsets), *shape) if name in windows.offsets else shape

        children = dict(zip(self._structure.keys, self._structure.children, strict=True))
        self._next = {name: children[name] for name in windows.next_fields}
        remaining = iter(storage.fields)
        fields = {
            name: list(itertools.islice(remaining, child.leaf_count)) for name, child in children.items()
        }
        parts = [Part(field, 0, shape) for field in remaining]  # A step that is one bare array.
        for names, of_next in ((children, False), (self._next, True)):
            for name in names:
                first, leading = add_lines(name, of_next)
                parts += [Part(field, first, leading) for field in fields[name]]
        self._lines = backend.put(np.array(lines, np.int64))
        self._gather = Gather(backend, storage.rows, parts)

    def run(self, marks: Raw, indices: Raw) -> tuple[Any, dict[Any, Any], Any, dict[Any, Any]]:
        """Return a batch's data, masks, steps and next. The caller holds the lock."""
        backend = self._backend
        slots = backend.empty(len(self._lines) * self._count, np.int64)
        flags, steps = backend.empty(self._mask_bytes, np.uint8), backend.empty(self._shape, np.int64)
        backend.kernels.find_windows(marks, self._rules, self._lines, indices, slots, flags, steps.ravel())
        leaves = self._gather.run(slots)
        return (
            self._structure.build(leaves),
            {
                name: backend.export(backend.view(shape, np.bool_, flags, at))
                for name, (shape, at) in self._masks.items()
            },
            backend.export(steps),
            {name: child.build(leaves) for name, child in self._next.items()},
        )
