"""Draws from weights without each row's positives. `kernels.shared.negatives` describes the arrays."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from ..shared import shared
from ..shared.alias import resolve, slot_and_coin
from ..shared.layout import BAD_INDEX, BAD_RANGE, CAPACITY, COUNTER, KEY, OK, TOO_FEW
from ..shared.negatives import (
    ATTEMPTS,
    BUCKET,
    OVERFLOWED,
    Rows,
    Sampler,
    bucket_for,
    buckets_of,
    chance_of,
    distinct_scratch,
    draw_by_gaps,
    holds,
    make_distinct,
)
from ..shared.signatures import Floats, Ints, Ints32, Mutable
from ..shared.sparse import EMPTY
from ..shared.tree import Pointer
from .intrinsics import I32, Builder, broadcast, place, prefetch, scratch, shifted
from .jit import intrinsic, kernel
from .walk import CHUNK, any_bad_index


@intrinsic
def _in_bucket(builder: Builder, buckets: Pointer, first: int, item: int) -> bool:
    """Whether an item is among the BUCKET cells from `first`: one vector compare."""
    items = broadcast(builder, builder.trunc(item, I32), BUCKET)
    cells = builder.load(place(builder, buckets, first, items.type), align=4)
    equal = builder.bitcast(builder.icmp_signed("==", cells, items), ir.IntType(BUCKET))
    return builder.icmp_unsigned("!=", equal, equal.type(0))


@kernel("columns")
def fill_buckets(offsets: Ints, columns: Ints32, cells: Mutable[Ints32]) -> None:
    """Hash each row's positives into the buckets' `cells`, all EMPTY. It runs on the host for any device."""
    for row in range(len(offsets) - 1):
        first, count = buckets_of(offsets, row)
        for position in range(offsets[row], offsets[row + 1]):
            bucket, used = bucket_for(first, count, columns[position]), 0
            for k in range(BUCKET):
                used += cells[bucket + k] != EMPTY
            cells[bucket + min(used, BUCKET - 1)] = columns[position] if used < BUCKET else OVERFLOWED


@shared
def _any_short(drawable: Pointer, chosen: Pointer, count: int, needed: int) -> bool:
    short = False
    for j in range(count):
        short |= drawable[chosen[j]] < needed
    return short


@kernel("out")
def sample_negatives(
    arrays: Sampler, chosen: Ints, stream: Mutable[Ints], width: int, needed: int, out: Mutable[Ints]
) -> int:
    """Draw `width` items for each of the `chosen` rows, which must each have `needed` to draw from.

    The results are those of `draw_negative`, with each attempt made for a chunk of draws at once.
    """
    table, rows, trees, drawable = arrays
    offsets, size, count = rows[0], trees[1][CAPACITY], len(chosen)
    key, counter = stream[KEY], stream[COUNTER]
    if any_bad_index(chosen, count, len(drawable)):
        return BAD_INDEX
    if _any_short(drawable, chosen, count, needed):
        return TOO_FEW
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
    stream[COUNTER] += len(out)
    return OK


@kernel("out", scratch=lambda needed: distinct_scratch(needed))
def distinct_negatives(
    arrays: Sampler,
    chosen: Ints,
    stream: Mutable[Ints],
    width: int,
    needed: int,
    out: Mutable[Ints],
    sums: Mutable[Floats],
    ends: Mutable[Ints],
    seen: Mutable[Ints],
) -> int:
    """`sample_negatives`, where every run of `needed` is distinct."""
    (table, rows, trees, _), key, counter = arrays, stream[KEY], stream[COUNTER]
    fault = sample_negatives(arrays, chosen, stream, width, needed, out)
    for first in range(0, 0 if fault else len(out), needed):
        row, run = chosen[first // width], shifted(out, first)
        make_distinct(table, rows, trees, (sums, ends, seen), row, key, counter + first, run, needed)
    return fault


@kernel("out")
def read_negatives(
    rows: Rows, weights: Floats, size: int, left: Floats, chosen: Ints, items: Ints, out: Mutable[Floats]
) -> int:
    """Read the chances of `items`, as many for each of the `chosen` rows. BAD_RANGE means a bad item."""
    if any_bad_index(chosen, len(chosen), len(left)):
        return BAD_INDEX
    if any_bad_index(items, len(items), size):
        return BAD_RANGE
    width = len(items) // max(len(chosen), 1)
    for k in range(len(chosen)):
        for j in range(k * width, (k + 1) * width):
            out[j] = chance_of(rows, weights, left, chosen[k], items[j])
    return OK
