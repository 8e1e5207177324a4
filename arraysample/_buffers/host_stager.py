"""New values as the CPU's kernels take them: a column for each field, which they copy into the ring."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dtypes import is_extension
from .._schema.fields import Field, Leading
from ..kernels.shared.columns import Column, as_words
from .pieces import PIECE_BYTES
from .staged import Staged

_JOINED_BYTES = 1 << 16  # Copying up to this much takes less time than finding the arrays' addresses.
_MOST_RECIPES = 64
_ndarray = np.ndarray


class _Recipe(NamedTuple):
    columns: np.ndarray
    items: int
    axes: tuple[int, ...]
    conversions: list[tuple[int, Callable[[Any], Any]]]  # What to do first to the leaves at some places.


def _narrows(field: Field, dtype: np.dtype) -> bool:
    """Whether this is the one cast, and the most common, that the kernels check and make themselves."""
    return dtype == np.float64 and field.dtype == np.float32


def _lies_ready(field: Field, array: np.ndarray, axes: int) -> bool:
    """Whether the kernels can read an array of this many leading axes where it lies."""
    if array.dtype != field.dtype and not _narrows(field, array.dtype):
        return False
    long = [axis for axis in range(axes) if array.shape[axis] > 1]
    even = all(array.strides[a] == array.strides[b] * array.shape[b] for a, b in itertools.pairwise(long))
    return even and array[(0,) * axes + (...,)].flags.c_contiguous


def _number_packer(field: Field, cls: type) -> Callable[[Any], bytes] | None:
    """Return what packs this type of number into the field and refuses one that does not fit, if any does."""
    kind, size = field.dtype.kind, field.dtype.itemsize
    if is_extension(field.dtype) or kind not in "biuf" or size > 8:
        return None
    code = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": " efd"}[kind][size.bit_length() - 1]
    others = {"b": (), "f": (float, np.float64, np.float32, int)}.get(kind, (int, np.int64, np.int32))
    return struct.Struct("=" + code).pack if cls in (*others, field.dtype.type, bool) else None


def _key(leaves: Sequence[Any], leading: Leading) -> tuple[Any, ...]:
    return leading, *[(leaf.dtype, leaf.shape) if type(leaf) is _ndarray else type(leaf) for leaf in leaves]


class HostStager:
    """Small values are joined into one `bytes`, by a recipe kept for their types and shapes.

    Large ones are read where they lie, so that storing them needs no second copy. If much of them would have
    to be converted first, they go in pieces.
    """

    def __init__(self, fields: Sequence[Field], columns: Sequence[Column]) -> None:
        self._fields, self._columns, self._size = fields, columns, sum(field.size for field in fields)
        self._recipes: dict[tuple[Any, ...], _Recipe | None] = {}

    def quick(self, leaves: Sequence[Any], leading: Leading) -> Staged | None:
        """Stage leaves like some that were learnt, or return None."""
        recipe = self._recipes.get(_key(leaves, leading))
        if recipe is None:
            return None
        columns, count, axes, conversions = recipe
        parts = leaves
        if conversions:
            parts = list(leaves)
            try:
                for place, convert in conversions:
                    parts[place] = convert(parts[place])
            except (struct.error, OverflowError):  # `stage` finds the words for it.
                return None
        try:
            source = b"".join(parts)
        except TypeError:  # An array is strided, or of a dtype that has no buffer.
            source = b"".join([part if type(part) is bytes else part.tobytes() for part in parts])
        return Staged(source, columns, count, axes, self._fields, leaves)

    def learn(self, leaves: Sequence[Any], leading: Leading, axes: tuple[int, ...]) -> None:
        """Note that leaves of these types and shapes conform."""
        count = math.prod(axes)
        if 0 < count * self._size <= _JOINED_BYTES and (key := _key(leaves, leading)) not in self._recipes:
            if len(self._recipes) > _MOST_RECIPES:
                self._recipes = {}
            self._recipes[key] = self._recipe(leaves, count, axes)

    def stage(self, arrays: Sequence[np.ndarray], leading: Leading, axes: tuple[int, ...]) -> Staged:
        """Stage what `conform` returned."""
        self.learn(arrays, leading, axes)
        if new := self.quick(arrays, leading):
            return new
        count, pairs = math.prod(axes), list(zip(self._fields, arrays, strict=True))
        if axes and count * self._size > PIECE_BYTES:
            unready = sum(field.size for field, array in pairs if not _lies_ready(field, array, len(axes)))
            if count * unready > PIECE_BYTES:
                return Staged(self._columns, None, count, axes, self._fields, arrays)
        columns, kept = [], []
        for column, (field, array) in zip(self._columns, pairs, strict=True):
            narrow = _narrows(field, array.dtype)
            items = (array if narrow else field.cast(array)).reshape(count, *field.shape)
            if not items[:1].flags.c_contiguous:
                items = np.ascontiguousarray(items)
            columns.append(column._replace(start=items.ctypes.data, step=items.strides[0], narrow=narrow))
            kept.append(items)
        # The arrays come first, to name a value in an error. The others only have to outlive the kernel.
        return Staged(b"", as_words(columns), count, axes, self._fields, [*arrays, *kept])

    def _recipe(self, leaves: Sequence[Any], count: int, axes: tuple[int, ...]) -> _Recipe | None:
        columns, conversions, start = [], [], 0
        for place, (field, leaf) in enumerate(zip(self._fields, leaves, strict=True)):
            convert: Callable[[Any], Any] | None = None
            narrow = type(leaf) is _ndarray and _narrows(field, leaf.dtype)
            if type(leaf) is not _ndarray:
                convert = _number_packer(field, type(leaf))
                if convert is None:
                    return None
            elif leaf.dtype.kind == "O":  # What it holds may differ from call to call.
                return None
            elif leaf.dtype != field.dtype and not narrow:
                is_real = {leaf.dtype.kind, field.dtype.kind} <= set("biuf")
                is_safe = is_real and np.can_cast(leaf.dtype, field.dtype)
                convert = methodcaller("astype", field.dtype) if is_safe else field.cast
            conversions += [(place, convert)] if convert else []
            columns.append(
                self._columns[place]._replace(start=start, step=field.size << narrow, narrow=narrow)
            )
            start += count * field.size << narrow
        return _Recipe(as_words(columns), count, axes, conversions)
