"""Whole jobs: training in Stable-Baselines3 on our buffers and its own, and sequences against torchrl."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import stable_baselines3 as baselines
import torch
import torchrl.data
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from tensordict import TensorDict

from arraysample import TrajectoryBuffer
from arraysample.integrations import sb3
from benchmarks.timing import print_header, print_row, race

BITS, EPISODE = 12, 1000


def _model(algorithm: type, *arguments: object, **options: object) -> OffPolicyAlgorithm:
    model = algorithm(*arguments, device="cpu", **{"seed": 0, **options})
    model.set_logger(Logger(None, []))
    return model


def _flipping(**options: object) -> OffPolicyAlgorithm:
    return _model(baselines.DQN, "MultiInputPolicy", BitFlippingEnv(BITS), **options)


def _train(work: str, build: Callable, classes: tuple[type, type | None], warm_up: int, steps: int) -> None:
    """Race `learn`, with its environment, network and optimizer, after `warm_up` steps of collecting."""
    entrants = {}
    for name, cls in zip(("ours", "SB3"), classes, strict=True):
        model = build(replay_buffer_class=cls, learning_starts=warm_up).learn(warm_up)
        entrants[name] = partial(model.learn, steps, reset_num_timesteps=False)
    print_row(work, {name: seconds / steps for name, seconds in race(entrants).items()})


def training() -> None:
    print_header("A step of training in Stable-Baselines3, with its default settings, on the CPU")
    plain, hindsight = (sb3.ReplayBuffer, None), (sb3.HerReplayBuffer, baselines.HerReplayBuffer)
    _train("DQN on CartPole", partial(_model, baselines.DQN, "MlpPolicy", "CartPole-v1"), plain, 5000, 100)
    _train("SAC on Pendulum", partial(_model, baselines.SAC, "MlpPolicy", "Pendulum-v1"), plain, 5000, 5)
    _train(f"DQN with hindsight replay on {BITS} bits", _flipping, hindsight, 5000, 60)


def _success(model: OffPolicyAlgorithm, episodes: int = 100) -> float:
    env, reached = BitFlippingEnv(BITS), 0
    for episode in range(episodes):
        obs, done = env.reset(seed=episode)[0], False
        while not done:
            obs, _, terminated, truncated, info = env.step(model.predict(obs, deterministic=True)[0])
            done = terminated or truncated
        reached += info["is_success"]
    return reached / episodes


def hindsight(steps: int = 12_000, seeds: range = range(2)) -> None:
    title = f"How often DQN reaches its goal after {steps:,} steps of flipping {BITS} bits"
    print_header(title, ("Buffer", f"Share of 100 episodes, for each of {len(seeds)} seeds"))
    classes = {"ours": sb3.HerReplayBuffer, "SB3's HER": baselines.HerReplayBuffer, "no hindsight": None}
    options = {"buffer_size": steps, "learning_rate": 2e-3, "batch_size": 128, "gamma": 0.9}
    build = partial(_flipping, target_update_interval=200, **options)
    for name, cls in classes.items():
        models = (build(replay_buffer_class=cls, seed=seed) for seed in seeds)
        print(
            f"| {name} | {', '.join(f'{_success(model.learn(steps)):.2f}' for model in models)} |", flush=True
        )


def _sequences(work: str, size: int, shape: tuple[int, ...], dtype: type, batch: int, length: int) -> None:
    rng, ends = np.random.default_rng(0), np.arange(size) % EPISODE == EPISODE - 1
    steps = {
        "obs": rng.integers(0, 255, (size, *shape), np.uint8).astype(dtype, copy=False),
        "action": rng.random((size, 6), np.float32),
        "reward": rng.random(size, np.float32),
    }
    windows = dict.fromkeys(steps, range(length))
    options = {"batch_first": True, "prioritized": False, "framework": "torch"}
    ours = TrajectoryBuffer(size, windows=windows, autoreset="same_step", **options)
    ours.extend({name: value[:, None] for name, value in steps.items()}, ends[:, None])

    storage = torchrl.data.LazyTensorStorage(size)
    # With `cache_values` it finds the episodes once. A job that adds steps pays for that after each.
    sampler = torchrl.data.SliceSampler(slice_len=length, end_key=("next", "done"), cache_values=True)
    theirs = torchrl.data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=batch * length)
    theirs.extend(TensorDict({**steps, "next": {"done": ends[:, None]}}, [size]))
    assert ours.sample(batch).data["obs"].shape == theirs.sample().reshape(batch, length)["obs"].shape
    print_row(work, race({"ours": partial(ours.sample, batch), "torchrl": theirs.sample}))


def sequences() -> None:
    print_header("Drawing sequences as tensors, against torchrl's SliceSampler with its cache on")
    _sequences("256 of 4 steps of 17 floats, from a million", 1_000_000, (17,), np.float32, 256, 4)
    _sequences("32 of 64 steps of 17 floats, from a million", 1_000_000, (17,), np.float32, 32, 64)
    _sequences("16 of 64 images of 64×64×3, from 20,000", 20_000, (64, 64, 3), np.uint8, 16, 64)


def main() -> None:
    torch.set_num_threads(1)
    training()
    sequences()
    hindsight()
