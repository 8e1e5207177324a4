"""The padding options of one call, and where they put each item's values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._arrays.frameworks import Array
from ..._arrays.native import reshape
from ..._checks.arguments import MAX_ITEMS, Integer, Size, flag, integer, item_count, one_of
from ..._nesting.origins import Origin
from ..lengths import padding_mask
from ..stacking import shape_of, stack_list

Axes = tuple[int, ...]
FIRST: Axes = (0,)


def checked_axes(axes: Size, name: str) -> Axes:
    listed: Any = axes if isinstance(axes, (tuple, list, range)) or np.ndim(axes) else [axes]
    if not len(listed):
        raise ValueError(f"{name} is empty. Name at least one axis, or take the field out of pad=.")
    return tuple(integer(axis, name) for axis in listed)


class Padding(NamedTuple):
    left: bool = False
    length: int | None = None
    multiple: int = 1
    masks: bool = True

    @classmethod
    def checked(cls, side: str, length: Integer | None, multiple: Integer, masks: bool) -> Padding:
        one_of(side, "pad_side", ("right", "left"))
        multiple = item_count(multiple, "pad_multiple")
        length = None if length is None else item_count(length, "pad_length")
        if length and length % multiple:
            raise ValueError(f"pad_length is {length}, no multiple of pad_multiple. Pass one of the two.")
        return cls(side == "left", length, multiple, flag(masks, "masks"))

    def mask(self, lengths: np.ndarray, origin: Origin) -> np.ndarray:
        """Return `[B, L]`, true where each item's rows go."""
        longest = lengths.item(index := lengths.argmax())
        width = self.length or -(-longest // self.multiple) * self.multiple
        if longest > width:
            raise ValueError(
                f"{origin.name(int(index))} has length {longest} but pad_length is {width}. "
                "Nothing is cut: shorten the item, or raise pad_length."
            )
        mask = padding_mask(lengths, width)
        return mask[:, ::-1].copy() if self.left else mask

    def along(
        self, values: Sequence[Any], axes: Axes, origin: Origin
    ) -> tuple[list[Array], np.ndarray, np.ndarray]:
        """Make rows of each item, by joining its axes up to the last that is padded.

        Also return the mask, and its broadcast over the other joined axes, which is true where the rows go.
        """
        arrays = [stack_list(value, origin, index) for index, value in enumerate(values)]
        shapes, axes = _shapes(arrays, axes, origin)
        count, joined = len(arrays), axes[-1] + 1
        masks = {axis: self.mask(shapes[:, axis], origin) for axis in axes}
        shape = count, *(masks[at].shape[1] if at in masks else int(shapes[0, at]) for at in range(joined))
        if math.prod(shape) > MAX_ITEMS:
            raise ValueError(f"Padding to {list(shape)} takes over {MAX_ITEMS} places. Pad less.")
        mask = np.ones((count, *[1] * joined), bool)
        for axis, own in masks.items():
            mask = mask & np.expand_dims(own, [1 + other for other in range(joined) if other != axis])
        rows = [
            value if _is_blank(array) else reshape(array, (math.prod(own[:joined]), *own[joined:]))
            for value, array, own in zip(values, arrays, shapes.tolist(), strict=True)
        ]
        return rows, mask, np.broadcast_to(mask, shape)


def _is_blank(array: Array) -> bool:
    """`None`, `[]` and `torch.tensor([])` stand for an empty item of any shape."""
    return array is None or shape_of(array) == (0,)


def _shapes(arrays: Sequence[Array], axes: Axes, origin: Origin) -> tuple[np.ndarray, Axes]:
    """Return the items' shapes, `[B, rank]`, and the padded axes in order, counted from 0."""
    given = {index: shape_of(array) for index, array in enumerate(arrays) if not _is_blank(array)}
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
