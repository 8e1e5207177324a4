"""Prioritized replay kernels. `stamps` has one int32 a slot; `high` is the largest priority allowed."""

from __future__ import annotations

import math

import numpy as np

from ..shared.layout import (
    BAD_INDEX,
    BAD_VALUE,
    CAPACITY,
    LEAST_GAP,
    NO_MASS,
    NONZERO,
    OK,
    SERIAL,
    TOP,
    USED,
)
from ..shared.power import bits_of, float_of, power
from ..shared.priority import accepts_update, mass_of, next_serial
from ..shared.tree import Pointer, root
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel, routine
from .walk import CHUNK, any_bad_index, any_bad_value, draw_all, refresh_all, store_leaf

Array = np.ndarray


@routine
def set_slot(nodes: Pointer, meta: Pointer, stamps: Pointer, slot: int, mass: float, stamp: int) -> None:
    meta[NONZERO] += store_leaf(nodes, slot, mass)
    meta[USED] += int(stamp != 0) - int(stamps[slot] != 0)
    stamps[slot] = stamp


@routine
def _masses(priorities: Pointer, count: int, alpha: float, eps: float, out: Pointer) -> None:
    for j in range(count):
        out[j] = mass_of(priorities[j], alpha, eps)


@routine
def new_item_mass(meta: Pointer, alpha: float, eps: float) -> float:
    return mass_of(float_of(meta[TOP]), alpha, eps)


@routine
def enter_all(
    nodes: Pointer,
    meta: Pointer,
    stamps: Pointer,
    slots: Pointer,
    count: int,
    priorities: Pointer,
    given: bool,
    alpha: float,
    eps: float,
) -> None:
    """Give at most CHUNK slots the current stamp, and their priorities or else the largest so far."""
    masses = scratch(CHUNK, np.float64)
    if given:
        _masses(priorities, count, alpha, eps, masses)
        for j in range(count):
            meta[TOP] = max(meta[TOP], bits_of(priorities[j]))
    mass = 0.0 if given else new_item_mass(meta, alpha, eps)
    for j in range(count):
        set_slot(nodes, meta, stamps, slots[j], masses[j] if given else mass, meta[SERIAL])


@kernel
def add_slots(
    nodes: Array,
    meta: Array,
    stamps: Array,
    indices: Array,
    priorities: Array,
    alpha: float,
    eps: float,
    high: float,
) -> int:
    """Enter new items. With no priorities (an empty array) they take the largest so far."""
    tree, words, slots, values = pointer(nodes), pointer(meta), pointer(indices), pointer(priorities)
    count = len(indices)
    if any_bad_index(slots, count, words[CAPACITY]):
        return BAD_INDEX
    if any_bad_value(values, len(priorities), 0.0, high):
        return BAD_VALUE
    caller = begin_work(count)
    words[SERIAL] = next_serial(words[SERIAL])
    given = len(priorities) > 0
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        enter_all(
            tree,
            words,
            pointer(stamps),
            shifted(slots, start),
            size,
            shifted(values, start),
            given,
            alpha,
            eps,
        )
    refresh_all(tree, words, slots, count)
    end_work(caller)
    return OK


@kernel
def remove_slots(nodes: Array, meta: Array, stamps: Array, indices: Array) -> int:
    tree, words, slots = pointer(nodes), pointer(meta), pointer(indices)
    if any_bad_index(slots, len(indices), words[CAPACITY]):
        return BAD_INDEX
    caller = begin_work(len(indices))
    for j in range(len(indices)):
        set_slot(tree, words, pointer(stamps), slots[j], 0.0, np.int64(0))
    refresh_all(tree, words, slots, len(indices))
    end_work(caller)
    return OK


@kernel
def update_slots(
    nodes: Array,
    meta: Array,
    stamps: Array,
    indices: Array,
    drawn: Array,
    priorities: Array,
    alpha: float,
    eps: float,
    high: float,
) -> int:
    """Set the priorities of slots that have a stamp: the one in `drawn`, unless that is empty."""
    tree, words, current = pointer(nodes), pointer(meta), pointer(stamps)
    slots, expected, values = pointer(indices), pointer(drawn), pointer(priorities)
    count = len(indices)
    if any_bad_index(slots, count, words[CAPACITY]):
        return BAD_INDEX
    if any_bad_value(values, count, 0.0, high):
        return BAD_VALUE
    caller = begin_work(count)
    masses = scratch(CHUNK, np.float64)
    nonzero, top = 0, words[TOP]
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(start, start + size):
            prefetch(tree, slots[j])
            prefetch(current, slots[j])
        _masses(shifted(values, start), size, alpha, eps, masses)
        for j in range(start, start + size):
            stamp = current[slots[j]]
            if accepts_update(stamp, expected[j] if len(drawn) else stamp):
                nonzero += store_leaf(tree, slots[j], masses[j - start])
                top = max(top, bits_of(values[j]))
    words[NONZERO] += nonzero
    words[TOP] = top
    refresh_all(tree, words, slots, count)
    end_work(caller)
    return OK


@kernel
def draw_slots(
    nodes: Array,
    meta: Array,
    stamps: Array,
    key: int,
    counter: int,
    strata: int,
    beta: float,
    indices: Array,
    weights: Array,
    drawn: Array,
) -> int:
    """Draw slots with their stamps and their float32 importance weights, `(least / mass) ** beta`.

    `least` is the tree's least positive mass if it keeps that, and otherwise the least drawn.
    """
    tree, words, current = pointer(nodes), pointer(meta), pointer(stamps)
    slots, result, seen = pointer(indices), pointer(weights), pointer(drawn)
    count = len(indices)
    if count and tree[root(words)] == 0.0:
        return NO_MASS
    caller = begin_work(count)
    zero = np.int64(0)
    draw_all(tree, words, key, counter, zero, zero, strata, slots, count)
    least = math.inf
    if words[LEAST_GAP]:
        least = tree[root(words) + words[LEAST_GAP]]
    else:
        for j in range(count):
            least = min(least, tree[slots[j]])
    masses = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            masses[j] = tree[slots[start + j]]
            prefetch(current, slots[start + j])
        for j in range(size):
            result[start + j] = power(least / masses[j], beta)
        for j in range(start, start + size):
            seen[j] = current[slots[j]]
    end_work(caller)
    return OK
