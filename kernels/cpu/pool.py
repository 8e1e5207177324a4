"""A small thread pool for large draws and copies.

Each draw has its own counter, so how a call is split does not change its result. Numba's own
`parallel=True` is no option: its threading layers do not survive a fork or two callers.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ..._process import IN_CHILD, loader_worker
from ..shared.layout import COUNTER, KEY

PARALLEL = 262_144  # Draws from which a call is split. A part is at least half of this.
_MOST_THREADS = 8  # Beyond a few, random reads are bound by memory.

_executor: ThreadPoolExecutor


def _new_executor() -> None:
    """Threads start on first use, and none survives a fork."""
    global _executor
    _executor = ThreadPoolExecutor(_MOST_THREADS - 1, thread_name_prefix="arraysample")


_new_executor()
IN_CHILD.append(_new_executor)


def _threads() -> int:
    if loader_worker():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    chosen = os.environ.get("NUMBA_NUM_THREADS", "").strip()
    return min(int(chosen) if chosen.isdecimal() else cores or 1, _MOST_THREADS)


def in_parts(entry: Callable[..., int], stream_at: int, cut_at: Sequence[int]) -> Callable[..., int]:
    """Return an entry that cuts the arrays at `cut_at` for a large draw, between entries of the first.

    It returns the largest fault code. The stream moves once all draws are made.
    """

    def call(*arguments: Any) -> int:
        count = arguments[cut_at[-1]].size
        if count < PARALLEL:
            return entry(*arguments)
        stream, rows = arguments[stream_at], arguments[cut_at[0]].size

        def run(start: int, stop: int) -> int:
            own, before = list(arguments), count // rows * start
            own[stream_at] = np.array([stream[KEY], stream[COUNTER] + before, before], np.int64)
            for at in cut_at:
                own[at] = arguments[at].reshape(rows, -1)[start:stop]
            return entry(*own)

        fault = in_threads(2 * count // PARALLEL, rows, run)
        if not fault:
            stream[COUNTER] += count
        return fault

    return call


def in_threads(most: int, count: int, run: Callable[[int, int], Any]) -> int:
    """Share `range(count)` among at most `most` calls of `run(start, stop)`, and return the largest fault."""
    threads = min(_threads(), most, count) or 1
    edges = [count * part // threads for part in range(threads + 1)]
    parts = []
    try:
        try:
            for start, stop in itertools.pairwise(edges[1:]):
                parts.append(_executor.submit(run, start, stop))
        except RuntimeError:  # The main thread has ended, and the executor with it.
            wait(parts)
            return run(0, count)
        return max([run(0, edges[1]) or 0, *(part.result() or 0 for part in parts)])
    finally:
        wait(parts)  # Also after an interrupt: the caller's lock must outlast every reader.
