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
from ..shared.power import bits_of, float_of, power
from ..shared.priority import accepts_update, mass_of, read_slot, serial_after, uniform_slot
from ..shared.tree import Pointer, root
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import CHUNK, any_bad_index, any_bad_value, draw_all, refresh_all, store_leaf

Array = np.ndarray


@shared
def set_slot(nodes: Pointer, meta: Pointer, stamps: Pointer, slot: int, mass: float, stamp: int) -> None:
    """The caller recomputes the leaf's ancestors."""
    if meta[DEPTH]:
        meta[NONZERO] += store_leaf(nodes, slot, mass)
    meta[USED] += int(stamp != 0) - int(stamps[slot] != 0)
    stamps[slot] = stamp


@routine
def masses_of(meta: Pointer, priorities: Pointer, count: int, out: Pointer) -> None:
    alpha, eps = float_of(meta[ALPHA]), float_of(meta[EPS])
    for j in range(count):
        out[j] = mass_of(priorities[j], alpha, eps)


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


@routine
def enter_all(
    nodes: Pointer,
    meta: Pointer,
    stamps: Pointer,
    slots: Pointer,
    count: int,
    priorities: Pointer,
    given: bool,
) -> int:
    """Give slots a new stamp, and the masses of `new_masses`."""
    if any_bad_index(slots, count, meta[CAPACITY]):
        return BAD_INDEX
    if any_bad_priority(meta, priorities, count if given else 0):
        return BAD_VALUE
    meta[SERIAL] = serial_after(meta[SERIAL], 1)
    masses = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        new_masses(meta, shifted(priorities, start), given, size, masses)
        for j in range(size):
            set_slot(nodes, meta, stamps, slots[start + j], masses[j], meta[SERIAL])
    refresh_all(nodes, meta, slots, count)
    return OK


@kernel
def add_slots(nodes: Array, meta: Array, stamps: Array, indices: Array, priorities: Array) -> int:
    """Enter new items. With no priorities (an empty array) they take the largest so far."""
    caller = begin_work(len(indices))
    fault = enter_all(
        pointer(nodes), pointer(meta), pointer(stamps), pointer(indices), len(indices), pointer(priorities),
        len(priorities) > 0,
    )  # fmt: skip
    end_work(caller)
    return fault


@routine
def leave_all(nodes: Pointer, meta: Pointer, stamps: Pointer, slots: Pointer, count: int) -> int:
    if any_bad_index(slots, count, meta[CAPACITY]):
        return BAD_INDEX
    for j in range(count):
        set_slot(nodes, meta, stamps, slots[j], 0.0, 0)
    refresh_all(nodes, meta, slots, count)
    return OK


@kernel
def remove_slots(nodes: Array, meta: Array, stamps: Array, indices: Array) -> int:
    caller = begin_work(len(indices))
    fault = leave_all(pointer(nodes), pointer(meta), pointer(stamps), pointer(indices), len(indices))
    end_work(caller)
    return fault


@routine
def update_all(
    nodes: Pointer,
    meta: Pointer,
    stamps: Pointer,
    slots: Pointer,
    count: int,
    drawn: Pointer,
    has_drawn: bool,
    priorities: Pointer,
) -> int:
    """Set the priorities of slots that have a stamp: with `has_drawn`, the one in `drawn`."""
    if any_bad_index(slots, count, meta[CAPACITY]):
        return BAD_INDEX
    if any_bad_priority(meta, priorities, count):
        return BAD_VALUE
    masses = scratch(CHUNK, np.float64)
    nonzero, top = 0, meta[TOP]
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(start, start + size):
            prefetch(nodes, slots[j])
            prefetch(stamps, slots[j])
        masses_of(meta, shifted(priorities, start), size, masses)
        for j in range(start, start + size):
            stamp = stamps[slots[j]]
            if accepts_update(stamp, drawn[j] if has_drawn else stamp):
                nonzero += store_leaf(nodes, slots[j], masses[j - start])
                top = max(top, bits_of(priorities[j]))
    meta[NONZERO] += nonzero
    meta[TOP] = top
    refresh_all(nodes, meta, slots, count)
    return OK


@kernel
def update_slots(
    nodes: Array, meta: Array, stamps: Array, indices: Array, drawn: Array, priorities: Array
) -> int:
    """`drawn` is empty for an update by plain index."""
    caller = begin_work(len(indices))
    fault = update_all(
        pointer(nodes), pointer(meta), pointer(stamps), pointer(indices), len(indices), pointer(drawn),
        len(drawn) > 0, pointer(priorities),
    )  # fmt: skip
    end_work(caller)
    return fault


@routine
def draw_weighted(
    nodes: Pointer, meta: Pointer, stamps: Pointer, stream: Pointer, strata: int, beta: float, out: tuple
) -> int:
    """Fill `out`, which is `(slots, weights, drawn, count)`, and move the stream.

    The float32 weights are `(least / mass) ** beta`. `least` is the tree's least positive mass if it keeps
    that, and otherwise the least drawn.
    """
    slots, weights, drawn, count = out
    if count and nodes[root(meta)] == 0.0:
        return NO_MASS
    draw_all(nodes, meta, stream[KEY], stream[COUNTER], 0, 0, strata, slots, count)
    stream[COUNTER] += count
    least = math.inf
    if meta[LEAST_GAP]:
        least = nodes[root(meta) + meta[LEAST_GAP]]
    else:
        for j in range(count):
            least = min(least, nodes[slots[j]])
    masses = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            masses[j] = nodes[slots[start + j]]
            prefetch(stamps, slots[start + j])
        for j in range(size):
            weights[start + j] = power(least / masses[j], beta)
        for j in range(start, start + size):
            drawn[j] = stamps[slots[j]]
    return OK


@kernel
def draw_slots(
    nodes: Array,
    meta: Array,
    stamps: Array,
    stream: Array,
    strata: int,
    beta: float,
    indices: Array,
    weights: Array,
    drawn: Array,
) -> int:
    """Draw slots in proportion to their masses, with their importance weights and stamps."""
    caller = begin_work(len(indices))
    out = pointer(indices), pointer(weights), pointer(drawn), len(indices)
    fault = draw_weighted(pointer(nodes), pointer(meta), pointer(stamps), pointer(stream), strata, beta, out)
    end_work(caller)
    return fault


@routine
def draw_evenly(meta: Pointer, stamps: Pointer, stream: Pointer, out: tuple) -> int:
    """`draw_weighted` for a policy without a tree."""
    slots, weights, drawn, count = out
    used, key, counter = meta[USED], stream[KEY], stream[COUNTER]
    if count and used == 0:
        return NO_MASS
    for j in range(count):
        slots[j], weights[j] = uniform_slot(used, key, counter + j), 1.0
    for j in range(count):
        drawn[j] = stamps[slots[j]]
    stream[COUNTER] += count
    return OK


@kernel
def draw_uniform(
    meta: Array, stamps: Array, stream: Array, indices: Array, weights: Array, drawn: Array
) -> int:
    caller = begin_work(len(indices) // 4)
    out = pointer(indices), pointer(weights), pointer(drawn), len(indices)
    fault = draw_evenly(pointer(meta), pointer(stamps), pointer(stream), out)
    end_work(caller)
    return fault


@kernel
def read_slots(nodes: Array, meta: Array, stamps: Array, as_priority: int, indices: Array, out: Array) -> int:
    """Read the priorities of slots, or else their probabilities."""
    if any_bad_index(pointer(indices), len(indices), meta[CAPACITY]):
        return BAD_INDEX
    caller = begin_work(len(indices))
    for j in range(len(indices)):
        out[j] = read_slot(pointer(nodes), pointer(meta), pointer(stamps), indices[j], as_priority)
    end_work(caller)
    return OK


@kernel
def find_masses(meta: Array, priorities: Array, out: Array) -> None:
    """Only on the host, where a new alpha rescales the masses of either device."""
    caller = begin_work(len(out))
    masses_of(pointer(meta), pointer(priorities), len(out), pointer(out))
    end_work(caller)
