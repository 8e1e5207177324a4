"""The checkpoint of a `ShardedReplayBuffer`: a folder with an index, and a subfolder of the shards' files.

Each save fills a new subfolder and then replaces the index, so the index always names a whole save.
"""

from __future__ import annotations

import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from .._arrays.frameworks import Framework
from .._checks.arguments import item_count, real_number, whole_number
from .._devices.backend import Backend, Device, open_backend
from .container import (
    PathLike,
    copy_access,
    damage_as_value_error,
    read_index,
    regular_file,
    saved_framework,
    undoing,
    write_index,
)
from .stream import Stream

FORMAT = 1

KIND = "ShardedReplayBuffer"

_INDEX = "shards.json"
_LONGEST_WAIT = 1e9  # Seconds. Ray counts them as an integer of milliseconds.
_SUBFOLDER = re.compile("shards-[0-9a-f]{16}")


@runtime_checkable
class SavedAsFolder(Protocol):
    """What `save` needs of a `ShardedReplayBuffer`, whose module it cannot import without Ray."""

    def _save_folder(self, path: PathLike) -> None: ...


def _shard_files(folder: Path, index: Mapping[str, Any]) -> list[Path]:
    """The index holds only numbers, so it cannot lead out of the folder."""
    return [folder / f"shards-{index['save']:016x}" / f"{shard}.npz" for shard in range(index["shards"])]


def _inherit_access(earlier: Path, files: Sequence[Path]) -> None:
    """Make the new subfolder and its files, still empty, no more open than an earlier save's."""
    models = sorted(earlier.glob("*.npz"))
    for file in files if models else ():
        model = earlier / file.name
        file.touch()
        copy_access(regular_file(model if model in models else models[0]), file)
    copy_access(earlier.stat(), files[0].parent)


def _current_subfolder(folder: Path) -> Path | None:
    try:
        subfolder = _shard_files(folder, {**read_index(folder / _INDEX, FORMAT), "shards": 1})[0].parent
    except (KeyError, TypeError, ValueError):
        return None
    return subfolder if subfolder.is_dir() else None


@contextmanager
def saving(path: PathLike, state: Mapping[str, Any]) -> Iterator[list[Path]]:
    """Yield the files for the shards to write, then make them the folder's checkpoint."""
    folder = Path(path).resolve()
    is_new = not folder.exists()
    if not (is_new or folder.is_dir()):
        raise FileExistsError(f"{folder} is not a folder, which a {KIND} is saved to. Pass another path.")
    if (folder / _INDEX).exists():
        regular_file(folder / _INDEX)
    folder.mkdir(exist_ok=True)
    earlier = [entry for entry in folder.iterdir() if _SUBFOLDER.fullmatch(entry.name)]
    index = {"class": KIND, "format": FORMAT, "save": secrets.randbits(52), **state}
    files = _shard_files(folder, index)

    def remove() -> None:
        if _current_subfolder(folder) != files[0].parent:  # An interrupt can come after the index.
            shutil.rmtree(files[0].parent, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()

    with undoing(remove):
        files[0].parent.mkdir()
        if current := _current_subfolder(folder):
            _inherit_access(current, files)
        yield files
        write_index(folder / _INDEX, index)
    for entry in earlier:
        shutil.rmtree(entry, ignore_errors=True)


class Saved(NamedTuple):
    """What a handle starts from."""

    capacity: int
    turn: int
    stream: Stream
    backend: Backend
    timeout: float | None


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not real_number(timeout, "timeout", _LONGEST_WAIT):
        raise ValueError("timeout is 0; pass the seconds to wait for a shard, or None to wait for ever.")
    return None if timeout is None else float(timeout)


def read_folder(path: PathLike, device: Device | None, framework: Framework) -> tuple[list[Path], Saved]:
    """Return the shards' files, and what the handle needs."""
    folder = Path(path).resolve()
    if not (folder / _INDEX).is_file():
        raise ValueError(f"{folder} is a foreign folder: it has no {_INDEX} that arraysample.save wrote.")
    index = read_index(folder / _INDEX, FORMAT)
    with damage_as_value_error(folder, KeyError, TypeError, ValueError):
        turn = whole_number(index["turn"], "turn", most=index["capacity"] - 1)
        stream, timeout = Stream.from_state(index), checked_timeout(index.get("timeout"))
        first = _shard_files(folder, {**index, "shards": 1})[0]
        if whole_number(index["shards"], "shards", 1) > sum(map(Path.is_file, first.parent.glob("*.npz"))):
            raise ValueError(f"{first.parent.name} lacks some of its {index['shards']} files")
        capacity = whole_number(item_count(index["capacity"]), "capacity", index["shards"])
        saved_device, name = index["device"], index["framework"]
    framework = saved_framework(name, path) if framework is None else framework
    backend = open_backend(saved_device if device is None else device, framework)
    return _shard_files(folder, index), Saved(capacity, turn, stream, backend, timeout)
