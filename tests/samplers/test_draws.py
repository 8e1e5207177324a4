"""What holds for every way of drawing with replacement, and what is particular to fixed weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import AliasSampler, RowSampler, SumTree, choice
from tests.support.helpers import assert_same, fits, host, pair_law, refused


def one_row(weights, **options):
    return RowSampler([0, len(weights)], weights, **options)


WAYS = {
    "tree": lambda weights, n, **options: SumTree.from_weights(weights, **options).sample(n),
    "alias": lambda weights, n, **options: AliasSampler(weights, **options).sample(n),
    "rows": lambda weights, n, **options: one_row(weights, **options).sample([0], n),
    "choice": lambda weights, n, **options: choice(weights, n, **options),
    "choice by row": lambda weights, n, **options: choice(np.asarray(weights)[None], n, **options),
}
every_way = pytest.mark.parametrize("draw", WAYS.values(), ids=WAYS)


@every_way
@pytest.mark.parametrize(
    ("weights", "law"),
    [
        (np.arange(20) % 7, np.arange(20) % 7),
        ([1e-50, 3e-50], [1, 3]),
        (np.array([1e38, 3e38], np.float32), [1, 3]),
        ([5e-324, 0, 1e-323], [1, 0, 2]),
        ([7], [1]),
    ],
)
def test_draws_follow_the_weights(device, draw, weights, law):
    assert fits(draw(weights, 100_000 if device == "cpu" else 10_000, device=device, seed=0), law)


@pytest.mark.parametrize("way", ["alias", "rows", "choice", "choice by row"])
def test_fixed_weights_may_overflow_their_sum(device, way):
    assert fits(WAYS[way]([0.5e308, 1.5e308, 0], 10_000, device=device, seed=0), [1, 3, 0])
    assert fits(WAYS[way]([0.5e308, 1.5e308, 0], 1, device=device, seed=0), [1, 3, 0])


@every_way
def test_more_float32_weights_than_float32_can_count(draw):
    weights = np.ones(2**24 + 1, np.float32)
    weights[: 2**23] = 2
    assert fits((draw(weights, 200_000, seed=0) >= 2**23).astype(int), [2, 1])


@every_way
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_bad_weights_are_named(device, draw, bad):
    with pytest.raises(ValueError, match=r"weights\[(0, )?2\] is"):
        draw([1, 2, bad], 1, device=device)


def table_law(sampler):
    """The exact law of an alias table, read from its entries."""
    table = host(sampler._state.table)
    own, aliases = (table >> np.uint64(32)) / 2**32, (table & np.uint64(2**32 - 1)).astype(int)
    return (own + np.bincount(aliases, 1 - own, len(table))) / len(table)


@given(
    st.lists(st.just(0.0) | st.floats(0, 1e300) | st.floats(0.9, 1.1), min_size=1, max_size=200).filter(any)
)
def test_an_alias_table_is_close_in_total_variation(weights):
    weights = np.array(weights)
    law, scaled = table_law(AliasSampler(weights)), weights / weights.max()
    assert np.abs(law - scaled / scaled.sum()).sum() / 2 < 2**-30
    assert not law[weights == 0].any()


@pytest.mark.parametrize(
    "weights", [np.r_[0, np.ones(99_998), 100_000], 1 / np.arange(1, 10**6), np.r_[np.full(10**6, 0.1), 0]]
)
def test_large_alias_tables(weights):
    sampler = AliasSampler(weights)
    law = table_law(sampler)
    assert np.abs(law - weights / weights.sum()).sum() / 2 < 2**-30
    assert not law[weights == 0].any()
    np.testing.assert_allclose(sampler.probabilities(np.arange(len(sampler))), weights / weights.sum(), 1e-14)


@pytest.mark.parametrize("weights", [[], [0, 0], [[1, 2]], 3.0])
def test_an_alias_sampler_needs_a_vector_with_mass(device, weights):
    with pytest.raises(ValueError, match="weights"):
        AliasSampler(weights, device=device)


def test_weights_are_copied(device):
    weights, offsets = np.array([0.0, 1.0]), np.array([0, 2])
    alias, rows = AliasSampler(weights, device=device), RowSampler(offsets, weights, device=device)
    weights[:], offsets[:] = [1, 0], 0
    assert host(alias.probabilities([0, 1])).tolist() == [0, 1]
    assert host(rows.sample([0], 1, replace=False)).tolist() == [[1]]


@pytest.mark.parametrize(
    ("weights", "excluded"),
    [
        ([1, 2, 3, 0, 4, 5], [1, -1, 1]),
        ([30, 1, 2, 3], [0]),  # Rejection and the tree both have their share.
        ([1e300, 1e-300, 3e-300, 1e200], [3, 0]),
        (np.arange(300.0), list(range(290))),
        ([1, 2], []),
    ],
)
def test_exclusion_renormalises(device, weights, excluded):
    rows = 1000 if device == "cpu" else 100
    exclude = np.tile(np.array(excluded, int), (rows, 1))
    draws = AliasSampler(weights, device=device, seed=0).sample((rows, 50), exclude=exclude)
    assert fits(draws, np.where(np.isin(np.arange(len(weights)), excluded), 0, weights))


def test_each_row_has_its_own_exclusions(device):
    exclude = np.array([[[0, 1], [1, 2]], [[2, 0], [0, 1]]])
    draws = host(AliasSampler([1, 1e9, 1], device=device).sample((2, 2, 5), exclude=exclude))
    assert np.all(draws == np.array([[2, 0], [1, 2]])[..., None])


def test_bad_exclusions(device):
    sampler = AliasSampler([1, 0, 1], device=device, seed=0)
    before = sampler.state_dict()
    for exclude, error in (([[0], [3]], IndexError), ([[0], [-2]], IndexError), ([0, 1], ValueError)):
        with pytest.raises(error, match="exclude"):
            sampler.sample((2, 3), exclude=exclude)
    with pytest.raises(ValueError, match=r"exclude\[1\] lists every item"):
        sampler.sample((2, 3), exclude=[[0, -1], [2, 0]])
    assert_same(sampler.state_dict(), before)
    assert sampler.sample(0, exclude=[0, 2]).shape == (0,)


graphs = st.lists(
    st.lists(st.sampled_from([0, 0, 1e-200, 1, 3, 1e200]), max_size=12) | st.just([1.0] * 150),
    min_size=1,
    max_size=12,
)


@given(graphs, st.integers(1, 14), st.booleans())
def test_rows_give_their_own_edges_until_used_up(device, graph, size, replace):
    offsets, weights = np.cumsum([0, *map(len, graph)]), np.concatenate(graph)
    rows = np.arange(len(graph))[::-1].repeat(2)
    drawn = host(RowSampler(offsets, weights, device=device, seed=0).sample(rows, size, replace))
    assert drawn.shape == (len(rows), size)
    for row, positions in zip(rows, drawn.tolist(), strict=True):
        edges = set(offsets[row] + np.flatnonzero(graph[row]))
        real = size * bool(edges) if replace else min(size, len(edges))
        assert set(positions[:real]) <= edges
        assert positions[real:] == [-1] * (size - real)
        assert replace or len(set(positions[:real])) == real


def test_rows_follow_their_laws_between_heavy_neighbours(device):
    weights = np.array([5, 0, 1, 2, 0.5, 0, 0, 0, 0, 3])
    sampler = RowSampler(
        [0, 59, 69, 99], np.r_[np.full(59, 1e30), weights, np.full(30, 1e30)], device=device, seed=0
    )
    count = 30_000 if device == "cpu" else 3000
    assert fits(host(sampler.sample(np.ones(count, int), 2)) - 59, weights)
    pairs = host(sampler.sample([1], (count, 2), replace=False))[0] - 59
    assert fits(pairs[:, 0] * 10 + pairs[:, 1], pair_law(weights))


@pytest.mark.parametrize("offsets", [[1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [], [[0, 3]]])
def test_bad_offsets(device, offsets):
    with pytest.raises(ValueError, match="offsets"):
        RowSampler(offsets, [1, 1, 1], device=device)


@pytest.mark.parametrize("replace", [True, False])
def test_bad_rows(device, replace):
    sampler = RowSampler([0, 1, 2], [1, 1], device=device)
    for rows in ([2], [-1]):
        with refused(sampler, IndexError, "rows"):
            sampler.sample(rows, 1, replace)
    assert sampler.sample([], 3, replace).shape == (0, 3)


def test_choice_without_replacement_follows_the_law_of_pairs(device):
    weights, count = np.array([4, 0, 1, 2.5, 1]), 20_000 if device == "cpu" else 1500
    for given_weights, size in ((weights, (count, 2)), (np.tile(weights, (count, 1)), 2)):
        pairs = host(choice(given_weights, size, replace=False, seed=0, device=device))
        assert fits(pairs[:, 0] * 5 + pairs[:, 1], pair_law(weights))


def test_choice_by_row(device):
    weights = [[1e-200, 3e-200, 0], [0, 1e200, 1e200]]
    drawn = host(choice(weights, 5000, seed=0, device=device))
    assert fits(drawn[0], [1, 3, 0]) and fits(drawn[1], [0, 1, 1])
    assert choice(weights, (4, 2), replace=False, device=device).shape == (2, 4, 2)
    assert choice(np.zeros((0, 3)), 2, device=device).shape == (0, 2)
    assert choice([0, 0], 0, device=device).shape == (0,)


@pytest.mark.parametrize(
    ("weights", "size", "replace", "message"),
    [
        ([1, 0, 0, 0], 3, False, "weights has 1"),
        ([0, 0], 1, True, "above 0"),
        ([0, 0], 9, True, "above 0"),
        ([], 1, True, "above 0"),
        ([[1, 1], [0, 1]], 2, False, r"weights\[1\] has 1"),
        ([[1, 1], [0, 0]], 2, True, r"weights\[1\] has 0"),
        (np.ones((1, 1, 1)), 1, True, "shape"),
    ],
)
def test_choice_with_too_few_weights(device, weights, size, replace, message):
    with pytest.raises(ValueError, match=message):
        choice(weights, size, replace, device=device)


def test_the_largest_integer_is_no_exclusion(device):
    sampler = AliasSampler([1, 1], device=device)
    with refused(sampler, IndexError, "9223372036854775807"):
        sampler.sample(2, exclude=sampler._backend.put(np.array([2**63 - 1])))


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_choice_in_rows_follows_the_running_sums(dtype, replace):
    """Whole weights make every sum exact, so a one-row tree with the same stream must agree."""
    rng = np.random.default_rng(0)
    for rows, items in [(70, 3), (9, 8), (40, 13), (5, 64), (30, 65), (9, 511), (3, 4097), (3, 32_000)]:
        weights = (rng.integers(1, 9, (rows, items)) * (rng.random((rows, items)) < 0.7)).astype(dtype)
        weights[:, [0, items // 2, -1]] = items // 8 + 1
        drawn = choice(weights, (2, 3), replace, seed=1)
        for row in range(rows):
            tree = SumTree.from_weights(weights[row], seed=1)
            tree.sample(row * 6)
            for line in drawn[row]:
                tree[:] = weights[row]
                for item in line:
                    assert item == tree.sample()
                    tree[item] = weights[row, item] * replace


def test_choice_in_rows_scales_huge_weights_and_names_a_bad_one_first():
    assert choice([[0, 1, 0], [0, 0, 1e308]], 2).tolist() == [[1, 1], [2, 2]]
    with pytest.raises(ValueError, match=r"weights\[1, 0\] is nan"):
        choice(np.float32([[0, 0], [np.nan, 1]]), 1)
    with pytest.raises(ValueError, match=r"weights\[1\] has 1 weights above 0, but the draw needs 2"):
        choice(np.float32([[1, 1], [0, 1]]), 2, replace=False)
