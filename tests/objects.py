"""One small object of every class with a history, and what each does next.

`python -m tests.objects FOLDER` writes them as the fixtures of a new format version. Run it with the
oldest NumPy, whose pickles every later one reads.
"""

import collections
import pickle
import sys
from pathlib import Path

import numpy as np

import arraysample
from arraysample import Draw
from tests.support.helpers import host

Pose = collections.namedtuple("Pose", "x y", module="tests.objects")

WEIGHTS = [0.5, 0, 3, 1e-3, 2, 7, 0, 1, 4, 0.25]
KINDS = [
    "SumTree",
    "MinTree",
    "MaxTree",
    "AliasSampler",
    "RowSampler",
    "PrioritizedSampler",
    "ReplayBuffer",
    "TrajectoryBuffer",
]
SEEDED = [kind for kind in KINDS if kind not in ("MinTree", "MaxTree")]


def feed(obj, number):
    if type(obj).__name__ == "ReplayBuffer":
        obj.add({"obs": Pose(np.full(2, number, np.uint8), number / 2), 7: [number, 1], "reward": number})
    else:
        obj.add({"obs": np.float32([number, -number]), "reward": [1, 2]}, [number % 4 == 2, number == 5])


def build(kind, seed=1, **options):
    cls = getattr(arraysample, kind)
    if kind not in SEEDED:
        obj = cls(12, **options)
        obj[range(10)] = WEIGHTS
        return obj
    options["seed"] = seed
    if kind == "SumTree":
        obj = cls.from_weights(WEIGHTS, **options)
    elif kind == "AliasSampler":
        obj = cls(WEIGHTS, **options)
    elif kind == "RowSampler":
        obj = cls([0, 4, 4, 10], WEIGHTS, **options)
    elif kind == "PrioritizedSampler":
        obj = cls(14, 0.7, 1e-3, "buffer", **options)
        obj.add(range(10), WEIGHTS)
        obj.remove([5])
    else:
        windows = {"num_envs": 2, "windows": {"obs": [-1, 0]}, "n_step": 2, "next_fields": ["obs"]}
        windows["autoreset"] = "next_step"
        obj = cls(
            12, dtypes={"reward": np.float32}, **(windows if kind == "TrajectoryBuffer" else {}), **options
        )
        for number in range(7):
            feed(obj, number)
        obj.update([4, 5, 6], [2, 0.1, 5])
    return obj


def in_slot_order(obj, size):
    """Draw as every release can, so that what an earlier one stored has results to compare."""
    return obj.sample(size, stratified=obj.state_dict().get("prioritized", True))


def draw(obj, size=20):
    result = obj.sample([2], size)[0] if type(obj).__name__ == "RowSampler" else obj.sample(size)
    return host(result.indices if isinstance(result, Draw) else result)


def released_fields(result):
    """The fixtures of format 1 hold results, which then had no `future`."""
    return {
        name: value
        for name, value in vars(result).items()
        if name != "_origin" and (name != "future" or value)
    }


def future(obj):
    """Use every part of the object's state, and return what came out."""
    kind = type(obj).__name__
    if kind not in SEEDED:
        return [obj[:], obj.reduce(0, [3, 12])]
    if not hasattr(obj, "update"):
        return [draw(obj), draw(obj), len(obj)]
    results = []
    for number in range(7, 14):
        batch = in_slot_order(obj, 4)
        if kind == "PrioritizedSampler":
            obj.add([number])
        else:
            feed(obj, number)
        obj.update(batch, [1, 2, 3, number / 3])
        # The last bit of an importance weight may differ between devices.
        results += [
            {**released_fields(batch), "weights": host(batch.weights).round(3)},
            len(obj),
            obj.num_drawable,
        ]
    return results


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    for kind in KINDS:
        arraysample.save(build(kind), folder / f"{kind}.npz")
    stored = {kind: (build(kind), build(kind).state_dict()) for kind in KINDS}
    (folder / "objects_and_states.pickle").write_bytes(pickle.dumps(stored, protocol=4))
