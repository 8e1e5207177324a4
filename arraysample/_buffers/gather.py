"""Copying fields out of a ring and handing them to the framework. It runs under the lock."""

from __future__ import annotations

import math
import operator
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.frameworks import Array, ops_for
from .._arrays.host import ALIGNMENT
from .._devices.backend import Backend, Raw
from .._devices.staged import StagedBackend
from .._schema.fields import Field
from ..kernels.cpu.pool import in_threads
from ..kernels.shared.columns import ENTRIES, FIRST, SIZE, START, Column, as_words
from .heap_reader import read_values

_BYTES = np.dtype(np.uint8)
_THREAD_BYTES = 1 << 20  # Copying this much takes longer than waking a thread.
_SHARES = 840  # Of a large copy. Up to eight threads divide them evenly.
_MOST_SPARE = 1 << 28  # Bytes that a gather may keep for its next batch.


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
    if backend.device != "cpu":
        return GpuGather(backend, parts)
    if sum(field.size * math.prod(shape) for field, _, shape in parts) >= 2 * _THREAD_BYTES:
        return LargeGather(backend, parts)
    return (RecordGather if len(parts) > 1 else Gather)(backend, parts)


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
        memory, results = self._copied(rows, slots), list(map(self._backend.export, others))
        for export, shape, dtype, start in self._outputs:
            results.append(export(np.ndarray(shape, dtype, memory, start)))
        return iter(results)

    def _copied(self, rows: Raw, slots: Raw) -> np.ndarray:
        memory = self._backend.empty(self._size, _BYTES)
        self._backend.kernels.gather(rows, slots, self._columns, memory)
        return memory


class _Loan:
    """The base of every array over some memory, which it gives back once the last of those is gone."""

    def __init__(self, memory: np.ndarray, spare: deque[np.ndarray]) -> None:
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, spare.append, memory).atexit = False


class LargeGather(Gather):
    """Copies on several threads, into memory that no result refers to. New pages cost more than the copy."""

    __slots__ = ("_spare",)

    def __init__(self, backend: Backend, parts: Sequence[Part]) -> None:
        super().__init__(backend, parts)
        self._spare: deque[np.ndarray] = deque(maxlen=0)

    def _copied(self, rows: Raw, slots: Raw) -> np.ndarray:
        spare, entries = self._spare, self._columns[:, ENTRIES]
        memory = np.asarray(_Loan(spare.pop() if spare else self._backend.empty(self._size, _BYTES), spare))
        if not spare.maxlen and self._size <= _MOST_SPARE:  # A shape that comes only once keeps nothing.
            self._spare = deque(maxlen=1)

        def copy(start: int, stop: int) -> None:
            own, before = self._columns.copy(), entries * start // _SHARES
            own[:, FIRST] += before
            own[:, START] += before * own[:, SIZE]
            own[:, ENTRIES] = entries * stop // _SHARES - before
            self._backend.kernels.gather(rows, slots, own, memory)

        in_threads(self._size // _THREAD_BYTES, _SHARES, copy)
        return memory


class GpuGather(Gather):
    """Each part is an allocation of its own, from the framework's allocator."""

    __slots__ = ()

    def run(self, rows: Raw, heap: Raw, slots: Raw, *others: Raw) -> Iterator[Array]:
        backend = self._backend
        outs = [backend.empty(shape, dtype) for _, shape, dtype, _ in self._outputs]
        backend.kernels.gather(rows, slots, self._columns, outs)
        return iter([*map(backend.export, others), *map(backend.export_data, outs)])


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
