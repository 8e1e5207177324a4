"""A buffer's arrays as memory-mapped files, which every process that holds the buffer shares.

docs/folders.md describes the files, which are a stored format.
"""

from __future__ import annotations

import copy
import mmap
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays.frameworks import framework_of
from .._checks.arguments import whole_number
from .._devices.cpu import CpuBackend
from .._devices.file_lock import FileLock, need_file_locks
from .._samplers.policies import Policy
from .._state.container import PathLike, read_index, replacing, write_index
from .._state.stateful import State
from .._state.stream import MOST_DRAWS, Stream
from ..kernels.cpu import journal
from ..kernels.shared.layout import COUNTER, HIGH
from .layout import Layout
from .ring import Memory, Ring
from .step_ring import StepRing, check_marks

FORMAT = 1
INDEX = "buffer.json"

_BUSY, _FIXED = 0, 1  # The words of the file "status".
_JOURNALLED = {
    journal.ROWS: "rows",
    journal.WRITTEN: "written",
    journal.STAMPS: "stamps",
    journal.NODES: "nodes",
    journal.MARKS: "marks",
}


def _map(path: Path, size: int, least: int) -> np.ndarray:
    """Map `size` bytes of a file that has at least `least`. Reserving them now rules out a SIGBUS later."""
    with open(path, "r+b") as file:
        if os.fstat(file.fileno()).st_size < least:
            raise ValueError(f"the file {path.name} is cut short")
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise OSError(
                error.errno, f"{error.strerror}: the buffer needs {size:,} bytes for", str(path)
            ) from None
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)


def _new_file(path: Path, size: int) -> np.ndarray:
    path.unlink(missing_ok=True)
    path.touch()
    return _map(path, size, 0)


def _arrays_of(state: Any) -> dict[str, np.ndarray]:
    policy, stream, ring = state
    arrays = {"stream": stream.words, "meta": policy.meta, "stamps": policy.stamps, "written": ring.written}
    return (
        arrays
        | ({"nodes": policy.nodes} if policy.has_tree else {})
        | ({"marks": ring.marks} if isinstance(ring, StepRing) else {})
    )


@contextmanager
def creating(path: PathLike) -> Iterator[Folder]:
    """Claim an absent or empty folder, and leave it as it was if the block fails."""
    need_file_locks()
    folder = Path(path).resolve()
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        (folder / "status").touch(exist_ok=False)  # Only one of two processes gets past this.
    except FileExistsError:
        raise FileExistsError(
            f"{folder} is not an empty folder. To use the buffer in it, call arraysample.attach(path)."
        ) from None
    try:
        yield Folder(folder, _map(folder / "status", 16, 0))
    except BaseException:
        for entry in [folder] if not existed else list(folder.iterdir()):
            (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
        raise


class Folder(Memory):
    """The home of a ring whose arrays, and its policy's and stream's, are files."""

    shared = True

    def __init__(self, path: Path, status: np.ndarray) -> None:
        super().__init__()
        self.path, self._status = path, status.view(np.int64)
        self._arrays: dict[str, np.ndarray] = {}
        self._policy: Policy
        self.index: State

    @classmethod
    def existing(cls, path: PathLike) -> Folder:
        need_file_locks()
        path = Path(path).resolve()
        if INDEX not in os.listdir(path):
            raise ValueError(f"{path} is a foreign folder: no buffer was built with it as folder=.")
        index = read_index(path / INDEX, FORMAT)
        with _damage_as_value_error(path):
            folder = cls(path, _map(path / "status", 16, 16))
            folder.index = index["buffer"]
        return folder

    def empty_state(self) -> State:
        """Return the state of an empty buffer with this folder's settings."""
        kinds = {"masses": np.float64, "stamps": np.int32, "positions": np.int64, "following": np.int64}
        return self.index | {key: np.empty(0, dtype) for key, dtype in kinds.items()}

    def publish(self, state: Any, snapshot: State) -> Any:
        """Write out a new buffer, and return its state over the files. The index comes last."""
        for name, array in _arrays_of(state).items():
            _new_file(self.path / name, array.nbytes)[:] = array.reshape(-1).view(np.uint8)
        settings = {
            key: value for key, value in snapshot.items() if not framework_of(value) and key != "structure"
        }
        self.index = settings | {"filled": 0, "cursor": 0, "fields": None}
        write_index(self.path / INDEX, {"format": FORMAT, "buffer": self.index})
        return self.join(state)

    def join(self, state: Any) -> Any:
        """Return a state of this folder's settings with the files in place of its arrays, checked."""
        policy, _, ring = state
        # What follows these many bytes of a file is rebuilt, and so is no part of the format.
        kept = {"meta": 8 * HIGH, "nodes": 8 * policy.capacity}
        with _damage_as_value_error(self.path):
            for name, like in _arrays_of(state).items():
                memory = _map(self.path / name, like.nbytes, kept.get(name, like.nbytes))
                self._arrays[name] = memory.view(like.dtype).reshape(like.shape)
        arrays = self._arrays
        policy.meta, policy.stamps, policy.nodes = (
            arrays["meta"],
            arrays["stamps"],
            arrays.get("nodes", policy.nodes),
        )
        ring.home, ring.written = self, arrays["written"]
        if "marks" in arrays:
            ring.marks = arrays["marks"]
        self._policy = copy.copy(policy)
        self._policy.backend = CpuBackend(None)  # The buffer's own would keep this folder mapped, in a cycle.
        policy.backend.lock = FileLock(self.path / INDEX, self._status.data, self._repair)
        with policy.backend.lock:
            self._repair()
            ring.settle()
        return state._replace(stream=Stream(arrays["stream"], shared=True))

    def offer(self, ring: Ring, layout: Layout) -> np.ndarray:
        self._offered = layout
        rows = _new_file(self.path / "rows", layout.size)
        self._use_journal(_new_file(self.path / "journal", ring.journal_size(layout)))
        write_index(
            self.path / "fields.json", {"format": FORMAT, **layout.to_json(), "places": _places(layout)}
        )
        return rows

    def fixed(self, ring: Ring, stored: bool) -> tuple[Layout, np.ndarray] | None:
        offered, self._offered = self._offered, None
        if not (stored or self._status[_FIXED]):
            if offered:  # Give back the space of a first item that was refused.
                (self.path / "rows").unlink(missing_ok=True)
            return None
        self._status[_FIXED] = 1
        with _damage_as_value_error(self.path):
            index = read_index(self.path / "fields.json", FORMAT)
            types = offered.structure.types() if offered else ()
            layout = Layout.from_json(ring.backend, ring.capacity, {**index, "types": types}, ring.item_name)
            if index["places"] != _places(layout):
                raise ValueError("its fields are not where they should be")
            self._use_journal(_map(self.path / "journal", ring.journal_size(layout), 8 * journal.RECORDS))
            return layout, _map(self.path / "rows", layout.size, layout.size)

    def _use_journal(self, memory: np.ndarray) -> None:
        self.journal = memory.view(np.int64)
        self.journal[journal.KEPT] = 1

    def adopt(self, old: Any, new: Any) -> Any:
        """The new arrays go into a file first, so that the next process can finish if this one is killed."""
        if new.policy is not old.policy:
            self._status[_BUSY] += 1  # Leaving the lock early then leaves it set.
            with replacing(self.path / "pending.npz") as file:
                arrays = _arrays_of(new)
                np.savez(file, **{name: arrays[name] for name in arrays.keys() - {"stream", "marks"}})
            self._repair()
            self._status[_BUSY] -= 1
        return old

    def _repair(self) -> None:
        """Take back or finish what a killed process left, check the arrays, and rebuild the sums."""
        arrays, policy = self._arrays, self._policy
        with _damage_as_value_error(self.path):
            self._undo()
            if (pending := self.path / "pending.npz").exists():
                with np.load(pending) as members:
                    for name, array in members.items():
                        length = {"meta": HIGH, "nodes": policy.capacity}.get(name, len(array))
                        arrays[name][:length] = array[:length]
                pending.unlink()
            written, rows = arrays["written"], policy.capacity // len(arrays["written"])
            if written.min() < 0 or written.max() >= 2 * rows:
                raise ValueError("a cursor is out of range")
            whole_number(arrays["stream"][COUNTER], "counter", most=MOST_DRAWS)
            for word in range(2 if "marks" in arrays else 0):
                check_marks(arrays["marks"][:, word], word)
            rebuilt = policy.rebuilt(min(int(written.max()), rows) * len(written))
        policy.nodes[:], policy.stamps[:], policy.meta[:] = rebuilt.nodes, rebuilt.stamps, rebuilt.meta

    def _undo(self) -> None:
        path = self.path / "journal"
        size = path.stat().st_size & ~7 if path.exists() else 0
        words = _map(path, size, size).view(np.int64) if size >= 8 * journal.RECORDS else self.journal
        end = journal.RECORDS + int(words[journal.LENGTH])
        arrays = dict(self._arrays)
        while end != journal.RECORDS:
            number, offset, count = words[end - journal.TRAILER : end].tolist()
            start = end - journal.TRAILER - (count + 7) // 8
            if min(offset, count) < 0 or start < journal.RECORDS:
                raise ValueError("its journal is scrambled")
            if "rows" not in arrays:
                length = (self.path / "rows").stat().st_size
                arrays["rows"] = _map(self.path / "rows", length, 1)
            if count:
                target = arrays[_JOURNALLED[number]].reshape(-1).view(np.uint8)
                target[offset : offset + count] = words[start:end].view(np.uint8)[:count]
            end = start
        words[journal.LENGTH] = 0


def _places(layout: Layout) -> list[list[int]]:
    return [[field.at, field.stride] for field in layout.fields]


@contextmanager
def _damage_as_value_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, LookupError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
