"""Ape-X on CartPole: actors fill a shared buffer, and one learner prefetches its batches from it.

    python -m examples.apex_cartpole --folder apex-buffer --checkpoint apex-run   # one machine, no server
    python -m examples.apex_cartpole --checkpoint apex-run                        # Ray

With `--folder` the actors are plain processes, and the buffer is that folder. Without it they are Ray's, on a
private instance unless `--address` names a cluster. If the checkpoint folder holds a run, training continues
from it. It needs torch and gymnasium.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from arraysample import Batch, ReplayBuffer, attach, collate, load, save
from examples.local_ray import local_ray

if TYPE_CHECKING:
    from arraysample.integrations.ray import ShardedReplayBuffer

    Buffer = ReplayBuffer | ShardedReplayBuffer

CAPACITY = 200_000
N_STEP = 3
GAMMA = 0.99
BATCH_SIZE = 128
ROLLOUT = 100  # Environment steps between an actor's calls to `extend`.
WARM_UP = 1_000  # Items.
TARGET_PERIOD = 100  # Updates, as is the next.
SAVE_PERIOD = 1_000

Tensors = dict[str, torch.Tensor]
Weights = dict[str, np.ndarray]


def make_network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))


def td_errors(online: nn.Module, target: nn.Module, items: Tensors) -> torch.Tensor:
    with torch.no_grad():
        best = online(items["next_obs"]).argmax(1, keepdim=True)
        goal = items["reward"] + items["discount"] * target(items["next_obs"]).gather(1, best)[:, 0]
    return online(items["obs"]).gather(1, items["action"][:, None])[:, 0] - goal


class Actor:
    """Plays with its own rate of exploration, and sends 3-step transitions straight to the buffer."""

    def __init__(self, buffer: Buffer, epsilon: float, seed: int) -> None:
        torch.set_num_threads(1)
        self.buffer, self.epsilon, self.rng = buffer, epsilon, np.random.default_rng(seed)
        self.network = make_network().requires_grad_(False)
        self.env = gym.make("CartPole-v1")
        self.obs, _ = self.env.reset(seed=seed)
        self.score = 0.0
        self.waiting: deque[tuple[np.ndarray, int, float]] = deque()  # Steps that lack later rewards.

    def collect(self, weights: Weights) -> list[float]:
        """Play for a while with these weights, and return the scores of the episodes that ended."""
        self.network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        items, scores = [], []
        for _ in range(ROLLOUT):
            explore = self.rng.random() < self.epsilon
            action = int(self.rng.integers(2) if explore else self.network(torch.tensor(self.obs)).argmax())
            obs, reward, terminated, truncated, _ = self.env.step(action)
            self.waiting.append((self.obs, action, reward))
            self.obs, self.score = obs, self.score + reward
            while len(self.waiting) >= (1 if terminated or truncated else N_STEP):
                items.append(self.finish_oldest(terminated))
            if terminated or truncated:
                scores.append(self.score)
                self.obs, self.score = self.env.reset()[0], 0.0
        batch = collate(items, framework="torch")
        self.buffer.extend(batch, td_errors(self.network, self.network, batch).abs())
        return scores

    def finish_oldest(self, terminated: bool) -> dict[str, object]:
        reward = np.float32(sum(GAMMA**k * step[2] for k, step in enumerate(self.waiting)))
        discount = np.float32(0 if terminated else GAMMA ** len(self.waiting))
        obs, action, _ = self.waiting.popleft()
        return {"obs": obs, "action": action, "reward": reward, "discount": discount, "next_obs": self.obs}


def open_buffer(options: argparse.Namespace, checkpoint: Path | None) -> Buffer:
    """Return the buffer of a run that starts, or that resumes from `checkpoint`."""
    place = {"device": options.device, "framework": "torch"}
    if checkpoint and options.folder and options.folder.exists() and any(options.folder.iterdir()):
        return attach(options.folder, **place)  # It outlived the last run, and is newer than its checkpoint.
    if checkpoint:
        return load(checkpoint / "buffer", folder=options.folder, **place)
    if options.folder:
        return ReplayBuffer(CAPACITY, folder=options.folder, seed=options.seed, **place)
    from arraysample.integrations.ray import ShardedReplayBuffer

    return ShardedReplayBuffer(CAPACITY, options.shards, seed=options.seed, **place)


class Learner:
    def __init__(self, options: argparse.Namespace) -> None:
        torch.manual_seed(options.seed)
        self.online = make_network().to(options.device)
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3)
        self.updates = 0
        resuming = options.checkpoint and (options.checkpoint / "learner.pt").exists()
        self.buffer = open_buffer(options, options.checkpoint if resuming else None)
        if resuming:
            state = torch.load(options.checkpoint / "learner.pt", map_location="cpu")
            for name in ("online", "target", "optimizer"):
                getattr(self, name).load_state_dict(state[name])
            self.updates = state["updates"]
            print(f"Resumed at update {self.updates} with {len(self.buffer)} items.")

    def weights(self) -> Weights:
        """Return a copy, since it may be sent while the next update runs."""
        return {name: value.cpu().numpy().copy() for name, value in self.online.state_dict().items()}

    def learn(self, batch: Batch) -> None:
        errors = td_errors(self.online, self.target, batch.data)
        self.optimizer.zero_grad()
        (batch.weights * errors**2).mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 10.0)
        self.optimizer.step()
        self.buffer.update(batch, errors.abs())
        self.updates += 1
        if self.updates % TARGET_PERIOD == 0:
            self.target.load_state_dict(self.online.state_dict())

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save(self.buffer, folder / "buffer")
        state = {name: getattr(self, name).state_dict() for name in ("online", "target", "optimizer")}
        torch.save({**state, "updates": self.updates}, folder / "learner.draft")
        (folder / "learner.draft").replace(folder / "learner.pt")


Collect = Callable[[Weights], Future[list[float]]]  # Starts one rollout of one actor.

_actor: Actor  # In an actor's own process.


def _start_actor(folder: Path, epsilon: float, seed: int) -> None:
    global _actor
    _actor = Actor(attach(folder), epsilon, seed)  # On the CPU, wherever the learner's batches go.


def _collect(weights: Weights) -> list[float]:
    return _actor.collect(weights)


def start_actor(options: argparse.Namespace, buffer: Buffer, stack: ExitStack, *settings: float) -> Collect:
    if options.folder:
        spawn = multiprocessing.get_context("spawn")  # Neither torch's threads nor CUDA survive a fork.
        process = ProcessPoolExecutor(1, spawn, _start_actor, (options.folder, *settings))
        return partial(stack.enter_context(process).submit, _collect)
    import ray

    remote_actor = ray.remote(num_cpus=1 if options.address else 0)(Actor)  # Locally they share the cores.
    actor = remote_actor.remote(buffer, *settings)
    return lambda weights: actor.collect.remote(weights).future()


def train(options: argparse.Namespace) -> Learner:
    """Train in `options.folder`, or else on the Ray instance that is running."""
    torch.set_num_threads(1)
    learner = Learner(options)
    rates = np.geomspace(0.4, 0.02, options.actors).tolist()
    seeds = np.random.SeedSequence([options.seed, learner.updates]).generate_state(options.actors).tolist()
    with ExitStack() as stack:
        actors = [
            start_actor(options, learner.buffer, stack, *pair) for pair in zip(rates, seeds, strict=True)
        ]
        run(learner, actors, options)
    return learner


def run(learner: Learner, actors: Sequence[Collect], options: argparse.Namespace) -> None:
    buffer, scores = learner.buffer, deque(maxlen=100)
    running = {collect(learner.weights()): collect for collect in actors}

    def restart_finished_actors(timeout: float | None) -> None:
        for finished in wait(running, timeout, FIRST_COMPLETED).done:
            scores.extend(finished.result())
            collect = running.pop(finished)
            running[collect(learner.weights())] = collect

    while len(buffer) < WARM_UP:
        restart_finished_actors(None)
    with ThreadPoolExecutor(1) as prefetcher:
        upcoming = prefetcher.submit(buffer.sample, BATCH_SIZE)
        while learner.updates < options.updates:
            batch, upcoming = upcoming.result(), prefetcher.submit(buffer.sample, BATCH_SIZE)
            learner.learn(batch)
            restart_finished_actors(0)
            if learner.updates % SAVE_PERIOD == 0 or learner.updates == options.updates:
                mean = sum(scores) / max(1, len(scores))
                print(f"update {learner.updates}: {len(buffer)} items, the actors' mean return is {mean:.1f}")
                if options.checkpoint:
                    learner.save(options.checkpoint)
    for rollout in running:
        rollout.result()


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train Ape-X on CartPole.")
    parser.add_argument("--updates", type=int, default=2_000, help="gradient steps, resumed ones included")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--device", default="cpu", help='the learner\'s: "cpu", "cuda" or "cuda:N"')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--folder", type=Path, help="keep the buffer here, and use processes in place of Ray")
    where.add_argument("--address", help='a running Ray cluster, such as "auto"')
    options = parser.parse_args(arguments)
    if options.actors < 1:
        parser.error("--actors must be at least 1")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if options.folder:
        train(options)
    elif options.address:
        import ray  # Not at the top: `local_ray` has to set variables before Ray is imported.

        ray.init(options.address)
        train(options)
    else:
        with local_ray():
            train(options)


if __name__ == "__main__":
    main()
