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

PARALLEL = 262_144  # Draws from which a call is split. A part is at least half of this.
_MOST_THREADS = 8  # Beyond a few, random reads are bound by memory.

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


def split(count: int, run: Callable[[int, int], int]) -> int:
    """Call `run(start, stop)` on parts of `range(count)`, and return the largest result."""
    threads = min(numba.config.NUMBA_NUM_THREADS, _MOST_THREADS, 2 * count // PARALLEL)
    if threads < 2 or loader_worker():
        return run(0, count)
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
