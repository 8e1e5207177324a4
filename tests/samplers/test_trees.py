import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import MaxTree, MinTree, SumTree
from tests.support.helpers import assert_same, fits, host, pair_law, refused

# Small whole weights add up without rounding, so NumPy is an exact oracle.
whole_weights = st.lists(st.sampled_from([0, 0, 1, 2, 7]), min_size=1, max_size=600).filter(any)
wild_weights = st.lists(st.just(0.0) | st.floats(0, 1e300), min_size=1, max_size=100).filter(any)


@given(whole_weights)
def test_search_is_searchsorted(device, weights):
    tree = SumTree.from_weights(weights, device=device)
    targets = np.arange(0, sum(weights), 0.5)
    assert_same(tree.search(targets), np.searchsorted(np.cumsum(weights), targets, "right"))
    assert host(tree.search(sum(weights))) == np.flatnonzero(weights)[-1]
    assert (tree.total, tree.count_nonzero) == (sum(weights), np.count_nonzero(weights))


@given(wild_weights)
def test_rounding_never_finds_an_item_without_weight(device, weights):
    tree = SumTree.from_weights(weights, device=device)
    edges = np.cumsum(weights)
    targets = np.sort(np.clip([*edges, *np.nextafter(edges, 0), *np.nextafter(edges, np.inf)], 0, tree.total))
    found = host(tree.search(targets))
    assert np.all(np.array(weights)[found] > 0)
    assert np.all(np.diff(found) >= 0)


@pytest.mark.parametrize(
    ("cls", "combine", "unset", "root"),
    [
        (SumTree, np.add, 0, "total"),
        (MinTree, np.minimum, np.inf, "min"),
        (MaxTree, np.maximum, -np.inf, "max"),
    ],
)
@given(capacity=st.sampled_from([1, 2, 7, 8, 9, 63, 64, 65, 513, 5000]), seed=st.integers(0, 99))
def test_updates_and_ranges_follow_a_plain_array(device, cls, combine, unset, root, capacity, seed):
    rng = np.random.default_rng(seed)
    tree, model = cls(capacity, device=device), np.full(capacity, unset, float)
    for count in rng.choice([0, 1, 3, 40, 700], 3):
        indices, values = (
            rng.integers(0, capacity, count),
            rng.integers(0 if cls is SumTree else -9, 9, count),
        )
        tree[indices] = values
        for index, value in zip(indices, values, strict=True):
            model[index] = value
    assert_same(tree[:], model)
    assert getattr(tree, root) == combine.reduce(model)
    starts, stops = rng.integers(0, capacity + 1, (2, 30))
    expected = [combine.reduce(model[a:b], initial=unset) for a, b in zip(starts, stops, strict=True)]
    assert host(tree.reduce(starts, stops)).tolist() == expected


def test_a_huge_weight_leaves_no_trace(device):
    tree = SumTree.from_weights(np.ones(4), device=device, seed=0)
    tree[1] = 1e17
    tree[1] = 1
    assert tree.total == 4
    assert fits(tree.sample(20_000), np.ones(4))


def test_a_million_updates_do_not_drift(device):
    rng = np.random.default_rng(0)
    tree = SumTree(1000, device=device)
    for count in [250] * 40 + [99_000] * 10:
        tree[rng.integers(0, 1000, count)] = 10 ** rng.uniform(-3, 3, count)
    assert tree.total == SumTree.from_weights(host(tree[:])).total


def test_an_emptied_tree_cannot_be_drawn_from(device):
    tree = SumTree.from_weights([0.1, 0.2, 0], device=device)
    tree[[0, 1]] = 0
    assert (tree.total, tree.count_nonzero) == (0, 0)
    for draw in (lambda: tree.sample(1), lambda: tree.search([0])):
        with refused(tree, ValueError):
            draw()
    assert tree.sample(0).shape == tree.sample(0, replace=False).shape == tree.search([]).shape == (0,)


@pytest.mark.parametrize(
    ("weights", "targets", "found"),
    [([0, 1, 1, 0], [0, 2], [1, 2]), ([1, 1, 1], [0.5, 1.5, 2.5], [0, 1, 2]), ([3], [0, 1, 3], [0, 0, 0])],
)
def test_search_at_the_edges(device, weights, targets, found):
    assert host(SumTree.from_weights(weights, device=device).search(targets)).tolist() == found


@pytest.mark.parametrize("target", [-0.1, 2.000001, np.nan, np.inf])
def test_search_outside_the_total(device, target):
    with pytest.raises(ValueError, match=r"prefix_sums\[1\]"):
        SumTree.from_weights([1, 1], device=device).search([1, target])


def test_the_last_duplicate_wins(device):
    tree = SumTree(5, device=device)
    tree[np.zeros(17, int)] = np.arange(1, 18)
    assert (host(tree[0]), tree.total, tree.count_nonzero) == (17, 17, 1)


@pytest.mark.parametrize(
    ("indices", "values", "error", "message"),
    [
        ([0, 1], [5, np.nan], ValueError, r"values\[1\] is nan"),
        ([0, 1], [5, np.inf], ValueError, "finite"),
        ([0, 1], [5, -1], ValueError, "non-negative"),
        ([0, 1], [5, sys.float_info.max / 7], ValueError, "overflow"),
        ([0, 1], [5, 10**400], ValueError, "too large"),
        ([0, -1], [5, 5], IndexError, r"indices\[1\] is -1"),
        ([[0], [4]], 5, IndexError, r"indices\[1, 0\] is 4"),
        ([0, 2**70], 5, IndexError, "too large"),
        (np.array([2**64 - 1], np.uint64), 5, IndexError, "too large"),
        ([0, 1, 2], [5, 5], ValueError, "shape"),
        ([0, 1, 2], [5], ValueError, "shape"),
        ([0.0], 5, TypeError, "integers"),
        ([True, False], 5, TypeError, "integers"),
        ([0], ["5"], TypeError, "real numbers"),
        ([0], [None], TypeError, "is None"),
        ([0], [1j], TypeError, "real numbers"),
        ([0, 1], [[1], [2, 3]], ValueError, "rectangular"),
        ([0, 1], np.ma.array([1, 2], mask=[0, 1]), TypeError, "masked"),
    ],
)
def test_a_bad_update_changes_nothing(device, indices, values, error, message):
    tree = SumTree.from_weights([1, 2, 3, 4], device=device, seed=0)
    before = tree.state_dict()
    with pytest.raises(error, match=message):
        tree[indices] = values
    assert_same(tree.state_dict(), before)
    assert tree.total == 10


def test_shapes_slices_and_scalars(device):
    tree = SumTree(6, device=device)
    tree[::2] = [1, 2, 3]
    tree[[[1], [3]]] = [[[4]], [[5]]]
    tree[5] = 6
    assert host(tree[::-1]).tolist() == [6, 3, 5, 2, 4, 1]
    assert tree[2].shape == tree.search(0.5).shape == tree.sample(()).shape == ()
    assert tree.search(np.ones((2, 3))).shape == tree.sample((2, 3)).shape == (2, 3)
    assert host(tree.reduce([[0], [2]], [3, 6])).tolist() == [[7, 21], [2, 16]]
    assert len(tree) == tree.capacity == 6
    for bad in (lambda: tree[6], lambda: tree[-1], lambda: tree.reduce(0, 7), lambda: tree.reduce(-1, 2)):
        with pytest.raises(IndexError):
            bad()


def test_min_and_max_trees(device):
    low, high = MinTree(4, device=device), MaxTree(4, device=device)
    assert (low.min, high.max) == (np.inf, -np.inf)
    low[[0, 1]], high[[0, 1]] = [3, 5], [-3, -5]
    assert (low.min, high.max) == (3, -3)
    low[2], high[2] = -np.inf, np.inf
    assert (low.min, high.max) == (-np.inf, np.inf)
    with pytest.raises(ValueError, match="nan"):
        low[0] = np.nan


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: SumTree(0), ValueError),
        (lambda: SumTree(2**31), ValueError),
        (lambda: SumTree(4.0), TypeError),
        (lambda: SumTree(4, "cpu"), TypeError),
        (lambda: SumTree(4, device="gpu"), ValueError),
        (lambda: SumTree(4, framework="pytorch"), ValueError),
        (lambda: SumTree(4, seed=-1), ValueError),
        (lambda: SumTree(4, seed=1.5), TypeError),
        (lambda: SumTree.from_weights([]), ValueError),
        (lambda: SumTree.from_weights([[1]]), ValueError),
        (lambda: SumTree.from_weights([1, -1]), ValueError),
        (lambda: SumTree.from_weights(np.broadcast_to(1, 2**40)), ValueError),
        (lambda: SumTree.from_weights([1]).sample(-1), ValueError),
        (lambda: SumTree.from_weights([1]).sample(2.0), TypeError),
    ],
)
def test_bad_arguments(build, error):
    with pytest.raises(error):
        build()


def test_stratified_draws_take_one_from_each_slice(device):
    tree = SumTree.from_weights(np.ones(900), device=device, seed=0)
    draws = host(tree.sample((40, 300), stratified=True))
    assert np.all(draws // 3 == np.arange(300))
    assert fits(draws % 3, [1, 1, 1])


def test_distinct_draws_follow_the_law_of_ordered_pairs(device):
    weights = [5, 0, 1, 2, 0.5, 0, 0, 0, 0, 3]
    tree = SumTree.from_weights(weights, device=device, seed=0)
    pairs = host(tree.sample((30_000 if device == "cpu" else 2000, 2), replace=False))
    assert fits(pairs[:, 0] * 10 + pairs[:, 1], pair_law(weights))


@given(wild_weights, st.integers(0, 99))
def test_distinct_draws_can_take_every_item_and_leave_the_tree_as_it_was(device, weights, seed):
    tree = SumTree.from_weights(weights, device=device, seed=seed)
    total, targets = tree.total, np.linspace(0, 1, 50) * tree.total
    found = tree.search(targets)
    for row in host(tree.sample((2, tree.count_nonzero), replace=False)):
        assert sorted(row) == np.flatnonzero(weights).tolist()
    assert (tree.total, host(tree[:]).tolist()) == (total, weights)
    assert_same(tree.search(targets), found)


def test_distinct_draws_from_steep_weights(device):
    drawn = host(
        SumTree.from_weights(0.5 ** np.arange(1000), device=device, seed=0).sample(1000, replace=False)
    )
    assert sorted(drawn) == list(range(1000))
    assert np.abs(drawn - np.arange(1000)).max() < 25


def test_impossible_distinct_draws_leave_the_stream_alone(device):
    tree = SumTree.from_weights([1, 0, 0, 0], device=device, seed=0)
    before = tree.state_dict()
    with pytest.raises(ValueError, match="only 1"):
        tree.sample(3, replace=False)
    with pytest.raises(ValueError, match="stratified"):
        tree.sample(1, replace=False, stratified=True)
    assert_same(tree.state_dict(), before)
