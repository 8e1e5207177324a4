"""The kernels as XLA's handlers run them, on one lane. A state that is both operand and result is one array.

Each docstring lists the operands after `settings`, and the results before the scratch.
"""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_RANGE, DEPTH, NO_MASS, OK
from ..shared.power import float_of
from ..shared.tree import Pointer, bad_value, root
from . import alias, priority, ring, tree
from .gather import LINE, copy_values
from .intrinsics import first, pointer_at, prefetch, scratch, shifted
from .journal import KEPT, RECORDS
from .ring import AT, COLUMN_WORDS, NARROW, SIZE, START, STEP, STRIDE
from .xla_frame import (
    BOUND,
    COLUMNS,
    ENTRIES,
    LIMIT,
    OPTION,
    Lane,
    field_in,
    field_out,
    give,
    handler_of,
    operand,
    result,
    scratch_of,
    take_indices,
    take_key,
    take_values,
)

_AT, _SIZE, _STRIDE, PLAN_WORDS = 0, 1, 5, 6  # In a column of `gather`'s plan.
_BLOCK = 32  # Rows that are prefetched together.


@handler_of
def write(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, indices, values -> nodes, meta."""
    count, (indices, values) = settings[ENTRIES], scratch_of(lane)
    take_indices(lane, 3, count, indices)
    take_values(lane, 4, count, values)
    high = values[count] = float_of(settings[BOUND])
    return tree.write(
        result(lane, 0, np.float64), result(lane, 1, np.int64), first(indices, count), values, 0.0, high
    )


@handler_of
def read(lane: Lane, settings: Pointer) -> int:
    """nodes, indices -> values."""
    count, (indices, values) = settings[ENTRIES], scratch_of(lane)
    take_indices(lane, 2, count, indices)
    fault = tree.read(operand(lane, 1, np.float64), settings[LIMIT], -1, first(indices, count), values)
    give(lane, values, count)
    return fault


@handler_of
def search(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, prefix sums -> indices. With OPTION, the total may have been rounded up to float32."""
    count, (indices, values) = settings[ENTRIES], scratch_of(lane)
    nodes, meta = operand(lane, 1, np.float64), operand(lane, 2, np.int64)
    take_values(lane, 3, count, values)
    total = values[count] = nodes[root(meta)]
    for j in range(count if settings[OPTION] else 0):
        if values[j] == np.float32(total):
            values[j] = min(values[j], total)
    fault = tree.search(nodes, meta, first(values, count), indices)
    give(lane, indices, count)
    return fault


@handler_of
def sample(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, key -> indices. OPTION is the number of strata."""
    count, indices, stream = settings[ENTRIES], scratch_of(lane)[0], scratch(2, np.int64)
    nodes, meta = operand(lane, 1, np.float64), operand(lane, 2, np.int64)
    take_key(lane, 3, stream)
    fault = tree.sample(nodes, meta, stream, settings[OPTION], first(indices, count))
    give(lane, indices, count)
    return fault


@handler_of
def sample_alias(lane: Lane, settings: Pointer) -> int:
    """table, key -> indices."""
    count, indices, stream = settings[ENTRIES], scratch_of(lane)[0], scratch(2, np.int64)
    take_key(lane, 2, stream)
    alias.sample_alias(first(operand(lane, 1, np.uint64), settings[LIMIT]), stream, first(indices, count))
    give(lane, indices, count)
    return OK


@handler_of
def append_items(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, stamps, rows, cursor, plan, fields, with OPTION priorities -> nodes, meta, stamps, rows.

    The plan is that of a `gather` of the same fields.
    """
    count, columns, given = settings[ENTRIES], settings[COLUMNS], settings[OPTION] != 0
    indices, values = scratch_of(lane)
    if given:
        take_values(lane, 7 + columns, count, values)
    values[count] = float_of(settings[BOUND])
    plan, own = operand(lane, 6, np.int64), shifted(indices, 2 * count + 1)
    for number in range(columns):
        source, column = shifted(plan, number * PLAN_WORDS), shifted(own, number * COLUMN_WORDS)
        size = column[SIZE] = column[STEP] = source[_SIZE]
        column[AT], column[STRIDE], column[NARROW] = source[_AT], source[_STRIDE], 0
        column[START] = field_in(lane, 7 + number, count * size)
    written, journal = scratch(1, np.int64), scratch(RECORDS, np.int64)
    written[0], journal[KEPT] = operand(lane, 5, np.int32)[0], 0
    nodes, meta, stamps = result(lane, 0, np.float64), result(lane, 1, np.int64), result(lane, 2, np.int32)
    rows, own, values = (
        result(lane, 3, np.uint8),
        first(own, columns * COLUMN_WORDS),
        first(values, count * given),
    )
    return ring.append_items(nodes, meta, stamps, rows, written, journal, rows, own, count, values)


@handler_of
def update_slots(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, stamps, indices, priorities, and with OPTION the stamps drawn -> nodes, meta."""
    count, (indices, values), has_drawn = settings[ENTRIES], scratch_of(lane), settings[OPTION] != 0
    take_indices(lane, 4, count, indices)
    take_values(lane, 5, count, values)
    values[count] = float_of(settings[BOUND])
    nodes, meta, stamps = result(lane, 0, np.float64), result(lane, 1, np.int64), operand(lane, 3, np.int32)
    drawn = operand(lane, 6, np.int32) if has_drawn else stamps
    return priority.update_slots(
        nodes, meta, stamps, first(indices, count), first(drawn, count * has_drawn), values
    )


@shared
def _gather(lane: Lane, rows: Pointer, plan: Pointer, columns: int, slots: Pointer, count: int) -> None:
    """Copy each field to a result of its own. A block of rows is prefetched whole, so that misses overlap."""
    for start in range(0, count, _BLOCK):
        chosen, size = shifted(slots, start), min(_BLOCK, count - start)
        for number in range(columns):
            column = shifted(plan, number * PLAN_WORDS)
            for j in range(size):
                at = column[_AT] + chosen[j] * column[_STRIDE]
                prefetch(rows, at)
                prefetch(rows, at + min(column[_SIZE] - 1, LINE))
        for number in range(columns):
            column = shifted(plan, number * PLAN_WORDS)
            out = pointer_at(field_out(lane, 3 + number, count * column[_SIZE]), np.uint8)
            source, target = shifted(rows, column[_AT]), shifted(out, start * column[_SIZE])
            copy_values(target, source, column[_STRIDE], chosen, size, column[_SIZE])


@handler_of
def draw_items(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, stamps, rows, key, beta, plan -> indices, weights, stamps, fields.

    OPTION is the number of strata. BOUND is the largest beta, and a larger one is BAD_RANGE. With nothing
    to draw, the indices, weights and stamps are zeros.
    """
    count, (indices, values), stream = settings[ENTRIES], scratch_of(lane), scratch(2, np.int64)
    nodes, meta, stamps = operand(lane, 1, np.float64), operand(lane, 2, np.int64), operand(lane, 3, np.int32)
    take_key(lane, 5, stream)
    take_values(lane, 6, 1, values)
    if bad_value(values[0], 0.0, float_of(settings[BOUND])):
        return BAD_RANGE
    weights, drawn = result(lane, 1, np.float32), result(lane, 2, np.int32)
    indices = first(indices, count)
    if meta[DEPTH]:
        fault = priority.draw_slots(
            nodes, meta, stamps, stream, settings[OPTION], values[0], indices, weights, drawn
        )
    else:
        fault = priority.draw_uniform(meta, stamps, stream, indices, weights, drawn)
    for j in range(count if fault == NO_MASS else 0):
        indices[j], weights[j], drawn[j] = 0, 0.0, 0
    give(lane, indices, count)
    _gather(lane, operand(lane, 4, np.uint8), operand(lane, 7, np.int64), settings[COLUMNS], indices, count)
    return OK
