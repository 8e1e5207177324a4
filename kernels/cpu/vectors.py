"""Eight groups at a time, in vector registers.

Transposed, eight groups lie one to a lane, so their running sums take seven vector additions. Each
lane adds in the scalar order, and so gets the bits that `group_value` and `choose_child` get.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..shared.layout import FAN

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTEGERS = ir.VectorType(ir.DoubleType(), FAN), ir.VectorType(_I64, FAN)
_PICKS = ir.VectorType(_I32, FAN)


def _vector_at(builder: Any, start: Any, index: Any, vector: Any = _FLOATS) -> Any:
    return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Swap each bit of the row number with that bit of the lane number."""
    rows = list(rows)
    for bit in (1, 2, 4):
        low = _PICKS([lane - bit + FAN if lane & bit else lane for lane in range(FAN)])
        high = _PICKS([lane + FAN if lane & bit else lane + bit for lane in range(FAN)])
        for row in range(FAN):
            if not row & bit:
                pair = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = (builder.shuffle_vector(*pair, picks) for picks in (low, high))
    return rows


def _load_groups(builder: Any, children: Any, groups: Any) -> tuple[list[Any], list[Any]]:
    """Return the eight group numbers at `groups`, and vectors of their first children, second, and so on."""
    numbers = [builder.load(builder.gep(groups, [_I64(lane)])) for lane in range(FAN)]
    rows = [builder.load(_vector_at(builder, children, builder.mul(n, _I64(FAN))), align=8) for n in numbers]
    return numbers, _transposed(builder, rows)


def _store_parents(builder: Any, parents: Any, numbers: list[Any], values: Any) -> None:
    for lane, number in enumerate(numbers):
        builder.store(builder.extract_element(values, _I32(lane)), builder.gep(parents, [number]))


@intrinsic
def sum_eight(_typing: Any, children: Any, groups: Any, parents: Any, _gap: Any) -> Any:
    """Set the parents of `groups[:8]`. With a `gap`, also store their running sums that far on."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        children, groups, parents, gap = arguments
        numbers, columns = _load_groups(builder, children, groups)
        sums = list(itertools.accumulate(columns, builder.fadd))
        _store_parents(builder, parents, numbers, sums[-1])
        with builder.if_then(builder.icmp_signed("!=", gap, _I64(0))):
            for number, row in zip(numbers, _transposed(builder, sums), strict=True):
                first = builder.add(gap, builder.mul(number, _I64(FAN)))
                builder.store(row, _vector_at(builder, children, first), align=8)
        return context.get_dummy_value()

    return types.void(children, groups, parents, types.int64), generate


@intrinsic
def least_eight(_typing: Any, children: Any, groups: Any, parents: Any) -> Any:
    """Set the parents of `groups[:8]` to their least positive children, or inf."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        children, groups, parents = arguments
        numbers, columns = _load_groups(builder, children, groups)
        least = infinity = _FLOATS([math.inf] * FAN)
        for column in columns:
            values = builder.select(builder.fcmp_ordered(">", column, _FLOATS(None)), column, infinity)
            least = builder.select(builder.fcmp_ordered("<", values, least), values, least)
        _store_parents(builder, parents, numbers, least)
        return context.get_dummy_value()

    return types.void(children, groups, parents), generate


@intrinsic
def choose_eight(_typing: Any, children: Any, groups: Any, targets: Any) -> Any:
    """Replace `groups[:8]` by the children that `targets[:8]` fall in.

    If a target lies past its whole group, change nothing and return False.
    """

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        children, groups, targets = arguments
        sums = itertools.accumulate(_load_groups(builder, children, groups)[1], builder.fadd)
        bounds = builder.load(_vector_at(builder, targets, _I64(0)), align=8)
        *passed, past = (builder.fcmp_ordered("<=", running, bounds) for running in sums)
        inside = builder.icmp_unsigned("==", builder.bitcast(past, ir.IntType(FAN)), ir.IntType(FAN)(0))
        with builder.if_then(inside, likely=True):
            place = _vector_at(builder, groups, _I64(0), _INTEGERS)
            chosen = builder.mul(builder.load(place, align=8), _INTEGERS([FAN] * FAN))
            for flags in passed:
                chosen = builder.add(chosen, builder.zext(flags, _INTEGERS))
            builder.store(chosen, place, align=8)
        return inside

    return types.boolean(children, groups, targets), generate
