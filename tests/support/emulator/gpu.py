"""The emulated GPU: a queue of work, and the counts that tests read."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from tests.support.emulator import elementwise, ptx
from tests.support.emulator.compiler import KernelError
from tests.support.emulator.memory import Block, block_of, host_view
from tests.support.emulator.streams import Clock, Stream, merge


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.chosen = 0  # By `cudaSetDevice`. It counts only while the thread has no context.
        self.context = 0  # One more than its device, or 0 for none.
        self.stream: Stream | None = None
        self.entered: list[Stream] = []

    @property
    def device(self) -> int:
        return self.context - 1 if self.context else self.chosen


class Gpu:
    """`downloads` counts every wait of the host, `uploads` every copy from it, `launches` all else.

    `events` counts those recorded, and `opened` has the devices that have a context.
    With `pooling` set, freed memory goes to the next request on its stream, whoever may still read it.
    With `lagging` set, work runs only once the host waits, as on a GPU that is far behind.
    `edit` may rewrite the text of each PTX kernel, to plant a bug.
    """

    def __init__(self, devices: int, seed: int, edit: Callable[[str], str] | None) -> None:
        self.devices = devices
        self.edit = edit
        self.lagging = self.pooling = self.closed = False
        self.downloads = self.uploads = self.launches = self.events = 0
        self.opened: set[int] = set()
        self.pools: dict[object, list[Block]] = {}
        self.submitted = self.finished = 0
        self.elementwise_calls: set[tuple[cupy.ElementwiseKernel, elementwise.Types]] = set()
        self.thread = _ThreadState()
        self.streams: dict[int, Stream] = {}
        self.pinned: set[int] = set()  # Addresses.
        self.host_clock: Clock = {}
        self._null_stream = Stream(self, 0)
        self._random = np.random.default_rng(seed)
        self._queue: list[Callable[[], object]] = []
        self.lock = threading.RLock()

    def current_stream(self, device: int = -1) -> Stream:
        return self.thread.stream or self._null_stream

    def open(self) -> None:
        """Give the thread its device's context, as nearly every call of the runtime does."""
        self.opened.add(self.thread.device)
        self.thread.context = self.thread.device + 1

    def close(self) -> None:
        self.closed = True

    def get_context(self) -> int:
        return 0 if self.closed else self.thread.context

    def set_context(self, context: int) -> None:
        self.thread.context = context

    def wait(self, clock: Clock) -> None:
        self.open()
        with self.lock:
            self.downloads += 1
            merge(self.host_clock, clock)
            self.drain()

    def drain(self) -> None:
        while self._queue:
            self.finished += 1
            self._queue.pop(0)()

    def submit(self, work: Callable[[], object], arguments: Sequence[Any]) -> None:
        """Queue `work`, which uses the arrays among `arguments`, on the current stream."""
        self.open()
        with self.lock:
            self.current_stream().touch(
                block_of(a) for a in arguments if isinstance(a, cupy.ndarray) and a.size
            )
            self.submitted += 1
            self._queue.append(work)
            if not self.lagging:
                self.drain()

    def launch(self, work: Callable[[], object], arguments: Sequence[Any]) -> None:
        if any(isinstance(a, cupy.ndarray) and a.data.device_id != self.thread.device for a in arguments):
            raise KernelError("a kernel was given an array of another device than the current one")
        self.launches += 1
        self.submit(work, arguments)

    def launch_ptx(
        self, text: str, blocks: int, threads: int, arguments: Sequence[Any], words: bytes
    ) -> None:
        """`words` is what the driver was given for `arguments`."""
        if not self.thread.context:
            raise KernelError("a kernel was launched on a thread that has no context")
        kernel = ptx.kernel_from(self.edit(text) if self.edit else text)
        views, seed = on_host(arguments), self._seed()
        kernel.check_packed(views, words)
        self.launch(lambda: kernel.run(blocks, threads, views, seed), arguments)

    def launch_elementwise(
        self, kernel: cupy.ElementwiseKernel, arguments: Sequence[Any], size: int | None
    ) -> None:
        types, arrays, count = elementwise.prepare(kernel, on_host(arguments), size)
        seed = self._seed()
        self.elementwise_calls.add((kernel, types))
        self.launch(lambda: elementwise.run(kernel, types, arrays, count, seed), arguments)

    def _seed(self) -> int:
        return int(self._random.integers(2**62))


def on_host(arguments: Sequence[Any]) -> list[Any]:
    if any(isinstance(argument, np.ndarray) for argument in arguments):
        raise KernelError("a kernel was given a NumPy array")
    return [host_view(a) if isinstance(a, cupy.ndarray) else a for a in arguments]
