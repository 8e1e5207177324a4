"""Tree kernels."""

from __future__ import annotations

import numpy as np

from ..shared.layout import NONZERO, OK
from ..shared.tree import ROUND
from .launcher import Array, Launcher, one_block, take_draws
from .protocol import REFRESH, SET
from .twins import twin
from .writes import write_batch


def fill(gpu: Launcher, nodes: Array, meta: Array, values: Array, low: float, high: float) -> int:
    """This one waits for its fault code, since there is no earlier tree to fall back on."""
    call = gpu.new_call("fill")
    meta[NONZERO : NONZERO + 1].fill(0)
    gpu.spread("fill_leaves", nodes.size, nodes, nodes.size, meta, values, values.size, low, high, *call)
    # With a count of all the nodes every level is recomputed whole, so no list of leaves is needed.
    gpu.run(write_batch(gpu, call, nodes, meta, SET, nodes.size, first_phase=REFRESH))
    return gpu.outcome()


def write(
    gpu: Launcher, nodes: Array, meta: Array, indices: Array, values: Array, low: float, high: float
) -> int:
    gpu.run(
        write_batch(gpu, gpu.new_call("write"), nodes, meta, SET, indices.size, indices, values, low, high)
    )
    return OK


read = twin("read", called=lambda total_at: "read" if total_at < 0 else "read_shares")
reduce, search, _sample = map(twin, ("reduce", "search", "sample"))


def sample(gpu: Launcher, nodes: Array, meta: Array, stream: np.ndarray, strata: int, out: Array) -> int:
    if out.size:
        _sample(gpu, nodes, meta, stream, strata, out)
    return gpu.draw_outcome(meta, stream, out.size)


def sample_one(gpu: Launcher, nodes: Array, meta: Array, stream: np.ndarray) -> int:
    """Wait, and return the draw itself, or -1 if the tree has no mass."""
    if not meta[NONZERO : NONZERO + 1].get().item():
        return -1
    out = gpu.driver.empty(1, np.int64)
    sample(gpu, nodes, meta, stream, 0, out)
    return out.get().item()


def sample_distinct(
    gpu: Launcher, nodes: Array, meta: Array, stream: np.ndarray, width: int, out: Array
) -> int:
    """Each round changes the tree for the next, so one block does them all."""
    saved, scratch = gpu.driver.empty(width, np.float64), gpu.driver.empty(2 * ROUND, np.int64)
    call = gpu.new_call("sample_distinct")
    arguments = (nodes, meta, *take_draws(stream, out.size), width, out.size, out, saved, scratch, *call)
    gpu.driver.launch("sample_distinct", 1, one_block(min(width, ROUND)), arguments)
    return OK
