"""Draws from weights that do not change: whole, by row, with exclusions, or as a mixture."""

from __future__ import annotations

import numpy as np

from ..shared.layout import OK
from .elementwise import ALIAS_DRAW
from .launcher import Array, Launcher, take_draws
from .protocol import pieces_of
from .twins import twin


def sample_alias(gpu: Launcher, table: Array, stream: np.ndarray, out: Array) -> int:
    gpu.driver.apply(ALIAS_DRAW.kernel, table, *take_draws(stream, out.size), out)
    return OK


def sample_one_alias(gpu: Launcher, table: Array, stream: np.ndarray) -> int:
    """Wait, and return the draw itself."""
    out = gpu.driver.empty(1, np.int64)
    sample_alias(gpu, table, stream, out)
    return out.get().item()


sample_rows = twin("sample_rows")
sample_ranges = twin("sample_ranges", lambda rows, replace, width: rows.size * pieces_of(replace, width))
sample_excluding = twin("sample_excluding", lambda width, out: out.size // width)
read_mixture = twin("read_mixture")
