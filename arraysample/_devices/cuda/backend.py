"""The backend of `device="cuda"`. Host input is checked here, and device input by the kernels."""

from __future__ import annotations

import atexit
import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from threading import get_ident
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from ..._arrays.dtypes import DType, is_extension, name_of, same_size_integer
from ..._arrays.frameworks import Array, ArrayLike, Framework, ops_for, ops_of
from ..._arrays.host import chunks
from ..._arrays.interop import hand_over, share_gpu_memory
from ..._arrays.native import without_small_floats
from ..._arrays.ops import CUPY, TORCH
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
from ..._process import PID, new_lock
from ...kernels import cuda
from ...kernels.cuda.launcher import Launcher
from ...kernels.cuda.protocol import TICKET
from .driver import SELECTED, Driver, Raw, view
from .faults import late_error
from .tensors import Tensors, TorchArray, as_cupy

_INT32, _INT64, _FLOAT32, _FLOAT64 = (np.dtype(name) for name in ("i4", "i8", "f4", "f8"))
# These can refuse an input for what is on the device, so with input from the host they wait to raise.
_CHECKED_ON_DEVICE = (
    "search",
    "check_written",
    "pick_slots",
    "write_items",
    "remove_items",
    "sample_excluding",
    "sample_negatives",
    "distinct_negatives",
)


class _Lock:
    """A re-entrant lock. The outermost entry selects device and stream, and raises a rejected call.

    An interrupt can keep `__exit__` from running. So a thread is inside only while the frame that entered is
    running, and otherwise its next entry first finishes leaving.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = new_lock()
        self._entered: dict[int, FrameType] = {}  # By thread, including those that wait.
        self._selection: Any = None
        self.holder: int | None = None
        self.cast_fields: dict[Any, int] = {}  # By the number that a kernel reports.
        with driver.select():
            driver.begin()
            self.launcher = Launcher(driver, partial(late_error, fields=self.cast_fields))
            driver.end()

    def __enter__(self) -> None:
        thread, caller = get_ident(), sys._getframe(1)
        if thread in self._entered:
            outer, frame = self._entered[thread], caller.f_back
            while frame is not None and frame is not outer:
                frame = frame.f_back
            if frame is outer:
                self._lock.acquire()  # A signal handler may be running while the outer entry waits.
                return
            self._leave(thread)
        try:
            self._entered[thread] = caller
            self._lock.acquire()
            selection = self._driver.select()
            if selection is not SELECTED:
                selection.__enter__()
            self._selection, self.holder = selection, thread
            self._driver.begin()
            if self.launcher.report[TICKET]:
                self.launcher.check()
        except BaseException:
            self._leave(thread)
            raise

    def __exit__(self, *exception: object) -> None:
        thread = get_ident()
        if self._entered.get(thread) is not sys._getframe(1):
            return self._lock.release()
        try:
            self._leave(thread)
        except BaseException:  # Other threads should not have to wait for this one's next call.
            self._leave(thread)
            raise

    def _leave(self, thread: int) -> None:
        """Undo as much of an entry as is left to undo."""
        if self.holder == thread:
            try:
                self._driver.end()
            finally:
                self.holder = None
                if self._selection is not SELECTED:
                    self._selection.__exit__(None, None, None)
        # An inner entry may have been kept from leaving too.
        while self._lock._is_owned():  # type: ignore[attr-defined]
            self._lock.release()
        self._entered.pop(thread, None)


def _report_at_end(launcher: Launcher, fields: Mapping[Any, int], process: int) -> None:
    """Warn of a rejection that no call is left to raise. Until then this keeps the report's memory."""
    if not launcher.unchecked or process != PID[0]:
        return
    if launcher.driver.is_capturing():  # A wait would spoil the capture.
        atexit.register(_report_at_end, launcher, fields, process)
        return
    launcher.driver.finish()
    if fault := launcher.reported():
        warnings.warn(f"{late_error(fault, fields)} Call check() to have this raised.", RuntimeWarning, 3)


def _wait_if_from_host(
    launcher: Launcher, uploads: Mapping[int, Raw], function: Callable[..., int], *arguments: Any
) -> int:
    fault = function(launcher, *arguments)
    from_host = uploads and any(ops_of(array) is CUPY and array.data.ptr in uploads for array in arguments)
    return launcher.outcome() if from_host else fault


class CudaBackend:
    keeps_prefixes = False  # A thread adds up a group while it waits for memory anyway.

    def __init__(self, ordinal: int | None, framework: Framework) -> None:
        self.framework, self.owner = framework, PID[0]
        self._ops = ops = ops_for(framework, CUPY)
        self._shares = ops.holds_gpu_memory()
        self._driver = Driver(ordinal, ops if self._shares and ops.shows_stream else CUPY)
        # By address, the indices and values from the host that are still in use. A view keeps one alive.
        self._uploads: weakref.WeakValueDictionary[int, Raw] = weakref.WeakValueDictionary()
        self.device = f"cuda:{self._driver.ordinal}"
        self.lock: Any = _Lock(self._driver)
        self._launcher = launcher = self.lock.launcher
        weakref.finalize(self, _report_at_end, launcher, self.lock.cast_fields, PID[0])
        self._tensors = Tensors(self._driver.ordinal) if self._driver.owner is TORCH else None
        functions = {name: partial(function, launcher) for name, function in cuda.FUNCTIONS.items()}
        for name in _CHECKED_ON_DEVICE:
            functions[name] = partial(_wait_if_from_host, launcher, self._uploads, cuda.FUNCTIONS[name])
        self.kernels: Any = SimpleNamespace(**functions, load=lambda *_names: None)
        self.stager_parts = self._driver, self.lock.cast_fields  # What packing new items takes.
        self.view: Callable[..., Raw] = view

    def _selected(self) -> contextlib.AbstractContextManager[None]:
        return SELECTED if self.lock.holder == get_ident() else self._driver.select()

    def _borrow(self, value: Any, prepare: Callable[[Any], Any] | None = None) -> Raw | None:
        """Return `value` without a copy if it is on this GPU. Anything else comes through the host."""
        if self._tensors and (array := self._tensors.borrow(value)) is not None:
            return array
        source = ops_of(value)
        if not (source.orders_streams and source.gpu_of(value) == self._driver.ordinal):
            return None
        return self._driver.borrow(prepare(value) if prepare else value, source)

    def _contiguous(self, array: Raw, dtype: np.dtype) -> Raw:
        if array.dtype == dtype and (type(array) is TorchArray or array.flags.c_contiguous):
            return array
        with self._selected():
            return array.astype(dtype, order="C")

    def _upload(self, array: np.ndarray) -> Raw:
        with self._selected():
            return self._driver.upload(array)

    def _upload_input(self, host: np.ndarray) -> Raw:
        array = self._upload(host)
        if array.size:
            self._uploads[array.data.ptr] = array if array.base is None else array.base
        return array

    def indices(self, value: ArrayLike, name: str, limit: int, low: int = 0) -> Raw:
        array = self._borrow(value)
        if array is None:
            array = host_integers(value, name)
            check_indices(array, name, limit, low)
            return self._upload_input(array)
        if array.dtype is not _INT64:
            check_integer_dtype(array.dtype, name)
        return self._contiguous(array, _INT64)

    def floats(self, value: ArrayLike, bounds: Bounds, to_write: bool = False) -> Raw:
        array = self._borrow(value, without_small_floats)
        if array is None:
            array = host_floats(value, bounds.name)
            check_values(array, bounds)
            return self._upload_input(array)
        if array.dtype != _FLOAT32:
            check_real_dtype(array.dtype, bounds.name)
            return self._contiguous(array, _FLOAT64)
        narrow = self._contiguous(array, _FLOAT32)
        if to_write:
            return narrow
        with self._selected():
            wide = self._driver.empty(narrow.shape, _FLOAT64)
            self._launcher.spread("widen", wide.size, narrow, wide.size, wide)
            return wide

    def stamps(self, value: ArrayLike) -> Raw:
        array = self._borrow(value)
        if array is None:
            return self._upload(host_integers(value, "stamps").astype(_INT32))
        if array.dtype is not _INT32:
            check_integer_dtype(array.dtype, "stamps")
        return self._contiguous(array, _INT32)

    def data(self, value: ArrayLike, name: str) -> Raw:
        array = self._borrow(value)
        return host_array(value, name) if array is None else array

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Raw:
        if self._tensors and (array := self._tensors.empty(shape, dtype)) is not None:
            return array
        with self._selected():
            if not is_extension(dtype := np.dtype(dtype)):
                return self._driver.empty(shape, dtype)
            bits = self._driver.empty(shape, same_size_integer(dtype))  # CuPy can only view these dtypes.
            return view(bits.shape, dtype, bits, 0)

    # What may touch the object's state takes the lock, which is what orders it across streams.

    def allocate(self, shape: int | tuple[int, ...], dtype: DType, zeroed: bool = True) -> Raw:
        with self.lock:
            return (self._driver.zeros if zeroed else self._driver.empty)(shape, dtype)

    def put(self, array: ArrayLike) -> Raw:
        array = as_cupy(self.data(array, "array"))
        with self.lock:
            return (
                self._upload(array) if isinstance(array, np.ndarray) else self._contiguous(array, array.dtype)
            )

    def get(self, array: Raw) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        with self.lock:
            if array.flags.c_contiguous:
                return array.get()
            host = np.empty(array.shape, array.dtype)
            for part in chunks(array):  # CuPy first makes a contiguous copy on the GPU.
                host[part] = array[part].get()
            return host

    def item(self, array: Raw, index: int) -> Any:
        with self.lock:
            value = array[index : index + 1].get().item()
            if self._launcher.report[TICKET]:
                self._launcher.check()
            return value

    def assign(self, target: Raw, source: Any) -> None:
        with self._driver.keeping_loans(), self.lock:
            self._driver.copy(target, self._upload(source) if isinstance(source, np.ndarray) else source)

    def export(self, array: Raw) -> Array:
        if type(array) is TorchArray:
            return array.tensor
        ops = self._ops
        if ops is CUPY:
            return array
        with self._selected():
            if self._tensors:  # `record_stream` protects only what torch has allocated.
                return share_gpu_memory(array, ops).clone()
            if narrow := ops.narrows(name_of(array.dtype)):  # JAX would narrow it too, but more slowly.
                array = array.astype(narrow)
            return share_gpu_memory(array, ops) if self._shares else hand_over(array, self.framework)

    def export_data(self, array: Raw) -> Array:
        if self._ops is self._driver.owner:
            return self.export(array)
        with self._selected():
            return hand_over(array, self.framework)

    def pinned(self, size: int) -> np.ndarray:
        """Return bytes on the host for `ship`."""
        with self._selected():
            return self._driver.pinned(size)

    def ship(self, pinned: np.ndarray) -> Raw:
        """Start to copy `pinned` to the GPU, and return the copy. Nobody waits for it."""
        with self.lock:
            return self._driver.ship(pinned)

    def check(self) -> None:
        with self.lock:
            self._launcher.check()
