"""Hindsight experience replay, on the buffer that stores each observation once."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from ..._checks.arguments import Integer, flag, whole_number
from ..._state.stream import Seed
from ._buffer import ONE_STEP, ReplayBuffer, Samples

_ACHIEVED, _DESIRED = "obs['achieved_goal']", "obs['desired_goal']"


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """SB3's `HerReplayBuffer` with the "future" strategy, which stores each observation once.

    A relabelled transition takes as its goal the `achieved_goal` after it or after a later transition of its
    episode. Episodes that are still open are drawn too, with the goals that they have reached so far.

    Args:
        buffer_size: The number of transitions over all environments.
        observation_space: A Dict space with the keys "achieved_goal" and "desired_goal".
        action_space: The space of one environment's actions.
        env: The environments, which the model passes. The first one's `compute_reward` gives the rewards of
            relabelled transitions. It gets a batch of goals, and empty infos.
        device: Where batches go. The transitions stay in the host's memory.
        n_envs: The number of environments.
        optimize_memory_usage: Changes nothing.
        handle_timeout_termination: As for `ReplayBuffer`.
        n_sampled_goal: How many relabelled transitions a batch has for each one that keeps its goal.
        goal_selection_strategy: Only "future".
        copy_info_dict: Only False.
        seed: As for `ReplayBuffer`.

    Raises:
        ValueError: A setting is one that only SB3's own class offers, or the space lacks a goal.
    """

    def __init__(
        self,
        buffer_size: Integer,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: Integer = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: Integer = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        seed: Seed = None,
    ) -> None:
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        if strategy != "future":
            raise ValueError(
                f'goal_selection_strategy is {strategy!r}. Pass "future", or use SB3\'s own HerReplayBuffer.'
            )
        if flag(copy_info_dict, "copy_info_dict"):
            raise ValueError("copy_info_dict is True, but no infos are kept. Use SB3's own HerReplayBuffer.")
        self.n_sampled_goal = whole_number(n_sampled_goal, "n_sampled_goal")
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self.env, self.copy_info_dict = env, False
        self.goal_selection_strategy = her.GoalSelectionStrategy.FUTURE
        settings = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *settings, seed=seed)
        if not {_ACHIEVED, _DESIRED} <= self._arguments.keys.keys():
            raise ValueError('observation_space must be a Dict with "achieved_goal" and "desired_goal".')

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"]["env"] = None  # `load_replay_buffer` passes the model's to `set_env`.
        return state

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as truncated, so that the next transitions begin new ones."""
        self._store.ended = set(range(self.n_envs))

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self.env is None:
            raise RuntimeError("This copy has no environment to compute rewards with. Call set_env(env).")
        infos: list[dict[str, Any]] = [{} for _ in desired]
        rewards = np.asarray(self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0])
        if rewards.size != len(desired):
            raise ValueError(
                f"compute_reward gave shape {rewards.shape} for {len(desired)} goals. It must take a batch "
                "of goals, and return a reward for each."
            )
        return rewards.ravel()

    def _samples(self, slots: np.ndarray, env: VecNormalize | None) -> Samples:
        store, rows = self._store, self._store.pairs(slots, ONE_STEP)
        rewards, kept = rows["reward"][1], len(slots) - int(self.her_ratio * len(slots))
        if kept < len(slots):
            steps = self._random.randint(store.following(slots[kept:]) + 1)
            goals = store.later(slots[kept:], steps, [_ACHIEVED])[_ACHIEVED]
            rewards[kept:] = self._rewards(rows[_ACHIEVED][1, kept:], goals)
            rows[_DESIRED] = np.concatenate([rows[_DESIRED][:, :kept], [goals, goals]], 1)
        return self._tensors(rows, self._normalize_reward(rewards[:, None], env), None, env)
