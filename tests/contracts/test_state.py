import copy
import dataclasses
import io
import json
import pickle

import numpy as np
import pytest

from arraysample import ReplayBuffer, SumTree, TrajectoryBuffer
from tests.objects import KINDS, SEEDED, build, draw, future
from tests.support.helpers import assert_same, host, run_python


def through_state_dict(obj, device):
    other = build(type(obj).__name__, seed=99, device=device)
    future(other)
    other.load_state_dict(obj.state_dict())
    return other


COPIES = {
    "state dict": through_state_dict,
    "pickle": lambda obj, _: pickle.loads(pickle.dumps(obj)),
    "deepcopy": lambda obj, _: copy.deepcopy(obj),
    "to the same device": lambda obj, device: obj.to(device),
    "to the CPU and back": lambda obj, device: obj.to("cpu").to(device),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
def test_a_copy_has_the_same_future(device, kind, make_copy):
    obj = build(kind, device=device)
    if kind in SEEDED:
        draw(obj)
    other = make_copy(obj, device)
    assert repr(other) == repr(obj)
    assert_same(future(other), future(obj))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_is_a_copy_made_of_json_values_and_arrays(device, kind):
    obj = build(kind, device=device)
    state = obj.state_dict()
    plain = {key: value for key, value in state.items() if type(value) is not np.ndarray}
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert (state["format"], state["class"]) == (3 if "Buffer" in kind else 1, kind)
    obj.load_state_dict(state)
    for key in set(state) - set(plain):
        state[key][...] = 0
    assert_same(obj.state_dict(), build(kind).state_dict())


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kind", KINDS)
def test_a_default_torch_load_reads_a_state(kind):
    import torch

    file = io.BytesIO()
    torch.save(build(kind, framework="torch").state_dict(), file)
    file.seek(0)
    other = build(kind, seed=99)
    other.load_state_dict(torch.load(file))
    assert_same(future(other), future(build(kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_state_is_refused_whole(device, kind):
    obj = build(kind, device=device)
    good = obj.state_dict()
    bad = [
        ({**good, "format": good["format"] + 1}, "newer"),
        (build(KINDS[KINDS.index(kind) - 1]).state_dict(), "not of a"),
        ({}, "not of"),
    ]
    for key in set(good) - {"class", "family"}:
        bad.append(({name: value for name, value in good.items() if name != key}, "damaged"))
        if key in ("leaves", "weights", "masses"):
            bad.append(({**good, key: np.full_like(good[key], np.nan)}, "damaged"))
        elif isinstance(good[key], np.ndarray):
            bad.append(({**good, key: good[key][:1]}, "damaged"))
    for state, message in bad:
        with pytest.raises(ValueError, match=message):
            obj.load_state_dict(state)
    assert_same(obj.state_dict(), good)


def test_a_state_replaces_capacity_and_settings(device):
    buffer = TrajectoryBuffer(3, autoreset="next_step", alpha=0, device=device)
    buffer.add(np.ones((1, 5)), [True])
    buffer.add(np.ones((1, 5)), [False])
    assert buffer.sample(4).data.shape == (4, 5)
    buffer.load_state_dict(build("TrajectoryBuffer").state_dict())
    assert_same(future(buffer), future(build("TrajectoryBuffer")))


def test_an_empty_buffer_keeps_its_dtypes(device):
    buffer = pickle.loads(pickle.dumps(ReplayBuffer(3, dtypes={("a", 1): np.float32}, device=device)))
    buffer.add({("a", 1): 0})
    assert host(buffer[0]["a", 1]).dtype == np.float32


class Labelled(SumTree):
    def __init__(self, label):
        super().__init__(3)
        self.label = label


def test_a_subclass_keeps_its_attributes():
    for other in (pickle.loads(pickle.dumps(Labelled("mine"))), Labelled("mine").to("cpu")):
        assert (type(other), other.label, len(other)) == (Labelled, "mine", 3)


def test_copies_keep_the_types_of_items():
    @dataclasses.dataclass
    class Local:
        x: object

    buffer = ReplayBuffer(2)
    buffer.add(Local(1))
    assert type(buffer.to("cpu")[0]) is type(copy.deepcopy(buffer)[0]) is Local
    stand_in = pickle.loads(pickle.dumps(buffer))[0]  # Nothing can import a local class.
    assert pickle.loads(pickle.dumps(stand_in)).x == 1
    script = f"""
import pickle
pose = pickle.loads({pickle.dumps(build("ReplayBuffer"))!r})[0]["obs"]
from tests.objects import Pose
print(type(pose) is Pose)
"""
    assert run_python("-c", script).strip() == "True"


def test_items_nested_to_the_limit():
    item = 1
    for _ in range(64):
        item = {"a": item}
    buffer = ReplayBuffer(2)
    buffer.add(item)
    assert pickle.loads(pickle.dumps(buffer))[0] == item
