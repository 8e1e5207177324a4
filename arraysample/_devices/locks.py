"""Locks that no forked child inherits in the middle of another thread's call."""

from __future__ import annotations

# Fork hooks run last registered first. This module's and logging's take locks that a call in progress
# may need, so they must be registered before ours, which waits for such calls.
import concurrent.futures.thread  # noqa: F401
import os
import weakref
from _thread import RLock as Lock

FORKS = [0]  # How many forks lie between this process and the one that imported the package.

_registry = Lock()
_locks: dict[weakref.ref[Lock], None] = {}  # Oldest first, the order in which a copy takes two.
_held: list[Lock] = []


def new_lock() -> Lock:
    """Return a lock. It is re-entrant, so a signal handler can save the object that it interrupted.

    Do not call this while holding another: a fork takes the registry first, then every lock, oldest first.
    For the same reason, a call that needs two locks must take the older first.
    """
    lock = Lock()
    # On one line, so that not even a debugger can raise between the store and the release.
    with _registry: _locks[weakref.ref(lock, _locks.pop)] = None  # noqa: E701  # fmt: skip
    return lock


def _acquire_all() -> None:
    """Wait for the calls in progress, so that the child gets whole objects."""
    _registry.acquire()
    for reference in _locks.copy():
        lock = reference()
        if lock is not None:
            lock.acquire()
            _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


def _note_fork() -> None:
    FORKS[0] += 1
    _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_note_fork)
