"""An undo log, by which the next process takes back what a killed one left half written.

`journal` is int64: the words in use, whether it is kept at all, and then records. A record is the bytes
that were there, padded to whole words, and then their array's number, their offset and their count.
"""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.tree import Pointer
from .intrinsics import address_of, copy_bytes, in_order, pointer_at, shifted
from .jit import routine

LENGTH, IS_KEPT, RECORDS = 0, 1, 2
TRAILER = 3

# The numbers of the arrays. They are stored in a buffer's folder, and so can never change.
ARRAYS = ("rows", "written", "stamps", "nodes", "marks", "waiting", "finals")
ROWS, WRITTEN, STAMPS, NODES, MARKS, WAITING, FINALS = range(len(ARRAYS))


@routine
def _record(journal: Pointer, array: int, start: int, offset: int, size: int) -> None:
    record = shifted(journal, RECORDS + journal[LENGTH])
    copy_bytes(record, pointer_at(start + offset, np.int64), size)
    words = (size + 7) >> 3
    record[words], record[words + 1], record[words + 2] = array, offset, size
    in_order()
    journal[LENGTH] += words + TRAILER
    in_order()


@shared
def keep(journal: Pointer, array: int, start: Pointer, offset: int, size: int) -> None:
    """Log `size` bytes from `offset` of the array at `start`, which are about to change."""
    if journal[IS_KEPT]:
        _record(journal, array, address_of(start), offset, size)


@shared
def commit(journal: Pointer) -> None:
    """Say that the changes so far are whole."""
    if journal[IS_KEPT]:
        in_order()
        journal[LENGTH] = 0
        in_order()
