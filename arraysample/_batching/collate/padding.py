"""The padding options of one call."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._checks.arguments import Integer, flag, integer, item_count, one_of
from ..._nesting.origins import Origin
from ..lengths import padding_mask

Axes = tuple[int, ...]
FIRST: Axes = (0,)


def checked_axes(axes: Any, name: str) -> Axes:
    listed = axes if isinstance(axes, (tuple, list, range)) or np.ndim(axes) else [axes]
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
