"""The laws of uniform draws and of `future`."""

import numpy as np
import pytest

from arraysample import ReplayBuffer, TrajectoryBuffer
from tests.support.helpers import fits, host

DRAWS = 40_000


def assert_independent_and_uniform(batch, drawable):
    indices, count = host(batch.indices), len(drawable)
    assert fits(indices, drawable)
    assert fits(indices[::2] * count + indices[1::2], np.outer(drawable, drawable))
    assert not fits(indices, drawable * np.linspace(1, 1.15, count))
    assert (host(batch.weights) == 1).all()


@pytest.mark.parametrize("added", [11, 40])
def test_uniform_items(device, added):
    buffer = ReplayBuffer(13, prioritized=False, device=device, seed=0)
    buffer.extend(np.arange(added))
    assert_independent_and_uniform(buffer.sample(DRAWS), np.arange(13) < added)


def test_uniform_steps_of_uneven_environments(device):
    buffer = TrajectoryBuffer(
        16, 2, next_fields=["x"], autoreset="next_step", prioritized=False, device=device, seed=0
    )
    for time in range(11):
        buffer.add({"x": [0.0]}, [time == 5], env_ids=[0])
    buffer.extend({"x": np.zeros((4, 1))}, np.zeros((4, 1)), env_ids=[1])
    drawable = np.zeros((8, 2))
    drawable[[0, 1, 3, 4, 5, 7], 0] = drawable[:3, 1] = 1  # Rows 2 and 3 wait, and row 6 is a final one.
    assert_independent_and_uniform(buffer.sample(DRAWS), drawable.ravel())


@pytest.mark.parametrize("prioritized", [False, True])
def test_future_is_uniform_over_the_later_rows_of_the_episode(device, prioritized):
    """The first episode has lost its start, the second lies across the seam, and the last is open."""
    buffer = TrajectoryBuffer(
        40,
        2,
        future_fields=["time", "twice"],
        autoreset="next_step",
        prioritized=prioritized,
        device=device,
        seed=0,
    )
    time = np.arange(27)[:, None].repeat(2, 1)
    buffer.extend({"time": time, "twice": 2 * time}, np.isin(time, [11, 21]))
    law = np.zeros((27, 27))
    for first, last in ((7, 12), (13, 22), (23, 26)):
        for step in range(first, last):
            law[step, step + 1 : last + 1] = 1 / (last - step)
    batches = [buffer.sample(DRAWS // 2) for _ in range(2)]
    now, later, twice = (
        np.concatenate([host(part(batch)) for batch in batches])
        for part in (lambda b: b.data["time"], lambda b: b.future["time"], lambda b: b.future["twice"])
    )
    assert (twice == 2 * later).all()
    assert fits(27 * now + later, law)
    assert not fits(27 * now + later, law * (1 + np.eye(27, k=1) / 5))
    assert (later[: DRAWS // 2] != later[DRAWS // 2 :]).mean() > 0.5


def test_future_reaches_the_end_of_a_long_episode():
    buffer = TrajectoryBuffer(2**17, future_fields="time", period=10**6, autoreset="next_step", seed=0)
    time = np.arange(100_010)[:, None]
    buffer.extend({"time": time}, time == 99_999)
    batch = buffer.sample(DRAWS)
    later = batch.future["time"][batch.indices == 0]
    assert fits((later - 1) // 1000, np.ones(100))
