"""Packing a buffer's new items into rows on the GPU, without waiting for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import is_extension, same_size_integer
from .._devices.cuda.driver import Driver, Raw, view
from .._schema.fields import DONE, Field, Leading, pack_rows
from ..kernels.cuda.launcher import Call, number_code, spread
from ..kernels.shared.columns import Column, as_words
from .staged import Staged


class GpuStager:
    """The kernels' `columns` for some fields. They call `pack` under the lock, with the staged arrays."""

    def __init__(
        self,
        driver: Driver,
        cast_fields: dict[Field, int],
        fields: Sequence[Field],
        columns: Sequence[Column],
    ) -> None:
        self._driver, self._cast_fields = driver, cast_fields
        self._fields, self.width = [], 0
        for field in fields:
            is_done = field.number == DONE.number  # It is the last word of a packed row.
            self._fields.append(field._replace(offset=self.width + 8 * is_done))
            self.width += -(-field.size // 16) * 16
        pairs = zip(columns, self._fields, strict=True)
        self._columns = as_words(
            column._replace(start=field.offset, step=self.width) for column, field in pairs
        )
        self.words: Raw = None
        self.widest = max((field.size for field in fields), default=0)
        self.has_final = any(column.after for column in columns)

    def quick(self, leaves: Sequence[Any], leading: Leading) -> Staged | None:
        """No leaves are quicker than others."""

    def learn(self, leaves: Sequence[Any], leading: Leading, axes: tuple[int, ...]) -> None:
        pass

    def stage(self, arrays: Sequence[Raw], leading: Leading, axes: tuple[int, ...]) -> Staged:
        return Staged(arrays, self, math.prod(axes), axes, self._fields, arrays)

    def pack(self, source: Sequence[Raw], count: int, call: Call) -> Raw:
        """Leaves on the host share one upload, and each one on the GPU takes one copy."""
        driver = self._driver
        if self.words is None:
            self.words = driver.upload(self._columns)
        on_host, on_gpu = {}, {}
        for field, leaf in zip(self._fields, source, strict=True):
            if isinstance(leaf, np.ndarray):
                on_host[field] = leaf
            elif leaf.dtype == field.dtype or (number_code(leaf.dtype) and number_code(field.dtype)):
                on_gpu[field] = leaf
            else:
                on_host[field] = leaf.get()
        if on_host:
            rows = driver.upload(pack_rows(list(on_host), list(on_host.values()), count, self.width))
        else:
            rows = driver.empty(count * self.width, np.uint8)
        for field, leaf in on_gpu.items():
            target = field.packed(self.width).within(rows, leaf.shape[: leaf.ndim - len(field.shape)], view)
            if leaf.dtype != field.dtype:
                leaf = self._cast(leaf, field, call)
            if is_extension(field.dtype):
                bits = same_size_integer(field.dtype)  # CuPy can hold these, but has no kernels for most.
                target, leaf = (view(array.shape, bits, array, 0, array.strides) for array in (target, leaf))
            driver.copy(target, leaf)
        return rows

    def _cast(self, leaf: Raw, field: Field, call: Call) -> Raw:
        bits = view(leaf.shape, same_size_integer(leaf.dtype), leaf, 0, leaf.strides)
        given = bits.astype(bits.dtype, order="C", copy=False).reshape(-1).view(np.uint8)
        out = self._driver.empty(leaf.size * field.dtype.itemsize, np.uint8)
        number = self._cast_fields.setdefault(field, len(self._cast_fields))
        arguments = given, number_code(leaf.dtype), leaf.size, out, number_code(field.dtype), number
        self._driver.launch(*spread("cast", leaf.size, *arguments, *call))
        return view(leaf.shape, field.dtype, out, 0)
