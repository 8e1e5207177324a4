"""Draws from weights without each row's positives. After a rejection the results are zeros."""

from __future__ import annotations

from ...shared import shared
from ...shared.layout import BAD_RANGE, TOO_FEW
from ...shared.negatives import Rows, Sampler, chance_of, draw_negative, make_distinct
from ...shared.signatures import Floats, Ints
from ...shared.tree import bad_index
from .common import Call, Draws, check_indices, own, reject, shifted, thread, threads, twin


@shared
def _check_rows(drawable: Ints, chosen: Ints, needed: int, call: Call) -> None:
    check_indices(chosen, len(drawable), call)
    for k in range(thread(), len(chosen), threads()):
        if not bad_index(chosen[k], len(drawable)) and drawable[chosen[k]] < needed:
            reject(call, TOO_FEW, k, needed, drawable[chosen[k]])


@shared
def _can_draw(drawable: Ints, row: int, needed: int) -> bool:
    return not bad_index(row, len(drawable)) and drawable[row] >= needed


@twin
def sample_negatives(
    arrays: Sampler, chosen: Ints, stream: Draws, width: int, needed: int, out: Ints, call: Call
) -> None:
    (table, rows, trees, drawable), (key, counter) = arrays, stream
    _check_rows(drawable, chosen, needed, call)
    for j in range(thread(), len(out), threads()):
        row = chosen[j // width]
        out[j] = (
            draw_negative(table, rows, trees, row, key, counter + j, 0)
            if _can_draw(drawable, row, needed)
            else 0
        )


@twin
def distinct_negatives(
    arrays: Sampler,
    chosen: Ints,
    stream: Draws,
    width: int,
    needed: int,
    out: Ints,
    sums: Floats,
    ends: Ints,
    seen: Ints,
    call: Call,
) -> None:
    (table, rows, trees, drawable), (key, counter), scratch = (
        arrays,
        stream,
        (own(sums), own(ends), own(seen)),
    )
    _check_rows(drawable, chosen, needed, call)
    for first in range(thread() * needed, len(out), threads() * needed):
        row = chosen[first // width]
        good = _can_draw(drawable, row, needed)
        for j in range(first, first + needed):
            out[j] = draw_negative(table, rows, trees, row, key, counter + j, 0) if good else 0
        if good:
            make_distinct(table, rows, trees, scratch, row, key, counter + first, shifted(out, first), needed)


@twin
def read_negatives(
    rows: Rows, weights: Floats, size: int, left: Floats, chosen: Ints, items: Ints, out: Floats, call: Call
) -> None:
    check_indices(chosen, len(left), call)
    width = len(items) // max(len(chosen), 1)
    for j in range(thread(), len(out), threads()):
        row, out[j] = chosen[j // width], 0.0
        if bad_index(items[j], size):
            reject(call, BAD_RANGE, j, items[j], size)
        elif not bad_index(row, len(left)):
            out[j] = chance_of(rows, weights, left, row, items[j])
