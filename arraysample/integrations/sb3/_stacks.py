"""Transitions between stacks of frames, with each frame stored once."""

from __future__ import annotations

import math

import numpy as np

from ._arguments import Fields
from ._pieces import packed
from ._transitions import Transitions


class Stacks(Transitions):
    """A row holds only the newest frame of its `next_obs`, flat. Older ones are in rows before, or a head.

    Where an episode's last `next_obs` has other frames than its `obs`, it is kept whole, as a final.
    """

    def __init__(
        self, length: int, envs: int, stack: np.dtype, alpha: float | None, compress: bool, depth: int
    ) -> None:
        sizes = [
            (name, stack[name].base, (math.prod(stack[name].shape) // depth,)) for name in stack.names or ()
        ]
        super().__init__(length, envs, np.dtype(sizes), alpha, compress, depth)
        self._stack, self._finals = stack, np.empty_like(self._heads)
        # A field's stack is `[groups, depth, -1]`, where `groups` spans the axes before the stacked one.
        self._groups = {name: self._groupings(name)[0] for name in self.names}

    def _groupings(self, name: str) -> list[int]:
        """Return the `groups` for each axis that can be the stacked one, with the likeliest first."""
        shape, axes = self._stack[name].shape, [*reversed(range(self._stack[name].ndim))]
        if len(shape) == 3 and self._stack[name].base == np.uint8 and np.argmin(shape) == 0:
            axes = [0, 2, 1]  # SB3 takes this for an image whose channels come first.
        if all(length % self.depth for length in shape):
            raise ValueError(
                f"frame_stack is {self.depth}, but no axis of {name}, of shape {shape}, is a multiple of "
                "that. Pass the n_stack of the VecFrameStack."
            )
        return [math.prod(shape[:axis]) for axis in axes if shape[axis] % self.depth == 0]

    def _split(self, stacks: np.ndarray, groups: int) -> np.ndarray:
        return stacks.reshape(self.envs, groups, self.depth, -1).swapaxes(1, 2)

    def _find_groups(self, name: str, obs: np.ndarray, next_obs: np.ndarray) -> int:
        """Find the stacked axis from a transition, since the space does not say how SB3 transposed it."""

        @np.errstate(all="ignore")
        def distance(groups: int) -> float:
            old, new = self._split(obs, groups)[:, 1:], self._split(next_obs, groups)[:, :-1]
            return np.nansum(np.abs(old.astype(float) - new))

        return min(self._groupings(name), key=distance)

    def _frames(self, stacks: Fields) -> np.ndarray:
        frames = np.empty((self.envs, self.depth), self.frame)
        for name, groups in self._groups.items():
            split = self._split(stacks[name], groups)
            frames[name].reshape(split.shape)[...] = split
        return frames

    def add(self, obs: Fields, next_obs: Fields, outcome: Fields, ended: list[int]) -> None:
        if not self.count:
            self._groups = {name: self._find_groups(name, obs[name], next_obs[name]) for name in self.names}
        before, after = self._frames(obs), self._frames(next_obs)
        finals: list[bytes | None] = [None] * self.envs
        for name in self.names:
            for env, (old, new) in enumerate(zip(before[name], after[name], strict=True)):
                if old[1:].tobytes() == new[:-1].tobytes():
                    continue
                # With `VecNormalize`, SB3 normalises a last observation and undoes that, which changes it.
                if env not in ended or old.dtype.kind != "f":
                    raise ValueError(
                        f"next_{name} of environment {env} is not its {name} shifted by one of {self.depth} "
                        "frames. frame_stack must be the n_stack of a VecFrameStack; otherwise leave it out."
                    )
                finals[env] = packed(after[env].tobytes(), self._compress)
        self._finals[self.count % self._ring] = finals
        newest = {name: after[name][:, -1] for name in self.names}
        self._append(newest | outcome, [before.tobytes()], [after.tobytes()], ended)

    def pairs(self, slots: np.ndarray, steps: np.ndarray) -> Fields:
        where = self._moved(slots[:, None], steps[..., None] + np.arange(1 - self.depth, 1))
        found = self._rows.get(where, self.names)
        # A frame and those before it are in the next row's head, if it has one. Of two, the later counts.
        heads = self._heads.take(self._moved(where, 1))
        heads[1, :, -1] = self._finals.take(where[1, :, -1])
        for time, place, last in np.argwhere(heads).tolist():
            frames = self._unpacked([heads[time, place, last]])[-1 - last :]
            for name, value in found.items():
                value[time, place, : last + 1] = frames[name]
        outcomes = self._rows.get(where[..., -1], ("action", "reward", "terminal"))
        return outcomes | {name: self._joined(name, frames) for name, frames in found.items()}

    def _joined(self, name: str, frames: np.ndarray) -> np.ndarray:
        *leading, depth, size = frames.shape
        split = frames.reshape(*leading, depth, self._groups[name], size // self._groups[name])
        return np.ascontiguousarray(split.swapaxes(-2, -3)).reshape(*leading, *self._stack[name].shape)
