"""What it costs to take arrays from a framework, and to hand results to one."""

from __future__ import annotations

from functools import partial

import jax

from arraysample import ReplayBuffer, convert
from benchmarks.timing import print_header, print_row, race
from benchmarks.workloads import transitions

CAPACITY, BATCH = 4096, 32


def filled(framework: str) -> ReplayBuffer:
    buffer = ReplayBuffer(CAPACITY, framework=framework, seed=0)
    buffer.extend(transitions(CAPACITY))
    return buffer


def main() -> None:
    print_header("Hand-offs of five fields")
    plain, for_jax, timed = filled("numpy"), filled("jax"), partial(race, rounds=61, turn=0.004)
    item = {name: values[0, ...].copy() for name, values in transitions(1).items()}
    entrants = {
        "ours": partial(plain.add, convert(item, "torch")),
        "ours with arrays": partial(plain.add, item),
    }
    print_row("`add` of torch tensors", timed(entrants))

    def by_device_put() -> object:
        batch = plain.sample(BATCH)
        return jax.device_put((batch.indices, batch.weights, batch.stamps, batch.data))

    entrants = {"ours": partial(for_jax.sample, BATCH), "a NumPy batch and `device_put`": by_device_put}
    print_row(f"A batch of {BATCH} for JAX", timed(entrants))
