"""The backend of `device="cpu"`. Clean input passes straight through, and the kernels check its range."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._arrays.dtypes import DType
from .._arrays.frameworks import Array, ArrayLike, Framework, ops_for, ops_of
from .._arrays.host import aligned_empty, to_numpy
from .._arrays.interop import hand_over
from .._checks.inputs import Bounds, host_array, host_floats, host_integers
from .._process import PID, new_lock
from ..kernels.cpu import entries

_INT32, _INT64, _FLOAT32, _FLOAT64 = (np.dtype(name) for name in ("i4", "i8", "f4", "f8"))
_ndarray = np.ndarray

# For each type met so far that needs no closer look, the one call that turns it into NumPy.
_readers: dict[type, Callable[[Any], np.ndarray]] = dict.fromkeys(
    (int, float, np.int32, np.int64, np.float32, np.float64), np.array
)


def _read_new(value: ArrayLike) -> ArrayLike:
    """Return a learning framework's array as NumPy, and anything else as it is."""
    ops = ops_of(value)
    return _readers.setdefault(type(value), ops.to_numpy)(value) if ops.on_any_device else value


class CpuBackend:
    keeps_prefixes = True

    def __init__(self, framework: Framework) -> None:
        self.device = "cpu"
        self.framework = framework
        self.kernels: Any = entries
        self.lock, self.owner = new_lock(), PID[0]
        # Bound C functions rather than methods: a Python call is a tenth of a small draw.
        self.view: Callable[..., Any] = _ndarray
        self.item: Callable[..., Any] = _ndarray.item
        self.get: Callable[..., Any] = np.asarray
        self.assign: Callable[..., Any] = np.copyto
        self.data: Callable[..., Any] = host_array
        ops, general = ops_for(framework), partial(hand_over, target=framework)
        self.empty: Callable[..., Any] = aligned_empty if ops.immutable else np.empty
        self.export: Callable[..., Array]
        self.export_data: Callable[..., Array]
        self.export, self.export_data = ops.exporters() or (general, general)

    def indices(self, value: ArrayLike, name: str, limit: int, low: int = 0) -> np.ndarray:
        if type(value) is not _ndarray:
            value = _readers.get(type(value), _read_new)(value)
        if type(value) is _ndarray:
            if value.dtype is _INT64 and value.flags.carray:
                return value
            if value.dtype.kind == "i":
                return value.astype(_INT64, "C")
        return host_integers(value, name)

    def floats(self, value: ArrayLike, bounds: Bounds, to_write: bool = False) -> np.ndarray:
        if type(value) is not _ndarray:
            try:
                value = _readers.get(type(value), _read_new)(value)
            except TypeError:  # NumPy has no bfloat16 without ml_dtypes.
                return host_floats(value, bounds.name)
        if type(value) is _ndarray:
            dtype = value.dtype
            if dtype is _FLOAT64 and value.flags.carray:
                return value
            if dtype is _FLOAT32 or dtype.kind in "fi":
                return value.astype(_FLOAT64, "C")
        return host_floats(value, bounds.name)

    def stamps(self, value: ArrayLike) -> np.ndarray:
        if type(value) is not _ndarray:
            value = _readers.get(type(value), _read_new)(value)
        if type(value) is _ndarray and value.dtype is _INT32:
            return value if value.flags.carray else value.copy()
        return host_integers(value, "stamps").astype(_INT32)

    def allocate(self, shape: int | tuple[int, ...], dtype: DType, zeroed: bool = True) -> np.ndarray:
        return aligned_empty(shape, dtype, np.zeros if zeroed else np.empty)

    def put(self, array: ArrayLike) -> np.ndarray:
        return np.asarray(to_numpy(array), order="C")

    def check(self) -> None:
        """Every fault has been raised by the call that had it."""
