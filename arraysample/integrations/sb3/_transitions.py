"""The newest transitions of each environment, with each observation stored once.

A row holds an observation, with the action, reward and `terminal` flag that followed. Its `next_obs` is in
the next row; or, for an episode's last transition so far, in its tail. So the ring has one row for each
transition, however short the episodes are. A `TrajectoryBuffer` would take one more for each episode.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._buffers.replay import ReplayBuffer
from ..._samplers.prioritized import PrioritizedSampler
from ._arguments import Fields
from ._pieces import in_pieces

NOW_AND_NEXT = np.array([[0], [1]])

_OPEN = 2**31 - 1
_UNMADE = True  # In place of the tail of a newest transition.
_bytes = np.ndarray.tobytes


class Transitions:
    """`count` calls of `add` were made, and the last `length` are held.

    The ring has spare rows. `add` fills one before it counts it, so an interrupt tears nothing.

    Attributes:
        frame: The fields of a row's observation.
        sampler: The priorities, if any, at `position * envs + env`, for SB3's position in its ring.
        first: After a migration, the first call of each environment whose transition can be drawn.
    """

    def __init__(
        self, length: int, envs: int, frame: np.dtype, action: np.dtype, alpha: float | None, spare: int = 1
    ) -> None:
        self.length, self.envs, self.frame, self.count = length, envs, frame, 0
        self.names: Sequence[str] = frame.names or ()
        self._ring = length + spare
        dtypes = {"action": action, "reward": np.float32}
        self._new_rows = partial(ReplayBuffer, self._ring * envs, dtypes, prioritized=False)
        self._rows = self._new_rows()
        # Whether `extend`, which is quicker than `write`, is known to fill the next row. A failure or a
        # pickle leaves that in doubt.
        self._at_cursor = False
        self._pair = NOW_AND_NEXT * envs
        self.sampler = None if alpha is None else PrioritizedSampler(length * envs, alpha)
        # How many transitions follow in the episode. For an open one, `following` finds that from the age.
        self._following = np.zeros((self._ring, envs), np.int32)
        self._tails = np.empty((self._ring, envs), object)
        self._starts = [0] * envs  # The call that began each environment's last episode.
        self._latest: list[bytes] = []  # Each field of the last `next_obs`. As bytes, NaN equals itself.
        self._ended = set(range(envs))  # The environments whose next transition begins an episode.
        self.first: list[int] = []

    def pickled(self) -> dict[str, Any]:
        rows, pieces = in_pieces(self._rows, self._new_rows)
        return {**self.__dict__, "_rows": rows, "_at_cursor": False, "pieces": pieces}

    @classmethod
    def unpickled(cls, state: dict[str, Any]) -> Transitions:
        store = object.__new__(cls)
        store.__dict__.update({name: value for name, value in state.items() if name != "pieces"})
        return store

    def add(self, obs: Fields, next_obs: Fields, outcome: Fields, ended: list[int]) -> None:
        """Store a transition of each environment. `ended` lists those whose episodes end with it."""
        given, latest = list(map(_bytes, obs.values())), list(map(_bytes, next_obs.values()))
        self._append(obs | outcome, self._beginning(given), latest, ended)

    def end_episodes(self) -> None:
        self._ended = set(range(self.envs))

    def _by_env(self, fields: list[bytes]) -> list[bytes]:
        parts = [np.ndarray(self.envs, f"V{len(field) // self.envs}", field).tolist() for field in fields]
        return parts[0] if len(parts) == 1 else list(map(b"".join, zip(*parts, strict=True)))

    def _beginning(self, given: list[bytes]) -> set[int]:
        """Return the environments that were done, or that these observations show to have been reset."""
        if len(self._ended) == self.envs or given == self._latest:
            return self._ended
        pairs = zip(self._by_env(given), self._by_env(self._latest), strict=True)
        return self._ended.union(env for env, (obs, latest) in enumerate(pairs) if obs != latest)

    def _append(self, fields: Fields, beginning: set[int], latest: list[bytes], ended: list[int]) -> None:
        count, envs = self.count, self.envs
        row = count % self._ring
        at_cursor, self._at_cursor = self._at_cursor or row * envs == len(self._rows), False
        if at_cursor:
            self._rows.extend(fields)
        else:
            self._rows.write(np.arange(row * envs, (row + 1) * envs), fields)
        self._following[row], self._tails[row] = _OPEN, _UNMADE
        tails = self._close_episodes(beginning) if beginning and count else None
        self._tails[row - 1], self._latest, self._ended, self.count = tails, latest, set(ended), count + 1
        self._at_cursor = at_cursor
        if self.sampler is not None:
            self.sampler.add(np.arange(envs) + count % self.length * envs)

    def _close_episodes(self, envs: set[int]) -> list[bytes | None]:
        """End these environments' episodes, and return the tails of the newest row."""
        self._ended = envs  # They stay ended if this is interrupted.
        latest = self._by_env(self._latest)
        tails: list[bytes | None] = [None] * self.envs
        for env in envs:
            distances = np.arange(min(self.count - self._starts[env], self.length))
            self._following[self.count % self._ring - 1 - distances, env] = distances
            self._starts[env], tails[env] = self.count, latest[env][-self.frame.itemsize :]
        return tails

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

    def _last_observations(self, slots: np.ndarray) -> np.ndarray:
        """Return the tails of these slots. Those of the newest are made only now, which keeps `add` quick."""
        tails = self._tails.take(slots).tolist()
        if _UNMADE in tails:
            newest = [obs[-self.frame.itemsize :] for obs in self._by_env(self._latest)]
            self._tails[(self.count - 1) % self._ring] = newest
            tails = self._tails.take(slots).tolist()
        return np.frombuffer(b"".join(tails), self.frame)

    def pairs(self, slots: np.ndarray) -> Fields:
        """Return every field, with the slots' own values at `[0]`, and their `next_obs` at `[1]`."""
        # Where the next row is not written yet, any other will do, since there is a tail.
        found = self._rows[(slots + self._pair) % (min(self.count, self._ring) * self.envs)]
        if len(beyond := self._tails.take(slots).nonzero()[0]):
            last = self._last_observations(slots[beyond])
            for name in self.names:
                found[name][1][beyond] = last[name]
        return found

    def _moved(self, slots: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        return (slots + steps * self.envs) % self._following.size

    def outcomes(self, slots: np.ndarray, steps: np.ndarray) -> Fields:
        """Return the outcomes that are `steps` later, which is at most `following`."""
        return self._rows.get(self._moved(slots, steps), ("action", "reward", "terminal"))

    def observations(
        self, slots: np.ndarray, following: np.ndarray, steps: np.ndarray, names: Sequence[str]
    ) -> Fields:
        """Return fields of the observations that are `steps` later, which is at most `following + 1`."""
        inside = np.minimum(steps, following)
        where = self._moved(slots, inside)
        found = self._rows.get(where, names)
        beyond = (steps - inside).nonzero()
        if len(beyond[0]):
            last = self._last_observations(where[beyond])
            for name, value in found.items():
                value[beyond] = last[name]
        return found
