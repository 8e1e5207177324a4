"""Lending GPU memory to JAX.

JAX gives a borrowed buffer back as soon as its last computation is queued, which is safe only for its own
allocator. CuPy or torch would write the next result over one that JAX has yet to read.
"""

from __future__ import annotations

import collections
import functools
import sys
import threading
import weakref
from typing import Any

from .base import Native

# Arrays that JAX has given back, each with its JAX device. Any thread may add one, at any time.
_returned: collections.deque[tuple[Any, Any]] = collections.deque()
# The same, each after the result of a computation that was queued once it was back.
_draining: collections.deque[tuple[Any, Any]] = collections.deque()
_sweeping = threading.Lock()


def lend_to_jax(value: Native) -> Native:
    """Share `value` with JAX, and keep its memory from reuse until JAX's GPU work on it is done."""
    jax = sys.modules["jax"]
    # CuPy's capsule holds the object that made it, so a view lives exactly as long as JAX's buffer.
    is_cupy = isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))
    lent = value.view() if is_cupy else value
    with jax.ensure_compile_time_eval():  # The caller may be tracing.
        result = jax.dlpack.from_dlpack(lent)
        (device,) = result.devices()
        weakref.finalize(lent if is_cupy else result, _returned.append, (device, value))
        _sweep()
    return result


@functools.cache
def _scalar_on(device: Any) -> Any:
    return sys.modules["jax"].device_put(0, device)


def _sweep() -> None:
    if not _sweeping.acquire(blocking=False):
        return
    try:
        while _draining and _draining[0][0].is_ready():
            _draining.popleft()
        # JAX runs a device's computations in order, so a new one is ready only after all before it.
        devices = [_returned[number][0] for number in range(len(_returned))]
        markers = {device: -_scalar_on(device) for device in set(devices)}
        for device in devices:
            _draining.append((markers[device], _returned.popleft()))
    finally:
        _sweeping.release()
