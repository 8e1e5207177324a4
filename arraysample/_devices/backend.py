"""What a public class needs from a device, and choosing one."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Protocol, Union

import numpy as np

from .._arrays.dtypes import DType
from .._arrays.frameworks import Array, ArrayLike, Framework, resolve_framework
from .._checks.inputs import Bounds
from .cpu import CpuBackend

if TYPE_CHECKING:
    import torch

Device = Union[str, "torch.device", None]  # "cpu", "cuda" or "cuda:N". None is for a default.
Raw = Any  # An array on the backend's device: NumPy's or CuPy's.


class Backend(Protocol):
    """One object's device. Inputs are converted before `lock` is taken, since that can wait on user code.

    Kernels run under `lock` and return a fault code. Where one would have to wait for its answer it
    returns OK, changes nothing, and a later entry into `lock` raises.
    """

    device: str
    framework: Framework  # Resolved; None is the device's own.
    keeps_prefixes: bool  # Whether sum trees here keep running sums.
    kernels: Any  # `kernels.cpu.entries`, or the functions of the same names for a GPU.
    lock: Any
    owner: int  # The process whose object this is. Another has it as a copy.

    def indices(self, value: ArrayLike, name: str, limit: int, low: int = 0) -> Raw:
        """Return contiguous int64. Their range is checked here or by the kernel."""

    def floats(self, value: ArrayLike, bounds: Bounds, to_write: bool = False) -> Raw:
        """Return contiguous float64. Their range is checked here or by the kernel.

        Values that are only `to_write` into a tree may stay float32, which saves the GPU a launch.
        """

    def stamps(self, value: ArrayLike) -> Raw:
        """Return contiguous int32."""

    def data(self, value: ArrayLike, name: str) -> Raw:
        """Return an array of its own dtype and strides: `Raw` if it is on this device, or else NumPy's."""

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Raw:
        """Allocate a result."""

    def allocate(self, shape: int | tuple[int, ...], dtype: DType, zeroed: bool = True) -> Raw:
        """Allocate state, aligned to a cache line."""

    def view(self, shape: tuple[int, ...], dtype: DType, array: Raw, offset: int, strides: Any = None) -> Raw:
        """Reinterpret a contiguous array from a byte offset, like the `np.ndarray` constructor."""

    def put(self, array: ArrayLike) -> Raw:
        """Return any array, contiguous, on this device. It may alias `array`."""

    def get(self, array: Raw) -> np.ndarray:
        """Wait, and return the array on the host. It may alias `array`."""

    def item(self, array: Raw, index: int) -> Any:
        """Wait, and return one element of a 1-D array as a Python number."""

    def assign(self, target: Raw, source: Any) -> None:
        """Broadcast and copy a NumPy or `Raw` array into a view of any strides."""

    def export(self, array: Raw) -> Array:
        """Hand a fresh result to the framework. Its integers fit in 32 bits."""

    def export_data(self, array: Raw) -> Array:
        """Hand a fresh array of the user's values, of any dtype, to the framework."""

    def check(self) -> None:
        """Wait for the work in progress, and raise its fault if it has one."""


def open_backend(device: Device, framework: Framework) -> Backend:
    is_device = isinstance(device, str) or type(device).__module__ == "torch"
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device)) if is_device else None
    if match is None:
        error = ValueError if is_device else TypeError
        raise error(f'device is {device!r}; pass "cpu", "cuda", "cuda:N" or a torch.device of those.')
    if match[1] == "cpu":
        return CpuBackend(resolve_framework(framework))
    from .cuda.backend import CudaBackend

    return CudaBackend(None if match[2] is None else int(match[2]), resolve_framework(framework))


def broadcast(backend: Backend, array: Raw, shape: tuple[int, ...]) -> Raw:
    """Return `array` repeated to `shape`, contiguous."""
    result = backend.empty(shape, array.dtype)
    backend.assign(result, array)
    return result


def values_for(backend: Backend, values: Raw, shape: tuple[int, ...], name: str) -> Raw:
    """Return one value for each index of an array of `shape`."""
    if values.shape == shape or values.shape == (*shape, 1):
        return values
    if values.shape == ():
        return broadcast(backend, values, shape)
    raise ValueError(f"{name} has shape {values.shape}; pass one number, or an array of shape {shape}.")
