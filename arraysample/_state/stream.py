"""A random stream: a Philox key, and the number of draws made with it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._checks.arguments import whole_number
from ..kernels.cpu.pool import loader_worker

Seed = int | np.random.SeedSequence | None

_forks = 0  # How many forks lie between this process and the one that imported the package.


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def seed_sequence(seed: Seed) -> np.random.SeedSequence:
    if isinstance(seed, np.random.SeedSequence):
        return seed
    return np.random.SeedSequence(None if seed is None else whole_number(seed, "seed"))


def _key_of(sequence: np.random.SeedSequence) -> int:
    """Kernels take the key's 64 bits as a signed integer."""
    return int(sequence.generate_state(1, np.uint64).view(np.int64)[0])


class Stream:
    """Used under its owner's lock: read `position()`, draw, and on success add to `counter`."""

    __slots__ = ("_key", "_settled_at", "counter")

    def __init__(self, key: int, counter: int = 0) -> None:
        self._key = key
        self.counter = counter
        # Outside a worker nothing is settled: a spawned worker unpickles before it knows that it is one.
        self._settled_at = _forks if loader_worker() else -1

    @classmethod
    def from_seed(cls, seed: Seed) -> Stream:
        return cls(_key_of(seed_sequence(seed)))

    def position(self) -> tuple[int, int]:
        """Return the key and counter of the next draw, after re-keying if a worker inherited them."""
        if self._settled_at != _forks:
            self._settled_at = _forks
            worker = loader_worker()
            if worker:
                words = np.array([self._key % 2**64, self.counter, worker.seed % 2**64], np.uint64)
                self._key, self.counter = _key_of(np.random.SeedSequence(words.view(np.uint32))), 0
        return self._key, self.counter

    def state(self) -> dict[str, Any]:
        key, counter = self.position()
        return {"key": f"{key % 2**64:016x}", "counter": counter}  # As text, any JSON reader keeps 64 bits.

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Stream:
        key = int.from_bytes(bytes.fromhex(state["key"])[:8], "big", signed=True)
        return cls(key, whole_number(state["counter"], "counter", most=2**62))
