"""Which shard each new item, index and draw belongs to."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..._checks.arguments import Integer, item_count, whole_number

_LONGEST_RUN = 256
_FEWEST_LAPS = 64


class Partition:
    """Shard s owns `sizes[s]` consecutive indices, from `starts[s]` on."""

    def __init__(self, capacity: Integer, shards: Integer) -> None:
        self.capacity = item_count(capacity)
        self.shards = whole_number(shards, "shards", 1, self.capacity)
        smallest, extra = divmod(self.capacity, self.shards)
        self.sizes = smallest + (np.arange(self.shards) < extra).astype(np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        # Long runs let a small extend reach one shard, however many there are. Short ones fill evenly.
        self._run = min(max(1, smallest // _FEWEST_LAPS), _LONGEST_RUN)
        self._in_whole_laps = smallest // self._run * self._run

    def owners(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, indices, "right") - 1

    def deal(self, turn: int, count: int) -> np.ndarray:
        """Return the shards of the next `count` items, which go to each shard in turn, a run at a time.

        Any `capacity` consecutive turns fill every shard exactly, so one writer's items form one ring.
        """
        turns = (turn + np.arange(count, dtype=np.int64)) % self.capacity
        past_laps = turns - self._in_whole_laps * self.shards
        last_lap = np.searchsorted(np.cumsum(self.sizes - self._in_whole_laps), past_laps, "right")
        return np.where(past_laps < 0, turns // self._run % self.shards, last_lap)


def group(owners: np.ndarray, also: Iterable[int] = ()) -> dict[int, np.ndarray]:
    """Return each shard's positions in `owners`, in order. Shards in `also` are there even with none."""
    shards = sorted({*also, *np.flatnonzero(np.bincount(owners)).tolist()})
    return {shard: np.flatnonzero(owners == shard) for shard in shards}


def split(fractions: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shard that each fraction of all the mass falls in, and the fraction within that shard."""
    shares = totals / totals.max()  # The totals themselves could overflow when added.
    edges = np.concatenate([[0.0], np.cumsum(shares)])
    targets = fractions * edges[-1]
    # Rounding can push a target past the last shard that has mass.
    owners = np.minimum(np.searchsorted(edges, targets, "right") - 1, np.flatnonzero(shares)[-1])
    return owners, np.minimum((targets - edges[owners]) / shares[owners], 1.0)
