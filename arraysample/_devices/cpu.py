"""The backend of `device="cpu"`. Clean input passes straight through, and the kernels check its range."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._arrays.host import aligned_empty, to_numpy
from .._arrays.interop import hand_over
from .._checks.inputs import Bounds, host_array, host_floats, host_integers
from ..kernels import cpu
from ..kernels.cpu.foreign import widen_from
from .fields import pack_on_host
from .locks import new_lock

_INT32, _INT64, _FLOAT32, _FLOAT64 = (np.dtype(name) for name in ("i4", "i8", "f4", "f8"))
_ndarray = np.ndarray


def _unwrap(value: Any, widen: bool = False) -> Any:
    """Return a plain CPU tensor as NumPy by the shortest way, and anything else as it is."""
    torch: Any = sys.modules.get("torch")
    if type(value) is getattr(torch, "Tensor", None):
        try:
            # A learner's priorities. `numpy()` and a cast would add a tenth to its step.
            if widen and value.dtype is torch.float32 and value.is_cpu and value.is_contiguous():
                address = value.data_ptr()
                if address and not value.is_neg():
                    wide = np.empty(value.shape)
                    widen_from(address, wide.ravel())
                    return wide
            return (value.detach() if value.requires_grad else value).numpy()
        except (RuntimeError, TypeError):  # Not plain: on a GPU, negated lazily, bfloat16.
            pass
    return value


class CpuBackend:
    keeps_prefixes = True

    def __init__(self, framework: Framework) -> None:
        self.device = "cpu"
        self.framework = framework
        self.kernels: Any = cpu
        self.lock = new_lock()
        # Bound C functions rather than methods: a Python call is a tenth of a small draw.
        self.view: Callable[..., Any] = _ndarray
        self.item: Callable[..., Any] = _ndarray.item
        self.get: Callable[..., Any] = np.asarray
        self.assign: Callable[..., Any] = np.copyto
        self.data: Callable[..., Any] = host_array
        self.pack: Callable[..., Any] = pack_on_host
        self.empty: Callable[..., Any] = np.empty if framework in (None, "numpy", "torch") else aligned_empty
        self.export: Callable[..., Any] = partial(hand_over, target=framework)
        self.export_data: Callable[..., Any] = self.export
        if framework in (None, "numpy"):
            self.export = self.export_data = np.asarray
        elif framework == "torch":
            self.export = sys.modules["torch"].from_numpy

    def indices(self, value: ArrayLike, name: str, limit: int, low: int = 0) -> Array:
        if type(value) is not _ndarray:
            value = _unwrap(value)
        if type(value) is _ndarray and value.dtype is _INT64 and value.flags.carray:
            return value
        return host_integers(value, name)

    def floats(self, value: ArrayLike, bounds: Bounds) -> Array:
        if type(value) is not _ndarray:
            value = _unwrap(value, True)
        if type(value) is _ndarray:
            if value.dtype is _FLOAT64 and value.flags.carray:
                return value
            if value.dtype is _FLOAT32:
                return value.astype(_FLOAT64, "C")
        return host_floats(value, bounds.name)

    def stamps(self, value: ArrayLike) -> Array:
        if type(value) is not _ndarray:
            value = _unwrap(value)
        if type(value) is _ndarray and value.dtype is _INT32 and value.flags.carray:
            return value
        return host_integers(value, "stamps").astype(_INT32)

    def allocate(self, shape: int | tuple[int, ...], dtype: Any, zeroed: bool = True) -> Array:
        return aligned_empty(shape, dtype, np.zeros if zeroed else np.empty)

    def put(self, array: ArrayLike) -> Array:
        return np.asarray(to_numpy(array), order="C")

    def check(self) -> None:
        """Every fault has been raised by the call that had it."""
