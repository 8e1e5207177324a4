"""The structure and the law of sampled subgraphs."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import SubgraphSampler
from tests.support.helpers import assert_same, fits, host, pair_law

EDGES = [[1, 2, 3, 3, 0, 4], [0, 0, 0, 1, 2, 3]]


def check_structure(sub, edges, weights, seeds, fanouts, replace):
    """Follow the drawn edges in plain Python, and hold everything else to what they imply."""
    ids, nodes, frontier, drawn = host(sub.edge_ids).tolist(), list(seeds), list(seeds), 0
    nodes_per_hop, edges_per_hop = [len(seeds)], []
    for fanout in fanouts:
        before, reached = drawn, []
        for node in frontier:
            entering = [edge for edge, (_, target) in enumerate(edges) if target == node and weights[edge]]
            count = fanout * bool(entering) if replace else min(fanout, len(entering))
            count = len(entering) if fanout == -1 else count
            own, drawn = ids[drawn : drawn + count], drawn + count
            assert set(own) <= set(entering) and (len(set(own)) == count or (replace and fanout != -1))
            reached += [edges[edge][0] for edge in own]
        frontier = [node for node in dict.fromkeys(reached) if node not in nodes]
        nodes += frontier
        nodes_per_hop.append(len(frontier))
        edges_per_hop.append(drawn - before)
    places = [[nodes.index(edges[edge][end]) for edge in ids] for end in (0, 1)]
    assert drawn == len(ids)
    arrays = (np.array(values, np.int64) for values in (nodes, places, ids))
    assert_same(tuple(sub), (*arrays, nodes_per_hop, edges_per_hop))


NODE = st.integers(0, 11)


@given(
    st.lists(st.tuples(NODE, NODE, st.sampled_from([0, 1, 1, 5e-324, 3.5, 1e308])), max_size=90),
    st.booleans(),
    st.lists(NODE, unique=True, max_size=4),
    st.lists(st.integers(-1, 4), max_size=4),
)
def test_against_plain_python(device, triples, weighted, seeds, fanouts):
    edges, weights = [triple[:2] for triple in triples], [triple[2] if weighted else 1 for triple in triples]
    edge_index = np.array(edges, np.int64).reshape(-1, 2).T
    sampler = SubgraphSampler(edge_index, 12, weights if weighted else None, device=device, seed=0)
    for replace in (False, True):
        check_structure(sampler.sample(seeds, fanouts, replace), edges, weights, seeds, fanouts, replace)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("fanouts", [[64, 65], [90, 3], [10**30], [2, 2, 2, -1]])
def test_large_fanouts(weighted, fanouts):
    rng = np.random.default_rng(0)
    edges, weights = (rng.random((1500, 2)) ** [1, 4] * 150).astype(int), 1 + rng.random(1500)
    sub = SubgraphSampler(edges.T, weights=weights if weighted else None, seed=0).sample([0, 7], fanouts)
    check_structure(sub, edges.tolist(), weights, [0, 7], fanouts, False)


def draws_from_stars(degree, fanout, replace=False, weights=None, stars=20_000):
    """Every seed has `degree` parallel edges. Return which of them it drew."""
    targets = np.tile(np.arange(stars), degree)
    weights = None if weights is None else np.repeat(weights, stars)
    sampler = SubgraphSampler([targets * 0, targets], weights=weights, seed=0)
    return sampler.sample(range(stars), [fanout], replace).edge_ids.reshape(stars, fanout) // stars


@pytest.mark.parametrize(("degree", "fanout"), [(2, 1), (5, 2), (7, 4), (6, 5)])
def test_every_set_of_edges_is_as_likely(degree, fanout):
    codes = (1 << draws_from_stars(degree, fanout)).sum(1)
    law = np.bincount(
        [sum(1 << edge for edge in edges) for edges in itertools.combinations(range(degree), fanout)]
    )
    assert fits(codes, law)
    assert not fits(codes, law * np.where(np.arange(len(law)) & 1, 1.2, 1))
    assert fits(codes[1:] * len(law) + codes[:-1], np.outer(law, law))


@pytest.mark.parametrize("fanout", [64, 65])
def test_large_sets_of_edges_are_even(fanout):
    """The one edge that is left out is uniform, on both sides of the change of method."""
    left_out = sum(range(fanout + 1)) - draws_from_stars(fanout + 1, fanout, stars=6000).sum(1)
    assert fits(left_out, np.ones(fanout + 1))


@pytest.mark.parametrize("weights", [None, [1, 0, 2, 8, 0.5, 3, 1, 1, 4, 2]])
def test_draws_with_replacement_are_independent(weights):
    drawn, law = draws_from_stars(10, 3, True, weights), np.ones(10) if weights is None else weights
    for first, second in ((drawn[:, 0], drawn[:, 1]), (drawn[1:, 0], drawn[:-1, 2])):
        assert fits(first * 10 + second, np.outer(law, law))
        assert not fits(first * 10 + second, pair_law(law))


def test_weighted_draws_without_replacement_are_successive():
    weights = [1, 0, 2, 8, 0.5, 3, 1, 1, 4, 2]
    codes = draws_from_stars(10, 2, False, weights) @ [10, 1]
    assert fits(codes, pair_law(weights))
    assert not fits(codes, np.outer(weights, weights) * (1 - np.eye(10)))


def test_hops_and_calls_are_independent():
    sampler = SubgraphSampler([[1, 1, 1, 2, 2, 2], [0, 0, 0, 1, 1, 1]], seed=0)
    drawn = np.array([sampler.sample([0], [1, 1]).edge_ids % 3 for _ in range(2000)])
    assert fits(drawn[1:, 0] * 9 + drawn[1:, 1] * 3 + drawn[:-1, 1], np.ones(27))


def test_any_form_of_input_gives_the_same(device):
    expected = SubgraphSampler(EDGES, seed=0).sample([0, 3], [2, 1])
    for edges, seeds, fanouts in (
        (np.array(EDGES, np.uint8).T.copy().T, np.array([0, 9, 3], ">i2")[::2], np.int8([2, 1])),
        (tuple(map(np.array, EDGES)), range(0, 4, 3), (np.int64(2), 1)),
    ):
        assert_same(SubgraphSampler(edges, device=device, seed=0).sample(seeds, fanouts), expected)


def test_nothing_is_shared_with_the_caller():
    edges, weights, seeds = np.array(EDGES), np.arange(6.0) + 1, np.array([0])
    sampler = SubgraphSampler(edges, weights=weights, seed=0)
    assert edges.tolist() == EDGES
    edges[:] = weights[:] = sampler.sample(seeds, []).nodes[:] = 4
    assert_same(
        sampler.sample(seeds, [2, 2]), SubgraphSampler(EDGES, 5, range(1, 7), seed=0).sample(0, [2, 2])
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((EDGES, 4), ValueError, r"edge_index\[0, 5\] is 4, which is out of range"),
        (([[0], [-1]],), ValueError, r"edge_index\[1, 0\] is -1"),
        (([[0], [2**31 - 1]],), ValueError, r"edge_index\[1, 0\]"),
        ((np.transpose(EDGES),), ValueError, r"shape \(6, 2\).*Transpose"),
        ((np.broadcast_to(0, (2, 10**12)),), ValueError, "at most"),
        (([[0.0], [1.0]],), TypeError, "edge_index must be integers"),
        (({"cites": EDGES},), TypeError, "heterogeneous"),
        ((EDGES, -1), ValueError, "num_nodes is -1"),
        ((EDGES, 5, [1]), ValueError, "1 weights for 6 edges"),
        *(((EDGES, 5, [1, 1, bad, 1, 1, 1]), ValueError, r"weights\[2\]") for bad in (-1, np.nan, np.inf)),
    ],
)
def test_a_bad_graph(arguments, error, message):
    with pytest.raises(error, match=message):
        SubgraphSampler(*arguments)


def test_a_bad_call_changes_nothing(device):
    sampler, twin = (SubgraphSampler(EDGES, device=device, seed=0) for _ in range(2))
    for arguments, error, message in (
        (([0, 5], [1]), IndexError, r"seeds\[1\] is 5"),
        (([-1], [1]), IndexError, r"seeds\[0\] is -1"),
        (([3, 0, 3], [1]), ValueError, "node 3 repeated"),
        (([[0]], [1]), ValueError, "1-D"),
        (([True], [1]), TypeError, "positions where it is true"),
        (([0], 2), TypeError, "pass a list"),
        (([0], {"cites": [1]}), TypeError, "heterogeneous"),
        (([0], [1, -2]), ValueError, r"fanouts\[1\] is -2"),
        (([0], [1.5]), TypeError, r"fanouts\[0\]"),
        (([0], [1], "no"), TypeError, "replace"),
        (([0], [2, 10**30], True), ValueError, "Lower the fanouts"),
    ):
        with pytest.raises(error, match=message):
            sampler.sample(*arguments)
        assert_same(sampler.sample([1, 0], [2, 2]), twin.sample([1, 0], [2, 2]))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_call_allocates_for_the_subgraph_alone(weighted):
    edges = np.stack([np.arange(300_000), np.zeros(300_000, np.int64)])
    sampler = SubgraphSampler(edges, weights=edges[0] + 1 if weighted else None)
    sampler.sample([0], [1])
    tracemalloc.start()
    try:
        assert sampler.sample([0], [15, 15]).edges_per_hop == [15, 0]
        assert tracemalloc.get_traced_memory()[1] < 50_000
    finally:
        tracemalloc.stop()
