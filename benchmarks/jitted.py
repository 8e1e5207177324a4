"""Prioritized replay inside one jitted scan, beside flashbax; and what watching for traces costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flashbax
import jax
import jax.numpy as jnp

from arraysample.integrations.jax import ReplayBuffer
from benchmarks.timing import duration, print_header, print_row, race

SHAPES = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()}
ALPHA, BETA, STEPS = 0.6, 0.4, 100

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


def step_times(items: Items, size: int, adds: bool) -> dict[str, float]:
    entrants = {"ours": scanning(*ours(items, size, adds)), "flashbax": scanning(*theirs(items, size, adds))}
    return {name: seconds / STEPS for name, seconds in race(entrants, rounds=11).items()}


def main() -> None:
    print_header("One step of a jitted scan")
    growth = {}
    for capacity, target in ((10**6, 2.5), (10**4, 1.2)):
        items = random_items(capacity)
        for size in (32, 256):
            print_row(
                f"sample and update, {capacity:,} items, batch {size}", step_times(items, size, False), target
            )
        times = step_times(items, 32, True)
        print_row(f"add, sample and update, {capacity:,} items, batch 32", times)
        growth[capacity] = times["ours"]
    print(
        f"\nWith 100 times the capacity, a step that adds takes {growth[10**6] / growth[10**4]:.2f}× as long "
        f"({duration(growth[10**6])} against {duration(growth[10**4])}). In proportion it would be 100×."
    )
