"""A lock between processes, which the system takes from one that dies."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

from .locks import Lock

if hasattr(os, "posix_fallocate"):
    from fcntl import LOCK_EX, LOCK_UN, flock

_open_locks: weakref.WeakSet[FileLock] = weakref.WeakSet()


def need_file_locks() -> None:
    if not hasattr(os, "posix_fallocate"):
        raise OSError(
            "A buffer in a folder needs POSIX file locks and posix_fallocate, as on Linux, and this system "
            "lacks them. Keep the buffer in memory, or use arraysample.integrations.ray."
        )


def _close_inherited() -> None:
    """A child's copy of a descriptor would share the parent's lock, and keep it after the parent's death."""
    for lock in _open_locks:
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _nothing(*_: object) -> None:
    pass


class FileLock:
    """A re-entrant `flock` for `with`, on a file that is never mapped: a mapping keeps a descriptor.

    Unlike a POSIX record lock, it is not dropped when the process closes another descriptor of the file.
    `threads` is the owner's own lock, which keeps its place in the order in which a fork takes them all.
    """

    _file: IO[bytes] | None = None

    def __init__(self, threads: Lock, path: Path) -> None:
        self._threads, self._path, self._identity = threads, path, os.stat(path)
        self._is_owned: Callable[[], bool] = threads._is_owned  # type: ignore[attr-defined]
        self._descriptor, self._held = -1, False
        self.guard(memoryview(bytearray(1)), _nothing)
        _open_locks.add(self)

    def guard(self, busy: memoryview, repair: Callable[[], None]) -> None:
        """Keep `busy[0]`, which is in shared memory, above 0 while the lock is held.

        So whoever finds it set knows that the last holder did not finish, and calls `repair`.
        """
        self._busy, self._repair = busy, repair

    def _open(self) -> int:
        self.close()
        self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115  It lives as long as the lock.
        if not os.path.samestat(os.fstat(self._file.fileno()), self._identity):
            raise FileNotFoundError(f"{self._path.parent} now holds another buffer. Attach to it afresh.")
        self._descriptor = self._file.fileno()
        return self._descriptor

    def close(self) -> None:
        self._descriptor = -1
        if self._file is not None:
            self._file.close()

    __del__ = close

    def __enter__(self) -> None:
        if not self._is_owned():
            self._threads.acquire()
        if not self._held:  # Also for a signal handler that interrupts this thread's wait.
            flock(self._descriptor if self._descriptor >= 0 else self._open(), LOCK_EX)
            if self._busy[0]:
                self._repair()
            self._busy[0] = 1
            self._held = True

    @property
    def __exit__(self) -> Callable[..., None]:
        """Ctrl-C can stop any Python function before its first line, and other processes would then wait.

        So the outermost `with`, which looks this up before it enters, gets an object that only it holds.
        If it drops that object before `_leave` has run to its end, `_abandon` frees the lock.
        """
        if self._is_owned():
            return _nothing
        watch: list[object] = []
        leave = partial(self._leave, watch)
        return watch.append(weakref.ref(leave, self._abandon)) or leave  # type: ignore[func-returns-value]

    def _leave(self, watch: list[object], *exception: object) -> None:
        while self._held:  # A signal handler can take it again just after the system call.
            self._held = False
            self._busy[0] -= 1
            flock(self._descriptor, LOCK_UN)
        self._threads.release()
        watch.clear()

    def _abandon(self, _: object) -> None:
        """`busy` stays set, since a repair may not have finished."""
        if self._is_owned():
            self._held = False
            if self._descriptor >= 0:
                flock(self._descriptor, LOCK_UN)
            self._threads.release()
