"""Packing a buffer's new items into rows on the GPU, without waiting for it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.dtypes import is_extension, same_size_integer
from ...kernels.cuda.launcher import Call, Launch, number_code, spread
from ..fields import Field, Leading, New, banks, column, pack_on_host
from .driver import Driver, Raw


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
        driver = self._driver
        on_host, on_gpu = {}, {}
        for field, leaf in zip(self._fields, source, strict=True):
            if isinstance(leaf, np.ndarray):
                on_host[field] = leaf
            elif leaf.dtype == field.dtype or (number_code(leaf.dtype) and number_code(field.dtype)):
                on_gpu[field] = leaf
            else:
                on_host[field] = leaf.get()
        if on_host:
            rows = driver.upload(pack_on_host(list(on_host), list(on_host.values()), count, self.width))
        else:
            rows = driver.empty(count * self.width, np.uint8)
        for field, leaf in on_gpu.items():
            target = column(view, rows, field.packed(self.width), leaf.shape[: leaf.ndim - len(field.shape)])
            if leaf.dtype != field.dtype:
                leaf = self._cast(leaf, field, call)
            if is_extension(field.dtype):
                bits = same_size_integer(field.dtype)  # CuPy can hold these, but has no kernels for most.
                target, leaf = (view(array.shape, bits, array, 0, array.strides) for array in (target, leaf))
            driver.copy(target, leaf)
        return rows, []

    def _cast(self, leaf: Raw, field: Field, call: Call) -> Raw:
        bits = view(leaf.shape, same_size_integer(leaf.dtype), leaf, 0, leaf.strides)
        given = bits.astype(bits.dtype, order="C", copy=False).reshape(-1).view(np.uint8)
        out = self._driver.empty(leaf.size * field.dtype.itemsize, np.uint8)
        number = self._cast_fields.setdefault(field, len(self._cast_fields))
        arguments = given, number_code(leaf.dtype), leaf.size, out, number_code(field.dtype), number
        self._driver.launch(*spread("cast", leaf.size, *arguments, *call))
        return view(leaf.shape, field.dtype, out, 0)
