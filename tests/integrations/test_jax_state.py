"""States and pickles pass between the pytrees and the ordinary classes."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arraysample
from arraysample.integrations import jax as pytrees
from tests.integrations.jax_support import (
    KEY,
    assert_equal,
    assert_same_state,
    on_the_cpu,
    ordinary_of,
    platform,
    rekeyed,
    x64_as,
)
from tests.integrations.test_jax import Step, steps
from tests.support.helpers import ROOT, assert_same

__all__ = ["on_the_cpu", "platform"]
pytestmark = pytest.mark.needs("jax")


def filled(count, **settings):
    buffer = arraysample.ReplayBuffer(5, seed=3, **settings)
    buffer.extend(steps(count), np.arange(count) / 3 if settings.get("prioritized", True) else None)
    return buffer


ORDINARY = {
    "tree": lambda: arraysample.SumTree.from_weights([0.1, 0, 1e-300, 7], seed=3),
    "table": lambda: arraysample.AliasSampler([0.1, 0, 1e-300, 7], seed=3),
    "part-filled": lambda: filled(3, alpha=0.9, eps=0.1, normalize="buffer"),
    "wrapped": lambda: filled(7),
    "uniform": lambda: filled(7, prioritized=False),
}


def in_jax(ordinary, device=None):
    return getattr(pytrees, type(ordinary).__name__).from_state_dict(ordinary.state_dict(), device=device)


@pytest.mark.parametrize("kind", ORDINARY)
def test_both_ways(kind, platform):
    ordinary = ORDINARY[kind]()
    obj = in_jax(pickle.loads(pickle.dumps(ordinary)), platform)
    for twin in (obj, pickle.loads(pickle.dumps(obj)), copy.copy(obj), copy.deepcopy(obj)):
        assert jax.tree.structure(twin) == jax.tree.structure(obj)
        assert_same_state(twin, ordinary)
    assert_equal(obj.sample(KEY, 4), rekeyed(ordinary, KEY).sample(4))
    assert_same(rekeyed(ordinary_of(obj), KEY).sample(4), rekeyed(ordinary, KEY).sample(4))
    if isinstance(obj, pytrees.ReplayBuffer):
        ordinary.extend(steps(2))
        assert_same_state(obj.extend(steps(2)), ordinary)


def test_a_restored_object_fits_the_programs_of_a_new_one():
    example = Step(np.zeros(3, np.float32), False)
    for new, kind in ((pytrees.SumTree(4), "tree"), (pytrees.ReplayBuffer(5, example), "wrapped")):
        assert jax.tree.structure(new) == jax.tree.structure(in_jax(ORDINARY[kind]()))
        assert jax.tree.structure(new) == jax.tree.structure(pickle.loads(pickle.dumps(new)))


def test_a_state_is_a_copy_and_a_deep_copy_outlives_donation():
    state = ORDINARY["tree"]().state_dict()
    tree = pytrees.SumTree.from_state_dict(state)
    state["leaves"][:] = 0
    kept = copy.deepcopy(tree)
    jax.jit(lambda tree: tree.set(3, 0), donate_argnums=0)(tree).check()
    assert kept[3] == 7


def test_a_stack_of_states_is_pickled():
    weights = jnp.arange(12.0).reshape(2, 3, 2)
    stack = jax.vmap(jax.vmap(lambda row: pytrees.ReplayBuffer(3, 0.0).extend(row, row)))(weights)
    assert_equal(pickle.loads(pickle.dumps(stack)), stack)


def test_wide_fields_are_narrowed_only_if_they_survive():
    buffer = arraysample.ReplayBuffer(2)
    buffer.add({"t": 5, "x": 0.5})
    assert_equal(in_jax(buffer).sample(KEY, ()).data, {"t": np.int32(5), "x": np.float32(0.5)})
    buffer.add({"t": 2**40, "x": 0.5})
    with pytest.raises(ValueError, match=r'item\["t"\]\[1\] is 1099511627776.*x64'):
        in_jax(buffer)
    with x64_as(True):
        wide = in_jax(buffer)
        assert_same_state(wide, buffer)
    with pytest.raises(ValueError, match="x64"):
        wide.sample(KEY, 2)


def test_states_of_the_first_release_open():
    ordinary = arraysample.load(ROOT / "tests/fixtures/format_1/SumTree.npz")
    assert_same_state(in_jax(ordinary), ordinary)
    state = {**filled(7).state_dict(), "format": 1}
    del state["prioritized"]
    assert_same_state(pytrees.ReplayBuffer.from_state_dict(state), filled(7))


def test_stored_pickles_open_and_name_only_public_modules():
    tree, table, buffer = pickle.loads((ROOT / "tests/fixtures/jax_format_1.pickle").read_bytes())
    assert tree[:].tolist() == [1, 0, 3] and table.state_dict()["weights"].tolist() == [0, 2]
    assert buffer.state_dict()["masses"].tolist() == [4, 2, 3]
    assert buffer.sample(KEY, 9, stratified=True).data["x"].tolist() == [13] * 4 + [11] * 2 + [12] * 3
    assert b"arraysample._" not in pickle.dumps([tree, table, buffer])
    assert b"jax._" not in pickle.dumps([tree, table, buffer])
