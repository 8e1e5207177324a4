"""Turning references into what a batch holds: text, padded arrays and decompressed ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._batching.sequences import Padded
from .._devices.backend import Backend
from .._schema.fields import Field, Varying
from .._schema.varying import damaged, decompressed, text_from_bytes


class HeapReader:
    """It serves one batch, and decompresses each value once however many windows have it."""

    def __init__(self, backend: Backend, heap: np.ndarray) -> None:
        self._backend, self._heap = backend, heap
        self._seen: dict[int, dict[int, bytes]] = {}  # By the field's number, and then the value's start.

    def read(self, field: Field, references: np.ndarray, shape: tuple[int, ...]) -> Any:
        """Return the values of `[N, 3]` references, under leading axes of this shape."""
        varying: Any = field.varying
        if varying.form == "ragged" and not varying.compressed:
            return self._padded(field.name, varying, self._heap, references[:, :2].copy(), shape)
        values = self._values(field, varying, references)
        if varying.form in ("str", "bytes"):
            try:
                texts = [text_from_bytes(value, varying.form) for value in values]
            except UnicodeDecodeError:
                raise damaged(field.name) from None
            return np.fromiter(texts, object, len(texts)).reshape(shape).tolist()
        joined = np.frombuffer(bytearray().join(values), np.uint8)
        if varying.form == "ragged":
            sizes = np.fromiter(map(len, values), np.int64, len(values))
            return self._padded(
                field.name, varying, joined, np.stack([sizes.cumsum() - sizes, sizes], 1), shape
            )
        if len(joined) != len(values) * varying.size:
            raise damaged(field.name)
        return self._backend.export_data(np.ndarray(shape + varying.shape, varying.dtype, joined))

    def _values(self, field: Field, varying: Varying, references: np.ndarray) -> list[Any]:
        memory, (starts, sizes, checksums) = self._heap.data, references.T.tolist()
        if not varying.compressed:
            values = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
            if list(map(len, values)) != sizes:
                raise damaged(field.name)
            return values
        # A reference of zeros stands for an empty value, or for an array of zeros.
        seen = self._seen.setdefault(field.number, {0: bytes(varying.size if varying.form == "array" else 0)})
        for start, size, checksum in zip(starts, sizes, checksums, strict=True):
            if start not in seen:
                seen[start] = decompressed(memory[start : start + size], checksum, field.name)
        return list(map(seen.__getitem__, starts))

    def _padded(
        self, name: str, varying: Varying, source: np.ndarray, spans: np.ndarray, shape: tuple[int, ...]
    ) -> Padded:
        backend, longest = self._backend, int(spans[:, 1].max(initial=0))
        if longest > len(source):
            raise damaged(name)
        padded = (*shape, longest // varying.size)
        data = backend.empty(len(spans) * padded[-1] * varying.size, np.uint8)
        mask = backend.empty(padded, np.uint8)
        if backend.kernels.pad_values(source, spans, varying.size, data, mask):
            raise damaged(name)
        data = np.ndarray(padded + varying.shape, varying.dtype, data)
        return Padded(backend.export_data(data), backend.export(mask.view(bool)))
