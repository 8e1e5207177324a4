"""Going through a store's drawable slots without drawing them: the newest, or all in a random order."""

from __future__ import annotations

import numpy as np

from .._samplers.origins import shared_stamps
from ..kernels.shared.layout import SERIAL
from ..kernels.shared.priority import LAST_SERIAL
from .store import Store


def newest_slots(store: Store, count: int) -> np.ndarray:
    """Return the `count` slots that became drawable last, oldest first.

    An environment's steps become drawable in the order of their rows. So each is searched back from its
    cursor, twice as far each time, until it shows one that is too old.
    """
    filled, written, serial = store.filled(), store.backend.get(store.written), store.word(SERIAL)
    depths = np.minimum(filled, min(count, store.capacity) // store.envs + 1)
    while True:
        envs = np.repeat(np.arange(store.envs, dtype=np.int64), depths)
        back = np.arange(len(envs), dtype=np.int64) - np.repeat(depths.cumsum() - depths, depths)
        slots = (written[envs] - 1 - back) % (store.capacity // store.envs) * store.envs + envs
        stamps = store.drawable_stamps(slots).astype(np.int64)
        found = np.flatnonzero(stamps)
        found = found[np.lexsort((back[found], (serial - stamps[found]) % LAST_SERIAL))]
        unfinished = depths < filled
        unfinished[envs[found[count:]]] = False
        if not unfinished.any():
            return slots[found[:count][::-1]]
        depths = np.where(unfinished, np.minimum(2 * depths, filled), depths)


class Epoch:
    """The slots that are drawable when it is made, shuffled."""

    def __init__(self, store: Store) -> None:
        stamps = store.drawable_stamps(np.arange(store.extent(), dtype=np.int64))
        slots = np.flatnonzero(stamps).astype(np.int64)
        self._slots = slots[store.stream.random_words(len(slots)).argsort(kind="stable")]
        self._stamps, self._origin = stamps[self._slots], store.origin

    def take(self, store: Store, count: int) -> np.ndarray:
        """Return the next `count` that still hold the same items and are drawable, or all that are left."""
        taken = self._slots[:0]
        while len(taken) < count and len(self._slots):
            wanted = count - len(taken)
            slots, stamps = self._slots[:wanted], self._stamps[:wanted]
            if store.origin != self._origin:  # A state has been loaded.
                stamps = store.backend.get(shared_stamps(store.backend, store.origin, self._origin, stamps))
            taken = np.append(taken, slots[(stamps != 0) & (store.drawable_stamps(slots) == stamps)])
            self._slots, self._stamps = self._slots[wanted:], self._stamps[wanted:]
        return taken
