"""`sample()` with no size, and the samplers as arguments of users' compiled functions."""

import gc
import math
import sys
import weakref

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

from arraysample import AliasSampler, SumTree
from arraysample._samplers import in_numba
from tests.support.helpers import assert_same, host, run_python

WEIGHTS = np.random.default_rng(0).random(700) ** 8 * (np.arange(700) % 3 > 0)
BUILDERS = pytest.mark.parametrize("build", [SumTree.from_weights, AliasSampler])


@numba.njit(nogil=True)
def draws(sampler, out):
    for j in range(len(out)):
        out[j] = sampler.sample()
    return sampler


@numba.njit(fastmath=True)
def put(tree, index, value):
    tree[index] = value


@numba.njit
def get(tree, index):
    return tree[index], tree.total, len(tree)


@numba.njit
def search(tree, prefix_sum):
    return tree.search(prefix_sum)


@BUILDERS
def test_single_draws_continue_the_stream(device, build):
    sampler = build(WEIGHTS, device=device, seed=0)
    singles = [sampler.sample() for _ in range(9)]
    assert {type(item) for item in singles} == {int}
    assert singles + host(sampler.sample(3)).tolist() == build(WEIGHTS, seed=0).sample(12).tolist()


def test_a_single_draw_from_nothing_changes_nothing(device):
    tree = SumTree(9, device=device, seed=0)
    with pytest.raises(ValueError, match="nothing to draw"):
        tree.sample()
    assert tree.state_dict()["counter"] == 0
    assert AliasSampler([1, 1e9], device=device).sample(exclude=[1]) == 0


@BUILDERS
def test_compiled_draws_share_the_stream(build):
    sampler, out = build(WEIGHTS, seed=0), np.empty(500, np.int64)
    references = sys.getrefcount(sampler)
    assert draws(sampler, out) is sampler
    assert sys.getrefcount(sampler) == references
    assert_same(np.append(out, sampler.sample(5)), build(WEIGHTS, seed=0).sample(505))


@pytest.mark.parametrize("capacity", [1, 8, 9, 65, 700, 5000])
def test_compiled_writes_and_searches_equal_pythons_to_the_bit(capacity):
    rng, tree, expected = np.random.default_rng(0), SumTree(capacity), SumTree(capacity)
    for index, value in zip(rng.integers(0, capacity, 200), [*WEIGHTS[:199], 1.0], strict=True):
        put(tree, index, value)
        expected[[index, index]] = value  # Two, so that this takes the way of a batch.
        assert get(tree, index) == (value, expected.total, capacity)
    assert_same(tree._state.nodes.values, expected._state.nodes.values)
    assert tree.count_nonzero == expected.count_nonzero
    sums = np.minimum(np.append(np.cumsum(tree[:])[:80], rng.random(80) * tree.total * 1.1), tree.total)
    assert [search(tree, target) for target in sums] == expected.search(sums).tolist()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *((put, (index, 1.0)) for index in (-1, 3, 2**62)),
        *((put, (0, value)) for value in (-1.0, math.nan, math.inf, 1e308)),
        *((get, (index,)) for index in (-1, 3)),
        *((search, (target,)) for target in (-1.0, 6.5, math.nan)),
    ],
)
def test_compiled_code_raises_what_python_raises(function, arguments):
    tree = SumTree.from_weights([1, 2, 3])
    with pytest.raises((IndexError, ValueError)) as expected:
        function.py_func(tree, *arguments)
    with pytest.raises(expected.type) as raised:
        function(tree, *arguments)
    try:
        raise KeyError
    except KeyError:  # Python builds the exception by another way while it handles one.
        with pytest.raises(expected.type) as nested:
            function(tree, *arguments)
    for error in (raised.value, nested.value):
        assert (type(error), str(error)) == (expected.type, str(expected.value))
    assert tree[:].tolist() == [1, 2, 3]


def test_an_empty_tree_and_arguments_of_the_wrong_type():
    tree = SumTree(3)
    for call in (lambda: draws(tree, np.empty(1, np.int64)), lambda: search(tree, 0.0)):
        with pytest.raises(ValueError, match="nothing to draw"):
            call()
    assert tree.state_dict()["counter"] == 0
    with pytest.raises(TypingError, match="pass one integer"):
        get(tree, 1.0)
    with pytest.raises(TypingError, match="Pass it as an argument"):
        numba.njit(lambda: tree.total)()


@pytest.mark.needs("cupy")
def test_an_object_on_a_gpu_is_refused(cuda):
    with pytest.raises(TypeError, match=r'is on cuda:0.*to\("cpu"\)'):
        get(SumTree(3, device=cuda), 0)


def test_loading_a_state_under_compiled_code_is_safe():
    @numba.njit
    def totals(tree):
        while True:
            yield tree.total

    tree = SumTree.from_weights(np.ones(10**5))
    running, old = totals(tree), weakref.ref(tree._state.nodes.values)
    tree.load_state_dict(SumTree.from_weights([2]).state_dict())
    assert old() is not None and (next(running), get(tree, 0)) == (10**5, (2, 2, 1))
    with pytest.raises(IndexError):
        put(tree, 1, 1.0)


def test_threads_take_counters_of_their_own():
    """In a process of its own, since Numba's threads do not survive a later test's fork."""
    script = """
import numba, numpy as np
from arraysample import AliasSampler, SumTree

@numba.njit(parallel=True)
def draws(table, tree, out):
    for j in numba.prange(len(out)):
        out[j, 0], out[j, 1] = table.sample(), tree.sample()

def samplers():
    return AliasSampler(np.ones(10**4), seed=0), SumTree.from_weights(np.ones(10**4), seed=0)

shared, out = samplers(), np.empty((2 * 10**6, 2), np.int64)
draws(*shared, out)
for drawn, used, fresh in zip(out.T, shared, samplers()):
    print((np.bincount(drawn) == np.bincount(fresh.sample(len(out)))).all(), used.sample() == fresh.sample())
"""
    assert run_python("-c", script, NUMBA_NUM_THREADS="4").split() == ["True"] * 4


@numba.njit
def put_and_catch(trees):
    try:
        put(trees[0], 0, -1.0)
    except Exception:
        return trees[0]


@numba.njit
def draw_and_raise(sampler):
    raise KeyError(draws(sampler, np.empty(1, np.int64)).sample())


@pytest.mark.parametrize(
    ("build", "call"),
    [
        (SumTree.from_weights, lambda tree: put(tree, 0, -1.0)),
        (SumTree.from_weights, lambda tree: get(tree, 9)),
        (SumTree.from_weights, lambda tree: {}[put_and_catch((tree,)) is tree]),
        (AliasSampler, draw_and_raise),
    ],
)
def test_an_exception_leaks_no_object(build, call):
    sampler = build([1, 2])
    with pytest.raises((ValueError, LookupError)):
        call(sampler)
    alive = weakref.ref(sampler)
    del sampler
    gc.collect()
    assert alive() is None


def test_a_jitclass_keeps_an_object_alive_for_as_long_as_it_lives():
    @numba.experimental.jitclass([("tree", numba.typeof(SumTree(1)))])
    class Holder:
        def __init__(self, tree):
            self.tree = tree

    tree = SumTree.from_weights([1, 2])
    holder, alive = Holder(tree), weakref.ref(tree)
    del tree
    assert holder.tree is alive() and get(holder.tree, 1) == (2, 3, 2)
    del holder
    gc.collect()
    assert alive() is None


def test_a_users_cache_serves_only_the_same_sources(tmp_path):
    (tmp_path / "user.py").write_text("""
import sys, numba, arraysample._samplers.in_numba
arraysample._samplers.in_numba._TREE.name += sys.argv[1]

@numba.njit(cache=True)
def first(tree):
    return tree[0]

print(first(arraysample.SumTree(1)), sum(first.stats.cache_hits.values()))
""")
    runs = [run_python(tmp_path / "user.py", suffix).split() for suffix in ("", "", "changed")]
    assert runs == [["0.0", "0"], ["0.0", "1"], ["0.0", "0"]]
    assert in_numba._VERSION in numba.typeof(SumTree(1)).name
