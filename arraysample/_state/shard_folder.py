"""The checkpoint of a `ShardedReplayBuffer`: a folder with an index, and a subfolder of the shards' files.

Each save fills a new subfolder and then replaces the index, so the index always names a whole save.
"""

from __future__ import annotations

import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .._arrays.frameworks import Framework
from .._checks.arguments import item_count, whole_number
from .._devices.backend import Backend, Device, open_backend
from .container import PathLike, read_index, saved_framework, write_index
from .stream import Stream

FORMAT = 1

KIND = "ShardedReplayBuffer"

_INDEX = "shards.json"
_SUBFOLDER = re.compile("shards-[0-9a-f]{16}")


def _shard_files(folder: Path, index: Mapping[str, Any]) -> list[Path]:
    """The index holds only numbers, so it cannot lead out of the folder."""
    return [folder / f"shards-{index['save']:016x}" / f"{shard}.npz" for shard in range(index["shards"])]


@contextmanager
def saving(path: PathLike, state: Mapping[str, Any]) -> Iterator[list[Path]]:
    """Yield the files for the shards to write, then make them the folder's checkpoint."""
    folder = Path(path).resolve()
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    earlier = [entry for entry in folder.iterdir() if _SUBFOLDER.fullmatch(entry.name)]
    index = {"class": KIND, "format": FORMAT, "save": secrets.randbits(52), **state}
    files = _shard_files(folder, index)
    files[0].parent.mkdir()
    try:
        yield files
    except BaseException:
        shutil.rmtree(files[0].parent, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
    write_index(folder / _INDEX, index)
    for entry in earlier:
        shutil.rmtree(entry, ignore_errors=True)


def read_folder(
    path: PathLike, device: Device, framework: Framework
) -> tuple[list[Path], int, int, Stream, Backend]:
    """Return the shards' files, and the handle's capacity, turn, stream and backend."""
    folder = Path(path).resolve()
    if not (folder / _INDEX).is_file():
        raise ValueError(f"{folder} is a foreign folder: it has no {_INDEX} that arraysample.save wrote.")
    index = read_index(folder / _INDEX, FORMAT)
    try:
        turn = whole_number(index["turn"], "turn", most=index["capacity"] - 1)
        stream = Stream.from_state(index)
        first = _shard_files(folder, {**index, "shards": 1})[0]
        if whole_number(index["shards"], "shards", 1) > len(list(first.parent.glob("*.npz"))):
            raise ValueError(f"{first.parent.name} lacks some of its {index['shards']} files")
        capacity = whole_number(item_count(index["capacity"]), "capacity", index["shards"])
        saved_device, name = index["device"], index["framework"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{folder} is damaged: {error}") from error
    framework = saved_framework(name, path) if framework is None else framework
    backend = open_backend(saved_device if device is None else device, framework)
    return _shard_files(folder, index), capacity, turn, stream, backend
