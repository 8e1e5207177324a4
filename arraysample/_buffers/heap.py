"""The heap: bytes on the host that hold the values whose size varies. Call these under the lock.

Values never move, and nothing frees one. When the gaps between them run out, a sweep finds the new gaps from
the references that the rows still hold. So a value that was evicted, rewritten, refused or left by a killed
writer needs no care, and several rows may share one.

The heap begins with four int64: the start and end of the gap in use, the start of the next or 0, and the
values placed since the last sweep. A later gap begins with its own end and next. Zeros mean that a sweep is
due.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._schema.varying import damaged
from .staged import Staged

HEADER = 64

_HEAD, _GAP = struct.Struct("4q"), struct.Struct("2q")
_SLACK = 8  # A sweep leaves an eighth of the values' size free, or at least half of that.
_LEAST_SLACK, _LEAST_VALUES = 4096, 64  # So that a small heap is not swept by every call.

Reference = tuple[int, int, int]


def place_values(
    store: Any, staged: Sequence[Staged], known: Mapping[tuple[int, bytes], Reference] = {}
) -> list[Staged]:
    """Put the varying values of one call in the heap, and stage references in their place.

    Equal values of a field get equal references, as do those that are `known` by field number and bytes. That
    is how the kernels can compare a step with the `final` before it.
    """
    references = dict(known)
    fresh = {
        (field.number, value): field.varying.compressed
        for new in staged
        for field, values in zip(new.fields, new.leaves, strict=True)
        if field.varying
        for value in values.flat
        if value and (field.number, value) not in references
    }
    sizes = [len(value) for _, value in fresh]
    starts = _take_gaps(store.heap, sizes, max(store.capacity, _LEAST_VALUES))
    if starts is None:
        starts = _sweep(store, sizes)
    memory = store.heap.data
    for start, (key, compressed) in zip(starts, fresh.items(), strict=True):
        value = key[1]
        memory[start : start + len(value)] = value
        references[key] = start, len(value), zlib.crc32(value) if compressed else 0

    def finished(new: Staged) -> Staged:
        leaves = list(new.leaves)
        for place, field in enumerate(new.fields):
            if field.varying:
                listed = [references.get((field.number, value), (0, 0, 0)) for value in leaves[place].flat]
                leaves[place] = np.array(listed, np.int64).reshape(*new.axes, 3)
        return new.finish(leaves) if new.finish else new

    return list(map(finished, staged))


def _take_gaps(heap: np.ndarray, sizes: Sequence[int], most_values: float = np.inf) -> list[int] | None:
    """Return where values of these sizes go, or None if a sweep is due."""
    at, end, following, placed = _HEAD.unpack_from(heap.data)
    starts = []
    for size in sizes:
        while at + size > end:
            if not following:
                return None
            at, (end, following) = following, _GAP.unpack_from(heap.data, following)
        starts.append(at)
        at += size
    if placed > most_values:  # After a turn of the ring, smaller values may have made room to give back.
        return None
    _HEAD.pack_into(heap.data, 0, at, end, following, placed + len(sizes))
    return starts


def _sweep(store: Any, sizes: Sequence[int]) -> list[int]:
    """Find the gaps, resize the heap to suit what it holds, and return where values of these sizes go."""
    store.heap[:HEADER] = 0
    held = np.concatenate([np.zeros((1, 3), np.int64), *store.references()])[:, :2].clip(0, len(store.heap))
    starts, lengths = held[np.argsort(held[:, 0], kind="stable")].T
    # A gap starts after each value, at a whole word, and ends where the next value starts.
    gap_starts = np.maximum.accumulate(starts + lengths).clip(HEADER, len(store.heap)) + 7 & -8
    gap_ends = np.append(starts[1:], len(store.heap))
    live = int(lengths[np.diff(starts, prepend=-1) > 0].sum())
    typical, top, needed = live // max(int(np.count_nonzero(lengths)), 1), int(gap_starts[-1]), sum(sizes)
    slack = max(live // _SLACK, len(starts), _LEAST_SLACK)
    spare, wanted = int((gap_ends - gap_starts - typical).clip(0).sum()), max(needed, slack)
    size = len(store.heap) + (wanted - spare if spare < max(needed, slack // 2) else 0)
    size = top + wanted if size > 2 * (top + wanted) else size
    while True:
        store.home.resize_heap(store, size + 7 & -8)
        gap_ends[-1] = len(store.heap)
        wide = gap_ends - gap_starts >= _GAP.size
        _link(store.heap, gap_starts[wide], gap_ends[wide])
        found = _take_gaps(store.heap, sizes)
        if found is not None:
            return found
        store.heap[:HEADER] = 0
        size = max(size, top + needed + _GAP.size)  # The gaps were of the wrong sizes, so the last takes all.


def _link(heap: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    words = heap.view(np.int64)
    words[starts >> 3], words[(starts >> 3) + 1] = ends, np.append(starts[1:], 0)[: len(starts)]
    _HEAD.pack_into(heap.data, 0, 0, 0, starts[0] if len(starts) else 0, 0)


class HeapValues:
    """A state's array of some values, one after another. It is read when sliced, to save a second copy."""

    dtype = np.dtype(np.uint8)

    def __init__(self, heap: np.ndarray, references: np.ndarray, name: str) -> None:
        self._heap, self._starts, self._sizes = heap, references[:, 0], references[:, 1]
        if references[:, :2].min(initial=0) < 0 or (self._sizes > len(heap) - self._starts).any():
            raise damaged(name)
        self._ends = np.cumsum(self._sizes)
        self.shape = (int(self._sizes.sum()),)

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(self.shape[0])
        first, last = np.searchsorted(self._ends, [start, stop], "right").tolist()
        spans = zip(
            *(array[first : last + 1].tolist() for array in (self._starts, self._sizes, self._ends)),
            strict=True,
        )
        memory = self._heap.data
        pieces = [
            memory[at : at + size][max(start - end + size, 0) : stop - end + size] for at, size, end in spans
        ]
        return np.frombuffer(bytearray().join(pieces), np.uint8)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]
