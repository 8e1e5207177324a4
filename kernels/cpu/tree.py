"""Tree kernels. Each is a routine on pointers, for any compiled code, under an entry for Python."""

from __future__ import annotations

import numpy as np

from ..shared.layout import (
    BAD_INDEX,
    BAD_RANGE,
    BAD_VALUE,
    CAPACITY,
    COUNTER,
    DEPTH,
    FAN,
    KEY,
    LEAST_GAP,
    NO_MASS,
    NONZERO,
    OFFSETS,
    OK,
    OP,
    PREFIX_GAP,
    TOO_FEW,
)
from ..shared.tree import (
    ROUND,
    Pointer,
    bad_range,
    bad_value,
    identity,
    keep_first,
    reduce_range,
    root,
    round_size,
)
from . import pool
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel, routine
from .single import find_leaf, set_leaf
from .walk import AHEAD, CHUNK, any_bad_index, any_bad_value, descend_all, draw_all, refresh_all, store_leaf

Array = np.ndarray


@routine
def fill_all(
    nodes: Pointer, length: int, meta: Pointer, values: Pointer, count: int, low: float, high: float
) -> int:
    """Make a tree in `length` uninitialised `nodes`. Its first leaves are `values`; the rest are unset."""
    bad = False
    nonzero = 0
    for j in range(count):
        bad |= bad_value(values[j], low, high)
        nonzero += values[j] > 0.0
        nodes[j] = values[j]
    unset = identity(meta[OP])
    for j in range(count, meta[OFFSETS + 1]):
        nodes[j] = unset
    # The rest is computed, except for the padding in each level's last group, in every copy.
    inner = root(meta) + FAN - meta[OFFSETS + 1]
    for level in range(1, meta[DEPTH] + 1):
        last = meta[OFFSETS + level + 1] - FAN if level < meta[DEPTH] else root(meta)
        for first in range(last, length, inner):
            for k in range(FAN):
                nodes[first + k] = unset
    meta[NONZERO] = nonzero
    # With a count of the capacity every level is recomputed whole, so the list of leaves is never read.
    refresh_all(nodes, meta, meta, meta[CAPACITY])
    return BAD_VALUE if bad else OK


@kernel
def fill(nodes: Array, meta: Array, values: Array, low: float, high: float) -> int:
    caller = begin_work(len(nodes) // 8)
    fault = fill_all(pointer(nodes), len(nodes), pointer(meta), pointer(values), len(values), low, high)
    end_work(caller)
    return fault


@routine
def write_all(
    nodes: Pointer, meta: Pointer, leaves: Pointer, count: int, values: Pointer, low: float, high: float
) -> int:
    """Set leaves. Among duplicates the last wins."""
    if any_bad_index(leaves, count, meta[CAPACITY]):
        return BAD_INDEX
    if any_bad_value(values, count, low, high):
        return BAD_VALUE
    if count == 1 and meta[PREFIX_GAP] and not meta[LEAST_GAP]:
        set_leaf(nodes, meta, leaves[0], values[0])
        return OK
    nonzero = 0
    for j in range(count):
        prefetch(nodes, leaves[min(j + AHEAD, count - 1)])
        nonzero += store_leaf(nodes, leaves[j], values[j])
    meta[NONZERO] += nonzero
    refresh_all(nodes, meta, leaves, count)
    return OK


@kernel
def write(nodes: Array, meta: Array, indices: Array, values: Array, low: float, high: float) -> int:
    count = len(indices)
    caller = begin_work(count)
    fault = write_all(pointer(nodes), pointer(meta), pointer(indices), count, pointer(values), low, high)
    end_work(caller)
    return fault


@routine
def read_all(values: Pointer, size: int, total_at: int, leaves: Pointer, count: int, out: Pointer) -> int:
    """Look up `values[:size]`. With `total_at` >= 0 divide by `values[total_at]`, unless that is 0."""
    if any_bad_index(leaves, count, size):
        return BAD_INDEX
    total = values[total_at] if total_at >= 0 and values[total_at] > 0.0 else 1.0
    for j in range(count):
        out[j] = values[leaves[j]] / total
    return OK


@kernel
def read(values: Array, size: int, total_at: int, indices: Array, out: Array) -> int:
    caller = begin_work(len(indices))
    fault = read_all(pointer(values), size, total_at, pointer(indices), len(indices), pointer(out))
    end_work(caller)
    return fault


@routine
def reduce_all(
    nodes: Pointer, meta: Pointer, starts: Pointer, stops: Pointer, count: int, out: Pointer
) -> int:
    """Combine half-open ranges of leaves."""
    for j in range(count):
        if bad_range(starts[j], stops[j], meta[CAPACITY]):
            return BAD_RANGE
    for j in range(count):
        out[j] = reduce_range(nodes, meta, starts[j], stops[j])
    return OK


@kernel
def reduce(nodes: Array, meta: Array, starts: Array, stops: Array, out: Array) -> int:
    caller = begin_work(len(out))
    fault = reduce_all(pointer(nodes), pointer(meta), pointer(starts), pointer(stops), len(out), pointer(out))
    end_work(caller)
    return fault


@routine
def search_all(nodes: Pointer, meta: Pointer, targets: Pointer, count: int, out: Pointer) -> int:
    """Find the leaf of each prefix sum."""
    total = nodes[root(meta)]
    if count and total == 0.0:
        return NO_MASS
    if any_bad_value(targets, count, 0.0, total):
        return BAD_VALUE
    if count == 1:
        out[0] = find_leaf(nodes, meta, targets[0])
        return OK
    chunk = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            chunk[j] = targets[start + j]
        descend_all(nodes, meta, chunk, shifted(out, start), size)
    return OK


@kernel
def search(nodes: Array, meta: Array, targets: Array, out: Array) -> int:
    caller = begin_work(len(targets))
    fault = search_all(pointer(nodes), pointer(meta), pointer(targets), len(targets), pointer(out))
    end_work(caller)
    return fault


@routine
def sample_all(
    nodes: Pointer, meta: Pointer, stream: Pointer, first: int, strata: int, count: int, out: Pointer
) -> int:
    """Draw with replacement, and move the stream.

    With `strata` > 0, draw j comes from slice `(first + j) % strata` of the total.
    """
    if count and nodes[root(meta)] == 0.0:
        return NO_MASS
    draw_all(nodes, meta, stream[KEY], stream[COUNTER] - first, 0, first, strata, out, count)
    stream[COUNTER] += count
    return OK


@kernel
def _sample(nodes: Array, meta: Array, stream: Array, first: int, strata: int, out: Array) -> int:
    caller = begin_work(len(out))
    fault = sample_all(pointer(nodes), pointer(meta), pointer(stream), first, strata, len(out), pointer(out))
    end_work(caller)
    return fault


def sample(nodes: Array, meta: Array, stream: Array, strata: int, out: Array) -> int:
    if len(out) < pool.PARALLEL:
        return _sample(nodes, meta, stream, 0, strata, out)
    return pool.split(stream, len(out), lambda own, a, b: _sample(nodes, meta, own, a, strata, out[a:b]))


@routine
def sample_distinct_all(
    nodes: Pointer, meta: Pointer, stream: Pointer, width: int, saved: Pointer, count: int, out: Pointer
) -> int:
    """Draw rows of `width` > 0 distinct leaves, in rounds, and move the stream.

    `saved` is scratch for `width` floats. The tree ends as it began.
    """
    if width > meta[NONZERO]:
        return TOO_FEW
    drawn = scratch(ROUND, np.int64)
    for first in range(0, count, width):
        row = shifted(out, first)
        done = attempt = 0
        size = round_size(ROUND, width)
        while size:
            draw_all(nodes, meta, stream[KEY], stream[COUNTER] + first, attempt, 0, 0, drawn, size)
            before, done = done, keep_first(nodes, drawn, size, row, saved, done)
            size = round_size(done - before, width - done)
            if size:
                refresh_all(nodes, meta, shifted(row, before), done - before)
            attempt += 1
        for j in range(done):
            nodes[row[j]] = saved[j]
        if attempt > 1:
            refresh_all(nodes, meta, row, done)
        if done < width:  # Only where a processor takes the last weights, denormals, for zero.
            return TOO_FEW
    stream[COUNTER] += count
    return OK


@kernel
def _sample_distinct(nodes: Array, meta: Array, stream: Array, saved: Array, out: Array) -> int:
    caller = begin_work(len(out) * 4)
    fault = sample_distinct_all(
        pointer(nodes), pointer(meta), pointer(stream), len(saved), pointer(saved), len(out), pointer(out)
    )
    end_work(caller)
    return fault


def sample_distinct(nodes: Array, meta: Array, stream: Array, width: int, out: Array) -> int:
    return _sample_distinct(nodes, meta, stream, np.empty(width), out)
