"""Files, pickles and states of format 2 open whole, and go on as they did when they were written.

Commit 489c2ba wrote the fixtures, under the oldest NumPy. Never write them again.
"""

import pickle

import numpy as np
import pytest

from arraysample import ReplayBuffer, TrajectoryBuffer, load
from tests.objects import in_slot_order
from tests.support.helpers import ROOT, assert_same, fields_of

FOLDER = ROOT / "tests" / "fixtures" / "format_2"


def feed(buffer, number):
    if isinstance(buffer, ReplayBuffer):
        buffer.add({"obs": np.float32([number, -number]), "frame": np.full(513, number, np.uint8)})
    else:  # Environment 0 wraps around, 1 does not, and 2 never steps.
        envs = np.array([1, 0] if number % 3 == 0 else [0])
        step = {"obs": np.float32(10 * number + envs), "goal": envs - number}
        done, after = (number + envs) % 4 == 3, number + 1 + 2 * envs
        final = {"obs": np.where(done, step["obs"] + 0.5, 10 * after + envs), "goal": envs - after}
        final["goal"][done] = step["goal"][done]
        buffer.add(step, done, envs, final)


def built(name):
    options = {"batch_first": True, "fill": "zero", "future_fields": ["goal"], "next_fields": ["obs"]}
    buffer = {
        "uniform": lambda: ReplayBuffer(5, prioritized=False, seed=1),
        "cleared": lambda: ReplayBuffer(5, seed=2),
        "uneven": lambda: TrajectoryBuffer(21, 3, {"obs": [-1, 0, 1]}, **options, seed=3),
        "uneven_uniform": lambda: TrajectoryBuffer(21, 3, n_step=2, prioritized=False, seed=4),
    }[name]()
    for number in range(8):
        feed(buffer, number)
    buffer.update(in_slot_order(buffer, 3), [2, 3, 4]) if "uniform" not in name else in_slot_order(buffer, 3)
    if name == "uneven":
        buffer.alpha, buffer.max_priority = 0.9, 0.5
        buffer.end_episodes([1])
    if name == "cleared":
        buffer.clear()
    return buffer


def use(buffer):
    results = [buffer[:]]
    for number in range(8, 13):
        feed(buffer, number)
        batch = in_slot_order(buffer, 3)
        results += [{**fields_of(batch), "weights": None}, len(buffer), buffer.num_drawable]
    return [*results, buffer.probabilities(range(buffer.capacity))]


NAMES = ["uniform", "cleared", "uneven", "uneven_uniform"]


@pytest.mark.parametrize("name", NAMES)
def test_format_2(device, name):
    stored = pickle.loads((FOLDER / "stored.pickle").read_bytes())[name]
    restored = type(stored["object"])(1, device=device)
    restored.load_state_dict(stored["state"])
    for buffer in (
        load(FOLDER / f"{name}.npz", device=device),
        stored["object"].to(device),
        restored,
        built(name),
    ):
        assert_same(use(buffer), stored["results"])
