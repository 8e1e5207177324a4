"""A random stream: a Philox key, and the number of draws made with it."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from .._checks.arguments import Integer, whole_number
from .._checks.callers import users_level
from .._devices.locks import FORKS
from ..kernels.cpu.pool import loader_worker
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


# A draw has two rare things to look out for: a fork, and JAX tracing the caller. It asks about both in one
# call to C, since each further test would add a percent to a small draw. `_sign()` returns an object that
# stays the same until this process forks or imports JAX, or this thread enters or leaves a trace.
_sign: Callable[[], object]
_calm: tuple[object, ...]  # Its results while nothing is traced.
_JAX = "jax.numpy"  # By the time that JAX imports this, the rest that is needed here is complete.


def _watch() -> None:
    """Choose `_sign`. JAX has no public way to ask about traces that is nearly fast enough."""
    global _sign, _calm
    here = object()
    if _JAX not in sys.modules:
        _calm, _sign = (here,), partial(sys.modules.get, _JAX, here)
        return
    try:
        core, config = sys.modules["jax._src.core"], sys.modules["jax._src.config"]
        current = (core if hasattr(core, "trace_state") else config).trace_state.get_local
        calm: tuple[object, ...] = (core.eval_trace._weakref, config.config_ext.unset, None)
    except (AttributeError, KeyError):  # A JAX that is laid out otherwise must not stop a draw.
        current, calm = lambda: None, (None,)
    if FORKS[0]:  # The parent's streams have seen JAX's own objects.
        _calm, _sign = (here,), lambda: here if current() in calm else None
    else:
        _calm, _sign = calm, current


_watch()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watch)


def _warn_if_compiled() -> None:
    """Warn under a trace that builds a program. Eager `grad` and `vmap` run the caller anew each time."""
    jax = sys.modules["jax"]
    if not isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):
        return
    warnings.warn(
        "JAX is tracing this call, so its draws become constants, and the compiled function will repeat them "
        "on every run. Use the classes of arraysample.integrations.jax, or draw outside the function.",
        RuntimeWarning,
        stacklevel=users_level(),
    )


class Stream:
    """`words` is the kernels' `stream`, which they move. It is used under its owner's lock.

    A `shared` stream's words are in memory that other processes see, so no worker needs a key of its own.
    """

    __slots__ = ("_seen", "_settled_at", "_shared", "words")

    def __init__(self, words: np.ndarray, shared: bool = False) -> None:
        self.words, self._shared = words, shared
        # Outside a worker nothing is settled: a spawned worker unpickles before it knows that it is one.
        self._settled_at = FORKS[0] if loader_worker() else -1
        self._seen: object = False  # The last calm `_sign()`, which is never False.

    @classmethod
    def from_seed(cls, seed: Seed) -> Stream:
        return cls(np.array([_key_of(seed_sequence(seed)), 0], np.int64))

    def restart(self, other: Stream) -> None:
        """Take another's place in the same memory, which compiled code and other processes may hold."""
        self._seen, self._settled_at = False, other._settled_at
        self.words[:] = other.words

    def for_draw(self) -> np.ndarray:
        """Return `words` for a kernel that draws."""
        return self.words if _sign() is self._seen else self._look_around()

    def _look_around(self) -> np.ndarray:
        if _sign() not in _calm:
            _watch()  # JAX may have been imported since.
        sign, words = _sign(), self._settle()
        if sign in _calm:
            self._seen = sign
        else:
            _warn_if_compiled()
        return words

    def _settle(self) -> np.ndarray:
        """Return `words`, after re-keying them if a DataLoader worker has inherited them."""
        worker = self._settled_at != FORKS[0] and not self._shared and loader_worker()
        if worker:
            entropy = np.append(self.words.view(np.uint64), np.uint64(worker.seed % 2**64))
            self.words[:] = _key_of(np.random.SeedSequence(entropy.view(np.uint32))), 0
        self._settled_at = FORKS[0]
        return self.words

    def position(self) -> list[int]:
        """Return the key and counter of the next draw."""
        return self.for_draw().tolist()

    def advance(self, count: int) -> None:
        self.words[COUNTER] += count

    def state(self) -> dict[str, Any]:
        key, counter = self._settle().tolist()
        return {"key": f"{key % 2**64:016x}", "counter": counter}  # As text, any JSON reader keeps 64 bits.

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Stream:
        key = int.from_bytes(bytes.fromhex(state["key"])[:8], "big", signed=True)
        return cls(np.array([key, whole_number(state["counter"], "counter", most=MOST_DRAWS)], np.int64))
