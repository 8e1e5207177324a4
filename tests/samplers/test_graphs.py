import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import GraphSampler
from arraysample.kernels.cpu import pool
from tests.support.helpers import assert_same, fits, host, pair_law
from tests.support.sparse import csr, from_dense, nudged

# It is directed. 1 has a self loop, 2 has no edge back to 1, and 4 is a dead end.
EDGES = np.array([[0, 2, 1, 0, 0], [3, 1, 2, 4, 1], [1, 0, 0, 2, 0], [0, 5, 1, 0, 2], [0, 0, 0, 0, 0]])
BOTH = pytest.mark.parametrize("dense", [EDGES, EDGES > 0], ids=["weighted", "unweighted"])


def step_law(dense, previous, node, p, q):
    """The definition, in exact fractions. The last entry is the chance of -1."""
    masses = [Fraction(0)] * len(dense)
    for x, weight in enumerate(dense[node].astype(float) if node >= 0 else ()):
        divisor = 1 if previous is None else p if x == previous else 1 if dense[previous, x] else q
        masses[x] = Fraction(weight) / Fraction(divisor)
    total = sum(masses)
    return [float(mass / (total or 1)) for mass in masses] + [float(not total)]


def path_law(dense, start, length, p, q):
    """The chance of each path, with an axis for each step."""
    law = np.zeros((len(dense) + 1,) * length)
    paths = {(None, start): 1.0}
    for _ in range(length):
        paths = {
            (*path, x if x < len(dense) else -1): chance * share
            for path, chance in paths.items()
            for x, share in enumerate(step_law(dense, *path[-2:], p, q))
            if share
        }
    for path, chance in paths.items():
        law[path[2:]] = chance
    return law


def follows(walks, law):
    """`fits` for whole paths. Those too rare for Pearson's test are counted with the likeliest."""
    numbers, law = np.ravel_multi_index(host(walks)[:, 1:].T, law.shape, "wrap"), law.ravel().copy()
    rare, likeliest = (law > 0) & (law * len(numbers) < 5), law.argmax()
    law[likeliest] += law[rare].sum()
    law[rare] = 0
    return fits(np.where(rare[numbers], likeliest, numbers), law)


def test_neighbours_with_unsorted_repeated_and_zero_entries(device):
    adjacency = [0, 5, 6, 6, 8], [3, 0, 3, 1, 2, 2, 1, 0], [1, 2, 4, 0, 3, 0, 7, 7]
    drawn = host(GraphSampler(adjacency, device=device, seed=0).neighbours([0, 1, 2, 3, -1], 60_000))
    for draws, law in ((drawn[0], [2, 0, 3, 5]), (drawn[3], [1, 1, 0, 0])):
        assert fits(draws, law) and not fits(draws, nudged(law))
    assert (drawn[[1, 2, 4]] == -1).all()


def test_a_repeated_edge_without_values_counts_twice():
    draws = GraphSampler(csr([[1, 2, 1], [], []]), seed=0).neighbours(0, 60_000)
    assert fits(draws, [0, 2, 1]) and not fits(draws, nudged([0, 2, 1]))


@pytest.mark.parametrize("unit", [1, 5e-324, 1e307])
def test_rows_of_every_length_and_alignment(unit):
    dense = np.tril(np.random.default_rng(0).integers(1, 9, (26, 26)))
    draws = GraphSampler(from_dense(dense * unit), seed=0).neighbours(range(26), 20_000)
    for row, law in zip(draws[1:], dense[1:], strict=True):
        assert fits(row, law) and not fits(row, nudged(law, 1.3))


@BOTH
def test_neighbours_without_replacement(dense):
    graph = GraphSampler(from_dense(dense), seed=0)
    draws = graph.neighbours(1, (80_000, 6), replace=False)
    assert (np.sort(draws) == range(-1, 5)).all() and (draws[:, -1] == -1).all()
    assert fits(draws[:, :2] @ [5, 1], pair_law(dense[1]))
    assert not fits(draws[:, :2] @ [5, 1], pair_law(nudged(dense[1], 1.1)))


def test_every_order_of_unweighted_neighbours_is_as_likely():
    draws = GraphSampler(csr([[], range(5), [], [], []]), seed=0).neighbours(1, (100_000, 4), replace=False)
    law = np.zeros((5,) * 4)
    law[tuple(np.transpose(list(itertools.permutations(range(5), 4))))] = 1
    assert fits(draws @ [125, 25, 5, 1], law) and not fits(draws @ [125, 25, 5, 1], nudged(law, 1.5))


def test_a_second_order_step_by_hand(device):
    graph = GraphSampler(from_dense(EDGES), device=device, seed=0)
    walks = host(graph.walk(np.zeros(90_000, int), 2, p=0.25, q=4))
    # From 0 to 1: the edge to 0 leads back, 0 has edges to 1 and 2, and it has none to 3 and 4.
    draws, law = walks[walks[:, 1] == 1, 2], [3 * 4, 1, 2, 4 / 4, 1 / 4]
    assert fits(draws, law) and not fits(draws, nudged(law, 1.1))


@BOTH
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (4, 0.25), (0.1, 0.5), (3, 1), (1, 12), (0.02, 0.1)])
def test_whole_walks(dense, p, q):
    walks = GraphSampler(from_dense(dense), seed=0).walk(np.zeros(150_000, int), 4, p, q)
    assert follows(walks, path_law(dense, 0, 4, p, q))
    assert not follows(walks, path_law(dense, 0, 4, p * 1.15, q))
    assert not follows(walks, path_law(dense, 0, 4, p, q * 1.15))


@BOTH
@pytest.mark.parametrize(
    ("p", "q"), [*itertools.product([5e-324, 1e-9, 1, 1.7e308], [5e-324, 1e-9, 1e9, 1.7e308])]
)
def test_extreme_p_and_q(dense, p, q):
    walks = GraphSampler(from_dense(dense), seed=0).walk(np.ones(30_000, int), 3, p, q)
    law = path_law(dense, 1, 3, p, q)
    assert follows(walks, law) and not follows(walks, nudged(law, 1.15))


@pytest.mark.parametrize(
    ("back", "near", "far"), [(1e-300, 1, 1e300), (1e300, 1, 1e-300), (2.0**-1070, 1, 1)]
)
def test_extreme_weights_that_p_and_q_make_up_for(back, near, far):
    dense = [[0, 1, 1e-30, 0], [back, 0, 2 * near, 3 * far], [0] * 4, [0] * 4]
    draws = GraphSampler(from_dense(dense), seed=0).walk(np.zeros(60_000, int), 2, back, far)[:, 2]
    assert fits(draws, [1, 0, 2, 3]) and not fits(draws, nudged([1, 0, 2, 3]))


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("p", "q"), [(0.05, 3), (1e6, 1e6), (2, 1e-3)])
def test_long_rows(weighted, p, q):
    rng = np.random.default_rng(0)
    dense = (rng.random((70, 70)) < rng.uniform(0.05, 0.9, (70, 1))) * rng.integers(
        1, 2 + 3 * weighted, (70, 70)
    )
    walks = GraphSampler(from_dense(dense), seed=0).walk(np.zeros(100_000, int), 2, p, q)
    assert follows(walks, path_law(dense, 0, 2, p, q))


@given(
    st.lists(st.lists(st.integers(0, 11), max_size=20), min_size=12, max_size=12),
    st.booleans(),
    st.floats(0.01, 99),
)
def test_results_follow_edges_and_chain(lists, repeats, bias):
    lists = lists if repeats else [sorted(set(row)) for row in lists]
    graph, nodes = GraphSampler(csr(lists), seed=0), np.arange(-1, 12)
    onward = [set(row) or {-1} for row in [*lists, []]]
    for walks in (graph.walk(nodes, 9), graph.walk(nodes, 9, bias, 1 / bias)):
        assert_same(walks[:, 0], nodes)
        assert all(b in onward[a] for walk in walks for a, b in itertools.pairwise(walk))
    hop = graph.neighbours(nodes, 2).ravel()
    for node, drawn in zip(hop, graph.neighbours(hop, 13, replace=False).tolist(), strict=True):
        count = len(onward[node] - {-1})
        assert set(drawn[:count]) == onward[node] - {-1} and drawn[count:] == [-1] * (13 - count)


@BOTH
def test_shapes(device, dense):
    graph = GraphSampler(from_dense(dense), device=device)
    for nodes in (1, [], [[0, -1]] * 3):
        for size, replace in itertools.product([(), (0,), (0, 3), (2, 7)], [True, False]):
            drawn = graph.neighbours(nodes, size, replace)
            assert (drawn.shape, drawn.dtype) == (np.shape(nodes) + size, np.int64)
        for length, p in itertools.product([0, 1, np.int8(127)], [1, np.float32(2)]):
            assert graph.walk(nodes, length, p).shape == (*np.shape(nodes), int(length) + 1)
    assert len(graph) == 5


@pytest.mark.parametrize("size", [0, 3])
def test_a_graph_without_edges(device, size):
    graph = GraphSampler(([0] * (size + 1), [], []), device=device)
    last = [size - 1]
    assert graph.walk(last, 2, q=2).tolist() == [[size - 1, -1, -1]]
    assert graph.neighbours(last, 1).tolist() == graph.neighbours(last, 1, False).tolist() == [[-1]]


@pytest.mark.parametrize("q", [1, 4])
def test_split_calls_give_the_same_walks(q):
    first, second = (GraphSampler(from_dense(EDGES), seed=3) for _ in range(2))
    starts = np.arange(700) % 4
    parts = [first.walk(starts[:77], 5, 1, q), first.walk(starts[77:], 5, 1, q)]
    assert_same(np.concatenate(parts), second.walk(starts, 5, 1, q))


@pytest.mark.parametrize(("count", "length"), [(pool.PARALLEL // 5 + 1, 9), (2, pool.PARALLEL)])
def test_threads_do_not_change_the_walks(count, length, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    shared, alone = (GraphSampler(from_dense(EDGES[:4, :4]), seed=0) for _ in range(2))
    starts = np.arange(count) % 4
    with pytest.raises(IndexError, match="is 4"):
        shared.walk(np.append(starts, 4), length)
    walks = shared.walk(starts, length, 2, 2)
    monkeypatch.setattr(pool, "PARALLEL", 2**62)
    assert_same([walks, shared.state_dict()], [alone.walk(starts, length, 2, 2), alone.state_dict()])


REFUSED = [
    (lambda g: g.neighbours([0, 5], 1), IndexError, r"nodes\[1\] is 5; nodes must be from -1 to 4"),
    (lambda g: g.neighbours([-2], 1, False), IndexError, r"nodes\[0\] is -2"),
    (lambda g: g.neighbours([True], 1), TypeError, "nodes must be integers"),
    (lambda g: g.neighbours([0], 1, 0.5), TypeError, "replace is 0.5"),
    (lambda g: g.walk([2**63 - 1], 3), IndexError, r"starts\[0\] is 9223372036854775807"),
    (lambda g: g.walk([0], -1), ValueError, "length is -1"),
    (lambda g: g.walk([0], 2.0), TypeError, "length is 2.0"),
    (lambda g: g.walk([0], 2, p=0), ValueError, "p is 0; it must be a finite number above 0"),
    (lambda g: g.walk([0], 2, q=-1), ValueError, "q is -1; it must be a finite number above 0"),
    (lambda g: g.walk([0], 2, q=np.inf), ValueError, "q is inf"),
    (lambda g: g.walk([0], 2, p=np.nan), ValueError, "p is nan"),
    (lambda g: g.walk([0], 2, p="1"), TypeError, "p is '1'"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED)
def test_a_refused_call_changes_nothing(device, call, error, message):
    graph = GraphSampler(from_dense(EDGES), device=device)
    before = graph.state_dict()
    with pytest.raises(error, match=message):
        call(graph)
    assert_same(graph.state_dict(), before)


@pytest.mark.parametrize(("period", "limit"), [(None, 4.5), (1, 4.5), (7, 16)])
def test_bytes_an_edge(period, limit):
    edges = np.arange(100_000)
    adjacency = edges[:5001] * 20, edges % 5000, *([1.0 + edges % period] if period else [])

    def used():
        graph = GraphSampler(adjacency)
        graph.walk(0, 3, 2, 2), graph.neighbours(0, 3, replace=False)
        return graph

    used()  # Compiling allocates too.
    tracemalloc.start()
    try:
        graph = used()
        assert 4 < tracemalloc.get_traced_memory()[0] / len(edges) < limit, graph
    finally:
        tracemalloc.stop()
