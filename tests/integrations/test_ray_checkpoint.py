"""Saving a ShardedReplayBuffer, and losing a shard."""

import json
import os
import pickle
import shutil
import signal
import zlib

import numpy as np
import pytest

from arraysample import ReplayBuffer, load, save
from tests.support.helpers import ROOT, assert_same
from tests.support.ray import (
    contents,
    idle_shards_of_a_module,  # noqa: F401
    numbered,
    ray_instance,  # noqa: F401
    record_rounds,
    reuse_shards,  # noqa: F401
    sharded,
)

pytestmark = [pytest.mark.needs("ray"), pytest.mark.usefixtures("ray")]

FIXTURE = ROOT / "tests/fixtures/format_1_sharded"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_loaded_buffer_continues_as_the_saved_one_does(tmp_path):
    buffer, folder = sharded(9, 2, alpha=0.8, normalize="buffer", seed=0), tmp_path / "replay"
    save(buffer, folder)
    (folder / "notes.txt").write_text("mine")
    buffer.extend(numbered(range(11)), np.arange(11) + 1)
    early = buffer.sample(6)
    buffer.update(early.indices[:1], 70)
    modes = {"shards.json": 0o600, "0.npz": 0o640, "1.npz": 0o600, "shards": 0o710}
    for path in [*folder.glob("shards*"), *folder.glob("*/*")]:
        path.chmod(modes[path.name.partition("-")[0]])
    save(buffer, folder)
    for path in [*folder.glob("shards*"), *folder.glob("*/*")]:
        assert path.stat().st_mode & 0o777 == modes[path.name.partition("-")[0]]
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", folder / "notes.txt"):
        with pytest.raises(FileExistsError, match="is not a folder"):
            save(buffer, path)
    assert sorted(path.name for path in files_in(folder)) == ["0.npz", "1.npz", "notes.txt", "shards.json"]
    assert [len(load(path)) for path in sorted(folder.glob("*/*.npz"))] == [5, 4]

    resumed = load(folder)
    assert type(resumed) is type(buffer)
    for each in (buffer, resumed):
        each.extend(numbered([20, 21, 22]))
        each.update(early, np.arange(6) + 0.5)
    assert_same(resumed.sample(50), buffer.sample(50))


def test_format_1_opens():
    buffer = load(FIXTURE, framework="numpy")
    assert repr(buffer) == "ShardedReplayBuffer(capacity=5, shards=2, device='cpu', framework='numpy')"
    assert contents(buffer) == {0: 0, 1: 2, 3: 1, 4: 3}
    batch = buffer.sample(10, beta=1, stratified=True)
    assert batch.data["number"].tolist() == [0, 2, 2, 2, 1, 1, 3, 3, 3, 3]
    np.testing.assert_allclose(batch.weights, 1 / (batch.data["number"] + 1), rtol=1e-6)


def test_a_failed_save_keeps_the_old_one_and_a_dead_shard_is_named(ray, tmp_path, monkeypatch):
    buffer, folder = sharded(6, 2, seed=0), tmp_path / "replay"
    buffer.extend(numbered(range(6)))
    save(buffer, folder)
    saved, expected = files_in(folder), buffer.sample(12)
    buffer.extend(numbered(range(10, 16)))

    def lose_the_subfolder(method):
        """As a node without the shared filesystem sees it."""
        for subfolder in tmp_path.glob("*/shards-*"):
            if not any(subfolder.iterdir()):
                subfolder.rmdir()

    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError, match="all nodes share"):
        record_rounds(patch, lose_the_subfolder)
        save(buffer, tmp_path / "unshared")
    assert not (tmp_path / "unshared").exists()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupt)  # Every shard has written, and the index has not changed.
        save(buffer, folder)
    assert files_in(folder) == saved

    process = ray.get(buffer._actors.handles[1].__ray_call__.remote(lambda shard: os.getpid()))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Shard 1 of 2 is dead"):
        record_rounds(patch, lambda method: method == "draw" and os.kill(process, signal.SIGKILL))
        buffer.sample(12)
    for call in (
        lambda: buffer.sample(1),
        lambda: buffer.update([5], 1),
        lambda: buffer.extend(numbered([1, 2])),
        lambda: len(buffer),
        lambda: save(buffer, folder),
    ):
        with pytest.raises(RuntimeError, match="Shard 1 of 2 is dead"):
            call()

    assert saved.items() <= files_in(folder).items()
    resumed = load(folder)
    assert_same(resumed.sample(12), expected)
    save(resumed, folder)
    assert len(files_in(folder)) == 3


def rewrite_index(folder, checksum=True, **changes):
    index = json.loads((folder / "shards.json").read_text()) | changes
    if checksum:
        del index["checksum"]
        index["checksum"] = zlib.crc32(json.dumps(index, sort_keys=True).encode())
    (folder / "shards.json").write_text(json.dumps(index))


def shard_file(folder):
    return next(folder.glob("*/1.npz"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "shards.json").unlink(), "foreign"),
        (lambda folder: (folder / "shards.json").write_text("[]"), "foreign"),
        (lambda folder: (folder / "shards.json").write_text('{"library": "arr'), "damaged"),
        (lambda folder: rewrite_index(folder, format=2), "newer"),
        (lambda folder: rewrite_index(folder, checksum=False, counter=1), "damaged"),
        (lambda folder: rewrite_index(folder, save="../elsewhere"), "damaged"),
        (lambda folder: rewrite_index(folder, shards=10**9, capacity=10**9), "damaged"),
        (lambda folder: rewrite_index(folder, framework="antigravity"), "Import it first"),
        (lambda folder: rewrite_index(folder, timeout="soon"), "damaged"),
        (lambda folder: shard_file(folder).unlink(), "damaged"),
        (
            lambda folder: (os.mkfifo(folder / "p"), (folder / "p").replace(shard_file(folder))),
            "damaged",
        ),
        (lambda folder: os.truncate(shard_file(folder), 900), r"1\.npz is damaged"),
        (lambda folder: save(ReplayBuffer(2), shard_file(folder)), "shard 1 is of another buffer"),
    ],
)
def test_a_spoilt_folder_is_refused(tmp_path, spoil, message):
    folder = shutil.copytree(FIXTURE, tmp_path / "replay")
    spoil(folder)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_pickled_handle_of_format_1_opens(ray):
    """The fixture is a handle on the format 1 folder, less its actors, which lived in another cluster."""
    handle, loaded = pickle.loads((FIXTURE.parent / "format_1/ray_handle.pickle").read_bytes()), load(FIXTURE)
    handle._actors.handles = loaded._actors.handles
    assert type(handle) is type(loaded) and len(handle) == len(loaded)
    assert_same(handle.sample(9), loaded.sample(9))
