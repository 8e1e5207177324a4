"""A small thread pool for large draws.

Each draw has its own counter, so how a call is split does not change its result. Numba's own
`parallel=True` is no option: its threading layers do not survive a fork or two callers.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numba
import numpy as np

from ..shared.layout import COUNTER

PARALLEL = 262_144  # Draws from which a call is split. A part is at least half of this.
_MOST_THREADS = 8  # Beyond a few, random reads are bound by memory.

Run = Callable[[np.ndarray, int, int], int]  # Takes a stream of its own, and its part's start and stop.

_executor: ThreadPoolExecutor


def _new_executor() -> None:
    """Threads start on first use, and none survives a fork."""
    global _executor
    _executor = ThreadPoolExecutor(_MOST_THREADS - 1, thread_name_prefix="arraysample")


_new_executor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_executor)


def loader_worker() -> Any:
    """Return torch's record of this DataLoader worker, or None outside one. Never imports torch."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info and get_worker_info()


def split(stream: np.ndarray, count: int, run: Run) -> int:
    """Make `count` draws in parts, and return the largest fault code. The stream moves once all are made."""

    def run_part(start: int, stop: int) -> int:
        own = stream.copy()
        own[COUNTER] += start
        return run(own, start, stop)

    threads = min(numba.config.NUMBA_NUM_THREADS, _MOST_THREADS, 2 * count // PARALLEL)
    fault = run_part(0, count) if threads < 2 or loader_worker() else _in_threads(threads, count, run_part)
    if not fault:
        stream[COUNTER] += count
    return fault


def _in_threads(threads: int, count: int, run: Callable[[int, int], int]) -> int:
    edges = [count * part // threads for part in range(threads + 1)]
    parts = []
    try:
        try:
            for start, stop in itertools.pairwise(edges[1:]):
                parts.append(_executor.submit(run, start, stop))
        except RuntimeError:  # The main thread has ended, and the executor with it.
            wait(parts)
            return run(0, count)
        return max(run(0, edges[1]), *(part.result() for part in parts))
    finally:
        wait(parts)  # Also after an interrupt: the caller's lock must outlast every reader.
