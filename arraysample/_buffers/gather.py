"""Plans that copy fields out of a ring and hand them to the framework. They run under the lock."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.frameworks import Array, ops_for
from .._arrays.host import ALIGNMENT
from .._devices.backend import Backend, Raw
from .._devices.fields import Field
from .._devices.staged import StagedBackend
from .._samplers.results import Batch
from ..kernels.shared.trajectory import FROM_FUTURE, FROM_NEXT, FROM_STEP
from .layout import Layout
from .windows import Windows

_BYTES, _INT64, _BOOL = np.dtype(np.uint8), np.dtype(np.int64), np.dtype(bool)
_RECORD_BYTES = 1 << 24  # A record has a size limit, and beside so large a copy the views cost nothing.


def round_up(size: int) -> int:
    """Pad a part of a shared allocation, so that the next starts as aligned as the first."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class Part(NamedTuple):
    """One output of a gather: a field at `math.prod(shape)` consecutive entries of the slots."""

    field: Field
    first: int
    shape: tuple[int, ...]


def plan_gather(backend: Backend, parts: Sequence[Part]) -> Gather:
    if isinstance(backend, StagedBackend):
        return ShippedGather(backend, parts)
    small = sum(field.size * math.prod(shape) for field, _, shape in parts) < _RECORD_BYTES
    return (RecordGather if backend.device == "cpu" and small and len(parts) > 1 else Gather)(backend, parts)


class Gather:
    """Copies parts out of the rows, in one kernel call and into one allocation."""

    __slots__ = ("_backend", "_outputs", "_plan", "_size")

    def __init__(self, backend: Backend, parts: Sequence[Part]) -> None:
        self._backend, self._outputs, self._size = backend, [], 0
        columns = []
        for field, first, shape in parts:
            columns.append((field.at, field.size, first, math.prod(shape), self._size, field.stride))
            self._outputs.append((self._export_of(field.dtype), shape + field.shape, field.dtype, self._size))
            self._size += round_up(field.size * math.prod(shape))
        self._plan = backend.put(np.array(columns, np.int64).reshape(-1, 6))

    def _export_of(self, dtype: np.dtype) -> Any:
        plain = dtype.char in ops_for(self._backend.framework).plain_dtypes
        return self._backend.export if plain else self._backend.export_data

    def run(self, rows: Raw, slots: Raw, *others: Raw) -> Iterator[Array]:
        """Return the `others`, which are fresh results of the same batch, and then the parts."""
        backend = self._backend
        memory, view = backend.empty(self._size, _BYTES), backend.view
        backend.kernels.gather(rows, slots, self._plan, memory)
        results = list(map(backend.export, others))
        for export, shape, dtype, start in self._outputs:
            results.append(export(view(shape, dtype, memory, start)))
        return iter(results)


class RecordGather(Gather):
    """Reads the allocation as one NumPy record, whose fields take a quarter of the time of separate views."""

    __slots__ = ("_exports", "_record", "_split")

    def __init__(self, backend: Backend, parts: Sequence[Part]) -> None:
        super().__init__(backend, parts)
        exports, shapes, dtypes, starts = zip(*self._outputs, strict=True)
        names, formats = list(map(str, range(len(parts)))), list(zip(dtypes, shapes, strict=True))
        self._record = np.dtype({"names": names, "formats": formats, "offsets": starts})
        self._split = operator.itemgetter(*names)
        self._exports = None if {backend.export, *exports} == {np.asarray} else exports

    def run(self, rows: Raw, slots: Raw, *others: Raw) -> Iterator[Array]:
        backend = self._backend
        memory = backend.empty(self._size, _BYTES)
        backend.kernels.gather(rows, slots, self._plan, memory)
        views = self._split(np.ndarray((), self._record, memory))
        if self._exports is None:
            return iter(others + views)
        results = list(map(backend.export, others))
        for export, view in zip(self._exports, views, strict=True):
            results.append(export(view))
        return iter(results)


class ShippedGather(Gather):
    """Gathers on the host into pinned memory, and sends the whole batch to the GPU in one copy."""

    __slots__ = ()
    _backend: StagedBackend

    def _export_of(self, dtype: np.dtype) -> Any:
        return self._backend.gpu.export_data

    def run(self, rows: Raw, slots: Raw, *others: Raw) -> Iterator[Array]:
        backend, outputs, size = self._backend, [], self._size
        for other in others:
            outputs.append((backend.gpu.export, other.shape, other.dtype, size))
            size += round_up(other.nbytes)
        memory = backend.gpu.pinned(size)
        backend.kernels.gather(rows, slots, self._plan, memory[: self._size])
        for other, (_, shape, dtype, start) in zip(others, outputs, strict=True):
            np.ndarray(shape, dtype, memory, start)[...] = other
        shipped, view = backend.gpu.ship(memory), backend.gpu.view
        return iter(
            [
                export(view(shape, dtype, shipped, start))
                for export, shape, dtype, start in outputs + self._outputs
            ]
        )


class WindowGather:
    """Frame stacks, n-step targets and sequences for one batch shape: find the slots, then one gather."""

    def __init__(self, layout: Layout, windows: Windows, shape: tuple[int, ...]) -> None:
        # Not the layout itself, which holds this plan: a cycle would keep a dropped buffer's folder mapped.
        self._structure, self._top = layout.structure, layout.top
        self._backend, self._windows = layout.backend, windows
        self._shape, count = shape, math.prod(shape)
        self._masks: dict[Any, tuple[tuple[int, ...], int]] = {}
        self._mask_bytes = 0
        lines: list[tuple[int, ...]] = []
        single: dict[
            int, int
        ] = {}  # For each origin, the first slot of the line that fields without a window share.

        def add_lines(name: Any, origin: int) -> tuple[int, tuple[int, ...]]:
            """Return the first slot and the leading shape of a top-level field."""
            first = len(lines) * count
            if name not in windows.offsets or origin == FROM_FUTURE:
                if origin not in single:
                    lines.append((0, origin, single.setdefault(origin, first), 1, -1))
                return single[origin], shape
            offsets = windows.offsets[name]
            length = len(offsets)
            leading, step, stride = (
                ((*shape, length), 1, length) if windows.batch_first else ((length, *shape), count, 1)
            )
            for number, offset in enumerate(offsets):
                mask = self._mask_bytes + number * step if origin == FROM_STEP else -1
                lines.append((offset, origin, first + number * step, stride, mask))
            if origin == FROM_STEP:
                self._masks[name] = leading, self._mask_bytes
                self._mask_bytes += round_up(length * count)
            return first, leading

        # A step that is one bare array has no top-level fields.
        parts = [] if layout.top else [Part(layout.fields[0], *add_lines(None, FROM_STEP))]
        for names, origin in (
            (layout.top, FROM_STEP),
            (windows.next_fields, FROM_NEXT),
            (windows.future_fields, FROM_FUTURE),
        ):
            for name in names:
                first, leading = add_lines(name, origin)
                parts += [Part(field, first, leading) for field in layout.top[name][1]]
        self._slots = len(lines) * count
        self._lines = layout.backend.put(np.array(lines, np.int64))
        self._gather = plan_gather(layout.backend, parts)

    def run(
        self, rows: Raw, marks: Raw, written: Raw, key: int, counter: int, indices: Raw, *draw: Raw
    ) -> Batch:
        """Return the batch for flat `indices`, drawn from `counter` on, whose shaped results are `draw`."""
        backend, windows, top = self._backend, self._windows, self._top
        slots, flags = backend.empty(self._slots, _INT64), backend.empty(self._mask_bytes, _BYTES)
        steps = backend.empty(self._shape, _INT64)
        backend.kernels.find_windows(
            marks, written, windows.rules, self._lines, key, counter, indices, slots, flags, steps.ravel()
        )
        masks = [backend.view(shape, _BOOL, flags, at) for shape, at in self._masks.values()]
        results = self._gather.run(rows, slots, *draw, steps, *masks)
        batch = Batch(next(results), next(results), next(results), None, None, next(results))
        batch.masks = {name: next(results) for name in self._masks}
        batch.data = self._structure.build(results)
        batch.next = {name: top[name][0].build(results) for name in windows.next_fields}
        batch.future = {name: top[name][0].build(results) for name in windows.future_fields}
        return batch
