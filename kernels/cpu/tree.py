"""Tree kernels."""

from __future__ import annotations

import numpy as np

from ..shared.layout import (
    BAD_INDEX,
    BAD_RANGE,
    BAD_VALUE,
    CAPACITY,
    COUNTER,
    DEPTH,
    DRAWN_BEFORE,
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
from ..shared.signatures import Floats, Ints, Mutable
from ..shared.tree import (
    ROUND,
    bad_range,
    bad_value,
    identity,
    keep_first,
    reduce_range,
    root,
    round_size,
)
from .intrinsics import prefetch, scratch, shifted
from .jit import kernel
from .single import find_leaf, set_leaf
from .walk import AHEAD, CHUNK, any_bad_index, any_bad_value, descend_all, draw_all, refresh_all, store_leaf


@kernel(lambda nodes: len(nodes) // 8)
def fill(nodes: Mutable[Floats], meta: Mutable[Ints], values: Floats, low: float, high: float) -> int:
    """Make a tree in uninitialised `nodes`. Its first leaves are `values`; the rest are unset."""
    bad = False
    nonzero = 0
    for j in range(len(values)):
        bad |= bad_value(values[j], low, high)
        nonzero += values[j] > 0.0
        nodes[j] = values[j]
    unset = identity(meta[OP])
    for j in range(len(values), meta[OFFSETS + 1]):
        nodes[j] = unset
    # The rest is computed, except for the padding in each level's last group, in every copy.
    inner = root(meta) + FAN - meta[OFFSETS + 1]
    for level in range(1, meta[DEPTH] + 1):
        last = meta[OFFSETS + level + 1] - FAN if level < meta[DEPTH] else root(meta)
        for first in range(last, len(nodes), inner):
            for k in range(FAN):
                nodes[first + k] = unset
    meta[NONZERO] = nonzero
    # With a count of the capacity every level is recomputed whole, so the list of leaves is never read.
    refresh_all(nodes, meta, meta, meta[CAPACITY])
    return BAD_VALUE if bad else OK


@kernel("indices")
def write(
    nodes: Mutable[Floats], meta: Mutable[Ints], indices: Ints, values: Floats, low: float, high: float
) -> int:
    """Set leaves. Among duplicates the last wins."""
    count = len(indices)
    if any_bad_index(indices, count, meta[CAPACITY]):
        return BAD_INDEX
    if any_bad_value(values, count, low, high):
        return BAD_VALUE
    if count == 1 and meta[PREFIX_GAP] and not meta[LEAST_GAP]:
        set_leaf(nodes, meta, indices[0], values[0])
        return OK
    nonzero = 0
    for j in range(count):
        prefetch(nodes, indices[min(j + AHEAD, count - 1)])
        nonzero += store_leaf(nodes, indices[j], values[j])
    meta[NONZERO] += nonzero
    refresh_all(nodes, meta, indices, count)
    return OK


@kernel("indices")
def read(values: Floats, size: int, total_at: int, indices: Ints, out: Mutable[Floats]) -> int:
    """Look up `values[:size]`. With `total_at` >= 0 divide by `values[total_at]`, unless that is 0."""
    if any_bad_index(indices, len(indices), size):
        return BAD_INDEX
    total = values[total_at] if total_at >= 0 and values[total_at] > 0.0 else 1.0
    for j in range(len(indices)):
        out[j] = values[indices[j]] / total
    return OK


@kernel("out")
def reduce(nodes: Floats, meta: Ints, starts: Ints, stops: Ints, out: Mutable[Floats]) -> int:
    """Combine half-open ranges of leaves."""
    for j in range(len(out)):
        if bad_range(starts[j], stops[j], meta[CAPACITY]):
            return BAD_RANGE
    for j in range(len(out)):
        out[j] = reduce_range(nodes, meta, starts[j], stops[j])
    return OK


@kernel("targets")
def search(nodes: Floats, meta: Ints, targets: Floats, out: Mutable[Ints]) -> int:
    """Find the leaf of each prefix sum."""
    count, total = len(targets), nodes[root(meta)]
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


@kernel("out", parts=["out"])
def sample(nodes: Floats, meta: Ints, stream: Mutable[Ints], strata: int, out: Mutable[Ints]) -> int:
    """Draw with replacement, and move the stream. With `strata` > 0, draw j is from slice `j % strata`."""
    if len(out) and nodes[root(meta)] == 0.0:
        return NO_MASS
    first = stream[DRAWN_BEFORE] if len(stream) > DRAWN_BEFORE else 0
    draw_all(nodes, meta, stream[KEY], stream[COUNTER] - first, 0, first, strata, out, len(out))
    stream[COUNTER] += len(out)
    return OK


@kernel(lambda out: 4 * len(out), scratch=lambda width: [width])
def sample_distinct(
    nodes: Mutable[Floats],
    meta: Ints,
    stream: Mutable[Ints],
    width: int,
    out: Mutable[Ints],
    saved: Mutable[Floats],
) -> int:
    """Draw rows of `width` > 0 distinct leaves, in rounds, and move the stream. The tree ends as it began."""
    if width > meta[NONZERO]:
        return TOO_FEW
    drawn = scratch(ROUND, np.int64)
    for first in range(0, len(out), width):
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
    stream[COUNTER] += len(out)
    return OK
