"""Draws from weights without each row's positives. `kernels.shared.negatives` describes the arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..shared import shared
from ..shared.alias import resolve, slot_and_coin
from ..shared.layout import BAD_INDEX, BAD_RANGE, CAPACITY, COUNTER, KEY, OK, TOO_FEW
from ..shared.negatives import (
    ATTEMPTS,
    BUCKET,
    OVERFLOWED,
    bucket_for,
    buckets_of,
    chance_of,
    distinct_scratch,
    draw_by_gaps,
    holds,
    make_distinct,
)
from ..shared.sparse import EMPTY
from ..shared.tree import Pointer
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import CHUNK, any_bad_index

Array = np.ndarray


@intrinsic
def _in_bucket(_typing: Any, buckets: Any, _first: Any, _item: Any) -> Any:
    """Whether an item is among the BUCKET cells from `first`: one vector compare."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        vector = ir.VectorType(word, BUCKET)
        cells = builder.load(
            builder.bitcast(builder.gep(arguments[0], [arguments[1]]), vector.as_pointer()), align=4
        )
        item = builder.insert_element(vector(ir.Undefined), builder.trunc(arguments[2], word), word(0))
        equal = builder.icmp_signed("==", cells, builder.shuffle_vector(item, item, vector(None)))
        return builder.icmp_unsigned("!=", builder.bitcast(equal, ir.IntType(BUCKET)), ir.IntType(BUCKET)(0))

    return types.boolean(buckets, types.int64, types.int64), generate


@kernel
def fill_buckets(offsets: Array, columns: Array, buckets: Array) -> None:
    """Hash each row's positives into `buckets`, which are all EMPTY. It runs on the host for any device."""
    caller = begin_work(len(columns))
    cells = pointer(buckets)
    for row in range(len(offsets) - 1):
        first, count = buckets_of(pointer(offsets), row)
        for position in range(offsets[row], offsets[row + 1]):
            bucket, used = bucket_for(first, count, columns[position]), 0
            for k in range(BUCKET):
                used += cells[bucket + k] != EMPTY
            cells[bucket + min(used, BUCKET - 1)] = columns[position] if used < BUCKET else OVERFLOWED
    end_work(caller)


@shared
def _any_short(drawable: Pointer, chosen: Pointer, count: int, needed: int) -> bool:
    short = False
    for j in range(count):
        short |= drawable[chosen[j]] < needed
    return short


@routine
def draw_negatives(
    table: Pointer,
    rows: tuple,
    trees: tuple,
    chosen: Pointer,
    count: int,
    width: int,
    key: int,
    counter: int,
    out: Pointer,
) -> None:
    """Give the results of `draw_negative`, with each attempt made for a chunk of draws at once."""
    offsets, size = rows[0], trees[1][CAPACITY]
    # For each draw that is still open: its place in `out`, its row, and that row's buckets.
    places, owners = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    firsts, counts = scratch(CHUNK, np.int64), scratch(CHUNK, np.int64)
    items, coins = scratch(CHUNK, np.int64), scratch(CHUNK, np.uint64)
    entries, cells = scratch(CHUNK, np.uint64), scratch(CHUNK, np.int64)
    for start in range(0, count * width, CHUNK):
        waiting = min(CHUNK, count * width - start)
        for k in range(start // width, (start + waiting - 1) // width + 1):
            prefetch(offsets, chosen[min(k + 32, count - 1)])
            first, buckets = buckets_of(offsets, chosen[k])
            for j in range(max(k * width - start, 0), min((k + 1) * width - start, waiting)):
                places[j], owners[j], firsts[j], counts[j] = start + j, chosen[k], first, buckets
        attempt = 0
        while waiting and attempt < ATTEMPTS:
            for j in range(waiting):
                items[j], coins[j] = slot_and_coin(size, key, counter + places[j], attempt)
            for j in range(waiting):
                entries[j] = table[items[j]]
            for j in range(waiting):
                items[j] = resolve(entries[j], items[j], coins[j])
                cells[j] = bucket_for(firsts[j], counts[j], items[j])
            for j in range(waiting):
                prefetch(rows[2], cells[j])
                out[places[j]] = items[j]
            kept = 0
            for j in range(waiting):
                positive = _in_bucket(rows[2], cells[j], items[j])
                if rows[2][cells[j] + BUCKET - 1] == OVERFLOWED:
                    positive = holds(rows, owners[j], cells[j], items[j])
                cells[kept] = j
                kept += positive
            for k in range(kept):
                j = cells[k]
                places[k], owners[k], firsts[k], counts[k] = places[j], owners[j], firsts[j], counts[j]
            waiting, attempt = kept, attempt + 1
        for j in range(waiting):
            out[places[j]] = draw_by_gaps(rows, trees, owners[j], key, counter + places[j], ATTEMPTS)


@kernel
def _sample_negatives(
    table: Array,
    offsets: Array,
    columns: Array,
    buckets: Array,
    nodes: Array,
    meta: Array,
    gaps: Array,
    gap_meta: Array,
    drawable: Array,
    chosen: Array,
    stream: Array,
    width: int,
    needed: int,
    out: Array,
) -> int:
    if any_bad_index(pointer(chosen), len(chosen), len(drawable)):
        return BAD_INDEX
    if _any_short(pointer(drawable), pointer(chosen), len(chosen), needed):
        return TOO_FEW
    caller = begin_work(len(out))
    rows = pointer(offsets), pointer(columns), pointer(buckets)
    trees = pointer(nodes), pointer(meta), pointer(gaps), pointer(gap_meta)
    key, counter = stream[KEY], stream[COUNTER]
    draw_negatives(
        pointer(table), rows, trees, pointer(chosen), len(chosen), width, key, counter, pointer(out)
    )
    stream[COUNTER] += len(out)
    end_work(caller)
    return OK


@kernel
def _make_distinct(arrays: tuple, chosen: Array, stream: Array, needed: int, out: Array, own: tuple) -> None:
    """Finish the draws that `_sample_negatives` has just made. It is apart, so only its users compile it."""
    table, offsets, columns, buckets, nodes, meta, gaps, gap_meta, _ = arrays
    caller = begin_work(len(out))
    rows = pointer(offsets), pointer(columns), pointer(buckets)
    trees = pointer(nodes), pointer(meta), pointer(gaps), pointer(gap_meta)
    room = pointer(own[0]), pointer(own[1]), pointer(own[2])
    key, counter, width = stream[KEY], stream[COUNTER] - len(out), len(out) // len(chosen)
    for first in range(0, len(out), needed):
        row, run = chosen[first // width], shifted(pointer(out), first)
        make_distinct(pointer(table), rows, trees, room, row, key, counter + first, run, needed)
    end_work(caller)


def sample_negatives(
    arrays: tuple[Array, ...], chosen: Array, stream: Array, width: int, needed: int, out: Array
) -> int:
    """Draw `width` items for each of the `chosen` rows. Every run of `needed` of them is distinct.

    `arrays` is the alias table, `rows`, `trees`, and how many items each row can draw.
    """
    if needed < 2 or not len(out):
        return _sample_negatives(*arrays, chosen, stream, width, needed, out)
    sums, ends, seen = distinct_scratch(needed)
    own = np.empty(sums), np.empty(ends, np.int64), np.empty(seen, np.int64)
    fault = _sample_negatives(*arrays, chosen, stream, width, needed, out)
    if not fault:
        _make_distinct(arrays, chosen, stream, needed, out, own)
    return fault


@kernel
def read_negatives(
    offsets: Array,
    columns: Array,
    buckets: Array,
    weights: Array,
    size: int,
    left: Array,
    chosen: Array,
    items: Array,
    out: Array,
) -> int:
    """Read the chances of `items`, as many for each of the `chosen` rows. BAD_RANGE means a bad item."""
    if any_bad_index(pointer(chosen), len(chosen), len(left)):
        return BAD_INDEX
    if any_bad_index(pointer(items), len(items), size):
        return BAD_RANGE
    caller = begin_work(len(out))
    rows, width = (pointer(offsets), pointer(columns), pointer(buckets)), len(items) // max(len(chosen), 1)
    for k in range(len(chosen)):
        for j in range(k * width, (k + 1) * width):
            out[j] = chance_of(rows, pointer(weights), pointer(left), chosen[k], items[j])
    end_work(caller)
    return OK
