"""Building alias tables. This is sequential, so it runs on the host for either device."""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import FAN, SUM
from ..shared.philox import HALF, LOW
from ..shared.signatures import Floats, Ints, Ints32, Mutable, Words
from ..shared.tree import Pointer, group_value
from .intrinsics import shifted
from .jit import kernel

_SLOT = np.uint64(2**32)  # One slot's mass, in the units of a threshold.
_TINY = 2.0**-900
_LIFT = 2.0**900


@shared
def _total(weights: Pointer, size: int) -> float:
    """Kahan's sum over groups. A plain sum of 2**31 terms could be off by 2**-22."""
    total = lost = 0.0
    whole = size - size % FAN
    for first in range(0, whole, FAN):
        term = group_value(weights, first, SUM) - lost
        lost = ((total + term) - total) - term
        total += term
    for j in range(whole, size):
        total += weights[j]
    return total


@shared
def _build_row(weights: Pointer, size: int, total: float, table: Pointer, order: Pointer) -> None:
    """Vose's method in fixed point, where moving mass between slots loses nothing.

    Rounding the masses down leaves less than half a slot unassigned in all. So an item left over at
    the end holds at least half a slot, and one of weight 0 is never given its own.
    """
    if total == 0.0:
        for j in range(size):
            table[j] = LOW
        return
    lift = _LIFT if total < _TINY else 1.0
    factor = size * 2.0**32 / (total * lift)
    for j in range(size):
        table[j] = np.uint64(np.int64(weights[j] * lift * factor))

    # Light items go to the front of `order` and heavy ones to the back, with no branch.
    lights, heavy = 0, size
    for j in range(size):
        light = table[j] < _SLOT
        order[lights] = j
        order[heavy - 1] = j
        lights += light
        heavy -= 1 - light

    taken = 0
    while heavy < size:
        donor = order[heavy]
        left = table[donor]
        # Donors that have turned light join the lights, which end just before `heavy`.
        while left >= _SLOT and taken < heavy:
            mass = table[order[taken]]
            table[order[taken]] = (mass << HALF) | np.uint64(donor)
            left -= _SLOT - mass
            taken += 1
        if left >= _SLOT:
            break
        table[donor] = left
        heavy += 1
    for j in range(taken, size):
        table[order[j]] = np.uint64(order[j])


@kernel("weights", scratch=lambda offsets: [np.diff(offsets).max(initial=0)])
def build_alias(weights: Floats, offsets: Ints, table: Mutable[Words], order: Mutable[Ints32]) -> float:
    """Fill `table` for each row of valid weights, and return their sum, which must be finite."""
    grand_total = 0.0
    for row in range(len(offsets) - 1):
        start, size = offsets[row], offsets[row + 1] - offsets[row]
        own = shifted(weights, start)
        total = _total(own, size)
        _build_row(own, size, total, shifted(table, start), order)
        grand_total += total
    return grand_total
