"""As much of a CUDA build of torch as the backend calls, over the emulated GPU.

It refuses what torch's `__dlpack__` refuses and orders streams as that does. Real tensors cannot hold
emulated memory.
"""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from tests.support.emulator.cupy_double import DLPACK_CUDA, Device, allocate, gpu
from tests.support.emulator.memory import Lease
from tests.support.emulator.streams import Stream


class Tensor:
    is_cuda = True

    def __init__(self, torch: Torch, array: cupy.ndarray, requires_grad: bool = False) -> None:
        self.torch = torch
        self.array = array
        self.dtype, self.shape = array.dtype, array.shape
        self.requires_grad = requires_grad
        self.device = types.SimpleNamespace(index=array.data.device_id)

    def get_device(self) -> int:
        return self.device.index

    def data_ptr(self) -> int:
        return self.array.data.ptr

    def numel(self) -> int:
        return self.array.size

    def is_contiguous(self) -> bool:
        return self.array.flags.c_contiguous

    def reshape(self, *shape: Any) -> Tensor:
        return Tensor(self.torch, self.array.reshape(*shape))

    def new_empty(self, shape: Any) -> Tensor:
        return self.torch.empty(shape, self.dtype, self.device)

    def clone(self) -> Tensor:
        result = self.new_empty(self.shape)
        with self.torch.stream_in_use.running():
            cupy.copyto(result.array, self.array)
        return result

    def record_stream(self, stream: Stream) -> None:
        """Keep the memory from reuse, but only if torch allocated it."""
        lease = self.array.data.mem._owner
        if isinstance(lease, Lease) and lease.lender == "torch":
            lease.pool = None

    def is_neg(self) -> bool:
        return False

    def detach(self) -> Tensor:
        return Tensor(self.torch, self.array)

    def resolve_neg(self) -> Tensor:
        return self

    is_conj, resolve_conj = is_neg, resolve_neg

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device.index

    def __dlpack__(self, *, stream: int) -> cupy.ndarray:
        if self.requires_grad or self.device.index != gpu().thread.device:
            raise BufferError("torch exports only detached tensors, from the current device")
        if stream == 2:
            raise BufferError("per-thread default stream is not supported.")
        with self.torch.stream_in_use.running():
            return self.array.__dlpack__(stream=stream)


class Torch(types.ModuleType):
    """Stands in `sys.modules["torch"]`. Like torch, it has a current stream that is not CuPy's."""

    Tensor = Tensor

    def __init__(self) -> None:
        super().__init__("torch")
        self.stream_in_use = gpu().streams[0]
        vars(self).update({dtype.name: dtype for dtype in map(np.dtype, "?bBhilefd")})
        self.utils = types.SimpleNamespace(
            dlpack=types.SimpleNamespace(to_dlpack=lambda tensor: tensor.array)
        )
        self.cuda = types.SimpleNamespace(
            current_stream=lambda device: types.SimpleNamespace(cuda_stream=self.stream_in_use.ptr),
            device=Device,
            is_initialized=lambda: True,
            is_available=lambda: True,
            is_current_stream_capturing=lambda: self.stream_in_use.capturing,
            stream=self._stream,
        )

    @contextlib.contextmanager
    def _stream(self, stream: Stream) -> Iterator[None]:
        previous, self.stream_in_use = self.stream_in_use, stream
        try:
            yield
        finally:
            self.stream_in_use = previous

    def device(self, kind: str, index: int) -> types.SimpleNamespace:
        return types.SimpleNamespace(index=index)

    def empty(self, shape: Any, dtype: np.dtype, device: Any) -> Tensor:
        size = math.prod(shape) if isinstance(shape, tuple) else shape
        with Device(device.index), self.stream_in_use.running():
            return Tensor(self, cupy.ndarray(shape, dtype, allocate(size * dtype.itemsize, "torch")))

    def from_dlpack(self, array: cupy.ndarray) -> Tensor:
        return Tensor(self, array.__dlpack__(stream=self.stream_in_use.ptr))

    def tensor(self, values: Any, requires_grad: bool = False) -> Tensor:
        with self.stream_in_use.running():
            return Tensor(self, cupy.asarray(values), requires_grad)

    def to_list(self, tensor: Tensor) -> Any:
        with self.stream_in_use.running():
            return tensor.array.tolist()
