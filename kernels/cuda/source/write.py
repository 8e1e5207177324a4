"""The kernels that change a tree."""

from __future__ import annotations

import numpy as np
from numba import cuda

from ...shared import shared
from ...shared.layout import (
    ALPHA,
    BAD_INDEX,
    BAD_VALUE,
    CAPACITY,
    DEPTH,
    EPS,
    FAN,
    FAN_BITS,
    HIGH,
    LEAST_GAP,
    NONZERO,
    OFFSETS,
    OP,
    SERIAL,
    TOP,
    USED,
)
from ...shared.power import bits_of, float_of
from ...shared.priority import accepts_update, mass_of, serial_after
from ...shared.ring import advanced
from ...shared.signatures import Floats, Floats32, Ints, Ints32
from ...shared.trajectory import SLOT_BITS, SLOT_MASK
from ...shared.tree import bad_index, bad_value, group_least, group_value, identity
from ..protocol import ADD, AT_CURSOR, CHANGED, CHECK, CLAIM, LISTED, REFRESH, REJECTED, SET, STORE, UPDATE
from .common import atomic_add, atomic_max, kernel, reject, thread, threads


@shared
def _slot(meta: Ints, batch: tuple, j: int) -> int:
    """Return the slot of entry j, or -1 for padding among changes."""
    source, indices, _ = batch
    if source == AT_CURSOR:
        return (indices[0] + j) % meta[CAPACITY]
    return indices[j] & SLOT_MASK if source == CHANGED and indices[j] >= 0 else indices[j]


@shared
def value_at(values: tuple, j: int) -> float:
    size, wide, narrow = values
    return wide[j] if size == 8 else np.float64(narrow[j])


@shared
def refresh_level(nodes: Floats, meta: Ints, level: int, batch: tuple) -> None:
    """Recompute a level's groups above the batch, or all of them if that is no more work.

    Threads that share a group store the same value.
    """
    count = batch[2]
    children, parents, gap = meta[OFFSETS + level], meta[OFFSETS + level + 1], meta[LEAST_GAP]
    groups = (parents - children) >> FAN_BITS
    for j in range(thread(), min(groups, count), threads()):
        group = j if groups <= count else _slot(meta, batch, j) >> (FAN_BITS * (level + 1))
        if group >= 0:
            first = children + group * FAN
            nodes[parents + group] = group_value(nodes, first, meta[OP])
            if gap:
                nodes[parents + gap + group] = group_least(nodes, first + gap if level else first)


@shared
def _check(meta: Ints, batch: tuple, values: tuple, low: float, high: float, call: tuple) -> None:
    source, indices, count = batch
    for j in range(thread(), count, threads()):
        if source == LISTED and bad_index(indices[j], meta[CAPACITY]):
            reject(call, BAD_INDEX, j, indices[j], meta[CAPACITY])
        elif values[0] and bad_value(value_at(values, j), low, high):
            reject(call, BAD_VALUE, j, bits_of(value_at(values, j)), bits_of(high))


@shared
def _claim(meta: Ints, owners: Ints32, action: int, batch: tuple, values: tuple, stamping: tuple) -> None:
    """Leave in each slot's owner word the last entry that may write it, counted from 1."""
    stamps, drawn, has_drawn = stamping
    top = 0
    for j in range(thread(), batch[2], threads()):
        slot = _slot(meta, batch, j)
        if slot < 0:
            continue
        if action == UPDATE and not accepts_update(stamps[slot], drawn[j] if has_drawn else stamps[slot]):
            continue
        atomic_max(owners, slot, j + 1)
        if action != SET and values[0]:
            top = max(top, bits_of(value_at(values, j)))
    if top:
        atomic_max(meta, TOP, top)


@shared
def _store(
    nodes: Floats, meta: Ints, owners: Ints32, stamps: Ints32, action: int, batch: tuple, values: tuple
) -> None:
    source, indices, count = batch
    nonzero = used = 0
    for j in range(thread(), count, threads()):
        slot = _slot(meta, batch, j)
        if slot < 0 or owners[slot] != j + 1:
            continue
        owners[slot] = 0
        stamp = 0
        if action == ADD:
            stamp = indices[j] >> SLOT_BITS if source == CHANGED else serial_after(meta[SERIAL], 1)
        if meta[DEPTH]:
            leaf = value_at(values, j) if values[0] else float_of(meta[TOP])
            if action != SET:
                leaf = (
                    mass_of(leaf, float_of(meta[ALPHA]), float_of(meta[EPS]))
                    if stamp or action == UPDATE
                    else 0.0
                )
            nonzero += int(leaf > 0.0) - int(nodes[slot] > 0.0)
            nodes[slot] = leaf
        if action != SET and action != UPDATE:
            used += int(stamp != 0) - int(stamps[slot] != 0)
            stamps[slot] = stamp
    if nonzero:
        atomic_add(meta, NONZERO, nonzero)
    if used:
        atomic_add(meta, USED, used)


@shared
def apply_phase(slots: tuple, change: tuple, stamping: tuple, serials: int, phase: int) -> None:
    """Run one of `write`'s phases from CLAIM on."""
    (nodes, meta, owners, stamps), (action, batch, values) = slots, change
    if phase == CLAIM:
        _claim(meta, owners, action, batch, values, stamping)
    elif phase == STORE:
        _store(nodes, meta, owners, stamps, action, batch, values)
    elif phase < REFRESH + meta[DEPTH]:
        refresh_level(nodes, meta, phase - REFRESH, batch)
    elif serials and thread() == 0:
        meta[SERIAL] = serial_after(meta[SERIAL], serials)
        source, written, count = batch
        if source == AT_CURSOR:
            written[0] = advanced(written[0], count, meta[CAPACITY])


@kernel
def write(
    nodes: Floats,
    meta: Ints,
    owners: Ints32,
    stamps: Ints32,
    action: int,
    source: int,
    indices: Ints,
    count: int,
    drawn: Ints32,
    has_drawn: int,
    value_size: int,
    wide_values: Floats,
    narrow_values: Floats32,
    low: float,
    high: float,
    serials: int,
    status: Ints,
    report: Ints,
    ticket: int,
    first_phase: int,
    last_phase: int,
) -> None:
    """Apply a batch entirely or not at all, then use up `serials` stamps and move a ring's cursor.

    Each phase must be complete before the next begins. So a launch is either one block that runs many
    phases, or many blocks that run one. `owners` is all zero between calls. `value_size` is that of
    the values in bytes, and 0 if there are none. `high` bounds a plain tree's values; a policy has its own.
    """
    batch, values = (source, indices, count), (value_size, wide_values, narrow_values)
    for phase in range(first_phase, min(last_phase, REFRESH + meta[DEPTH]) + 1):
        if phase == CHECK:
            most = high if action == SET else float_of(meta[HIGH])
            _check(meta, batch, values, low, most, (status, report, ticket))
        elif phase <= max(first_phase, CLAIM) and status[REJECTED]:
            return
        else:
            slots = nodes, meta, owners, stamps
            apply_phase(slots, (action, batch, values), (stamps, drawn, has_drawn), serials, phase)
        cuda.syncthreads()


@kernel
def fill_leaves(
    nodes: Floats,
    length: int,
    meta: Ints,
    values: Floats,
    count: int,
    low: float,
    high: float,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Copy `values` to the first leaves, unset every other node, and add to the count of non-zeros."""
    nonzero = 0
    for j in range(thread(), length, threads()):
        value = identity(meta[OP])
        if j < count:
            value = values[j]
            nonzero += value > 0.0
            if bad_value(value, low, high):
                reject((status, report, ticket), BAD_VALUE, j, bits_of(value), bits_of(high))
        nodes[j] = value
    if nonzero:
        atomic_add(meta, NONZERO, nonzero)
