"""Streams and events that track which work is ordered before which, with vector clocks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tests.support.emulator.compiler import KernelError
from tests.support.emulator.memory import Block

if TYPE_CHECKING:
    from tests.support.emulator.gpu import Gpu

Clock = dict[int, int]  # For each stream, how much of its work is known to come first.
_handles = itertools.count(0x1000)


def merge(clock: Clock, other: Clock) -> None:
    for stream, ticks in other.items():
        clock[stream] = max(clock.get(stream, 0), ticks)


class Event:
    """Like CuPy's, it is destroyed with the rest of a garbage cycle, even if a finalizer brings it back."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.clock: Clock = {}
        self.launches = 0
        self.destroyed = False

    def __del__(self) -> None:
        self.destroyed = True

    def alive(self) -> Event:
        if self.destroyed:
            raise KernelError("an event was used after it was destroyed")
        return self

    @property
    def done(self) -> bool:
        return self.gpu.finished >= self.alive().launches

    def synchronize(self) -> None:
        self.gpu.wait(self.alive().clock)


class Stream:
    """Like a non-blocking stream, it waits for no other unless told to."""

    def __init__(self, gpu: Gpu, ptr: int | None = None) -> None:
        self.gpu = gpu
        self.ptr = next(_handles) if ptr is None else ptr
        self.clock: Clock = {}
        self.capturing = False
        gpu.streams[self.ptr] = self

    def __enter__(self) -> Stream:
        self.gpu.thread.entered.append(self)
        return self.use()

    def __exit__(self, *exception: object) -> None:
        """Like CuPy, go back to the last stream that was entered, whatever `use` has chosen since."""
        entered = self.gpu.thread.entered
        entered.pop()
        self.gpu.thread.stream = entered[-1] if entered else None

    def use(self) -> Stream:
        self.gpu.thread.stream = self
        return self

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Queue work here on behalf of a driver call or of torch, which leave CuPy's choice alone."""
        previous = self.gpu.current_stream()
        self.use()
        try:
            yield
        finally:
            previous.use()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def is_capturing(self) -> bool:
        self.gpu.open()
        return self.capturing

    def record(self, event: Event | None = None) -> Event:
        event = event or Event(self.gpu)
        with self.gpu.lock:
            self.gpu.events += 1
            event.alive().clock, event.launches = dict(self.clock), self.gpu.submitted
        return event

    def wait_event(self, event: Event) -> None:
        with self.gpu.lock:
            merge(self.clock, event.alive().clock)

    def synchronize(self) -> None:
        self.gpu.wait(self.clock)

    def touch(self, blocks: Iterable[Block]) -> None:
        """Note that the next work on this stream uses `blocks`, and refuse a race with another stream."""
        merge(self.clock, self.gpu.host_clock)
        now = self.clock[self.ptr] = self.clock.get(self.ptr, 0) + 1
        for block in blocks:
            if block.last_use is not None and self.clock.get(block.last_use[0], 0) < block.last_use[1]:
                raise KernelError("two streams use the same memory, and neither waits for the other")
            block.last_use = self.ptr, now
