"""A prioritized replay step against cpprb, tianshou, torchrl and flashbax; `add`; and images."""

from __future__ import annotations

from collections.abc import Callable

import cpprb
import flashbax
import jax
import numpy as np
import tianshou.data
import torch
import torchrl.data
from tensordict import TensorDict

from arraysample import ReplayBuffer, TrajectoryBuffer
from benchmarks.timing import Fed, on_threads, print_header, print_row, race
from benchmarks.workloads import ALPHA, BETA, Data, feed, rng, transitions

Step = Callable[[np.ndarray], object]  # Takes the new priorities, whose length is the batch size.


def our_buffer(data: Data, framework: str | None = None) -> ReplayBuffer:
    buffer = ReplayBuffer(len(data["rew"]), alpha=ALPHA, normalize="buffer", framework=framework)
    buffer.extend(data)
    return buffer


def cpprb_buffer(data: Data) -> cpprb.PrioritizedReplayBuffer:
    fields = {name: {"shape": value.shape[1:] or 1, "dtype": value.dtype} for name, value in data.items()}
    buffer = cpprb.PrioritizedReplayBuffer(len(data["rew"]), fields, alpha=ALPHA)
    buffer.add(**data)
    return buffer


def our_step(data: Data, framework: str | None = None) -> Step:
    buffer = our_buffer(data, framework)
    return lambda priorities: buffer.update(buffer.sample(priorities.shape[0], BETA), priorities)


def cpprb_step(data: Data) -> Step:
    buffer = cpprb_buffer(data)
    return lambda priorities: buffer.update_priorities(
        buffer.sample(priorities.shape[0], BETA)["indexes"], priorities
    )


def tianshou_step(data: Data) -> Step:
    count = len(data["rew"])
    buffer = tianshou.data.PrioritizedReplayBuffer(count, ALPHA, BETA)
    # As its own `from_data` fills a buffer, which this class does not inherit in working order.
    buffer.set_batch(tianshou.data.Batch(**data, terminated=data["done"], truncated=np.zeros(count, bool)))
    buffer._size = count
    buffer.init_weight(np.arange(count))
    return lambda priorities: buffer.update_weight(buffer.sample(priorities.shape[0])[1], priorities)


def torchrl_step(data: Data) -> Step:
    count = len(data["rew"])
    buffer = torchrl.data.PrioritizedReplayBuffer(
        alpha=ALPHA, beta=BETA, storage=torchrl.data.LazyTensorStorage(count)
    )
    buffer.extend(TensorDict({name: torch.from_numpy(value) for name, value in data.items()}, [count]))
    return lambda priorities: buffer.update_priority(
        buffer.sample(priorities.shape[0], return_info=True)[1]["index"], priorities
    )


def flashbax_step(data: Data, batch: int) -> Step:
    buffer = flashbax.make_prioritised_item_buffer(
        len(data["rew"]), 1, batch, add_batches=True, priority_exponent=ALPHA
    )
    state = buffer.add(buffer.init({name: value[0] for name, value in data.items()}), data)
    key = jax.random.key(0)

    def pure_step(state: object, key: jax.Array, priorities: jax.Array) -> tuple:
        key, subkey = jax.random.split(key)
        drawn = buffer.sample(state, subkey)
        # It keeps no minimum, so its weights are normalised by the batch, which is less work.
        weights = (drawn.probabilities / drawn.probabilities.min()) ** -BETA
        return buffer.set_priorities(state, drawn.indices, priorities), key, drawn.experience, weights

    jitted = jax.jit(pure_step, donate_argnums=(0, 1))

    def step(priorities: jax.Array) -> None:
        nonlocal state, key
        state, key, _, weights = jitted(state, key, priorities)
        weights.block_until_ready()

    return step


def _steps(data: Data) -> None:
    steps = {"ours": our_step(data), "cpprb": cpprb_step(data), "tianshou": tianshou_step(data)}
    with_torch, torchrl = our_step(data, "torch"), torchrl_step(data)
    for batch in (32, 256, 4096):
        entrants = {name: Fed(step, feed(batch)) for name, step in steps.items()}
        entrants["torchrl"] = Fed(torchrl, feed(batch, torch.from_numpy))
        entrants["flashbax"] = Fed(flashbax_step(data, batch), feed(batch, jax.device_put))
        print_row(f"Prioritized sample + update, batch {batch}", race(entrants))
    times = race(
        {
            "ours": Fed(with_torch, feed(256, torch.from_numpy)),
            "ours with NumPy": Fed(steps["ours"], feed(256)),
        },
        rounds=61,
    )
    print_row("Batch 256, with torch tensors in and out", times)


def _add(data: Data) -> None:
    ours, theirs = our_buffer(data), cpprb_buffer(data)
    item = {**{name: value[0] for name, value in data.items()}, "rew": 0.5, "done": False}
    print_row(
        "`add` of one transition", race({"ours": lambda: ours.add(item), "cpprb": lambda: theirs.add(**item)})
    )


def _frames(count: int = 100_000, envs: int = 100) -> None:
    frames = rng.integers(0, 256, (count, 84, 84), np.uint8)
    buffer = TrajectoryBuffer(count, envs, windows={"obs": range(-3, 1)}, next_fields=["obs"])
    for row in frames.reshape(-1, envs, 84, 84):
        buffer.add({"obs": row}, np.zeros(envs, bool))

    def given_indices(calls: int) -> zip:
        stacks = rng.integers(3 * envs, count - envs, (calls, 1, 32)) + envs * np.arange(-3, 1)[:, None]
        return zip(stacks, stacks + envs, strict=True)

    entrants = {
        "ours": lambda: buffer.sample(32),
        "NumPy indexing": Fed(lambda now, then: (frames[now], frames[then]), given_indices),
    }
    print_row("32 stacks of four 84×84 frames, and the next stacks", race(entrants))


def _sequences(batch: int, length: int, shape: tuple[int, ...], count: int = 40_000) -> None:
    frames = rng.integers(0, 256, (count, *shape), np.uint8)
    buffer = TrajectoryBuffer(count, windows={"obs": range(length)}, batch_first=True, prioritized=False)
    buffer.extend({"obs": frames[:, None]}, np.zeros((count, 1), bool))

    def given_indices(calls: int) -> zip:
        return zip(rng.integers(count - length, size=(calls, batch, 1)) + np.arange(length))

    entrants = {
        "ours": lambda: buffer.sample(batch),
        "NumPy indexing": Fed(frames.__getitem__, given_indices),
    }
    with on_threads(2):
        work = f"{batch} sequences of {length} frames of {'×'.join(map(str, shape))}, on two cores"
        print_row(work, race(entrants, turn=0.05))


def main() -> None:
    print_header("Replay, a million transitions")
    data = transitions(10**6)
    _steps(data)
    _add(data)
    _frames()
    _sequences(16, 64, (64, 64, 3))
    _sequences(64, 120, (84, 84))
