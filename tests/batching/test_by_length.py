import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arraysample import Bins, batches_by_length


def cost(rows, multiple=1, packed=False):
    if packed:
        return sum(map(sum, rows))
    return len(rows) * sum(-(-max(column) // multiple) * multiple for column in zip(*rows, strict=True))


def lists(batches):
    return [batch.tolist() for batch in batches]


@settings(max_examples=250)
@given(
    st.integers(0, 150),
    st.sampled_from([1, 1, 2, 3]),
    st.sampled_from([3, 60, 5000]),
    st.sampled_from([1, 1.3, 2, 20]),
    st.fixed_dictionaries({"multiple": st.sampled_from([1, 1, 8]), "packed": st.booleans()}),
    st.sampled_from([None, None, 1, 3]),
    st.sampled_from([0.05, 0.05, 0.5, 1]),
)
def test_each_index_comes_once_within_the_budget(count, fields, longest, room, costing, max_items, jitter):
    lengths = np.random.default_rng(count).integers(0, longest, (count, fields))
    budget = int(room * max([1, *(cost([row], **costing) for row in lengths.tolist())]))
    counts = []
    for options in ({"jitter": 0}, {"shuffle": False}, *({"jitter": jitter, "seed": n} for n in range(3))):
        batches = batches_by_length(lengths, budget, max_items=max_items, **costing, **options)
        assert sorted(index for batch in batches for index in batch) == list(range(count))
        assert all(0 < len(batch) <= (max_items or count) and batch.dtype == np.int64 for batch in batches)
        assert all(cost(lengths[batch].tolist(), **costing) <= budget for batch in batches)
        counts.append(len(batches))
    assert counts[0] == counts[1] and counts[2] == counts[3] == counts[4]
    assert counts[2] < 1.1 * counts[0] or not count


@pytest.mark.parametrize(("fields", "packed"), [(1, False), (2, False), (1, True)])
def test_batches_seldom_recur(fields, packed):
    lengths = np.random.default_rng(0).integers(100, 30_000, (5000, fields))

    def recurring(**options):
        epochs = [batches_by_length(lengths, 2**18, packed=packed, seed=n, **options) for n in (0, 1)]
        first, second = (set(map(frozenset, epoch)) for epoch in epochs)
        return len(first & second) / len(first)

    assert recurring() < 0.1 and recurring(jitter=0) > 0.2


def test_lengths_at_the_edge_of_a_batch_size_add_few_batches():
    lengths = [1000] * 500 + [1040]
    assert len(batches_by_length(lengths, 2048)) == 251


def test_an_item_sorts_as_if_at_most_so_much_longer():
    lengths = np.random.default_rng(0).integers(1, 2000, 3000)
    batches = [lengths[batch] for batch in batches_by_length(lengths, 30_000)]
    for one in batches:
        inside = [other for other in batches if other is not one and other.max() < one.max()]
        assert not any(other.min() > one.min() * 1.05 and other.max() * 1.05 < one.max() for other in inside)
    assert lengths.sum() > 0.94 * sum(len(batch) * batch.max() for batch in batches)


def test_the_budget_counts_rounding_and_targets():
    assert {len(batch) for batch in batches_by_length([9] * 36, 288, multiple=8)} == {18}
    assert {len(batch) for batch in batches_by_length([[5, 95]] * 40, 400)} == {4}


def test_packed_batches_are_as_few_as_bins():
    lengths = np.random.default_rng(0).integers(1, 500, 2000)
    assert len(batches_by_length(lengths, 1024, packed=True, jitter=0)) == len(Bins(lengths, 1024))
    assert len(batches_by_length([2**30 - 1] * 8, 2**31 - 1, packed=True)) == 4


def test_without_shuffling_the_longest_come_first():
    for seed in (0, 1, None):
        assert lists(batches_by_length([3, 9, 3, 4, 3], 9, shuffle=False, seed=seed)) == [[1], [3, 0], [2, 4]]


def test_any_form_of_lengths_gives_the_same_batches():
    lengths = np.random.default_rng(0).integers(1, 250, 200)
    expected = lists(batches_by_length(lengths, 1000, multiple=8))
    forms = lengths.tolist(), lengths.astype(np.uint8), lengths.repeat(2)[::2], lengths[:, None].astype(">i2")
    for form in forms:
        assert lists(batches_by_length(form, np.int16(1000), multiple=8)) == expected
    assert batches_by_length([], 5) == batches_by_length([], 5, packed=True) == []


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([3, 11], {}, ValueError, r"lengths\[1\] is 11 but max_tokens is 10"),
        ([3, 9], {"multiple": 8}, ValueError, r"lengths\[1\] is 9, which costs 16,"),
        ([[6, 5]], {}, ValueError, r"lengths\[0\] is \[6, 5\], which costs 11,"),
        ([[1, 2], [3, -1]], {}, ValueError, r"lengths\[:, 1\]\[1\] is -1"),
        ([[1, 2], [3]], {}, ValueError, "lengths"),
        ([[[1]]], {}, ValueError, "shape"),
        (3, {}, ValueError, "shape"),
        ([1.5], {}, TypeError, "must be integers"),
        ([1, None], {}, TypeError, "lengths"),
        ([1], {"multiple": 0}, ValueError, "multiple is 0"),
        ([1], {"max_items": 0}, ValueError, "max_items is 0"),
        ([1], {"jitter": -0.1}, ValueError, "jitter is -0.1"),
        ([1], {"jitter": float("nan")}, ValueError, "jitter is nan"),
        ([1], {"packed": "no"}, TypeError, "packed is"),
        ([1], {"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_bad_arguments(lengths, options, error, message):
    with pytest.raises(error, match=message):
        batches_by_length(lengths, 10, **options)


def test_one_long_target_costs_only_the_batches_that_can_get_it():
    rng = np.random.default_rng(0)
    pairs = np.stack([rng.integers(300, 500, 5000), rng.integers(5, 20, 5000)], 1).tolist()
    assert (
        len(batches_by_length([*pairs, [10, 290]], 4096))
        < 1.1 * len(batches_by_length(pairs, 4096, jitter=0)) + 5
    )
