import functools
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arraysample import batches_by_length

pytestmark = pytest.mark.needs("torch")

LENGTHS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


def sampler(*arguments, **options):
    from arraysample.integrations.torch import TokenBatchSampler

    return TokenBatchSampler(*arguments, **options)


def fewest_batches(lengths, max_tokens):
    """Try every way to cut the sorted lengths."""
    lengths, fewest = sorted(lengths), [0]
    for end, longest in enumerate(lengths, 1):
        fewest.append(1 + min(fewest[start] for start in range(end) if (end - start) * longest <= max_tokens))
    return fewest[-1]


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9), max_size=25), st.integers(9, 40), st.integers(1, 4))
def test_an_epoch_holds_each_index_once_in_the_fewest_batches(lengths, max_tokens, world_size):
    make = functools.partial(sampler, lengths, max_tokens, jitter=0, world_size=world_size)
    per_rank = -(-fewest_batches(lengths, max_tokens) // world_size)
    if per_rank * world_size > len(lengths):
        with pytest.raises(ValueError, match="ranks can share equally"):
            make(rank=0)
        return
    ranks = [make(rank=rank) for rank in range(world_size)]
    for _ in range(2):
        parts = [list(rank) for rank in ranks]
        assert {*map(len, parts), *map(len, ranks)} == {per_rank}
        batches = [batch for part in parts for batch in part]
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(len(batch) * max(lengths[index] for index in batch) <= max_tokens for batch in batches)


def test_order_and_ties_are_shuffled_by_the_seed_and_the_epoch():
    import torch

    lengths = np.repeat(np.arange(11, 21), 10)
    first = sampler(lengths, 100)
    epochs = [list(first), list(first), list(sampler(lengths, 100, seed=1))]
    assert len({tuple(lengths[batch[0]] for batch in epoch) for epoch in epochs}) == 3
    assert len({frozenset(map(frozenset, epoch)) for epoch in epochs}) == 3
    torch.manual_seed(5)
    assert list(sampler(torch.tensor(lengths), np.int16(100))) == epochs[0]
    assert type(epochs[0][0][0]) is int


@pytest.mark.parametrize(
    "options", [{}, {"multiple": 8, "max_items": 5}, {"packed": True}, {"shuffle": False}]
)
def test_it_is_thin_over_batches_by_length(options):
    lengths = np.random.default_rng(0).integers(20, 400, 300)
    own = sampler(lengths, 2000, seed=4, **options)
    first, second = list(own), list(pickle.loads(pickle.dumps(own)))
    assert first == [batch.tolist() for batch in batches_by_length(lengths, 2000, seed=4, **options)]
    assert second == list(own) and len(first) == len(second) == len(own)
    assert (first == second) == ("shuffle" in options)

    ranks = [sampler(lengths, 2000, rank=rank, world_size=7, **options) for rank in range(7)]
    steps = list(zip(*ranks, strict=True))
    assert sorted(index for step in steps for batch in step for index in batch) == list(range(300))

    next(iter(own))
    if options:
        with pytest.raises(ValueError, match=f"part way through an order with {next(iter(options))}="):
            sampler(lengths, 2000).load_state_dict(own.state_dict())
    else:
        with pytest.raises(ValueError, match="jitter"):
            sampler(lengths, 2000, jitter=0).load_state_dict(own.state_dict())


def test_an_epoch_that_began_without_jitter_ends_so_through_two_resumes():
    lengths = np.random.default_rng(0).integers(20, 400, 300)
    earlier, first, second = sampler(lengths, 2000, jitter=0), sampler(lengths, 2000), sampler(lengths, 2000)
    batches = iter(earlier)
    next(batches)
    first.load_state_dict(earlier.state_dict())
    seen = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert [*seen, *second] == list(batches)
    assert list(second) == list(first) != list(earlier)


def test_little_of_a_batch_is_padding():
    lengths = np.random.default_rng(0).integers(20, 400, 1000)
    assert lengths.sum() > 0.93 * sum(len(batch) * lengths[batch].max() for batch in sampler(lengths, 4096))


def test_a_dataset_may_hold_more_tokens_than_a_batch_of_rows():
    assert len(sampler([2**30] * 3, 2**30)) == 3


def test_a_state_of_format_1_loads():
    state = {
        "format": 1,
        "seed": -2653508690321835842,
        "epoch": 2,
        "yielded": 1,
        "lengths_checksum": 4185479870,
        "max_tokens": 16,
        "world_size": 1,
    }
    resumed = sampler(LENGTHS, 16, seed=9)
    resumed.load_state_dict(state)
    assert list(resumed) == [[2, 9, 0, 6], [5], [4, 10, 8], [3, 1]]
    for other, name in (
        (sampler(LENGTHS[::-1], 16), "lengths_checksum"),
        (sampler(LENGTHS, 17), "max_tokens"),
    ):
        with pytest.raises(ValueError, match=f"part way through an order with {name}="):
            other.load_state_dict(state)
        other.load_state_dict(state | {"yielded": 0})


def test_the_state_of_a_weighted_sampler_is_refused():
    from arraysample.integrations.torch import WeightedSampler

    with pytest.raises(ValueError, match="not a TokenBatchSampler's state"):
        sampler(LENGTHS, 16).load_state_dict(WeightedSampler([1], 1).state_dict())


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "error", "message"),
    [
        (LENGTHS, 8, ValueError, r"lengths\[5\] is 9 but max_tokens is 8"),
        ([1, -1], 8, ValueError, r"lengths\[1\] is -1"),
        ([1.5], 8, TypeError, "must be integers"),
        ([0], 0, ValueError, "max_tokens is 0"),
    ],
)
def test_bad_arguments(lengths, max_tokens, error, message):
    with pytest.raises(error, match=message):
        sampler(lengths, max_tokens)


@pytest.mark.needs("accelerate")
def test_accelerate_divides_the_batches_of_one_rank():
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader

    seen = set()
    for process in range(2):
        loader = DataLoader(range(12), batch_sampler=sampler(LENGTHS, 16, rank=0, world_size=1))
        for batch in prepare_data_loader(loader, num_processes=2, process_index=process):
            seen.update(batch.tolist())
    assert seen == set(range(12))
