"""Where things are in a tree's two arrays, and the codes that kernels take and return.

`nodes` (float64) holds the leaves, then each level of parents, then the root. Eight siblings make a
group, which fills one cache line. Two optional copies of the inner levels follow: running sums within
each group, and the least positive leaf below each node. `meta` (int64) holds the words named below.
"""

from __future__ import annotations

import numpy as np

FAN = 8
FAN_BITS = 3

CAPACITY = 0
DEPTH = 1  # Levels of groups. The root is level DEPTH.
OP = 2
PREFIX_GAP = 3  # Distance from an inner node to its running sum; 0 if those are not kept.
LEAST_GAP = 4  # Distance from an inner node to its least positive leaf; 0 if those are not kept.
NONZERO = 5  # Leaves above zero.
USED = 6  # Slots with a stamp.
TOP = 7  # The bits of the largest priority so far. They order as the floats do.
SERIAL = 8  # The stamp that was last given out.
CURSOR = 9  # A ring's next slot.
FILLED = 10  # A ring's written slots.
OFFSETS = 11  # Where each level starts in `nodes`.
META_WORDS = 24

SUM, MIN, MAX = 0, 1, 2

# What a kernel returns. After a fault it has changed nothing but its outputs.
OK, BAD_INDEX, BAD_VALUE, NO_MASS, TOO_FEW, BAD_RANGE = 0, 1, 2, 3, 4, 5


def plan_tree(capacity: int, op: int, prefixes: bool, least: bool) -> tuple[np.ndarray, int]:
    """Return the `meta` of an empty tree, and the length of its `nodes`."""
    offsets = [0]
    width = capacity
    while len(offsets) == 1 or width > 1:
        width = -(-width // FAN)
        offsets.append(offsets[-1] + width * FAN)
    length = offsets[-1] + FAN
    inner = length - offsets[1]
    meta = np.zeros(META_WORDS, np.int64)
    meta[[CAPACITY, DEPTH, OP]] = capacity, len(offsets) - 1, op
    meta[PREFIX_GAP] = inner * prefixes
    meta[LEAST_GAP] = inner * (1 + prefixes) * least
    meta[TOP] = np.float64(1).view(np.int64)
    meta[OFFSETS : OFFSETS + len(offsets)] = offsets
    return meta, length + inner * (prefixes + least)
