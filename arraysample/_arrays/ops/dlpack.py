"""The operations of all other libraries, which are known only through DLPack. NumPy does their work."""

from __future__ import annotations

import importlib
from types import ModuleType

import numpy as np

from .base import Native, Ops


class DlpackOps(Ops):
    """For any other array that comes in."""

    name = "dlpack"
    joins_on_host = True

    def dtype_name(self, array: Native) -> str:
        return super().dtype_name(array) if hasattr(array, "dtype") else ""

    def copy(self, array: Native) -> Native:
        """Only an array on a GPU is ever copied, and the copy is CuPy's."""
        return importlib.import_module("cupy").from_dlpack(array).copy()

    def to_numpy(self, array: Native) -> np.ndarray:
        if self.is_on_host(array):
            return np.from_dlpack(array)
        return importlib.import_module("cupy").from_dlpack(array).get()

    def gpu_obstacle(self, array: Native, target: Ops) -> str | None:
        return "its layout is unknown" if target.on_any_device else None  # CuPy takes any layout.

    def place(self, host: np.ndarray, like: Native) -> Native:
        if not hasattr(like, "__array_namespace__"):
            return host
        return like.__array_namespace__().asarray(host, device=like.device)

    def reshape(self, array: Native, shape: tuple[int, ...]) -> Native:
        return self.place(self.to_numpy(array).reshape(shape), array)

    def rows(self, array: Native) -> list[Native]:
        # Iteration is no part of the array API standard.
        return [array[row, ...] for row in range(array.shape[0])]

    def take(self, array: Native, index: np.ndarray, shared: bool = False) -> Native:
        return self.place(self.to_numpy(array).take(index, axis=0), array)


class ModuleOps(Ops):
    """For any other module that results go to."""

    def __init__(self, module: ModuleType) -> None:
        self.name = getattr(module, "__name__", repr(module))
        self.share = module.from_dlpack  # type: ignore[method-assign]


DLPACK = DlpackOps()
