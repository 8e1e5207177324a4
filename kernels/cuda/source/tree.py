"""The kernels that read a tree. After a rejection their results are zeros, which are in bounds."""

from __future__ import annotations

from ...shared import shared
from ...shared.layout import BAD_RANGE, BAD_VALUE, CAPACITY, DEPTH, NO_MASS
from ...shared.philox import uniform
from ...shared.power import bits_of
from ...shared.signatures import Floats, Ints
from ...shared.tree import bad_index, bad_range, bad_value, descend, reduce_range, root, scale, stratify
from .common import Call, Draws, check_indices, reject, thread, threads, twin


@twin
def read(values: Floats, size: int, total_at: int, indices: Ints, out: Floats, call: Call) -> None:
    check_indices(indices, size, call)
    total = values[total_at] if total_at >= 0 and values[total_at] > 0.0 else 1.0
    for j in range(thread(), len(out), threads()):
        out[j] = 0.0 if bad_index(indices[j], size) else values[indices[j]] / total


@twin
def reduce(nodes: Floats, meta: Ints, starts: Ints, stops: Ints, out: Floats, call: Call) -> None:
    capacity = meta[CAPACITY]
    for j in range(thread(), len(out), threads()):
        start, stop = starts[j], stops[j]
        if bad_range(start, stop, capacity):
            # The position's lowest bit says which end is bad.
            end = 0 if bad_index(start, capacity + 1) else 1
            reject(call, BAD_RANGE, 2 * j + end, stop if end else start, capacity + 1)
            out[j] = 0.0
        else:
            out[j] = reduce_range(nodes, meta, start, stop)


@twin
def search(nodes: Floats, meta: Ints, targets: Floats, out: Ints, call: Call) -> None:
    total = nodes[root(meta)]
    for j in range(thread(), len(out), threads()):
        if total == 0.0 or bad_value(targets[j], 0.0, total):
            code = BAD_VALUE if total else NO_MASS
            reject(call, code, j, bits_of(targets[j]), bits_of(total))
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


@twin
def sample(nodes: Floats, meta: Ints, stream: Draws, strata: int, out: Ints, call: Call) -> None:
    key, counter = stream
    if thread() == 0 and nodes[root(meta)] == 0.0:
        reject(call, NO_MASS, 0, 0, 0)
    for j in range(thread(), len(out), threads()):
        out[j] = draw_leaf(nodes, meta, key, counter, 0, strata, j)
