"""Steps on an eight-way tree: combine a group, choose a child, reduce a range."""

from __future__ import annotations

import math
from typing import Any

from . import shared
from .layout import DEPTH, FAN, FAN_BITS, MAX, MIN, OFFSETS, OP, SUM
from .philox import uniform

Pointer = Any

ROUND = 256  # The most draws in one round of sampling without replacement.

_TINY = 2.0**-960
_LIFT = 2.0**900
_SMALLEST = 5e-324


@shared
def bad_index(index: int, limit: int) -> bool:
    return (index < 0) | (index >= limit)


@shared
def bad_value(value: float, low: float, high: float) -> bool:
    """NaN is bad whatever the bounds."""
    return not ((value >= low) & (value <= high))


@shared
def bad_range(start: int, stop: int, capacity: int) -> bool:
    return (start < 0) | (start > capacity) | (stop < 0) | (stop > capacity)


@shared
def root(meta: Pointer) -> int:
    return meta[OFFSETS + meta[DEPTH]]


@shared
def identity(op: int) -> float:
    return 0.0 if op == SUM else math.inf if op == MIN else -math.inf


@shared
def combine(op: int, a: float, b: float) -> float:
    if op == MIN:
        return b if b < a else a
    if op == MAX:
        return b if b > a else a
    return a + b


@shared
def group_value(nodes: Pointer, first: int, op: int) -> float:
    """Return the parent of the group at `first`. Nothing else ever sets a parent, so none can drift."""
    value = nodes[first]
    for k in range(1, FAN):
        value = combine(op, value, nodes[first + k])
    return value


@shared
def group_least(nodes: Pointer, first: int) -> float:
    """Return the least positive value in the group at `first`, or inf."""
    least = math.inf
    for k in range(FAN):
        value = nodes[first + k]
        least = combine(MIN, least, value if value > 0.0 else math.inf)
    return least


@shared
def last_with_mass(nodes: Pointer, first: int) -> int:
    child = FAN - 1
    while child > 0 and nodes[first + child] == 0.0:
        child -= 1
    return child


@shared
def choose_child(nodes: Pointer, first: int, target: float) -> tuple[int, float]:
    """Return the child of the group at `first` that `target` falls in, and the target within it."""
    child = 0
    running = 0.0
    before = 0.0
    for k in range(FAN):
        running += nodes[first + k]
        passed = running <= target
        child += passed
        before = running if passed else before
    if child == FAN:
        # Rounding can push the target past the last child that has mass.
        return last_with_mass(nodes, first), math.inf
    return child, target - before


@shared
def descend(nodes: Pointer, meta: Pointer, level: int, group: int, target: float) -> int:
    """Return the leaf that `target` falls in, below the group `group` of `level`."""
    while level >= 0:
        child, target = choose_child(nodes, meta[OFFSETS + level] + group * FAN, target)
        group = group * FAN + child
        level -= 1
    return group


@shared
def scale(fraction: float, total: float) -> float:
    """Return the prefix sum at `fraction` of `total`."""
    target = fraction * total
    # Among denormals the product rounds so coarsely that it would favour later items: round it down.
    if total < _TINY and target * _LIFT > fraction * (total * _LIFT):
        target -= _SMALLEST
    return target


@shared
def stratify(fraction: float, stratum: float, strata: int) -> float:
    """Move a fraction into one of `strata` equal slices of [0, 1)."""
    return (stratum + fraction) / strata


@shared
def draw_target(total: float, key: int, counter: int, attempt: int) -> float:
    return scale(uniform(key, counter, attempt), total)


@shared
def reduce_range(nodes: Pointer, meta: Pointer, start: int, stop: int) -> float:
    """Combine the leaves from `start` up to `stop`. It never subtracts, so small sums stay accurate."""
    op = meta[OP]
    left = right = identity(op)
    level = 0
    while start < stop:
        offset = meta[OFFSETS + level]
        while start < stop and start % FAN:
            left = combine(op, left, nodes[offset + start])
            start += 1
        while start < stop and stop % FAN:
            stop -= 1
            right = combine(op, nodes[offset + stop], right)
        start >>= FAN_BITS
        stop >>= FAN_BITS
        level += 1
    return combine(op, left, right)


@shared
def keep_first(nodes: Pointer, drawn: Pointer, count: int, out: Pointer, saved: Pointer, done: int) -> int:
    """Append a round's first occurrences to `out[:done]`, moving their weights into `saved`.

    Return the new `done`. The caller recomputes the parents, and in the end puts the weights back.
    """
    for j in range(count):
        item = drawn[j]
        if nodes[item] > 0.0:
            out[done] = item
            saved[done] = nodes[item]
            nodes[item] = 0.0
            done += 1
    return done


@shared
def round_size(kept: int, wanted: int) -> int:
    """Size a round by what the last one kept, so that steep weights waste only a constant share."""
    return min(ROUND, wanted, 2 * kept)
