"""compat's objects in pickles and checkpoints, under an interrupt, and under another default device."""

import io
import itertools
import pickle
import re
import sys

import pytest
import torch

from arraysample import compat

OBJECTS = {
    "SumTree_tn": lambda: compat.SumTree_tn(3, "cpu"),
    "SegmentTree": lambda: compat.SegmentTree(3, torch.mul),
    "SumSegmentTree": lambda: compat.SumSegmentTree(3),
    "MinSegmentTree": lambda: compat.MinSegmentTree(3),
    "MaxSegmentTree": lambda: compat.MaxSegmentTree(3),
    "WalkerAlias": lambda: compat.WalkerAlias([1, 2]),
    "Packer": lambda: compat.Packer([[[1, 2], [3]]]),
}


@pytest.mark.parametrize("name", compat.__all__)
def test_pickles_name_only_public_modules(name):
    public = getattr(compat, name)
    stored = pickle.dumps(OBJECTS[name]() if name in OBJECTS else public, 0)
    modules = set(re.findall(rb"c(arraysample[\w.]*)\n", stored))
    assert public.__module__ == "arraysample.compat"
    assert b"arraysample.compat" in modules and modules <= {b"arraysample", b"arraysample.compat"}


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(("name", "summary"), [("SegmentTree", 24), ("MinSegmentTree", 2)])
def test_torch_saves_and_scripts_a_trees_owner(name, summary):
    owner = torch.nn.Identity()
    owner.tree = OBJECTS[name]()
    owner.tree[:] = [2, 3, 4]
    for zipped in (True, False):  # The older format looks for each module's source.
        file = io.BytesIO()
        torch.save(owner, file, _use_new_zipfile_serialization=zipped)
        tree = torch.load(io.BytesIO(file.getvalue()), weights_only=False).tree
        assert (tree[:].tolist(), tree.summary()) == ([2, 3, 4], summary)
    assert torch.jit.script(owner)(torch.ones(1)) == 1


def test_the_default_device_does_not_leak_in():
    steps, rows = [{"x": [torch.ones(1)], "y": [0.5]}], torch.ones(3)
    with torch.device("meta"):
        old, sums, products, packer = (
            OBJECTS[name]() for name in ("SumTree_tn", "SumSegmentTree", "SegmentTree", "Packer")
        )
        old.update([1], [2.0])
        sums[[1]], products[:] = [2.0], [1, 2, 3]
        products.load_state_dict(products.double().state_dict())
        results = [
            *(old.sample(1), old.leaves, old.parents[0], old.search([1], 0, [0])),
            *(sums.find_sum_bound([1.0]), sums.summary(), products.summary(), products[[1]]),
            *(packer.brw_from_swx_unpack(packer.swx_from_brw_pack(rows)), packer.batch_sizes_swx),
            *(compat.timestep_collate(steps)["y"], compat.default_collate(steps)["x"][0]),
        ]
    expected = [[1], [0, 2, 0], [2, 0], [[1]], [1], 2, 6, [2], [1, 1, 1], [2, 1], [[0.5]], [1]]
    assert [result.tolist() for result in results] == expected


def interrupted_at(line, change, tree):
    """Run `change(tree)` with an interrupt at compat's `line`-th line. Return whether it got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_globals.get("__package__") == "arraysample.compat" else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        change(tree)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def contents(tree):
    if isinstance(tree, compat.SumTree_tn):
        return tree.leaves.tolist(), tree.parents[-1].item()
    return tree[:].tolist(), tree.summary().item(), tree[:].dtype


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("SumTree_tn", lambda tree: tree.update([0, 2], [1.0, 2.0])),
        *itertools.product(
            ["SegmentTree", "SumSegmentTree"],
            [
                lambda tree: tree.__setitem__([0, 1, 2], [1.0, 2.0, 3.0]),
                lambda tree: tree.load_state_dict({"_values": torch.arange(6.0)}),
                lambda tree: tree.double(),
            ],
        ),
    ],
)
def test_an_interrupt_leaves_the_old_tree_or_the_new(name, change):
    tree = OBJECTS[name]()
    old, seen = contents(tree), []
    while interrupted_at(len(seen), change, tree := OBJECTS[name]()):
        seen.append(contents(tree))
    assert contents(tree) != old and len(seen) > 3
    assert all(state in (old, contents(tree)) for state in seen)
