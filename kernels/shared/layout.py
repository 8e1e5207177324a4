"""Where things are in a tree's two arrays, and the codes that kernels take and return.

`nodes` (float64) holds the leaves, then each level of parents, then the root. Eight siblings make a
group, which fills one cache line. Two optional copies of the inner levels follow: running sums within
each group, and the least positive leaf below each node. `meta` (int64) holds the words named below.
"""

from __future__ import annotations

import numpy as np

FAN = 8
FAN_BITS = 3

# The words of a slot policy. The first four are stored in a buffer's folder, and so can never move.
TOP = 0  # The bits of the largest priority so far. They order as the floats do.
SERIAL = 1  # The stamp that was last given out.
ALPHA = 2  # This and the next two are the bits of floats.
EPS = 3
HIGH = 4  # The largest priority allowed.
USED = 5  # Slots with a stamp.
# The words of a tree.
CAPACITY = 6
DEPTH = 7  # Levels of groups. The root is level DEPTH. It is 0 for a policy that keeps no tree.
OP = 8
PREFIX_GAP = 9  # Distance from an inner node to its running sum; 0 if those are not kept.
LEAST_GAP = 10  # Distance from an inner node to its least positive leaf; 0 if those are not kept.
NONZERO = 11  # Leaves above zero.
OFFSETS = 12  # Where each level starts in `nodes`.
META_WORDS = 24

SUM, MIN, MAX = 0, 1, 2

# The two int64 of a random `stream`, which is on the host for either device. A draw adds one to COUNTER.
KEY, COUNTER = 0, 1
DRAWN_BEFORE = 2  # A thread that makes a part of a call's draws has a stream with this third word.

# What a kernel returns. After a fault it has changed nothing but its outputs.
OK, BAD_INDEX, BAD_VALUE, NO_MASS, TOO_FEW, BAD_RANGE, BAD_CAST = 0, 1, 2, 3, 4, 5, 6
BAD_END, BAD_JOIN = 7, 8  # An episode ends with no `final`; a step is not the `final` before it.
FAULT_BITS = 4  # Above these, BAD_JOIN has the number of the step times the columns, plus that of the column.
RAISED = -(2**63) + 1  # In place of the result of a CPU kernel that raised, which none should.


def lay_out_tree(capacity: int, op: int, prefixes: bool, least: bool) -> tuple[np.ndarray, int]:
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
    meta[OFFSETS : OFFSETS + len(offsets)] = offsets
    return meta, length + inner * (prefixes + least)
