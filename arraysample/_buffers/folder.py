"""A buffer's arrays as memory-mapped files, which every process that holds the buffer shares.

docs/folders.md describes the files, which are a stored format.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from .._arrays.frameworks import framework_of
from .._checks.arguments import whole_number
from .._devices.cpu import CpuBackend
from .._devices.file_lock import FileLock, another_buffer, need_file_locks
from .._samplers.origins import origin_of
from .._samplers.policies import Policy
from .._state.container import PathLike, damage_as_value_error, read_index, write_index
from .._state.stateful import State
from .._state.stream import MOST_DRAWS, Stream
from ..kernels.cpu import entries, journal
from ..kernels.shared.layout import COUNTER, HIGH
from .files import STATUS, claiming, map_file, new_file, wait_for_builder
from .layout import Layout
from .recovery import finish_pending, leave_pending, undo
from .ring import Memory, Ring
from .step_ring import StepRing, check_marks

FORMAT = 1
INDEX = "buffer.json"

_BUSY, _FIXED = 0, 1  # The words of the status file.
_STATUS_BYTES = 16
_FIELDS = "fields.json"

Parts = TypeVar("Parts", bound=tuple[Policy, Stream, Ring])


def _arrays_of(state: tuple[Policy, Stream, Ring]) -> dict[str, np.ndarray]:
    """Return a buffer's arrays, less the rows, by the names of their files."""
    policy, stream, ring = state
    arrays = {"stream": stream.words, "written": ring.written, "meta": policy.meta, "stamps": policy.stamps}
    return (
        arrays
        | ({"nodes": policy.nodes} if policy.has_tree else {})
        | ({"marks": ring.marks} if isinstance(ring, StepRing) else {})
    )


def _stored(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Cut off what is rebuilt, and so is no part of the format."""
    lengths = {"meta": HIGH, "nodes": len(arrays["stamps"])}
    return {name: array[: lengths.get(name)] for name, array in arrays.items()}


def _replaceable(arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Return what `clear` and a new alpha replace."""
    return [array for name, array in _stored(arrays).items() if name not in ("stream", "marks")]


def _places(layout: Layout) -> list[list[int]]:
    return [[field.at, field.stride] for field in layout.fields]


def _load_kernels(policy: Policy, ring: Ring) -> None:
    """Load what a repair, `add`, `sample` and `update` call. The rarer calls load their own.

    Compiling takes seconds, for which no other process should have to wait at the lock.
    """
    entries.load("gather", *(["fill", "draw_slots"] if policy.has_tree else ["draw_uniform"]))
    entries.load(*(["append_steps", "find_windows"] if isinstance(ring, StepRing) else ["append_items"]))
    if policy.prioritized:
        entries.load("update_slots")


def _checking(path: Path) -> AbstractContextManager[None]:
    return damage_as_value_error(path, FileNotFoundError, IsADirectoryError, LookupError, ValueError)


@contextmanager
def creating(path: PathLike) -> Iterator[Folder]:
    """Yield a new folder, for the block to `publish` a buffer in."""
    with claiming(path) as folder:
        yield Folder(folder, map_file(folder / STATUS, _STATUS_BYTES, 0))


class Folder(Memory):
    """The home of a ring whose arrays, and its policy's and stream's, are files."""

    shared = True

    def __init__(self, path: Path, status: np.ndarray) -> None:
        super().__init__()
        self.path, self._status = path, status.view(np.int64)
        self._identity = os.stat(path / STATUS)  # No other file can get it while that one is mapped.
        self._arrays: dict[str, np.ndarray] = {}
        self._offered_types: list[type] | None = None  # The user's classes in this handle's first item.
        self._policy: Policy
        self.index: State

    @classmethod
    def existing(cls, path: PathLike) -> Folder:
        need_file_locks()
        path = Path(path).resolve()
        wait_for_builder(path)
        names = os.listdir(path)
        if INDEX not in names and STATUS in names:
            raise ValueError(
                f"{path} is damaged or unfinished: it has no {INDEX}, and its builder is gone. Remove it."
            )
        if INDEX not in names:
            raise ValueError(f"{path} is a foreign folder: no buffer was built with it as folder=.")
        index = read_index(path / INDEX, FORMAT)
        with _checking(path):
            folder = cls(path, map_file(path / STATUS, _STATUS_BYTES))
            folder.index = index["buffer"]
        return folder

    def empty_state(self) -> State:
        """Return the state of an empty buffer with this folder's settings."""
        kinds = {"masses": np.float64, "stamps": np.int32, "positions": np.int64, "following": np.int64}
        arrays = {key: np.empty(0, dtype) for key, dtype in kinds.items()}
        return {"origin": (origin_of(self.index)[0], 0, 0), **self.index, **arrays}

    def publish(self, state: Parts, snapshot: State) -> Parts:
        """Write out a new buffer, and return its state over the files. The index comes last."""
        for name, array in _arrays_of(state).items():
            new_file(self.path / name, array.nbytes).view(array.dtype)[:] = array.ravel()
        settings = {
            key: value for key, value in snapshot.items() if not framework_of(value) and key != "structure"
        }
        self.index = settings | {"filled": 0, "cursor": 0, "fields": None, "origin": list(state[0].origin)}
        write_index(self.path / INDEX, {"format": FORMAT, "buffer": self.index})
        return self.join(state)

    def join(self, state: Parts) -> Parts:
        """Return a state of this folder's settings with the files in place of its arrays, checked."""
        policy, _, ring = state
        _load_kernels(policy, ring)
        arrays, own = self._arrays, _arrays_of(state)
        lock = policy.backend.lock = FileLock(policy.backend.lock, self.path / INDEX)
        # Where a file system cannot reserve space, the C library rewrites bytes. So nobody may write now.
        with lock, _checking(self.path):
            for (name, like), stored in zip(own.items(), _stored(own).values(), strict=True):
                memory = map_file(self.path / name, like.nbytes, stored.nbytes)
                arrays[name] = memory.view(like.dtype).reshape(like.shape)
        policy.meta, policy.stamps = arrays["meta"], arrays["stamps"]
        policy.nodes = arrays.get("nodes", policy.nodes)
        ring.home, ring.written = self, arrays["written"]
        if isinstance(ring, StepRing):
            ring.marks = arrays["marks"]
        self._policy = copy.copy(policy)
        self._policy.backend = CpuBackend(None)  # The buffer's own would keep this folder mapped, in a cycle.
        lock.guard(self._status.data, self._repair)
        with lock:
            self._repair()
            ring.settle()
        state[1].words, state[1].shared = arrays["stream"], True
        return state

    def _own_path(self) -> Path:
        """Return the path, unless the folder has been deleted and another buffer has taken its place."""
        if not os.path.samestat(os.stat(self.path / STATUS), self._identity):
            raise another_buffer(self.path)
        return self.path

    def offer(self, ring: Ring, layout: Layout) -> np.ndarray:
        # Not the layout, which would keep this folder mapped, in a cycle.
        self._offered_types = layout.structure.types()
        rows = new_file(self._own_path() / "rows", layout.size)
        self._use_journal(new_file(self.path / "journal", ring.journal_size(layout)))
        write_index(self.path / _FIELDS, {"format": FORMAT, **layout.to_json(), "places": _places(layout)})
        return rows

    def fixed(self, ring: Ring, stored: bool) -> tuple[Layout, np.ndarray] | None:
        if not (stored or self._status[_FIXED]):
            if self._offered_types is not None:  # Give back the space of a first item that was refused.
                for name in ("rows", "journal", _FIELDS):
                    (self._own_path() / name).unlink(missing_ok=True)
                self._offered_types = None
            return None
        self._status[_FIXED] = 1
        index = read_index(self._own_path() / _FIELDS, FORMAT)
        with _checking(self.path):
            types = self._offered_types or ()
            layout = Layout.from_json(ring.backend, ring.capacity, {**index, "types": types}, ring.item_name)
            if index["places"] != _places(layout):
                raise ValueError("its fields are not where they should be")
            self._use_journal(map_file(self.path / "journal", ring.journal_size(layout), 8 * journal.RECORDS))
            return layout, map_file(self.path / "rows", layout.size)

    def _use_journal(self, memory: np.ndarray) -> None:
        self.journal = memory.view(np.int64)
        self.journal[journal.KEPT] = 1

    def adopt(self, old: Parts, new: Parts) -> Parts:
        """The new arrays go into a file first, so that the next process can finish if this one is killed."""
        if new[0] is not old[0]:
            path = self._own_path()
            self._status[_BUSY] += 1  # Leaving the lock early then leaves it set.
            leave_pending(path, _replaceable(_arrays_of(new)))
            self._repair()
            self._status[_BUSY] -= 1
        return old

    def _repair(self) -> None:
        """Take back or finish what a killed process left, check the arrays, and rebuild the sums."""
        arrays, policy = self._arrays, self._policy
        with _checking(self._own_path()):
            undo(self.path, arrays)
            finish_pending(self.path, _replaceable(arrays))
            written, rows = arrays["written"], policy.capacity // len(arrays["written"])
            if written.min() < 0 or written.max() >= 2 * rows:
                raise ValueError("a cursor is out of range")
            whole_number(arrays["stream"][COUNTER], "counter", most=MOST_DRAWS)
            for word in range(2 if "marks" in arrays else 0):
                check_marks(arrays["marks"][:, word], word)
            rebuilt = policy.rebuilt(min(int(written.max()), rows) * len(written))
        policy.nodes[:], policy.stamps[:], policy.meta[:] = rebuilt.nodes, rebuilt.stamps, rebuilt.meta
