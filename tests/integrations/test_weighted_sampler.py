import itertools
import json

import numpy as np
import pytest

from tests.support.helpers import fits

pytestmark = [pytest.mark.needs("torch"), pytest.mark.filterwarnings("ignore:.*fork")]

WEIGHTS = np.arange(50) % 5


def sampler(*arguments, **options):
    from arraysample.integrations.torch import WeightedSampler

    return WeightedSampler(WEIGHTS, *arguments, **options)


def test_an_epoch_follows_the_weights():
    drawn = list(sampler(50_000))
    assert type(drawn[0]) is int
    assert fits(drawn, WEIGHTS)
    assert sorted(sampler(40, replacement=False)) == np.flatnonzero(WEIGHTS).tolist()


@pytest.mark.parametrize("replacement", [True, False])
def test_ranks_split_one_draw(replacement):
    whole = list(sampler(32, replacement, seed=0))
    for rank in range(3):
        part = sampler(32, replacement, rank=rank, world_size=3)
        assert (len(part), list(part)) == (10, whole[rank:30:3])


def test_epochs_advance_at_their_first_index():
    first, second = sampler(20), sampler(20)
    iter(first)
    epochs = [list(first) for _ in range(3)]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert next(iter(second)) == epochs[0][0]
    assert list(second) == epochs[1]
    second.set_epoch(0)
    assert list(second) == epochs[0] != list(sampler(20, seed=987))


@pytest.mark.parametrize("taken", [0, 7, 20, 21])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_state_resumes_where_it_was_taken(taken, sets_epoch):
    unbroken, broken, resumed = sampler(20), sampler(20), sampler(20, seed=9)
    expected = [*unbroken, *unbroken, *unbroken]
    seen = [*broken, *itertools.islice(broken, taken)]
    state = broken.state_dict()
    assert all(type(value) is int for value in state.values())
    resumed.load_state_dict(json.loads(json.dumps(state)))
    if sets_epoch:
        resumed.set_epoch(state["epoch"])
    assert [*seen, *resumed, *resumed][:60] == expected


def test_a_state_of_format_1_loads():
    resumed, unbroken = sampler(20, seed=9), sampler(20, seed=0)
    resumed.load_state_dict(
        {
            "format": 1,
            "seed": -2653508690321835842,
            "epoch": 2,
            "yielded": 5,
            "num_samples": 20,
            "world_size": 1,
        }
    )
    unbroken.set_epoch(2)
    assert list(resumed) == list(unbroken)[5:]


def test_in_a_data_loader_with_workers():
    import torch

    loader = torch.utils.data.DataLoader(range(50), 8, sampler=sampler(30), num_workers=2)
    alone = sampler(30)
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == list(alone)


@pytest.mark.parametrize("replacement", [True, False])
def test_the_default_seed_is_torchs_at_the_first_iteration(replacement):
    import torch

    def order(torch_seed, **options):
        own = sampler(20, replacement, **options)
        torch.manual_seed(torch_seed)
        before, drawn = torch.get_rng_state(), list(own)
        assert torch.equal(torch.get_rng_state(), before)
        return drawn

    assert order(1) == order(1) != order(2)
    assert order(1, seed=5) == order(2, seed=5)
    assert order(1, rank=1, world_size=2) == order(2, rank=1, world_size=2) == order(3, seed=0)[1::2]


@pytest.mark.parametrize("replacement", [True, False])
def test_a_state_is_refused_beside_other_weights(replacement):
    from arraysample.integrations.torch import WeightedSampler

    broken = sampler(20, replacement)
    next(iter(broken))
    for other in (WeightedSampler(WEIGHTS[::-1], 20, replacement), sampler(20, not replacement)):
        before = other.state_dict()
        with pytest.raises(ValueError, match=r"part way through an order with (weights|replacement)"):
            other.load_state_dict(broken.state_dict())
        assert other.state_dict() == before
        other.load_state_dict(sampler(20, replacement).state_dict())


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (2, 5), (4, 1)])
def test_an_epoch_resumes_on_another_number_of_ranks(replacement, before, after):
    whole = list(sampler(37, replacement, seed=4))
    broken = sampler(37, replacement, seed=4, rank=before - 1, world_size=before)
    list(itertools.islice(broken, 2))
    ranks = [sampler(37, replacement, rank=rank, world_size=after) for rank in range(after)]
    for rank in ranks:
        rank.load_state_dict(broken.state_dict())
    rest = [index for group in zip(*ranks, strict=True) for index in group]
    assert rest == whole[2 * before :][: (37 - 2 * before) // after * after]


def test_an_epoch_with_replacement_takes_constant_memory():
    short = list(sampler(200_000, seed=1))
    huge = sampler(10**12, seed=1, rank=2, world_size=3)
    assert list(itertools.islice(huge, 60_000)) == short[2:180_000:3]
    huge.load_state_dict(huge.state_dict() | {"yielded": len(huge) - 4})
    assert len(list(iter(huge))) == 4


@pytest.mark.parametrize(
    ("arguments", "options"),
    [((41, False), {}), ((-1,), {}), ((9,), {"rank": 2, "world_size": 2}), ((9,), {"world_size": 2})],
)
def test_bad_arguments(arguments, options):
    with pytest.raises(ValueError, match=r"num_samples|rank"):
        sampler(*arguments, **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_from_an_epochs_last_step_does_not_repeat_it(workers):
    from torch.utils.data import DataLoader

    from arraysample.integrations.torch import WeightedSampler

    sampler, resumed = (WeightedSampler(range(1, 8), 7, seed=0) for _ in range(2))
    states = [sampler.state_dict() for _ in DataLoader(range(7), 3, sampler=sampler, num_workers=workers)]
    resumed.load_state_dict(states[-1])
    resumed.set_epoch(0)
    assert list(resumed) == []
    resumed.set_epoch(1)
    assert list(resumed) == list(sampler)
