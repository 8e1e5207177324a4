"""One object's way to its GPU: launch shapes, scratch that outlives a call, and rejected calls."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..shared.layout import COUNTER, OK
from ..shared.trajectory import RULE_WORDS
from .protocol import (
    BY_FLOAT32,
    CODE,
    DIGITS_SHIFT,
    IS_FLOAT,
    LIMIT,
    MAX_THREADS,
    POSITION,
    REPORT_WORDS,
    STATUS_WORDS,
    TICKET,
    VALUE,
)

Array = Any  # A contiguous cupy.ndarray, or a torch tensor that passes for one.
Call = tuple[Array, Array, int]  # What `Launcher.new_call` returns.
Launch = tuple[str, int, int, tuple[Any, ...]]  # A kernel, its blocks and threads, and its arguments.

# Up to this many entries, one block with barriers should beat a launch for each phase.
ONE_BLOCK = 2048
THREADS = 256
_WARP = 32
_MOST_BLOCKS = 4096  # Enough to fill any GPU. Beyond it each thread takes several entries.
_MOST_KINDS = 32  # Of calls. A ticket's remainder says which kind it was.
_MOST_QUEUED = 4096  # Of calls. A launch waits once about a thousand are queued.


class Fault(NamedTuple):
    """Why a kernel rejected a call. `function` is the name of the one in this package that was called."""

    function: str
    code: int
    position: int
    value: int
    limit: int
    dropped: int  # The later calls that would have changed the object.


def one_block(count: int) -> int:
    """Return the threads of a block that works alone on `count` entries."""
    return MAX_THREADS if count > MAX_THREADS else -(-count // _WARP) * _WARP or _WARP


def many_blocks(count: int) -> int:
    """Return how many blocks of THREADS share `count` entries."""
    return _MOST_BLOCKS if count > _MOST_BLOCKS * THREADS else -(-count // THREADS) or 1


def spread(kernel: str, count: int, *arguments: Any) -> Launch:
    """Plan a kernel whose threads are independent, with a thread for each of `count` entries."""
    return kernel, many_blocks(count), THREADS, arguments


@functools.cache
def number_code(dtype: np.dtype) -> int | None:
    """Return a dtype as the casts in `source/cast.py` take it, or None if they do not."""
    bits = 8 * dtype.itemsize
    if dtype.kind in "biu":
        return {"b": 1, "i": bits - 1, "u": bits}[dtype.kind] << DIGITS_SHIFT | dtype.itemsize
    digits = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}.get(dtype.name)
    # Some versions of ml_dtypes round to bfloat16 by way of float32, and so take this number for a tie.
    rounds_twice = digits == 7 and np.float64(1 + 2**-8 + 2**-40).astype(dtype) == 1
    return digits and digits << DIGITS_SHIFT | (BY_FLOAT32 if rounds_twice else 0) | IS_FLOAT | dtype.itemsize


def take_draws(stream: np.ndarray, count: int) -> tuple[int, int]:
    """Return a stream's key and counter, and move it past `count` draws."""
    key, counter = stream.tolist()
    stream[COUNTER] = counter + count
    return key, counter


class Launcher:
    """All but `spread` need the object's lock. `driver` allocates, copies and launches."""

    def __init__(self, driver: Any, explain: Callable[[Fault], Exception] = RuntimeError) -> None:
        self.driver, self._explain = driver, explain
        self.status = driver.zeros(STATUS_WORDS, np.int64)
        self.report, self._report_on_device = driver.pinned_words(REPORT_WORDS)
        self._calls = self._checked_calls = 0
        self._changes: collections.deque[int] = collections.deque(
            maxlen=_MOST_QUEUED
        )  # Their calls' numbers.
        self._kinds: dict[str, int] = {}
        self._drawn_from: Array = None
        self._owners: Array = None
        self._rules: tuple[np.ndarray | None, Array] = None, None

    def spread(self, kernel: str, count: int, *arguments: Any) -> None:
        """Launch what the function `spread` plans."""
        self.driver.launch(kernel, many_blocks(count), THREADS, arguments)

    def run(self, launches: Sequence[Launch]) -> None:
        """Make the launches of one change, which no interrupt may part."""
        self._changes.append(self._calls)
        if len(launches) == 1:
            return self.driver.launch(*launches[0])
        self.driver.launch_all(launches)

    def new_call(self, function: str) -> Call:
        """Return the three arguments with which the kernels of one call can reject it."""
        self._calls += 1
        kind = self._kinds.setdefault(function, len(self._kinds))
        return self.status, self._report_on_device, self._calls * _MOST_KINDS + kind

    @property
    def unchecked(self) -> bool:
        """Whether a kernel may have a rejection to report."""
        return self._calls != self._checked_calls

    def reported(self) -> Fault | None:
        """Return the first rejection since the last one taken. The GPU must have finished."""
        words = self.report.tolist()
        if not words[TICKET]:
            return None
        call, kind = divmod(words[TICKET], _MOST_KINDS)
        dropped = len({later for later in self._changes if later > call})
        return Fault(
            list(self._kinds)[kind], words[CODE], words[POSITION], words[VALUE], words[LIMIT], dropped
        )

    def resume(self) -> None:
        """Let the kernels that are launched from now on write again."""
        self.status.fill(0)

    def take_fault(self) -> Fault | None:
        """Wait, and return the first rejection since the last one taken."""
        self.driver.wait()
        if fault := self.reported():
            self.resume()  # First, so that no interrupt can leave writes held back with nothing to raise.
            self.report[TICKET] = 0
        self._checked_calls = self._calls
        self._changes.clear()
        return fault

    def check(self) -> None:
        """Wait, and raise the first rejection since the last one taken."""
        if fault := self.take_fault():
            raise self._explain(fault)

    def outcome(self) -> int:
        """Wait, and take the last call's fault code. An earlier call's fault is raised."""
        self.driver.wait()
        if self.report[TICKET] // _MOST_KINDS == self._calls and (fault := self.take_fault()):
            return fault.code
        self.check()
        return OK

    def draw_outcome(self, meta: Array, stream: np.ndarray, count: int) -> int:
        """Wait for `outcome` until a draw from `meta` has succeeded, since programs `try` to warm up."""
        if meta is not self._drawn_from and count:
            if fault := self.outcome():
                stream[COUNTER] -= count
                return fault
            self._drawn_from = meta
        return OK

    def owners(self, length: int) -> Array:
        """Return at least `length` words of zeros, which the write kernel leaves as it finds them."""
        if self._owners is None or self._owners.size < length:
            self._owners = self.driver.zeros(length, np.int32)
        return self._owners

    def uploaded(self, rules: np.ndarray) -> Array:
        """Return a trajectory buffer's rules, which never change, on the device."""
        if self._rules[0] is not rules:
            self._rules = rules, self.driver.upload(rules[:RULE_WORDS])
        return self._rules[1]
