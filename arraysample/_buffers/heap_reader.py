"""Turning references into what a batch holds: text, padded arrays and decompressed ones."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._batching.sequences import Padded
from .._devices.backend import Backend
from .._schema.fields import Field
from .._schema.varying import codec, damaged, text_from_bytes


def read_values(
    backend: Backend,
    heap: np.ndarray,
    field: Field,
    references: np.ndarray,
    shapes: Sequence[tuple[int, ...]],
) -> Iterator[Any]:
    """Yield a field's values under each shape of leading axes. `references` has theirs, one after another."""
    varying: Any = field.varying
    values: np.ndarray
    if varying.form == "ragged" and not varying.compressed:
        values = references[:, :2].copy()
    elif varying.form in ("str", "bytes"):
        try:
            texts = [text_from_bytes(value, varying.form) for value in _listed(heap, field, references)]
        except UnicodeDecodeError:
            raise damaged(field.name) from None
        values = np.fromiter(texts, object, len(texts))
    else:
        # With one allocation for all the shapes, malloc keeps the pages from one batch to the next.
        listed = _listed(heap, field, references)
        heap = np.frombuffer(bytearray().join(listed), np.uint8)
        if varying.form == "ragged":
            sizes = np.fromiter(map(len, listed), np.int64, len(listed))
            values = np.stack([sizes.cumsum() - sizes, sizes], 1)
        elif len(heap) == len(listed) * varying.size:
            values = heap.reshape(len(listed), varying.size)
        else:
            raise damaged(field.name)
    for shape in shapes:
        part, values = values[: math.prod(shape)], values[math.prod(shape) :]
        if varying.form == "array":
            yield backend.export_data(np.ndarray(shape + varying.shape, varying.dtype, part))
        elif varying.form == "ragged":
            yield _padded(backend, heap, field, part, shape)
        else:
            yield part.reshape(shape).tolist()


def _listed(heap: np.ndarray, field: Field, references: np.ndarray) -> list[Any]:
    """Return the bytes of each reference. A value is decompressed once, however many refer to it."""
    varying: Any = field.varying
    memory, wanted = heap.data, references[:, 0].tolist()
    places = dict(zip(wanted, range(len(wanted)), strict=True))
    places.pop(0, None)  # A reference of zeros stands for an empty value, or for an array of zeros.
    starts, sizes, checksums = references.take(list(places.values()), 0).T.tolist()
    values = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    # LZ4's blocks have no checksum of their own, and most damage would decode without an error.
    check, expected = (zlib.crc32, checksums) if varying.compressed else (len, sizes)
    if list(map(check, values)) != expected or 0 in sizes:
        raise damaged(field.name)
    found = dict(zip(starts, map(codec().decompress, values) if varying.compressed else values, strict=True))
    found[0] = bytes(varying.size if varying.form == "array" else 0)
    return list(map(found.__getitem__, wanted))


def _padded(
    backend: Backend, heap: np.ndarray, field: Field, spans: np.ndarray, shape: tuple[int, ...]
) -> Padded:
    varying: Any = field.varying
    size, longest = varying.size, int(spans[:, 1].max(initial=0))
    if longest > len(heap):
        raise damaged(field.name)
    padded = (*shape, longest // size)
    data, mask = backend.empty(len(spans) * padded[-1] * size, np.uint8), backend.empty(padded, np.uint8)
    if backend.kernels.pad_values(heap, spans, size, data, mask):
        raise damaged(field.name)
    data = np.ndarray(padded + varying.shape, varying.dtype, data)
    return Padded(backend.export_data(data), backend.export(mask.view(bool)))
