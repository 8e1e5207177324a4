"""Blind Cliffwalk (Schaul et al. 2016, B.1): one reward hidden among many failures."""

from __future__ import annotations

import numpy as np

from ._devices.backend import Device
from ._samplers.prioritized import PrioritizedSampler


def transitions(states: int) -> list[tuple[int, int]]:
    """Return the state and action of every step of all 2**states action sequences.

    The right action alternates by state, and a wrong one ends the episode.
    """
    memory = []
    for sequence in range(2**states):
        for state in range(states):
            action = sequence >> state & 1
            memory.append((state, action))
            if action != state % 2:
                break
    return memory


def updates_to_solve(states: int, alpha: float, seed: int, device: Device = "cpu") -> int:
    """Run tabular Q-learning from replay until the mean squared error is below 1e-3."""
    discount = 1 - 1 / states
    truth = np.zeros((states, 2))
    for state in range(states):
        truth[state, state % 2] = discount ** (states - 1 - state)
    values = np.random.default_rng(seed).normal(0, 0.1, truth.shape)
    memory = transitions(states)
    sampler = PrioritizedSampler(len(memory), alpha, eps=1e-4, device=device, framework="numpy", seed=seed)
    sampler.add(np.arange(len(memory)))

    updates = 0
    while np.vdot(values - truth, values - truth) / truth.size >= 1e-3:
        draw = sampler.sample(1)
        state, action = memory[draw.indices[0]]
        target = 0.0
        if action == state % 2:
            target = 1.0 if state == states - 1 else discount * max(values[state + 1].tolist())
        error = target - values[state, action]
        values[state, action] += error / 4
        sampler.update(draw, np.array([abs(error)]))
        updates += 1
    return updates
