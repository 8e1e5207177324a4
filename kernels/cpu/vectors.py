"""Eight groups at a time, in vector registers.

Transposed, a vector has one child of each group, so their running sums take seven vector additions. Each
group is added in the scalar order, and so gets the bits that `group_value` and `choose_child` get.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from llvmlite import ir

from ..shared.layout import FAN
from ..shared.tree import Pointer
from .intrinsics import I32, I64, Builder, Constant, place
from .jit import intrinsic

_FLOATS, _INTEGERS, _PICKS = (ir.VectorType(kind, FAN) for kind in (ir.DoubleType(), I64, I32))


def _transposed(builder: Builder, rows: list[Any]) -> list[Any]:
    """Swap each bit of the row number with that bit of the column number."""
    rows = list(rows)
    for bit in (1, 2, 4):
        low = _PICKS([k - bit + FAN if k & bit else k for k in range(FAN)])
        high = _PICKS([k + FAN if k & bit else k + bit for k in range(FAN)])
        for row in range(FAN):
            if not row & bit:
                pair = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = (builder.shuffle_vector(*pair, picks) for picks in (low, high))
    return rows


def _load_groups(builder: Builder, children: Any, groups: Any) -> tuple[list[Any], list[Any]]:
    """Return the eight group numbers at `groups`, and vectors of their first children, second, and so on."""
    numbers = [builder.load(place(builder, groups, k)) for k in range(FAN)]
    rows = [
        builder.load(place(builder, children, builder.mul(n, I64(FAN)), _FLOATS), align=8) for n in numbers
    ]
    return numbers, _transposed(builder, rows)


def _store_parents(builder: Builder, parents: Any, numbers: list[Any], values: Any) -> None:
    for k, number in enumerate(numbers):
        builder.store(builder.extract_element(values, I32(k)), place(builder, parents, number))


@intrinsic
def sum_eight(builder: Builder, children: Pointer, groups: Pointer, parents: Pointer, gap: int) -> None:
    """Set the parents of `groups[:8]`. With a `gap`, also store their running sums that far on."""
    numbers, columns = _load_groups(builder, children, groups)
    sums = list(itertools.accumulate(columns, builder.fadd))
    _store_parents(builder, parents, numbers, sums[-1])
    with builder.if_then(builder.icmp_signed("!=", gap, I64(0))):
        for number, row in zip(numbers, _transposed(builder, sums), strict=True):
            first = builder.add(gap, builder.mul(number, I64(FAN)))
            builder.store(row, place(builder, children, first, _FLOATS), align=8)


@intrinsic
def least_eight(builder: Builder, children: Pointer, groups: Pointer, parents: Pointer) -> None:
    """Set the parents of `groups[:8]` to their least positive children, or inf."""
    numbers, columns = _load_groups(builder, children, groups)
    least = infinity = _FLOATS([math.inf] * FAN)
    for column in columns:
        values = builder.select(builder.fcmp_ordered(">", column, _FLOATS(None)), column, infinity)
        least = builder.select(builder.fcmp_ordered("<", values, least), values, least)
    _store_parents(builder, parents, numbers, least)


@intrinsic
def choose_eight(
    builder: Builder, children: Pointer, groups: Pointer, targets: Pointer, summed: Constant
) -> bool:
    """Replace `groups[:8]` by the children that `targets[:8]` fall in.

    If `children` are `summed` already, as running sums, the targets become those within the chosen children.
    If a target lies past its whole group, change nothing and return False.
    """
    columns = _load_groups(builder, children, groups)[1]
    sums = columns if summed else list(itertools.accumulate(columns, builder.fadd))
    bounds = builder.load(place(builder, targets, 0, _FLOATS), align=8)
    *passed, past = (builder.fcmp_ordered("<=", running, bounds) for running in sums)
    inside = builder.icmp_unsigned("==", builder.bitcast(past, ir.IntType(FAN)), ir.IntType(FAN)(0))
    with builder.if_then(inside, likely=True):
        numbers = place(builder, groups, 0, _INTEGERS)
        chosen = builder.mul(builder.load(numbers, align=8), _INTEGERS([FAN] * FAN))
        before = _FLOATS(None)
        for flags, running in zip(passed, sums, strict=False):
            chosen = builder.add(chosen, builder.zext(flags, _INTEGERS))
            before = builder.select(flags, running, before)
        builder.store(chosen, numbers, align=8)
        if summed:
            builder.store(builder.fsub(bounds, before), place(builder, targets, 0, _FLOATS), align=8)
    return inside
