"""No object keeps an array that its caller can write to, whether it came in or went out."""

import contextlib
import copy
import pickle

import numpy as np
import pytest

import arraysample
from arraysample import Bins, GraphSampler, NegativeSampler, Packer, Sequences, TrajectoryBuffer, compat
from arraysample._arrays.host import aligned_empty
from arraysample._nesting.containers import map_leaves
from tests.objects import KINDS, build, future
from tests.support.helpers import assert_same

DIALOGS = [[[1, 2], []], [[3]]]


def scribble(value):
    def write(leaf):
        if getattr(leaf, "ndim", 0) and hasattr(leaf, "__setitem__"):
            with contextlib.suppress(ValueError):  # It is read-only.
                leaf[...] = leaf == 0

    map_leaves(write, value, "value")


def arrays_of(obj):
    names = (name for name in dir(obj) if not name.startswith("_"))
    return {name: value for name in names if hasattr(value := getattr(obj, name), "shape")}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sequences([2, 0, 1]),
        lambda: Bins([2, 0, 1], 4),
        lambda: compat.WalkerAlias([1, 2]),
        pytest.param(lambda: compat.Packer(DIALOGS), marks=pytest.mark.needs("torch")),
        pytest.param(lambda: compat.SumTree_tn(3, "cpu"), marks=pytest.mark.needs("torch")),
    ],
)
def test_attributes(make):
    obj, expected = make(), arrays_of(make())
    assert expected
    for _ in range(2):
        scribble(arrays_of(obj))
        stored = pickle.loads(pickle.dumps(obj))
        assert_same(arrays_of(obj), expected)
        assert_same(arrays_of(stored), expected)
        obj = stored


@pytest.mark.needs("torch")
def test_the_leaves_of_a_compat_tree_follow_update_alone():
    import torch

    for mode in (False, True):
        with torch.inference_mode(mode):
            tree = compat.SumTree_tn(3, "cpu")
            tree.leaves[0] = 5
            tree.update([1], [2.0])
            assert tree.leaves.tolist() == [0, 2, 0] and tree.leaves is tree.leaves


@pytest.mark.parametrize("kind", KINDS)
def test_results_and_states(kind):
    obj, twin = build(kind), build(kind)
    state = obj.state_dict()
    obj.load_state_dict(state)
    scribble([state, obj.state_dict(), arrays_of(obj), obj[:] if hasattr(obj, "__getitem__") else None])
    for _ in range(2):
        assert_same(results := future(obj), future(twin))
        scribble(results)


def stepped(offsets):
    buffer = TrajectoryBuffer(8, windows={"x": offsets}, seed=0)
    return buffer, lambda: [buffer.add({"x": [step]}, [False], final={"x": [step + 1]}) for step in range(6)]


MATRIX = np.array([0, 1, 3]), np.array([1, 0, 1]), np.array([1.0, 2, 3])
WEIGHTS = np.array([1.0, 2, 3])


@pytest.mark.parametrize(
    ("make", "arguments", "use"),
    [
        (arraysample.SumTree.from_weights, [WEIGHTS], lambda tree: tree[:]),
        (arraysample.AliasSampler, [WEIGHTS], lambda sampler: sampler.state_dict()["weights"]),
        (arraysample.RowSampler, [MATRIX[0], WEIGHTS], lambda sampler: sampler.sample([0, 1], 9)),
        (NegativeSampler, [WEIGHTS, MATRIX], lambda sampler: sampler.probabilities(0, [0, 1, 2])),
        (GraphSampler, [MATRIX], lambda graph: graph.walk([0, 1], 9)),
        (Sequences, [MATRIX[0]], lambda sequences: sequences.owners),
        (Sequences.from_offsets, [MATRIX[0]], lambda sequences: sequences.offsets),
        (Bins, [MATRIX[0], 4], lambda bins: bins.owners),
        (Packer.from_lengths, [[np.array([3]), MATRIX[0]]], repr),
        (stepped, [np.array([-1, 0])], lambda pair: [pair[1](), pair[0].sample(4).data]),
    ],
)
def test_arguments(make, arguments, use):
    given = copy.deepcopy(arguments)
    obj, twin = make(*given), make(*arguments)
    scribble(given)
    for each in (obj, twin):
        getattr(each, "reseed", int)(0)
    assert_same(use(obj), use(twin))


@pytest.mark.needs("jax")
def test_a_jax_call_that_is_still_queued_has_its_own_copy():
    import jax

    from arraysample.integrations.jax import ReplayBuffer

    slow, matrix = jax.jit(lambda x: (x @ x @ x).sum()), jax.numpy.ones((700, 700))
    items = aligned_empty((64, 1000), np.float32)
    for _ in range(3):  # The first call is slow enough for JAX to catch up.
        items[:] = 1
        buffer = ReplayBuffer(64, items[0]).extend(items, slow(matrix))
        items[:] = 2
        assert (buffer.sample(jax.random.key(0), 8).data == 1).all()
