"""Tree kernels."""

from __future__ import annotations

import numpy as np

from ..shared.layout import (
    BAD_INDEX,
    BAD_RANGE,
    BAD_VALUE,
    CAPACITY,
    DEPTH,
    FAN,
    NO_MASS,
    NONZERO,
    OFFSETS,
    OK,
    OP,
    TOO_FEW,
)
from ..shared.tree import ROUND, bad_range, bad_value, identity, keep_first, reduce_range, root, round_size
from . import pool
from .intrinsics import begin_work, end_work, pointer, prefetch, scratch, shifted
from .jit import kernel
from .walk import AHEAD, CHUNK, any_bad_index, any_bad_value, descend_all, draw_all, refresh_all, store_leaf

Array = np.ndarray


@kernel
def fill(nodes: Array, meta: Array, values: Array, low: float, high: float) -> int:
    """Make a tree in uninitialised `nodes`. Its first leaves are `values`, and the rest are unset."""
    tree, words, source = pointer(nodes), pointer(meta), pointer(values)
    caller = begin_work(meta[CAPACITY] // 8)
    bad = False
    nonzero = 0
    for j in range(len(values)):
        bad |= bad_value(source[j], low, high)
        nonzero += source[j] > 0.0
        tree[j] = source[j]
    unset = identity(words[OP])
    for j in range(len(values), words[OFFSETS + 1]):
        tree[j] = unset
    # The rest is computed, except for the padding in each level's last group, in every copy.
    inner = root(words) + FAN - words[OFFSETS + 1]
    for level in range(1, words[DEPTH] + 1):
        last = words[OFFSETS + level + 1] - FAN if level < words[DEPTH] else root(words)
        for first in range(last, len(nodes), inner):
            for k in range(FAN):
                tree[first + k] = unset
    words[NONZERO] = nonzero
    refresh_all(tree, words, words, words[CAPACITY])  # So large a count reads no index.
    end_work(caller)
    return BAD_VALUE if bad else OK


@kernel
def write(nodes: Array, meta: Array, indices: Array, values: Array, low: float, high: float) -> int:
    """Set leaves. Among duplicates the last wins."""
    tree, words, leaves, source = pointer(nodes), pointer(meta), pointer(indices), pointer(values)
    count = len(indices)
    if any_bad_index(leaves, count, words[CAPACITY]):
        return BAD_INDEX
    if any_bad_value(source, count, low, high):
        return BAD_VALUE
    caller = begin_work(count)
    nonzero = 0
    for j in range(count):
        prefetch(tree, leaves[min(j + AHEAD, count - 1)])
        nonzero += store_leaf(tree, leaves[j], source[j])
    words[NONZERO] += nonzero
    refresh_all(tree, words, leaves, count)
    end_work(caller)
    return OK


@kernel
def read(values: Array, size: int, total_at: int, indices: Array, out: Array) -> int:
    """Look up `values[:size]`. With `total_at` >= 0 divide by `values[total_at]`, unless that is 0."""
    source, leaves, result = pointer(values), pointer(indices), pointer(out)
    if any_bad_index(leaves, len(indices), size):
        return BAD_INDEX
    caller = begin_work(len(indices))
    total = source[total_at] if total_at >= 0 and source[total_at] > 0.0 else 1.0
    for j in range(len(indices)):
        result[j] = source[leaves[j]] / total
    end_work(caller)
    return OK


@kernel
def reduce(nodes: Array, meta: Array, starts: Array, stops: Array, out: Array) -> int:
    """Combine half-open ranges of leaves."""
    for j in range(len(out)):
        if bad_range(starts[j], stops[j], meta[CAPACITY]):
            return BAD_RANGE
    caller = begin_work(len(out))
    for j in range(len(out)):
        out[j] = reduce_range(pointer(nodes), pointer(meta), starts[j], stops[j])
    end_work(caller)
    return OK


@kernel
def search(nodes: Array, meta: Array, targets: Array, out: Array) -> int:
    """Find the leaf of each prefix sum."""
    tree, words, source = pointer(nodes), pointer(meta), pointer(targets)
    count = len(targets)
    total = tree[root(words)]
    if count and total == 0.0:
        return NO_MASS
    if any_bad_value(source, count, 0.0, total):
        return BAD_VALUE
    caller = begin_work(count)
    chunk = scratch(CHUNK, np.float64)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        for j in range(size):
            chunk[j] = source[start + j]
        descend_all(tree, words, chunk, shifted(pointer(out), start), size)
    end_work(caller)
    return OK


@kernel
def _sample(nodes: Array, meta: Array, key: int, counter: int, position: int, strata: int, out: Array) -> int:
    if len(out) and nodes[root(pointer(meta))] == 0.0:
        return NO_MASS
    caller = begin_work(len(out))
    draw_all(
        pointer(nodes), pointer(meta), key, counter, np.int64(0), position, strata, pointer(out), len(out)
    )
    end_work(caller)
    return OK


def sample(nodes: Array, meta: Array, key: int, counter: int, strata: int, out: Array) -> int:
    """Draw with replacement. With `strata` > 0, draw j comes from slice `j % strata` of the total."""
    if len(out) < pool.PARALLEL:
        return _sample(nodes, meta, key, counter, 0, strata, out)
    return pool.split(len(out), lambda a, b: _sample(nodes, meta, key, counter, a, strata, out[a:b]))


@kernel
def _sample_distinct(nodes: Array, meta: Array, key: int, counter: int, weights: Array, out: Array) -> int:
    tree, words, saved = pointer(nodes), pointer(meta), pointer(weights)
    width = len(weights)
    if width > words[NONZERO]:
        return TOO_FEW
    caller = begin_work(len(out) * 4)
    fault = OK
    drawn = scratch(ROUND, np.int64)
    zero = np.int64(0)  # A literal would compile `draw_all` once more.
    for first in range(0, len(out), width):
        row = shifted(pointer(out), first)
        done = attempt = zero
        size = round_size(ROUND, width)
        while size:
            draw_all(tree, words, key, counter + first, attempt, zero, zero, drawn, size)
            before, done = done, keep_first(tree, drawn, size, row, saved, done)
            size = round_size(done - before, width - done)
            if size:
                refresh_all(tree, words, shifted(row, before), done - before)
            attempt += 1
        for j in range(done):
            tree[row[j]] = saved[j]
        if attempt > 1:
            refresh_all(tree, words, row, done)
        if done < width:  # Only where a processor takes the last weights, denormals, for zero.
            fault = TOO_FEW
    end_work(caller)
    return fault


def sample_distinct(nodes: Array, meta: Array, key: int, counter: int, width: int, out: Array) -> int:
    """Draw rows of `width` > 0 distinct leaves, in rounds. The tree ends as it began."""
    return _sample_distinct(nodes, meta, key, counter, np.empty(width), out)
