"""A buffer in a folder, as one process and as several see it."""

import copy
import fcntl
import gc
import importlib
import multiprocessing
import os
import pickle
import shutil
import sys
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest

from arraysample import ReplayBuffer, SumTree, TrajectoryBuffer, attach, load, save
from arraysample._buffers.homes import file_lock
from tests.objects import in_slot_order
from tests.support.folders import (
    KINDS,
    PARTS,
    Child,
    assert_same_buffers,
    assert_whole,
    build,
    calls,
    contents,
    filled,
    numbered,
    store,
)
from tests.support.helpers import ROOT, assert_same

FIXTURES = ROOT / "tests/fixtures/folder_format_1"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "buffer"


@pytest.mark.parametrize("kind", KINDS)
def test_every_handle_acts_on_one_buffer_that_equals_one_in_memory(kind, folder):
    first, twin, rng = build(kind, folder=folder), build(kind), np.random.default_rng(0)
    handles = [first, attach(folder), pickle.loads(pickle.dumps(first)), copy.copy(first)]
    assert {repr(handle) for handle in handles} == {repr(twin)}
    for name in [*calls(kind, rng)] * 3:
        for call, parts in (calls(kind, rng)["extend"], calls(kind, rng)[name]):
            call(handles[rng.integers(4)], parts)
            call(twin, parts)
        assert contents(handles[rng.integers(4)]) == contents(twin)
        if twin.num_drawable:
            assert_same(handles[rng.integers(4)].sample(5), twin.sample(5))
    for buffer in (first, twin):
        buffer.reseed(7)
        calls(kind, np.random.default_rng(1))["extend"][0](buffer, PARTS)
    del first, handles, buffer
    assert_same_buffers(attach(str(folder)), twin)


def test_a_new_alpha_or_a_clear_reaches_the_other_handles(folder):
    buffer = filled("replay", folder=folder)
    other, draw = attach(folder), buffer.sample(4)
    other.alpha, other.max_priority = 100, 3
    assert (buffer.alpha, buffer.max_priority) == (100, 3)
    with pytest.raises(ValueError, match="overflow"):
        buffer.update([0], 1e6)
    other.alpha = 0.5
    pickle.loads(pickle.dumps(other)).update([0], 1e200)
    other.clear()
    store(other, range(12))
    buffer.update(draw, 0)
    assert buffer.priorities(np.arange(12)) == pytest.approx(np.ones(12))


@pytest.mark.parametrize("kind", KINDS)
def test_snapshots_and_copies_leave_the_folder_behind(kind, tmp_path, folder):
    buffer, twin = filled(kind, folder=folder), filled(kind)
    for each in (buffer, twin):
        store(each, [7])  # The environments are no longer level.
    save(buffer, tmp_path / "file")
    state, from_state = buffer.state_dict(), build(kind)
    copies = [buffer.to("cpu"), copy.deepcopy(buffer), load(tmp_path / "file"), from_state]
    load(tmp_path / "file", folder=tmp_path / "second")
    with pytest.raises(ValueError, match=r"load\(file, folder=\)"):
        buffer.load_state_dict(state)
    buffer.clear()
    from_state.load_state_dict(state)
    for each in [*copies, attach(tmp_path / "second")]:
        assert_same_buffers(each, copy.deepcopy(twin))
        store(each, [1])
    assert len(buffer) == 0
    assert len(pickle.dumps(copies[0])) > len(pickle.dumps(buffer)) + 500


@pytest.mark.parametrize("name", ["empty_buffer", "wrapped_ring", "part-filled_ring", "TrajectoryBuffer"])
def test_a_file_of_format_1_loads_into_a_folder(name, folder):
    file = ROOT / f"tests/fixtures/format_1/{name}.npz"
    assert contents(load(file, folder=folder)) == contents(attach(folder)) == contents(load(file))


def test_a_cleared_buffer_keeps_its_fields_through_a_file(tmp_path, folder):
    buffer = filled("replay")
    buffer.clear()
    save(buffer, tmp_path / "file")
    load(tmp_path / "file", folder=folder)
    with pytest.raises(ValueError, match="first item"):
        attach(folder).add({"other": 1})


def test_what_is_refused_leaves_the_path_as_it_was(tmp_path, folder):
    save(SumTree(2), tmp_path / "tree")
    save(filled("replay"), tmp_path / "file")
    spoilt = (tmp_path / "file").read_bytes().replace(filled("replay")[0]["high"].tobytes(), bytes(24))
    (tmp_path / "spoilt").write_bytes(spoilt)
    for error, message, call in [
        (ValueError, "alpha", lambda: ReplayBuffer(4, alpha=-1, folder=folder)),
        (ValueError, "on the host", lambda: ReplayBuffer(4, folder=folder, storage_device="cuda")),
        (ValueError, "storage_device is 'cuda'", lambda: ReplayBuffer(4, storage_device="cuda")),
        (ValueError, "storage_device is 'disk'", lambda: ReplayBuffer(4, storage_device="disk")),
        (ValueError, "apply to buffers", lambda: load(tmp_path / "tree", folder=folder)),
        (ValueError, "damaged", lambda: load(tmp_path / "spoilt", folder=folder)),
        (FileExistsError, "attach", lambda: ReplayBuffer(4, folder=tmp_path)),
        (FileExistsError, "attach", lambda: ReplayBuffer(4, folder=tmp_path / "tree")),
        (FileExistsError, "attach", lambda: load(tmp_path / "file", folder=tmp_path)),
        (FileNotFoundError, "buffer", lambda: attach(folder)),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert sorted(os.listdir(tmp_path)) == ["file", "spoilt", "tree"]
    folder.mkdir()
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "spoilt", folder=folder)
    ReplayBuffer(4, folder=folder)
    with pytest.raises(ValueError, match=r"Call attach\(path\)"):
        load(folder)


def test_a_system_without_posix_locks_is_told_so(folder, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate")
    for call in (lambda: ReplayBuffer(4, folder=folder), lambda: attach(folder)):
        with pytest.raises(OSError, match="needs POSIX file locks"):
            call()
    assert not folder.exists()


def test_the_first_stored_item_fixes_the_fields_of_every_handle(folder):
    Step = namedtuple("Step", "obs name")
    buffer = ReplayBuffer(4, folder=folder)
    other, before = attach(folder), sorted(os.listdir(folder))
    with pytest.raises(ValueError, match="priorities"):
        other.add({"x": 1.0}, -1)
    other.extend({"y": np.zeros(0)})
    assert sorted(os.listdir(folder)) == before
    buffer.add(Step(np.float32([1, 2]), "abc"))
    with pytest.raises(ValueError, match="first item"):
        other.add({"x": 1.0})
    other.add(Step([3, 4], "de"))
    assert type(buffer[0]) is Step
    assert_same(buffer[:], Step(np.float32([[1, 2], [3, 4]]), ["abc", "de"]))


def test_unpickling_a_handle_imports_the_items_classes(folder, tmp_path, monkeypatch):
    (tmp_path / "own_items.py").write_text("import collections\nStep = collections.namedtuple('Step', 'a b')")
    monkeypatch.syspath_prepend(tmp_path)
    buffer = ReplayBuffer(4, folder=folder)
    buffer.add(importlib.import_module("own_items").Step(1, 2))
    pickled = pickle.dumps(buffer)
    del sys.modules["own_items"]
    assert type(pickle.loads(pickled)[0]) is sys.modules.pop("own_items").Step


def test_a_handle_follows_its_folder_and_not_the_path(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    buffer = filled("replay", folder=folder.name)
    monkeypatch.chdir(ROOT)
    assert len(pickle.loads(pickle.dumps(buffer))) == 12
    shutil.rmtree(folder)
    build("replay", folder=folder)

    def use():
        with pytest.raises(FileNotFoundError, match="another buffer"):
            len(buffer)

    Child(use).result()


def test_dropping_a_handle_closes_and_unmaps_its_files_at_once(folder):
    def held():
        links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        return [link for link in links if str(folder) in link]

    filled("trajectory").sample(1)  # Compiling a kernel leaves cycles of frames.
    gc.disable()
    try:
        buffer = filled("trajectory", folder=folder)
        batch = buffer.sample(2)
        assert held()
        del buffer
        assert not held()
    finally:
        gc.enable()
    assert_whole(batch.data)


ACTORS, EACH = 4, 150


def act(replay, steps, actor, start, draws):
    """Fill both buffers with this actor's numbers, and report what it drew meanwhile."""
    replay, steps = (attach(each) if isinstance(each, str) else each for each in (replay, steps))
    start.wait(100)
    seen = []
    for first in range(actor * EACH, (actor + 1) * EACH, 3):
        replay.add(numbered(first))
        replay.extend(numbered([first + 1, first + 2]))
        steps.extend(numbered([[first], [first + 1], [first + 2]]), np.zeros((3, 1), bool), env_ids=[actor])
        batch = replay.sample(4)
        assert_whole(batch.data)
        replay.update(batch, 2)
    start.wait(100)
    for _ in range(20):
        seen.append(replay.sample(6, stratified=False).indices.tolist())
    draws.put(seen)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("early", [True, False], ids=["before the first item", "after it"])
def test_actors_lose_no_item_and_repeat_no_draw(tmp_path, early):
    """One actor each by fork, by spawn, and by `attach` in a fork; the fourth is a thread of the parent."""
    replay = ReplayBuffer(ACTORS * EACH + 1, folder=tmp_path / "replay", seed=0)
    steps = TrajectoryBuffer((ACTORS + 1) * EACH, ACTORS + 1, folder=tmp_path / "steps")

    def add_the_parents():
        replay.add(numbered(-1))
        steps.add(numbered([-1]), [False], env_ids=[ACTORS])

    if not early:
        add_the_parents()
    fork, spawn = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")
    start, draws = spawn.Barrier(ACTORS), spawn.Queue()
    paths = str(tmp_path / "replay"), str(tmp_path / "steps")
    actors = [
        context.Process(target=act, args=(*buffers, actor, start, draws), daemon=True)
        for actor, (context, buffers) in enumerate(
            [(fork, (replay, steps)), (spawn, (replay, steps)), (fork, paths)]
        )
    ]
    for actor in actors:
        actor.start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(act, replay, steps, 3, start, draws).result()
    seen = [batch for _ in range(ACTORS) for batch in draws.get(timeout=100)]
    for actor in actors:
        actor.join()
    assert [actor.exitcode for actor in actors] == [0, 0, 0]

    # Together the actors made exactly the draws that one process makes, each once.
    state, alone = replay.state_dict(), ReplayBuffer(1)
    assert state["counter"] == ACTORS * (EACH // 3 * 4 + 20 * 6)
    alone.load_state_dict({**state, "counter": state["counter"] - 6 * len(seen)})
    assert state["key"] == ReplayBuffer(1, seed=0).state_dict()["key"]
    assert sorted(seen) == sorted(alone.sample(6, stratified=False).indices.tolist() for _ in seen)
    if early:
        add_the_parents()
    assert sorted(replay[:]["number"]) == list(range(-1, ACTORS * EACH))
    assert_whole(replay[:])
    for actor in range(ACTORS):
        own = steps[np.arange(EACH) * (ACTORS + 1) + actor]
        assert_same(own, numbered(range(actor * EACH, (actor + 1) * EACH)))


def test_a_loader_worker_shares_the_stream_and_is_not_rekeyed(folder):
    buffer, twin = filled("replay", folder=folder), filled("replay")

    def draw():
        with mock.patch("arraysample._state.stream.loader_worker", lambda: mock.Mock(seed=5)):
            return buffer.sample(9)

    assert_same(Child(draw).result(), twin.sample(9))
    assert_same_buffers(buffer, twin)


@pytest.mark.parametrize("had_items", [False, True])
def test_a_handle_never_touches_a_new_buffer_in_its_deleted_folder(folder, had_items):
    old = ReplayBuffer(7, folder=folder)
    if had_items:
        old.add(0)
    pickled = pickle.dumps(old)
    shutil.rmtree(folder)
    new = ReplayBuffer(100, folder=folder)
    new.extend(np.arange(50))
    before = contents(new)
    calls = [old.clear, lambda: setattr(old, "alpha", 0.1), lambda: pickle.loads(pickled)]
    for call in calls + [lambda: old.add(1.5)] * (not had_items):
        with pytest.raises(FileNotFoundError, match="another buffer"):
            call()
    assert contents(new) == contents(attach(folder)) == before


def test_of_processes_that_start_together_one_builds_and_the_others_attach(tmp_path):
    def start(path, when):
        time.sleep(max(when - time.time(), 0))
        try:
            buffer, built = ReplayBuffer(300_000, folder=path), True
        except FileExistsError:
            buffer, built = attach(path), False
        buffer.add(1)
        return built

    for path in (tmp_path / str(number) for number in range(5)):
        children = [Child(partial(start, path, when)) for when in [time.time() + 0.1] * 3]
        assert sum(child.result() for child in children) == 1
        assert len(attach(path)) == 3


def test_the_lock_is_taken_on_a_file_that_is_open_for_writing(folder):
    """NFS emulates flock by a record lock, which needs that."""

    def as_on_nfs(file, operation):
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        fcntl.flock(file, operation)

    with mock.patch.object(file_lock, "flock", as_on_nfs):
        ReplayBuffer(4, folder=folder).add(1)
        assert len(attach(folder)) == 1


def history(kind, **options):
    """What the fixture's folders hold."""
    buffer = build(kind, 6 if "replay" in kind else 12, **options)
    store(buffer, range(9))
    draw = in_slot_order(buffer, 3)
    if "uniform" not in kind:
        buffer.update(draw, [2, 3, 4])
    return buffer


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_of_format_1_opens(kind, folder):
    """The writer of "trajectory" was killed in an `extend`, and that of "replay" while it set alpha to 1."""
    shutil.copytree(FIXTURES / kind.replace(" ", "_"), folder)
    buffer, twin = attach(folder), history(kind)
    if kind == "replay":
        twin.alpha = 1
    assert contents(buffer, ["last_stamp"]) == contents(twin, ["last_stamp"])
    for each in (buffer, twin):
        store(each, [20, 21, 22])
    batch, expected = buffer.sample(9), twin.sample(9)
    assert_same(
        (batch.indices, batch.weights, batch.data), (expected.indices, expected.weights, expected.data)
    )
