"""Stand-ins for the CuPy calls that need a driver. All else, `cupy.ndarray` included, is CuPy's own.

A call that is not replaced here fails for want of a driver, so nothing reaches a GPU unnoticed.
"""

from __future__ import annotations

import contextlib
import ctypes
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cupy
import numpy as np

from arraysample._devices.cuda.ptx import Kernel, Packed
from arraysample._devices.cuda.tensors import as_cupy
from tests.support.emulator.compiler import KernelError
from tests.support.emulator.gpu import Gpu, on_host
from tests.support.emulator.memory import Block, Lease, Loan, block_of, host_view, new_block, pointer_to
from tests.support.emulator.streams import Event, Stream

DLPACK_CUDA = 2
_active: list[Gpu] = []
_texts: list[str] = []  # Of the kernels that were loaded. A function's handle is its place here.
_arguments: dict[int, tuple[Any, ...]] = {}  # What was packed at an address, and is yet to be launched.
_pack = Kernel.pack


def gpu() -> Gpu:
    if not _active:
        raise KernelError("an emulated kernel was used after its emulated GPU was closed")
    return _active[-1]


class Device:
    def __init__(self, device: Any = None) -> None:
        self.id = gpu().thread.device if device is None else int(device)
        self._previous: list[int] = []

    def __int__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.id == self.id

    def __enter__(self) -> Device:
        self._previous.append(gpu().thread.device)
        set_device(self.id)
        return self

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous.pop())


def set_device(device: int) -> None:
    if not 0 <= device < gpu().devices:
        raise cupy.cuda.runtime.CUDARuntimeError(101)  # cudaErrorInvalidDevice
    gpu().thread.chosen, gpu().thread.context = device, device + 1
    gpu().open()


def new_stream(null: bool = False, non_blocking: bool = False) -> Stream:
    return gpu().streams[0] if null else Stream(gpu())


new_stream.from_external = lambda stream: gpu().streams[stream.__cuda_stream__()[1]]  # type: ignore[attr-defined]


def raw_module(*, path: str) -> types.SimpleNamespace:
    text = Path(path).read_text()

    def get_function(name: str) -> types.SimpleNamespace:
        if f".entry {name}(" not in text:
            raise KernelError(f"{path} has no kernel {name}")
        _texts.append(text)
        return types.SimpleNamespace(kernel=types.SimpleNamespace(ptr=len(_texts) - 1))

    return types.SimpleNamespace(get_function=get_function)


def pack(kernel: Kernel, arguments: tuple[Any, ...]) -> Packed:
    """A driver sees only addresses, but the checks of types, bounds and streams need the arrays."""
    packed = _pack(kernel, arguments)
    _arguments[packed.pointers] = tuple(map(as_cupy, arguments))  # A real launch runs none of our Python.
    return packed


def launch_kernel(function: int, *launch: int) -> None:
    blocks, _, _, threads, _, _, _, stream, pointers, _ = launch
    arguments = _arguments.pop(pointers)
    addresses = (ctypes.c_uint64 * len(arguments)).from_address(pointers)
    words = b"".join(ctypes.string_at(address, 8) for address in addresses)
    with gpu().streams[stream].running():
        gpu().launch_ptx(_texts[function], blocks, threads, arguments, words)


def allocate(size: int, allocator: str = "cupy") -> cupy.cuda.MemoryPointer:
    gpu().open()
    if gpu().pooling:
        lease = Lease(allocator, gpu().pools.setdefault((allocator, gpu().current_stream(), size), []), size)
        return pointer_to(lease.block, gpu().thread.device, lease)
    block = new_block(size)
    return pointer_to(block, gpu().thread.device, block)


def copyto(target: cupy.ndarray, source: Any, casting: str = "same_kind") -> None:
    to, value = on_host([target, source])

    def copy() -> None:
        with np.errstate(all="ignore"):
            np.copyto(to, value, casting)
            # CuPy compiles with -ftz=true, so a cast between float32 and float64 loses float32 denormals.
            if isinstance(value, np.ndarray) and {to.dtype.char, value.dtype.char} == {"f", "d"}:
                np.copyto(to, 0, where=abs(to) < np.finfo(np.float32).tiny)

    gpu().launch(copy, [target, source])


def run_kernel(array: cupy.ndarray, kernel: Any, *arguments: Any, **options: Any) -> Any:
    """CuPy hands every ElementwiseKernel and ufunc call to this hook of an argument, if there is one."""
    if isinstance(kernel, cupy.ElementwiseKernel):
        gpu().launch_elementwise(kernel, arguments, options.get("size"))
        return arguments[-1]
    if kernel.name in ("cupy_copy", "cupy_fill"):
        copyto(arguments[1], arguments[0], "unsafe")
        return arguments[1]
    # Arithmetic in the manual's examples. NumPy finds the type of the result from empty operands.
    ufunc, operands = getattr(np, kernel.name.removeprefix("cupy_")), on_host(arguments)
    dtype = ufunc(*(np.empty(0, a.dtype) if isinstance(a, np.ndarray) else a for a in operands)).dtype
    result = cupy.empty(np.broadcast_shapes(*map(np.shape, operands)), dtype)
    gpu().launch(lambda: ufunc(*operands, out=host_view(result), **options), [*arguments, result])
    return result


def get(array: cupy.ndarray, stream: Stream | None = None, order: str = "C", *_: Any) -> np.ndarray:
    stream = stream or gpu().current_stream()
    with stream.running():
        gpu().submit(lambda: None, [array])
    stream.synchronize()
    return np.array(host_view(array), order=order)


def copy(array: cupy.ndarray, order: str = "C") -> cupy.ndarray:
    """Copy to the current device, as CuPy does."""
    result = cupy.empty(array.shape, array.dtype)
    to, source = on_host([result, array])
    gpu().launches += 1
    gpu().submit(lambda: np.copyto(to, source), [result, array])
    return result


def new_array(value: Any, dtype: Any = None, order: str = "C") -> cupy.ndarray:
    if isinstance(value, cupy.ndarray):
        return copy(value).astype(dtype or value.dtype, copy=False)
    host = np.asarray(value, dtype)
    result = cupy.empty(host.shape, host.dtype.newbyteorder("="))
    # CuPy fills a 0-d array, and a value that equals 0 with zero bytes, which loses the sign of -0.0.
    upload(result, np.zeros_like(host) if host.ndim == 0 and host == 0 else host)
    return result


def new_pinned(size: int) -> Block:
    gpu().open()
    block = new_block(size)
    gpu().pinned.add(block.ptr)
    return block


def upload(array: cupy.ndarray, host: np.ndarray, stream: Stream | None = None) -> None:
    """With a stream, `host` must be pinned, and is read only when the stream gets to it."""
    to = host_view(array)
    if stream is not None and host.ctypes.data not in gpu().pinned:
        raise KernelError("an asynchronous copy was given memory that is not pinned")
    staged = host.copy() if stream is None else None
    pinned = weakref.ref(host)

    def arrive() -> None:
        if staged is None and pinned() is None:
            raise KernelError("pinned memory was freed before its copy to the GPU")
        np.copyto(to, pinned() if staged is None else staged)

    gpu().uploads += 1
    with (stream or gpu().current_stream()).running():
        gpu().submit(arrive, [array])


def asarray(value: Any, dtype: Any = None, order: str = "K") -> cupy.ndarray:
    if isinstance(value, cupy.ndarray) and value.data.device_id == gpu().thread.device:
        return value.astype(dtype or value.dtype, order=order, copy=False)
    return new_array(value, dtype)


def zeros(shape: Any, dtype: Any = float) -> cupy.ndarray:
    result = cupy.empty(shape, dtype)
    copyto(result.reshape(-1).view(np.uint8), 0)
    return result


def check_dlpack_dtype(array: cupy.ndarray) -> None:
    if array.dtype.name.startswith("float8"):
        raise BufferError(f"CuPy's DLPack has no {array.dtype.name}")


def to_dlpack(array: cupy.ndarray, *, stream: int | None = None, **options: Any) -> cupy.ndarray:
    """Order the consumer's stream. The array stands for its capsule, which no real consumer takes."""
    check_dlpack_dtype(array)
    if stream != -1:
        consumer = gpu().streams[0 if stream in (None, 1) else stream]
        if consumer is not gpu().current_stream():
            consumer.wait_event(gpu().current_stream().record())
    return array


def from_dlpack(lender: Any) -> cupy.ndarray:
    if lender.__dlpack_device__()[0] != DLPACK_CUDA:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    array = lender.__dlpack__(stream=gpu().current_stream().ptr or 1)
    block = block_of(array)
    start = pointer_to(block, array.data.device_id, Loan(lender, block)) + (array.data.ptr - block.ptr)
    return cupy.ndarray(array.shape, array.dtype, start, array.strides)


REPLACEMENTS: dict[Any, dict[str, Any]] = {
    cupy: {
        "RawModule": raw_module,
        "array": new_array,
        "asarray": asarray,
        "copyto": copyto,
        "from_dlpack": from_dlpack,
        "zeros": zeros,
    },
    cupy.cuda: {
        "Device": Device,
        "Event": lambda disable_timing: Event(gpu()),
        "Stream": new_stream,
        "alloc_pinned_memory": new_pinned,
        "get_current_stream": lambda device=-1: gpu().current_stream(),
    },
    cupy.cuda.driver: {"launchKernel": launch_kernel},
    Kernel: {"pack": pack},
    cupy.cuda.runtime: {
        "getDevice": lambda: gpu().thread.device,
        "getDeviceCount": lambda: gpu().devices,
        "setDevice": set_device,
    },
    cupy.ndarray: {
        "__dlpack__": to_dlpack,
        "__dlpack_device__": lambda array: (DLPACK_CUDA, array.data.device_id),
        "copy": copy,
        "device": property(lambda array: Device(array.data.device_id)),
        "fill": lambda array, value: copyto(array, value, "unsafe"),
        "get": get,
        "set": upload,
    },
}


@contextlib.contextmanager
def installed(emulated: Gpu) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, replacements in REPLACEMENTS.items():
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        # These stay with their GPU, since an object may be dropped after it is closed.
        contexts = {"ctxGetCurrent": emulated.get_context, "ctxSetCurrent": emulated.set_context}
        stack.enter_context(mock.patch.multiple(cupy.cuda.driver, **contexts))
        stack.callback(emulated.close)
        hook = mock.patch.object(
            cupy.ndarray, "__cupy_override_elementwise_kernel__", run_kernel, create=True
        )
        stack.enter_context(hook)
        stack.callback(cupy.cuda.set_allocator, cupy.cuda.get_allocator())
        cupy.cuda.set_allocator(allocate)
        _active.append(emulated)
        stack.callback(_active.pop)
        yield
