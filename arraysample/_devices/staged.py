"""The backend of `storage_device="cpu"`: the state stays on the host, and only results go to the GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from .._arrays.frameworks import Framework, framework_name
from .backend import Backend, Device, open_backend
from .cpu import CpuBackend

if TYPE_CHECKING:
    from .cuda.backend import CudaBackend


class HostBackend(CpuBackend):
    """The CPU's backend for an object whose state stays on the host wherever it is moved."""


class StagedBackend(HostBackend):
    """`gpu` serves only to hand results over."""

    def __init__(self, device: Device, framework: Framework) -> None:
        super().__init__(None)  # First, since its lock is taken before the GPU's.
        self.gpu = gpu = cast("CudaBackend", open_backend(device, framework))
        self.device, self.framework = gpu.device, gpu.framework
        self.export = self.export_data = lambda array: gpu.export_data(gpu.put(array))


def open_storage(device: Device, framework: Framework, storage_device: Device | None) -> Backend:
    """`open_backend` for an object that may keep its state on another device than its results."""
    backend = open_backend(device, framework)
    storage = str(storage_device)
    if storage_device is None or (storage in ("cuda", backend.device) and backend.device != "cpu"):
        return backend
    if storage not in ("cpu", "cpu:0"):
        raise ValueError(
            f'storage_device is {storage_device!r}, but device is {backend.device!r}. Pass "cpu" or None.'
        )
    if backend.device == "cpu":
        return HostBackend(backend.framework)
    return StagedBackend(backend.device, framework)


def placement(backend: Backend) -> dict[str, Any]:
    """Return where an object lives, as files and pickles record it."""
    place = {"device": backend.device, "framework": framework_name(backend.framework)}
    return place | {"storage_device": "cpu"} if isinstance(backend, HostBackend) else place
