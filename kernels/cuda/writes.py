"""Launching the write kernel, through which every change to a tree goes."""

from __future__ import annotations

from ..shared.layout import FAN, FAN_BITS
from .launcher import ONE_BLOCK, Array, Call, Launch, Launcher, one_block, spread
from .protocol import CHECK, EVERY_PHASE, LISTED, MAX_THREADS, REFRESH

_MOST_ENTRIES = 2**31 - 1  # An owner word holds an entry's number.


def floats(values: Array) -> tuple[int, Array, Array]:
    """Return float32 or float64 values, or none, as three arguments of a kernel."""
    size = values.itemsize if values is not None and values.size else 0
    return size, values if size == 8 else None, values if size == 4 else None


def write_batch(
    gpu: Launcher,
    call: Call,
    nodes: Array,
    meta: Array,
    action: int,
    count: int,
    indices: Array = None,
    values: Array = None,
    low: float = 0.0,
    high: float = 0.0,
    stamps: Array = None,
    drawn: Array = None,
    source: int = LISTED,
    serials: int = 0,
    first_phase: int = CHECK,
) -> list[Launch]:
    """Return what applies `count` entries. `values` may be float32 or float64; empty arrays are not given."""
    if count > _MOST_ENTRIES and first_phase == CHECK:
        raise ValueError(f"One call can write at most {_MOST_ENTRIES} entries, not {count}. Split it.")
    owners = gpu.owners(nodes.size or stamps.size) if first_phase == CHECK else None
    entries = action, source, indices, count, drawn, 0 if drawn is None else drawn.size
    arguments = nodes, meta, owners, stamps, *entries, *floats(values), low, high, serials, *call
    if count <= ONE_BLOCK:
        return [("write", 1, one_block(count), (*arguments, first_phase, EVERY_PHASE))]
    # Each phase with much work is a launch of its own. One block does the small levels near the root.
    launches, phase, work = [], first_phase, count
    while True:
        if phase >= REFRESH:
            work = min(count, (nodes.size >> FAN_BITS * (phase - REFRESH)) // FAN + 1)
        if work <= ONE_BLOCK:
            break
        launches.append(spread("write", work, *arguments, phase, phase))
        phase += 1
    return [*launches, ("write", 1, MAX_THREADS, (*arguments, phase, EVERY_PHASE))]
