"""Padding along other axes than the first: each item fills a box in a corner of its part of the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.dtypes import name_of
from ..._arrays.frameworks import Array, ops_of
from ..._arrays.native import checked_filler, place, reshape
from ..._checks.arguments import MAX_ITEMS
from ..._nesting.origins import Origin
from ..stacking import leaf_shape, stack_list
from .padding import Axes, Padding


class Boxes:
    """`places` is the `mask`, broadcast over the unpadded axes before the last padded one."""

    def __init__(self, values: Sequence[Any], axes: Axes, padding: Padding, origin: Origin) -> None:
        self._values, self._left = values, padding.left
        self._arrays = [stack_list(value, origin, index) for index, value in enumerate(values)]
        shapes, axes = _shapes(self._arrays, axes, origin)
        self._shapes, self._joined = shapes.tolist(), axes[-1] + 1
        masks, joined = {axis: padding.mask(shapes[:, axis], origin) for axis in axes}, range(self._joined)
        shape = [len(values), *(masks[at].shape[1] if at in masks else self._shapes[0][at] for at in joined)]
        if math.prod(shape) > MAX_ITEMS:
            raise ValueError(f"Padding to {shape} takes over {MAX_ITEMS} places. Pad less.")
        self.mask = np.ones((), bool)
        for axis, own in masks.items():
            self.mask = self.mask & np.expand_dims(own, [1 + other for other in joined if other != axis])
        self.places = np.broadcast_to(self.mask, shape)

    def rows(self) -> list[Any]:
        """Return each item with one row for each of its places."""
        joined = self._joined
        return [
            value if _is_blank(array) else reshape(array, (math.prod(own[:joined]), *own[joined:]))
            for value, array, own in zip(self._values, self._arrays, self._shapes, strict=True)
        ]

    def copied(self, value: complex, name: str) -> Array | None:
        """Pad plain host arrays of one dtype box by box, which is several times faster than by rows."""
        like, ops = self._arrays[0], ops_of(self._arrays[0])
        for array in self._arrays:
            if _is_blank(array) or type(array) is not type(like) or not ops.is_plain(array, like.dtype):
                return None
        shape = *self.places.shape, *self._shapes[0][self._joined :]
        data = place(np.full(shape, checked_filler(value, like, name), name_of(like.dtype)), like)
        for index, (array, own) in enumerate(zip(self._arrays, self._shapes, strict=True)):
            box = (slice(-size, None) if self._left and size else slice(size) for size in own)
            data[(index, *box)] = array
        return data


def _is_blank(array: Array) -> bool:
    """`None`, `[]` and `torch.tensor([])` stand for an empty item of any shape."""
    return array is None or leaf_shape(array) == (0,)


def _shapes(arrays: Sequence[Array], axes: Axes, origin: Origin) -> tuple[np.ndarray, Axes]:
    """Return the items' shapes, `[B, rank]`, and the padded axes in order, counted from 0."""
    given = {index: leaf_shape(array) for index, array in enumerate(arrays) if not _is_blank(array)}
    first, model = next(iter(given.items()), (0, (0,) * max(max(axes) + 1, -min(axes))))
    rank = len(model)
    padded = sorted({axis % rank for axis in axes if -rank <= axis < rank})
    if len(padded) < len(axes):
        raise ValueError(
            f"pad_axes is {axes} but {origin.name(first)} has shape {model}. Name each axis of the item "
            "at most once, not counting the batch's. For several fields, pass a dict by name."
        )
    blank = [0 if axis in padded else size for axis, size in enumerate(model)]
    for index, shape in given.items():
        if [0 if axis in padded else size for axis, size in enumerate(shape)] != blank:
            raise ValueError(
                f"{origin.name(index)} has shape {shape} but {origin.name(first)} has {model}. "
                f"Only the axes in pad_axes, {axes}, may differ."
            )
    return np.array([given.get(index, blank) for index in range(len(arrays))], np.int64), tuple(padded)
