"""Sampling from a tree without replacement, in the CPU's rounds, with a thread for each draw of a round."""

from __future__ import annotations

from numba import cuda

from ...shared import shared
from ...shared.layout import DEPTH, NONZERO, TOO_FEW
from ...shared.signatures import Floats, Ints
from ...shared.tree import ROUND, round_size
from ..protocol import LISTED
from .common import kernel, reject, shifted, thread, threads
from .tree import draw_leaf
from .write import refresh_level


@shared
def _refresh(nodes: Floats, meta: Ints, leaves: Ints, count: int) -> None:
    for level in range(meta[DEPTH]):
        cuda.syncthreads()
        refresh_level(nodes, meta, level, (LISTED, leaves, count))
    cuda.syncthreads()


@shared
def _keep_first(nodes: Floats, item: int, size: int, scratch: Ints, out: Ints, saved: Floats) -> int:
    """`keep_first` for a block, each of whose first `size` threads holds an item. Return the number kept."""
    me = thread()
    drawn, is_first = scratch, shifted(scratch, ROUND)
    first = me < size
    if first:
        drawn[me] = item
    cuda.syncthreads()
    if first:
        for other in range(me):
            first &= drawn[other] != item
        is_first[me] = first
    cuda.syncthreads()
    kept = place = 0
    for other in range(size):
        place = kept if other == me else place
        kept += is_first[other]
    if first:
        out[place] = item
        saved[place] = nodes[item]
        nodes[item] = 0.0
    return kept


@kernel
def sample_distinct(
    nodes: Floats,
    meta: Ints,
    key: int,
    counter: int,
    width: int,
    count: int,
    out: Ints,
    saved: Floats,
    scratch: Ints,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """One block, of at least as many threads as a round has draws. `scratch` has 2 * ROUND words."""
    if width > meta[NONZERO]:
        reject((status, report, ticket), TOO_FEW, 0, width, meta[NONZERO])
        return
    for first in range(0, count, width):
        row = shifted(out, first)
        done = attempt = 0
        size = round_size(ROUND, width)
        while size:
            item = (
                draw_leaf(nodes, meta, key, counter + first, attempt, 0, thread()) if thread() < size else -1
            )
            kept = _keep_first(nodes, item, size, scratch, shifted(row, done), shifted(saved, done))
            size = round_size(kept, width - done - kept)
            if size:
                _refresh(nodes, meta, shifted(row, done), kept)
            done += kept
            attempt += 1
        cuda.syncthreads()
        for j in range(thread(), width, threads()):
            nodes[row[j]] = saved[j]
        _refresh(nodes, meta, row, width if attempt > 1 else 0)
