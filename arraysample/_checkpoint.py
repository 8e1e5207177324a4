"""`save` and `load`, for every class that has a state, and `attach`."""

from __future__ import annotations

import os
from typing import Any

from ._arrays.frameworks import Framework
from ._buffers.buffer import Buffer, storage_for
from ._buffers.homes.folder import INDEX, Folder, creating
from ._buffers.replay import ReplayBuffer
from ._buffers.trajectory import TrajectoryBuffer
from ._devices.backend import Device
from ._devices.staged import open_storage
from ._state.container import PathLike, reading, saved_framework, write_file
from ._state.shard_folder import SavedAsFolder, read_folder
from ._state.stateful import Stateful


def save(obj: Stateful | SavedAsFolder, path: PathLike) -> None:
    """Write a tree, sampler or buffer to one .npz file, without pickle.

    The old file is replaced atomically, and stays whole if the process dies or the disk fills. The new one
    takes its mode. Other calls on `obj` wait until it is written.

    Args:
        obj: What to save. Of a buffer in a folder, this is a snapshot.
        path: The file's exact name. For a `ShardedReplayBuffer`, a folder that every node sees.

    Raises:
        ValueError: `path` is a pipe, socket or device.
    """
    if isinstance(obj, SavedAsFolder):
        return obj._save_folder(path)
    if not isinstance(obj, Stateful):
        raise TypeError(
            f"obj is a {type(obj).__name__}; call save(obj, path) with a class of the top-level package."
            " For a WeightedSampler, keep its state_dict()."
        )
    write_file(obj, path)


def load(
    path: PathLike,
    *,
    device: Device | None = None,
    framework: Framework = None,
    folder: PathLike | None = None,
    storage_device: Device | None = None,
) -> Any:
    """Read what `save` wrote, on the saved device and framework unless told otherwise.

    It runs no code from the file and imports nothing that the file names. A damaged, foreign or newer
    file raises `ValueError`.

    Args:
        path: The file, or the folder of a `ShardedReplayBuffer`.
        device: Where the object lives; by default where it was saved.
        framework: Whose arrays its results are; by default as it was saved.
        folder: For a buffer, an absent or empty folder to restore it into; by default it goes into memory.
        storage_device: Where a buffer keeps its items: "cpu", or `device`; by default as it was saved.

    >>> save(SumTree.from_weights([1, 2]), "tree.npz")
    >>> load("tree.npz").total
    3.0
    """
    for_buffer = folder is not None or storage_device is not None
    if os.path.isdir(path):
        if os.path.exists(os.path.join(path, INDEX)):
            raise ValueError(f"{path} holds a live buffer, not a checkpoint. Call attach(path).")
        if for_buffer:
            raise ValueError(f"{path} is a folder; folder= and storage_device= apply to a buffer's file.")
        shards = read_folder(path, device, framework)

        # Only now, so that a foreign folder is refused without Ray.
        from .integrations.ray import ShardedReplayBuffer

        return ShardedReplayBuffer._from_files(*shards)
    with reading(path) as (cls, state):
        if for_buffer and not issubclass(cls, Buffer):
            raise ValueError(f"{path} holds a {cls._KIND}; folder= and storage_device= apply to buffers.")
        backend = open_storage(
            state["device"] if device is None else device,
            saved_framework(state["framework"], path) if framework is None else framework,
            storage_for(folder, state.get("storage_device") if storage_device is None else storage_device),
        )
        if folder is None:
            return cls._from_state(state, backend)
        with creating(folder) as home:
            buffer = cls._from_state(state, backend, home=home)
            home.publish(buffer._state, buffer._labelled_snapshot())
            return buffer


def attach(
    path: PathLike, device: Device = "cpu", framework: Framework = None
) -> ReplayBuffer | TrajectoryBuffer:
    """Return another handle on the buffer in a folder: the same items, priorities and random stream.

    It checks the folder and rebuilds its sums, in time proportional to the capacity.

    Args:
        path: What the buffer was given as `folder`.
        device: Where this handle's batches go.
        framework: Whose arrays its results are; by default NumPy's on the CPU and CuPy's on a GPU.

    Raises:
        ValueError: The folder is foreign, damaged, or from a newer release.
    """
    folder = Folder.existing(path)
    is_trajectory = folder.index.get("class") == TrajectoryBuffer._KIND
    buffer = object.__new__(TrajectoryBuffer) if is_trajectory else object.__new__(ReplayBuffer)
    buffer._attach(folder, open_storage(device, framework, "cpu"))
    return buffer
