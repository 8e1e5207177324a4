"""The backend of `device="cuda"`. Host input is checked here, and device input by the kernels."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..._arrays.dtypes import as_dtype, is_extension, same_size_integer
from ..._arrays.frameworks import Array, ArrayLike, Framework, framework_of, gpu_of
from ..._arrays.host import jax_narrows
from ..._arrays.interop import hand_over, holds_gpu_memory, share_gpu_memory
from ..._checks.inputs import (
    Bounds,
    check_indices,
    check_integer_dtype,
    check_real_dtype,
    check_values,
    host_array,
    host_floats,
    host_integers,
)
from ...kernels import cuda
from ...kernels.cuda.launcher import Launcher
from ...kernels.cuda.protocol import TICKET
from ..locks import new_lock
from .driver import Driver, Raw
from .faults import late_error
from .rows import RowWriter, view

_INT32, _INT64, _FLOAT32, _FLOAT64 = (np.dtype(name) for name in ("i4", "i8", "f4", "f8"))
# The arguments that only the write kernel reads. It takes float32 too, which saves a launch.
_WRITTEN = ("priorities", "values")
# These can refuse an input for what is on the device, so with input from the host they wait to raise.
_CHECKED_ON_DEVICE = ("search", "check_filled", "sample_excluding")


class _LastInput(threading.local):
    from_host = False


class _Lock:
    """A re-entrant lock. The outermost entry selects device and stream, and raises a rejected call."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = new_lock()
        self._depth = 0
        self._selection: Any = None
        self.holder: int | None = None
        with driver.select():
            driver.begin()
            self.launcher = Launcher(driver)
            driver.end()
        self.rows = RowWriter(self.launcher)

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._depth:
            self._depth += 1
            return
        try:
            self._selection = self._driver.select()
            self._selection.__enter__()
        except BaseException:
            self._lock.release()
            raise
        self._depth, self.holder = 1, threading.get_ident()
        try:
            self._driver.begin()
            if self.launcher.report[TICKET]:
                self.check()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        try:
            if not self._depth:
                self.holder = None
                self.launcher.casts.clear()
                try:
                    self._driver.end()
                finally:
                    self._selection.__exit__(None, None, None)
        finally:
            self._lock.release()

    def check(self) -> None:
        fault = self.launcher.take_fault()
        if fault:
            raise late_error(fault, list(self.rows.cast_fields))


def _wait_if_from_host(
    launcher: Launcher, last: _LastInput, function: Callable[..., int], *arguments: Any
) -> int:
    fault = function(launcher, *arguments)
    return launcher.outcome() if last.from_host else fault


class CudaBackend:
    keeps_prefixes = False  # A thread adds up a group while it waits for memory anyway.

    def __init__(self, ordinal: int | None, framework: Framework) -> None:
        self.framework = framework
        self._shares = framework is None or holds_gpu_memory(framework)
        self._on_torch = self._shares and framework == "torch"
        self._driver = Driver(ordinal, sys.modules["torch"] if self._on_torch else None)
        self._cupy = self._driver.cupy
        self._last_input = _LastInput()
        self.device = f"cuda:{self._driver.ordinal}"
        self.lock: Any = _Lock(self._driver)
        launcher = self.lock.launcher
        functions = {name: partial(getattr(cuda, name), launcher) for name in cuda.__all__}
        for name in _CHECKED_ON_DEVICE:
            functions[name] = partial(_wait_if_from_host, launcher, self._last_input, getattr(cuda, name))
        self.kernels: Any = SimpleNamespace(**functions)
        self.pack: Callable[..., Raw] = self.lock.rows.pack
        self.view: Callable[..., Raw] = view

    def _selected(self) -> contextlib.AbstractContextManager[None]:
        return _HELD if self.lock.holder == threading.get_ident() else self._driver.select()

    def _borrow(self, value: Any) -> Raw | None:
        """Return `value` without a copy if it is on this GPU. Anything else comes through the host."""
        if type(value) is self._cupy.ndarray:
            source, here = "cupy", value.data.device_id == self._driver.ordinal
        else:
            source = framework_of(value) or "numpy"
            # TensorFlow cannot order its work before another library's stream.
            here = source not in ("numpy", "tensorflow") and gpu_of(value) == self._driver.ordinal
        if not here:
            return None
        if source != "torch":
            return self._driver.borrow(value, source)
        if value.requires_grad or value.is_neg() or value.is_conj():
            value = value.detach().resolve_conj().resolve_neg()
        if _is_extension_tensor(value):
            bits = value.view(getattr(sys.modules["torch"], same_size_integer(value.dtype)))
            array = self._driver.borrow(bits, source)
            return view(array.shape, as_dtype(value.dtype), array, 0, array.strides)
        return self._driver.borrow(value, source)

    def _contiguous(self, array: Raw, dtype: np.dtype) -> Raw:
        if array.dtype == dtype and array.flags.c_contiguous:
            return array
        with self._selected():
            return array.astype(dtype, order="C")

    def _upload(self, array: np.ndarray) -> Raw:
        with self._selected():
            return self._driver.upload(array)

    def indices(self, value: ArrayLike, name: str, limit: int, low: int = 0) -> Raw:
        array = self._borrow(value)
        self._last_input.from_host = array is None
        if array is None:
            array = host_integers(value, name)
            check_indices(array, name, limit, low)
            return self._upload(array)
        check_integer_dtype(array.dtype, name)
        return self._contiguous(array, _INT64)

    def floats(self, value: ArrayLike, bounds: Bounds) -> Raw:
        if (
            type(value) is not self._cupy.ndarray
            and framework_of(value) == "torch"
            and _is_extension_tensor(value)
        ):
            value = value.detach().float()  # So that bfloat16 does not need ml_dtypes.
        array = self._borrow(value)
        self._last_input.from_host = array is None
        if array is None:
            array = host_floats(value, bounds.name)
            check_values(array, bounds)
            return self._upload(array)
        if array.dtype != _FLOAT32 and not is_extension(array.dtype):
            check_real_dtype(array.dtype, bounds.name)
            return self._contiguous(array, _FLOAT64)
        narrow = self._contiguous(array, _FLOAT32)
        if bounds.name in _WRITTEN:
            return narrow
        with self._selected():
            wide = self._driver.empty(narrow.shape, _FLOAT64)
            self.lock.launcher.spread("widen", wide.size, narrow, wide.size, wide)
            return wide

    def stamps(self, value: ArrayLike) -> Raw:
        array = self._borrow(value)
        if array is None:
            return self._upload(host_integers(value, "stamps").astype(_INT32))
        check_integer_dtype(array.dtype, "stamps")
        return self._contiguous(array, _INT32)

    def data(self, value: ArrayLike, name: str) -> Raw:
        array = self._borrow(value)
        return host_array(value, name) if array is None else array

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Raw:
        with self._selected():
            return self._driver.empty(shape, dtype)

    # What may touch the object's state takes the lock, which is what orders it across streams.

    def allocate(self, shape: int | tuple[int, ...], dtype: Any, zeroed: bool = True) -> Raw:
        with self.lock:
            return (self._driver.zeros if zeroed else self._driver.empty)(shape, dtype)

    def put(self, array: ArrayLike) -> Raw:
        array = self.data(array, "array")
        with self.lock:
            return (
                self._upload(array) if isinstance(array, np.ndarray) else self._contiguous(array, array.dtype)
            )

    def get(self, array: Raw) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        with self.lock:
            return array.get()

    def item(self, array: Raw, index: int) -> Any:
        with self.lock:
            value = array[index : index + 1].get().item()
            if self.lock.launcher.report[TICKET]:
                self.lock.check()
            return value

    def assign(self, target: Raw, source: Any) -> None:
        with self._driver.keeping_loans(), self.lock:
            self._driver.copy(target, self._upload(source) if isinstance(source, np.ndarray) else source)

    def export(self, array: Raw) -> Array:
        if self.framework is None or self.framework == "cupy":
            return array
        if self._on_torch:
            return self._driver.to_torch(array)
        with self._selected():
            if self.framework == "jax" and array.itemsize == 8:  # JAX would narrow it too, but more slowly.
                array = array.astype(jax_narrows(array.dtype.name) or array.dtype, copy=False)
            return (share_gpu_memory if self._shares else hand_over)(array, self.framework)

    def export_data(self, array: Raw) -> Array:
        if self._on_torch and is_extension(array.dtype):
            bits = view(array.shape, same_size_integer(array.dtype), array, 0)
            return self.export(bits).view(getattr(sys.modules["torch"], array.dtype.name))
        if self.framework == "jax":  # Its integers may not fit.
            with self._selected():
                return hand_over(array, "jax")
        return self.export(array)

    def check(self) -> None:
        with self.lock:
            self.lock.check()


_HELD = contextlib.nullcontext()


def _is_extension_tensor(tensor: Any) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4 and str(tensor.dtype) != "torch.float16"
