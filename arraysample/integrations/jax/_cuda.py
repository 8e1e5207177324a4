"""Launching the CUDA kernels on XLA's buffers and stream, from a Python callback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from ..._arrays.tables import CUPY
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


@contextlib.contextmanager
def _launching(ordinal: int, stream: int) -> Iterator[Launcher]:
    """Select a GPU and XLA's stream, and order that after the last use of the launcher's scratch."""
    with _lock:
        launcher = _launchers.get(ordinal)
        driver = launcher.driver if launcher else Driver(ordinal)
        with driver.cupy.cuda.Device(ordinal), CUPY.wrap_stream(stream):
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
    name: str, settings: xla.Settings, context: Context, results: Sequence[object], *operands: object
) -> None:
    """Run a function of `kernels.cuda.xla` on each lane. The first operand is `settings` on the device."""
    import cupy

    given, out = ([cupy.asarray(buffer) for buffer in side] for side in (operands[1:], results))
    with _launching(out[0].data.device_id, context.stream) as launcher:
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
