import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample.compat import WalkerAlias
from tests.support.helpers import fits, host, run_python

WEIGHTS = np.array([1.0, 0.0, 5.0, 2.0, 0.5])


def test_exports_and_use_without_torch():
    code = """
import sys
sys.modules["torch"] = None
from arraysample import compat
print(compat.WalkerAlias([0, 1]).sample(2), *dir(compat))
"""
    assert run_python("-c", code).strip() == (
        "[1 1] MaxSegmentTree MinSegmentTree Packer SegmentTree SumSegmentTree SumTree_tn WalkerAlias "
        "default_collate default_decollate diff_shape_collate timestep_collate"
    )


def test_draws_follow_the_weights_and_the_global_seed():
    np.random.seed(0)
    draws, others = (np.asarray(WalkerAlias(WEIGHTS).sample(200_000)) for _ in range(2))
    assert fits(draws, WEIGHTS)
    assert not fits(draws, WEIGHTS * [1.05, 1, 1, 1, 1])
    assert not np.array_equal(draws, others)
    np.random.seed(0)
    assert np.array_equal(WalkerAlias(WEIGHTS).sample(200_000), draws)


@given(st.lists(st.sampled_from([0, 1e-3, 1, 7, 100]), min_size=1, max_size=12).filter(any))
def test_the_walker_table_implies_the_weights(weights):
    sampler = WalkerAlias(weights)
    threshold, values = sampler.threshold, sampler.values
    assert (threshold.dtype, values.dtype) == (np.float32, np.int32)
    assert not threshold.flags.writeable and not values.flags.writeable
    chances = np.column_stack([threshold, 1 - threshold]).ravel()
    implied = np.bincount(values, chances, len(weights)) / len(weights)
    np.testing.assert_allclose(implied, np.divide(weights, sum(weights)), atol=1e-6)
    assert not implied[np.equal(weights, 0)].any()


def test_walker_continues_its_stream_on_each_device(device):
    np.random.seed(0)
    sampler = WalkerAlias(WEIGHTS)
    expected = copy.deepcopy(sampler).sample((4, 2, 3))
    with pytest.raises(RuntimeError, match="to_gpu"):
        sampler.sample_gpu(1)
    values = sampler.values
    if device != "cpu":
        sampler.to_gpu()
    assert sampler.use_gpu == (device != "cpu")
    assert np.array_equal(host(sampler.values), values)
    draws = [sampler.sample((2, 3)), (sampler.sample_gpu if sampler.use_gpu else sampler.sample)((2, 3))]
    assert {type(draw).__module__.split(".")[0] for draw in draws} == {"cupy" if sampler.use_gpu else "numpy"}
    draws = [*map(host, draws), sampler.sample_cpu((2, 3))]
    sampler.to_cpu()
    np.testing.assert_array_equal(np.stack([*draws, sampler.sample((2, 3))]), expected, strict=True)
    assert expected.dtype == np.int32
