"""DQN with 3-step targets and prioritized replay on CartPole, as one jitted scan that is mapped over seeds.

    python examples/jax_dqn.py --seeds 4

The environment, the network, Adam and the buffer all live in the scan's carry, so Python runs only once.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp

from arraysample.integrations.jax import TrajectoryBuffer

ENVS, CAPACITY, BATCH, N_STEP, WARM_UP = 8, 20_000, 64, 3, 64
DISCOUNT, RATE, TARGET_RATE, LONGEST = 0.98, 2e-3, 0.02, 200

Network = list[tuple[jax.Array, jax.Array]]


class Learner(NamedTuple):
    network: Network
    target: Network
    mean: Network  # This and the next are Adam's moments.
    square: Network
    buffer: TrajectoryBuffer


def reset(key: jax.Array) -> jax.Array:
    return jax.random.uniform(key, (ENVS, 4), minval=-0.05, maxval=0.05)


def push(obs: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Move the carts on by 20 ms, and say which have lost their pole or left the track."""
    _, speed, angle, spin = obs.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    thrust = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * thrust) / (2 / 3 - 0.05 * cos**2 / 1.1)
    obs += 0.02 * jnp.stack([speed, thrust - 0.05 * turn * cos / 1.1, spin, turn], 1)
    return obs, (abs(obs[:, 0]) > 2.4) | (abs(obs[:, 2]) > 0.21)


def new_network(key: jax.Array) -> Network:
    shapes = ((4, 32), (32, 32), (32, 2))
    return [
        (jax.random.normal(own, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for own, shape in zip(jax.random.split(key, 3), shapes, strict=True)
    ]


def q_values(network: Network, obs: jax.Array) -> jax.Array:
    hidden = obs * jnp.array([0.5, 1, 5, 1])  # All four then have about the same range.
    for weights, bias in network[:-1]:
        hidden = jax.nn.relu(hidden @ weights + bias)
    return hidden @ network[-1][0] + network[-1][1]


def learn(learner: Learner, key: jax.Array, progress: jax.Array) -> Learner:
    batch = learner.buffer.sample(key, BATCH, beta=0.4 + 0.6 * progress)
    data, later, rows = batch.data, batch.next["obs"], jnp.arange(BATCH)
    falls = data["fell"] & batch.masks["fell"]  # [N_STEP, BATCH]. The only reward is -1, for a fall.
    rewards = -(DISCOUNT ** jnp.arange(N_STEP)) @ falls
    value = q_values(learner.target, later)[rows, q_values(learner.network, later).argmax(1)]
    goal = rewards + ~falls.any(0) * DISCOUNT**batch.steps * value

    def loss(network: Network) -> tuple[jax.Array, jax.Array]:
        errors = q_values(network, data["obs"])[rows, data["action"]] - goal
        return jnp.mean(batch.weights * errors**2), errors

    slopes, errors = jax.grad(loss, has_aux=True)(learner.network)
    mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, learner.mean, slopes)
    square = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new**2, learner.square, slopes)
    rate = RATE * (1 - progress)
    network = jax.tree.map(lambda p, m, s: p - rate * m / (s**0.5 + 1e-8), learner.network, mean, square)
    target = jax.tree.map(lambda old, new: old + TARGET_RATE * (new - old), learner.target, network)
    return Learner(network, target, mean, square, learner.buffer.update(batch, abs(errors)))


def train(key: jax.Array, steps: int) -> jax.Array:
    """Return the mean length of the episodes that ended in each tenth of the run."""

    def step(carry: tuple, given: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
        (learner, obs, age), (key, progress) = carry, given
        explore, choose, restart, draw = jax.random.split(key, 4)
        action = jnp.where(
            jax.random.uniform(explore, (ENVS,)) < jnp.maximum(0.02, 1 - 4 * progress),
            jax.random.randint(choose, (ENVS,), 0, 2),
            q_values(learner.network, obs).argmax(1),
        )
        next_obs, fell = push(obs, action)
        age += 1
        over = fell | (age == LONGEST)
        buffer = learner.buffer.add(
            {"obs": obs, "action": action, "fell": fell}, over, final={"obs": next_obs}
        )
        learner = learner._replace(buffer=buffer)
        # Progress is the same for every seed, so under vmap this stays a real branch.
        learner = jax.lax.cond(
            progress >= WARM_UP / steps, learn, lambda same, *_: same, learner, draw, progress
        )
        obs = jnp.where(over[:, None], reset(restart), next_obs)
        return (learner, obs, jnp.where(over, 0, age)), jnp.where(over, age, 0)

    initial, first, rest = jax.random.split(key, 3)
    network = new_network(initial)
    zeros = jax.tree.map(jnp.zeros_like, network)
    example, windows = {"obs": jnp.zeros(4), "action": 0, "fell": False}, {"fell": range(N_STEP)}
    buffer = TrajectoryBuffer(CAPACITY, example, ENVS, windows, n_step=N_STEP, next_fields=["obs"])
    carry = Learner(network, network, zeros, zeros, buffer), reset(first), jnp.zeros(ENVS, int)
    _, lengths = jax.lax.scan(step, carry, (jax.random.split(rest, steps), jnp.arange(steps) / steps))
    tenths = lengths.reshape(10, -1)
    return tenths.sum(1) / (tenths > 0).sum(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="agents to train at once")
    parser.add_argument("--steps", type=int, default=5000, help="steps of each; a multiple of 10")
    arguments = parser.parse_args()
    keys = jax.random.split(jax.random.key(0), arguments.seeds)
    curves = jax.jit(jax.vmap(lambda key: train(key, arguments.steps)))(keys)
    for seed, curve in enumerate(curves.tolist()):
        print(f"seed {seed}: episode length", *(f"{length:.0f}" for length in curve))
