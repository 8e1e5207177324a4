"""The kernels that read a slot policy. After a rejection their results are zeros, which are in bounds."""

from __future__ import annotations

import math

import numpy as np
from numba import cuda

from ...shared import shared
from ...shared.layout import BAD_INDEX, CAPACITY, LEAST_GAP, NO_MASS, USED
from ...shared.power import bits_of, float_of, power
from ...shared.priority import SHUFFLE_ROUNDS, is_drawable, read_slot, shuffle_round, swapped, uniform_slot
from ...shared.signatures import Floats, Floats32, Ints, Ints32
from ...shared.tree import bad_index, root
from ..protocol import LEAST
from .common import atomic_min, kernel, reject, thread, threads
from .tree import draw_leaf


@shared
def _shuffled(key: int, counter: int, width: int, j: int) -> int:
    """Return entry j of the CPU's `shuffle_rows`."""
    row, place = j - j % width, np.int32(j % width)
    for number in range(SHUFFLE_ROUNDS):
        place = swapped(place, np.int32(width), shuffle_round(key, counter + row, number, width))
    return row + int(place)


@kernel
def draw_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    key: int,
    counter: int,
    strata: int,
    given: int,
    beta: float,
    count: int,
    indices: Ints,
    weights: Floats32,
    drawn: Ints32,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Draw slots, unless they are `given`, and find their stamps.

    It lowers `status[LEAST]` to the mass whose weight is 1. A single block also resets that word first and
    computes the weights last. Many blocks cannot wait for each other, so for them the caller does both.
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
        place = _shuffled(key, counter, -strata, j) if strata < -1 else j
        slot = indices[j] if given else draw_leaf(nodes, meta, key, counter, 0, abs(strata), place)
        indices[j] = slot
        # No update accepts the stamp 0, so a rejected draw can do no harm.
        drawn[j] = 0 if empty else stamps[slot]
        least = min(least, nodes[slot])
    atomic_min(status, LEAST, bits_of(least))
    cuda.syncthreads()

    for j in range(thread(), count if alone else 0, threads()):
        weights[j] = 0.0 if empty else power(float_of(status[LEAST]) / nodes[indices[j]], beta)


@kernel
def draw_uniform(
    meta: Ints,
    stamps: Ints32,
    key: int,
    counter: int,
    count: int,
    indices: Ints,
    weights: Floats32,
    drawn: Ints32,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    if thread() == 0 and meta[USED] == 0:
        reject((status, report, ticket), NO_MASS, 0, 0, 0)
    for j in range(thread(), count, threads()):
        slot = uniform_slot(meta[USED], key, counter + j)
        indices[j], weights[j], drawn[j] = slot, 1.0 if meta[USED] else 0.0, stamps[slot]


@kernel
def pick_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    indices: Ints,
    count: int,
    slots: Ints,
    weights: Floats32,
    drawn: Ints32,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    for j in range(thread(), count, threads()):
        if is_drawable(nodes, meta, stamps, indices[j]):
            slots[j], weights[j], drawn[j] = indices[j], 1.0, stamps[indices[j]]
        else:
            reject((status, report, ticket), BAD_INDEX, j, indices[j], meta[CAPACITY])
            slots[j], weights[j], drawn[j] = 0, 0.0, 0


@kernel
def read_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    as_priority: int,
    indices: Ints,
    count: int,
    out: Floats,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    for j in range(thread(), count, threads()):
        if bad_index(indices[j], meta[CAPACITY]):
            reject((status, report, ticket), BAD_INDEX, j, indices[j], meta[CAPACITY])
            out[j] = 0.0
        else:
            out[j] = read_slot(nodes, meta, stamps, indices[j], as_priority)
