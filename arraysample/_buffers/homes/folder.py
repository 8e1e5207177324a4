"""A store's arrays as memory-mapped files, which every process that holds the buffer shares.

docs/folders.md describes the files, which are a stored format.
"""

from __future__ import annotations

import copy
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..._checks.arguments import whole_number
from ..._devices.cpu import CpuBackend
from ..._samplers.origins import origin_of
from ..._schema.schema import Schema
from ..._state.container import PathLike, damage_as_value_error, read_index, write_index
from ..._state.stateful import State
from ..._state.stream import MOST_DRAWS
from ...kernels.cpu import entries, journal
from ...kernels.shared.layout import COUNTER, SUM, lay_out_tree
from ..heap import HEADER
from ..states import check_marks
from ..store import Declared, Store
from .file_lock import BUSY, CHANGES, FIXED, GAPS, FileLock, another_buffer, need_file_locks
from .files import STATUS, claiming, map_file, new_file, wait_for_builder
from .memory import Memory
from .recovery import finish_pending, leave_pending, undo

FORMAT = 2
INDEX = "buffer.json"

_STATUS_BYTES = 32
_FIELDS = "fields.json"
_SINCE_FORMAT_2 = ("waiting", "finals")  # A folder of format 1 gets them as zeros.
_REPLACEABLE = ("written", "meta", "stamps", "nodes")  # What `clear` and a new alpha replace, in this order.


def _replaceable(store: Store) -> list[np.ndarray]:
    declared = store.arrays()
    return [getattr(store, name)[: declared[name].stored] for name in _REPLACEABLE if name in declared]


def _places(schema: Schema) -> list[list[int]]:
    return [[field.at, field.stride] for field in schema.fields]


def _checking(path: Path) -> AbstractContextManager[None]:
    return damage_as_value_error(path, FileNotFoundError, IsADirectoryError, LookupError, ValueError)


def _size(kind: Declared) -> int:
    return math.prod(kind.shape) * np.dtype(kind.dtype).itemsize


def _sums(store: Store) -> Declared:
    """Declare the tree that a uniform ring gets with its first removal. All of it is rebuilt."""
    return Declared(np.float64, (lay_out_tree(store.capacity, SUM, True, False)[1],), stored=0)


@contextmanager
def creating(path: PathLike) -> Iterator[Folder]:
    """Yield a new folder, for the block to `publish` a buffer in."""
    with claiming(path) as folder:
        yield Folder(folder, map_file(folder / STATUS, _STATUS_BYTES, 0))


class Folder(Memory):
    """The home of a store whose arrays, and its stream's, are files. It never replaces that store."""

    shared = True

    def __init__(self, path: Path, status: np.ndarray, version: int = FORMAT) -> None:
        super().__init__()
        self.path, self._status, self._version = path, status.view(np.int64), version
        self._identity = os.stat(path / STATUS)  # No other file can get it while that one is mapped.
        self._offered_types: list[type] | None = None  # The user's classes in this handle's first item.
        self._unlocked = CpuBackend(None)  # For a repair, which runs while the store's own lock is entered.
        self._store: Any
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
            least = 16 if index["format"] == 1 else None
            folder = cls(path, map_file(path / STATUS, _STATUS_BYTES, least), index["format"])
            folder.index = index["buffer"]
        return folder

    def empty_state(self) -> State:
        """Return the state of an empty buffer with this folder's settings."""
        return {"origin": (origin_of(self.index)[0], 0, 0), **self.index}

    def publish(self, store: Store, snapshot: State) -> None:
        """Write out a new store, and put the files in place of its arrays. The index comes last."""
        arrays = {name: getattr(store, name) for name in store.arrays()} | {"stream": store.stream.words}
        for name, array in arrays.items():
            new_file(self.path / name, array.nbytes).view(array.dtype)[:] = array.ravel()
        settings = {
            key: value
            for key, value in snapshot.items()
            if not hasattr(value, "dtype") and key != "structure"
        }
        self.index = settings | {"filled": 0, "cursor": 0, "fields": None, "origin": list(store.origin)}
        write_index(self.path / INDEX, {"format": FORMAT, "buffer": self.index})
        self.join(store)

    def _map(self, arrays: Mapping[str, Declared]) -> dict[str, np.ndarray]:
        mapped: dict[str, np.ndarray] = {}
        for name, kind in arrays.items():
            path, least = self.path / name, kind.stored and kind.stored * np.dtype(kind.dtype).itemsize
            if self._version == 1 and name in _SINCE_FORMAT_2:
                path.touch()
                least = 0
            if name == "heap":
                kind, least = kind._replace(shape=(max(path.stat().st_size & -8, HEADER),)), HEADER
            mapped[name] = map_file(path, _size(kind), least).view(kind.dtype).reshape(kind.shape)
        return mapped

    def join(self, store: Store) -> None:
        """Put the files, checked, in place of the arrays of a store that has this folder's settings."""
        # Compiling takes seconds, for which no other process should have to wait at the lock. The rarer
        # calls load their own kernels.
        entries.load(*store.kernel_names())
        lock = store.backend.lock = FileLock(store.backend.lock, self.path / INDEX)
        # Where a file system cannot reserve space, the C library rewrites bytes. So nobody may write now.
        with lock, _checking(self.path):
            arrays = self._map(store.arrays() | {"stream": Declared(np.int64, (2,))})
        store.stream.words, store.stream.shared = arrays.pop("stream"), True
        store.hold(**arrays)
        store.home, self._store = self, weakref.ref(store)  # A cycle would keep a dropped folder mapped.
        lock.guard(self._status.data, self._refresh, self._repair)
        with lock:
            self._repair()
            store.settle()

    def _own_path(self) -> Path:
        """Return the path, unless the folder has been deleted and another buffer has taken its place."""
        if not os.path.samestat(os.stat(self.path / STATUS), self._identity):
            raise another_buffer(self.path)
        return self.path

    def offer(self, store: Store, schema: Schema) -> None:
        self._offered_types, path = schema.structure.types(), self._own_path()
        arrays = self._item_arrays(store, schema)
        for name, kind in arrays.items():
            new_file(path / name, _size(kind))
        self._hold_items(store, arrays)
        write_index(path / _FIELDS, {"format": FORMAT, **schema.to_json(), "places": _places(schema)})

    def _item_arrays(self, store: Store, schema: Schema) -> dict[str, Declared]:
        log = Declared(np.int64, (store.journal_size(schema) // 8 + 1,), journal.RECORDS)
        return store.item_arrays(schema) | {"journal": log}

    def _hold_items(self, store: Store, arrays: Mapping[str, Declared]) -> None:
        mapped = self._map(arrays)
        mapped["journal"][journal.IS_KEPT] = 1
        store.hold(**mapped)

    def fixed(self, store: Store, stored: bool) -> Schema | None:
        if not (stored or self._status[FIXED]):
            if self._offered_types is not None:  # Give back the space of a first item that was refused.
                for name in ("rows", "finals", "heap", "journal", _FIELDS):
                    (self._own_path() / name).unlink(missing_ok=True)
                self._offered_types = None
            return None
        self._status[FIXED] = 1
        index = read_index(self._own_path() / _FIELDS, FORMAT)
        with _checking(self.path):
            schema = Schema.from_json(
                store.item_name, store.capacity, {**index, "types": self._offered_types or ()}
            )
            if index["places"] != _places(schema):
                raise ValueError("its fields are not where they should be")
            self._hold_items(store, self._item_arrays(store, schema))
        return schema

    def resize_heap(self, store: Store, size: int) -> None:
        """A file never shrinks, since other processes map it."""
        if size > len(store.heap):
            self._status[CHANGES] += 1
            store.hold(heap=map_file(self._own_path() / "heap", size, 0))

    def _refresh(self) -> None:
        """Map what another process has added."""
        store = self._store()
        with _checking(self._own_path()):
            store.hold(
                **self._map({"nodes": _sums(store)} if self._status[GAPS] and not store.has_tree else {})
            )
            store.hold(
                **self._map({"heap": Declared(np.uint8, ())} if store.schema and store.heap.size else {})
            )

    def adopt(self, old: Store, new: Store) -> Store:
        """The new arrays go into a file first, so that the next process can finish if this one is killed."""
        if new is not old:
            path = self._own_path()
            if new.has_tree != old.has_tree:
                new_file(path / "nodes", _size(_sums(old)))
            self._status[BUSY] += 1  # Leaving the lock early then leaves it set.
            if new.has_tree != old.has_tree:
                self._status[CHANGES : GAPS + 1] = self._status[CHANGES] + 1, 1
                self._refresh()
            else:
                leave_pending(path, _replaceable(new))
            self._repair()
            self._status[BUSY] -= 1
        return old

    def _repair(self) -> None:
        """Take back or finish what a killed process left, check the arrays, and rebuild the sums."""
        store = copy.copy(self._store())
        store.backend = self._unlocked
        with _checking(self._own_path()):
            undo(self.path, {name: getattr(store, name) for name in store.arrays()})
            finish_pending(self.path, _replaceable(store))
            if store.written.min() < 0 or store.written.max() >= 2 * store.capacity // store.envs:
                raise ValueError("a cursor is out of range")
            whole_number(store.stream.words[COUNTER], "counter", most=MOST_DRAWS)
            for word in range(2 if store.marks.size else 0):
                check_marks(store.marks[:, word], word)
            rebuilt = store.rebuilt(store.extent())
            self._forget_stale(store)
        for own, fresh in zip(store.slots, rebuilt.slots, strict=True):
            own[:] = fresh

    def _forget_stale(self, store: Store) -> None:
        """Drop the heap's list of gaps, and the `final` of environments that were cleared.

        This handle may not have mapped those files yet.
        """
        if (self.path / "heap").exists():
            map_file(self.path / "heap", HEADER, 0)[:] = 0
        if (size := (self.path / "finals").exists() and (self.path / "finals").stat().st_size) >= store.envs:
            map_file(self.path / "finals", size).reshape(store.envs, -1)[store.written == 0, -1] = 0
