"""Positions of a mixture."""

from __future__ import annotations

from ..shared.layout import OK
from .launcher import Array, Launcher


def read_mixture(
    gpu: Launcher,
    arrays: tuple[Array, ...],
    depth: int,
    positions: Array,
    start: int,
    step: int,
    sources: Array,
    indices: Array,
) -> int:
    asked = positions, positions.size, start, step, sources.size, sources, indices
    gpu.spread(
        "read_mixture", sources.size, *arrays, arrays[0].size, depth, *asked, *gpu.new_call("read_mixture")
    )
    return OK
