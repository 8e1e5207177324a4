"""Frame stacks, n-step targets and sequences for one batch shape: find the slots, then one gather."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._devices.backend import Backend, Raw
from .._samplers.results import Batch
from .._schema.schema import Schema
from ..kernels.shared.trajectory import FROM_FUTURE, FROM_NEXT, FROM_STEP, PROBE_WORDS
from .gather import Part, gather_for, round_up
from .windows import Windows

_BYTES, _INT64, _BOOL = np.dtype(np.uint8), np.dtype(np.int64), np.dtype(bool)


class Probes:
    """What `find_windows` looks for, and the `parts` that are then gathered. It knows no device."""

    def __init__(self, schema: Schema, windows: Windows, shape: tuple[int, ...]) -> None:
        self._schema, self._windows, self.shape, self._count = schema, windows, shape, math.prod(shape)
        self._probes: list[tuple[int, ...]] = []
        self._found: dict[tuple[Any, int], int] = {}  # The first slot for some offsets from an origin.
        self.masks: dict[Any, tuple[tuple[int, ...], int]] = {}  # Each window's shape, and its first byte.
        self.mask_bytes = 0
        # A step that is one bare array has no top-level fields.
        self.parts = [] if schema.top else [Part(schema.fields[0], self._add(None, FROM_STEP), shape)]
        self.firsts = {name: self._add_parts(name, FROM_STEP) for name in schema.top}
        for names, origin in ((windows.next_fields, FROM_NEXT), (windows.future_fields, FROM_FUTURE)):
            for name in names:
                self._add_parts(name, origin)
        self.masks = {name: self.masks[name] for name in schema.top if name in self.masks}
        self.words = np.array(self._probes, np.int64).reshape(-1, PROBE_WORDS)
        self.slot_count = len(self._probes) * self._count

    def _add_parts(self, name: Any, origin: int) -> int:
        first = self._add(name, origin)
        leading = self.shape if origin == FROM_FUTURE else self._windows.leading(name, self.shape)
        self.parts += [Part(field, first, leading) for field in self._schema.top[name][1]]
        return first

    def _add(self, name: Any, origin: int) -> int:
        """Return the first slot of a top-level field. Those with equal windows share their probes."""
        windows, count, first = self._windows, self._count, len(self._probes) * self._count
        offsets = None if origin == FROM_FUTURE else windows.offsets.get(name)
        key = offsets and tuple(offsets), origin
        if key in self._found:
            return self._found[key]
        masked = [own for own, same in windows.offsets.items() if same == offsets and origin == FROM_STEP]
        offsets = offsets or [0]
        step, spacing = (1, len(offsets)) if windows.batch_first else (count, 1)
        apart = round_up(len(offsets) * count)
        for number, offset in enumerate(offsets):
            masks = self.mask_bytes + number * step, len(masked), apart
            self._probes.append((offset, origin, first + number * step, spacing, *masks))
        for own in masked:
            self.masks[own] = windows.leading(own, self.shape), self.mask_bytes
            self.mask_bytes += apart
        return self._found.setdefault(key, first)

    def batch(self, results: Any) -> Batch:
        """Return the batch of an iterator over indices, weights, stamps, steps, the masks and the parts."""
        top, windows = self._schema.top, self._windows
        batch = Batch(next(results), next(results), next(results), None, None, next(results))
        batch.masks = {name: next(results) for name in self.masks}
        batch.data = self._schema.structure.build(results)
        batch.next = {name: top[name][0].build(results) for name in windows.next_fields}
        batch.future = {name: top[name][0].build(results) for name in windows.future_fields}
        return batch


class WindowGather:
    def __init__(self, backend: Backend, probes: Probes) -> None:
        self._backend, self.probes = backend, probes
        self._words, self.gather = backend.put(probes.words), gather_for(backend, probes.parts)

    def find(self, store: Any, indices: Raw) -> tuple[Raw, Raw, list[Raw]]:
        """Return the slots, steps and masks for flat `indices`, which were the stream's last draws."""
        backend, probes = self._backend, self.probes
        slots, flags = backend.empty(probes.slot_count, _INT64), backend.empty(probes.mask_bytes, _BYTES)
        steps, (key, counter) = backend.empty(probes.shape, _INT64), store.stream.words.tolist()
        backend.kernels.find_windows(
            store.marks, store.written, store.rules, self._words, key, counter - len(indices), indices, slots,
            flags, steps.ravel(),
        )  # fmt: skip
        return slots, steps, [backend.view(shape, _BOOL, flags, at) for shape, at in probes.masks.values()]
