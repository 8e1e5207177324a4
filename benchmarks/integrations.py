"""Our buffer inside Stable-Baselines3 and our sampler inside torchrl, against those libraries' own."""

from __future__ import annotations

import itertools
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torchrl.data
from gymnasium import spaces
from stable_baselines3.common import buffers
from tensordict import TensorDict

from arraysample.integrations import sb3
from arraysample.integrations.torchrl import PrioritizedSampler
from benchmarks.timing import Fed, print_header, print_row, race

ITEMS, EPISODE = 1_000_000, 1000
VECTORS = spaces.Box(-1, 1, (17,), np.float32)
IMAGES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = spaces.Box(-1, 1, (6,), np.float32)
rng = np.random.default_rng(0)


def transitions(space: spaces.Box, envs: int, episode: int = EPISODE) -> Iterator[tuple]:
    """Return the arguments of endless `add` calls. The environments' episodes end at different times."""
    pool = [(rng.random((envs, *space.shape)) * space.high).astype(space.dtype) for _ in range(10)]
    action, reward = rng.random((envs, 6), np.float32), rng.random(envs, np.float32)
    calls = []
    for step in range(episode):
        done = (step + np.arange(envs) * episode // envs) % episode == episode - 1
        next_obs = pool[(step + 1) % len(pool)]
        if done.any():
            next_obs = next_obs.copy()
            next_obs[done] = pool[(step + 2) % len(pool)][done]
        infos = [{"TimeLimit.truncated": bool(flag)} for flag in done]
        calls.append((pool[step % len(pool)], next_obs, action, reward, done, infos))
    return itertools.cycle(calls)


def fed(work: Callable, calls: Iterator[tuple]) -> Fed:
    return Fed(work, lambda count: itertools.islice(calls, count))


def filled(cls: type, size: int, space: spaces.Box, envs: int, **options: float) -> buffers.ReplayBuffer:
    buffer = cls(size, space, ACTIONS, "cpu", envs, **options)
    for arguments in itertools.islice(transitions(space, envs), size // envs):
        buffer.add(*arguments)
    return buffer


def pair(size: int, space: spaces.Box, envs: int) -> dict[str, buffers.ReplayBuffer]:
    classes = {"ours": sb3.ReplayBuffer, "SB3": buffers.ReplayBuffer}
    return {name: filled(cls, size, space, envs) for name, cls in classes.items()}


def _adds(work: str, both: dict, space: spaces.Box, episode: int = EPISODE) -> None:
    entrants = {name: fed(one.add, transitions(space, one.n_envs, episode)) for name, one in both.items()}
    print_row(work, race(entrants))


def _samples(work: str, both: dict, batch: int) -> None:
    print_row(work, race({name: lambda one=one: one.sample(batch) for name, one in both.items()}))


def _steps(work: str, both: dict, space: spaces.Box, adds: int, batch: int, episode: int = EPISODE) -> None:
    def entrant(buffer: buffers.ReplayBuffer) -> Callable:
        calls = transitions(space, buffer.n_envs, episode)

        def step() -> None:
            for arguments in itertools.islice(calls, adds):
                buffer.add(*arguments)
            buffer.sample(batch)

        return step

    print_row(work, race({name: entrant(buffer) for name, buffer in both.items()}))


def _sb3_times() -> None:
    print_header("Inside Stable-Baselines3: 17 floats, episodes of 1,000 steps")
    both = pair(ITEMS, VECTORS, 16)
    _adds("In SB3, a million items: add, 16 environments", both, VECTORS)
    for batch in (32, 256, 4096):
        _samples(f"In SB3, a million items: sample {batch}", both, batch)
    classes = {"ours": sb3.ReplayBuffer, "SB3": buffers.NStepReplayBuffer}
    both = {name: filled(cls, ITEMS, VECTORS, 16, n_steps=3, gamma=0.99) for name, cls in classes.items()}
    _samples("In SB3, a million items: sample 256, 3-step", both, 256)
    both = pair(100_000, VECTORS, 1)
    _adds("In SB3, 100,000 items: add, 1 environment", both, VECTORS)
    _steps("In SB3, 100,000 items: SAC's step (add, sample 256)", both, VECTORS, 1, 256)
    _adds("In SB3, 100,000 items, episodes of 20: add, 1 environment", both, VECTORS, 20)
    _steps("In SB3, 100,000 items, episodes of 20: DQN's step (4 adds, sample 32)", both, VECTORS, 4, 32, 20)
    both = pair(5000, IMAGES, 1)
    _adds("In SB3, 5,000 images of 4×84×84: add", both, IMAGES)
    _samples("In SB3, 5,000 images of 4×84×84: sample 32", both, 32)


def _sb3_memory(size: int = 5000) -> None:
    print_header("Memory for images of 4×84×84", ("Buffer", "Ours", "SB3", "Share"))
    held = []
    for cls in (sb3.ReplayBuffer, buffers.ReplayBuffer):
        tracemalloc.start()
        buffer = filled(cls, size, IMAGES, 1)
        held.append(tracemalloc.get_traced_memory()[0] / 2**20)
        tracemalloc.stop()
        del buffer
    share = held[0] / held[1]
    print(
        f"| {size:,} stacks of 4×84×84 in SB3 | {held[0]:.0f} MiB | {held[1]:.0f} MiB | {share:.3f} |",
        flush=True,
    )


def torchrl_step(buffer: torchrl.data.ReplayBuffer) -> Callable[[torch.Tensor], None]:
    def plain(priorities: torch.Tensor) -> None:
        buffer.update_priority(buffer.sample(len(priorities), return_info=True)[1]["index"], priorities)

    def through_tensordict(priorities: torch.Tensor) -> None:
        buffer.update_tensordict_priority(buffer.sample(len(priorities)).set("td_error", priorities))

    return through_tensordict if isinstance(buffer, torchrl.data.TensorDictReplayBuffer) else plain


def sampler_step(buffer: torchrl.data.ReplayBuffer) -> Callable[[torch.Tensor], None]:
    sampler, storage = buffer.sampler, buffer.storage
    return lambda priorities: sampler.update_priority(sampler.sample(storage, len(priorities))[0], priorities)


def _race_steps(work: str, steps: dict[str, Callable], batch: int) -> None:
    def feed(calls: int) -> list[tuple[torch.Tensor]]:
        return [(row,) for row in torch.rand(calls, batch) + 0.01]

    print_row(f"{work}, batch {batch}", race({name: Fed(step, feed) for name, step in steps.items()}))


def _torchrl_times() -> None:
    print_header("Inside torchrl: sample + update, a million items of 17 floats")
    shapes = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()}
    data = TensorDict({name: torch.rand(ITEMS, *shape) for name, shape in shapes.items()}, [ITEMS])
    for cls in (torchrl.data.ReplayBuffer, torchrl.data.TensorDictReplayBuffer):
        both = {}
        for name, sampler in (("ours", PrioritizedSampler), ("torchrl", torchrl.data.PrioritizedSampler)):
            buffer = cls(storage=torchrl.data.LazyTensorStorage(ITEMS), sampler=sampler(ITEMS, 0.6, 0.4))
            buffer.update_priority(buffer.extend(data.copy()), torch.rand(ITEMS) + 0.01)
            both[name] = buffer
        for batch in (32, 256, 4096):
            _race_steps(
                f"In torchrl's `{cls.__name__}`",
                {name: torchrl_step(one) for name, one in both.items()},
                batch,
            )
    # The rest of a step is torchrl's own gather and bookkeeping, which is the same for both.
    _race_steps("the sampler's two calls alone", {name: sampler_step(one) for name, one in both.items()}, 256)


def main() -> None:
    _sb3_times()
    _sb3_memory()
    _torchrl_times()
