"""Copying fields out of a ring and handing them to the framework. It runs under the lock."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.frameworks import Array, ops_for
from .._arrays.host import ALIGNMENT
from .._devices.backend import Backend, Raw
from .._devices.staged import StagedBackend
from .._schema.fields import Field
from ..kernels.shared.columns import Column, as_words
from .heap_reader import read_values

_BYTES = np.dtype(np.uint8)
_RECORD_BYTES = 1 << 24  # A record has a size limit, and beside so large a copy the views cost nothing.


def round_up(size: int) -> int:
    """Pad a part of a shared allocation, so that the next starts as aligned as the first."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class Part(NamedTuple):
    """One output of a gather: a field at `math.prod(shape)` consecutive entries of the slots."""

    field: Field
    first: int
    shape: tuple[int, ...]

    def column(self, start: int) -> Column:
        field = self.field
        return Column(
            field.at, field.stride, field.size, start, first=self.first, entries=math.prod(self.shape)
        )


def gather_for(backend: Backend, parts: Sequence[Part]) -> Gather:
    if any(part.field.varying for part in parts):
        return VaryingGather(backend, parts)
    if isinstance(backend, StagedBackend):
        return ShippedGather(backend, parts)
    small = sum(field.size * math.prod(shape) for field, _, shape in parts) < _RECORD_BYTES
    return (RecordGather if backend.device == "cpu" and small and len(parts) > 1 else Gather)(backend, parts)


class Gather:
    """Copies parts out of the rows, in one kernel call and into one allocation."""

    __slots__ = ("_backend", "_columns", "_outputs", "_size")

    def __init__(self, backend: Backend, parts: Sequence[Part]) -> None:
        self._backend, self._outputs, self._size = backend, [], 0
        columns = []
        for part in parts:
            field, _, shape = part
            columns.append(part.column(self._size))
            self._outputs.append((self._export_of(field.dtype), shape + field.shape, field.dtype, self._size))
            self._size += round_up(field.size * math.prod(shape))
        self._columns = backend.put(as_words(columns))

    def _export_of(self, dtype: np.dtype) -> Any:
        plain = dtype.char in ops_for(self._backend.framework).plain_dtypes
        return self._backend.export if plain else self._backend.export_data

    def run(self, rows: Raw, heap: Raw, slots: Raw, *others: Raw) -> Iterator[Array]:
        """Return the `others`, which are fresh results of the same batch, and then the parts."""
        backend = self._backend
        memory, view = backend.empty(self._size, _BYTES), backend.view
        backend.kernels.gather(rows, slots, self._columns, memory)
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

    def run(self, rows: Raw, heap: Raw, slots: Raw, *others: Raw) -> Iterator[Array]:
        backend = self._backend
        memory = backend.empty(self._size, _BYTES)
        backend.kernels.gather(rows, slots, self._columns, memory)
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

    def run(self, rows: Raw, heap: Raw, slots: Raw, *others: Raw) -> Iterator[Array]:
        backend, outputs, size = self._backend, [], self._size
        for other in others:
            outputs.append((backend.gpu.export, other.shape, other.dtype, size))
            size += round_up(other.nbytes)
        memory = backend.gpu.pinned(size)
        backend.kernels.gather(rows, slots, self._columns, memory[: self._size])
        for other, (_, shape, dtype, start) in zip(others, outputs, strict=True):
            np.ndarray(shape, dtype, memory, start)[...] = other
        shipped, view = backend.gpu.ship(memory), backend.gpu.view
        return iter(
            [
                export(view(shape, dtype, shipped, start))
                for export, shape, dtype, start in outputs + self._outputs
            ]
        )


class VaryingGather(Gather):
    """Gathers the fields of a fixed size as usual, and reads the others from the heap."""

    __slots__ = ("_fixed", "_readers", "_varying")

    def __init__(self, backend: Backend, parts: Sequence[Part]) -> None:
        self._backend = backend
        self._fixed = gather_for(backend, [part for part in parts if not part.field.varying])
        # A field's parts are read together, since windows and `next` share values.
        fields = {part.field.number: part.field for part in parts if part.field.varying}
        self._readers = [part.field.number if part.field.varying else None for part in parts]
        self._varying = []
        for number, field in fields.items():
            own = [part for part in parts if part.field.number == number]
            entries = [np.arange(first, first + math.prod(shape), dtype=np.int64) for _, first, shape in own]
            self._varying.append((field, np.concatenate(entries), [part.shape for part in own]))

    def run(self, rows: Raw, heap: Raw, slots: Raw, *others: Raw) -> Iterator[Any]:
        readers: dict[int | None, Iterator[Any]] = {None: self._fixed.run(rows, heap, slots, *others)}
        for field, entries, shapes in self._varying:
            count = (len(rows) - field.at - field.size) // field.stride + 1
            stored = np.ndarray((count, 3), np.int64, rows, field.at, (field.stride, 8))
            readers[field.number] = read_values(self._backend, heap, field, stored[slots[entries]], shapes)
        return iter([next(readers[number]) for number in [None] * len(others) + self._readers])
