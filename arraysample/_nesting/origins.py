"""Saying where a value lies in what the user passed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .containers import step


class Origin(NamedTuple):
    """Where a list of values came from, for messages."""

    name: Callable[[int], str]
    shape_remedy: str = "Give them one shape."
    type_remedy: str = "Pass numbers or numeric arrays."

    @classmethod
    def of(cls, name: str) -> Origin:
        return cls(lambda index: f"{name}[{index}]")

    def member(self, container: object, key: object) -> Origin:
        """Return the origin of one member of each value, which are containers like this one."""
        return Origin(lambda index: self.name(index) + step(container, key), *self[1:])

    def inside(self, lengths: Sequence[int] | np.ndarray, indexed: bool = True) -> Origin:
        """Return the origin of the values' members, given how many each has. They may have no index."""

        def name(index: int) -> str:
            ends = np.cumsum(lengths)
            owner = int(np.searchsorted(ends, index, side="right"))
            return self.name(owner) + (f"[{index - ends[owner] + lengths[owner]}]" if indexed else "")

        return Origin(name, self.shape_remedy, self.type_remedy)


def check_same(traits: list[Any], noun: str, origin: Origin) -> None:
    if traits.count(traits[0]) != len(traits):
        index = next(index for index, trait in enumerate(traits) if trait != traits[0])
        raise ValueError(
            f"{origin.name(index)} has {noun} {traits[index]} but {origin.name(0)} has {traits[0]}. "
            f"{origin.shape_remedy}"
        ) from None
