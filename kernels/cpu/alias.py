"""Draws from weights that do not change: whole, by row, or with exclusions."""

from __future__ import annotations

import numpy as np

from ..shared.alias import position_in_row, resolve, slot_and_coin
from ..shared.layout import BAD_INDEX, CAPACITY, FAN, NO_MASS, OK, TOO_FEW
from ..shared.tree import bad_index
from ..shared.without_replacement import LINKS, draw_excluding, draw_from_range, scratch_groups
from . import pool
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel
from .walk import CHUNK, any_bad_index

Array = np.ndarray


@kernel
def _sample_alias(table: Array, key: int, counter: int, out: Array) -> int:
    entries = pointer(table)
    caller = begin_work(len(out) // 4)
    slots, coins = scratch(CHUNK, np.int64), scratch(CHUNK, np.uint64)
    words = scratch(CHUNK, np.uint64)
    for start in range(0, len(out), CHUNK):
        size = min(CHUNK, len(out) - start)
        result = shifted(pointer(out), start)
        # Three loops: the first and last are vectorised, and the reads between them all overlap.
        for j in range(size):
            slots[j], coins[j] = slot_and_coin(len(table), key, counter + start + j, 0)
        for j in range(size):
            words[j] = entries[slots[j]]
        for j in range(size):
            result[j] = resolve(words[j], slots[j], coins[j])
    end_work(caller)
    return OK


def sample_alias(table: Array, key: int, counter: int, out: Array) -> int:
    if len(out) < pool.PARALLEL:
        return _sample_alias(table, key, counter, out)
    return pool.split(len(out), lambda a, b: _sample_alias(table, key, counter + a, out[a:b]))


@kernel
def sample_rows(
    table: Array, offsets: Array, rows: Array, key: int, counter: int, width: int, out: Array
) -> int:
    """Draw `width` positions from the alias table of each of `rows`; -1 where it has no mass."""
    entries, bounds, chosen = pointer(table), pointer(offsets), pointer(rows)
    if any_bad_index(chosen, len(rows), len(offsets) - 1):
        return BAD_INDEX
    caller = begin_work(len(out))
    starts, sizes = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    slots, coins = scratch(CHUNK, np.int64), scratch(CHUNK, np.uint64)
    row = column = 0
    for start in range(0, len(out), CHUNK):
        size = min(CHUNK, len(out) - start)
        for j in range(size):
            if column == 0:
                prefetch(bounds, chosen[min(row + 32, len(rows) - 1)])
            starts[j] = bounds[chosen[row]]
            sizes[j] = bounds[chosen[row] + 1] - starts[j]
            column += 1
            if column == width:
                row, column = row + 1, 0
        for j in range(size):
            slots[j], coins[j] = slot_and_coin(sizes[j], key, counter + start + j, 0)
        for j in range(size):
            prefetch(entries, starts[j] + slots[j])
        for j in range(size):
            out[start + j] = (
                position_in_row(entries[starts[j] + slots[j]], starts[j], slots[j], coins[j])
                if sizes[j]
                else -1
            )
    end_work(caller)
    return OK


def _scratch(capacity: int, removals: int) -> tuple[Array, Array]:
    groups = scratch_groups(capacity, removals)
    return np.empty(groups * FAN), np.empty(groups * LINKS, np.int64)


@kernel
def _sample_ranges(
    nodes: Array,
    meta: Array,
    offsets: Array,
    rows: Array,
    replace: bool,
    one_shot: bool,
    key: int,
    counter: int,
    width: int,
    out: Array,
    sums: Array,
    links: Array,
) -> int:
    if any_bad_index(pointer(rows), len(rows), len(offsets) - 1):
        return BAD_INDEX
    caller = begin_work(len(out) * 8)
    tree, words, result = pointer(nodes), pointer(meta), pointer(out)
    fault = OK
    for j in range(len(rows)):
        start, stop = offsets[rows[j]], offsets[rows[j] + 1]
        first = j * width
        draw_from_range(
            tree,
            words,
            pointer(sums),
            pointer(links),
            start,
            stop,
            replace,
            key,
            counter,
            result,
            first,
            width,
        )
        for k in range(first, first + width if one_shot else first):
            fault = TOO_FEW if result[k] < 0 else fault
            result[k] -= start
    end_work(caller)
    return fault


def sample_ranges(
    nodes: Array,
    meta: Array,
    capacity: int,
    offsets: Array,
    rows: Array,
    replace: bool,
    one_shot: bool,
    key: int,
    counter: int,
    width: int,
    out: Array,
) -> int:
    """Draw `width` leaves from each row's range of a tree, and -1 once it has no mass left.

    With `one_shot`, results count from the row's start and a -1 is the fault TOO_FEW.
    """
    sums, links = _scratch(capacity, 0 if replace else width)
    return _sample_ranges(
        nodes, meta, offsets, rows, replace, one_shot, key, counter, width, out, sums, links
    )


@kernel
def _sample_excluding(
    table: Array,
    nodes: Array,
    meta: Array,
    excluded: Array,
    listed: int,
    key: int,
    counter: int,
    width: int,
    out: Array,
    sums: Array,
    links: Array,
) -> int:
    for j in range(len(excluded)):
        if bad_index(excluded[j] + 1, meta[CAPACITY] + 1):
            return BAD_INDEX
    caller = begin_work(len(out))
    entries, tree, words, lists = pointer(table), pointer(nodes), pointer(meta), pointer(excluded)
    fault = OK
    for row in range(len(out) // width):
        if not draw_excluding(
            entries,
            tree,
            words,
            pointer(sums),
            pointer(links),
            lists,
            listed,
            key,
            counter,
            pointer(out),
            row,
            width,
        ):
            fault = NO_MASS
            break
    end_work(caller)
    return fault


def sample_excluding(
    table: Array,
    nodes: Array,
    meta: Array,
    excluded: Array,
    listed: int,
    key: int,
    counter: int,
    width: int,
    out: Array,
) -> int:
    """Draw rows of `width` > 0 items, each without its `listed` entries of `excluded` (-1 pads)."""
    sums, links = _scratch(len(table), listed)
    return _sample_excluding(table, nodes, meta, excluded, listed, key, counter, width, out, sums, links)
