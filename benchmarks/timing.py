"""Interleaved timing and Markdown tables, shared by every benchmark."""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from unittest import mock


class Fed:
    """An entrant that gets new arguments in every call. `feed(calls)` makes them, off the clock."""

    def __init__(self, work: Callable[..., object], feed: Callable[[int], Iterable[tuple]]) -> None:
        self.work, self.feed = work, feed


Entrant = Callable[[], object] | Fed


def race(entrants: Mapping[str, Entrant], rounds: int = 21, turn: float = 0.02) -> dict[str, float]:
    """Return each entrant's median seconds per call.

    The entrants take turns of about `turn` seconds, so a slow spell of the machine hits them all.
    """
    calls = {}
    for name, work in entrants.items():
        _time(work, 2)  # Compiles, and fills caches.
        calls[name] = max(1, round(turn / _time(work, 3)))
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    gc.collect()
    for _ in range(rounds):
        for name, work in entrants.items():
            samples[name].append(_time(work, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(entrant: Entrant, calls: int) -> float:
    work, arguments = (
        (entrant.work, list(entrant.feed(calls))) if isinstance(entrant, Fed) else (entrant, [()] * calls)
    )
    start = time.perf_counter()
    for these in arguments:
        work(*these)
    return (time.perf_counter() - start) / calls


def on_threads(count: int) -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, NUMBA_NUM_THREADS=str(count))


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale * 0.9995:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def print_header(title: str, columns: Sequence[str] = ("Work", "Ours", "Peers", "Ratio")) -> None:
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def print_row(work: str, times: Mapping[str, float]) -> None:
    """Print `times["ours"]` against the fastest of the other entries."""
    peers = {name: seconds for name, seconds in times.items() if name != "ours"}
    ratio = min(peers.values()) / times["ours"]
    listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in peers.items())
    shown = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2f}"
    print(f"| {work} | {duration(times['ours'])} | {listed} | {shown}× |", flush=True)
