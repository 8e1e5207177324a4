"""Stable-Baselines3's replay buffer, over a `TrajectoryBuffer`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ..._arrays.frameworks import ArrayLike
from ..._buffers.trajectory import TrajectoryBuffer
from ..._checks.arguments import Integer, item_count, real_number, whole_number
from ..._samplers.results import Batch
from .._seeds import global_seed
from ._recorder import Observations, Recorder, observation_fields

Samples: TypeAlias = ReplayBufferSamples | DictReplayBufferSamples

_FORMAT = 1
_CPU = torch.device("cpu")


class _Dones:
    """Stands in for SB3's array, to which a model with `optimize_memory_usage` writes when it resets."""

    def __setitem__(self, position: int, done: bool) -> None:
        """`add` finds the reset by itself, and keeps the last transition true."""


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for any off-policy model, which stores each observation once.

    It serves Dict observations too. An episode takes one row more than it has transitions. Where `obs`
    differs from the previous `next_obs`, the environment was reset, and its episode counts as truncated.
    The seed comes from NumPy's global generator, which a model's `seed` sets.

    Args:
        buffer_size: The number of rows over all environments.
        observation_space: The space of one environment's observations.
        action_space: The space of one environment's actions.
        device: Where batches go. The transitions stay in the host's memory.
        n_envs: The number of environments.
        optimize_memory_usage: Changes nothing.
        handle_timeout_termination: Whether an episode that ends with `TimeLimit.truncated` in its info has
            a `dones` of 0, so that its value is bootstrapped.
        n_steps: How many rewards a target sums, unless the episode ends first. Above 1, batches have
            `discounts`, and a transition is drawn once all its rewards are known.
        gamma: The discount of those rewards. Give the model's own.
        alpha: For `PrioritizedDQN`, which sets it: how much priorities count. By default draws are uniform.
    """

    pos: int
    dones = _Dones()

    def __init__(
        self,
        buffer_size: Integer,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: Integer = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: Integer = 1,
        gamma: float = 0.99,
        *,
        alpha: float | None = None,
    ) -> None:
        n_envs = item_count(n_envs, "n_envs")
        rows = max(item_count(buffer_size, "buffer_size") // n_envs, 1)
        # The direct base would allocate its own arrays.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = item_count(n_steps, "n_steps"), real_number(gamma, "gamma", 1.0)
        self._prioritized = alpha is not None
        # With fewer rows, a new episode could push out the last drawable step before it has one of its own.
        least = self.n_steps + 2 if self.n_steps > 1 else 2
        self._hold(
            TrajectoryBuffer(
                max(rows + 1, least) * n_envs,
                n_envs,
                windows={"action": [1], "reward": range(1, self.n_steps + 1)},
                n_step=self.n_steps,
                next_fields=[*observation_fields(observation_space), "terminal"],
                alpha=alpha or 0.0,
                batch_first=True,
                fill="zero",
                prioritized=self._prioritized,
                seed=global_seed(),
            )
        )

    def _hold(self, steps: TrajectoryBuffer) -> None:
        self._recorder = Recorder(steps, self.observation_space, self.action_space, self.n_envs)
        self._weighted = False  # Whether a model that applies importance weights has taken this buffer.

    def __getstate__(self) -> dict[str, Any]:
        attributes, recorder = dict(self.__dict__), self._recorder
        del attributes["_recorder"], attributes["_weighted"]
        return {
            "format": _FORMAT,
            "attributes": attributes,
            "steps": recorder.steps,
            "latest": recorder.latest,
            "ended": recorder.ended,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(
                f"This buffer has format {state['format']}, which is too new. Upgrade arraysample."
            )
        self.__dict__.update(state["attributes"])
        self._hold(state["steps"])
        self._recorder.latest, self._recorder.ended = state["latest"], state["ended"]

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[Mapping[str, Any]],
    ) -> None:
        """Store one transition of each environment. Every array has a leading axis of `n_envs`.

        Args:
            obs: The observations before the actions, not normalised; for a Dict space, a dict of them.
            next_obs: The observations after the actions. Where an episode ended, its final observation.
            action: The actions.
            reward: The rewards, not normalised.
            done: Whether the episode ended: terminated or truncated.
            infos: A dict for each environment, of which `"TimeLimit.truncated"` is read.
        """
        self._recorder.add(
            obs, next_obs, action, reward, done, infos if self.handle_timeout_termination else None
        )
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def reset(self) -> None:
        """Forget every transition."""
        self._recorder.latest = None
        self._recorder.steps.clear()
        super().reset()

    def sample(self, batch_size: Integer, env: VecNormalize | None = None) -> Samples:
        """Draw transitions, with the types, shapes and dtypes of SB3's own buffers.

        Args:
            batch_size: How many to draw. The draws are independent.
            env: The `VecNormalize` whose present statistics normalise observations and rewards; by default
                they come as they were added.

        Raises:
            ValueError: The buffer is empty.
        """
        if self._prioritized and not self._weighted:
            warnings.warn(
                "This buffer draws by priority, but only PrioritizedDQN applies importance weights and "
                "updates priorities. Any other model learns from biased batches; give it its own buffer.",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._samples(self._drawable().sample(whole_number(batch_size, "batch_size"), 1.0, False), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:
        raise TypeError("This buffer has no array of transitions to index. Call sample(batch_size).")

    def _drawable(self) -> TrajectoryBuffer:
        """Return the steps; or, while they all wait for rewards, a copy whose episodes are cut short."""
        steps = self._recorder.steps
        if self.n_steps > 1 and not steps.num_drawable and len(steps):
            steps = copy.deepcopy(steps)
            steps.end_episodes()
            steps.reseed(global_seed())
        return steps

    def _samples(self, batch: Batch, env: VecNormalize | None) -> Samples:
        data, later = batch.data, batch.next or {}
        tensor = torch.from_numpy if self.device == _CPU else self._on_device
        rewards, discounts = self._normalize_reward(data["reward"], env), None
        if self.n_steps > 1:
            powers = np.float32(self.gamma) ** np.arange(self.n_steps + 1, dtype=np.float32)
            if env is not None:  # The zeros beyond an episode's end must stay zeros.
                rewards = np.where(np.arange(self.n_steps) < batch.steps[:, None], rewards, np.float32(0))
            rewards, discounts = (
                rewards.dot(powers[:-1, None]),
                tensor(powers.take(batch.steps).reshape(-1, 1)),
            )
        actions = tensor(data["action"].reshape(len(rewards), self.action_dim))
        rest = tensor(later["terminal"].reshape(-1, 1)), tensor(rewards), discounts
        if "obs" in data:
            before, after = self._normalize_obs(data["obs"], env), self._normalize_obs(later["obs"], env)
            return ReplayBufferSamples(tensor(before), actions, tensor(after), *rest)
        fields = self._recorder.fields.items()
        before, after = (
            {
                key: tensor(value)
                for key, value in self._normalize_obs({key: row[name] for name, key in fields}, env).items()
            }
            for row in (data, later)
        )
        return DictReplayBufferSamples(before, actions, after, *rest)

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)
