"""New values as the GPU's kernels take them, without waiting for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dtypes import is_extension, same_size_integer
from .._devices.cuda.driver import Driver, Raw, view
from .._devices.cuda.tensors import TorchArray
from .._schema.fields import Field, Leading, pack_rows
from ..kernels.cuda.launcher import Call, number_code, spread
from ..kernels.cuda.protocol import ARRAYS
from ..kernels.shared.columns import Column, as_words
from .staged import Staged

_MOST_SHAPES = 64
_MOST_UPLOADED = 1 << 23  # Bytes. An `extend` of more from the host goes in pieces.


class _Layout(NamedTuple):
    """Where the kernels find each field, for one choice of those that are read where they lie."""

    words: Raw  # The columns, on the device.
    last: Column
    packed: dict[int, Field]  # The others, by their places. They share rows in the first array.
    width: int


def _key(leaves: Sequence[Any], leading: Leading) -> tuple[Any, ...]:
    return leading, *[type(leaf) is TorchArray and (leaf.dtype, leaf.shape) for leaf in leaves]


def _lies_ready(leaf: Raw) -> bool:
    return type(leaf) is TorchArray or (not isinstance(leaf, np.ndarray) and leaf.flags.c_contiguous)


class GpuStager:
    """The kernels' `columns` for some fields. They call `pack` under the lock, with the staged arrays."""

    def __init__(
        self,
        driver: Driver,
        cast_fields: dict[Field, int],
        fields: Sequence[Field],
        columns: Sequence[Column],
    ) -> None:
        self._driver, self._cast_fields, self._fields, self._columns = driver, cast_fields, fields, columns
        self._layouts: dict[tuple[bool, ...], _Layout] = {}
        self._axes: dict[tuple[Any, ...], tuple[int, ...]] = {}
        self.widest = max((field.size for field in fields), default=0)
        self.has_final = any(column.after for column in columns)

    def quick(self, leaves: Sequence[Any], leading: Leading) -> Staged | None:
        """Stage borrowed tensors like some that were staged before, or return None."""
        axes = self._axes.get(_key(leaves, leading)) if leaves and type(leaves[0]) is TorchArray else None
        return None if axes is None else Staged(leaves, self, math.prod(axes), axes, self._fields, leaves)

    def learn(self, leaves: Sequence[Any], leading: Leading, axes: tuple[int, ...]) -> None:
        """A tensor has to be borrowed in each call."""

    def stage(self, arrays: Sequence[Raw], leading: Leading, axes: tuple[int, ...]) -> Staged:
        count = math.prod(axes)
        is_large = None in leading and count * sum(field.size for field in self._fields) > _MOST_UPLOADED
        if is_large and all(isinstance(array, np.ndarray) for array in arrays):
            return Staged(self._columns, None, count, axes, self._fields, arrays, uploader=self)
        if False not in (key := _key(arrays, leading)):
            if len(self._axes) > _MOST_SHAPES:
                self._axes = {}
            self._axes[key] = axes
        return Staged(arrays, self, count, axes, self._fields, arrays)

    def _layout(self, ready: tuple[bool, ...]) -> _Layout:
        packed, width, numbers = {}, 0, iter(range(1, ARRAYS))
        columns = list(self._columns)
        for place, field in enumerate(self._fields):
            if ready[place] and (number := next(numbers, 0)):
                columns[place] = columns[place]._replace(first=number, start=0, step=field.size)
            else:
                packed[place] = field._replace(offset=width)
                width += -(-field.size // 16) * 16
        for place, field in packed.items():
            columns[place] = columns[place]._replace(first=0, start=field.offset, step=width)
        return _Layout(self._driver.upload(as_words(columns)), columns[-1], packed, width)

    def pack(self, source: Sequence[Raw], count: int, call: Call) -> tuple[list[Raw], Raw, Column]:
        """Return the kernels' `ARRAYS`, their columns, and the last column on the host."""
        leaves = [
            leaf if leaf.dtype == field.dtype else self._cast(leaf, field, call)
            for field, leaf in zip(self._fields, source, strict=True)
        ]
        ready = tuple(map(_lies_ready, leaves))
        layout = self._layouts.get(ready) or self._layouts.setdefault(ready, self._layout(ready))
        if layout.packed:
            rows = self._rows(layout, leaves, count)
            arrays = [rows, *(leaf for place, leaf in enumerate(leaves) if place not in layout.packed)]
        else:
            arrays = [None, *leaves]
        return arrays + [None] * (ARRAYS - len(arrays)), layout.words, layout.last

    def _rows(self, layout: _Layout, leaves: Sequence[Raw], count: int) -> Raw:
        """Leaves on the host share one upload, and each one on the GPU takes one copy."""
        driver, width = self._driver, layout.width
        on_host = [place for place in layout.packed if isinstance(leaves[place], np.ndarray)]
        if on_host:
            fields, values = [layout.packed[place] for place in on_host], [leaves[place] for place in on_host]
            rows = driver.upload(pack_rows(fields, values, count, width))
        else:
            rows = driver.empty(count * width, np.uint8)
        for place, field in layout.packed.items():
            if place not in on_host:
                leaf = leaves[place]
                target = field.packed(width).within(rows, leaf.shape[: leaf.ndim - len(field.shape)], view)
                if is_extension(field.dtype):  # CuPy can hold these, but has no kernels for most.
                    bits = same_size_integer(field.dtype)
                    target, leaf = (view(one.shape, bits, one, 0, one.strides) for one in (target, leaf))
                driver.copy(target, leaf)
        return rows

    def _cast(self, leaf: Raw, field: Field, call: Call) -> Raw:
        """What no kernel can cast is left to `pack_rows`, on the host."""
        if isinstance(leaf, np.ndarray):
            return leaf
        if not (number_code(leaf.dtype) and number_code(field.dtype)):
            return leaf.get()
        bits = view(leaf.shape, same_size_integer(leaf.dtype), leaf, 0, leaf.strides)
        given = bits.astype(bits.dtype, order="C", copy=False)
        out = self._driver.empty(leaf.size * field.dtype.itemsize, np.uint8)
        number = self._cast_fields.setdefault(field, len(self._cast_fields))
        arguments = given, number_code(leaf.dtype), leaf.size, out, number_code(field.dtype), number
        self._driver.launch(*spread("cast", leaf.size, *arguments, *call))
        return view(leaf.shape, field.dtype, out, 0)
