"""`ShardedReplayBuffer` against a round of empty Ray calls, on a local instance."""

from __future__ import annotations

import time

from benchmarks.timing import duration, print_header, race
from benchmarks.workloads import rng, transitions
from examples.local_ray import local_ray

SHARDS = 4
CAPACITY = 1_000_000
BATCH = 512
CHUNK = 64
STEPS = 200


class Idle:
    def nothing(self) -> None:
        pass


def main() -> None:
    with local_ray() as ray:
        from arraysample.integrations.ray import ShardedReplayBuffer
        from arraysample.integrations.ray._actors import ACTOR_OPTIONS

        buffer = ShardedReplayBuffer(CAPACITY, SHARDS, normalize="buffer", seed=0)
        for _ in range(20):
            buffer.extend(transitions(CAPACITY // 20), rng.random(CAPACITY // 20))
        # The shards' own options, which make a call cheaper than Ray's defaults do.
        idle = [ray.remote(**ACTOR_OPTIONS)(Idle).remote() for _ in range(SHARDS)]
        batch, errors, chunk = buffer.sample(BATCH), rng.random(BATCH), transitions(CHUNK)
        empty, sample = f"One round of empty calls to {SHARDS} actors", f"`sample({BATCH})`"
        times = race(
            {
                empty: lambda: ray.get([actor.nothing.remote() for actor in idle]),
                sample: lambda: buffer.sample(BATCH),
                f"`update` of {BATCH}": lambda: buffer.update(batch, errors),
                f"`extend` of {CHUNK}": lambda: buffer.extend(chunk, errors[:CHUNK]),
            },
            rounds=41,
            turn=0.05,
        )
        start = time.process_time()
        for _ in range(STEPS):
            buffer.update(buffer.sample(BATCH), errors)
        busy = (time.process_time() - start) / STEPS
    print_header(f"Sharded replay, Ray {ray.__version__}", ("Work", "Time", "In empty rounds"))
    for work, seconds in times.items():
        print(f"| {work} | {duration(seconds)} | {seconds / times[empty]:.2f} |", flush=True)
    print(f"\nThe caller's CPU time: {duration(busy)} a step, {duration(busy / (3 * SHARDS))} a remote call.")
