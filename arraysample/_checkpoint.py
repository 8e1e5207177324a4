"""`save` and `load`, for every class that has a state."""

from __future__ import annotations

import os
from typing import Any

from ._arrays.frameworks import Framework
from ._buffers.replay import ReplayBuffer
from ._buffers.trajectory import TrajectoryBuffer
from ._devices.backend import Device
from ._samplers.alias import AliasSampler, RowSampler
from ._samplers.prioritized import PrioritizedSampler
from ._samplers.trees import MaxTree, MinTree, SumTree
from ._state.container import PathLike, read_file, write_file
from ._state.shard_folder import read_folder
from ._state.stateful import Stateful

_CLASSES = (
    SumTree,
    MinTree,
    MaxTree,
    AliasSampler,
    RowSampler,
    PrioritizedSampler,
    ReplayBuffer,
    TrajectoryBuffer,
)


def save(obj: Any, path: PathLike) -> None:
    """Write a tree, sampler or buffer to one .npz file at exactly `path`, without pickle.

    The old file is replaced atomically, and stays whole if the process dies or the disk fills. Other
    threads' calls on `obj` wait until it is written. For a `ShardedReplayBuffer`, `path` is a folder.
    """
    if hasattr(obj, "_save_folder"):
        return obj._save_folder(path)
    if not isinstance(obj, Stateful):
        raise TypeError(
            f"obj is a {type(obj).__name__}; call save(obj, path) with a class of the top-level package."
            " For a WeightedSampler, keep its state_dict()."
        )
    write_file(obj, path)


def load(path: PathLike, *, device: Device = None, framework: Framework = None) -> Any:
    """Read what `save` wrote, on the saved device and framework unless told otherwise.

    It runs no code from the file and imports nothing that the file names. A damaged, foreign or newer
    file raises `ValueError`.

    >>> save(SumTree.from_weights([1, 2]), "tree.npz")
    >>> load("tree.npz").total
    3.0
    """
    if not os.path.isdir(path):
        return read_file(path, _CLASSES, device, framework)
    shards = read_folder(path, device, framework)

    from .integrations.ray import ShardedReplayBuffer  # Only now: a foreign folder is refused without Ray.

    return ShardedReplayBuffer._from_files(*shards)
