"""What becomes of an object's draws and changes in another process."""

import copy
import multiprocessing
import os
import pickle
import time

import numpy as np
import pytest

from arraysample import AliasSampler, ReplayBuffer, load, save
from tests.objects import SEEDED, build, draw, feed
from tests.support.folders import KINDS, PARTS, Child, calls, contents, filled, fork

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def draws(obj):
    return tuple(np.concatenate([draw(obj, 1) for _ in range(100)]).tolist())


@pytest.mark.parametrize("kind", SEEDED)
def test_forked_copies_repeat_only_a_seeded_object(kind, tmp_path):
    save(build(kind, seed=None), tmp_path / "saved")
    reseeded = build(kind)
    reseeded.reseed(None)
    for obj, distinct in (
        (build(kind, seed=None), 3),
        (load(tmp_path / "saved"), 3),
        (reseeded, 3),
        (build(kind), 1),
    ):
        children = [Child(lambda obj=obj: draws(obj)).result() for _ in range(2)]
        assert len({*children, draws(obj)}) == distinct


def test_a_plain_pickle_of_an_unseeded_object_repeats_it_in_any_process():
    sampler = AliasSampler(np.ones(100))
    pickled = pickle.dumps(sampler)
    assert Child(lambda: draws(pickle.loads(pickled))).result() == draws(sampler)


class Subclass(ReplayBuffer):
    pass


def attempt(buffer):
    """Return the error of a write, and a buffer of this process's own that has taken it."""
    buffer.sample(1)
    own = copy.deepcopy(buffer)
    own.add(2)
    try:
        buffer.add(2)
    except RuntimeError as error:
        return str(error), own
    return None, own


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_arguments_of_a_pools_tasks(method):
    buffer = Subclass(10)
    buffer.add(1)
    buffer.note = "kept"
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert len(set(pool.map(draws, [AliasSampler(np.ones(100))] * 4, 1))) == 4
        assert len(set(pool.map(draws, [AliasSampler(np.ones(100), seed=0)] * 4, 1))) == 1
        message, returned = pool.apply(attempt, [buffer])
        returned.add(3)  # What a child sends back is the parent's own.
    assert "folder=" in message and "copy.deepcopy" in message
    assert (returned[:].tolist(), returned.note, len(buffer)) == ([1, 2, 3], "kept", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_forked_child_cannot_write_to_its_copy_of_a_buffer(kind, tmp_path):
    buffer, shared = filled(kind), filled(kind, folder=tmp_path / "buffer")

    def child():
        before = contents(buffer)
        for call, _ in calls(kind, np.random.default_rng(0)).values():
            with pytest.raises(RuntimeError, match="folder="):
                call(buffer, PARTS)
            for own in (copy.deepcopy(buffer), filled(kind)):
                call(own, PARTS)
        assert contents(buffer) == before
        shared.clear()
        buffer.load_state_dict(filled(kind).state_dict())  # Now nothing in it is the parent's.
        buffer.clear()

    Child(child).result()
    assert len(buffer) and not len(shared)


def test_a_forked_child_cannot_write_to_its_copy_of_a_tree_or_sampler():
    tree, sampler = build("SumTree"), build("PrioritizedSampler")

    def child():
        for call in (lambda: tree.__setitem__(0, 1), lambda: sampler.add(0), lambda: sampler.update(0, 1)):
            with pytest.raises(RuntimeError, match="deepcopy"):
                call()

    Child(child).result()


def test_a_daemon_owns_what_its_parent_left(tmp_path):
    def parent():
        buffer, pid = build("ReplayBuffer"), os.getpid()
        if not fork():
            try:
                while os.getppid() == pid:
                    time.sleep(0.01)
                feed(buffer, 1)
                save(buffer, tmp_path / "saved")
            finally:
                os._exit(0)

    Child(parent).result()
    deadline = time.monotonic() + 30
    while not (tmp_path / "saved").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(load(tmp_path / "saved")) == 8
