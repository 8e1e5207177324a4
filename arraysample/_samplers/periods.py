"""A mixture's tree of sources between two changes of weights. `kernels.shared.mixture` describes it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..kernels.shared.mixture import ONE, split

_WEIGHT_BITS = 128  # As integers the weights add up exactly. What this drops of them no position could show.


class Period(NamedTuple):
    """`tree` is the kernels' words for the positions from `start`, in the shape `[3 * width]`."""

    start: int
    weights: np.ndarray
    tree: np.ndarray

    def at(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's phase at a position, and how many items each leaf has given before it."""
        width = len(self.tree) // 3
        ratios, phases = self.tree[: 2 * width].reshape(width, 2).T.copy()
        counts = np.array([position - self.start], np.uint64)
        while len(counts) < width:
            level = slice(len(counts), 2 * len(counts))
            left, phases[level] = split(counts, ratios[level], phases[level])
            counts = np.column_stack([left, counts - left]).ravel()
        return phases, counts + self.tree[2 * width :]


def _ratios(weights: np.ndarray, width: int) -> np.ndarray:
    """Return the share of each node's weight that its left child has."""
    with np.errstate(under="ignore"):
        scaled = np.ldexp(weights, _WEIGHT_BITS - math.frexp(weights.max())[1])
    sums, ratios = np.zeros(width, object), np.zeros(width, np.uint64)
    sums[: len(weights)] = list(map(int, scaled.tolist()))
    while len(sums) > 1:
        left, sums = sums[::2], sums[::2] + sums[1::2]
        ratios[len(sums) : 2 * len(sums)] = (left * ONE + sums // 2) // np.maximum(sums, 1)
    return ratios


def next_period(last: Period | None, start: int, weights: np.ndarray) -> Period:
    """Phases carry over, since a rare source would never come up if short periods each began anew."""
    width = 1 << (len(weights) - 1).bit_length()
    phases, counts = (
        last.at(start) if last else (np.full(width, ONE // 2, np.uint64), np.zeros(width, np.uint64))
    )
    return Period(start, weights, np.append(np.column_stack([_ratios(weights, width), phases]), counts))
