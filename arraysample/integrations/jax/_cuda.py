"""Launching the CUDA kernels on XLA's buffers and stream, from a Python callback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..._arrays.ops import Ops
from ..._buffers.gpu_stager import GpuStager
from ..._devices.cuda.driver import Driver, Raw
from ..._devices.cuda.faults import late_error
from ...kernels.cuda import FUNCTIONS, keyed
from ...kernels.cuda.launcher import Launcher
from ...kernels.shared.layout import BAD_RANGE
from ._inputs import beta_error
from ._program import Array, Columns, Group, Program, Table

_FUNCTIONS = {**FUNCTIONS, "copy_into": keyed.copy_into}
_lock = threading.RLock()
# By ordinal. A result that is only read has nowhere to keep a fault, so all objects on a GPU share a report.
_launchers: dict[int, Launcher] = {}


class Context(Protocol):
    stream: int


class Buffer(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


class _Xla(Ops):
    """XLA as the owner of a driver's stream, which it names anew in each callback."""

    handle = 0

    def stream(self, ordinal: int) -> int:
        return self.handle


_XLA = _Xla()


@contextlib.contextmanager
def _launching(ordinal: int, stream: int) -> Iterator[Launcher]:
    """Select a GPU and XLA's stream, and order that after the last use of the launcher's scratch."""
    with _lock:
        _XLA.handle, launcher = stream, _launchers.get(ordinal)
        driver = launcher.driver if launcher else Driver(ordinal, _XLA)
        with driver.select():
            driver.begin()
            try:
                yield launcher or _launchers.setdefault(ordinal, Launcher(driver))
            finally:
                driver.end()


def _argument(driver: Driver, arrays: Mapping[int, Raw], given: Any) -> Any:
    """Return a step's argument as the functions of `kernels.cuda` take it."""
    if isinstance(given, Array):
        return (
            driver.empty(0, given.dtype) if given.number is None else arrays[given.number].view(given.dtype)
        )
    if isinstance(given, Table):
        return np.array(given.words, np.int64)
    if isinstance(given, Columns):
        fields = [field._replace(shape=(field.size,), dtype=np.dtype(np.uint8)) for field in given.fields]
        return GpuStager(driver, {}, fields, given.columns)
    if isinstance(given, Group):
        return tuple(_argument(driver, arrays, member) for member in given.members)
    if isinstance(given, tuple):
        return [arrays[array.number].view(np.uint8).reshape(-1, size) for array, size in given]
    return given


def _lane_of(array: Raw, lane: tuple[int, ...]) -> Raw:
    return array[tuple(at if length > 1 else 0 for at, length in zip(lane, array.shape, strict=False))]


def launch(program: Program, context: Context, results: Sequence[Buffer], *operands: Buffer) -> None:
    """Run a program on each lane. The first operand and the first result are only for the CPU."""
    with _launching(results[0].__dlpack_device__()[1], context.stream) as launcher:
        driver, numbers = launcher.driver, program.operands() + program.results()
        # With another GPU selected, CuPy would copy these.
        whole = dict(zip(numbers, map(driver.cupy.asarray, [*operands[1:], *results[1:]]), strict=True))
        for lane in np.ndindex(whole[numbers[-1]].shape[:-1]):
            launcher.resume()  # Another object's rejection must not hold this one back.
            arrays = {number: _lane_of(array, lane) for number, array in whole.items()}
            for kernel, arguments in program.steps:
                _FUNCTIONS[kernel](launcher, *(_argument(driver, arrays, given) for given in arguments))


def check() -> None:
    """Wait for the kernels that were launched, and raise the error of the first call that they rejected."""
    with _lock:
        for ordinal in _launchers:
            with _launching(ordinal, 0) as launcher:
                fault = launcher.take_fault()
            if fault and fault.code == BAD_RANGE:
                error = beta_error(np.int64(fault.value).view(np.float64).item())
                raise ValueError(f"The GPU rejected an earlier call, sample(): {error}")
            if fault:
                raise late_error(fault, ())
