"""What the Ray tests share. Ray is imported only once `examples.local_ray` has set its variables."""

import pickle
import sys
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

from arraysample import ReplayBuffer
from examples.local_ray import local_ray
from tests.support.helpers import assert_same


@pytest.fixture(scope="module", name="ray")
def ray_instance():
    with local_ray() as ray:
        yield ray


@pytest.fixture(scope="module", name="idle_shards")
def idle_shards_of_a_module(ray):
    return []


@pytest.fixture(autouse=True)
def reuse_shards(ray, idle_shards):
    """A shard's process takes seconds to start, so a test's buffers take over those of earlier tests."""
    from arraysample.integrations.ray._actors import Actors

    start, used = Actors.__init__, []

    def reuse(actors, count):
        idle = [idle_shards.pop() for _ in idle_shards[:count]]
        start(actors, count - len(idle))
        actors.handles += idle
        used.extend(actors.handles)

    with mock.patch.object(Actors, "__init__", reuse):
        yield
    for handle in used:
        with suppress(ray.exceptions.RayActorError):
            ray.get(handle.__ray_call__.remote(lambda shard: vars(shard).clear()))
            idle_shards.append(handle)


def sharded(*arguments, **options):
    assert "ray" in sys.modules, "Ask for the ray fixture."
    from arraysample.integrations.ray import ShardedReplayBuffer

    return ShardedReplayBuffer(*arguments, **options)


def numbered(numbers):
    """Items whose fields all follow from their number, so that a torn or misplaced row shows."""
    numbers = np.asarray(numbers)
    return {"number": numbers, "obs": {"pixels": (numbers[..., None] + np.arange(3)).astype(np.uint8)}}


def assert_whole(batch):
    assert_same(batch.data, numbered(batch.data["number"]))


def contents(buffer, draws_a_slot=200):
    """Map each drawable index to its item's number, without moving the buffer's stream."""
    batch = pickle.loads(pickle.dumps(buffer)).sample(draws_a_slot * buffer.capacity)
    assert_whole(batch)
    return dict(zip(batch.indices.tolist(), batch.data["number"].tolist(), strict=True))


def one_big_buffer(priorities, **options):
    """The oracle: a `ReplayBuffer` with these priorities in its slots."""
    buffer = ReplayBuffer(len(priorities), **options)
    buffer.extend(np.arange(len(priorities)), priorities if options.get("prioritized", True) else None)
    return buffer


def assert_same_draw(actual, expected):
    assert_same(actual.indices, expected.indices)
    assert actual.weights.dtype == np.float32
    np.testing.assert_allclose(actual.weights, expected.weights, rtol=1e-6)


def record_rounds(monkeypatch, before=None):
    """Return a list that gains each round's method and shards. `before(method)` runs ahead of each."""
    from arraysample.integrations.ray._actors import Actors

    rounds, call = [], Actors.call

    def recorded(actors, method, arguments):
        if before:
            before(method)
        rounds.append((method, sorted(arguments)))
        return call(actors, method, arguments)

    monkeypatch.setattr(Actors, "call", recorded)
    return rounds
