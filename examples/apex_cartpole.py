"""Ape-X on CartPole: actors fill a sharded buffer, and one learner prefetches its batches from it.

    python -m examples.apex_cartpole --checkpoint apex-run

It starts a private Ray instance on this machine, unless `--address` names a cluster. If the checkpoint folder
holds a run, training continues from it. It needs torch, gymnasium and Ray.
"""

from __future__ import annotations

import argparse
import copy
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from arraysample import Batch, collate, load, save
from examples.local_ray import local_ray

if TYPE_CHECKING:
    from arraysample.integrations.ray import ShardedReplayBuffer

N_STEP = 3
GAMMA = 0.99
BATCH_SIZE = 128
ROLLOUT = 100  # Environment steps between an actor's calls to `extend`.
WARM_UP = 1_000  # Items.
TARGET_PERIOD = 100  # Updates, as is the next.
SAVE_PERIOD = 1_000

Tensors = dict[str, torch.Tensor]


def make_network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))


def td_errors(online: nn.Module, target: nn.Module, items: Tensors) -> torch.Tensor:
    with torch.no_grad():
        best = online(items["next_obs"]).argmax(1, keepdim=True)
        goal = items["reward"] + items["discount"] * target(items["next_obs"]).gather(1, best)[:, 0]
    return online(items["obs"]).gather(1, items["action"][:, None])[:, 0] - goal


class Actor:
    """Plays with its own rate of exploration, and sends 3-step transitions straight to the shards."""

    def __init__(self, buffer: ShardedReplayBuffer, epsilon: float, seed: int) -> None:
        torch.set_num_threads(1)
        self.buffer, self.epsilon, self.rng = buffer, epsilon, np.random.default_rng(seed)
        self.network = make_network().requires_grad_(False)
        self.env = gym.make("CartPole-v1")
        self.obs, _ = self.env.reset(seed=seed)
        self.score = 0.0
        self.waiting: deque[tuple[np.ndarray, int, float]] = deque()  # Steps that lack later rewards.

    def collect(self, weights: dict[str, np.ndarray]) -> list[float]:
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


class Learner:
    def __init__(self, options: argparse.Namespace) -> None:
        from arraysample.integrations.ray import ShardedReplayBuffer

        torch.manual_seed(options.seed)
        self.online = make_network().to(options.device)
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3)
        self.updates = 0
        if options.checkpoint and (options.checkpoint / "learner.pt").exists():
            self.buffer = load(options.checkpoint / "buffer", device=options.device)
            state = torch.load(options.checkpoint / "learner.pt", map_location="cpu")
            for name in ("online", "target", "optimizer"):
                getattr(self, name).load_state_dict(state[name])
            self.updates = state["updates"]
            print(f"Resumed at update {self.updates} with {len(self.buffer)} items.")
        else:
            self.buffer = ShardedReplayBuffer(
                200_000, options.shards, device=options.device, framework="torch", seed=options.seed
            )

    def weights(self) -> dict[str, np.ndarray]:
        return {name: value.cpu().numpy() for name, value in self.online.state_dict().items()}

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


def train(options: argparse.Namespace) -> Learner:
    """Train on the Ray instance that is running."""
    import ray

    torch.set_num_threads(1)
    learner = Learner(options)
    buffer, scores = learner.buffer, deque(maxlen=100)
    rates = np.geomspace(0.4, 0.02, options.actors).tolist()
    seeds = np.random.SeedSequence([options.seed, learner.updates]).generate_state(options.actors).tolist()
    remote_actor = ray.remote(num_cpus=1 if options.address else 0)(Actor)  # Locally they share the cores.
    actors = [remote_actor.remote(buffer, rate, seed) for rate, seed in zip(rates, seeds, strict=True)]
    running = {actor.collect.remote(learner.weights()): actor for actor in actors}

    def restart_finished_actors(timeout: float | None) -> None:
        for finished in ray.wait(list(running), timeout=timeout)[0]:
            scores.extend(ray.get(finished))
            actor = running.pop(finished)
            running[actor.collect.remote(learner.weights())] = actor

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
    ray.get(list(running))
    return learner


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train Ape-X on CartPole.")
    parser.add_argument("--updates", type=int, default=2_000, help="gradient steps, resumed ones included")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--device", default="cpu", help='the learner\'s: "cpu", "cuda" or "cuda:N"')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    parser.add_argument("--address", help='a running Ray cluster, such as "auto"')
    options = parser.parse_args(arguments)
    if options.actors < 1:
        parser.error("--actors must be at least 1")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if options.address:
        import ray  # Not at the top: `local_ray` has to set variables before Ray is imported.

        ray.init(options.address)
        train(options)
    else:
        with local_ray():
            train(options)


if __name__ == "__main__":
    main()
