"""Launching the CUDA kernels on XLA's buffers and stream, from a Python callback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from ..._arrays.ops import Ops
from ..._devices.cuda.driver import Driver, Raw
from ..._devices.cuda.faults import late_error
from ..._devices.cuda.rows import RowStager
from ..._devices.fields import Field
from ...kernels.cuda import xla
from ...kernels.cuda.launcher import Launcher
from ...kernels.shared.layout import BAD_RANGE
from ._inputs import beta_error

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


def stager(fields: Sequence[Field], width: int, driver: Driver) -> RowStager:
    as_bytes = [field._replace(shape=(field.size,), dtype=np.dtype(np.uint8)) for field in fields]
    return RowStager(driver, {}, as_bytes, width)


def _lane_of(array: Raw, lane: tuple[int, ...]) -> Raw:
    return array[tuple(at if length > 1 else 0 for at, length in zip(lane, array.shape, strict=False))]


def launch(
    name: str, settings: xla.Settings, context: Context, results: Sequence[Buffer], *operands: Buffer
) -> None:
    """Run a function of `kernels.cuda.xla` on each lane. The first operand is `settings` on the device."""
    with _launching(results[0].__dlpack_device__()[1], context.stream) as launcher:
        # With another GPU selected, CuPy would copy these.
        given, out = (list(map(launcher.driver.cupy.asarray, side)) for side in (operands[1:], results))
        for lane in np.ndindex(out[0].shape[:-1]):
            arrays = ([_lane_of(array, lane) for array in side] for side in (given, out))
            getattr(xla, name)(launcher, settings, *arrays)


def check() -> None:
    """Wait for the kernels that were launched, and raise the error of the first call that they rejected."""
    with _lock:
        for ordinal, launcher in _launchers.items():
            with launcher.driver.cupy.cuda.Device(ordinal):
                fault = launcher.take_fault()
            if fault and fault.code == BAD_RANGE:
                error = beta_error(np.int64(fault.value).view(np.float64).item())
                raise ValueError(f"The GPU rejected an earlier call, sample(): {error}")
            if fault:
                raise late_error(fault, ())
