import itertools
import pickle

import numpy as np
import pytest

from arraysample import Mixture
from tests.support.helpers import fits

pytestmark = pytest.mark.needs("torch")

SIZES = [50, 0, 30, 7]
MIXTURE = Mixture(SIZES, [2, 0, 1, 1], seed=5)


def sampler(*arguments, **options):
    from arraysample.integrations.torch import MixtureSampler

    return MixtureSampler(*arguments, **options)


def concatenated(mixture, start, stop):
    sources, indices = mixture[start:stop]
    return [sum(mixture.sizes[:source]) + index for source, index in zip(sources, indices, strict=True)]


def test_epochs_follow_one_another_in_the_mixture():
    own = sampler(Mixture(SIZES, [2, 0, 1, 1], seed=5, framework="torch"), 41)
    assert [*own, *own, *pickle.loads(pickle.dumps(own))] == concatenated(MIXTURE, 0, 123)
    own.set_epoch(10**9)
    assert list(own) == concatenated(MIXTURE, 41 * 10**9, 41 * 10**9 + 41)
    assert len(own) == 41 and type(next(iter(own))) is int


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_each_rank_has_the_shares(world_size):
    for rank in range(world_size):
        drawn = list(sampler(MIXTURE, 4000 * world_size, rank=rank, world_size=world_size))
        assert len(drawn) == 4000
        assert fits(np.searchsorted(np.cumsum(SIZES), drawn, "right"), [2, 0, 1, 1])
    assert not fits(MIXTURE[: 4000 * world_size : world_size][0], [2, 0, 1, 1])


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (2, 5), (4, 1)])
def test_an_epoch_resumes_on_another_number_of_ranks(before, after):
    def ranks(count):
        return [sampler(MIXTURE, 41, rank=rank, world_size=count) for rank in range(count)]

    broken, resumed = ranks(before), ranks(after)
    for rank in broken:
        rank.set_epoch(2)
    steps = list(itertools.islice(zip(*broken, strict=True), 3))
    for rank in resumed:
        rank.load_state_dict(broken[-1].state_dict())
    position = 82
    for step in [*steps, *zip(*resumed, strict=True)]:
        assert sorted(step) == sorted(concatenated(MIXTURE, position, position + len(step)))
        position += len(step)
    assert 123 - after < position <= 123


def test_an_epoch_takes_constant_memory():
    mixture = Mixture([2**40, 2**39])
    own = sampler(mixture, 10**15)
    assert list(itertools.islice(own, 70_000))[-9:] == concatenated(mixture, 69_991, 70_000)


@pytest.mark.parametrize("taken", [20, 42])
def test_a_state_needs_the_same_past_but_not_the_same_future(taken):
    broken = sampler(MIXTURE, 41)
    position = len(list(itertools.islice(broken, taken)))
    later = MIXTURE.reweighted(position, [0, 0, 1, 5])
    resumed = sampler(later, 41)
    resumed.load_state_dict(broken.state_dict())
    assert list(resumed) == concatenated(later, position, 41 * (1 + position // 41))
    others = Mixture(SIZES, [2, 0, 1, 1]), Mixture(SIZES, seed=5), MIXTURE.reweighted(9, [0, 0, 1, 5])
    for other in [*(sampler(mixture, 41) for mixture in others), sampler(MIXTURE, 50)]:
        with pytest.raises(ValueError, match=r"mixture_checksum|num_samples"):
            other.load_state_dict(broken.state_dict())


def test_bad_arguments():
    with pytest.raises(TypeError, match="Pass a Mixture"):
        sampler([1, 2], 5)
    with pytest.raises(ValueError, match="num_samples is -1"):
        sampler(MIXTURE, -1)
