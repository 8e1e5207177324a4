"""Run by test_jax_devices.py, in a process that has two host devices. It prints each check that passes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from arraysample.integrations.jax import ReplayBuffer, SumTree, TrajectoryBuffer

KEYS = jax.random.split(jax.random.key(0), 4)
VALUES = jnp.array([1.0, 101.0, 7.0, 20.0])


def mesh_of(kind):
    return jax.make_mesh((2,), ("lanes",), axis_types=(kind,))


def start(value):
    steps = TrajectoryBuffer(5000, {"x": 0.0}, windows={"x": range(2)}, autoreset="same_step")
    steps = steps.add({"x": value[None]}, [False])
    return ReplayBuffer(5000, 0.0).add(value), SumTree(5000).set(3, value), steps


def train(state, key):
    def step(state, key):
        buffer, tree, steps = state
        buffer = buffer.add(jax.random.uniform(key))
        batch = buffer.sample(key, 4)
        tree = tree.set(batch.indices, batch.data)
        steps = steps.add({"x": batch.data[:1]}, [False])
        windows = steps.sample(key, 2)
        state = buffer.update(batch, batch.data), tree, steps.update(windows, windows.data["x"][0])
        return state, batch.data.sum() + tree.total + windows.data["x"].sum()

    return jax.lax.scan(step, state, jax.random.split(key, 3))


def same(actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got, wanted)


def slope(buffer):
    def loss(weight):
        return jax.lax.pmean((weight * buffer.sample(KEYS[0], 4).data).mean(), "lanes")

    return jax.grad(loss)(1.0)


def gradients_are_summed_under_shard_map():
    def run(values):
        steps = TrajectoryBuffer(4, 0.0, autoreset="same_step").add(values, [True])
        return jnp.stack([slope(ReplayBuffer(4, 0.0).add(values[0])), slope(steps)])

    mapped = jax.shard_map(run, mesh=mesh_of(AxisType.Auto), in_specs=P("lanes"), out_specs=P("lanes"))
    for function in (mapped, jax.jit(mapped)):
        assert function(VALUES[:2]).tolist() == [51] * 4


def scans_under_shard_map_and_pmap():
    mapped = jax.shard_map(
        jax.vmap(train), mesh=mesh_of(AxisType.Auto), in_specs=P("lanes"), out_specs=P("lanes")
    )
    same(jax.jit(mapped)(STATES, KEYS), EXPECTED)
    two, expected = jax.tree.map(lambda leaf: leaf[:2], ((STATES, KEYS), EXPECTED))
    same(jax.pmap(train)(*two), expected)


def sharded_lanes_are_not_gathered():
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharding = NamedSharding(mesh_of(kind), P("lanes"))
        given = jax.device_put((STATES, KEYS), sharding)
        with jax.set_mesh(sharding.mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
            compiled = jax.jit(jax.vmap(train)).lower(*given).compile()
        assert not {"all-gather", "all-reduce", "all-to-all"} & set(
            compiled.as_text().replace("(", " ").split()
        )
        results = compiled(*given)
        same(results, EXPECTED)
        assert all(leaf.sharding.is_equivalent_to(sharding, leaf.ndim) for leaf in jax.tree.leaves(results))


def one_state_serves_sharded_keys():
    tree = SumTree.from_weights(VALUES)
    draw = jax.jit(jax.vmap(lambda tree, key: tree.sample(key, 9), (None, 0)))
    for kind in (AxisType.Auto, AxisType.Explicit):
        same(draw(tree, jax.device_put(KEYS, NamedSharding(mesh_of(kind), P("lanes")))), draw(tree, KEYS))


CHECKS = (
    gradients_are_summed_under_shard_map,
    scans_under_shard_map_and_pmap,
    sharded_lanes_are_not_gathered,
    one_state_serves_sharded_keys,
)

if __name__ == "__main__":
    STATES = jax.jit(jax.vmap(start))(VALUES)
    EXPECTED = jax.jit(jax.vmap(train))(STATES, KEYS)
    for check in CHECKS:
        check()
        print(check.__name__)
