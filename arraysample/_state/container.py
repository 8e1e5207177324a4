"""A state as one .npz file.

The member "state" is the state's JSON values as UTF-8 bytes; every other member is one of its arrays.
"""

from __future__ import annotations

import errno
import io
import json
import math
import os
import secrets
import stat
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._arrays.frameworks import NAMES, Framework
from .._arrays.host import chunks
from .._devices.backend import Raw
from .._devices.staged import placement
from .stateful import KINDS, State, Stateful, check_format

PathLike = str | os.PathLike[str]

_HEADER = "state"


def regular_file(path: PathLike) -> os.stat_result:
    """Return a file's status. A save would replace a pipe or a device, and a load could hang on it."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "A folder is where a file should be", os.fspath(path))
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file, but a pipe, socket or device. Pass a file's path.")
    return status


def copy_access(old: os.stat_result, new: Path) -> None:
    """Give a new file or folder the mode of an old one, and its group and owner as far as is allowed."""
    mode = stat.S_IMODE(old.st_mode)
    if os.stat(new).st_gid != old.st_gid:
        try:
            os.chown(new, -1, old.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG | mode << 3  # Another group gets no more than everyone had.
    if os.stat(new).st_uid != old.st_uid:
        with suppress(OSError):
            os.chown(new, old.st_uid, -1)
    if stat.S_IMODE(os.stat(new).st_mode) != mode:  # A file system without modes refuses any chmod.
        os.chmod(new, mode)


@contextmanager
def undoing(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` if the block fails, unless that is in a forked child: the work is still its parent's."""
    process = os.getpid()
    try:
        yield
    except BaseException:
        if os.getpid() == process:
            undo()
        raise


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path`, and its mode, once it is whole and on the disk."""
    old = regular_file(path) if os.path.exists(path) else None
    target = Path(path).resolve()
    draft = target.with_name(f".saving-{secrets.token_hex(8)}")
    with undoing(partial(draft.unlink, missing_ok=True)):
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if old:
            copy_access(old, draft)
        os.replace(draft, target)


def _write_array(archive: zipfile.ZipFile, key: str, array: Raw, get: Callable[[Raw], np.ndarray]) -> None:
    """Write in pieces: the array may be strided or on a GPU, and too large to copy whole."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for rows in chunks(array):
            member.write(get(array[rows]).tobytes())


class _StoredArray:
    """A member of the file, read in consecutive slices. Reaching its end checks its CRC."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._member = archive.open(name)
        np.lib.format.read_magic(self._member)
        self.shape, fortran_order, self.dtype = np.lib.format.read_array_header_1_0(self._member)
        size = archive.getinfo(name).file_size - self._member.tell()
        if fortran_order or self.dtype.hasobject or size != math.prod(self.shape) * self.dtype.itemsize:
            raise zipfile.BadZipFile(f"{name} is not the array that it says it is")

    def __getitem__(self, rows: slice) -> np.ndarray:
        result = np.empty((len(range(self.shape[0])[rows]), *self.shape[1:]), self.dtype)
        memory = result.reshape(-1).view(np.uint8)
        for part in chunks(memory):
            memory[part] = np.frombuffer(self._member.read(len(memory[part])), np.uint8)
        return result


def saved_framework(name: str | None, path: PathLike) -> Framework:
    if name is None or name in NAMES:
        return name
    if not hasattr(sys.modules.get(name), "from_dlpack"):
        raise ValueError(
            f"{path} was saved with the framework {name!r}. Import it first, or pass framework=."
        )
    return sys.modules[name]


@contextmanager
def damage_as_value_error(path: PathLike, *also: type[Exception]) -> Iterator[None]:
    damage: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, EOFError, *also)
    try:
        yield
    except damage as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def write_file(obj: Stateful, path: PathLike) -> None:
    backend = obj._backend
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive, backend.lock:
        state = obj._labelled_snapshot()
        arrays = {key: state.pop(key) for key, value in list(state.items()) if hasattr(value, "dtype")}
        header = {"library": "arraysample", **placement(backend)}
        text = json.dumps(header | state).encode()
        _write_array(archive, _HEADER, np.frombuffer(text, np.uint8), np.asarray)
        for key, array in arrays.items():
            _write_array(archive, key, array, backend.get)


@contextmanager
def reading(path: PathLike) -> Iterator[tuple[type[Stateful], State]]:
    """Yield which class a file holds, and its state and placement. Its arrays are read when sliced."""
    foreign = f"{path} is a foreign file: arraysample.save did not write it."
    regular_file(path)
    with open(path, "rb") as file:
        if not b"PK".startswith(file.read(2)):
            raise ValueError(foreign)
        # A changed byte in a zip's directory can surface as nearly anything.
        with damage_as_value_error(path, Exception):
            archive = zipfile.ZipFile(file)
            header: dict[str, Any] = {}
            if f"{_HEADER}.npy" in archive.namelist():
                text = np.load(io.BytesIO(archive.read(f"{_HEADER}.npy"))).tobytes()
                header = json.loads(text) if text.startswith(b'{"library": "arraysample"') else {}
        if not header:
            raise ValueError(foreign)
        cls = KINDS.get(header["class"])
        if cls is None:
            raise ValueError(f"{path} holds a {header['class']}, from a newer release. Upgrade arraysample.")
        check_format(path, header["format"], cls._FORMAT)
        with damage_as_value_error(path, Exception):
            arrays = {name.removesuffix(".npy"): _StoredArray(archive, name) for name in archive.namelist()}
        with damage_as_value_error(path):
            yield cls, header | arrays


def _checksum(index: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def write_index(path: Path, index: Mapping[str, Any]) -> None:
    """Write the JSON file that describes a folder. `index` has its "format"."""
    index = {"library": "arraysample", **index}
    with replacing(path) as file:
        file.write(json.dumps({**index, "checksum": _checksum(index)}, indent=1).encode() + b"\n")


def read_index(path: Path, newest: int) -> State:
    """Return what `write_index` wrote, unless it is of a format after `newest`."""
    if not path.is_file():
        raise ValueError(f"{path.parent} is damaged: {path.name} is not a file.")
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.parent} is damaged: {path.name} is not JSON.") from error
    if not isinstance(index, dict) or index.get("library") != "arraysample":
        raise ValueError(f"{path.parent} is a foreign folder: arraysample did not write its {path.name}.")
    check_format(path.parent, index.get("format"), newest)
    if index.pop("checksum", None) != _checksum(index):
        raise ValueError(f"{path.parent} is damaged: {path.name} does not match its checksum.")
    return index
