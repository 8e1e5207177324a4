"""Draws from each row of a matrix of weights that are used once."""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_VALUE, COUNTER, FAN, FAN_BITS, KEY, META_WORDS, OFFSETS, OK, TOO_FEW
from ..shared.signatures import Floats, Floats32, Ints, Mutable
from ..shared.tree import Pointer, bad_value
from ..shared.without_replacement import LINKS, draw_from_range, scratch_groups
from .intrinsics import address_of, prefetch, scratch, shifted
from .jit import kernel
from .vectors import sum_eight

_LEVELS = META_WORDS - OFFSETS
_BLOCK = FAN * FAN  # The nodes that `sum_eight` adds up at once.


def _scratch(items: int, replace: bool, width: int) -> tuple[int, int, int]:
    groups = min(scratch_groups(2**31, 0 if replace else width), items // (FAN - 1) + 4 * _LEVELS)
    return items + items // (FAN - 1) + 2 * _BLOCK * _LEVELS, groups * FAN, groups * LINKS


@shared
def _copy_row(weights: Pointer, leaves: Pointer, items: int, high: float) -> bool:
    """Return whether every weight is good."""
    bad = False
    for j in range(items):
        leaves[j] = weights[j]
        bad |= bad_value(leaves[j], 0.0, high)
    return not bad


@kernel(lambda singles, doubles, out: (len(singles) + len(doubles)) // 8 + 8 * len(out), scratch=_scratch)
def choose_in_rows(
    singles: Floats32,
    doubles: Floats,
    items: int,
    high: float,
    replace: bool,
    stream: Ints,
    width: int,
    out: Mutable[Ints],
    nodes: Mutable[Floats],
    sums: Mutable[Floats],
    links: Mutable[Ints],
) -> int:
    """Draw as `sample_ranges` does from one tree over all rows, of `singles` or else `doubles`.

    Only the part of that tree above one row is ever built, so it stays in the cache.
    """
    rows = (len(singles) + len(doubles)) // items
    share = len(out) // rows
    nodes = shifted(nodes, -address_of(nodes) // 8 % FAN)  # So that each group fills one cache line.
    meta, groups = scratch(META_WORDS, np.int64), scratch(FAN, np.int64)
    for k in range(FAN):
        groups[k] = k
    for row in range(rows):
        start, stop = row * items, (row + 1) * items
        leaves = shifted(nodes, start % FAN)
        if len(singles):
            good = _copy_row(shifted(singles, start), leaves, items, high)
        else:
            good = _copy_row(shifted(doubles, start), leaves, items, high)
        if not good:
            return BAD_VALUE
        # Each level begins with a whole group. The sums at its two ends take in stale nodes, and are never
        # read: a draw from a range computes those anew.
        base, low, top = 0, start, stop - 1
        for level in range(_LEVELS):
            meta[OFFSETS + level] = base - (low - low % FAN)
            low, top = low >> FAN_BITS, top >> FAN_BITS
            if low == top:
                break
            blocks = (top - low) // FAN + 1
            above = base + blocks * _BLOCK
            for block in range(blocks):
                for k in range(0, _BLOCK, FAN):  # The next row arrives while this one is added up.
                    if len(singles):
                        prefetch(singles, stop + block * _BLOCK + k)
                    else:
                        prefetch(doubles, stop + block * _BLOCK + k)
                parents = shifted(nodes, above + low % FAN + block * FAN)
                sum_eight(shifted(nodes, base + block * _BLOCK), groups, parents, 0)
            base = above
        key, counter = stream[KEY], stream[COUNTER]
        for at in range(row * share, (row + 1) * share, width):
            draw_from_range(nodes, meta, sums, links, start, stop, replace, key, counter, out, at, width)
        for at in range(row * share, (row + 1) * share):
            if out[at] < 0:
                return TOO_FEW
            out[at] -= start
    return OK
