"""As much of a CUDA build of torch as the backend calls, over the emulated GPU.

It refuses what torch's `__dlpack__` refuses and orders streams as that does. Real tensors cannot hold
emulated memory.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import cupy

from tests.support.emulator.cupy_double import DLPACK_CUDA, Device, gpu
from tests.support.emulator.streams import Stream


class Tensor:
    is_cuda = True

    def __init__(self, torch: Torch, array: cupy.ndarray, requires_grad: bool = False) -> None:
        self.torch = torch
        self.array = array
        self.dtype = array.dtype
        self.requires_grad = requires_grad
        self.device = types.SimpleNamespace(index=array.data.device_id)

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

    def from_dlpack(self, capsule: cupy.ndarray) -> Tensor:
        return Tensor(self, capsule)

    def tensor(self, values: Any, requires_grad: bool = False) -> Tensor:
        with self.stream_in_use.running():
            return Tensor(self, cupy.asarray(values), requires_grad)

    def to_list(self, tensor: Tensor) -> Any:
        with self.stream_in_use.running():
            return tensor.array.tolist()
