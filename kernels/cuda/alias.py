"""Draws from weights that do not change: whole, by row, or with exclusions."""

from __future__ import annotations

import numpy as np

from ..shared.layout import FAN, OK
from ..shared.without_replacement import LINKS, scratch_groups
from .elementwise import ALIAS_DRAW
from .launcher import Array, Launcher, take_draws

_SCRATCH_GROUPS = 2**20  # About 140 MB. Past that, fewer threads share the rows.
_PIECE = 16  # Draws with replacement that repay a thread for opening its range.


def sample_alias(gpu: Launcher, table: Array, stream: np.ndarray, out: Array) -> int:
    gpu.driver.apply(ALIAS_DRAW.kernel, table, *take_draws(stream, out.size), out)
    return OK


def sample_one_alias(gpu: Launcher, table: Array, stream: np.ndarray) -> int:
    """Wait, and return the draw itself."""
    out = gpu.driver.empty(1, np.int64)
    sample_alias(gpu, table, stream, out)
    return out.get().item()


def sample_rows(
    gpu: Launcher, table: Array, offsets: Array, rows: Array, stream: np.ndarray, width: int, out: Array
) -> int:
    chosen = (offsets, offsets.size - 1, rows, rows.size)
    draws = (*take_draws(stream, out.size), width, out)
    gpu.spread("sample_rows", out.size, table, *chosen, *draws, *gpu.new_call("sample_rows"))
    return OK


def _scratch(gpu: Launcher, capacity: int, removals: int, tasks: int) -> tuple[Array, Array, int, int]:
    """Return the kernels' `sums`, `links`, `groups` and `workers`."""
    groups = scratch_groups(capacity, removals)
    workers = max(1, min(tasks, _SCRATCH_GROUPS // groups))
    empty = gpu.driver.empty
    return (
        empty(workers * groups * FAN, np.float64),
        empty(workers * groups * LINKS, np.int64),
        groups,
        workers,
    )


def sample_ranges(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    capacity: int,
    offsets: Array,
    rows: Array,
    replace: bool,
    one_shot: bool,
    stream: np.ndarray,
    width: int,
    out: Array,
) -> int:
    pieces = max(1, width // _PIECE) if replace else 1
    scratch = _scratch(gpu, capacity, 0 if replace else width, rows.size * pieces)
    chosen = (offsets, offsets.size - 1, rows, rows.size)
    draws = (int(replace), int(one_shot), *take_draws(stream, out.size), width, pieces, out)
    gpu.spread(
        "sample_ranges", scratch[-1], nodes, meta, *chosen, *draws, *scratch, *gpu.new_call("sample_ranges")
    )
    return OK


def sample_excluding(
    gpu: Launcher,
    table: Array,
    nodes: Array,
    meta: Array,
    excluded: Array,
    listed: int,
    stream: np.ndarray,
    width: int,
    out: Array,
) -> int:
    rows = out.size // width
    scratch = _scratch(gpu, table.size, listed, rows)
    draws = (excluded, listed, *take_draws(stream, out.size), width, rows, out)
    call = gpu.new_call("sample_excluding")
    gpu.spread("sample_excluding", scratch[-1], table, nodes, meta, *draws, *scratch, *call)
    return OK
