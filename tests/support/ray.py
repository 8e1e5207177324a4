"""What the Ray tests share. Ray is imported only once `examples.local_ray` has set its variables."""

import pickle
import sys

import numpy as np
import pytest

from arraysample import ReplayBuffer
from examples.local_ray import local_ray
from tests.support.helpers import assert_same


@pytest.fixture(scope="module", name="ray")
def ray_instance():
    with local_ray() as ray:
        yield ray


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


def contents(buffer):
    """Map each drawable index to its item's number, without moving the buffer's stream."""
    batch = pickle.loads(pickle.dumps(buffer)).sample(200 * buffer.capacity)
    assert_whole(batch)
    return dict(zip(batch.indices.tolist(), batch.data["number"].tolist(), strict=True))


def one_big_buffer(priorities, **options):
    """The oracle: a `ReplayBuffer` with these priorities in its slots."""
    buffer = ReplayBuffer(len(priorities), **options)
    buffer.extend(np.arange(len(priorities)), priorities)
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
