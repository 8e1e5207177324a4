"""Buffers with text, and those of format 3, open whole from a file, a pickle, a state and a folder.

`python -m tests.buffers.test_stored GROUP` wrote each group's fixtures: "text_format_2" with commit 489c2ba,
and "format_3" with the commit that added them, both under the oldest NumPy. Never write them again.
"""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from arraysample import ReplayBuffer, TrajectoryBuffer, attach, load, save

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def text(buffer, number):
    buffer.add({"name": f"item {number}", "code": b"%d" % number})


def tokens(buffer, number):
    buffer.add({"tokens": np.arange(number % 4, dtype=np.int32), "text": "é" * number})


def steps(buffer, number):
    step, done = {"obs": [[number] * 9] * 2, "reward": [1.0, 2.0]}, [number % 5 == 3, False]
    buffer.add(step, done, final={"obs": [[number + 1] * 9] * 2}, priorities=[number, 3])


def with_removals(buffer):
    buffer.remove([1, 2])


RAGGED = {"ragged": ["tokens"], "dtypes": {"tokens": np.int32}, "prioritized": False}
WINDOWS = {"num_envs": 2, "windows": {"obs": range(-1, 3)}, "next_fields": ["obs"], "compress": ["obs"]}
GROUPS = {
    "text_format_2": {"text": (ReplayBuffer, 4, {}, text, len)},
    "format_3": {
        "tokens": (ReplayBuffer, 4, RAGGED, tokens, with_removals),
        "steps": (TrajectoryBuffer, 12, WINDOWS, steps, with_removals),
    },
}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.tolist()
    return list(map(plain, value)) if isinstance(value, tuple) else value


def use(buffer, feed):
    results = [plain(buffer[:])]
    for number in range(7, 10):
        feed(buffer, number)
        batch = buffer.sample(4, stratified=False)
        chances = buffer.probabilities(range(buffer.capacity)).round(9)
        results.append(plain((batch.indices, batch.data, batch.masks, batch.next, chances)))
    return results


def write(group):
    folder, stored = FIXTURES / group, {}
    folder.mkdir()
    for name, (cls, capacity, options, feed, finish) in GROUPS[group].items():
        buffer = cls(capacity, **options, seed=0)
        for number in range(7):
            feed(buffer, number)
        finish(buffer)
        save(buffer, folder / f"{name}.npz")
        load(folder / f"{name}.npz", folder=folder / name)
        stored[name] = pickle.dumps((buffer, buffer.state_dict()), protocol=4), use(buffer, feed)
    (folder / "stored.pickle").write_bytes(pickle.dumps(stored, protocol=4))


@pytest.mark.needs("lz4")
@pytest.mark.parametrize(("group", "name"), [(group, name) for group in GROUPS for name in GROUPS[group]])
def test_it_goes_on_as_it_did(group, name, tmp_path):
    folder, (cls, _, _, feed, _) = FIXTURES / group, GROUPS[group][name]
    pickled, results = pickle.loads((folder / "stored.pickle").read_bytes())[name]
    (unpickled, state), restored = pickle.loads(pickled), cls(1)
    restored.load_state_dict(state)
    attached = attach(shutil.copytree(folder / name, tmp_path / name))
    for buffer in (load(folder / f"{name}.npz"), unpickled, restored, attached):
        assert use(buffer, feed) == results


if __name__ == "__main__":
    write(sys.argv[1])
