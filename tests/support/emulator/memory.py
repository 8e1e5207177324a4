"""Real `cupy.ndarray`s over host memory."""

from __future__ import annotations

import math

import cupy
import numpy as np

# Huge as an index and NaN as a float, so that a read of unwritten memory shows.
POISON = np.uint32(0x7FF7A5A5)
ALIGNMENT = 256


class Block(np.ndarray):
    """One allocation. It also serves as pinned memory, which has `ptr` and the buffer protocol."""

    ptr: int
    last_use: tuple[int, int] | None = None  # A stream, and its clock.


def new_block(size: int) -> Block:
    # The slack keeps a read just past one allocation from landing in the next.
    raw = np.full(math.ceil((size + 2 * ALIGNMENT) / 4), POISON).view(np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    block = raw[skip : skip + size].view(Block)
    block.ptr = raw.ctypes.data + skip
    return block


class Loan:
    """The owner of an array imported through DLPack: it keeps the lender alive, as a capsule does."""

    def __init__(self, lender: object, block: Block) -> None:
        self.lender = lender
        self.block = block


class Lease(Loan):
    """The owner of memory from a pool, to which it goes back unless `pool` has been set to None."""

    def __init__(self, allocator: str, pool: list[Block], size: int) -> None:
        super().__init__(allocator, pool.pop() if pool else new_block(size))
        self.pool: list[Block] | None = pool

    def __del__(self) -> None:
        if self.pool is not None:
            self.pool.append(self.block)


def pointer_to(block: Block, device: int, owner: object) -> cupy.cuda.MemoryPointer:
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, block.size, owner, device), 0)


def block_of(array: cupy.ndarray) -> Block:
    owner = array.data.mem._owner
    if hasattr(owner, "array"):  # A tensor.
        return block_of(owner.array)
    return owner.block if isinstance(owner, Loan) else owner


def host_view(array: cupy.ndarray) -> np.ndarray:
    """Return a NumPy array over the same bytes."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    block = block_of(array)
    return np.ndarray(array.shape, array.dtype, block, array.data.ptr - block.ptr, array.strides)
