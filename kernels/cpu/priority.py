"""Slot policy kernels. A policy's arrays are `nodes`, `meta` and `stamps`, which has one int32 a slot."""

from __future__ import annotations

import math

import numpy as np

from ..shared import shared
from ..shared.layout import (
    ALPHA,
    BAD_INDEX,
    BAD_VALUE,
    CAPACITY,
    COUNTER,
    DEPTH,
    EPS,
    HIGH,
    KEY,
    LEAST_GAP,
    NO_MASS,
    NONZERO,
    OK,
    SERIAL,
    TOP,
    USED,
)
from ..shared.power import bits_of, exp2_near_zero, float_of, scaled, split, times
from ..shared.priority import (
    SHUFFLE_ROUNDS,
    accepts_update,
    is_drawable,
    read_slot,
    serial_after,
    shuffle_round,
    swapped,
    uniform_slot,
)
from ..shared.signatures import Floats, Floats32, Ints, Ints32, Mutable
from ..shared.tree import Pointer, root
from .intrinsics import prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import CHUNK, any_bad_index, any_bad_value, draw_all, refresh_all, store_leaf


@shared
def set_slot(nodes: Pointer, meta: Pointer, stamps: Pointer, slot: int, mass: float, stamp: int) -> None:
    """The caller recomputes the leaf's ancestors."""
    if meta[DEPTH]:
        meta[NONZERO] += store_leaf(nodes, slot, mass)
    meta[USED] += int(stamp != 0) - int(stamps[slot] != 0)
    stamps[slot] = stamp


@routine
def powers(values: Pointer, count: int, y: float) -> None:
    """`power` in place, for at most CHUNK. In short loops the processor overlaps more of its long chains."""
    wholes, parts = scratch(CHUNK, np.float64), scratch(CHUNK, np.float64)
    for j in range(count):
        wholes[j], parts[j] = split(values[j])
    for j in range(count):
        wholes[j], parts[j] = times(y, wholes[j], parts[j])
    for j in range(count):
        parts[j] = exp2_near_zero(parts[j])
    for j in range(count):
        values[j] = scaled(values[j], y, wholes[j], parts[j])


@routine
def masses_of(meta: Pointer, priorities: Pointer, count: int, out: Pointer) -> None:
    eps = float_of(meta[EPS])
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(start, start + size):
            out[j] = priorities[j] + eps
        powers(shifted(out, start), size, float_of(meta[ALPHA]))


@shared
def new_masses(meta: Pointer, priorities: Pointer, given: bool, count: int, out: Pointer) -> None:
    """Find the masses of new items: from their priorities if those are given, or else the largest so far."""
    for j in range(count if given else 0):
        meta[TOP] = max(meta[TOP], bits_of(priorities[j]))
    out[0] = float_of(meta[TOP])
    if meta[DEPTH]:
        masses_of(meta, priorities if given else out, count if given else 1, out)
    for j in range(0 if given else count):
        out[j] = out[0]


@shared
def any_bad_priority(meta: Pointer, priorities: Pointer, count: int) -> bool:
    return any_bad_value(priorities, count, 0.0, float_of(meta[HIGH]))


@kernel("indices")
def add_slots(
    nodes: Mutable[Floats], meta: Mutable[Ints], stamps: Mutable[Ints32], indices: Ints, priorities: Floats
) -> int:
    """Enter new items. With no priorities (an empty array) they take the largest so far."""
    count, given = len(indices), len(priorities) > 0
    if any_bad_index(indices, count, meta[CAPACITY]):
        return BAD_INDEX
    if any_bad_priority(meta, priorities, len(priorities)):
        return BAD_VALUE
    meta[SERIAL] = serial_after(meta[SERIAL], 1)
    masses = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        new_masses(meta, shifted(priorities, start), given, size, masses)
        for j in range(size):
            set_slot(nodes, meta, stamps, indices[start + j], masses[j], meta[SERIAL])
    refresh_all(nodes, meta, indices, count)
    return OK


@kernel("indices")
def remove_slots(nodes: Mutable[Floats], meta: Mutable[Ints], stamps: Mutable[Ints32], indices: Ints) -> int:
    if any_bad_index(indices, len(indices), meta[CAPACITY]):
        return BAD_INDEX
    for j in range(len(indices)):
        set_slot(nodes, meta, stamps, indices[j], 0.0, 0)
    refresh_all(nodes, meta, indices, len(indices))
    return OK


@kernel("indices")
def update_slots(
    nodes: Mutable[Floats],
    meta: Mutable[Ints],
    stamps: Ints32,
    indices: Ints,
    drawn: Ints32,
    priorities: Floats,
) -> int:
    """Set the priorities of slots that have a stamp: the one in `drawn`, unless that is empty."""
    count = len(indices)
    if any_bad_index(indices, count, meta[CAPACITY]):
        return BAD_INDEX
    if any_bad_priority(meta, priorities, count):
        return BAD_VALUE
    masses = scratch(CHUNK, np.float64)
    nonzero, top = 0, meta[TOP]
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(start, start + size):
            prefetch(nodes, indices[j])
            prefetch(stamps, indices[j])
        masses_of(meta, shifted(priorities, start), size, masses)
        for j in range(start, start + size):
            stamp = stamps[indices[j]]
            if accepts_update(stamp, drawn[j] if len(drawn) else stamp):
                nonzero += store_leaf(nodes, indices[j], masses[j - start])
                top = max(top, bits_of(priorities[j]))
    meta[NONZERO] += nonzero
    meta[TOP] = top
    refresh_all(nodes, meta, indices, count)
    return OK


@kernel("out")
def shuffle_rows(key: int, counter: int, width: int, out: Mutable[Ints]) -> None:
    """Fill `out` with its own positions, shuffled within each row of `width`."""
    places = scratch(CHUNK, np.int32)
    for row in range(0, len(out), width):
        for start in range(0, width, CHUNK):
            size = min(CHUNK, width - start)
            for j in range(size):
                places[j] = start + j
            # Of one round alone LLVM would make a masked store, which some processors are slow at.
            for number in range(0, SHUFFLE_ROUNDS, 2):
                first = shuffle_round(key, counter + row, number, width)
                second = shuffle_round(key, counter + row, number + 1, width)
                for j in range(size):
                    places[j] = swapped(swapped(places[j], np.int32(width), first), np.int32(width), second)
            for j in range(size):
                out[row + start + j] = row + places[j]


@kernel("indices")
def weigh_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    beta: float,
    indices: Ints,
    weights: Mutable[Floats32],
    drawn: Mutable[Ints32],
) -> None:
    """Find the weights and stamps of slots that were drawn.

    The weights are `(least / mass) ** beta`. `least` is the tree's least positive mass if it keeps
    that, and otherwise the least drawn.
    """
    count, least = len(indices), math.inf
    if meta[LEAST_GAP]:
        least = nodes[root(meta) + meta[LEAST_GAP]]
    else:
        for j in range(count):
            least = min(least, nodes[indices[j]])
    masses = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            masses[j] = nodes[indices[start + j]]
            prefetch(stamps, indices[start + j])
        for j in range(size):
            masses[j] = least / masses[j]
        powers(masses, size, beta)
        for j in range(size):
            weights[start + j] = masses[j]
        for j in range(start, start + size):
            drawn[j] = stamps[indices[j]]


@kernel("indices")
def draw_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    stream: Mutable[Ints],
    strata: int,
    beta: float,
    indices: Mutable[Ints],
    weights: Mutable[Floats32],
    drawn: Mutable[Ints32],
) -> int:
    """Draw slots in proportion to their masses, with their weights and stamps, and move the stream.

    A row has a draw from each of `abs(strata)` slices, unless that is 0. It is shuffled if `strata` < 0.
    """
    count = len(indices)
    if count and nodes[root(meta)] == 0.0:
        return NO_MASS
    draw_all(nodes, meta, stream[KEY], stream[COUNTER], 0, 0, abs(strata), indices, count)
    if strata < -1:
        for j in range(count):
            drawn[j] = indices[j]
        shuffle_rows(stream[KEY], stream[COUNTER], -strata, indices)
        for j in range(count):
            indices[j] = drawn[indices[j]]
    stream[COUNTER] += count
    weigh_slots(nodes, meta, stamps, beta, indices, weights, drawn)
    return OK


@kernel("indices")
def pick_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    indices: Ints,
    slots: Mutable[Ints],
    weights: Mutable[Floats32],
    drawn: Mutable[Ints32],
) -> int:
    """Give the results of a draw of `indices`, with weights of 1, or refuse one that cannot be drawn."""
    for j in range(len(indices)):
        slot = indices[j]
        if not is_drawable(nodes, meta, stamps, slot):
            return BAD_INDEX
        slots[j], weights[j], drawn[j] = slot, 1.0, stamps[slot]
    return OK


@kernel(lambda indices: len(indices) // 4)
def draw_uniform(
    meta: Ints,
    stamps: Ints32,
    stream: Mutable[Ints],
    indices: Mutable[Ints],
    weights: Mutable[Floats32],
    drawn: Mutable[Ints32],
) -> int:
    """`draw_slots` for a policy without a tree."""
    count, used, key, counter = len(indices), meta[USED], stream[KEY], stream[COUNTER]
    if count and used == 0:
        return NO_MASS
    for j in range(count):
        indices[j], weights[j] = uniform_slot(used, key, counter + j), 1.0
    for j in range(count):
        drawn[j] = stamps[indices[j]]
    stream[COUNTER] += count
    return OK


@kernel("indices")
def read_slots(
    nodes: Floats, meta: Ints, stamps: Ints32, as_priority: int, indices: Ints, out: Mutable[Floats]
) -> int:
    """Read the priorities of slots, or else their probabilities."""
    if any_bad_index(indices, len(indices), meta[CAPACITY]):
        return BAD_INDEX
    for j in range(len(indices)):
        out[j] = read_slot(nodes, meta, stamps, indices[j], as_priority)
    return OK


@kernel("out")
def find_masses(meta: Ints, priorities: Floats, out: Mutable[Floats]) -> None:
    """Only on the host, where a new alpha rescales the masses of either device."""
    masses_of(meta, priorities, len(out), out)
