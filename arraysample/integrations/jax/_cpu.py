"""Registering the CPU's handlers with XLA, once its interface is found to be the one that they read."""

from __future__ import annotations

import atexit
import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import c_int64, c_void_p, sizeof

import jax
import numpy as np

from ..._checks.inputs import index_error, no_mass_error, value_error
from ...kernels.cpu import KERNELS, loader
from ...kernels.cpu import xla_frame as ffi
from ...kernels.shared.layout import BAD_INDEX, BAD_RANGE, BAD_VALUE, OK
from ._inputs import KINDS, beta_error

TESTED = "0.6.2 to 0.12.2"  # JAX's versions.
VERSIONS = ((0, 1), (0, 6))  # The oldest and the newest interface among those.

_INVALID_ARGUMENT = 3
_METADATA = 1  # The type of a `Query`.
_PROBE = np.arange(7, 10, dtype=np.int32)

_lock = threading.Lock()
_handlers: dict[str, object] = {}  # XLA keeps only their addresses.
_seen: dict[str, object] = {}  # What the probe found.


def _answer(frame: ctypes.Structure) -> None:
    """Tell XLA that the handler speaks its version. `check_interface` refuses one that it does not."""
    query = ffi.Query.from_address(frame.extension)
    if query.type == _METADATA and query.size >= sizeof(ffi.Query):
        metadata = ffi.Metadata.from_address(query.metadata)
        if metadata.size >= ffi.Metadata.traits.offset + ffi.Metadata.traits.size:
            version = ffi.Api.from_address(frame.api).version if frame.api else None
            spoken = (version.major, version.minor) if version else VERSIONS[0]
            metadata.version.major, metadata.version.minor = spoken
            metadata.traits = 0


def _array_at(address: int, count: int) -> np.ndarray:
    return np.frombuffer(ctypes.string_at(address, 8 * int(count)), np.int64)


def _refusal(fault: int, settings_at: int, scratch_at: int) -> Exception:
    settings = _array_at(settings_at, ffi.SHAPE + 1)
    count, shape = (
        int(settings[ffi.ENTRIES]),
        _array_at(settings_at + 8 * (ffi.SHAPE + 1), settings[ffi.SHAPE]),
    )
    scratch = _array_at(scratch_at, 2 * count + 1)
    values = scratch[count:].view(np.float64)
    if fault == BAD_INDEX:
        return index_error(scratch[:count].reshape(shape), "indices", int(settings[ffi.LIMIT]))
    if fault == BAD_VALUE:
        return value_error(
            values[:count].reshape(shape), KINDS[settings[ffi.NAME]]._replace(high=values.item(-1))
        )
    return beta_error(values.item(0)) if fault == BAD_RANGE else no_mass_error()


@ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int64, c_void_p, c_void_p)
def _hook(address: int, fault: int, settings: int, scratch: int) -> int | None:
    frame = ffi.Frame.from_address(address)
    if fault == OK:
        _answer(frame)
        return None
    try:
        message = str(_refusal(fault, settings, scratch))
    except BaseException as error:  # ctypes would swallow even an interrupt, and XLA would then carry on.
        message = f"arraysample refused a call, and met {error!r} while it said why."
    details = ffi.NewError(sizeof(ffi.NewError), None, message.encode(), _INVALID_ARGUMENT)
    return ffi.Api.from_address(frame.api).create_error(ctypes.addressof(details))


@ctypes.CFUNCTYPE(c_void_p, c_void_p)
def _probe(address: int) -> None:
    """A handler that notes what it is given. It follows a pointer only from a struct that it knows."""
    frame = ffi.Frame.from_address(address)
    if frame.extension:
        return _answer(frame)
    _seen["frame"] = frame.size
    if frame.size != sizeof(ffi.Frame):
        return None
    api = ffi.Api.from_address(frame.api)
    _seen.update(version=(api.version.major, api.version.minor), api=api.size >= sizeof(ffi.Api))
    _seen.update(operands=frame.operands.size, results=frame.results.size)
    if frame.operands.size == sizeof(ffi.Buffers):
        buffer = ffi.Buffer.from_address(c_void_p.from_address(frame.operands.buffers).value or 0)
        _seen["buffer"] = buffer.size
        if buffer.size == sizeof(ffi.Buffer):
            first = ctypes.c_int32.from_address(buffer.data).value
            _seen["operand"] = buffer.dtype, buffer.rank, c_int64.from_address(buffer.dims).value, first
    return None


def _register(target: str, function: object) -> None:
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(function), platform="cpu")


@functools.cache
def probe() -> dict[str, object]:
    """Have XLA call the probe, and return what that found."""
    devices = jax.local_devices(backend="cpu")  # Only a backend that has started takes a handler at once.
    _register("arraysample_probe", _probe)
    call = jax.jit(jax.ffi.ffi_call("arraysample_probe", jax.ShapeDtypeStruct(_PROBE.shape, _PROBE.dtype)))

    def run(devices: Sequence[jax.Device]) -> None:
        with jax.core.eval_context(), jax.transfer_guard("allow"):
            jax.block_until_ready([call(jax.device_put(_PROBE, device)) for device in devices])

    run(devices[:1])
    # JAX's own exit waits for running programs with the GIL held, and a refusal needs the GIL. A device runs
    # its programs in order, so waiting for one more lets them finish first.
    atexit.register(run, devices)
    return _seen


def check_interface(seen: dict) -> None:
    """Refuse an XLA whose version or structs the handlers were not written for."""
    known = {
        "frame": sizeof(ffi.Frame),
        "api": True,
        "operands": sizeof(ffi.Buffers),
        "results": sizeof(ffi.Buffers),
        "buffer": sizeof(ffi.Buffer),
        "operand": (ffi.S32, 1, len(_PROBE), _PROBE[0]),
    }
    strange = [name for name, value in known.items() if seen.get(name) != value]
    if "version" in seen and not VERSIONS[0] <= seen["version"] <= VERSIONS[1]:
        found = "version {}.{}".format(*seen["version"])
    elif strange:
        found = f"another layout of its {strange[0]} struct"
    else:
        return
    raise RuntimeError(
        f"The foreign function interface of JAX {jax.__version__} has {found}, which arraysample does not "
        f"know. Upgrade arraysample, or install a JAX from {TESTED}."
    )


def target(name: str) -> str:
    """Return the name under which XLA knows a function of `kernels.cpu.xla`. The first call compiles it."""
    with _lock:
        if name not in _handlers:
            check_interface(probe())
            loader.SYMBOLS[ffi.HOOK] = ctypes.cast(_hook, c_void_p).value or 0
            handler = KERNELS[f"xla_{name}"].code().callback
            _register(f"arraysample_{name}", c_void_p(handler))
            _handlers[name] = handler
    return f"arraysample_{name}"
