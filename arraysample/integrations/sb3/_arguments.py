"""Checking the arguments of Stable-Baselines3's `add` against the spaces."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from ..._arrays.casts import changed
from ..._arrays.frameworks import ArrayLike
from ..._checks.inputs import first_of, host_array

Observations = ArrayLike | Mapping[str, ArrayLike]
Fields = dict[str, np.ndarray]


class _Argument:
    """One array that `add` takes, with a leading axis of environments."""

    def __init__(self, label: str, shape: tuple[int, ...], dtype: Any) -> None:
        self.label, self.shape, self.dtype = label, shape, np.dtype(dtype)

    def exact(self, value: ArrayLike) -> np.ndarray:
        """Return the value in this shape and dtype, and contiguous."""
        if type(value) is not np.ndarray:
            value = host_array(value, self.label)
        if value.shape != self.shape:
            # It may lack or add axes of length 1, or come flat, as in SB3's own calls and buffer.
            flat = (self.shape[0], math.prod(self.shape[1:]))
            if value.squeeze().shape not in (_squeezed(self.shape), _squeezed(flat)):
                raise ValueError(
                    f"{self.label} has shape {value.shape}; with n_envs={flat[0]} it must be {self.shape}."
                )
            value = value.reshape(self.shape)
        if value.dtype != self.dtype and (lost := changed(value, self.dtype)).any():
            label, number = first_of(lost, value, self.label)
            raise ValueError(
                f"{label} is {number}, which would not survive as {self.dtype}. "
                "Check that the environment's values fit its spaces."
            )
        return np.ascontiguousarray(value, self.dtype)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


class Arguments:
    """What `add` takes. `keys` maps each field of an observation to its key in a Dict space, or to None."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, envs: int) -> None:
        self.keyed = isinstance(observation_space, spaces.Dict)
        leaves = observation_space.spaces if self.keyed else {None: observation_space}
        self.keys: dict[str, Any] = {f"obs[{key!r}]" if self.keyed else "obs": key for key in leaves}
        self.obs, self.next_obs = (
            {
                name: _Argument(prefix + name, (envs, *get_obs_shape(leaves[key])), leaves[key].dtype)
                for name, key in self.keys.items()
            }
            for prefix in ("", "next_")
        )
        action_dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype  # As in SB3.
        self.action = _Argument("action", (envs, *action_space.shape), action_dtype)
        self.reward = _Argument("reward", (envs,), np.float32)
        self._done = _Argument("done", (envs,), bool)

    def fields(self, given: Observations, arguments: dict[str, _Argument], label: str) -> Fields:
        """Return observations by field."""
        if not self.keyed:
            return {"obs": arguments["obs"].exact(given)}
        keys = list(self.keys.values())
        if not isinstance(given, Mapping) or any(key not in given for key in keys):
            raise ValueError(f"{label} must be a dict with the keys of the observation space, {keys}.")
        return {name: arguments[name].exact(given[key]) for name, key in self.keys.items()}

    def endings(
        self, done: ArrayLike, infos: Sequence[Mapping[str, Any]] | None
    ) -> tuple[list[int], np.ndarray]:
        """Return the environments that are done, and 1 for each that terminated: all, without `infos`."""
        done = self._done.exact(done)
        ended, terminal = done.nonzero()[0].tolist(), done.astype(np.float32)
        if ended and infos is not None and len(infos) != len(terminal):
            raise ValueError(
                f"infos has length {len(infos)}; pass a dict for each of {len(terminal)} environments."
            )
        for env in ended:
            terminal[env] = infos is None or not infos[env].get("TimeLimit.truncated", False)
        return ended, terminal
