"""Reading an alias table.

An entry is one uint64: a 32-bit threshold above a 32-bit alias. A slot gives itself if the coin is
below its threshold, and its alias otherwise. In a row without mass the alias is -1.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import shared
from .philox import HALF, LOW, philox


@shared
def slot_of(size: int, word: Any) -> int:
    """Return the top of `size` times a 64-bit word."""
    width = np.uint64(size) & LOW
    slot = ((word >> HALF) * width + (((word & LOW) * width) >> HALF)) >> HALF
    return np.int64(slot)  # type: ignore[return-value]


@shared
def slot_and_coin(size: int, key: int, counter: int, attempt: int) -> tuple[int, Any]:
    """The slot comes from one 64-bit word, and the coin is half of the other."""
    first, second = philox(key, counter, attempt)
    return slot_of(size, first), second & LOW


@shared
def resolve(entry: Any, slot: int, coin: Any) -> int:
    alias = np.int64(np.int32(entry & LOW))
    return slot if coin < (entry >> HALF) else alias  # type: ignore[return-value]


@shared
def position_in_row(entry: Any, start: int, slot: int, coin: Any) -> int:
    """`resolve` for the row whose entries begin at `start`."""
    item = resolve(entry, slot, coin)
    return -1 if item < 0 else start + item
