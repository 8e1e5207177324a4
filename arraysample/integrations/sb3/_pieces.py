"""Pickling a buffer's items without a second copy of them.

Both ends of a pickle keep every object in it alive until they finish. So the items travel in small
bytearrays, which each end empties after use.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._buffers.replay import ReplayBuffer

_PIECE_BYTES = 1 << 19


class _Call:
    """Is pickled as the function and arguments that `reduce` then returns, and unpickled as their result."""

    def __init__(self, reduce: Callable[[], tuple[Any, ...]]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce()


def _take_piece(rows: ReplayBuffer, piece: bytearray) -> None:
    rows.extend(pickle.loads(piece))
    piece.clear()


def in_pieces(rows: ReplayBuffer, new_rows: Callable[[], ReplayBuffer]) -> tuple[_Call, list[_Call]]:
    """Return what unpickles as `new_rows()`, and what puts the items of `rows` into the same slots there."""
    target, last = _Call(lambda: (new_rows, ())), bytearray()

    def piece(slots: slice) -> tuple[Any, ...]:
        nonlocal last
        last.clear()
        last = bytearray(pickle.dumps(rows[slots], 5))
        return _take_piece, (target, last)

    step = _PIECE_BYTES // sum(field.nbytes for field in rows[0].values()) + 1 if len(rows) else 1
    return target, [_Call(partial(piece, slice(start, start + step))) for start in range(0, len(rows), step)]
