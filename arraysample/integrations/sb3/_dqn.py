"""DQN with prioritized replay. SB3's `DQN.train` has no hook for weights or priorities, so it is replaced."""

from __future__ import annotations

import io
import pathlib
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import DQNPolicy

from ..._checks.arguments import real_number
from ..._samplers.policies import MOST_EXPONENT
from ..._samplers.prioritized import PrioritizedSampler
from .._seeds import seed_from
from ._buffer import ReplayBuffer, Samples

# What a model has for `replay_buffer_class` if the user chose none. A saved DQN names one of SB3's.
_DEFAULT_CLASSES = (None, buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


class PrioritizedDQN(DQN):
    """SB3's DQN with prioritized replay (Schaul et al. 2016).

    A transition's priority is its absolute TD error, and a new one takes the largest so far. The Huber loss
    is weighted by importance weights, which are divided by the largest in the batch.

    Args:
        policy: As for `DQN`.
        env: As for `DQN`.
        args: `DQN`'s other arguments, by position.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        beta: How far the importance weights undo the bias of priorities at the start of `learn`, from 0 to 1.
            It rises linearly to 1 at the end.
        kwargs: `DQN`'s other arguments, by name. `n_steps` and `gamma` reach any buffer. A
            `replay_buffer_class` must derive from this module's `ReplayBuffer`.
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        *args: Any,
        alpha: float = 0.6,
        beta: float = 0.4,
        **kwargs: Any,
    ) -> None:
        self.alpha, self.beta = real_number(alpha, "alpha", MOST_EXPONENT), real_number(beta, "beta", 1.0)
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        chosen: Any = self.replay_buffer_class  # type: ignore[has-type]
        if chosen not in _DEFAULT_CLASSES and (
            not issubclass(chosen, ReplayBuffer) or issubclass(chosen, HerReplayBuffer)
        ):
            raise TypeError(
                f"replay_buffer_class is {chosen.__name__}, which keeps no priorities. Leave it out, or "
                "derive it from arraysample.integrations.sb3.ReplayBuffer."
            )
        n_steps: int = self.n_steps  # type: ignore[has-type]
        given: dict[str, Any] = self.replay_buffer_kwargs  # type: ignore[has-type]
        if "alpha" in given:
            raise TypeError("replay_buffer_kwargs has alpha. Pass it to PrioritizedDQN itself.")
        if n_steps > 1 and given.get("n_steps", n_steps) != n_steps:
            raise ValueError(
                f"n_steps is {n_steps}, but {given['n_steps']} in replay_buffer_kwargs. Pass one."
            )
        self.replay_buffer_class = ReplayBuffer if chosen in _DEFAULT_CLASSES else chosen
        # SB3 would warn that a custom class never gets `n_steps`. Both attributes are put back, so that a
        # saved model holds only what the user gave.
        self.n_steps = 1
        self.replay_buffer_kwargs = {"n_steps": n_steps, **given, "gamma": self.gamma, "alpha": self.alpha}
        try:
            super()._setup_model()
        finally:
            self.n_steps, self.replay_buffer_kwargs = n_steps, given
        self._own_buffer()

    def _own_buffer(self) -> tuple[ReplayBuffer, PrioritizedSampler]:
        """Return the buffer and its priorities, under this model's settings. The user may replace either."""
        buffer = self.replay_buffer
        if not isinstance(buffer, ReplayBuffer) or (sampler := buffer._store.sampler) is None:
            raise TypeError(
                "This replay buffer keeps no priorities. Use one that a PrioritizedDQN has filled."
            )
        if sampler.alpha != self.alpha:
            sampler.alpha = self.alpha
        buffer.gamma = float(self.gamma)
        if self.n_steps > 1:
            buffer.n_steps = self.n_steps
        return buffer, sampler

    def load_replay_buffer(
        self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load the transitions and priorities that `save_replay_buffer` wrote. It unpickles the file.

        Args:
            path: The file, from a `PrioritizedDQN`.
            truncate_last_traj: Changes nothing, since the buffer sees for itself whether an episode goes on.
        """
        previous = self.replay_buffer  # type: ignore[has-type]
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            self._own_buffer()
        except BaseException:
            self.replay_buffer = previous
            raise

    def _values_and_targets(self, samples: Samples) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.no_grad():
            best = self.q_net_target(samples.next_observations).amax(1, keepdim=True)
            discounts = self.gamma if samples.discounts is None else samples.discounts
            targets = samples.rewards + discounts * (1 - samples.dones) * best
        return self.q_net(samples.observations).gather(1, samples.actions.long())[:, 0], targets[:, 0]

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Learn from batches drawn by priority, and give their transitions new priorities.

        Args:
            gradient_steps: The number of batches.
            batch_size: The number of transitions in each.
        """
        (buffer, sampler), optimizer = self._own_buffer(), self.policy.optimizer
        self.policy.set_training_mode(True)
        self._update_learning_rate(optimizer)
        # The last rollout can overshoot the end, which makes the remaining progress negative.
        beta = 1 - (1 - self.beta) * max(self._current_progress_remaining, 0)
        total = 0.0
        sampler.reseed(seed_from(buffer._random))
        for _ in range(gradient_steps):
            draw = sampler.sample(batch_size, beta)
            slots = buffer._store.slots(*np.divmod(draw.indices, buffer.n_envs))
            values, targets = self._values_and_targets(buffer._samples(slots, self._vec_normalize_env))
            sampler.update(draw, (values.detach() - targets).abs())
            losses = torch.nn.functional.smooth_l1_loss(values, targets, reduction="none")
            loss = (buffer._on_device(draw.weights) * losses).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            total += loss.item()
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total / max(gradient_steps, 1))
        self.logger.record("train/beta", beta)
