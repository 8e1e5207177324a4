"""Stable-Baselines3's replay buffer, with each observation stored once."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ..._arrays.frameworks import ArrayLike
from ..._checks.arguments import Integer, flag, item_count, real_number, whole_number
from ..._state.stateful import check_format
from ..._state.stream import Seed, seed_sequence
from ._arguments import Arguments, Fields, Observations
from ._format_1 import migrate
from ._stacks import Stacks
from ._transitions import Transitions

Samples: TypeAlias = ReplayBufferSamples | DictReplayBufferSamples

_FORMAT = 2
_CPU = torch.device("cpu")
ONE_STEP = np.array([[-1], [0]])  # The rows of a transition's `obs` and `next_obs`.


class _Dones:
    """Stands in for SB3's array, to which a model with `optimize_memory_usage` writes when it resets."""

    def __setitem__(self, position: int, done: bool) -> None:
        """`add` finds the reset by itself, and keeps the last transition true."""


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for any off-policy model, which stores each observation once.

    It serves Dict observations too. After the same `add` calls and under the same seed, its batches are those
    of SB3's own buffer. Where `obs` differs from the previous `next_obs`, the environment was reset, and its
    episode counts as truncated.

    Args:
        buffer_size: The number of transitions over all environments.
        observation_space: The space of one environment's observations.
        action_space: The space of one environment's actions.
        device: Where batches go. The transitions stay in the host's memory.
        n_envs: The number of environments.
        optimize_memory_usage: Changes nothing.
        handle_timeout_termination: Whether an episode that ends with `TimeLimit.truncated` in its info has
            a `dones` of 0, so that its value is bootstrapped.
        n_steps: How many rewards a target sums, unless the episode ends first. Above 1, batches have
            `discounts`.
        gamma: The discount of those rewards, which `n_steps` above 1 needs. Give the model's own.
        frame_stack: The `n_stack` of a `VecFrameStack`, so that each frame is stored once. Every key of a
            Dict observation must be stacked.
        compress: Store observations compressed with LZ4, in memory and in the buffer's file. It needs the
            lz4 package.
        alpha: For `PrioritizedDQN`, which sets it: how much priorities count in that model's draws.
        seed: A non-negative integer or a `SeedSequence`, for a generator that is saved with the buffer; by
            default draws come from NumPy's global generator, which a model's `seed` sets.
    """

    pos: int
    dones = _Dones()
    frame_stack, compress = 1, False
    _generator: np.random.RandomState | None = None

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
        gamma: float | None = None,
        *,
        frame_stack: Integer = 1,
        compress: bool = False,
        alpha: float | None = None,
        seed: Seed = None,
    ) -> None:
        n_envs = item_count(n_envs, "n_envs")
        rows = max(item_count(buffer_size, "buffer_size") // n_envs, 1)
        # The direct base would allocate its own arrays.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = item_count(n_steps, "n_steps")
        if gamma is None and self.n_steps > 1:
            raise ValueError(
                f"n_steps is {n_steps}, which needs the model's gamma, and SB3 does not pass that on. Give "
                f'replay_buffer_kwargs={{"n_steps": {n_steps}, "gamma": gamma}} to the model, or to its load.'
            )
        self.gamma = 1.0 if gamma is None else real_number(gamma, "gamma", 1.0)
        self.frame_stack, self.compress = item_count(frame_stack, "frame_stack"), flag(compress, "compress")
        if seed is not None:
            self._generator = np.random.RandomState(np.random.MT19937(seed_sequence(seed)))
        self._arguments = Arguments(observation_space, action_space, n_envs)
        self._store = self._new_store(alpha)

    def _new_store(self, alpha: float | None) -> Transitions:
        frame = np.dtype([(name, leaf.dtype, leaf.shape[1:]) for name, leaf in self._arguments.obs.items()])
        cls = Stacks if self.frame_stack > 1 else Transitions
        return cls(self.buffer_size, self.n_envs, frame, alpha, self.compress, self.frame_stack)

    @cached_property
    def _store(self) -> Transitions:
        """Convert a pickle of format 1 on first use, since until it is loaded it takes its memory twice."""
        count = self.pos + self.full * self.buffer_size
        self._store = migrate(self._format_1, count, self._new_store)
        del self._format_1
        return self._store

    def __getstate__(self) -> dict[str, Any]:
        store, attributes = self._store.pickled(), dict(self.__dict__)
        del attributes["_arguments"], attributes["_store"]
        return {"format": _FORMAT, "attributes": attributes, "store": store}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("This buffer", state["format"], _FORMAT)
        self.__dict__.update(state["attributes"])
        self._arguments = Arguments(self.observation_space, self.action_space, self.n_envs)
        if state["format"] == 1:
            self._format_1 = state
        else:
            self._store = (Stacks if self.frame_stack > 1 else Transitions).unpickled(state["store"])

    def __copy__(self) -> ReplayBuffer:
        return copy.deepcopy(self)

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

        Raises:
            ValueError: A value does not fit its space; or, with `frame_stack`, `next_obs` is not `obs`
                shifted by one frame. Nothing is stored.
        """
        arguments, store = self._arguments, self._store
        before = arguments.fields(obs, arguments.obs, "obs")
        after = arguments.fields(next_obs, arguments.next_obs, "next_obs")
        action, reward = arguments.action.exact(action), arguments.reward.exact(reward)
        ended, terminal = arguments.endings(done, infos if self.handle_timeout_termination else None)
        store.add(before, after, {"action": action, "reward": reward, "terminal": terminal}, ended)
        self.pos, self.full = store.count % self.buffer_size, store.count >= self.buffer_size

    def reset(self) -> None:
        """Forget every transition."""
        sampler = self._store.sampler
        self._store = self._new_store(None if sampler is None else sampler.alpha)
        super().reset()

    def sample(self, batch_size: Integer, env: VecNormalize | None = None) -> Samples:
        """Draw transitions, with the types, shapes and dtypes of SB3's own buffers.

        Args:
            batch_size: How many to draw. The draws are uniform and independent.
            env: The `VecNormalize` whose present statistics normalise observations and rewards; by default
                they come as they were added.

        Raises:
            ValueError: The buffer is empty.
        """
        return self._samples(self._store.draw(whole_number(batch_size, "batch_size"), self._random), env)

    @property
    def _random(self) -> Any:
        return self._generator or np.random

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:
        raise TypeError("This buffer has no array of transitions to index. Call sample(batch_size).")

    def _samples(self, slots: np.ndarray, env: VecNormalize | None) -> Samples:
        store = self._store
        if self.n_steps == 1:
            rows = store.pairs(slots, ONE_STEP)
            return self._tensors(rows, self._normalize_reward(rows["reward"][1, :, None], env), None, env)
        following, ahead = store.following(slots), np.arange(self.n_steps)[:, None]
        steps = np.minimum([[-1], [self.n_steps - 1]], following)
        rows = store.pairs(slots, steps)
        between = store.later(slots, np.minimum(ahead, following), ["action", "reward"])
        rows["action"][1] = between["action"][0]
        rewards = self._normalize_reward(between["reward"], env) * self.gamma ** ahead.astype(np.float32)
        rewards = np.where(ahead <= following, rewards, np.float32(0)).sum(0)[:, None]
        return self._tensors(rows, rewards, self.gamma ** (steps[1, :, None] + 1).astype(np.float32), env)

    def _tensors(
        self, rows: Fields, rewards: np.ndarray, discounts: np.ndarray | None, env: VecNormalize | None
    ) -> Samples:
        tensor = torch.from_numpy if self.device == _CPU else self._on_device
        actions = tensor(rows["action"][1].reshape(len(rewards), self.action_dim))
        dones = tensor(rows["terminal"][1, :, None])
        rest = dones, tensor(rewards), None if discounts is None else tensor(discounts)
        if not self._arguments.keyed:
            both = rows["obs"]
            before, after = self._normalize_obs(both[0], env), self._normalize_obs(both[1], env)
            return ReplayBufferSamples(tensor(before), actions, tensor(after), *rest)
        keys = self._arguments.keys.items()
        raw = ({key: rows[name][time] for name, key in keys} for time in (0, 1))
        before, after = (
            {key: tensor(value) for key, value in self._normalize_obs(obs, env).items()} for obs in raw
        )
        return DictReplayBufferSamples(before, actions, after, *rest)

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)
