"""Priorities and stamps.

A slot's stamp is 0 while it is empty or undrawable, and otherwise the serial number of the call that
filled it. An update needs a stamp, so it can neither revive a slot nor land on a newer item.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import shared
from .alias import slot_and_coin
from .layout import ALPHA, CAPACITY, DEPTH, EPS, HIGH, USED
from .philox import HALF, LOW, philox
from .power import float_of, power
from .tree import Pointer, bad_index, root

# Serial numbers cycle through 1..LAST_SERIAL. That is prime, so no ring falls into step with it.
LAST_SERIAL = 2**31 - 1

SHUFFLE_ROUNDS = 16
_SHUFFLE_ATTEMPTS = 2  # The draw itself has the attempt 0, and its `future` 1.
_MOST_INVERSE = 1e12  # Under a smaller alpha a mass holds next to nothing of its priority.


@shared
def mass_of(priority: float, alpha: float, eps: float) -> float:
    return power(priority + eps, alpha)


@shared
def priority_of(meta: Pointer, mass: float) -> float:
    """The inverse of `mass_of`, for an alpha above 0. Rounding may not take it out of bounds."""
    priority = power(mass, min(1.0 / float_of(meta[ALPHA]), _MOST_INVERSE)) - float_of(meta[EPS])
    return min(max(priority, 0.0), float_of(meta[HIGH]))


@shared
def read_slot(nodes: Pointer, meta: Pointer, stamps: Pointer, slot: int, as_priority: int) -> float:
    """Return a slot's priority, or else the chance that one draw gives it."""
    if stamps[slot] == 0:
        return 0.0
    if as_priority:
        return priority_of(meta, nodes[slot])
    if meta[DEPTH] == 0:
        return 1.0 / meta[USED]
    return nodes[slot] / nodes[root(meta)] if nodes[slot] > 0.0 else 0.0


@shared
def uniform_slot(used: int, key: int, counter: int) -> int:
    """Draw without a tree, where the slots in use are the first `used`."""
    return slot_and_coin(used, key, counter, 0)[0]


@shared
def serial_after(serial: int, calls: int) -> int:
    """Return the serial number that comes at least one call after `serial`."""
    return (serial + calls - 1) % LAST_SERIAL + 1


@shared
def accepts_update(stamp: int, drawn_stamp: int) -> bool:
    """For an update by plain index, pass the slot's own stamp twice."""
    return (stamp != 0) & (stamp == drawn_stamp)


@shared
def shuffle_round(key: int, counter: int, number: int, width: int) -> tuple:
    """Return what one round of a row's shuffle does: the sum of each pair, and a hash of two words."""
    bits, more = philox(key, counter, _SHUFFLE_ATTEMPTS + number)
    total = ((bits & LOW) * np.uint64(width)) >> HALF
    return np.int32(total), np.uint32(more) | np.uint32(1), np.uint32(more >> HALF)


@shared
def swapped(place: Any, width: Any, round_keys: tuple) -> Any:
    """One round of the swap-or-not shuffle (Hoang et al. 2012), in which no place depends on another."""
    total, factor, addend = round_keys
    partner = np.int32(total - place)
    partner = np.int32(partner + (width if partner < 0 else 0))
    coin = np.int32(np.uint32(partner if partner > place else place) * factor + addend)
    return partner if coin < 0 else place


@shared
def is_drawable(nodes: Pointer, meta: Pointer, stamps: Pointer, slot: int) -> bool:
    if bad_index(slot, meta[CAPACITY]):
        return False
    return nodes[slot] > 0.0 if meta[DEPTH] else stamps[slot] != 0
