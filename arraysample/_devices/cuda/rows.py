"""Packing a buffer's new items into rows on the GPU, without waiting for it."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.dtypes import is_extension, same_size_integer
from ...kernels.cuda.launcher import Cast, Launcher
from ..fields import Field, column, pack_on_host
from .driver import Raw


def _casts_on_gpu(dtype: np.dtype) -> bool:
    return dtype.char in "?bBhHiIlLqQefd" or dtype.name == "bfloat16"


def _what_survives(given: np.dtype, stored: np.dtype) -> tuple[float, float, int] | None:
    """Return `low`, `stop` and `whole` for the values that a cast keeps, or None if it keeps them all."""
    if np.can_cast(given, stored) or (given.kind in "iu" and stored.name in ("float32", "bfloat16")):
        return None
    if stored.kind == "b":
        return 0.0, 2.0, 1
    if stored.kind in "iu":
        return float(np.iinfo(stored).min), float(np.iinfo(stored).max + 1), 1
    limits = (sys.modules["ml_dtypes"] if is_extension(stored) else np).finfo(stored)
    overflow = math.ldexp(1 - float(limits.eps) / 4, limits.maxexp)  # Half a step past the largest.
    return math.nextafter(-overflow, 0), overflow, 0


def view(shape: tuple[int, ...], dtype: Any, array: Raw, offset: int, strides: Any = None) -> Raw:
    # CuPy refuses to offset the null pointer of an empty array.
    start = array.data + offset if offset and array.size else array.data
    return sys.modules["cupy"].ndarray(shape, dtype, start, strides)


class RowWriter:
    """Used under the lock. A cast that may lose a value goes in `launcher.casts`, for the append to check."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.cast_fields: dict[Field, int] = {}  # By the number that a kernel reports.

    def pack(self, fields: Sequence[Field], leaves: Sequence[Raw], count: int, width: int) -> Raw:
        """Leaves on the host share one upload, and each one on the GPU takes one copy."""
        driver = self._launcher.driver
        on_host, on_gpu = {}, {}
        for field, leaf in zip(fields, leaves, strict=True):
            if isinstance(leaf, np.ndarray):
                on_host[field] = leaf
            elif leaf.dtype == field.dtype or (_casts_on_gpu(leaf.dtype) and _casts_on_gpu(field.dtype)):
                on_gpu[field] = leaf
            else:
                on_host[field] = leaf.get()
        if on_host:
            rows = driver.upload(pack_on_host(list(on_host), list(on_host.values()), count, width))
        else:
            rows = driver.empty(count * width, np.uint8)
        for field, leaf in on_gpu.items():
            target = column(view, rows, field, count, width)
            if leaf.dtype != field.dtype:
                self._note_cast(leaf, field)
            elif is_extension(field.dtype):  # CuPy can hold these, but has no kernels for most.
                bits = same_size_integer(field.dtype)
                target, leaf = (view(array.shape, bits, array, 0, array.strides) for array in (target, leaf))
            driver.copy(target, leaf)
        return rows

    def _note_cast(self, leaf: Raw, field: Field) -> None:
        rule = _what_survives(leaf.dtype, field.dtype)
        if rule:
            number = self.cast_fields.setdefault(field, len(self.cast_fields))
            self._launcher.casts.append(Cast(leaf.astype(np.float64, order="C", copy=False), *rule, number))
