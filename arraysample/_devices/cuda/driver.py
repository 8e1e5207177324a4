"""All that needs a CUDA driver: choosing device and stream, memory, launches, and DLPack."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._arrays.interop import share_gpu_memory
from ..._arrays.ops import CUPY, OPS, Ops
from ..._process import PID
from ...kernels import cuda as kernels

Raw = Any  # A cupy.ndarray.

_INSTALL = 'Run `pip install "arraysample[cuda13]"`, or "arraysample[cuda12]" for a driver older than 580'
_PTX = Path(kernels.__file__).parent / "ptx"
_PER_THREAD_STREAM = 2  # One handle for a different stream in each thread.
_MOST_STAGED = 2**26  # Bytes. CuPy never gives back the pinned memory that stages an upload.
_SELECTED = contextlib.nullcontext()
_WITH_STREAMS = [ops for ops in OPS.values() if ops.shows_stream]

_functions: dict[tuple[int, str], Any] = {}  # By device and kernel name.
# Events, each with objects whose memory a kernel may use until it is done.
_parked: collections.deque[tuple[Any, object]] = collections.deque()
_started_in = 0  # The process that started CUDA, if any.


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
    if _parked:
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
        self._pinned: list[Any] = []
        self.cupy, count = _start()
        self._cuda = self.cupy.cuda
        self.owner = owner
        self.ordinal: int = self._cuda.runtime.getDevice() if ordinal is None else ordinal
        if self.ordinal >= count:
            raise RuntimeError(
                f'device is "cuda:{ordinal}", but only {count} GPUs are visible, from "cuda:0".'
            )
        self.empty = self.cupy.empty
        self.zeros = self.cupy.zeros
        self._loans = _Loans()
        self._stream: Any = None  # That of the last call.
        self._changed_streams = False
        self._used: list[object] = []
        with self.select():
            self._finished = self._cuda.Event(disable_timing=True)

    def __del__(self, parked: Any = _parked) -> None:
        # Unlike device memory, pinned memory is reused at once, while a kernel may still report to it.
        if self._pinned:
            parked.append((self._finished, self._pinned))

    def select(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which CuPy uses this device and the caller's stream."""
        if _started_in != PID[0]:
            raise _fork_error()
        stream = self._cuda.get_current_stream(self.ordinal)
        # A capture on another framework's stream would leave our work out of the graph.
        if any(ops.is_capturing() for ops in _WITH_STREAMS):
            raise _capture_error()
        handle = self.owner.stream(self.ordinal)
        if handle != stream.ptr or self._cuda.runtime.getDevice() != self.ordinal:
            return self._switch(stream, handle)
        return _SELECTED

    @contextlib.contextmanager
    def _switch(self, current: Any, handle: Any) -> Iterator[None]:
        with self._cuda.Device(self.ordinal):
            stream = current if handle == current.ptr else CUPY.wrap_stream(handle)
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
        stream, last = self._cuda.get_current_stream(self.ordinal), self._stream
        if last is not None and (stream.ptr != last.ptr or stream.ptr == _PER_THREAD_STREAM):
            stream.wait_event(self._finished)
            self._changed_streams = True
        self._stream = stream

    def end(self) -> None:
        """Mark the end of a call's work, and keep alive what another stream could otherwise reuse."""
        self._stream.record(self._finished)
        loans = self._loans.arrays
        if loans or self._used:
            _parked.append(
                (self._stream.record(self._cuda.Event(disable_timing=True)), [*loans, *self._used])
            )
            loans.clear()
            self._used.clear()
        _unpark()

    @contextlib.contextmanager
    def keeping_loans(self) -> Iterator[None]:
        """Leave the arrays borrowed so far to a later `end`, since the kernel that reads them is to come."""
        kept, self._loans.arrays = self._loans.arrays, []
        try:
            yield
        finally:
            self._loans.arrays += kept

    def _note_use(self, arguments: tuple[Any, ...]) -> None:
        # CuPy gives freed memory straight back to the stream that allocated it.
        if self._changed_streams:
            self._used.append(arguments)

    def _function(self, name: str) -> Any:
        function = _functions.get((self.ordinal, name))
        if function is None:
            module = self.cupy.RawModule(path=str(_PTX / f"{name}.ptx"))
            function = _functions[self.ordinal, name] = module.get_function(name)
        return function

    def launch(self, name: str, blocks: int, threads: int, arguments: tuple[Any, ...]) -> None:
        """Launch a PTX kernel. Python's ints and floats go as 64 bits, and None as a null pointer."""
        self._note_use(arguments)
        self._function(name)((blocks,), (threads,), arguments)

    def launch_all(self, launches: Sequence[tuple[str, int, int, tuple[Any, ...]]]) -> None:
        """Make several launches in one C loop, where Python runs no signal handler between two of them."""
        calls = [
            partial(self._function(name), (blocks,), (threads,), arguments)
            for name, blocks, threads, arguments in launches
        ]
        self._note_use((launches,))
        collections.deque(map(partial.__call__, calls), 0)

    def apply(self, kernel: Any, *arguments: Any) -> None:
        """Launch an ElementwiseKernel."""
        kernel(*arguments, block_size=256)
        self._note_use(arguments)

    def wait(self) -> None:
        self._stream.synchronize()

    def copy(self, target: Raw, source: Raw) -> None:
        """Broadcast and cast into a view of any strides."""
        self.cupy.copyto(target, source, "unsafe")
        self._note_use((target, source))

    def upload(self, array: np.ndarray) -> Raw:
        """Return a contiguous copy. The caller may change `array` at once."""
        if array.nbytes <= _MOST_STAGED:
            # CuPy stages the array in pinned memory, unless it is pinned already: then it reads it later.
            return CUPY.share(array if array.flags.owndata else array.copy())
        result = self.empty(array.shape, array.dtype)
        result.set(array)
        self._cuda.get_current_stream(self.ordinal).synchronize()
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

    def pinned_words(self, count: int) -> tuple[np.ndarray, Raw]:
        """Return zeroed int64 in pinned memory, as the host and as kernels see them."""
        pinned = self._cuda.alloc_pinned_memory(8 * count)
        self._pinned.append(pinned)
        words = np.frombuffer(pinned, np.int64, count)
        words[:] = 0
        # With unified addressing, which every 64-bit system has, kernels use the host's address.
        memory = self._cuda.UnownedMemory(pinned.ptr, 8 * count, pinned, self.ordinal)
        return words, self.cupy.ndarray((count,), np.int64, self._cuda.MemoryPointer(memory, 0))

    def borrow(self, value: ArrayLike, source: Ops) -> Raw:
        """Return an array of framework `source`, on this GPU, as CuPy's, ordered after what made it."""
        if source is self.owner:
            # We run on its own stream, so the array is as safe as with any of its own operations.
            return value if source is CUPY else share_gpu_memory(value, CUPY)
        producer = source.stream(self.ordinal)
        with self.select():
            array = share_gpu_memory(value, CUPY)
            CUPY.wait_for(producer)
        self._loans.arrays.append(array)
        return array

    def to_owner(self, array: Raw) -> Any:
        """Wrap an array that was made on the owner's current stream, and so needs no ordering."""
        return self.owner.module.from_dlpack(array.__dlpack__(stream=-1))
