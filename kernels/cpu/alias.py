"""Draws from weights that do not change: whole, by row, or with exclusions. Each moves its `stream`."""

from __future__ import annotations

import numpy as np

from ..shared.alias import position_in_row, resolve, slot_and_coin
from ..shared.layout import BAD_INDEX, CAPACITY, COUNTER, FAN, KEY, NO_MASS, OK, TOO_FEW
from ..shared.tree import Pointer, bad_index
from ..shared.without_replacement import LINKS, draw_excluding, draw_from_range, scratch_groups
from . import pool
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch
from .jit import kernel, routine
from .walk import CHUNK, any_bad_index

Array = np.ndarray

Rows = tuple[Pointer, int, Pointer, int]  # The offsets, the number of rows, the chosen rows, and how many.
Tree = tuple[Pointer, Pointer, Pointer, Pointer]  # `nodes`, `meta`, and the scratch `sums` and `links`.


@routine
def sample_alias_all(table: Pointer, items: int, stream: Pointer, count: int, out: Pointer) -> None:
    """Draw from one alias table of `items` entries."""
    key, counter = stream[KEY], stream[COUNTER]
    slots, coins = scratch(CHUNK, np.int64), scratch(CHUNK, np.uint64)
    words = scratch(CHUNK, np.uint64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        # Three loops: the first and last are vectorised, and the reads between them all overlap.
        for j in range(size):
            slots[j], coins[j] = slot_and_coin(items, key, counter + start + j, 0)
        for j in range(size):
            words[j] = table[slots[j]]
        for j in range(size):
            out[start + j] = resolve(words[j], slots[j], coins[j])
    stream[COUNTER] = counter + count


@kernel
def _sample_alias(table: Array, stream: Array, out: Array) -> int:
    caller = begin_work(len(out) // 4)
    sample_alias_all(pointer(table), len(table), pointer(stream), len(out), pointer(out))
    end_work(caller)
    return OK


def sample_alias(table: Array, stream: Array, out: Array) -> int:
    if len(out) < pool.PARALLEL:
        return _sample_alias(table, stream, out)
    return pool.split(stream, len(out), lambda own, a, b: _sample_alias(table, own, out[a:b]))


@routine
def sample_rows_all(table: Pointer, rows: Rows, stream: Pointer, width: int, out: Pointer) -> int:
    """Draw `width` positions from the alias table of each chosen row; -1 where it has no mass."""
    offsets, limit, chosen, length = rows
    if any_bad_index(chosen, length, limit):
        return BAD_INDEX
    key, counter, count = stream[KEY], stream[COUNTER], length * width
    starts, sizes = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    slots, coins = scratch(CHUNK, np.int64), scratch(CHUNK, np.uint64)
    row = column = 0
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            if column == 0:
                prefetch(offsets, chosen[min(row + 32, length - 1)])
            starts[j] = offsets[chosen[row]]
            sizes[j] = offsets[chosen[row] + 1] - starts[j]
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


@kernel
def sample_rows(table: Array, offsets: Array, rows: Array, stream: Array, width: int, out: Array) -> int:
    caller = begin_work(len(out))
    chosen = pointer(offsets), len(offsets) - 1, pointer(rows), len(rows)
    fault = sample_rows_all(pointer(table), chosen, pointer(stream), width, pointer(out))
    end_work(caller)
    return fault


def _scratch(capacity: int, removals: int) -> tuple[Array, Array]:
    groups = scratch_groups(capacity, removals)
    return np.empty(groups * FAN), np.empty(groups * LINKS, np.int64)


@routine
def sample_ranges_all(
    tree: Tree, rows: Rows, replace: bool, one_shot: bool, stream: Pointer, width: int, out: Pointer
) -> int:
    """Draw `width` leaves from each chosen row's range of a tree, and -1 once it has no mass left.

    With `one_shot`, results count from the row's start and a -1 is the fault TOO_FEW.
    """
    nodes, meta, sums, links = tree
    offsets, limit, chosen, length = rows
    if any_bad_index(chosen, length, limit):
        return BAD_INDEX
    key, counter = stream[KEY], stream[COUNTER]
    for j in range(length):
        start, stop = offsets[chosen[j]], offsets[chosen[j] + 1]
        first = j * width
        draw_from_range(nodes, meta, sums, links, start, stop, replace, key, counter, out, first, width)
        for k in range(first, first + width if one_shot else first):
            if out[k] < 0:
                return TOO_FEW
            out[k] -= start
    stream[COUNTER] = counter + length * width
    return OK


@kernel
def _sample_ranges(
    nodes: Array,
    meta: Array,
    sums: Array,
    links: Array,
    offsets: Array,
    rows: Array,
    replace: bool,
    one_shot: bool,
    stream: Array,
    width: int,
    out: Array,
) -> int:
    caller = begin_work(len(out) * 8)
    tree = pointer(nodes), pointer(meta), pointer(sums), pointer(links)
    chosen = pointer(offsets), len(offsets) - 1, pointer(rows), len(rows)
    fault = sample_ranges_all(tree, chosen, replace, one_shot, pointer(stream), width, pointer(out))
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
    stream: Array,
    width: int,
    out: Array,
) -> int:
    sums, links = _scratch(capacity, 0 if replace else width)
    return _sample_ranges(nodes, meta, sums, links, offsets, rows, replace, one_shot, stream, width, out)


@routine
def sample_excluding_all(
    table: Pointer,
    tree: Tree,
    excluded: Pointer,
    listed: int,
    stream: Pointer,
    width: int,
    rows: int,
    out: Pointer,
) -> int:
    """Draw `rows` rows of `width` items, each without its `listed` entries of `excluded` (-1 pads)."""
    nodes, meta, sums, links = tree
    for j in range(rows * listed):
        if excluded[j] != -1 and bad_index(excluded[j], meta[CAPACITY]):
            return BAD_INDEX
    key, counter = stream[KEY], stream[COUNTER]
    for row in range(rows):
        if not draw_excluding(
            table, nodes, meta, sums, links, excluded, listed, key, counter, out, row, width
        ):
            return NO_MASS
    stream[COUNTER] = counter + rows * width
    return OK


@kernel
def _sample_excluding(
    table: Array,
    nodes: Array,
    meta: Array,
    sums: Array,
    links: Array,
    excluded: Array,
    listed: int,
    stream: Array,
    width: int,
    out: Array,
) -> int:
    caller = begin_work(len(out))
    tree = pointer(nodes), pointer(meta), pointer(sums), pointer(links)
    fault = sample_excluding_all(
        pointer(table),
        tree,
        pointer(excluded),
        listed,
        pointer(stream),
        width,
        len(out) // width,
        pointer(out),
    )
    end_work(caller)
    return fault


def sample_excluding(
    table: Array,
    nodes: Array,
    meta: Array,
    excluded: Array,
    listed: int,
    stream: Array,
    width: int,
    out: Array,
) -> int:
    sums, links = _scratch(len(table), listed)
    return _sample_excluding(table, nodes, meta, sums, links, excluded, listed, stream, width, out)
