"""Draws from weights that do not change: whole, by row, or with exclusions. Each moves its `stream`."""

from __future__ import annotations

import numpy as np

from ..shared.alias import position_in_row, resolve, slot_and_coin
from ..shared.layout import BAD_INDEX, CAPACITY, COUNTER, FAN, KEY, NO_MASS, OK, TOO_FEW
from ..shared.signatures import Floats, Ints, Mutable, Words
from ..shared.tree import bad_index
from ..shared.without_replacement import LINKS, draw_excluding, draw_from_range, scratch_groups
from .intrinsics import prefetch, scratch
from .jit import kernel
from .walk import CHUNK, any_bad_index


@kernel(lambda out: len(out) // 4, parts=["out"])
def sample_alias(table: Words, stream: Mutable[Ints], out: Mutable[Ints]) -> int:
    """Draw from one alias table."""
    key, counter, count = stream[KEY], stream[COUNTER], len(out)
    slots, coins = scratch(CHUNK, np.int64), scratch(CHUNK, np.uint64)
    words = scratch(CHUNK, np.uint64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        # Three loops: the first and last are vectorised, and the reads between them all overlap.
        for j in range(size):
            slots[j], coins[j] = slot_and_coin(len(table), key, counter + start + j, 0)
        for j in range(size):
            words[j] = table[slots[j]]
        for j in range(size):
            out[start + j] = resolve(words[j], slots[j], coins[j])
    stream[COUNTER] = counter + count
    return OK


@kernel("out")
def sample_rows(
    table: Words, offsets: Ints, rows: Ints, stream: Mutable[Ints], width: int, out: Mutable[Ints]
) -> int:
    """Draw `width` positions from the alias table of each of `rows`; -1 where it has no mass."""
    if any_bad_index(rows, len(rows), len(offsets) - 1):
        return BAD_INDEX
    key, counter, count = stream[KEY], stream[COUNTER], len(rows) * width
    starts, sizes = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    slots, coins = scratch(CHUNK, np.int64), scratch(CHUNK, np.uint64)
    row = column = 0
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            if column == 0:
                prefetch(offsets, rows[min(row + 32, len(rows) - 1)])
            starts[j] = offsets[rows[row]]
            sizes[j] = offsets[rows[row] + 1] - starts[j]
            column += 1
            if column == width:
                row, column = row + 1, 0
        for j in range(size):
            slots[j], coins[j] = slot_and_coin(sizes[j], key, counter + start + j, 0)
        for j in range(size):
            prefetch(table, starts[j] + slots[j])
        for j in range(size):
            out[start + j] = (
                position_in_row(table[starts[j] + slots[j]], starts[j], slots[j], coins[j])
                if sizes[j]
                else -1
            )
    stream[COUNTER] = counter + count
    return OK


def _scratch(capacity: int, removals: int) -> tuple[int, int]:
    groups = scratch_groups(capacity, removals)
    return groups * FAN, groups * LINKS


@kernel(
    lambda out: 8 * len(out),
    scratch=lambda capacity, replace, width: _scratch(capacity, 0 if replace else width),
)
def sample_ranges(
    nodes: Floats,
    meta: Ints,
    capacity: int,
    offsets: Ints,
    rows: Ints,
    replace: bool,
    one_shot: bool,
    stream: Mutable[Ints],
    width: int,
    out: Mutable[Ints],
    sums: Mutable[Floats],
    links: Mutable[Ints],
) -> int:
    """Draw `width` leaves from the range of a tree of each of `rows`, and -1 once it has no mass left.

    With `one_shot`, results count from the row's start and a -1 is the fault TOO_FEW.
    """
    if any_bad_index(rows, len(rows), len(offsets) - 1):
        return BAD_INDEX
    key, counter = stream[KEY], stream[COUNTER]
    for j in range(len(rows)):
        start, stop = offsets[rows[j]], offsets[rows[j] + 1]
        first = j * width
        draw_from_range(nodes, meta, sums, links, start, stop, replace, key, counter, out, first, width)
        for k in range(first, first + width if one_shot else first):
            if out[k] < 0:
                return TOO_FEW
            out[k] -= start
    stream[COUNTER] = counter + len(rows) * width
    return OK


@kernel("out", scratch=lambda table, listed: _scratch(table.size, listed))
def sample_excluding(
    table: Words,
    nodes: Floats,
    meta: Ints,
    excluded: Ints,
    listed: int,
    stream: Mutable[Ints],
    width: int,
    out: Mutable[Ints],
    sums: Mutable[Floats],
    links: Mutable[Ints],
) -> int:
    """Draw rows of `width` items, each without its `listed` entries of `excluded` (-1 pads)."""
    for j in range(len(excluded)):
        if excluded[j] != -1 and bad_index(excluded[j], meta[CAPACITY]):
            return BAD_INDEX
    key, counter = stream[KEY], stream[COUNTER]
    for row in range(len(out) // width):
        if not draw_excluding(
            table, nodes, meta, sums, links, excluded, listed, key, counter, out, row, width
        ):
            return NO_MASS
    stream[COUNTER] = counter + len(out)
    return OK
