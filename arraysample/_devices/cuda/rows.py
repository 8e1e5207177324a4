"""Packing a buffer's new items into rows on the GPU, without waiting for it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.casts import surviving_range
from ..._arrays.dtypes import is_extension, same_size_integer
from ...kernels.cuda.launcher import Call, Launch, spread
from ..fields import Field, Leading, New, banks, column, pack_on_host
from .driver import Driver, Raw


def _casts_on_gpu(dtype: np.dtype) -> bool:
    return dtype.char in "?bBhHiIlLqQefd" or dtype.name == "bfloat16"


def view(shape: tuple[int, ...], dtype: Any, array: Raw, offset: int, strides: Any = None) -> Raw:
    # CuPy refuses to offset the null pointer of an empty array.
    start = array.data + offset if offset and array.size else array.data
    return sys.modules["cupy"].ndarray(shape, dtype, start, strides)


class RowStager:
    """The kernels' `plan` for some fields. They call `pack` under the lock, with the staged arrays."""

    def __init__(
        self, driver: Driver, cast_fields: dict[Field, int], fields: Sequence[Field], width: int
    ) -> None:
        self._driver, self._cast_fields, self._fields = driver, cast_fields, fields
        self.width, self.spans = width, banks(fields)

    def quick(self, leaves: Sequence[Any], leading: Leading) -> None:
        """No leaves are quicker than others."""

    def stage(self, leaves: Sequence[Any], arrays: Sequence[Raw], leading: Leading, count: int) -> New:
        return arrays, self, count, self._fields, arrays

    def pack(self, source: Sequence[Raw], count: int, call: Call) -> tuple[Raw, list[Launch]]:
        """Leaves on the host share one upload, and each one on the GPU takes one copy."""
        driver, checks = self._driver, []
        on_host, on_gpu = {}, {}
        for field, leaf in zip(self._fields, source, strict=True):
            if isinstance(leaf, np.ndarray):
                on_host[field] = leaf
            elif leaf.dtype == field.dtype or (_casts_on_gpu(leaf.dtype) and _casts_on_gpu(field.dtype)):
                on_gpu[field] = leaf
            else:
                on_host[field] = leaf.get()
        if on_host:
            rows = driver.upload(pack_on_host(list(on_host), list(on_host.values()), count, self.width))
        else:
            rows = driver.empty(count * self.width, np.uint8)
        for field, leaf in on_gpu.items():
            target = column(view, rows, field.packed(self.width), leaf.shape[: leaf.ndim - len(field.shape)])
            if leaf.dtype != field.dtype and (rule := surviving_range(leaf.dtype, field.dtype)):
                number = self._cast_fields.setdefault(field, len(self._cast_fields))
                values = leaf.astype(np.float64, order="C", copy=False)
                checks.append(spread("check_cast", values.size, values, values.size, *rule, number, *call))
            elif leaf.dtype == field.dtype and is_extension(field.dtype):
                bits = same_size_integer(field.dtype)  # CuPy can hold these, but has no kernels for most.
                target, leaf = (view(array.shape, bits, array, 0, array.strides) for array in (target, leaf))
            driver.copy(target, leaf)
        return rows, checks
