"""Priorities and stamps.

A slot's stamp is 0 while it is empty or undrawable, and otherwise the serial number of the call that
filled it. An update needs a stamp, so it can neither revive a slot nor land on a newer item.
"""

from __future__ import annotations

from . import shared
from .power import power

# Serial numbers cycle through 1..LAST_SERIAL. That is prime, so no ring falls into step with it.
LAST_SERIAL = 2**31 - 1


@shared
def mass_of(priority: float, alpha: float, eps: float) -> float:
    return power(priority + eps, alpha)


@shared
def next_serial(serial: int) -> int:
    return 1 if serial >= LAST_SERIAL else serial + 1


@shared
def accepts_update(stamp: int, drawn_stamp: int) -> bool:
    """For an update by plain index, pass the slot's own stamp twice."""
    return (stamp != 0) & (stamp == drawn_stamp)
