"""What a release stored opens whole, and then does what it did in that release."""

import pickle

import pytest

from arraysample import load
from tests.support.helpers import ROOT, assert_same
from tests.support.stored import GROUPS

FORMAT_1 = ROOT / "tests" / "fixtures" / "format_1"


@pytest.mark.parametrize("group", ["core", pytest.param("torch", marks=pytest.mark.needs("torch"))])
def test_pickles_states_and_files_of_format_1(group):
    stored, today = pickle.loads((FORMAT_1 / f"{group}.pickle").read_bytes()), GROUPS[group]()
    assert list(stored) == list(today)
    for name, entry in stored.items():
        fresh, use = today[name]
        opened = [pickle.loads(entry["pickle"]), pickle.loads(pickle.dumps(pickle.loads(entry["pickle"])))]
        assert type(opened[0]).__name__ == type(fresh).__name__
        if hasattr(fresh, "check"):
            opened.append(load(FORMAT_1 / f"{name.replace(' ', '_')}.npz"))
        for obj in [*opened, fresh]:
            assert_same(use(obj), entry["results"])
        # A SegmentTree's or buffer's state replaces all that was done since. A sampler's was used up.
        if "state" in entry and "WeightedSampler" not in name:
            fresh.load_state_dict(pickle.loads(entry["state"]))
            assert_same(use(fresh), entry["results"])


@pytest.mark.needs("torch")
def test_a_weighted_samplers_state_of_format_1():
    entry = pickle.loads((FORMAT_1 / "torch.pickle").read_bytes())["WeightedSampler"]
    sampler, state = pickle.loads(entry["pickle"]), pickle.loads(entry["state"])
    sampler.set_epoch(state["epoch"])
    whole_epoch = list(sampler)
    sampler.load_state_dict(state)
    assert list(sampler) == whole_epoch[state["yielded"] :] != whole_epoch
