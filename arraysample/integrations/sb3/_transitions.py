"""The newest transitions of each environment, with each observation stored once.

A row holds a transition's `next_obs`, action, reward and `terminal` flag. Its `obs` is in the row before; or,
if it begins an episode, in its head. So the ring has one row for each transition, however short the episodes
are, and the newest can be drawn at once. A `TrajectoryBuffer` takes one more row for each episode.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..._buffers.replay import ReplayBuffer
from ..._samplers.prioritized import PrioritizedSampler
from ._arguments import Fields
from ._pieces import in_pieces, packed, unpacked

_OPEN = 2**31 - 1
_bytes = np.ndarray.tobytes


class Transitions:
    """`count` calls of `add` were made, and the last `length` are held.

    The ring has `depth` spare rows for the oldest `obs`, and one that `add` fills before it counts it, so
    that an interrupt tears nothing.

    Attributes:
        frame: The fields of a row's observation.
        sampler: The priorities, if any, at `position * envs + env`, for SB3's position in its ring.
        first: After a migration, the first call of each environment whose transition can be drawn.
    """

    def __init__(
        self, length: int, envs: int, frame: np.dtype, alpha: float | None, compress: bool, depth: int
    ) -> None:
        self.length, self.envs, self.frame, self.depth, self.count = length, envs, frame, depth, 0
        self.names, self._compress, self._ring = frame.names or (), compress, length + depth + 1
        self._new_rows = partial(
            ReplayBuffer, self._ring * envs, prioritized=False, compress=self.names if compress else ()
        )
        self._rows = self._new_rows()
        # Whether `extend`, which is quicker than `write`, is known to fill the next row. A failure or a
        # pickle leaves that in doubt.
        self._at_cursor = False
        self.sampler = None if alpha is None else PrioritizedSampler(length * envs, alpha)
        # How many transitions follow in the episode. For an open one, `following` finds that from the age.
        self._following = np.zeros((self._ring, envs), np.int32)
        self._heads = np.empty((self._ring, envs), object)
        self._starts = [0] * envs  # The call that began each environment's last episode.
        self._latest = [bytes(envs)]  # Each field of the last `next_obs`. As bytes, NaN equals itself.
        self.ended = set(range(envs))  # The environments whose next transition begins an episode.
        self.first: list[int] = []

    def pickled(self) -> dict[str, Any]:
        rows, pieces = in_pieces(self._rows, self._new_rows, self._compress)
        return {**self.__dict__, "_rows": rows, "_at_cursor": False, "pieces": pieces}

    @classmethod
    def unpickled(cls, state: dict[str, Any]) -> Transitions:
        store = object.__new__(cls)
        store.__dict__.update({name: value for name, value in state.items() if name != "pieces"})
        return store

    def add(self, obs: Fields, next_obs: Fields, outcome: Fields, ended: list[int]) -> None:
        """Store a transition of each environment. `ended` lists those whose episodes end with it."""
        given, latest = list(map(_bytes, obs.values())), list(map(_bytes, next_obs.values()))
        self._append(next_obs | outcome, given, latest, ended)

    def _append(self, fields: Fields, given: list[bytes], latest: list[bytes], ended: list[int]) -> None:
        count, envs = self.count, self.envs
        row = count % self._ring
        at_cursor, self._at_cursor = self._at_cursor or row * envs == len(self._rows), False
        if at_cursor:
            self._rows.extend(fields)
        else:
            self._rows.write(np.arange(row * envs, (row + 1) * envs), fields)
        self._following[row], self._heads[row] = _OPEN, None
        if self.ended or given != self._latest:
            self._begin_episodes(row, given)
        self._latest, self.ended, self.count, self._at_cursor = latest, set(ended), count + 1, at_cursor
        if self.sampler is not None:
            self.sampler.add(np.arange(envs) + count % self.length * envs)

    def _by_env(self, fields: list[bytes]) -> list[bytes]:
        parts = [np.ndarray(self.envs, f"V{len(field) // self.envs}", field).tolist() for field in fields]
        return parts[0] if len(parts) == 1 else list(map(b"".join, zip(*parts, strict=True)))

    def _begin_episodes(self, row: int, given: list[bytes]) -> None:
        """Give heads to the environments that were done, or that their `obs` shows to have been reset."""
        for env, (obs, latest) in enumerate(zip(*map(self._by_env, (given, self._latest)), strict=True)):
            if env in self.ended or obs != latest:
                self.ended.add(env)  # It stays ended if this is interrupted.
                distances = np.arange(min(self.count - self._starts[env], self.length))
                self._following[row - 1 - distances, env] = distances
                self._starts[env], self._heads[row, env] = self.count, packed(obs, self._compress)

    def _unpacked(self, heads: list[bytes]) -> np.ndarray:
        """Return the `depth` frames of each head, one after another."""
        size = self.depth * self.frame.itemsize
        return np.frombuffer(b"".join([unpacked(head, size, self._compress) for head in heads]), self.frame)

    def draw(self, size: int, random: Any) -> np.ndarray:
        """Return the slots of uniform draws, which use the generator as SB3's own do."""
        if not self.count:
            raise ValueError("The buffer is empty. Add transitions before drawing from it.")
        held = min(self.count, self.length)
        positions = random.randint(0, held, size)
        slots = self.slots(positions, random.randint(0, self.envs, size) if self.envs > 1 else 0)
        if self.first and max(self.first) > self.count - held:
            absent = self._ages(slots) >= self.count - np.take(self.first, slots % self.envs)
            if absent.any():
                slots[absent] = self.draw(absent.sum(), random)
        return slots

    def slots(self, positions: np.ndarray, envs: np.ndarray | int) -> np.ndarray:
        """Return the slots for positions in SB3's ring, which has no spare rows."""
        newest = self.count - 1
        rows = positions
        if newest >= self.length:
            rows = (newest % self._ring - (newest % self.length - positions) % self.length) % self._ring
        return rows * self.envs + envs if self.envs > 1 else rows

    def _ages(self, slots: np.ndarray) -> np.ndarray:
        return ((self.count - 1) % self._ring - slots // self.envs) % self._ring

    def following(self, slots: np.ndarray) -> np.ndarray:
        """Return how many transitions follow each slot's in its episode, so far."""
        return np.minimum(self._following.take(slots), self._ages(slots))

    def _moved(self, slots: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        # Before the first row any other will do, since there is a head.
        return (slots + steps * self.envs) % (min(self.count, self._ring) * self.envs)

    def later(self, slots: np.ndarray, steps: np.ndarray, names: list[str]) -> Fields:
        """Return fields of the rows that are `steps` later, which is at most `following`."""
        return self._rows.get(self._moved(slots, steps), names)

    def pairs(self, slots: np.ndarray, steps: np.ndarray) -> Fields:
        """Return every field of the rows at the `steps` `[-1]` and `[k]`, with the slots' `obs` at `[0]`."""
        found = self._rows[self._moved(slots, steps)]
        heads = self._heads.take(slots)
        if len(begins := heads.nonzero()[0]):
            first = self._unpacked(heads[begins].tolist())
            for name in self.names:
                found[name][0][begins] = first[name]
        return found
