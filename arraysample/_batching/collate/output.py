"""Deliver a collated field in the framework and on the device that were asked for."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np

from ..._arrays.casts import changed
from ..._arrays.dtypes import as_dtype, is_inexact
from ..._arrays.frameworks import Array, framework_of, resolve_framework
from ..._arrays.host import to_numpy
from ..._arrays.interop import hand_over
from ..._arrays.native import cast, is_traced
from ..._devices.backend import open_backend
from ..stacking import Origin

_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhiqefd"))


class Output:
    def __init__(self, framework: Any, device: Any) -> None:
        self._framework = resolve_framework(framework)
        self._device = device
        self._torch_can_place = device is not None and _torch_can_place(device)
        if device is not None and not self._torch_can_place:
            # A bad device is refused even if no field turns out to be an array.
            open_backend(device, self._framework)
        self.in_worker = _in_worker() and str(device) in ("None", "cpu")

    def shares(self, example: Any) -> bool:
        """Whether a field of values like `example` should be built in shared memory."""
        return self.in_worker and (self._framework or framework_of(example)) == "torch"

    def deliver(self, array: Any) -> Any:
        """Hand over a fresh array, which is contiguous and in native byte order."""
        target = self._framework
        if self._device is None and target == "torch" and not self.in_worker:
            # The common cases, which need none of the guards that `hand_over` takes microseconds for.
            torch = sys.modules["torch"]
            if type(array) is torch.Tensor:
                return array
            if type(array) is np.ndarray and array.dtype in _PLAIN_DTYPES:
                return torch.from_numpy(array)
        source = framework_of(array)
        if self._device is not None:
            if target is None and source in ("torch", "jax", "tensorflow"):
                target = source
            if target != "torch" or not self._torch_can_place:
                backend = open_backend(self._device, target)
                with backend.lock:
                    return backend.export_data(backend.put(array))
        if target is not None and target != source:
            array = hand_over(array, target)
        if self._device is not None:
            # Unlike DLPack this keeps gradients, and it needs no CuPy.
            array = array.to(self._device)
        if self.shares(array) and array.is_cpu and not array.requires_grad and not array.is_sparse:
            array.share_memory_()
        return array


def cast_exactly(array: Array, dtype: np.dtype, origin: Origin) -> Array:
    """Cast in the array's own framework, so that gradients flow. `origin` names its rows."""
    if is_traced(array):
        raise TypeError(f"{origin.name(0)} is traced, so dtypes= cannot check its values. Cast it yourself.")
    values = to_numpy(array)
    dtype = as_dtype(cast(array[:0], dtype).dtype)  # JAX without x64 gives a narrower one.
    wrong = changed(values, dtype)
    if values.dtype == np.float64 and not is_inexact(dtype):
        wrong |= abs(values) >= 2**53  # Stacking an integer beside a float may have rounded it already.
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        raise ValueError(
            f"{origin.name(first[0])} holds {values[first]}, which would not survive in {dtype}. "
            "Choose another dtype in dtypes=."
        )
    return cast(array, dtype)


def _torch_can_place(device: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(device, (str, torch.device)):
        return False
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device))
    if match is None:
        return False
    return match[1] == "cpu" or (torch.cuda.is_available() and int(match[2] or 0) < torch.cuda.device_count())


def _in_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
