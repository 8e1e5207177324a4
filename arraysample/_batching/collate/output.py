"""Deliver a collated field in the framework and on the device that were asked for."""

from __future__ import annotations

import re
import sys

import numpy as np

from ..._arrays.casts import changed
from ..._arrays.dtypes import as_dtype, is_inexact, name_of
from ..._arrays.frameworks import Array, ArrayLike, Framework, ops_for, ops_of, resolve_framework
from ..._arrays.interop import hand_over
from ..._arrays.native import cast
from ..._arrays.ops import NUMPY, TORCH
from ..._devices.backend import Device, open_backend
from ..._nesting.origins import Origin
from ..._process import loader_worker


class Output:
    def __init__(self, framework: Framework, device: Device) -> None:
        self._framework = resolve_framework(framework)
        self._ops = None if framework is None else ops_for(self._framework)
        exporters = self._ops.exporters() if self._ops else None
        self._export = exporters[1] if exporters else None
        self._device = device
        self._torch_can_place = device is not None and _torch_can_place(device)
        if device is not None and not self._torch_can_place:
            # A bad device is refused even if no field turns out to be an array.
            open_backend(device, self._framework)
        self.in_worker = bool(loader_worker()) and str(device) in ("None", "cpu")

    def shares(self, example: ArrayLike) -> bool:
        """Whether a field of values like `example` should be built in shared memory."""
        return self.in_worker and (self._ops or ops_of(example)) is TORCH

    def deliver(self, array: Array) -> Array:
        """Hand over a fresh array, which is contiguous and in native byte order."""
        source = ops_of(array)
        ops = self._ops or source
        if self._device is not None and not (ops is TORCH and self._torch_can_place):
            # A framework that cannot be on every device gives way to the device's own.
            own = source.name if source.on_any_device else None
            backend = open_backend(self._device, self._framework or own)
            with backend.lock:
                return backend.export_data(backend.put(array))
        # Exporting takes microseconds less than `hand_over`, and does not commit a JAX array to the CPU.
        if ops is source:
            pass
        elif self._export and source is NUMPY and array.dtype.char not in "gG":
            array = self._export(array)
        elif self._export and NUMPY not in (source, ops) and source.is_on_host(array):
            array = self._export(np.require(source.to_numpy(array), requirements="W"))
        else:
            array = hand_over(array, self._framework)
        if self._device is not None:
            array = array.to(self._device)  # Unlike DLPack this keeps gradients, and it needs no CuPy.
        if self.in_worker and ops is TORCH and array.is_cpu and not array.requires_grad:
            return array if array.is_sparse else array.share_memory_()
        return array


def cast_exactly(array: Array, dtype: np.dtype, origin: Origin) -> Array:
    """Cast in the array's own framework, so that gradients flow. `origin` names its rows."""
    ops = ops_of(array)
    if ops.is_traced(array):
        raise TypeError(f"{origin.name(0)} is traced, so dtypes= cannot check its values. Cast it yourself.")
    values, dtype = ops.to_numpy(array), as_dtype(ops.narrows(name_of(dtype)) or dtype)
    wrong = changed(values, dtype)
    if values.dtype == (ops.narrows("float64") or "float64") and not is_inexact(dtype):
        # Stacking so large an integer beside a float may have rounded it already.
        wrong |= abs(values) >= 2 / np.finfo(values.dtype).eps
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        raise ValueError(
            f"{origin.name(first[0])} holds {values[first]}, which would not survive in {dtype}. "
            "Choose another dtype in dtypes=."
        )
    return ops.place(values.astype(dtype, copy=False), array) if ops.joins_on_host else cast(array, dtype)


def _torch_can_place(device: Device) -> bool:
    torch = sys.modules.get("torch")
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device))
    if not (torch and match and isinstance(device, (str, torch.device))):
        return False
    return match[1] == "cpu" or (torch.cuda.is_available() and int(match[2] or 0) < torch.cuda.device_count())
