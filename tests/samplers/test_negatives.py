import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import NegativeSampler
from tests.support.helpers import assert_same, fits, host, pair_law
from tests.support.sparse import csr, nudged


def without(weights, positives):
    left = np.array(weights, float)
    left[positives] = 0
    return left


def test_a_row_follows_the_weights_without_its_positives(device):
    # Row 1 lists item 4 twice, and row 2 has an entry of 0, which is no positive.
    positives = [0, 0, 3, 5], [4, 0, 4, 1, 3], [1, 2, 3, 0, 0.5]
    sampler = NegativeSampler([1, 2, 0, 3, 4], positives, device=device, seed=0)
    laws = np.array([[1, 2, 0, 3, 4], [0, 2, 0, 3, 0], [1, 2, 0, 0, 4]]) / [[10], [5], [7]]
    for draws, law in zip(host(sampler.sample([0, 1, 2], 60_000)), laws, strict=True):
        assert fits(draws, law) and not fits(draws, nudged(law))
    assert_same(sampler.probabilities([0, 1, 2], [range(5)] * 3), laws)


@pytest.mark.parametrize(("heavy", "light"), [(5, 1), (1e12, 1), (1e308, 1), (1, 1e-300), (1, 5e-324)])
def test_positives_that_hold_nearly_all_the_mass(heavy, light):
    weights, positives = np.full(700, float(heavy)), np.ones(700, bool)
    left = [*range(3), 64, *range(250, 340), 699]
    shares = np.zeros(700)
    shares[left] = 1 + np.arange(len(left)) % 3
    weights[left], positives[left] = shares[left] * light, False
    sampler = NegativeSampler(weights, csr([[], np.flatnonzero(positives), []]), seed=0)
    draws = sampler.sample(1, 100_000)
    assert fits(draws, shares) and not fits(draws, nudged(shares, 1.3))
    np.testing.assert_allclose(sampler.probabilities(1, range(700)), shares / shares.sum(), rtol=1e-14)


@pytest.mark.parametrize(
    ("weights", "positives"),
    [
        ([1, 2, 0, 3, 4, 5], [3]),
        ([1, 2, 0, 1e15, 4, 5], [3]),
        ([1, 2, 0, 30, 40, 5], [3]),  # Repeats are common, so redraws and pieces both take part.
        ([1, 2, 0, 30, 4, 5], []),
    ],
)
def test_pairs_without_replacement(weights, positives):
    sampler = NegativeSampler(weights, csr([positives]), seed=0)
    draws, left = sampler.sample(0, (100_000, 3), replace=False), without(weights, positives)
    assert fits(draws[:, :2] @ [6, 1], pair_law(left))
    assert not fits(draws[:, :2] @ [6, 1], pair_law(nudged(left, 1.1)))


def test_whole_orders_once_the_drawn_items_hold_nearly_all_the_mass():
    weights, left = np.full(40, 1e-100), {3: 1e-200, 4: 2e-200, 5: 3e-200, 30: 4e-200}
    weights[[17, *left]] = 1, *left.values()
    sampler = NegativeSampler(weights, csr([np.flatnonzero(weights == 1e-100)]), seed=0)
    draws = sampler.sample(0, (60_000, 5), replace=False)
    assert (draws[:, 0] == 17).all()
    orders = list(itertools.permutations(left))
    taken = np.array([[left[item] for item in order] for order in orders])
    law = (taken / taken[:, ::-1].cumsum(1)[:, ::-1]).prod(1)
    numbers = np.array([orders.index(order) for order in map(tuple, draws[:, 1:].tolist())])
    assert fits(numbers, law) and not fits(numbers, nudged(law, 1.1))


def test_draws_are_independent_of_each_other():
    sampler = NegativeSampler([1, 2, 30, 3], csr([[2]]), seed=0)
    assert fits(sampler.sample([0] * 60_000, 2) @ [4, 1], np.outer(*[[1, 2, 0, 3]] * 2))


@given(st.data())
def test_any_row_can_draw_exactly_what_it_has_left(data):
    weights = data.draw(st.lists(st.sampled_from([0, 5e-324, 1e-30, 1, 3, 1e200]), min_size=1, max_size=90))
    weights[0] = 1
    lists = data.draw(
        st.lists(st.lists(st.integers(0, len(weights) - 1), max_size=99), min_size=1, max_size=4)
    )
    sampler = NegativeSampler(weights, csr(lists), seed=0)
    for row, positives in enumerate(lists):
        left = without(weights, positives)
        items, total = np.flatnonzero(left).tolist(), sum(map(Fraction, left)) or 1
        assert sorted(sampler.sample(row, len(items), replace=False)) == items
        assert not items or set(sampler.sample(row, 50)) <= set(items)
        exact = [float(Fraction(weight) / total) for weight in left]
        np.testing.assert_allclose(
            sampler.probabilities(row, range(len(left))), exact, rtol=1e-13, atol=1e-320
        )
        with pytest.raises(ValueError, match="too few"):
            sampler.sample(row, len(items) + 1, replace=False)


def test_rows_whose_masses_would_overflow_if_added_up(device):
    sampler = NegativeSampler(
        [1e307, 1e307, 1, 3], csr([[]] * 99 + [[0, 1]] + [[]] * 99), device=device, seed=0
    )
    assert sampler.probabilities([0, 99], [0, 3]).tolist() == [0.5, 0.75]
    assert fits(sampler.sample(99, 5000), [0, 0, 1, 3])
    assert sorted(sampler.sample(100, 4, replace=False).tolist()) == [0, 1, 2, 3]


def test_a_long_row_whose_buckets_overflow():
    positives = np.random.default_rng(0).random(30_000) < 0.2
    sampler = NegativeSampler(np.ones(30_000), csr([[1], np.flatnonzero(positives)]), seed=0)
    assert_same(sampler.probabilities(1, np.arange(30_000)) == 0, positives)
    assert fits(sampler.sample(1, 500_000), ~positives)


def test_shapes(device):
    sampler = NegativeSampler(np.ones(9), csr([[0], [1]]), device=device)
    for rows, size, replace in itertools.product(
        [1, [], [[0, 1]] * 3], [(), (0,), (0, 99), (2, 8)], [True, False]
    ):
        drawn = sampler.sample(rows, size, replace)
        assert (drawn.shape, drawn.dtype) == (np.shape(rows) + size, np.int64)
        assert sampler.probabilities(rows, drawn).shape == drawn.shape
    assert (np.sort(host(sampler.sample(0, (3, 8), replace=False))) == range(1, 9)).all()
    assert len(sampler) == 2


def test_split_calls_give_the_same_draws():
    first, second = (NegativeSampler(range(50), csr([range(45), [7]]), seed=3) for _ in range(2))
    rows = np.arange(300) % 2
    assert_same(
        np.concatenate([first.sample(rows[:77], 7), first.sample(rows[77:], 7)]), second.sample(rows, 7)
    )


REFUSED = [
    (lambda s: s.sample([0, 3], 1), IndexError, r"rows\[1\] is 3; rows must be from 0 to 2"),
    (lambda s: s.sample([-1], 0), IndexError, r"rows\[0\] is -1"),
    (lambda s: s.sample([0.0], 1), TypeError, "rows must be integers"),
    (lambda s: s.sample([0], -1), ValueError, "size is -1"),
    (lambda s: s.sample([0], 1, "no"), TypeError, "replace is 'no'"),
    (lambda s: s.sample([[0, 2]], 1), ValueError, r"rows\[0, 1\] is 2, which has too few.* has 0 .*Leave"),
    (lambda s: s.sample([0, 1], 3, False), ValueError, r"rows\[1\] is 1, .* needs 3, and has 2 .*Draw fewer"),
    (lambda s: s.probabilities([3], [0]), IndexError, r"rows\[0\] is 3"),
    (lambda s: s.probabilities([0], [[1, 4]]), IndexError, r"items\[0, 1\] is 4; items must be from 0 to 3"),
    (lambda s: s.probabilities([0, 1], [1, 2, 3]), ValueError, r"begin with that of rows, \(2,\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_a_refused_call_changes_nothing(device, call, error, message):
    sampler = NegativeSampler([1, 0, 2, 3], csr([[1], [0], [0, 2, 3]]), device=device)
    before = sampler.state_dict()
    with pytest.raises(error, match=message):
        call(sampler)
    assert_same(sampler.state_dict(), before)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([0, 0], "None of the 2 weights"), ([1, -1], "non-negative"), ([1, np.nan], "NaN"), ([[1, 1]], "1-D")],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        NegativeSampler(weights, csr([[0]]))
