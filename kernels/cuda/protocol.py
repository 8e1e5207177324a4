"""The numbers that the launching code and the kernels agree on."""

from ..shared import shared

MAX_THREADS = 512  # In a block. The kernels are compiled to fit.
ARRAYS = 12  # How many arrays of values one launch can be given.

# `status` is on the device.
REJECTED = (
    0  # The last rejected call's ticket, or 0 once the host has raised it. Until then no kernel writes.
)
LEAST = 1  # The bits of the least mass in a batch. They order as the floats do.
STATUS_WORDS = 2

# `report` is in pinned host memory, and describes the first rejected call since the host cleared it.
# LIMIT is the bound that VALUE broke; floats are given as their bits.
TICKET, CODE, POSITION, VALUE, LIMIT = 0, 1, 2, 3, 4
REPORT_WORDS = 5  # For BAD_CAST, LIMIT is the number of the field.

# The parts of a dtype's code. Its digits are an integer's bits but the sign, or those of a float's fraction.
SIZE_MASK, IS_FLOAT, BY_FLOAT32, DIGITS_SHIFT = 15, 16, 32, 6

# What the write kernel does with each entry.
SET, ADD, REMOVE, UPDATE = 0, 1, 2, 3

# Where it finds an entry's slot: in `indices`; from the ring's cursor on, with `written` as `indices`; or in
# `indices` as a list of `record_step`'s changes.
LISTED, AT_CURSOR, CHANGED = 0, 1, 2

# Its phases. REFRESH + n recomputes the parents of level n, and one more phase follows the root's.
CHECK, CLAIM, STORE, REFRESH = 0, 1, 2, 3
EVERY_PHASE = 64


@shared
def pieces_of(replace: bool, width: int) -> int:
    """Return how many threads share a row. Sixteen independent draws repay one for opening its range."""
    return max(1, width // 16) if replace else 1
