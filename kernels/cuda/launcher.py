"""One object's way to its GPU: launch shapes, scratch that outlives a call, and rejected calls."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..shared.layout import COUNTER, OK
from ..shared.trajectory import RULE_WORDS
from .protocol import CODE, LIMIT, MAX_THREADS, POSITION, REPORT_WORDS, STATUS_WORDS, TICKET, VALUE

Array = Any  # A contiguous cupy.ndarray.
Call = tuple[Array, Array, int]  # What `Launcher.new_call` returns.
Launch = tuple[str, int, int, tuple[Any, ...]]  # A kernel, its blocks and threads, and its arguments.

# Up to this many entries, one block with barriers should beat a launch for each phase.
ONE_BLOCK = 2048
THREADS = 256
_WARP = 32
_MOST_BLOCKS = 4096  # Enough to fill any GPU. Beyond it each thread takes several entries.
_MOST_KINDS = 32  # Of calls. A ticket's remainder says which kind it was.


class Fault(NamedTuple):
    """Why a kernel rejected a call. `function` is the name of the one in this package that was called."""

    function: str
    code: int
    position: int
    value: int
    limit: int


def one_block(count: int) -> int:
    """Return the threads of a block that works alone on `count` entries."""
    return min(MAX_THREADS, max(1, -(-count // _WARP)) * _WARP)


def many_blocks(count: int) -> int:
    """Return how many blocks of THREADS share `count` entries."""
    return min(_MOST_BLOCKS, max(1, -(-count // THREADS)))


def spread(kernel: str, count: int, *arguments: Any) -> Launch:
    """Plan a kernel whose threads are independent, with a thread for each of `count` entries."""
    return kernel, many_blocks(count), THREADS, arguments


def take_draws(stream: np.ndarray, count: int) -> tuple[int, int]:
    """Return a stream's key and counter, and move it past `count` draws."""
    key, counter = stream.tolist()
    stream[COUNTER] = counter + count
    return key, counter


class Launcher:
    """All but `spread` need the object's lock. `driver` allocates, copies and launches."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver
        self.status = driver.zeros(STATUS_WORDS, np.int64)
        self.report, self._report_on_device = driver.pinned_words(REPORT_WORDS)
        self.run = driver.launch_all  # For the launches of one change, which no interrupt may part.
        self._calls = 0
        self._kinds: dict[str, int] = {}
        self._owners: Array = None
        self._rules: tuple[np.ndarray | None, Array] = None, None

    def spread(self, kernel: str, count: int, *arguments: Any) -> None:
        """Launch what the function `spread` plans."""
        self.driver.launch(kernel, many_blocks(count), THREADS, arguments)

    def new_call(self, function: str) -> Call:
        """Return the three arguments with which the kernels of one call can reject it."""
        self._calls += 1
        kind = self._kinds.setdefault(function, len(self._kinds))
        return self.status, self._report_on_device, self._calls * _MOST_KINDS + kind

    def take_fault(self) -> Fault | None:
        """Wait, and return the first rejection since the last one taken."""
        self.driver.wait()
        words = self.report.tolist()
        if not words[TICKET]:
            return None
        self.report[TICKET] = 0
        function = list(self._kinds)[words[TICKET] % _MOST_KINDS]
        return Fault(function, words[CODE], words[POSITION], words[VALUE], words[LIMIT])

    def outcome(self) -> int:
        """Wait, and take the last call's fault code. An earlier call's report stays where it is."""
        self.driver.wait()
        if self.report[TICKET] // _MOST_KINDS != self._calls:
            return OK
        self.report[TICKET] = 0
        return int(self.report[CODE])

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
