"""Which process this is, its locks, and all that a fork does about them."""

from __future__ import annotations

# Fork hooks run last registered first. This module's and logging's take locks that a call in progress
# may need, so they must be registered before ours, which waits for such calls.
import concurrent.futures.thread  # noqa: F401
import multiprocessing
import os
import sys
import weakref
from _thread import RLock as Lock
from collections.abc import Callable
from typing import IO, Any

PID = [os.getpid()]  # Read on every call, for which the system call is too slow.

# Open files that hold a lock. A child's copy would share that lock, and keep it after the parent's death.
LOCK_FILES: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()

IN_CHILD: list[Callable[[], None]] = []  # What else a forked child does, once it holds no lock.

COMPILING = Lock()  # Held while a kernel is compiled or loaded, which a call may do under its own lock.

_ancestors: list[int] = []  # The processes that this one was forked from, the latest last.
_registry = Lock()
_locks: dict[weakref.ref[Lock], None] = {}  # Oldest first, the order in which a copy takes two.
_held: list[Any] = []


def new_lock() -> Lock:
    """Return a lock. It is re-entrant, so a signal handler can save the object that it interrupted.

    Do not call this while holding another: a fork takes the registry first, then every lock, oldest first.
    For the same reason, a call that needs two locks must take the older first.
    """
    lock = Lock()
    # On one line, so that not even a debugger can raise between the store and the release.
    with _registry: _locks[weakref.ref(lock, _locks.pop)] = None  # noqa: E701  # fmt: skip
    return lock


def is_living_parent(pid: int) -> bool:
    """Whether this process was forked from that one or started by it, and has not been left on its own."""
    if pid in _ancestors:
        return os.getppid() == _ancestors[-1]
    parent = multiprocessing.parent_process()
    return parent is not None and parent.pid == pid and parent.is_alive()


def loader_worker() -> Any:
    """Return torch's record of this DataLoader worker, or None outside one. Never imports torch."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info and get_worker_info()


def _before_fork() -> None:
    """Wait for the calls in progress, so that the child gets whole objects."""
    _registry.acquire()
    # Users' own code is compiled under Numba's lock alone.
    numbas = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    for lock in [*[reference() for reference in _locks.copy()], COMPILING, numbas]:
        if lock is not None:
            lock.acquire()
            _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


def _in_child() -> None:
    _ancestors.append(PID[0])
    PID[0] = os.getpid()
    for file in LOCK_FILES:
        file.close()
    _release_all()
    for hook in IN_CHILD:
        hook()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_release_all, after_in_child=_in_child)
