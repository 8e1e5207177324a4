"""Claiming a folder, and mapping its files."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ..._state.container import PathLike, undoing
from .file_lock import locked, need_file_locks

STATUS = "status"  # The first file of a folder.

# Bytes. Huge pages make random reads faster, as they do for NumPy's arrays. But a larger file may not stay
# in memory, and then each row drawn would read a whole huge page from the disk.
_MOST_IN_HUGE_PAGES = 2**30


def map_file(path: Path, size: int, least: int | None = None) -> np.ndarray:
    """Map `size` bytes of a file that has at least `least`, by default all of them.

    Reserving them now rules out a SIGBUS later, also in a copy of the folder that has holes.
    """
    with open(path, "r+b", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < (size if least is None else least):
            raise ValueError(f"the file {path.name} is cut short")
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            message = f"{error.strerror}. The buffer needs {size:,} bytes in this file"
            raise OSError(error.errno, message, str(path)) from None
        memory = mmap.mmap(file.fileno(), size)
    if size <= _MOST_IN_HUGE_PAGES:
        with suppress(AttributeError, OSError):  # Only a hint, which not every system takes.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def new_file(path: Path, size: int) -> np.ndarray:
    """Map `size` zeros. An earlier file is unlinked and not cut, since a process may still map it."""
    path.unlink(missing_ok=True)
    path.touch()
    return map_file(path, size, 0)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


@contextmanager
def claiming(path: PathLike) -> Iterator[Path]:
    """Claim an absent or empty folder, and leave it as it was if the block fails.

    The status file is locked meanwhile, so that a process that comes second waits for a whole buffer.
    """
    need_file_locks()
    folder = Path(path).resolve()
    existed, status = folder.exists(), folder / STATUS
    taken = FileExistsError(
        f"{folder} is not an empty folder. To use the buffer in it, call arraysample.attach(path)."
    )
    if existed and not (folder.is_dir() and set(os.listdir(folder)) <= {STATUS}):
        raise taken
    folder.mkdir(parents=True, exist_ok=True)

    def remove() -> None:
        for entry in folder.iterdir():
            entry.unlink()
        if not existed:
            folder.rmdir()

    with locked(status, "ab") as file:
        if os.fstat(file.fileno()).st_size:
            raise taken
        with undoing(remove):
            yield folder


def wait_for_builder(folder: Path) -> None:
    """A builder makes the status file, locks it, and only then gives it a size."""
    with suppress(FileNotFoundError, IsADirectoryError):
        for _ in range(200):
            with locked(folder / STATUS) as file:
                if os.fstat(file.fileno()).st_size or os.listdir(folder) != [STATUS]:
                    return
            time.sleep(0.01)
