"""Buffers of the present format open, and go on as ones that were never stored."""

import pickle

import numpy as np
import pytest

from tests.integrations import test_sb3_her as hindsight
from tests.integrations.test_sb3_buffer import FIXTURES, assert_alike, numbered

pytestmark = pytest.mark.needs("stable_baselines3")

SETTINGS = {
    "prioritized": {"n_steps": 2, "gamma": 0.5, "alpha": 0.5},
    "stacked": {"frame_stack": 2, "seed": 1},
    "hindsight": {},
}


def add(buffer, name, time):
    if name == "hindsight":
        return hindsight.add(buffer, time, (time % 3 == 2, False))
    obs, next_obs, *rest = numbered(buffer, time)
    if buffer.frame_stack > 1:
        obs, next_obs = np.hstack([obs - 1, obs]), np.hstack([obs, next_obs])
    buffer.add(obs, next_obs, *rest)


def built(name):
    """Return a buffer as it was stored."""
    from gymnasium import spaces

    from arraysample.integrations import sb3

    options = SETTINGS[name]
    space = spaces.Box(-9, 999, (options.get("frame_stack", 1),), np.float32)
    buffer = sb3.ReplayBuffer(24, space, spaces.Discrete(999), "cpu", 3, **options)
    if name == "hindsight":
        buffer = hindsight.ours(hindsight.counting())
    for time in range(13):
        add(buffer, name, time)
    if name == "prioritized":
        buffer._store.sampler.update(np.arange(24), np.arange(24) + 1)
    return buffer


@pytest.mark.parametrize("name", SETTINGS)
def test_format_2(name):
    buffer = pickle.loads(pickle.loads((FIXTURES / "sb3_buffers_format_2.pickle").read_bytes())[name])
    twin = built(name)
    if name == "hindsight":
        buffer.set_env(twin.env)
    if name == "prioritized":
        np.testing.assert_allclose(buffer._store.sampler.priorities(np.arange(24)), np.arange(24) + 1)
    for time in range(13, 24):
        assert_alike(buffer, twin)
        add(buffer, name, time)
        add(twin, name, time)
