import importlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytestmark = pytest.mark.needs("ray")


@pytest.fixture(scope="module")
def routing():
    return importlib.import_module("arraysample.integrations.ray._routing")


@given(st.integers(1, 100_000), st.integers(1, 70), st.integers(0, 100_000))
def test_any_capacity_consecutive_items_fill_every_shard_exactly(routing, capacity, shards, turn):
    partition = routing.Partition(capacity, min(shards, capacity))
    owned = np.bincount(partition.owners(np.arange(capacity)))
    assert len(owned) == partition.shards
    assert np.ptp(owned) <= 1
    assert np.bincount(partition.deal(turn, capacity)).tolist() == owned.tolist()


def test_a_small_extend_reaches_at_most_two_of_many_shards(routing):
    partition = routing.Partition(64_000_000, 64)
    assert {len(set(partition.deal(turn, 256).tolist())) for turn in range(0, 100_000, 128)} == {1, 2}


def test_no_fraction_falls_in_an_empty_shard(routing):
    owners, within = routing.split(np.array([0, 0.125, 0.25, 1]), np.array([0, 1, 0, 3, 0.0]))
    assert owners.tolist() == [1, 1, 3, 3]
    np.testing.assert_allclose(within, [0, 0.5, 0, 1])
