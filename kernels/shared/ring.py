"""Where a ring writes next, and what it has written.

A ring has `rows` rows of `envs` slots, and slot = row * envs + env. `written` has one int64 for each
environment: the rows that it has written, less whole turns after the first. So it is below `2 * rows`, and
one store moves a cursor.
"""

from __future__ import annotations

from . import shared
from .tree import Pointer, bad_index


@shared
def next_row(written: int, rows: int) -> int:
    return written - rows if written >= rows else written


@shared
def advanced(written: int, count: int, rows: int) -> int:
    """Return `written` after `count` more rows."""
    written += count
    return written if written < 2 * rows else rows + written % rows


@shared
def unwritten(written: Pointer, envs: int, capacity: int, slot: int) -> bool:
    if bad_index(slot, capacity):
        return True
    return slot >= written[0] if envs == 1 else slot // envs >= written[slot % envs]


@shared
def level_count(written: Pointer, envs: int, capacity: int) -> int:
    """Return the number of written slots if they are the first ones, and otherwise -1."""
    count = min(written[0] * envs, capacity)
    for env in range(envs):
        if min(written[env] * envs, capacity) != count:
            return -1
    return count
