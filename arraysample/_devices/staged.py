"""The backend of `storage_device="cpu"`: the state stays on the host, and only results go to the GPU."""

from __future__ import annotations

from typing import Any

from .._arrays.frameworks import Framework, framework_name
from .backend import Backend, Device, open_backend
from .cpu import CpuBackend


class HostBackend(CpuBackend):
    """The CPU's backend for an object whose state stays on the host wherever it is moved."""


class StagedBackend(HostBackend):
    def __init__(self, device: Device, framework: Framework) -> None:
        super().__init__(None)  # First, since its lock is taken before the GPU's.
        self.gpu: Any = open_backend(device, framework)
        self.device, self.framework = self.gpu.device, self.gpu.framework
        self.export = self.export_data = lambda array: self.gpu.export_data(self.gpu.put(array))


def open_storage(device: Device, framework: Framework, storage_device: Device) -> Backend:
    """`open_backend` for an object that may keep its state on another device than its results."""
    backend = open_backend(device, framework)
    if storage_device is None:
        return backend
    storage = open_backend(storage_device, None).device if str(storage_device) != "cuda" else "cuda"
    if storage == "cpu":
        return (
            HostBackend(backend.framework)
            if backend.device == "cpu"
            else StagedBackend(backend.device, framework)
        )
    if storage not in (backend.device, backend.device.partition(":")[0]):
        raise ValueError(
            f'storage_device is {storage_device!r}, but device is {backend.device!r}. Pass "cpu" or None.'
        )
    return backend


def placement(backend: Backend) -> dict[str, Any]:
    """Return where an object lives, as files and pickles record it."""
    place = {"device": backend.device, "framework": framework_name(backend.framework)}
    return place | {"storage_device": "cpu"} if isinstance(backend, HostBackend) else place
