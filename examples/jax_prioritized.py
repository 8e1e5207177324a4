"""Prioritized sampling from inside a jitted JAX loop: a regression that revisits its worst examples.

    python examples/jax_prioritized.py

The sampler has state, so both calls go through `io_callback` with `ordered=True`. A `pure_callback`
would not do: JAX never runs one whose result is unused, so the priorities would silently stay as they
were. The sampler returns NumPy, since a callback must not call back into JAX.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from arraysample import Draw, PrioritizedSampler

EXAMPLES, BATCH, STEPS = 10_000, 64, 500

rng = np.random.default_rng(0)
truth = rng.normal(size=8)
inputs = jnp.asarray(rng.normal(size=(EXAMPLES, 8)))
targets = inputs @ truth

sampler = PrioritizedSampler(EXAMPLES, seed=0)
sampler.add(np.arange(EXAMPLES))


def sample() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    draw = sampler.sample(BATCH, beta=0.4)
    return draw.indices.astype(np.int32), draw.weights, draw.stamps


def update(indices: jax.Array, stamps: jax.Array, errors: jax.Array) -> None:
    sampler.update(Draw(indices, None, stamps), errors)


def step(parameters: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
    shapes = tuple(jax.ShapeDtypeStruct((BATCH,), dtype) for dtype in (jnp.int32, jnp.float32, jnp.int32))
    indices, weights, stamps = io_callback(sample, shapes, ordered=True)
    errors = inputs[indices] @ parameters - targets[indices]
    io_callback(update, None, indices, stamps, jnp.abs(errors), ordered=True)
    return parameters - 0.05 * (weights * errors) @ inputs[indices] / BATCH, jnp.mean(errors**2)


_, losses = jax.jit(lambda start: jax.lax.scan(step, start, length=STEPS))(jnp.zeros(8))
jax.effects_barrier()  # Wait for the last update before reading the sampler.
probabilities = sampler.probabilities(np.arange(EXAMPLES))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.6f}")
print(f"distinct priorities {len(np.unique(probabilities))}")
