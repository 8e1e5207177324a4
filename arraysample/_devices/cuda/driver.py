"""All that needs a CUDA driver: choosing device and stream, memory, launches, and DLPack."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._arrays.interop import share_gpu_memory
from ..._arrays.ops import CUPY, OPS, Ops
from ..._process import PID
from .ptx import Kernels, kernels_on
from .tensors import as_cupy

Raw = Any  # A cupy.ndarray, or a `TorchArray`.

_INSTALL = 'Run `pip install "arraysample[cuda13]"`, or "arraysample[cuda12]" for a driver older than 580'
_PER_THREAD_STREAM = 2  # One handle for a different stream in each thread.
_MOST_STAGED = 2**26  # Bytes. CuPy never gives back the pinned memory that stages an upload.
SELECTED = contextlib.nullcontext()
_WITH_STREAMS = [ops for ops in OPS.values() if ops.shows_stream]

# Events, each with objects whose memory a kernel may use until it is done.
_parked: collections.deque[tuple[Any, object]] = collections.deque()
_started_in = 0  # The process that started CUDA, if any.


def view(shape: tuple[int, ...], dtype: Any, array: Raw, offset: int, strides: Any = None) -> Raw:
    # CuPy refuses to offset the null pointer of an empty array.
    start = array.data + offset if offset and array.size else array.data
    return sys.modules["cupy"].ndarray(shape, dtype, start, strides)


def _fork_error() -> RuntimeError:
    return RuntimeError(
        "CUDA cannot be used in a process that was forked after it started. Start workers with "
        'multiprocessing_context="spawn", or use device="cpu" in them.'
    )


def _capture_error() -> RuntimeError:
    return RuntimeError(
        "arraysample cannot be captured in a CUDA graph: a replay would repeat the same draws, into freed "
        "memory. Call it outside the capture, and copy its results into the graph's inputs."
    )


def _start() -> tuple[Any, int]:
    """Return CuPy and the number of GPUs, or say what is missing."""
    global _started_in
    if _started_in not in (0, PID[0]):
        raise _fork_error()
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f'device="cuda" needs CuPy. {_INSTALL}.') from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if "cudaErrorInitializationError" in str(error):  # Another library started CUDA before a fork.
            raise _fork_error() from error
        raise RuntimeError(
            f'device="cuda" needs an NVIDIA GPU, and a driver that suits the installed CuPy ({error}). '
            'Install the driver and check it with `nvidia-smi`, or pass device="cpu".'
        ) from error
    _started_in = PID[0]
    return cupy, count


def _unpark() -> None:
    """It takes no lock, which an interrupt could leave held. Another thread may get to an entry first."""
    with contextlib.suppress(IndexError, ValueError):
        while (first := _parked[0])[0].done:
            _parked.remove(first)


class _Loans(threading.local):
    """Other libraries' arrays that this thread's call in progress reads."""

    def __init__(self) -> None:
        self.arrays: list[Raw] = []


class Driver:
    """One object's use of one GPU, on the current stream of the framework `owner`.

    Work on the object's state goes between `begin` and `end`, one thread at a time, and so is ordered
    whatever the streams. Work on a call's own inputs needs only `select`.
    """

    def __init__(self, ordinal: int | None, owner: Ops = CUPY) -> None:
        self.cupy, count = _start()
        self._cuda = cuda = self.cupy.cuda
        self.owner = owner
        self.ordinal: int = cuda.runtime.getDevice() if ordinal is None else ordinal
        if self.ordinal >= count:
            raise RuntimeError(
                f'device is "cuda:{ordinal}", but only {count} GPUs are visible, from "cuda:0".'
            )
        self.empty, self.zeros = self.cupy.empty, self.cupy.zeros
        self._current_stream = partial(cuda.get_current_stream, self.ordinal)
        self._get_context, self._set_context = cuda.driver.ctxGetCurrent, cuda.driver.ctxSetCurrent
        self._others = [ops for ops in _WITH_STREAMS if ops not in (CUPY, owner)]
        self._kernels: Kernels = kernels_on(self.ordinal, cuda.driver.launchKernel)
        self._loans = _Loans()
        self._stream: Any = None  # That of the last call.
        self._wrapped: Any = None  # The owner's stream as CuPy's, the last time that the two differed.
        self._finished: Any = None  # An event after the last call, once the object has used two streams.
        self._used: list[object] = []
        previous = self._get_context()
        cuda.runtime.setDevice(self.ordinal)
        self._context = self._get_context()
        self._set_context(previous)

    def select(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which CuPy uses this device and the caller's stream."""
        if _started_in != PID[0]:
            raise _fork_error()
        stream, handle = self._current_stream(), self.owner.stream(self.ordinal)
        if handle != stream.ptr or self._get_context() != self._context:
            return self._switch(stream, handle)
        if handle and stream.is_capturing():  # The default stream cannot be captured.
            raise _capture_error()
        for ops in self._others:  # A capture on its stream would leave our work out of the graph.
            if ops.is_capturing():
                raise _capture_error()
        return SELECTED

    def is_capturing(self) -> bool:
        """Whether this thread captures a graph. To ask on a thread that has no GPU yet would open GPU 0."""
        return bool(self._get_context()) and any(ops.is_capturing() for ops in _WITH_STREAMS)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """`cupy.cuda.Device` would end by opening the previous GPU, even if nothing has used that yet."""
        previous = self._get_context()
        try:
            self._set_context(self._context)
            yield
        finally:
            self._set_context(previous)

    @contextlib.contextmanager
    def _switch(self, current: Any, handle: Any) -> Iterator[None]:
        if self.is_capturing():
            raise _capture_error()
        with self._on_device():
            stream = current if handle == current.ptr else self._wrapped
            if stream is None or stream.ptr != handle:
                stream = self._wrapped = CUPY.wrap_stream(handle)
            if stream.is_capturing():
                raise _capture_error()
            # Leaving a `with stream` would go back to the last one entered, and so undo a user's `use()`.
            try:
                stream.use()
                yield
            finally:
                current.use()

    def begin(self) -> None:
        """Order the selected stream after this object's earlier work."""
        stream, last = self._current_stream(), self._stream
        if stream.ptr == _PER_THREAD_STREAM or (last is not None and stream.ptr != last.ptr):
            if self._finished is None:
                if last is not None and last.is_capturing():
                    raise _capture_error()
                self._finished = (last or stream).record(self._cuda.Event(disable_timing=True))
            stream.wait_event(self._finished)
        self._stream = stream

    def end(self) -> None:
        """Mark the end of a call's work, and keep alive what another stream could otherwise reuse."""
        if self._finished is not None:
            # Recorded only at the next change of stream, it would wait for the user's later work too.
            self._stream.record(self._finished)
        loans = self._loans.arrays
        if loans or self._used:
            _parked.append(
                (self._stream.record(self._cuda.Event(disable_timing=True)), [*loans, *self._used])
            )
            loans.clear()
            self._used.clear()
        if _parked:
            _unpark()

    def finish(self) -> None:
        """Wait for the calls that have ended, from any thread."""
        with self._on_device():
            (self._finished or self._stream).synchronize()

    @contextlib.contextmanager
    def keeping_loans(self) -> Iterator[None]:
        """Leave the arrays borrowed so far to a later `end`, since the kernel that reads them is to come."""
        kept, self._loans.arrays = self._loans.arrays, []
        try:
            yield
        finally:
            self._loans.arrays += kept

    def _note_use(self, arguments: object) -> None:
        # An allocator gives freed memory straight back to the stream that asked for it.
        if self._finished is not None:
            self._used.append(arguments)

    def launch(self, name: str, blocks: int, threads: int, arguments: tuple[Any, ...]) -> None:
        """Launch a PTX kernel. An array goes as its address, and None as a null pointer."""
        self._note_use(arguments)
        kernel = self._kernels[name]
        packed = kernel.pack(arguments)
        kernel.start(blocks, 1, 1, threads, 1, 1, 0, self._current_stream().ptr, packed.pointers, 0)
        kernel.spare.append(packed)

    def launch_all(self, launches: Sequence[tuple[str, int, int, tuple[Any, ...]]]) -> None:
        """Make several launches in one C loop, where Python runs no signal handler between two of them."""
        self._note_use(launches)
        stream, calls, taken = self._current_stream().ptr, [], []
        for name, blocks, threads, arguments in launches:
            kernel = self._kernels[name]
            packed = kernel.pack(arguments)
            calls.append(partial(kernel.start, blocks, 1, 1, threads, 1, 1, 0, stream, packed.pointers, 0))
            taken.append((kernel, packed))
        collections.deque(map(partial.__call__, calls), 0)
        for kernel, packed in taken:
            kernel.spare.append(packed)

    def apply(self, kernel: Any, *arguments: Any) -> None:
        """Launch an ElementwiseKernel."""
        kernel(*map(as_cupy, arguments), block_size=256)
        self._note_use(arguments)

    def wait(self) -> None:
        self._stream.synchronize()

    def copy(self, target: Raw, source: Raw) -> None:
        """Broadcast and cast into a view of any strides."""
        self.cupy.copyto(as_cupy(target), as_cupy(source), "unsafe")
        self._note_use((target, source))

    def upload(self, array: np.ndarray) -> Raw:
        """Return a contiguous copy. The caller may change `array` at once."""
        if array.nbytes <= _MOST_STAGED:
            # CuPy stages the array in pinned memory, unless it is pinned already: then it reads it later.
            return CUPY.share(array if array.flags.owndata else array.copy())
        result = self.empty(array.shape, array.dtype)
        result.set(array)
        self._current_stream().synchronize()
        return result

    def pinned(self, size: int) -> np.ndarray:
        """Return bytes from CuPy's pool of pinned memory, which takes them back once they are dropped."""
        return np.frombuffer(self._cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)

    def ship(self, pinned: np.ndarray) -> Raw:
        """Return a copy that the stream makes in its own time. Until then `pinned` is kept from reuse."""
        result = self.empty(pinned.shape, pinned.dtype)
        self._used.append(pinned)
        if pinned.size:
            result.set(pinned, stream=self._stream)
        return result

    def pinned_words(self, count: int) -> tuple[memoryview, Raw]:
        """Return zeroed int64 in pinned memory, as the host and as kernels see them."""
        pinned = self._cuda.alloc_pinned_memory(8 * count)
        words = np.frombuffer(pinned, np.int64, count)
        words[:] = 0
        # With unified addressing, which every 64-bit system has, kernels use the host's address.
        memory = self._cuda.UnownedMemory(pinned.ptr, 8 * count, pinned, self.ordinal)
        return words.data, self.cupy.ndarray((count,), np.int64, self._cuda.MemoryPointer(memory, 0))

    def borrow(self, value: ArrayLike, source: Ops) -> Raw:
        """Return an array of framework `source`, on this GPU, as CuPy's, ordered after what made it."""
        if source is CUPY is self.owner:
            return value
        producer = source.stream(self.ordinal)
        with self.select():
            array = share_gpu_memory(value, CUPY)
            # On its own stream the array is as safe as with any of its framework's operations.
            if producer != self._current_stream().ptr:
                CUPY.wait_for(producer)
                self._loans.arrays.append(array)
        return array
