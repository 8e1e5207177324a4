"""Turning Stable-Baselines3's transitions into rows of a `TrajectoryBuffer`.

A row holds an observation, and the action, reward and `terminal` flag that led to it. So a transition is one
new row, for its `next_obs`, and can be drawn at once. An episode's first observation takes a row of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from ..._arrays.casts import changed
from ..._arrays.frameworks import ArrayLike
from ..._buffers.trajectory import TrajectoryBuffer
from ..._checks.inputs import first_of, host_array

Observations = ArrayLike | Mapping[str, ArrayLike]

_ndarray = np.ndarray


class _Argument:
    """One array that `add` takes, with a leading axis of environments."""

    __slots__ = ("dtype", "label", "shape")

    def __init__(self, label: str, shape: tuple[int, ...], dtype: Any) -> None:
        self.label, self.shape, self.dtype = label, shape, np.dtype(dtype)

    def shaped(self, value: ArrayLike) -> np.ndarray:
        """Return the value in this shape. It may lack or add axes of length 1, as SB3's own calls do."""
        if type(value) is not _ndarray:
            value = host_array(value, self.label)
        if value.shape == self.shape:
            return value
        # Each environment's value may also come flat, as SB3's own buffer keeps actions.
        flat = (self.shape[0], math.prod(self.shape[1:]))
        if value.squeeze().shape not in (_squeezed(self.shape), _squeezed(flat)):
            raise ValueError(
                f"{self.label} has shape {value.shape}; with n_envs={self.shape[0]} it must be {self.shape}."
            )
        return value.reshape(self.shape)

    def exact(self, value: ArrayLike) -> np.ndarray:
        """Return the value in this shape and dtype, and contiguous."""
        if type(value) is not _ndarray or value.shape != self.shape:
            value = self.shaped(value)
        if value.dtype != self.dtype and (lost := changed(value, self.dtype)).any():
            label, number = first_of(lost, value, self.label)
            raise ValueError(
                f"{label} is {number}, which would not survive as {self.dtype}. "
                "Check that the environment's values fit its spaces."
            )
        return np.ascontiguousarray(value, self.dtype)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def observation_fields(space: spaces.Space) -> dict[str, str | None]:
    """Return the rows' fields for an observation, each with its key in a Dict space, or else None."""
    if isinstance(space, spaces.Dict):
        return {f"obs[{key!r}]": key for key in space.spaces}
    return {"obs": None}


class Recorder:
    """Writes transitions to `steps`, and finds where episodes begin.

    `latest` has the bytes of each observation field as the last transition left it, or is None if every
    environment begins an episode. `ended` lists the environments whose last transition was `done`.
    """

    def __init__(
        self, steps: TrajectoryBuffer, observation_space: spaces.Space, action_space: spaces.Space, envs: int
    ) -> None:
        self.steps, self.fields = steps, observation_fields(observation_space)
        self.latest: list[bytes] | None = None
        self.ended: list[int] = []
        self._keys = list(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else None
        leaves = [observation_space] if self._keys is None else list(observation_space.spaces.values())
        self._obs, self._next_obs = (
            [
                _Argument(prefix + name, (envs, *get_obs_shape(space)), space.dtype)
                for name, space in zip(self.fields, leaves, strict=True)
            ]
            for prefix in ("", "next_")
        )
        action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype  # As in SB3.
        self._action = _Argument("action", (envs, *action_space.shape), action_dtype)
        self._reward = _Argument("reward", (envs,), np.float32)
        self._done = _Argument("done", (envs,), bool)
        self._never, self._none_done = np.zeros(envs, bool), bytes(envs)
        self._no_terminal = np.zeros(envs, np.float32)

    def _leaves(self, observations: Observations, arguments: list[_Argument], name: str) -> list[np.ndarray]:
        keys = self._keys or []
        if not isinstance(observations, Mapping) or any(key not in observations for key in keys):
            raise ValueError(f"{name} must be a dict with the keys of the observation space, {keys}.")
        return [argument.exact(observations[key]) for argument, key in zip(arguments, keys, strict=True)]

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        """Store a transition of each environment. Without `infos`, every `done` is a termination."""
        if self._keys is None:
            first, last = self._obs[0].exact(obs), self._next_obs[0].exact(next_obs)
            before, row = [first], {"obs": last}
            # The sizes are equal, so this compares the bytes without a copy.
            continues, latest = (
                self.latest is not None and self.latest[0].startswith(first.data),
                [last.tobytes()],
            )
        else:
            before, after = (
                self._leaves(obs, self._obs, "obs"),
                self._leaves(next_obs, self._next_obs, "next_obs"),
            )
            row = dict(zip(self.fields, after, strict=True))
            continues = [leaf.tobytes() for leaf in before] == self.latest
            latest = [leaf.tobytes() for leaf in after]
        row["action"], row["reward"] = self._action.shaped(action), self._reward.shaped(reward)
        row["terminal"], ended = self._no_terminal, []
        if type(done) is not _ndarray or done.tobytes() != self._none_done:
            ended = self._done.exact(done).nonzero()[0].tolist()
            row["terminal"] = self._terminal(ended, infos)
        if self.ended or not continues:
            self._begin_episodes(before, row)

        # If this is interrupted, the next transition begins an episode, and so cannot join the wrong row.
        previous, self.latest = self.latest, None
        try:
            self.steps.add(row, self._never)
        except (TypeError, ValueError):  # It has stored nothing.
            self.latest = previous
            self._check_casts(row)
            raise
        if ended:
            self.steps.end_episodes(self._env_ids(ended))
        self.ended, self.latest = ended, latest

    def _env_ids(self, envs: list[int]) -> np.ndarray | None:
        """Return a sorted list of environments in the form that the buffer checks fastest."""
        return None if len(envs) == len(self._never) else np.array(envs, np.int64)

    def _terminal(self, ended: list[int], infos: Sequence[Mapping[str, Any]] | None) -> np.ndarray:
        terminal = self._no_terminal.copy()
        if ended and infos is not None and len(infos) != len(terminal):
            raise ValueError(
                f"infos has length {len(infos)}; pass a dict for each of {len(terminal)} environments."
            )
        for env in ended:
            terminal[env] = infos is None or not infos[env].get("TimeLimit.truncated", False)
        return terminal

    def _check_casts(self, row: dict[str, np.ndarray]) -> None:
        row["action"], row["reward"] = self._action.exact(row["action"]), self._reward.exact(row["reward"])

    def _begin_episodes(self, obs: list[np.ndarray], row: dict[str, np.ndarray]) -> None:
        """Store `obs` for the environments that do not go on from their last row."""
        self._check_casts(row)  # The transition must not be refused once these rows are stored.
        count = len(self._never)
        envs = list(range(count))
        if self.latest is not None and len(self.ended) < count:
            reset = set(self.ended)
            for leaf, known in zip(obs, self.latest, strict=True):
                if (given := leaf.tobytes()) != known:
                    # Each environment's bytes are compared as one string, so that NaN equals itself.
                    text = f"S{len(known) // count}"
                    reset.update(
                        (np.frombuffer(given, text) != np.frombuffer(known, text)).nonzero()[0].tolist()
                    )
            envs = sorted(reset)
        # Nothing led to a first observation, so its row's other fields are never read.
        first = {**row, **dict(zip(self.fields, obs, strict=True))}
        unsignalled, env_ids = self.latest is None or envs != self.ended, self._env_ids(envs)
        if env_ids is not None:
            first = {name: value.take(env_ids, 0) for name, value in first.items()}
        self.latest = None
        if unsignalled:
            self.steps.end_episodes(env_ids)
        self.steps.add(first, self._never[: len(envs)], env_ids)
