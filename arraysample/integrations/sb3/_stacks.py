"""Transitions between stacks of frames, with each frame stored once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ._arguments import Fields
from ._transitions import NOW_AND_NEXT, Transitions


class Stacks(Transitions):
    """A row or a tail holds only its stack's newest frame, flat. The older ones are in the rows before.

    Where they are not, they are kept as bytes: in a head, for an episode's first `obs`, and in a final, for
    a last `next_obs` that has other frames than its `obs`.
    """

    def __init__(
        self, length: int, envs: int, stack: np.dtype, action: np.dtype, alpha: float | None, depth: int
    ) -> None:
        self._depth, self._stack = depth, stack
        names = stack.names or ()
        for name in names:
            if not self._groupings(name):
                raise ValueError(
                    f"frame_stack is {depth}, but no axis of {name}, of shape {stack[name].shape}, is a "
                    "multiple of that. Pass the n_stack of the VecFrameStack."
                )
        frame = np.dtype(
            [(name, stack[name].base, (math.prod(stack[name].shape) // depth,)) for name in names]
        )
        super().__init__(length, envs, frame, action, alpha, spare=depth)
        # A field's stack is `[groups, depth, -1]`, where `groups` spans the axes before the stacked one.
        self._groups: dict[str, int] = {}
        self._preceding = np.zeros(self._tails.shape, np.int32)  # Rows before in the episode, up to `depth`.
        self._heads, self._finals = np.empty_like(self._tails), np.empty_like(self._tails)
        self._blank = bytes((depth - 1) * frame.itemsize)  # The head after a reset, which all such share.

    def _groupings(self, name: str) -> list[int]:
        """Return the `groups` for each axis that can be the stacked one, with the likeliest first."""
        shape, axes = self._stack[name].shape, [*reversed(range(self._stack[name].ndim))]
        if len(shape) == 3 and self._stack[name].base == np.uint8 and np.argmin(shape) == 0:
            axes = [0, 2, 1]  # SB3 takes this for an image whose channels come first.
        return [math.prod(shape[:axis]) for axis in axes if shape[axis] % self._depth == 0]

    def _split(self, stacks: np.ndarray, groups: int) -> np.ndarray:
        return stacks.reshape(self.envs, groups, self._depth, -1).swapaxes(1, 2)

    def _find_groups(self, name: str, obs: np.ndarray, next_obs: np.ndarray) -> int:
        """Find the stacked axis from a transition, since the space does not say how SB3 transposed it."""

        @np.errstate(all="ignore")
        def distance(groups: int) -> float:
            old, new = self._split(obs, groups)[:, 1:], self._split(next_obs, groups)[:, :-1]
            return np.nansum(np.abs(old.astype(float) - new))

        return min(self._groupings(name), key=distance)

    def _frames(self, stacks: Fields) -> np.ndarray:
        frames = np.empty((self.envs, self._depth), self.frame)
        for name, groups in self._groups.items():
            split = self._split(stacks[name], groups)
            frames[name].reshape(split.shape)[...] = split
        return frames

    def _unshifted(self, before: np.ndarray, after: np.ndarray, ended: list[int]) -> list[int]:
        """Return the environments that need a final, or raise.

        With `VecNormalize`, SB3 normalises an episode's last observation and undoes that, which changes it.
        """
        envs = []
        for name in self.names:
            for env, (old, new) in enumerate(zip(before[name], after[name], strict=True)):
                if old[1:].tobytes() == new[:-1].tobytes():
                    continue
                if env not in ended or old.dtype.kind != "f":
                    raise ValueError(
                        f"next_{name} of environment {env} is not its {name} shifted by one of {self._depth} "
                        "frames. frame_stack must be the n_stack of a VecFrameStack; otherwise leave it out."
                    )
                envs.append(env)
        return envs

    def add(self, obs: Fields, next_obs: Fields, outcome: Fields, ended: list[int]) -> None:
        if not self.count:
            self._groups = {name: self._find_groups(name, obs[name], next_obs[name]) for name in self.names}
        before, after = self._frames(obs), self._frames(next_obs)
        unshifted, beginning = self._unshifted(before, after, ended), self._beginning([before.tobytes()])
        row = self.count % self._ring
        self._preceding[row] = np.minimum(self._preceding[row - 1] + 1, self._depth)
        self._heads[row] = self._finals[row] = None
        for env in beginning:
            head = before[env, :-1].tobytes()
            self._preceding[row, env], self._heads[row, env] = 0, self._blank if head == self._blank else head
        for env in unshifted:
            self._finals[row, env] = after[env, :-1].tobytes()
        newest = {name: before[name][:, -1] for name in self.names}
        self._append(newest | outcome, beginning, [after.tobytes()], ended)

    def pairs(self, slots: np.ndarray) -> Fields:
        stacks = self.observations(
            slots, self.following(slots), NOW_AND_NEXT.repeat(len(slots), 1), self.names
        )
        return stacks | self.outcomes(slots, NOW_AND_NEXT[:1])

    def observations(
        self, slots: np.ndarray, following: np.ndarray, steps: np.ndarray, names: Sequence[str]
    ) -> Fields:
        depth, preceding = self._depth, self._preceding.take(slots)
        offsets = np.maximum(steps[..., None] + np.arange(1 - depth, 1), -preceding[:, None])
        found = super().observations(slots[:, None], following[:, None], offsets, names)

        def patch(entry: tuple[int, int], older: bytes, count: int) -> None:
            frames = np.frombuffer(older, self.frame)
            for name, value in found.items():
                value[entry][:count] = frames[name][-count:]

        missing = depth - 1 - preceding - steps
        for time, place in np.argwhere(missing > 0).tolist():
            head = self._heads.item(self._moved(slots.item(place), -preceding.item(place)))
            patch((time, place), head, missing.item(time, place))
        for time, place in np.argwhere(steps > following).tolist():
            if final := self._finals.item(self._moved(slots.item(place), following.item(place))):
                patch((time, place), final, depth - 1)
        return {name: self._joined(name, frames) for name, frames in found.items()}

    def _joined(self, name: str, frames: np.ndarray) -> np.ndarray:
        *leading, depth, size = frames.shape
        split = frames.reshape(*leading, depth, self._groups[name], size // self._groups[name])
        return np.ascontiguousarray(split.swapaxes(-2, -3)).reshape(*leading, *self._stack[name].shape)
