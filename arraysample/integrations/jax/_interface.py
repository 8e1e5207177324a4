"""XLA's foreign function interface: checking that it is one that the handler reads, and answering it."""

from __future__ import annotations

import atexit
import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p, sizeof

import jax
import numpy as np

from ...kernels.cpu.xla import METADATA, Api, Buffer, Buffers, Frame, NewError, Query, Version

TESTED = "0.6.2 to 0.12.2"  # JAX's versions.
OLDEST = (0, 1)  # The interface's. A later minor version only adds to its structs.

_INVALID_ARGUMENT = 3
_PROBE = np.arange(7, 10, dtype=np.int32)
_SIZES = {"frame": Frame, "version": Version, "operands": Buffers, "results": Buffers, "buffer": Buffer}

_seen: dict[str, object] = {}  # What the probe found.


def _after(struct: ctypes.Structure) -> int:
    """Return the address of what follows a struct within another."""
    return ctypes.addressof(struct) + (struct.size + 7 & -8)


def answer(address: int) -> None:
    """Tell XLA that a handler speaks its version, and has no traits. `check` refuses one that it does not."""
    frame = Frame.from_address(address)
    metadata = Query.from_address(frame.extension).metadata
    asked = Version.from_address(metadata + sizeof(ctypes.c_size_t))
    own = Api.from_address(frame.api).version if frame.api else Version(sizeof(Version), None, *OLDEST)
    asked.size, asked.major, asked.minor = own.size, own.major, own.minor
    ctypes.c_uint32.from_address(_after(asked)).value = 0


def new_error(address: int, message: str) -> int:
    version = Api.from_address(Frame.from_address(address).api).version
    create = ctypes.CFUNCTYPE(c_void_p, c_void_p).from_address(_after(version) + sizeof(c_void_p))
    return create(ctypes.byref(NewError(sizeof(NewError), None, message.encode(), _INVALID_ARGUMENT)))


def _first_buffer(buffers: ctypes.Structure) -> ctypes.Structure:
    return Buffer.from_address(c_void_p.from_address(buffers.buffers).value or 0)


@ctypes.CFUNCTYPE(c_void_p, c_void_p)
def _probe(address: int) -> None:
    """A handler that notes what it is given. It follows a pointer only from a struct that is large enough."""

    def fits(name: str, struct: ctypes.Structure) -> bool:
        _seen[name] = struct.size
        return struct.size >= sizeof(_SIZES[name])

    frame = Frame.from_address(address)
    if frame.extension and Query.from_address(frame.extension).type == METADATA:
        return answer(address)
    if fits("frame", frame) and fits("version", version := Api.from_address(frame.api).version):
        _seen["numbers"] = version.major, version.minor
        if version.major == OLDEST[0] and fits("operands", frame.operands):
            results = Buffers.from_address(_after(frame.operands))
            if fits("results", results) and fits("buffer", buffer := _first_buffer(frame.operands)):
                length, first = (
                    ctypes.c_int64.from_address(buffer.dims),
                    ctypes.c_int32.from_address(buffer.data),
                )
                _seen["operand"] = buffer.rank, length.value, first.value, results.count
    return None


def register(target: str, function: object) -> None:
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(function), platform="cpu")


@functools.cache
def probe() -> dict[str, object]:
    """Have XLA call the probe, and return what that found."""
    devices = jax.local_devices(backend="cpu")  # Only a backend that has started takes a handler at once.
    register("arraysample_probe", _probe)
    call = jax.jit(jax.ffi.ffi_call("arraysample_probe", jax.ShapeDtypeStruct(_PROBE.shape, _PROBE.dtype)))

    def run(devices: Sequence[jax.Device]) -> None:
        with jax.transfer_guard("allow"):
            jax.block_until_ready([call(jax.device_put(_PROBE, device)) for device in devices])

    # A new thread is outside whatever transformation or mesh the caller is in.
    with ThreadPoolExecutor(1) as outside:
        outside.submit(run, devices[:1]).result()
    # JAX's own exit waits for running programs with the GIL held, and a refusal needs the GIL. A device runs
    # its programs in order, so waiting for one more lets them finish first.
    atexit.register(run, devices)
    return _seen


def check(seen: dict) -> None:
    """Refuse an XLA whose version or structs the handler was not written for."""
    numbers = seen.get("numbers", OLDEST)
    strange = [name for name, struct in _SIZES.items() if seen.get(name, 0) < sizeof(struct)]
    if numbers[0] != OLDEST[0] or numbers < OLDEST:
        found = "version {}.{}".format(*numbers)
    elif strange or seen.get("operand") != (1, len(_PROBE), _PROBE[0], 1):
        found = f"another layout of its {[*strange, 'operand'][0]} struct"
    else:
        return
    raise RuntimeError(
        f"The foreign function interface of JAX {jax.__version__} has {found}, which arraysample does not "
        f"know. Upgrade arraysample, or install a JAX from {TESTED}."
    )
