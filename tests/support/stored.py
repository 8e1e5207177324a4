"""Every other public class and result type that can be stored, and what each does when it is used.

`python -m tests.support.stored GROUP FOLDER` writes a group's fixtures, and their results.
Write "core" with the oldest NumPy, whose pickles every later one reads.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import arraysample
from arraysample import Draw, Packer, ReplayBuffer, Sequences, TrajectoryBuffer, collate, decollate
from tests.objects import KINDS, build, future, in_slot_order, released_fields

DIALOGS = [[[1, 2], [3]], [[4, 5, 6]], [[7], [8], [9, 10]]]
ROWS = np.arange(6.0)
PLANS = Sequences([2, 0, 3, 1])


def fields(value):
    """A result as plain containers, so that reading it back needs none of our classes."""
    members = value._asdict() if isinstance(value, tuple) else released_fields(value)
    return {"type": type(value).__name__, **members}


def use_sequences(sequences):
    return [sequences.lengths, sequences.owners, fields(sequences.pack(ROWS)), fields(sequences.pad(ROWS))]


def use_packer(packer):
    return [repr(packer), packer.flatten(DIALOGS, "word"), packer.sequences("word", per="dialog").lengths]


def used(obj, use):
    """An object pickles the indices that it has built so far."""
    use(obj)
    return obj


def buffer_of_results():
    """Its file names the classes of its items."""
    buffer = ReplayBuffer(4, seed=2)
    draw = Draw(np.arange(2), np.ones(2, np.float32), np.ones(2, np.int32))
    buffer.add({"padded": PLANS.pad(ROWS), "packed": PLANS.pack(ROWS), "draw": draw})
    return buffer


def use_buffer_of_results(buffer):
    data = in_slot_order(buffer, 2).data
    assert [type(value) for value in data.values()] == [arraysample.Padded, arraysample.Packed, Draw]
    return [fields(value) for value in data.values()]


def use_stand_in(item):
    return [type(item).__name__, item._fields, tuple(item)]


def stand_in():
    """An item of a class that the process lacks."""
    state = build("ReplayBuffer").state_dict()
    state["structure"]["children"][0]["type"] = "elsewhere:Pose"
    buffer = ReplayBuffer(1)
    buffer.load_state_dict(state)
    return buffer[[0, 1]]["obs"]


def open_episodes(autoreset, steps):
    buffer = TrajectoryBuffer(24, 3, {"x": range(-2, 3)}, period=2, autoreset=autoreset, seed=4)
    return used(buffer, lambda buffer: use_episodes(buffer, steps))


def use_episodes(buffer, steps=12):
    results = []
    for step in range(steps):
        buffer.add({"x": np.arange(3) + 10 * step}, [step % 3 == 2, step == 4, False])
        results += [len(buffer), buffer.num_drawable]
        if buffer.num_drawable:
            results.append(fields(in_slot_order(buffer, 3)))
    return results


def core():
    ragged = [{"x": np.arange(n), "name": str(n)} for n in (1, 3)]
    return {
        **{kind: (build(kind), future) for kind in KINDS},
        "Draw": (in_slot_order(build("PrioritizedSampler"), 3), fields),
        "Batch": (in_slot_order(build("TrajectoryBuffer"), 3), fields),
        "Padded": (PLANS.pad(ROWS), fields),
        "Packed": (PLANS.pack(ROWS), fields),
        "Sequences": (Sequences([2, 0, 3, 1]), use_sequences),
        "used Sequences": (used(Sequences([2, 0, 3, 1]), use_sequences), use_sequences),
        "Packer": (Packer(DIALOGS), use_packer),
        "used Packer": (used(Packer(DIALOGS), use_packer), use_packer),
        "collated": (collate(ragged, pad=["x"], keep=["name"]), decollate),
        "stand-in": (stand_in(), use_stand_in),
        "buffer of results": (buffer_of_results(), use_buffer_of_results),
        "empty buffer": (TrajectoryBuffer(24, 3, autoreset="next_step", seed=3), use_episodes),
        "part-filled ring": (open_episodes("next_step", 5), use_episodes),
        "wrapped ring": (open_episodes("same_step", 13), use_episodes),
    }


def torch_group():
    import torch

    from arraysample import compat
    from arraysample.integrations.torch import WeightedSampler

    def filled(tree):
        tree[torch.arange(3)] = torch.tensor([2.0, 3.0, 4.0])
        return tree, lambda tree: [tree[torch.arange(3)], tree.summary(), dict(tree.state_dict())]

    def use_compat_packer(packer):
        words = torch.as_tensor(packer.brw_from_list(DIALOGS))
        return [packer.swx_from_brw_pack(words).data, packer.indices_br2srb, packer.dense_shape]

    def state_in_format_1(sampler):
        state = sampler.state_dict() | {"format": 1}
        return {
            key: state[key] for key in ("format", "seed", "epoch", "yielded", "num_samples", "world_size")
        }

    def part_way(replacement):
        sampler = WeightedSampler([1, 2, 3, 4, 5, 6], 5, replacement, seed=3)
        list(sampler), next(iter(sampler))
        return sampler, lambda sampler: [state_in_format_1(sampler), list(sampler), list(sampler)]

    torch.manual_seed(0)
    np.random.seed(0)
    tree = compat.SumTree_tn(6, device="cpu")
    tree.update(torch.arange(3), torch.tensor([1.0, 2, 4]))
    return {
        "SumTree_tn": (tree, lambda tree: [tree.sample(5), tree.leaves, list(tree.parents), tree.levels]),
        "SegmentTree": filled(compat.SegmentTree(3, torch.mul)),
        "SumSegmentTree": filled(compat.SumSegmentTree(5)),
        "MinSegmentTree": filled(compat.MinSegmentTree(3)),
        "MaxSegmentTree": filled(compat.MaxSegmentTree(5)),
        "WalkerAlias": (compat.WalkerAlias([1, 2, 5]), lambda alias: [alias.sample(9), alias.threshold]),
        "compat Packer": (compat.Packer(DIALOGS), use_compat_packer),
        "used compat Packer": (used(compat.Packer(DIALOGS), use_compat_packer), use_compat_packer),
        "WeightedSampler": part_way(True),
        "distinct WeightedSampler": part_way(False),
        "torch buffer": (build("ReplayBuffer", framework="torch"), future),
    }


GROUPS = {"core": core, "torch": torch_group}


def write(group, folder):
    stored = {}
    for name, (obj, use) in GROUPS[group]().items():
        entry = stored[name] = {"pickle": pickle.dumps(obj, protocol=4)}
        if hasattr(obj, "state_dict"):
            entry["state"] = pickle.dumps(obj.state_dict(), protocol=4)
        if hasattr(obj, "check") and name not in KINDS:
            arraysample.save(obj, folder / f"{name.replace(' ', '_')}.npz")
        entry["results"] = use(obj)
    (folder / f"{group}.pickle").write_bytes(pickle.dumps(stored, protocol=4))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
