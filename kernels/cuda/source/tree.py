"""The kernels that read a tree. After a rejection their results are zeros, which are in bounds."""

from __future__ import annotations

import math

from numba import cuda

from ...shared import shared
from ...shared.layout import BAD_INDEX, BAD_RANGE, BAD_VALUE, CAPACITY, DEPTH, LEAST_GAP, NO_MASS
from ...shared.philox import uniform
from ...shared.power import bits_of, float_of, power
from ...shared.tree import bad_index, bad_range, bad_value, descend, reduce_range, root, scale, stratify
from ..protocol import LEAST
from .common import Floats, Floats32, Ints, Ints32, atomic_min, kernel, reject, thread, threads


@kernel
def read(
    values: Floats,
    size: int,
    total_at: int,
    indices: Ints,
    count: int,
    out: Floats,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    total = values[total_at] if total_at >= 0 and values[total_at] > 0.0 else 1.0
    for j in range(thread(), count, threads()):
        if bad_index(indices[j], size):
            reject((status, report, ticket), BAD_INDEX, j, indices[j], size)
            out[j] = 0.0
        else:
            out[j] = values[indices[j]] / total


@kernel
def reduce(
    nodes: Floats,
    meta: Ints,
    starts: Ints,
    stops: Ints,
    count: int,
    out: Floats,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    capacity = meta[CAPACITY]
    for j in range(thread(), count, threads()):
        start, stop = starts[j], stops[j]
        if bad_range(start, stop, capacity):
            # The position's lowest bit says which end is bad.
            end = 0 if bad_index(start, capacity + 1) else 1
            reject((status, report, ticket), BAD_RANGE, 2 * j + end, stop if end else start, capacity + 1)
            out[j] = 0.0
        else:
            out[j] = reduce_range(nodes, meta, start, stop)


@kernel
def search(
    nodes: Floats, meta: Ints, targets: Floats, count: int, out: Ints, status: Ints, report: Ints, ticket: int
) -> None:
    total = nodes[root(meta)]
    for j in range(thread(), count, threads()):
        if total == 0.0 or bad_value(targets[j], 0.0, total):
            code = BAD_VALUE if total else NO_MASS
            reject((status, report, ticket), code, j, bits_of(targets[j]), bits_of(total))
            out[j] = 0
        else:
            out[j] = descend(nodes, meta, meta[DEPTH] - 1, 0, targets[j])


@shared
def draw_leaf(nodes: Floats, meta: Ints, key: int, counter: int, attempt: int, strata: int, j: int) -> int:
    """Make draw j of a call that began at `counter`. A tree without mass gives leaf 0."""
    fraction = uniform(key, counter + j, attempt)
    if strata:
        fraction = stratify(fraction, j % strata, strata)
    return descend(nodes, meta, meta[DEPTH] - 1, 0, scale(fraction, nodes[root(meta)]))


@kernel
def sample(
    nodes: Floats,
    meta: Ints,
    key: int,
    counter: int,
    strata: int,
    count: int,
    out: Ints,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    if thread() == 0 and nodes[root(meta)] == 0.0:
        reject((status, report, ticket), NO_MASS, 0, 0, 0)
    for j in range(thread(), count, threads()):
        out[j] = draw_leaf(nodes, meta, key, counter, 0, strata, j)


@kernel
def draw_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    key: int,
    counter: int,
    strata: int,
    beta: float,
    count: int,
    indices: Ints,
    weights: Floats32,
    drawn: Ints32,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Draw slots with their stamps, and lower `status[LEAST]` to the mass whose weight is 1.

    A single block also resets that word first and computes the weights last. Many blocks cannot wait
    for each other, so for them the caller does both.
    """
    alone = cuda.gridDim.x == 1
    empty = nodes[root(meta)] == 0.0
    if thread() == 0 and empty:
        reject((status, report, ticket), NO_MASS, 0, 0, 0)
    if thread() == 0 and alone:
        status[LEAST] = bits_of(math.inf)
    cuda.syncthreads()

    least = nodes[root(meta) + meta[LEAST_GAP]] if meta[LEAST_GAP] else math.inf
    for j in range(thread(), count, threads()):
        slot = draw_leaf(nodes, meta, key, counter, 0, strata, j)
        indices[j] = slot
        # No update accepts the stamp 0, so a rejected draw can do no harm.
        drawn[j] = 0 if empty else stamps[slot]
        least = min(least, nodes[slot])
    atomic_min(status, LEAST, bits_of(least))
    cuda.syncthreads()

    for j in range(thread(), count if alone else 0, threads()):
        weights[j] = 0.0 if empty else power(float_of(status[LEAST]) / nodes[indices[j]], beta)
