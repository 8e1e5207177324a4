"""Index plans that move the rows of ragged sequences between their layouts, each built in linear time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.host import to_numpy
from .._checks.arguments import MAX_ITEMS
from .stacking import as_array


def checked_lengths(lengths: Any, name: str) -> np.ndarray:
    """Return an int64 copy of one non-negative length per sequence."""
    array = as_array(lengths, name)
    if len(array.shape) != 1:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it must hold one length per sequence.")
    if array.shape[0] > MAX_ITEMS:
        raise ValueError(f"{name} holds {array.shape[0]} sequences; the limit is {MAX_ITEMS}.")
    array = to_numpy(array)
    if not array.size:
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {array.dtype}; lengths must be integers.")
    if array.min() < 0:
        index = int(array.argmin())
        raise ValueError(f"{name}[{index}] is {array[index]}; lengths must be non-negative.")
    # The first test keeps the sum from wrapping around.
    if int(array.max()) > MAX_ITEMS or array.sum(dtype=np.int64) > MAX_ITEMS:
        raise ValueError(f"{name} adds up to more than {MAX_ITEMS} rows. Split the batch.")
    return array.astype(np.int64)


def padding_mask(lengths: np.ndarray, multiple: int) -> np.ndarray:
    width = -(-int(lengths.max(initial=0)) // multiple) * multiple
    return np.arange(width) < lengths[:, None]


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _inverse(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


class _lazy:
    """`functools.cached_property` without the lock, which before Python 3.12 a fork could inherit held."""

    def __init__(self, build: Callable[[Any], np.ndarray]) -> None:
        self._build = build

    def __get__(self, plans: Any, owner: type | None = None) -> np.ndarray:
        return plans.__dict__.setdefault(self._build.__name__, self._build(plans))


class Plans:
    """The plans for one list of lengths. Each is built on first use and never leaves the package."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.offsets = offsets_of(lengths)
        self.count = len(lengths)
        self.total = int(self.offsets[-1])
        self.longest = int(lengths.max(initial=0))

    @_lazy
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(self.count), self.lengths)

    @_lazy
    def positions(self) -> np.ndarray:
        return np.arange(self.total) - np.repeat(self.offsets[:-1], self.lengths)

    @_lazy
    def sorted_indices(self) -> np.ndarray:
        # NumPy sorts 16-bit keys by radix, so two stable passes order any lengths in linear time.
        shortfall = self.longest - self.lengths
        order = np.argsort(shortfall.astype(np.uint16), kind="stable")
        if self.longest >> 16:
            order = order[np.argsort((shortfall[order] >> 16).astype(np.uint16), kind="stable")]
        return order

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
