"""The kernels as XLA's handlers run them, on one lane. A state that is both operand and result is one array.

Each docstring lists the operands after `settings`, and the results before the scratch.
"""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_RANGE, DEPTH, NO_MASS, OK
from ..shared.power import float_of
from ..shared.tree import Pointer, bad_value, root
from .alias import sample_alias_all
from .intrinsics import scratch
from .priority import draw_evenly, draw_weighted, enter_all, update_all
from .tree import read_all, sample_all, search_all, write_all
from .xla_frame import (
    BOUND,
    ENTRIES,
    LIMIT,
    OPTION,
    Lane,
    give,
    operand,
    result,
    scratch_of,
    take_indices,
    take_key,
    take_values,
)


@shared
def write(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, indices, values -> nodes, meta."""
    count, (indices, values) = settings[ENTRIES], scratch_of(lane)
    take_indices(lane, 3, count, indices)
    take_values(lane, 4, count, values)
    high = values[count] = float_of(settings[BOUND])
    return write_all(
        result(lane, 0, np.float64), result(lane, 1, np.int64), indices, count, values, 0.0, high
    )


@shared
def read(lane: Lane, settings: Pointer) -> int:
    """nodes, indices -> values."""
    count, (indices, values) = settings[ENTRIES], scratch_of(lane)
    take_indices(lane, 2, count, indices)
    fault = read_all(operand(lane, 1, np.float64), settings[LIMIT], np.int64(-1), indices, count, values)
    give(lane, values, count)
    return fault


@shared
def search(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, prefix sums -> indices. With OPTION, the total may have been rounded up to float32."""
    count, (indices, values) = settings[ENTRIES], scratch_of(lane)
    nodes, meta = operand(lane, 1, np.float64), operand(lane, 2, np.int64)
    take_values(lane, 3, count, values)
    total = values[count] = nodes[root(meta)]
    for j in range(count if settings[OPTION] else 0):
        if values[j] == np.float32(total):
            values[j] = min(values[j], total)
    fault = search_all(nodes, meta, values, count, indices)
    give(lane, indices, count)
    return fault


@shared
def sample(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, key -> indices. OPTION is the number of strata."""
    count, indices, stream = settings[ENTRIES], scratch_of(lane)[0], scratch(2, np.int64)
    nodes, meta = operand(lane, 1, np.float64), operand(lane, 2, np.int64)
    take_key(lane, 3, stream)
    fault = sample_all(nodes, meta, stream, np.int64(0), settings[OPTION], count, indices)
    give(lane, indices, count)
    return fault


@shared
def sample_alias(lane: Lane, settings: Pointer) -> int:
    """table, key -> indices."""
    count, indices, stream = settings[ENTRIES], scratch_of(lane)[0], scratch(2, np.int64)
    take_key(lane, 2, stream)
    sample_alias_all(operand(lane, 1, np.uint64), settings[LIMIT], stream, count, indices)
    give(lane, indices, count)
    return OK


@shared
def add_slots(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, stamps, indices, and with OPTION priorities -> nodes, meta, stamps."""
    count, (indices, values), given = settings[ENTRIES], scratch_of(lane), settings[OPTION] != 0
    take_indices(lane, 4, count, indices)
    if given:
        take_values(lane, 5, count, values)
    values[count] = float_of(settings[BOUND])
    nodes, meta, stamps = result(lane, 0, np.float64), result(lane, 1, np.int64), result(lane, 2, np.int32)
    return enter_all(nodes, meta, stamps, indices, count, values, given)


@shared
def update_slots(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, stamps, indices, priorities, and with OPTION the stamps drawn -> nodes, meta."""
    count, (indices, values), has_drawn = settings[ENTRIES], scratch_of(lane), settings[OPTION] != 0
    take_indices(lane, 4, count, indices)
    take_values(lane, 5, count, values)
    values[count] = float_of(settings[BOUND])
    nodes, meta, stamps = result(lane, 0, np.float64), result(lane, 1, np.int64), operand(lane, 3, np.int32)
    drawn = operand(lane, 6, np.int32) if has_drawn else stamps
    return update_all(nodes, meta, stamps, indices, count, drawn, has_drawn, values)


@shared
def draw_slots(lane: Lane, settings: Pointer) -> int:
    """nodes, meta, stamps, key, beta -> indices, weights, stamps. OPTION is the number of strata.

    BOUND is the largest beta, and a larger one is BAD_RANGE. With nothing to draw, the results are zeros.
    """
    count, (indices, values), stream = settings[ENTRIES], scratch_of(lane), scratch(2, np.int64)
    nodes, meta, stamps = operand(lane, 1, np.float64), operand(lane, 2, np.int64), operand(lane, 3, np.int32)
    take_key(lane, 4, stream)
    take_values(lane, 5, 1, values)
    if bad_value(values[0], 0.0, float_of(settings[BOUND])):
        return BAD_RANGE
    weights, drawn = result(lane, 1, np.float32), result(lane, 2, np.int32)
    out = indices, weights, drawn, count
    if meta[DEPTH]:
        fault = draw_weighted(nodes, meta, stamps, stream, settings[OPTION], values[0], out)
    else:
        fault = draw_evenly(meta, stamps, stream, out)
    for j in range(count if fault == NO_MASS else 0):
        indices[j], weights[j], drawn[j] = 0, 0.0, 0
    give(lane, indices, count)
    return OK
