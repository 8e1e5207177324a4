"""A lock between processes, which the system takes from one that dies."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import IO

from .locks import new_lock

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


def _is_running(frame: FrameType, caller: FrameType | None) -> bool:
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is frame


class FileLock:
    """A re-entrant `flock` on a file that is never mapped, since a mapping keeps a descriptor of its own.

    Unlike a POSIX record lock, it is not dropped when the process closes another descriptor of the file.
    `busy[0]` is in shared memory, and is not 0 while the lock is held. So whoever finds it set knows that
    the last holder did not finish, and calls `repair`.
    """

    def __init__(self, path: Path, busy: memoryview, repair: Callable[[], None]) -> None:
        self._path, self._busy, self._repair = path, busy, repair
        self._threads = new_lock()
        self._frames: list[FrameType] = []  # Those that are inside `with`, outermost first.
        self._file: IO[bytes] | None = None
        self._descriptor = -1
        self._identity = os.stat(path)
        _open_locks.add(self)

    def _open(self) -> int:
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
        frames, caller = self._frames, sys._getframe(1)
        self._threads.acquire()
        while frames and not _is_running(frames[-1], caller.f_back):  # An interrupt kept it from leaving.
            frames.pop()
            self._threads.release()
        try:
            frames.append(caller)
            if len(frames) == 1:
                flock(self._descriptor if self._descriptor >= 0 else self._open(), LOCK_EX)
                if self._busy[0]:
                    self._repair()
                self._busy[0] = 1
        except BaseException:
            frames[:] = [frame for frame in frames if frame is not caller]
            if not frames and self._descriptor >= 0:
                flock(self._descriptor, LOCK_UN)
            self._threads.release()
            raise

    def __exit__(self, *exception: object) -> None:
        if len(self._frames) == 1:
            self._busy[0] -= 1
            flock(self._descriptor, LOCK_UN)
        self._frames.pop()
        self._threads.release()
