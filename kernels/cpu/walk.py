"""Moving a whole batch down or up a tree one level at a time, so that its cache misses overlap."""

from __future__ import annotations

import math

import numpy as np

from ..shared import shared
from ..shared.layout import DEPTH, FAN, FAN_BITS, LEAST_GAP, OFFSETS, OP, PREFIX_GAP, SUM
from ..shared.philox import uniform
from ..shared.tree import (
    Pointer,
    bad_index,
    bad_value,
    choose_child,
    group_least,
    group_value,
    last_with_mass,
    root,
    scale,
    stratify,
)
from .intrinsics import count_at_most, prefetch, scratch, shifted
from .jit import routine
from .vectors import choose_eight, least_eight, sum_eight

CHUNK = 256  # Items in flight. Their cache lines must stay in L1 from prefetch to use.
AHEAD = 24  # How far ahead of a scattered write to prefetch.


@shared
def any_bad_index(indices: Pointer, count: int, limit: int) -> bool:
    bad = False
    for j in range(count):
        bad |= bad_index(indices[j], limit)
    return bad


@shared
def any_bad_value(values: Pointer, count: int, low: float, high: float) -> bool:
    bad = False
    for j in range(count):
        bad |= bad_value(values[j], low, high)
    return bad


@shared
def step_down(sums: Pointer, gap: int, first: int, target: float) -> tuple[int, float]:
    """`choose_child`, with the running sums read from `gap` further on instead of added up."""
    child = count_at_most(sums, gap + first, target)
    if child == FAN:
        return last_with_mass(sums, first), math.inf
    # The entry before a group's first is another group's, so child 0 must not subtract it. LLVM would make a
    # branch of `child > 0`, and the processor would often guess it wrong.
    return child, target - sums[gap + first + child - 1] * ((child + FAN - 1) >> FAN_BITS)


@routine
def descend_all(nodes: Pointer, meta: Pointer, targets: Pointer, out: Pointer, count: int) -> None:
    """Write the leaf of each target, of at most CHUNK, to `out`. The targets are used up."""
    gap = meta[PREFIX_GAP]
    for j in range(count):
        out[j] = 0
    for level in range(meta[DEPTH] - 1, 0, -1):
        sums = shifted(nodes, meta[OFFSETS + level])
        below = shifted(nodes, meta[OFFSETS + level - 1] + (gap if level > 1 else 0))
        for start in range(0, count, FAN):
            groups, own, size = shifted(out, start), shifted(targets, start), min(FAN, count - start)
            if size == FAN and choose_eight(shifted(sums, gap), groups, own, 1):
                for k in range(FAN):
                    prefetch(below, groups[k] * FAN)
                continue
            for k in range(size):
                child, own[k] = step_down(sums, gap, groups[k] * FAN, own[k])
                groups[k] = groups[k] * FAN + child
                prefetch(below, groups[k] * FAN)
    for start in range(0, count, FAN):
        if start + FAN > count or not choose_eight(nodes, shifted(out, start), shifted(targets, start), 0):
            for j in range(start, min(start + FAN, count)):
                out[j] = out[j] * FAN + choose_child(nodes, out[j] * FAN, targets[j])[0]


@routine
def draw_all(
    nodes: Pointer,
    meta: Pointer,
    key: int,
    counter: int,
    attempt: int,
    position: int,
    strata: int,
    out: Pointer,
    count: int,
) -> None:
    """Make draws `position` to `position + count` of a call that began at `counter`."""
    targets = scratch(CHUNK, np.float64)
    total = nodes[root(meta)]
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            targets[j] = uniform(key, counter + position + start + j, attempt)
        j = 0
        while strata and j < size:
            # Row by row, so that the inner loop needs no remainder. AVX2 turns only int32 into floats.
            stratum = (position + start + j) % strata
            run = min(size - j, strata - stratum)
            for k in range(run):
                targets[j + k] = stratify(targets[j + k], float(stratum) + np.int32(k), strata)
            j += run
        for j in range(size):
            targets[j] = scale(targets[j], total)
        descend_all(nodes, meta, targets, shifted(out, start), size)


@shared
def _sum_groups(children: Pointer, groups: Pointer, count: int, parents: Pointer, gap: int) -> None:
    """Set the parents of `groups`. With a `gap`, also store their running sums that far on."""
    for start in range(0, count - FAN + 1, FAN):
        sum_eight(children, shifted(groups, start), parents, gap)
    for j in range(count - count % FAN, count):
        first = groups[j] * FAN
        running = 0.0
        for k in range(FAN):
            running = running + children[first + k] if k else children[first]
            if gap:
                children[first + gap + k] = running
        parents[groups[j]] = running


@shared
def _least_groups(children: Pointer, groups: Pointer, count: int, parents: Pointer) -> None:
    for start in range(0, count - FAN + 1, FAN):
        least_eight(children, shifted(groups, start), parents)
    for j in range(count - count % FAN, count):
        parents[groups[j]] = group_least(children, groups[j] * FAN)


@routine
def refresh_all(nodes: Pointer, meta: Pointer, leaves: Pointer, count: int) -> None:
    """Recompute the ancestors of `leaves`. A level with no more than `count` groups is done whole."""
    op, gap, least_gap = meta[OP], meta[PREFIX_GAP], meta[LEAST_GAP]
    touched = scratch(CHUNK, np.int64)
    for level in range(meta[DEPTH]):
        children = shifted(nodes, meta[OFFSETS + level])
        parents = shifted(nodes, meta[OFFSETS + level + 1])
        groups = (meta[OFFSETS + level + 1] - meta[OFFSETS + level]) >> FAN_BITS
        whole = groups <= count
        shift = FAN_BITS * (level + 1)
        size = groups if whole else count
        for start in range(0, size, CHUNK):
            part = min(CHUNK, size - start)
            for j in range(part):
                touched[j] = start + j if whole else leaves[start + j] >> shift
            for j in range(0 if whole else part):
                prefetch(parents, touched[j])
                prefetch(parents, touched[j] + least_gap)
            if op == SUM:
                _sum_groups(children, touched, part, parents, gap if level else 0)
            else:
                for j in range(part):
                    parents[touched[j]] = group_value(children, touched[j] * FAN, op)
            if least_gap:
                _least_groups(
                    shifted(children, least_gap if level else 0), touched, part, shifted(parents, least_gap)
                )


@shared
def store_leaf(nodes: Pointer, index: int, value: float) -> int:
    """Write a leaf and return the change in the number above zero."""
    change = int(value > 0.0) - int(nodes[index] > 0.0)
    nodes[index] = value
    return change
