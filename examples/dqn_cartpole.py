"""Train double DQN on CartPole with vector environments, 3-step targets and prioritized replay.

    python examples/dqn_cartpole.py --checkpoint run.pt --plot curve.svg

If the checkpoint exists, the run continues from it. It needs torch and gymnasium, and matplotlib to plot.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from arraysample import TrajectoryBuffer

NUM_ENVS = 8
N_STEP = 3
GAMMA = 0.99
BATCH_SIZE = 128
WARM_UP = 1_000  # Environment steps, as are the next three.
TARGET_PERIOD = 800
EXPLORATION = 10_000
ANNEALING = 60_000
RECENT = 100  # Episodes in the mean return.

ENV_STATE = ("state", "steps", "prev_done")  # With its generator, all that CartPole's vector form keeps.


class Trainer:
    def __init__(self, device: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.device = device
        self.buffer = TrajectoryBuffer(
            100_000,
            num_envs=NUM_ENVS,
            windows={"reward": range(N_STEP), "terminated": range(N_STEP)},
            n_step=N_STEP,
            next_fields=["obs"],
            autoreset="next_step",
            device=device,
            framework="torch",
            seed=seed,
        )
        layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        self.online = nn.Sequential(*layers).to(device)
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3)
        self.envs = gym.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="vector_entry_point")
        self.obs, _ = self.envs.reset(seed=seed)
        self.steps = 0
        self.scores = np.zeros(NUM_ENVS)
        self.episodes: list[tuple[int, float]] = []  # The step at which each ended, and its return.

    def act(self) -> None:
        """Take one step in every environment, and store it."""
        with torch.no_grad():
            greedy = self.online(torch.as_tensor(self.obs, device=self.device)).argmax(1).cpu()
        explore = torch.rand(NUM_ENVS) < max(0.02, 1 - self.steps / EXPLORATION)
        action = torch.where(explore, torch.randint(2, (NUM_ENVS,)), greedy).numpy()
        obs, reward, terminated, truncated, _ = self.envs.step(action)
        done = terminated | truncated
        # The buffer knows that the row after `done` holds only a final observation.
        self.buffer.add({"obs": self.obs, "action": action, "reward": reward, "terminated": terminated}, done)
        self.obs = obs
        self.steps += NUM_ENVS
        self.scores += reward
        self.episodes += [(self.steps, score) for score in self.scores[done].tolist()]
        self.scores[done] = 0

    def learn(self) -> None:
        batch = self.buffer.sample(BATCH_SIZE, beta=min(1.0, 0.4 + 0.6 * self.steps / ANNEALING))
        data, next_obs = batch.data, batch.next["obs"]
        with torch.no_grad():
            discounts = GAMMA ** torch.arange(N_STEP, device=self.device)[:, None]
            rewards = (discounts * data["reward"] * batch.masks["reward"]).sum(0)
            alive = ~(data["terminated"] & batch.masks["terminated"]).any(0)
            value = self.target(next_obs).gather(1, self.online(next_obs).argmax(1, keepdim=True))[:, 0]
            target = rewards + alive * GAMMA**batch.steps * value
        error = self.online(data["obs"]).gather(1, data["action"][:, None])[:, 0] - target
        self.optimizer.zero_grad()
        (batch.weights * error**2).mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 10.0)
        self.optimizer.step()
        self.buffer.update(batch, error.abs())
        if self.steps % TARGET_PERIOD == 0:
            self.target.load_state_dict(self.online.state_dict())

    def save(self, path: Path) -> None:
        """Write one file, so that the buffer always matches the episodes in progress."""
        envs = self.envs.unwrapped
        state = {
            **{
                name: getattr(self, name).state_dict() for name in ("buffer", "online", "target", "optimizer")
            },
            "envs": {name: torch.tensor(getattr(envs, name)) for name in ENV_STATE},
            "generators": (torch.get_rng_state(), envs.np_random.bit_generator.state),
            "progress": (self.steps, self.episodes, torch.tensor(self.obs), torch.tensor(self.scores)),
        }
        draft = path.with_name(path.name + ".draft")
        torch.save(state, draft)
        draft.replace(path)

    def resume(self, path: Path) -> None:
        state, envs = torch.load(path, map_location="cpu"), self.envs.unwrapped
        for name in ("buffer", "online", "target", "optimizer"):
            getattr(self, name).load_state_dict(state[name])
        for name in ENV_STATE:
            setattr(envs, name, state["envs"][name].numpy())
        torch_generator, envs.np_random.bit_generator.state = state["generators"]
        torch.set_rng_state(torch_generator)
        self.steps, self.episodes, obs, scores = state["progress"]
        self.obs, self.scores = obs.numpy(), scores.numpy()


def mean_return(episodes: Sequence[tuple[int, float]]) -> float:
    recent = episodes[-RECENT:]
    return sum(score for _, score in recent) / max(1, len(recent))


def show_progress(steps: int, total: int, mean: float) -> None:
    bar = "#" * (30 * min(steps, total) // total)
    print(f"\r[{bar:30}] {steps}/{total} steps, mean return {mean:5.1f}", end="", file=sys.stderr, flush=True)


def plot(episodes: Sequence[tuple[int, float]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    steps, scores = np.reshape(episodes, (-1, 2)).T
    means = [mean_return(episodes[: count + 1]) for count in range(len(episodes))]
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, scores, color="#b7cde3", linewidth=0.7, label="Each episode")
    axes.plot(steps, means, color="#14508c", linewidth=2, label=f"Mean of the last {RECENT}")
    axes.axhline(195, color="#666666", linestyle=":", label="195")
    axes.set(xlabel="Environment steps", ylabel="Return", title="DQN on CartPole-v1", ylim=(0, 520))
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main(arguments: Sequence[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description="Train double DQN on CartPole.")
    parser.add_argument("--steps", type=int, default=60_000, help="environment steps, resumed ones included")
    parser.add_argument("--device", default="cpu", help='"cpu", "cuda" or "cuda:N"')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
    parser.add_argument("--save-every", type=int, default=10_000, help="steps between checkpoints")
    parser.add_argument("--plot", type=Path, help="an image file for the learning curve")
    options = parser.parse_args(arguments)
    if min(options.steps, options.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    trainer = Trainer(options.device, options.seed)
    if options.checkpoint and options.checkpoint.exists():
        trainer.resume(options.checkpoint)
        print(f"Resumed at step {trainer.steps}.")
    while trainer.steps < options.steps:
        trainer.act()
        if trainer.steps >= WARM_UP:
            trainer.learn()
        last = trainer.steps >= options.steps
        if options.checkpoint and (last or trainer.steps % options.save_every < NUM_ENVS):
            trainer.save(options.checkpoint)
        if last or trainer.steps % 500 < NUM_ENVS:
            show_progress(trainer.steps, options.steps, mean_return(trainer.episodes))
    count = min(RECENT, len(trainer.episodes))
    print(f"\nMean return of the last {count} episodes: {mean_return(trainer.episodes):.1f}")
    if options.plot:
        plot(trainer.episodes, options.plot)
    return trainer


if __name__ == "__main__":
    main()
