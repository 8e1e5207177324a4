"""The indices that move the rows of ragged sequences between their layouts, each built in linear time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Return `range(start, start + length)` for each pair, one after another."""
    offsets = offsets_of(lengths)
    joined = np.repeat(starts - offsets[:-1], lengths)
    joined += np.arange(offsets[-1])
    return joined


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """Return the order of falling length, with ties in their given order."""
    # NumPy sorts 16-bit keys by radix, so two stable passes order any lengths in linear time.
    longest = lengths.max(initial=0)
    shortfall = longest - lengths
    order = np.argsort(shortfall.astype(np.uint16), kind="stable")
    if longest >> 16:
        order = order[np.argsort((shortfall[order] >> 16).astype(np.uint16), kind="stable")]
    return order


def _inverse(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


class _lazy:
    """`functools.cached_property` without the lock, which before Python 3.12 a fork could inherit held."""

    def __init__(self, build: Callable[[Segments], np.ndarray]) -> None:
        self._build = build

    def __get__(self, segments: Segments, owner: type | None = None) -> np.ndarray:
        return segments.__dict__.setdefault(self._build.__name__, self._build(segments))


class Segments:
    """Sequences whose rows lie end to end. Each index is built on first use, and never leaves the package."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.count = len(lengths)
        self.total = int(lengths.sum())
        self.longest = int(lengths.max(initial=0))

    @_lazy
    def offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    @_lazy
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(self.count, dtype=np.int64), self.lengths)

    @_lazy
    def positions(self) -> np.ndarray:
        return ranges(0, self.lengths)

    @_lazy
    def sorted_indices(self) -> np.ndarray:
        return longest_first(self.lengths)

    @_lazy
    def unsorted_indices(self) -> np.ndarray:
        return _inverse(self.sorted_indices)

    @_lazy
    def nonempty(self) -> np.ndarray:
        return np.flatnonzero(self.lengths)

    @_lazy
    def packed_unsorted_indices(self) -> np.ndarray:
        # Empty sequences sort last, so leaving them out changes no other sequence's rank.
        return self.unsorted_indices[self.nonempty]

    @_lazy
    def packed_sorted_indices(self) -> np.ndarray:
        return _inverse(self.packed_unsorted_indices)

    @_lazy
    def batch_sizes(self) -> np.ndarray:
        return self.count - np.cumsum(np.bincount(self.lengths))[:-1]

    @_lazy
    def unpack(self) -> np.ndarray:
        """Each row's place in the packed order: after all earlier steps, at its sequence's rank."""
        return offsets_of(self.batch_sizes)[self.positions] + np.repeat(self.unsorted_indices, self.lengths)

    @_lazy
    def pack(self) -> np.ndarray:
        return _inverse(self.unpack)
