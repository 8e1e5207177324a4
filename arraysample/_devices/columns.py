"""New values as the CPU's kernels take them: a column for each field, which they copy into the ring."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from .._arrays.dtypes import is_extension
from .fields import Field, Leading, New, cast_on_host
from .pieces import PIECE_BYTES

_JOINED_BYTES = 1 << 16  # Copying up to this much takes less time than finding the arrays' addresses.
_MOST_RECIPES = 64
_ndarray = np.ndarray

# A plan, the number of items, and what to do first to the leaves at some positions.
_Recipe = tuple[np.ndarray, int, list[tuple[int, Callable[[Any], Any]]]]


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


class ColumnStager:
    """Small values are joined into one `bytes`, by a recipe kept for their types and shapes.

    Large ones are read where they lie, so that storing them needs no second copy. If much of them would have
    to be converted first, they get no plan, and go through `store_in_pieces`.
    """

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        self._fields, self._size = fields, sum(field.size for field in fields)
        self._recipes: dict[tuple[Any, ...], _Recipe | None] = {}

    def quick(self, leaves: Sequence[Any], leading: Leading) -> New | None:
        recipe = self._recipes.get(_key(leaves, leading))
        if recipe is None:
            return None
        plan, count, steps = recipe
        parts = leaves
        if steps:
            parts = list(leaves)
            try:
                for number, prepare in steps:
                    parts[number] = prepare(parts[number])
            except (struct.error, OverflowError):  # `stage` finds the words for it.
                return None
        try:
            return b"".join(parts), plan, count, self._fields, leaves
        except TypeError:  # An array is strided, or of a dtype that has no buffer.
            source = b"".join([part if type(part) is bytes else part.tobytes() for part in parts])
            return source, plan, count, self._fields, leaves

    def stage(self, leaves: Sequence[Any], arrays: Sequence[np.ndarray], leading: Leading, count: int) -> New:
        if 0 < count * self._size <= _JOINED_BYTES:
            if len(self._recipes) > _MOST_RECIPES:
                self._recipes = {}
            for given in (leaves, arrays):
                if (key := _key(given, leading)) not in self._recipes:
                    self._recipes[key] = self._recipe(given, count)
            if new := self.quick(arrays, leading):
                return new
        if leading and count * self._size > PIECE_BYTES:
            pairs = zip(self._fields, arrays, strict=True)
            if (
                count * sum(f.size for f, array in pairs if not _lies_ready(f, array, len(leading)))
                > PIECE_BYTES
            ):
                return b"", None, count, self._fields, arrays
        plan, kept = [], []
        for field, array in zip(self._fields, arrays, strict=True):
            narrow = _narrows(field, array.dtype)
            items = (array if narrow else cast_on_host(field, array)).reshape(count, *field.shape)
            if not items[:1].flags.c_contiguous:
                items = np.ascontiguousarray(items)
            plan.append((field.at, field.stride, field.size, items.ctypes.data, items.strides[0], narrow))
            kept.append(items)
        # The arrays come first, to name a value in an error. The others only have to outlive the kernel.
        return b"", np.array(plan, np.int64).reshape(-1, 6), count, self._fields, [*arrays, *kept]

    def _recipe(self, leaves: Sequence[Any], count: int) -> _Recipe | None:
        plan, steps, start = [], [], 0
        for number, (field, leaf) in enumerate(zip(self._fields, leaves, strict=True)):
            prepare: Callable[[Any], Any] | None = None
            narrow = type(leaf) is _ndarray and _narrows(field, leaf.dtype)
            if type(leaf) is not _ndarray:
                prepare = _number_packer(field, type(leaf))
                if prepare is None:
                    return None
            elif leaf.dtype.kind == "O":  # What it holds may differ from call to call.
                return None
            elif leaf.dtype != field.dtype and not narrow:
                safe = {leaf.dtype.kind, field.dtype.kind} <= set("biuf") and np.can_cast(
                    leaf.dtype, field.dtype
                )
                prepare = methodcaller("astype", field.dtype) if safe else partial(cast_on_host, field)
            steps += [(number, prepare)] if prepare else []
            plan.append((field.at, field.stride, field.size, start, field.size << narrow, narrow))
            start += count * field.size << narrow
        return np.array(plan, np.int64), count, steps
