"""Pickling a buffer's items without a second copy of them.

Both ends of a pickle keep every object in it alive until they finish. So the items travel in small
bytearrays, which each end empties after use.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._buffers.replay import ReplayBuffer
from ..._schema.varying import codec

_PIECE_BYTES = 1 << 19


def packed(raw: bytes, compress: bool) -> bytes:
    """Return a checksum and LZ4's block; or else drop the first zeros, which a stack has after a reset."""
    if not compress:
        return raw.lstrip(b"\0") or b"\0"
    block = codec().compress(raw)
    return zlib.crc32(block).to_bytes(4, "little") + block


def unpacked(stored: Any, size: int, compress: bool) -> bytes:
    if not compress:
        return stored.rjust(size, b"\0")
    if zlib.crc32(stored[4:]).to_bytes(4, "little") != stored[:4]:
        raise ValueError("A compressed observation of this buffer is damaged. Load another copy of its file.")
    return codec().decompress(stored[4:])


class _Call:
    """Is pickled as the function and arguments that `reduce` then returns, and unpickled as their result."""

    def __init__(self, reduce: Callable[[], tuple[Any, ...]]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce()


def _take_piece(rows: ReplayBuffer, piece: bytearray, compress: bool) -> None:
    rows.extend(pickle.loads(unpacked(piece, 0, compress)))
    piece.clear()


def in_pieces(rows: ReplayBuffer, new_rows: Callable[[], Any], compress: bool) -> tuple[_Call, list[_Call]]:
    """Return what unpickles as `new_rows()`, and what puts the items of `rows` into the same slots there."""
    target, last = _Call(lambda: (new_rows, ())), bytearray()

    def piece(slots: slice) -> tuple[Any, ...]:
        nonlocal last
        last.clear()
        last = bytearray(packed(pickle.dumps(rows[slots], 5), compress))
        return _take_piece, (target, last, compress)

    step = _PIECE_BYTES // sum(field.nbytes for field in rows[0].values()) + 1 if len(rows) else 1
    return target, [_Call(partial(piece, slice(start, start + step))) for start in range(0, len(rows), step)]
