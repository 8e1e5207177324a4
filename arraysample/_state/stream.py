"""A random stream: a Philox key, and the number of draws made with it."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._checks.arguments import Integer, whole_number
from .._checks.transforms import refuse_transforms
from .._process import PID, loader_worker
from ..kernels.shared.layout import COUNTER

Seed = Integer | np.random.SeedSequence | None

MOST_DRAWS = 2**62


def seed_sequence(seed: Seed) -> np.random.SeedSequence:
    if isinstance(seed, np.random.SeedSequence):
        return seed
    return np.random.SeedSequence(None if seed is None else whole_number(seed, "seed"))


def _key_of(sequence: np.random.SeedSequence) -> int:
    """Kernels take the key's 64 bits as a signed integer."""
    return int(sequence.generate_state(1, np.uint64).view(np.int64)[0])


def key_of_seed(seed: Seed) -> int:
    return _key_of(seed_sequence(seed))


def epoch_seed(key: int, epoch: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(key % 2**64, spawn_key=(epoch,))


class Stream:
    """`words` is the kernels' `stream`, which they move. It is used under its owner's lock.

    A `shared` stream's words are in memory that other processes see, so no copy needs a key of its own.
    """

    __slots__ = ("_keyed_in", "_made_in", "seeded", "shared", "words")

    def __init__(self, words: np.ndarray, seeded: bool) -> None:
        self.words, self.seeded, self.shared, self._made_in = words, seeded, False, PID[0]
        # Outside a worker the key is not final: a spawned worker unpickles before it knows that it is one.
        self._keyed_in = PID[0] if loader_worker() else 0

    @classmethod
    def from_seed(cls, seed: Seed) -> Stream:
        return cls(np.array([key_of_seed(seed), 0], np.int64), seed is not None)

    def restart(self, other: Stream) -> None:
        """Take another's place in the same memory, which compiled code and other processes may hold."""
        self.seeded, self._made_in, self._keyed_in = other.seeded, other._made_in, other._keyed_in
        self.words[:] = other.words

    def note_copy(self) -> None:
        """Say that this is a copy from another process, as one that a fork made is."""
        if not self.seeded:
            self._made_in = self._keyed_in = 0

    def for_draw(self) -> np.ndarray:
        """Return `words` for a kernel that draws."""
        refuse_transforms()
        return self.words if self._keyed_in == PID[0] else self._with_own_key()

    def _with_own_key(self) -> np.ndarray:
        """Return `words`, with a key of their own if this is a copy that must not repeat its original."""
        if self._keyed_in != PID[0] and not self.shared:
            if not self.seeded and self._made_in != PID[0]:
                self.words[:] = secrets.randbits(63), 0
            elif worker := loader_worker():
                entropy = np.append(self.words.view(np.uint64), np.uint64(worker.seed % 2**64))
                self.words[:] = _key_of(np.random.SeedSequence(entropy.view(np.uint32))), 0
        self._keyed_in = PID[0]
        return self.words

    def position(self) -> list[int]:
        """Return the key and counter of the next draw."""
        return self.for_draw().tolist()

    def random_words(self, count: int) -> np.ndarray:
        """Make `count` draws of 64 bits on the host. NumPy keeps a bit generator's stream across versions."""
        key, counter = self.for_draw().view(np.uint64)
        words = np.random.Philox(key=int(key), counter=int(counter) << 128).random_raw(count)
        self.advance(count)
        return words

    def advance(self, count: int) -> None:
        self.words[COUNTER] += count

    def state(self) -> dict[str, Any]:
        key, counter = self._with_own_key().tolist()
        state = {"key": f"{key % 2**64:016x}", "counter": counter}  # As text, any JSON reader keeps 64 bits.
        return state if self.seeded else {**state, "seeded": False}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Stream:
        key = int.from_bytes(bytes.fromhex(state["key"])[:8], "big", signed=True)
        counter = whole_number(state["counter"], "counter", most=MOST_DRAWS)
        return cls(np.array([key, counter], np.int64), bool(state.get("seeded", True)))
