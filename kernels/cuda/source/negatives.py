"""Draws from weights without each row's positives. After a rejection the results are zeros."""

from __future__ import annotations

from ...shared.layout import BAD_INDEX, BAD_RANGE, TOO_FEW
from ...shared.negatives import chance_of, distinct_scratch, draw_negative, make_distinct
from ...shared.signatures import Floats, Ints, Ints32, Words
from ...shared.tree import bad_index
from .common import kernel, reject, shifted, thread, threads


@kernel
def sample_negatives(
    table: Words,
    offsets: Ints,
    columns: Ints32,
    buckets: Ints32,
    nodes: Floats,
    meta: Ints,
    gaps: Floats,
    gap_meta: Ints,
    drawable: Ints,
    row_count: int,
    chosen: Ints,
    count: int,
    key: int,
    counter: int,
    width: int,
    needed: int,
    out: Ints,
    all_sums: Floats,
    all_ends: Ints,
    all_seen: Ints,
    workers: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Each of the first `workers` threads draws runs of `needed` distinct items, with scratch of its own."""
    for k in range(thread(), count, threads()):
        if bad_index(chosen[k], row_count):
            reject((status, report, ticket), BAD_INDEX, k, chosen[k], row_count)
        elif drawable[chosen[k]] < needed:
            reject((status, report, ticket), TOO_FEW, k, needed, drawable[chosen[k]])
    rows, trees = (offsets, columns, buckets), (nodes, meta, gaps, gap_meta)
    sums, ends, seen = distinct_scratch(needed)
    own = (
        shifted(all_sums, thread() * sums),
        shifted(all_ends, thread() * ends),
        shifted(all_seen, thread() * seen),
    )
    for first in range(
        thread() * needed, count * width if thread() < workers else 0, max(workers * needed, 1)
    ):
        row = chosen[first // width]
        good = not bad_index(row, row_count) and drawable[row] >= needed
        for j in range(first, first + needed):
            out[j] = draw_negative(table, rows, trees, row, key, counter + j, 0) if good else 0
        if good and needed > 1:
            make_distinct(table, rows, trees, own, row, key, counter + first, shifted(out, first), needed)


@kernel
def read_negatives(
    offsets: Ints,
    columns: Ints32,
    buckets: Ints32,
    weights: Floats,
    size: int,
    left: Floats,
    row_count: int,
    chosen: Ints,
    count: int,
    items: Ints,
    width: int,
    out: Floats,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    for k in range(thread(), count, threads()):
        if bad_index(chosen[k], row_count):
            reject((status, report, ticket), BAD_INDEX, k, chosen[k], row_count)
    for j in range(thread(), count * width, threads()):
        row, out[j] = chosen[j // width], 0.0
        if bad_index(items[j], size):
            reject((status, report, ticket), BAD_RANGE, j, items[j], size)
        elif not bad_index(row, row_count):
            out[j] = chance_of((offsets, columns, buckets), weights, left, row, items[j])
