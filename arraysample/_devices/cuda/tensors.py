"""torch's tensors as the kernels' arrays. A hand-off through DLPack would take longer than a launch."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from ..._arrays.dtypes import DType
from ..._arrays.frameworks import treat_as
from ..._arrays.ops import CUPY, TORCH


class TorchArray:
    """A contiguous tensor that passes for a CuPy array. Only what a launch does not need makes a real one."""

    __slots__ = ("address", "dtype", "itemsize", "ndim", "shape", "size", "tensor")

    def __init__(self, tensor: Any, shape: tuple[int, ...], size: int, dtype: np.dtype) -> None:
        self.tensor, self.address = tensor, tensor.data_ptr()
        self.shape, self.ndim, self.size = shape, len(shape), size
        self.dtype, self.itemsize = dtype, dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: Any) -> TorchArray:
        tensor = self.tensor.reshape(*shape)
        return TorchArray(tensor, tuple(tensor.shape), self.size, self.dtype)

    def ravel(self) -> TorchArray:
        return self if self.ndim == 1 else self.reshape(self.size)

    def __getattr__(self, name: str) -> Any:
        return getattr(as_cupy(self), name)

    def __getitem__(self, key: Any) -> Any:
        return as_cupy(self)[key]


treat_as(TorchArray, CUPY)


def as_cupy(value: Any) -> Any:
    """Return a `TorchArray` as a real CuPy array that keeps its tensor alive, and anything else as it is."""
    if type(value) is not TorchArray:
        return value
    cupy, tensor = sys.modules["cupy"], value.tensor
    memory = cupy.cuda.UnownedMemory(value.address, value.size * value.itemsize, tensor, tensor.get_device())
    return cupy.ndarray(value.shape, value.dtype, cupy.cuda.MemoryPointer(memory, 0))


class Tensors:
    """The tensors of one GPU, for an object that runs on torch's stream. None stands for an unusual one."""

    def __init__(self, ordinal: int) -> None:
        torch = TORCH.module
        self._type, self._ordinal = torch.Tensor, ordinal
        self._dtypes = {getattr(torch, dtype.name): dtype for dtype in map(np.dtype, "?bBhilefd")}
        self._makers: dict[DType, tuple[Any, np.dtype]] = {}

    def borrow(self, value: Any) -> TorchArray | None:
        if type(value) is not self._type or not value.is_cuda or value.get_device() != self._ordinal:
            return None
        dtype = self._dtypes.get(value.dtype)
        if dtype is None or not value.is_contiguous() or value.is_neg():
            return None
        return TorchArray(value, tuple(value.shape), value.numel(), dtype)

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> TorchArray | None:
        """Allocate a result from torch's allocator, on its current stream."""
        if dtype not in self._makers:
            torch, plain = TORCH.module, np.dtype(dtype)
            if plain not in self._dtypes.values():
                return None
            example = torch.empty(
                0, dtype=getattr(torch, plain.name), device=torch.device("cuda", self._ordinal)
            )
            self._makers[dtype] = example.new_empty, plain
        make, dtype = self._makers[dtype]
        if isinstance(shape, tuple):
            return TorchArray(make(shape), shape, math.prod(shape), dtype)
        return TorchArray(make(shape), (shape,), shape, dtype)
