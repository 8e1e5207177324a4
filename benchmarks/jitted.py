"""Prioritized replay inside one jitted scan, beside flashbax: items, sequences and sharded lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from arraysample.integrations.jax import ReplayBuffer, TrajectoryBuffer
from benchmarks.timing import print_header, print_row, race

SHAPES = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()}
ALPHA, BETA, STEPS = 0.6, 0.4, 100
ENVS, LENGTH, LANES = 8, 8, 4

Items = dict[str, jax.Array]
Step = Callable[[Any, jax.Array], tuple[Any, jax.Array]]


def random_items(count: int) -> Items:
    key = jax.random.key(0)
    return {name: jax.random.uniform(key, (count, *shape)) for name, shape in SHAPES.items()}


def errors(data: Items, weights: jax.Array) -> jax.Array:
    """A stand-in for a loss. It reads every field, so that XLA can drop none."""
    return 0.01 + weights * sum(field.reshape(len(weights), -1).mean(1) for field in data.values())


def new_item(key: jax.Array) -> Items:
    value = jax.random.key_data(key)[0] / 2.0**32
    return {name: jnp.full(shape, value) for name, shape in SHAPES.items()}


def new_step(key: jax.Array) -> Items:
    return {name: jnp.stack([value] * ENVS) for name, value in new_item(key).items()}


def ours(items: Items, size: int, adds: bool) -> tuple[Step, Any]:
    def step(buffer: ReplayBuffer, key: jax.Array) -> tuple[ReplayBuffer, jax.Array]:
        if adds:
            buffer = buffer.add(new_item(key))
        batch = buffer.sample(key, size, BETA)
        priorities = errors(batch.data, batch.weights)
        return buffer.update(batch, priorities), priorities.sum()

    return step, ReplayBuffer(len(items["done"]), new_item(jax.random.key(0)), ALPHA).extend(items)


def theirs(items: Items, size: int, adds: bool) -> tuple[Step, Any]:
    buffer = flashbax.make_prioritised_item_buffer(
        len(items["done"]), 1, size, add_batches=True, priority_exponent=ALPHA
    )

    def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        if adds:
            state = buffer.add(state, jax.tree.map(lambda field: field[None], new_item(key)))
        batch = buffer.sample(state, key)
        priorities = errors(batch.experience, (batch.probabilities.min() / batch.probabilities) ** BETA)
        return buffer.set_priorities(state, batch.indices, priorities), priorities.sum()

    return step, jax.jit(buffer.add, donate_argnums=0)(buffer.init(new_item(jax.random.key(0))), items)


def our_sequences(items: Items, size: int) -> tuple[Step, Any]:
    def step(buffer: TrajectoryBuffer, key: jax.Array) -> tuple[TrajectoryBuffer, jax.Array]:
        buffer = buffer.add(new_step(key), jnp.zeros(ENVS, bool))
        batch = buffer.sample(key, size, BETA)
        priorities = errors(batch.data, batch.weights)
        return buffer.update(batch, priorities), priorities.sum()

    windows, example = dict.fromkeys(SHAPES, range(LENGTH)), new_item(jax.random.key(0))
    options = {"autoreset": "same_step", "alpha": ALPHA, "batch_first": True}
    buffer = TrajectoryBuffer(len(items["done"]), example, ENVS, windows, **options)
    steps = {name: field.reshape(-1, ENVS, *SHAPES[name]) for name, field in items.items()}
    return step, buffer.extend(steps, jnp.zeros(steps["done"].shape, bool))


def their_sequences(items: Items, size: int) -> tuple[Step, Any]:
    buffer = flashbax.make_prioritised_trajectory_buffer(
        ENVS,
        size,
        LENGTH,
        1,
        LENGTH,
        max_length_time_axis=len(items["done"]) // ENVS,
        priority_exponent=ALPHA,
    )

    def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        state = buffer.add(state, jax.tree.map(lambda field: field[:, None], new_step(key)))
        batch = buffer.sample(state, key)
        priorities = errors(batch.experience, (batch.probabilities.min() / batch.probabilities) ** BETA)
        return buffer.set_priorities(state, batch.indices, priorities), priorities.sum()

    steps = {name: field.reshape(ENVS, -1, *SHAPES[name]) for name, field in items.items()}
    return step, jax.jit(buffer.add, donate_argnums=0)(buffer.init(new_item(jax.random.key(0))), steps)


def sharded(step: Step, state: Any) -> tuple[Step, Any]:
    """Return a step of LANES copies of a state, which are divided between two devices."""
    lanes = NamedSharding(Mesh(jax.devices()[:2], "lanes"), PartitionSpec("lanes"))
    stack = jax.device_put(jax.tree.map(lambda leaf: jnp.stack([leaf] * LANES), state), lanes)
    return lambda states, key: jax.vmap(step)(states, jax.random.split(key, LANES)), stack


def scanning(step: Step, state: Any) -> Callable[[], None]:
    """Return an entrant that runs STEPS steps on a donated state, with new keys each time."""

    def run(state: Any, key: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        key, spent = jax.random.split(key)
        state, losses = jax.lax.scan(step, state, jax.random.split(spent, STEPS))
        return state, key, losses

    compiled, carry = jax.jit(run, donate_argnums=0), [state, jax.random.key(1)]

    def entrant() -> None:
        carry[:] = jax.block_until_ready(compiled(*carry))[:2]

    return entrant


def compare(work: str, own: tuple[Step, Any], other: tuple[Step, Any]) -> None:
    times = race({"ours": scanning(*own), "flashbax": scanning(*other)}, rounds=11)
    print_row(f"In a scan: {work}", {name: seconds / STEPS for name, seconds in times.items()})


def main() -> None:
    print_header("One step of a jitted scan")
    for capacity in (10**6, 10**4):
        items, among = random_items(capacity), f"among {capacity:,}"
        for size in (32, 256):
            compare(
                f"sample + update of {size} items {among}",
                ours(items, size, False),
                theirs(items, size, False),
            )
            both = our_sequences(items, size), their_sequences(items, size)
            compare(f"add + sample + update of {size} sequences {among}", *both)
    items = random_items(10**5)
    both = sharded(*ours(items, 32, True)), sharded(*theirs(items, 32, True))
    compare(f"32 items in each of {LANES} lanes on two devices", *both)
    both = sharded(*our_sequences(items, 32)), sharded(*their_sequences(items, 32))
    compare(f"32 sequences in each of {LANES} lanes on two devices", *both)
