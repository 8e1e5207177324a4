"""Launching the CUDA kernels on XLA's buffers and stream, from a Python callback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.ops import Ops
from ..._buffers.gpu_stager import GpuStager
from ..._devices.cuda.driver import Driver, Raw
from ..._devices.cuda.faults import late_error, rejected
from ...kernels.cuda import FUNCTIONS
from ...kernels.cuda.launcher import Call, Fault, Launcher
from ...kernels.cuda.protocol import CODE, REPORT_WORDS, STATUS_WORDS, TICKET
from ...kernels.shared.layout import BAD_RANGE
from ._inputs import beta_error
from ._program import Array, Columns, Group, Program, Table, expectation_error

_lock = threading.RLock()
_launchers: dict[int, _Launcher] = {}  # By ordinal.
_CHANGES = "write", "update_slots", "append_items", "append_steps", "write_items", "expect"

# The length of an object's leaf `faults`: a launcher's status and report, and a count of dropped changes.
FAULTS_LENGTH = 2 * (STATUS_WORDS + REPORT_WORDS + 1)


class _Launcher(Launcher):
    """A change keeps its refusal in the new object's `faults`. A read has none, and uses this report."""

    faults: Raw = None

    def new_call(self, function: str) -> Call:
        if self.faults is None:
            return super().new_call(function)
        return self.faults[:STATUS_WORDS], self.faults[STATUS_WORDS:], 1 + _CHANGES.index(function)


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
def _launching(ordinal: int, stream: int) -> Iterator[_Launcher]:
    """Select a GPU and XLA's stream, and order that after the last use of the launcher's scratch."""
    with _lock:
        _XLA.handle, launcher = stream, _launchers.get(ordinal)
        driver = launcher.driver if launcher else Driver(ordinal, _XLA)
        with driver.select():
            driver.begin()
            try:
                yield launcher or _launchers.setdefault(ordinal, _Launcher(driver))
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
            arrays = {number: _lane_of(array, lane) for number, array in whole.items()}
            launcher.faults = None if program.faults is None else arrays[program.faults].view(np.int64)
            for kernel, arguments in program.steps:
                FUNCTIONS[kernel](launcher, *(_argument(driver, arrays, given) for given in arguments))


def _error(fault: Fault) -> Exception:
    value = np.int64(fault.value).view(np.float64).item()
    if fault.function == "expect":
        return rejected("on a buffer", expectation_error(fault.limit, fault.position, value), fault.dropped)
    return rejected("sample()", beta_error(value), 0) if fault.code == BAD_RANGE else late_error(fault, ())


def own_error(faults: jax.Array) -> Exception | None:
    """Return the error of the first lane of a leaf `faults` that holds a refusal."""
    for shard in jnp.asarray(faults).addressable_shards:
        for lane in np.array(shard.data).view(np.int64).reshape(-1, FAULTS_LENGTH // 2).tolist():
            if (report := lane[STATUS_WORDS:-1])[TICKET]:
                return _error(Fault._make([_CHANGES[report[TICKET] - 1], *report[CODE:], lane[-1] >> 32]))
    return None


def check_reads() -> None:
    """Wait for the kernels that were launched, and raise the error of the first read that they rejected."""
    with _lock:
        for ordinal in _launchers:
            with _launching(ordinal, 0) as launcher:
                fault = launcher.take_fault()
            if fault:
                raise _error(fault._replace(dropped=0))
