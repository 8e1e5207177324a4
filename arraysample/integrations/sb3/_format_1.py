"""Reading a buffer that was pickled as a `TrajectoryBuffer`.

There a row held an observation with the outcome that led to it, and an episode's first took a row of its
own. So environments with shorter episodes held fewer transitions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ._transitions import Transitions


def migrate(state: dict[str, Any], count: int, new_store: Callable[[Any], Transitions]) -> Transitions:
    """Return a store after `count` calls of `add`, of which the last gave it the state's transitions."""
    steps = state["steps"]
    store = new_store(steps.alpha if state["attributes"]["_prioritized"] else None)
    envs, names = store.envs, store.names
    steps.end_episodes()  # Every transition can then be drawn, even if it was waiting for rewards.
    real = steps.probabilities(np.arange(steps.capacity)) > 0
    if not real.any():
        return store
    cursor = steps.state_dict()["cursor"]
    cursors = cursor if isinstance(cursor, list) else [cursor // envs] * envs

    # The newest transitions line up. Where an environment has none, a stand-in is stored, and never drawn.
    sources = np.full((count, envs), real.argmax())
    for env in range(envs):
        slots = np.roll(np.arange(env, steps.capacity, envs), -cursors[env])
        slots = slots[real[slots]][::-1][: min(count, store.length)]
        store.first.append(count - len(slots))
        sources[store.first[env] :, env] = slots[::-1]
    targets = (sources + envs) % steps.capacity
    done = ~real[targets]
    done[-1:] = state["latest"] is None or np.isin(np.arange(envs), state["ended"])
    for source, target, ended in zip(sources, targets, done, strict=True):
        outcome = steps[target]
        next_obs = {name: outcome.pop(name) for name in names}
        store.add(steps.get(source, names), next_obs, outcome, ended.nonzero()[0].tolist())

    if store.sampler is not None:
        calls, held = (np.arange(count)[:, None] >= store.first).nonzero()
        priorities = steps.priorities(sources[calls, held]) if steps.alpha else None
        store.sampler.remove(np.arange(store.sampler.capacity))
        store.sampler.add(calls % store.length * envs + held, priorities)
        store.sampler.max_priority = steps.max_priority
    return store
