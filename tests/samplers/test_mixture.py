"""The law of a `Mixture`: its shares, its passes, its changes of weights and its shuffles."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import Mixture
from arraysample._samplers import mixture as module
from tests.support.helpers import assert_same, fits, host, refused

LAST = 2**62
SIZES = st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(any)


def passes(size, count, seed=0):
    return Mixture([size], seed=seed)[: size * count][1].reshape(count, size)


def assert_in_passes(mixture, stop):
    sources, indices = mixture[:stop]
    for source, size in enumerate(mixture.sizes):
        own = indices[sources == source]
        assert ((own >= 0) & (own < size)).all()
        assert len(set(zip(np.arange(len(own)) // max(size, 1), own, strict=True))) == len(own)
    assert_same(mixture.counts(stop), np.bincount(sources, minlength=len(mixture.sizes)))


def assert_shares(counts, weights, positions):
    total = sum(map(Fraction, weights))
    for count, weight in zip(counts.tolist(), weights, strict=True):
        assert abs(count - positions * Fraction(weight) / total) <= 1 + math.log2(len(weights))
        assert weight or not count


@given(SIZES, st.sampled_from([0, 1, 10**9, None]))
def test_without_weights_each_epoch_has_each_item_once(sizes, epoch):
    total = sum(sizes)
    start = total * (LAST // total - 1 if epoch is None else epoch)
    sources, indices = Mixture(sizes)[start : start + total]
    everything = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    assert sorted(zip(sources.tolist(), indices.tolist(), strict=True)) == everything


@pytest.mark.parametrize("size", [255, 256, 257, 1023, 65_535, 65_537, 1_000_003])
def test_a_pass_has_each_item_once(size):
    assert (np.sort(passes(size, 2)) == np.arange(size)).all()


@given(
    st.lists(st.floats(0, 1e308) | st.floats(0, 1), min_size=1, max_size=20).filter(any),
    st.integers(0, 2**40),
)
def test_shares(weights, position):
    mixture = Mixture([7] * len(weights), weights)
    assert_in_passes(mixture, 300)
    for stop in (1, 2, 3, 50, position, 2**40):
        assert_shares(mixture.counts(stop), weights, stop)
    for start in (position, LAST - 99):
        found = np.bincount(mixture[start : start + 99][0], minlength=len(weights))
        assert_same(found, mixture.counts(start + 99) - mixture.counts(start))
        assert not found[np.equal(weights, 0)].any()


def test_the_limits():
    mixture = Mixture(np.full(2**20, 2**40) - np.arange(2**20))
    assert_same(mixture.counts(3 * mixture.sizes.sum()), 3 * mixture.sizes)
    sources, indices = mixture[LAST - 9_999 : LAST + 1]
    assert len(set(sources)) == 10_000 and (indices < mixture.sizes[sources]).all()
    assert fits(indices >> 34, np.ones(64)) and fits(indices & 63, np.ones(64))


@given(
    st.lists(st.tuples(st.integers(1, 60), st.lists(st.integers(0, 9), min_size=5, max_size=5).filter(any)))
)
def test_reweighted(changes):
    mixture, position = Mixture([3, 50, 8, 1, 21]), 0
    for gap, weights in changes:
        position += gap
        before, later = mixture[:999], mixture.reweighted(position, weights)
        assert_same(mixture[:999], before)
        assert_same(later[:position], mixture[:position])
        for count in (1, 17, 2**40):
            assert_shares(later.counts(position + count) - later.counts(position), weights, count)
        mixture = later
    assert_in_passes(mixture, position + 200)
    assert_in_passes(mixture, position // 2)


def test_a_rare_source_keeps_its_share_through_many_short_periods():
    mixture = Mixture([9, 9, 9], [60, 39, 1])
    for position in range(0, 2000, 8):
        mixture = mixture.reweighted(position, [60 - position % 3, 39 + position % 3, 1])
    assert abs(mixture.counts(2000)[2] - 20) <= 1


def test_the_same_weights_change_nothing():
    mixture = Mixture([5, 9, 2])
    assert_same(mixture.reweighted(7, None)[:200], mixture[:200])


def test_every_way_to_name_positions(device):
    mixture = Mixture([10, 1000], [1, 2], device=device)
    whole = np.array(Mixture([10, 1000], [1, 2])[:300])
    for key in (
        *(
            7,
            np.uint8(7),
            [],
            [[4, 299], [4, 0]],
            range(3, 9),
            np.arange(24, dtype="i2").reshape(4, 6).T[::2],
        ),
        *(slice(0), slice(9, 3), slice(5, 290, 7), slice(200, 3, -9), slice(np.int32(3), 9, 10**30)),
    ):
        for got, expected in zip(mixture[key], whole, strict=True):
            np.testing.assert_array_equal(host(got), expected[key], strict=True)
    assert host(mixture[1 : LAST + 1 : LAST - 1][1]).tolist() == host(mixture[[1, LAST]][1]).tolist()


def test_one_position_gives_keys():
    assert {Mixture([1])[5]: "found"}[0, 0] == "found"


def test_inputs_are_copied():
    sizes, weights = np.array([4, 5]), np.array([1.0, 2.0])
    mixture = Mixture(sizes, weights)
    sizes[:] = weights[:] = mixture.sizes[:] = 1
    assert_same(mixture.state_dict(), Mixture([4, 5], [1, 2]).state_dict())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: Mixture([]), ValueError, "1 to 2"),
        (lambda _: Mixture(5), ValueError, "pass a 1-D array"),
        (lambda _: Mixture([1] * (2**20 + 1)), ValueError, "1 to 2"),
        (lambda _: Mixture(range(10**12)), ValueError, "at most 1048576"),
        (lambda _: Mixture([1, -1]), ValueError, r"sizes\[1\] is -1"),
        (lambda _: Mixture([2**40 + 1]), ValueError, r"sizes\[0\] is"),
        (lambda _: Mixture([2**70]), ValueError, "too large for int64"),
        (lambda _: Mixture([1.5]), TypeError, "sizes must be integers"),
        (lambda _: Mixture([0, 0]), ValueError, "Every size is 0"),
        (lambda _: Mixture([1], seed=-1), ValueError, "seed is -1"),
        (lambda _: Mixture([1, 0], [1, 1e-300]), ValueError, "Source 1 has no items"),
        (lambda _: Mixture([1, 2], [1]), ValueError, "1 weights for 2 sources"),
        (lambda _: Mixture([1, 2], [0, 0]), ValueError, "Every weight is 0"),
        *(
            (lambda _, w=w: Mixture([1, 2], [1, w]), ValueError, r"weights\[1\]")
            for w in (-1, np.nan, np.inf)
        ),
        (lambda m: m[[0, -1]], IndexError, r"positions\[1\] is -1"),
        (lambda m: m[LAST + 1], IndexError, f"from 0 to {LAST}"),
        (lambda m: m[2**64], IndexError, "too large"),
        (lambda m: m[1.0], TypeError, "integers"),
        (lambda m: m[[True]], TypeError, "integers"),
        (lambda m: m[5:], ValueError, "no end"),
        (lambda m: m[:5:-1], ValueError, "no end"),
        (lambda m: m[-5:9], IndexError, "start is -5"),
        (lambda m: m[:-1], IndexError, "stop is -1"),
        (lambda m: m[:1e3], TypeError, "stop is 1000.0"),
        (lambda m: m[:9:0], ValueError, "zero"),
        (lambda m: m[: 10**12], ValueError, "at most"),
        (lambda m: m[range(10**12)], ValueError, "at most"),
        (len, TypeError, "len"),
        (list, TypeError, "no end"),
        (lambda m: m.counts(-1), IndexError, "position is -1"),
        (lambda m: m.counts(0.5), TypeError, "integer"),
        (lambda m: m.reweighted(LAST + 1, None), ValueError, "at most"),
        (lambda m: m.reweighted(5, [1, 1, 1]), ValueError, "Source 2 has no items"),
        (lambda m: m.reweighted(5, None).reweighted(5, None), ValueError, "must rise"),
        (lambda m: m.reweighted(5, None).reweighted(4, None), ValueError, "must rise"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(Mixture([3, 4, 0]))


@pytest.mark.needs("cupy")
def test_a_bad_position_on_the_gpu(cuda):
    import cupy

    mixture = Mixture([3], device=cuda)
    with refused(mixture, IndexError, r"mixture\[positions\].*positions\[1\] is -4"):
        mixture[cupy.asarray([0, -4])]


# Each of these says whether the shuffles of a source pass for uniform ones.


def orders_fit(size):
    codes = passes(size, 100 * math.factorial(size) + 20_000) @ size ** np.arange(size)
    possible = np.array(list(itertools.permutations(range(size)))) @ size ** np.arange(size)
    return fits(codes, np.bincount(possible))


def pairs_fit(size):
    """Two places get each ordered pair of items equally often, whichever digit they share."""
    places = np.array([0, 1, 2 ** (size.bit_length() // 2), size - 1])
    items = Mixture([size])[np.arange(400_000)[:, None] * size + places][1]
    gaps = (items[:, 1:] - items[:, :1]) % size
    return all(fits(gap, np.arange(size) > 0) for gap in gaps.T) and all(
        fits(items[:, 0] * size + other, 1 - np.eye(size)) for other in items.T[1:]
    )


def distances_fit(size):
    """Places that share a digit get items that share it no more often than any two items do."""
    base = 2 ** ((size.bit_length() - 1) // 2)
    kept = expected = 0
    for order in passes(size, 3_000_000 // size):
        grid = order[: size // base * base].reshape(-1, base)
        # Too few rounds keep both the low digit and the distance between the high ones.
        for shift in range(1, 13):
            kept += (grid[shift:] - grid[:-shift] == shift * base).sum()
            expected += grid[shift:].size / size
    return abs(kept - expected) < 4 * math.sqrt(expected)


@pytest.mark.parametrize(
    ("test", "size", "too_few"),
    [
        (orders_fit, 3, 2),
        (orders_fit, 4, 2),
        (orders_fit, 5, 4),
        (orders_fit, 6, 4),
        (pairs_fit, 15, 5),
        (pairs_fit, 17, 3),
        (pairs_fit, 64, 3),
        (pairs_fit, 300, 2),
        (distances_fit, 2**16, 2),
        (distances_fit, 10**6, 2),
    ],
)
def test_shuffles_pass_a_test_that_too_few_rounds_fail(test, size, too_few, monkeypatch):
    """A round here changes both digits, and so is two rounds of a textbook network."""
    assert test(size)
    monkeypatch.setattr(module, "_rounds", lambda _: too_few)
    assert not test(size)


@pytest.mark.parametrize("size", [2, 7, 16, 33, 64])
def test_half_of_the_shuffles_are_odd(size):
    orders = passes(size, 4000)
    inversions = np.triu(orders[:, :, None] > orders[:, None]).sum((1, 2))
    assert fits(inversions % 2, [1, 1])


def test_passes_sources_and_seeds_are_independent():
    sources, indices = Mixture([8, 8])[:160_000]
    first, second = (indices[sources == source].reshape(-1, 8) for source in (0, 1))
    for other in (second, np.roll(first, 1, 0), passes(8, 10_000, seed=1)):
        assert fits(first[:, 3] * 8 + other[:, 3], np.ones(64))
