"""A lock between processes, which the system takes from one that dies."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from ..._process import LOCK_FILES, Lock

if hasattr(os, "posix_fallocate"):
    from fcntl import LOCK_EX, LOCK_UN, flock

# The words of a folder's status file: whether the lock is held or a repair is due; whether the fields are
# fixed; how often a file was added or has grown; and whether a uniform ring has been given a tree.
BUSY, FIXED, CHANGES, GAPS = range(4)


def need_file_locks() -> None:
    if not hasattr(os, "posix_fallocate"):
        raise OSError(
            "A buffer in a folder needs POSIX file locks and posix_fallocate, as on Linux, and this system "
            "lacks them. Keep the buffer in memory, or use arraysample.integrations.ray."
        )


def another_buffer(folder: Path) -> FileNotFoundError:
    return FileNotFoundError(f"{folder} now holds another buffer. Attach to it afresh, or load a checkpoint.")


def open_lock_file(path: Path, mode: str = "r+b") -> IO[bytes]:
    """Open a file to lock. That is for writing, without which NFS refuses an exclusive lock."""
    file = open(path, mode, buffering=0)  # noqa: SIM115  The caller closes it.
    LOCK_FILES.add(file)
    return file


@contextmanager
def locked(path: Path, mode: str = "r+b") -> Iterator[IO[bytes]]:
    with open_lock_file(path, mode) as file:
        flock(file, LOCK_EX)
        yield file


def _nothing(*_: object) -> None:
    pass


class FileLock:
    """A re-entrant `flock` for `with`, on a file that is never mapped: a mapping keeps a descriptor.

    Unlike a POSIX record lock, it is not dropped when the process closes another descriptor of the file.
    `threads` is the owner's own lock, which keeps its place in the order in which a fork takes them all.
    """

    _file: IO[bytes] = io.BytesIO()
    _file.close()

    def __init__(self, threads: Lock, path: Path) -> None:
        self._threads, self._path, self._identity = threads, path, os.stat(path)
        self._is_owned: Callable[[], bool] = threads._is_owned  # type: ignore[attr-defined]
        self._held = False
        self.guard(memoryview(bytearray(CHANGES + 1)), _nothing, _nothing)

    def guard(self, status: memoryview, refresh: Callable[[], None], repair: Callable[[], None]) -> None:
        """Keep `status[BUSY]`, which is in shared memory, above 0 while the lock is held.

        So whoever finds it set knows that the last holder did not finish, and calls `repair`. Whoever finds
        that `status[CHANGES]` has moved calls `refresh` first.
        """
        self._status, self._refresh, self._repair, self._changes = status, refresh, repair, 0

    def _open(self) -> IO[bytes]:
        file = open_lock_file(self._path)
        if not os.path.samestat(os.fstat(file.fileno()), self._identity):
            file.close()
            raise another_buffer(self._path.parent)
        self._file = file
        return file

    def __del__(self) -> None:
        self._file.close()

    def __enter__(self) -> None:
        if not self._is_owned():
            self._threads.acquire()
        if not self._held:  # Also for a signal handler that interrupts this thread's wait.
            flock(self._open() if self._file.closed else self._file, LOCK_EX)
            status = self._status
            if status[CHANGES] != self._changes:
                self._refresh()
                self._changes = status[CHANGES]
            if status[BUSY]:
                self._repair()
            status[BUSY] = 1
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
        watch.append(weakref.ref(leave, self._abandon))
        return leave

    def _leave(self, watch: list[object], *exception: object) -> None:
        while self._held:  # A signal handler can take it again just after the system call.
            self._held = False
            self._status[BUSY] -= 1
            flock(self._file, LOCK_UN)
        self._threads.release()
        watch.clear()

    def _abandon(self, _: object) -> None:
        """BUSY stays set, since a repair may not have finished."""
        if self._is_owned():
            self._held = False
            if not self._file.closed:
                flock(self._file, LOCK_UN)
            self._threads.release()
