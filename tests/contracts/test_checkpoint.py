import collections
import dataclasses
import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from arraysample import ReplayBuffer, SumTree, load, save
from arraysample._state.container import copy_access
from tests.objects import KINDS, build, future
from tests.support.helpers import ROOT, assert_same, host, run_python

FORMAT_1 = ROOT / "tests" / "fixtures" / "format_1"


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_unbroken_one(device, kind, tmp_path):
    obj, path = build(kind, device=device), tmp_path / "checkpoint"
    future(obj)
    save(obj, path)
    assert os.listdir(tmp_path) == ["checkpoint"]
    same_device, on_cpu = load(path), load(str(path), device="cpu")
    assert repr(same_device) == repr(obj)
    expected = future(obj)
    assert_same(future(same_device), expected)
    assert_same(future(on_cpu), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_opens(device, kind):
    pickled, state = pickle.loads((FORMAT_1 / "objects_and_states.pickle").read_bytes())[kind]
    from_state = build(kind, seed=99, device=device)
    from_state.load_state_dict(state)
    for obj in (load(FORMAT_1 / f"{kind}.npz", device=device), pickled.to(device), from_state):
        assert_same(future(obj), future(build(kind)))


@pytest.mark.needs("torch", "array_api_strict")
def test_the_framework_is_restored_unless_told_otherwise(tmp_path):
    import array_api_strict

    for framework, name in (("torch", "torch"), (array_api_strict, "array_api_strict")):
        save(SumTree(2, framework=framework), tmp_path / "tree")
        assert type(load(tmp_path / "tree")[:]).__module__.startswith(name)
        assert type(load(tmp_path / "tree", framework="numpy")[:]) is np.ndarray


@dataclasses.dataclass
class Step:
    obs: object
    more: object


def test_loading_imports_nothing_that_the_file_names(tmp_path):
    buffer = ReplayBuffer(2)
    buffer.add(Step(1.5, collections.OrderedDict(z=(1, 2))))
    save(buffer, tmp_path / "first")
    assert type(load(tmp_path / "first")[0]) is Step
    script = f"""
import sys, arraysample
buffer = arraysample.load({str(tmp_path / "first")!r})
print(buffer[0], {__name__!r} in sys.modules)
arraysample.save(buffer, {str(tmp_path / "second")!r})
"""
    output = run_python("-c", script)
    assert output.startswith("Step(obs=array(1.5), more=OrderedDict(") and output.endswith("False\n")
    assert type(load(tmp_path / "second")[0]) is Step


def test_field_names_stay_text(tmp_path):
    item = {"../escape": 1, "state": 2, "a/b.npy": 3, "__import__('os')": 4, "": 5, None: 6}
    buffer = ReplayBuffer(2)
    buffer.add(item)
    save(buffer, tmp_path / "file")
    assert load(tmp_path / "file")[0] == item
    with np.load(tmp_path / "file") as archive:
        assert set(archive) == {"state", "masses", "stamps", *(f"field_{number}" for number in range(6))}


def test_any_damage_is_found_or_harmless(tmp_path):
    path = tmp_path / "file"
    save(build("ReplayBuffer"), path)
    good, expected = path.read_bytes(), build("ReplayBuffer").state_dict()
    for length in (0, 1, 100, len(good) - 1):
        path.write_bytes(good[:length])
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    found = 0
    for position in range(0, len(good), 3):
        path.write_bytes(good[:position] + bytes([good[position] ^ 0x41]) + good[position + 1 :])
        try:
            loaded = load(path)
        except ValueError as error:
            assert "damaged" in str(error) or "foreign" in str(error)
            found += 1
        else:
            assert_same(loaded.state_dict(), expected)
    assert found > len(good) / 5


def test_foreign_and_newer_files(tmp_path):
    path = tmp_path / "file.npz"
    for write in (
        lambda: np.savez(path, x=np.ones(3)),
        lambda: np.savez(path, state=np.ones(3)),
        lambda: path.write_bytes(pickle.dumps({})),
    ):
        write()
        with pytest.raises(ValueError, match="foreign"):
            load(path)
    with np.load(FORMAT_1 / "SumTree.npz") as archive:
        header = {**json.loads(archive["state"].tobytes()), "format": 2}
    np.savez(path, state=np.frombuffer(json.dumps(header).encode(), np.uint8))
    with pytest.raises(ValueError, match="newer"):
        load(path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "missing")
    with pytest.raises(TypeError, match=r"save\(obj, path\)"):
        save(path, SumTree(1))


@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["the disk is full", "the process is killed"])
def test_an_interrupted_save_leaves_the_previous_file(tmp_path, action):
    """A limit on file size stops the write part way: with an error, or by a fatal signal."""
    path = tmp_path / "file"
    save(SumTree.from_weights([1, 2]), path)
    script = f"""
import resource, signal, arraysample
tree = arraysample.SumTree(10**6)
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
arraysample.save(tree, {str(path)!r})
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    if action == "SIG_DFL":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert f"Errno {errno.EFBIG}" in result.stderr
        assert os.listdir(tmp_path) == ["file"]
    assert host(load(path)[:]).tolist() == [1, 2]


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_saving_keeps_a_files_mode_and_never_shows_the_draft_to_others(tmp_path, monkeypatch, mode):
    path, link, drafts = tmp_path / "file", tmp_path / "link", []
    save(SumTree(1), path)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    if os.getuid() == 0:
        os.chown(path, 65534, 65534)
    path.chmod(mode)
    link.symlink_to(path)
    before = path.stat()
    monkeypatch.setattr(os, "fsync", lambda file: drafts.append(os.fstat(file).st_mode & 0o777))
    save(SumTree(2), link)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert drafts == [0o600] and link.is_symlink() and load(path).capacity == 2


def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.touch()
    old = mock.Mock(st_mode=0o664, st_uid=path.stat().st_uid, st_gid=path.stat().st_gid + 1)
    monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
    copy_access(old, path)
    assert path.stat().st_mode & 0o777 == 0o644


def test_what_is_not_a_regular_file_is_refused(tmp_path):
    pipe, link, folder = tmp_path / "pipe", tmp_path / "link", tmp_path / "folder"
    os.mkfifo(pipe)
    link.symlink_to(pipe)
    folder.mkdir()
    for call in (lambda: save(SumTree(1), pipe), lambda: save(SumTree(1), link), lambda: load(pipe)):
        with pytest.raises(ValueError, match="not a regular file"):
            call()
    with pytest.raises(IsADirectoryError):
        save(SumTree(1), folder)
    assert pipe.is_fifo() and sorted(os.listdir(tmp_path)) == ["folder", "link", "pipe"]


def test_a_forked_child_that_exits_leaves_its_parents_save_alone(tmp_path):
    """The first child is forked while a thread saves; the second, as by a signal handler, inside the save."""
    script = f"""
import os, sys, threading, arraysample

def fork_and_exit(*_):
    if not (child := os.fork()):
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

path, written, forked = {str(tmp_path / "file")!r}, threading.Event(), threading.Event()
os.fsync = lambda _: written.set() or forked.wait()
saver = threading.Thread(target=arraysample.save, args=(arraysample.SumTree(2), path))
saver.start()
written.wait()
fork_and_exit()
forked.set()
saver.join()
print(arraysample.load(path).capacity, end=" ", flush=True)
os.fsync = fork_and_exit
arraysample.save(arraysample.SumTree(3), path)
print(arraysample.load(path).capacity)
"""
    assert run_python("-c", script) == "2 3\n"
    assert os.listdir(tmp_path) == ["file"]


def test_only_filled_slots_are_written_and_never_copied_whole(tmp_path):
    buffer, path = ReplayBuffer(2000), tmp_path / "file"
    buffer.extend({"image": np.ones((1000, 60_000), np.uint8), "id": np.arange(1000)})
    tracemalloc.start()
    try:
        save(buffer, path)
        saving = tracemalloc.get_traced_memory()[1]
        loaded = load(path)
        kept, loading = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 60e6 < path.stat().st_size < 60.1e6
    assert saving < 15e6 and loading - kept < 15e6
    assert loaded[999]["id"] == 999 and loaded[999]["image"].all()
