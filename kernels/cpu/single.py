"""One draw, search or write at a time, where there is no batch to hide a cache miss behind."""

from __future__ import annotations

from ..shared.alias import resolve, slot_and_coin
from ..shared.layout import COUNTER, DEPTH, FAN, FAN_BITS, KEY, NONZERO, OFFSETS, PREFIX_GAP
from ..shared.signatures import Floats, Ints, Mutable, Words
from ..shared.tree import Pointer, choose_child, draw_target, root
from .intrinsics import I64, Builder, place, prefetch, shifted
from .jit import intrinsic, kernel, routine
from .walk import step_down, store_leaf


@intrinsic
def _next_counter(builder: Builder, stream: Pointer) -> int:
    """Take a counter in one step, since the threads of a user's compiled code hold no lock."""
    return builder.atomic_rmw("add", place(builder, stream, COUNTER), I64(1), "monotonic")


@routine
def find_leaf(nodes: Pointer, meta: Pointer, target: float) -> int:
    """Return the leaf of a prefix sum, in a tree with mass."""
    gap = meta[PREFIX_GAP]
    first = 0
    for level in range(meta[DEPTH] - 1, 0, -1):
        sums = shifted(nodes, meta[OFFSETS + level])
        if level <= 2:
            # The next group is one of eight that lie in a row, so it can be fetched before it is chosen.
            below = shifted(nodes, first * FAN + (meta[OFFSETS + 1] + gap if level == 2 else 0))
            for k in range(FAN):
                prefetch(below, k * FAN)
        child, target = step_down(sums, gap, first, target)
        first = (first + child) * FAN
    return first + choose_child(nodes, first, target)[0]


@kernel()
def sample_one(nodes: Floats, meta: Ints, stream: Mutable[Ints]) -> int:
    """Return a draw and move the stream, or return -1 if the tree has no mass."""
    total = nodes[root(meta)]
    if total == 0.0:
        return -1
    return find_leaf(nodes, meta, draw_target(total, stream[KEY], _next_counter(stream), 0))


@routine
def set_leaf(nodes: Pointer, meta: Pointer, index: int, value: float) -> None:
    """Write a checked leaf of a sum tree that keeps running sums and no least values."""
    gap = meta[PREFIX_GAP]
    meta[NONZERO] += store_leaf(nodes, index, value)
    for level in range(meta[DEPTH]):
        index >>= FAN_BITS
        group = shifted(nodes, meta[OFFSETS + level] + index * FAN)
        running = group[0]
        if level:
            group[gap] = running
        for k in range(1, FAN):
            running += group[k]
            if level:
                group[gap + k] = running
        nodes[meta[OFFSETS + level + 1] + index] = running


@kernel()
def sample_one_alias(table: Words, stream: Mutable[Ints]) -> int:
    """Return a draw from an alias table, and move the stream."""
    slot, coin = slot_and_coin(len(table), stream[KEY], _next_counter(stream), 0)
    return resolve(table[slot], slot, coin)
