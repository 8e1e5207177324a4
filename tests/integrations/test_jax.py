"""The pytrees give what the ordinary classes give, under every transformation."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arraysample
from arraysample.integrations.jax import AliasSampler, ReplayBuffer, SumTree
from tests.integrations.jax_support import (
    KEY,
    assert_equal,
    assert_same_state,
    on_the_cpu,
    ordinary_of,
    platform,
    rekeyed,
    x64,
)
from tests.support.cuda import uneven_weights
from tests.support.helpers import fits

__all__ = ["on_the_cpu", "platform", "x64"]
pytestmark = pytest.mark.needs("jax")

STEPS = 5
KEYS = jax.random.split(KEY, STEPS)
WEIGHTS = uneven_weights(np.random.default_rng(0), 70)


class Step(NamedTuple):
    obs: np.ndarray
    done: np.ndarray


def steps(*shape):
    values = np.arange(np.prod(shape) * 3, dtype=np.float32).reshape(*shape, 3)
    return Step(values, values[..., 0] % 2 == 0)


def rounds(seed=0):
    """What each round of `advance` is given. There are more items than the buffer holds."""
    priorities = np.random.default_rng(seed).random((STEPS, 4), np.float32)
    return jax.random.split(jax.random.key(seed), STEPS), steps(STEPS), steps(STEPS, 2), priorities


def advance(state, given):
    (tree, table, buffer), (key, item, items, priorities) = state, given
    buffer = buffer.add(item).extend(items, priorities[:2])
    batch = buffer.sample(key, 4, priorities[3])
    tree = tree.set(table.sample(key, 4), priorities)
    drawn = tree.sample(key, (2, 3), stratified=True)
    results = batch, drawn, tree[drawn], tree.total, tree.search(priorities), buffer.size
    return (tree, table, buffer.update(batch, priorities)), results


def start(platform):
    tree, table = SumTree.from_weights(WEIGHTS, device=platform), AliasSampler(WEIGHTS, device=platform)
    return tree, table, ReplayBuffer(11, steps(1)._make(field[0] for field in steps(1)), device=platform)


@functools.cache
def expected(seed=0):
    """Return the same rounds' objects and stacked results from the ordinary classes."""
    tree, table = arraysample.SumTree.from_weights(WEIGHTS), arraysample.AliasSampler(WEIGHTS)
    buffer, results, given = arraysample.ReplayBuffer(11), [], rounds(seed)
    for number in range(STEPS):
        key, item, items, priorities = jax.tree.map(lambda leaf: leaf[number], given)  # noqa: B023
        buffer.add(item)
        buffer.extend(items, priorities[:2])
        batch = rekeyed(buffer, key).sample(4, priorities[3])
        tree[rekeyed(table, key).sample(4)] = priorities
        drawn = rekeyed(tree, key).sample((2, 3), stratified=True)
        results.append(
            (batch, drawn, tree[drawn], tree.total, tree.search(priorities), np.int32(len(buffer)))
        )
        buffer.update(batch, priorities)
    return (tree, table, buffer), stacked(results)


def stacked(results):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def looped(step):
    def run(state, given):
        results = []
        for number in range(STEPS):
            state, result = step(state, jax.tree.map(lambda leaf: leaf[number], given))  # noqa: B023
            results.append(result)
        return state, stacked(results)

    return run


def under_cond(state, given):
    skipped = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, state, given)[1])
    return jax.lax.cond(given[3][0] >= 0, advance, lambda state, _: (state, skipped), state, given)


def under_grad(state, given):
    def loss(scale):
        key, item, items, priorities = given
        scaled = key, item._replace(obs=item.obs * scale), items, priorities * scale
        after, results = jax.checkpoint(advance)(state, scaled)
        batch, _, values, total, *_ = results
        return 3 * scale + batch.weights.sum() + batch.data.obs.sum() + values.sum() + total, (after, results)

    slope, (after, results) = jax.grad(loss, has_aux=True)(jnp.float32(1))
    # Any gradient through the calls would show here as a wrong size.
    return after, (*results[:-1], results[-1] + (slope != 3))


WAYS = {
    "jit": looped(jax.jit(advance)),
    "scan": functools.partial(jax.lax.scan, advance),
    "cond": functools.partial(jax.lax.scan, under_cond),
    "checkpoint and grad": functools.partial(jax.lax.scan, under_grad),
}


def assert_as_ordinary(state, results, seed=0):
    objects, wanted = expected(seed)
    assert_equal(results, wanted)
    for obj, ordinary in zip(state, objects, strict=True):
        assert_same_state(obj, ordinary)


@pytest.mark.parametrize("way", WAYS)
def test_transformations(way):
    assert_as_ordinary(*WAYS[way](start("cpu"), rounds()))


def test_eagerly(platform):
    assert_as_ordinary(*looped(advance)(start(platform), rounds()))


@pytest.mark.parametrize("x64", [True], indirect=True)
def test_with_x64_results_have_all_their_bits(platform, x64):
    state, results = WAYS["checkpoint and grad"](start(platform), rounds())
    assert (results[0].indices.dtype, results[3].dtype) == (np.int64, np.float64)
    assert_as_ordinary(state, results)


def test_vmap_over_whole_states(platform):
    given = jax.tree.map(lambda *leaves: jnp.stack(leaves), rounds(0), rounds(1))
    run = jax.vmap(lambda given: jax.lax.scan(under_cond, start(platform), given))
    both = jax.jit(run)(given)
    for seed in (0, 1):
        assert_as_ordinary(*jax.tree.map(lambda leaf: leaf[seed], both), seed)  # noqa: B023


def test_vmap_over_keys_within_vmap_over_states(platform):
    weights = np.float32([[1, 0, 2, 5], [0, 3, 0, 1], [4, 4, 4, 0]])

    def draw(weights, keys):
        tree = SumTree.from_weights(weights, device=platform)
        buffer = ReplayBuffer(4, 0.0, device=platform).extend(weights, weights)
        return jax.vmap(lambda key: (tree.sample(key, 9), buffer.sample(key, 9).data))(keys)

    drawn, data = jax.jit(jax.vmap(draw, (0, None)))(weights, KEYS[:2])
    for row, column in np.ndindex(3, 2):
        tree, buffer = arraysample.SumTree.from_weights(weights[row]), arraysample.ReplayBuffer(4)
        buffer.extend(weights[row], weights[row])
        assert_equal(drawn[row, column], rekeyed(tree, KEYS[column]).sample(9))
        assert_equal(data[row, column], rekeyed(buffer, KEYS[column]).sample(9).data)


def test_eager_grad_passes_nothing_through():
    def loss(x):
        batch = ReplayBuffer(4, 0.0).extend(x, x).sample(KEY, 2, x[0])
        return (x**2).sum() + batch.data.sum() + batch.weights.sum() + SumTree.from_weights(x).total

    assert jax.grad(loss)(jnp.array([1.0, 2.0])).tolist() == [2, 4]


def test_size_stays_unbatched():
    def size(value):
        return ReplayBuffer(3, 0.0).add(value, value).extend(jnp.full(4, value)).size

    assert jax.vmap(size, out_axes=None)(jnp.ones(2)) == 3


@pytest.mark.parametrize(
    "settings",
    [{"prioritized": False}, {"normalize": "buffer", "alpha": 1.0, "eps": 0.0}],
    ids=["uniform", "normalized by buffer"],
)
def test_settings_dtypes_and_large_calls(platform, settings):
    def items(count):
        numbers = np.arange(count)
        return {
            "half": (numbers % 200).astype(jnp.bfloat16),
            "pair": (numbers.astype(np.complex64) * 1j, np.zeros((count, 0), np.float32)),
            "wide": np.repeat(numbers % 251, 601).reshape(count, 601).astype(np.uint8),
        }

    example = jax.tree.map(lambda field: field[0], items(1))
    ordinary = arraysample.ReplayBuffer(300, **settings)
    buffer = ReplayBuffer(300, dict(reversed(example.items())), **settings, device=platform)
    for count in (0, 130, 700):
        priorities = uneven_weights(np.random.default_rng(count), count) if len(settings) > 1 else None
        buffer = buffer.extend(items(count), priorities)
        ordinary.extend(items(count), priorities)
        if count:
            assert_equal(buffer.sample(KEY, (7, 300), 0.7), rekeyed(ordinary, KEY).sample((7, 300), 0.7))
    assert_same_state(buffer, ordinary)
    assert buffer.sample(KEY, (0, 2)).data["wide"].shape == (0, 2, 601)


def test_a_bulk_call_does_not_touch_the_gil():
    buffer = ReplayBuffer(100, 0).extend(jnp.arange(100_000) % 100, jnp.arange(100_000) % 100)
    masses = (np.arange(100) + 1e-6) ** 0.6
    assert fits(buffer.sample(KEY, 200_000, stratified=False).data, masses)


def test_old_states_stay_valid(platform):
    before = start(platform)
    kept = [obj.state_dict() for obj in before]
    advance(before, jax.tree.map(lambda leaf: leaf[0], rounds()))
    np.testing.assert_equal([obj.state_dict() for obj in before], kept)


def test_a_late_update_skips_rewritten_slots(platform):
    buffer = ReplayBuffer(2, 0, alpha=1, eps=0, device=platform).extend([1, 2])
    batch = buffer.sample(KEY, 2)
    assert buffer.add(3).update(batch, 7).state_dict()["masses"].tolist() == [1, 7]
    assert buffer.add(3).update(batch.indices, 7).state_dict()["masses"].tolist() == [7, 7]


@pytest.mark.parametrize("prioritized", [True, False])
def test_an_empty_buffer_gives_a_batch_that_changes_nothing(platform, prioritized):
    buffer = ReplayBuffer(4, 0.0, prioritized=prioritized, device=platform)
    batch = buffer.sample(KEY, 3)
    assert batch.weights.tolist() == batch.stamps.tolist() == batch.indices.tolist() == [0, 0, 0]
    buffer = buffer.add(1.0)
    after = buffer.update(batch, batch.weights / batch.weights.sum()) if prioritized else buffer
    assert_same_state(after, ordinary_of(buffer))


def test_search_accepts_the_rounded_total(platform, x64):
    tree = SumTree.from_weights([0.1, 0.2, 0], device=platform)
    rounded = np.float32(0.1 + 0.2)
    assert float(rounded) > 0.1 + 0.2
    assert tree.search(tree.total) == tree.search(float(tree.total)) == tree.search(jnp.asarray(rounded)) == 1
    tree.check()


def test_sums_are_float64_without_x64(platform):
    tiny = np.float32(1e-42)  # XLA's threads take it for 0.
    tree = SumTree(3, device=platform).set(jnp.arange(3), jnp.asarray(np.float32([2**24, 1, tiny])))
    assert tree.search([2**24 - 0.5, 2**24 + 0.5]).tolist() == [0, 1]
    assert np.asarray(tree[2]) == tiny
    assert tree.set(slice(2), 0).sample(KEY, 2).tolist() == [2, 2]


@pytest.mark.parametrize("key", [jax.random.PRNGKey(1), jax.random.key(1, impl="rbg")], ids=["raw", "rbg"])
def test_other_kinds_of_key(key):
    assert fits(AliasSampler([1, 0, 3]).sample(key, 4000), [1, 0, 3])


def test_inputs_as_users_pass_them():
    for indices in ([1, 2], np.uint8([1, 2]), jnp.uint32([1, 2]), jnp.int8([1, 2]), slice(1, 3)):
        assert SumTree(3).set(indices, jnp.bfloat16([[4], [5]]))[:].tolist() == [0, 4, 5]
    example = {"obs": jax.ShapeDtypeStruct((2,), np.float32), "n": np.uint8(0)}
    add = jax.jit(lambda buffer, x: buffer.add({"n": 7, "obs": [x, 2 * x]}))
    data = add(ReplayBuffer(2, example), 1).sample(KEY, ()).data
    assert_equal(data, {"obs": np.float32([1, 2]), "n": np.uint8(7)})


@pytest.mark.parametrize("way", ["plain", "cond", "vmap"])
def test_a_carried_state_is_updated_in_place(way):
    def learn(state, key):
        buffer, tree = state
        batch = buffer.sample(key, 8)
        tree = tree.set(tree.sample(key, 8), batch.weights)
        return buffer.update(batch, batch.data["reward"] + batch.data["obs"].sum(1)), tree

    def step(state, key):
        value = jax.random.key_data(key)[0] / 2.0**32
        state = state[0].add({"obs": jnp.full(3, value), "reward": value}), state[1]
        if way != "cond":
            return learn(state, key), None
        return jax.lax.cond(state[0].size > 2, learn, lambda state, _: state, state, key), None

    def run(state, keys):
        return jax.lax.scan(step, state, keys)[0]

    def new(_):
        return ReplayBuffer(50_000, {"obs": np.zeros(3), "reward": 0.0}), SumTree(50_000)

    function, keys = (jax.vmap(run), jnp.stack([KEYS, KEYS])) if way == "vmap" else (run, KEYS)
    state = jax.eval_shape(jax.vmap(new) if way == "vmap" else new, keys)
    text = jax.jit(function, donate_argnums=0).lower(state, keys).compile().as_text()
    # Only the kernels, and what passes arrays along, may give a result as large as the capacity.
    large = set(re.findall(r"= \w+\[[\d,]*\d{5}\]\S* ([\w-]+)\(", text))
    assert "get-tuple-element" in large and large <= {"get-tuple-element", "parameter", "bitcast"}
