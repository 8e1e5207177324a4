"""The compat layer against recorded results of the originals, and where it corrects them."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence

from arraysample import compat
from arraysample.compat import default_collate, default_decollate, diff_shape_collate, timestep_collate
from tests.support.batching import Pair


def decode(fields):
    if "$tensor" in fields:
        return torch.tensor(fields["$tensor"], dtype=getattr(torch, fields["dtype"]))
    if "$numpy" in fields:
        return np.array(fields["$numpy"], fields["dtype"])
    if "$packed" in fields:
        return PackedSequence(*fields["$packed"])
    return tuple(fields["$tuple"]) if "$tuple" in fields else fields


VECTORS = json.loads((Path(__file__).parent / "data/compat_vectors.json").read_text(), object_hook=decode)


def assert_same(result, expected):
    assert isinstance(result, type(expected))
    if isinstance(expected, (torch.Tensor, np.ndarray)):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert_same(list(result.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    else:
        assert result == expected


@pytest.mark.parametrize("case", VECTORS["collate"], ids=lambda case: case["call"])
def test_recorded_collate(case):
    arguments = copy.deepcopy(case["args"])
    assert_same(getattr(compat, case["call"])(*arguments, **case["kwargs"]), case["result"])
    assert_same(arguments, case["args"])


@pytest.mark.parametrize("case", VECTORS["packer"])
def test_recorded_packer(case):
    packer = compat.Packer(case["list_brw"])
    for name, call in case["methods"].items():
        assert_same(getattr(packer, name)(call["arg"]), call["result"])
    for name, value in case["attributes"].items():
        assert_same(getattr(packer, name), value)
        assert_same(getattr(pickle.loads(pickle.dumps(packer)), name), value)
    assert {name for name in dir(packer) if name[0] != "_"} == {*case["methods"], *case["attributes"]}


@pytest.mark.parametrize("case", VECTORS["segment_tree"])
def test_recorded_segment_trees(case):
    count = len(case["values"])
    sums, least, most = (
        compat.SumSegmentTree(count),
        compat.MinSegmentTree(count),
        compat.MaxSegmentTree(count),
    )
    indices = torch.arange(count)
    sums[indices], least[indices], most[indices] = case["values"], case["values"] + 1, case["values"]
    assert_same(sums[indices], case["values"])
    assert_same([sums.summary(), sums.nnz], [case["summary"], case["nnz"]])
    assert_same(sums.find_sum_bound(case["thresholds"]), case["find_sum_bound"])
    assert_same([least.summary(), most.summary()], [case["min_of_values_plus_1"], case["max"]])


@pytest.mark.parametrize("case", VECTORS["sum_tree"])
def test_recorded_sum_tree(case):
    tree = compat.SumTree_tn(len(case["values"]), device=torch.device("cpu"))
    tree.update(torch.arange(tree.max_size), case["values"])
    assert_same([tree.levels, tree.leaves], [case["levels"], case["values"].double()])
    assert_same(list(tree.parents), case["parents"])
    roots = torch.zeros(len(case["value"]), 1)
    assert_same(tree.search(case["value"], tree.levels - 2, roots), case["search_from_root"])


def test_default_collate_types():
    assert_same(default_collate([1, 2.7]), torch.tensor([1, 2.7]))
    assert_same(default_collate([True, False]), torch.tensor([True, False]))
    assert_same(default_collate([np.float64(0.1)]), torch.tensor([0.1], dtype=torch.float64))
    assert_same(
        default_collate([Pair(np.ones(1, np.int8), (np.ones((1, 1), bool),))]),
        Pair(torch.ones(1, dtype=torch.int8), [torch.ones(1, 1, 1, dtype=torch.bool)]),
    )


@pytest.mark.parametrize("function", [default_collate, diff_shape_collate])
@pytest.mark.parametrize("value", [np.array(["a"]), np.array([None]), object()])
def test_what_cannot_be_a_tensor_is_refused(function, value):
    with pytest.raises(TypeError, match=r'batch\[0\]\["x"\]'):
        function([{"x": value}] * 2)


def test_nothing_is_dropped():
    for batch in ([[1, 2, 3], [4, 5]], [torch.ones(1), torch.ones(2)]):
        with pytest.raises(ValueError, match=r"batch\[1\] has"):
            default_collate(batch)
        assert_same(diff_shape_collate(batch), batch)
    for function in (default_collate, diff_shape_collate, timestep_collate):
        with pytest.raises(ValueError, match=r'batch\[1\]\["b"\] exists'):
            function([{"a": [1]}, {"a": [1], "b": [2]}])


def test_timestep_collate_takes_arrays_and_the_same_dict_twice():
    item = {"obs": torch.arange(6).reshape(3, 2), "reward": np.ones((3, 1), np.float32), "x": [0.5] * 3}
    expected = {
        "obs": torch.stack([item["obs"]] * 2, 1),
        "reward": torch.ones(3, 2),
        "x": torch.ones(3, 2) / 2,
    }
    assert_same(timestep_collate([item, item]), expected)


@pytest.mark.parametrize(
    ("step", "collated"),
    [
        (lambda a, b: [a, b], lambda a, b: [a, b]),
        (lambda a, b: (a, b), lambda a, b: [a, b]),
        (Pair, Pair),
        (lambda a, b: {"a": a, "b": [b]}, lambda a, b: {"a": a, "b": [b]}),
    ],
)
def test_steps_that_are_containers_stay_a_list_of_steps(step, collated):
    a, b = torch.arange(36.0).reshape(4, 3, 3), torch.arange(60.0).reshape(4, 3, 5)
    batch = [
        {"deep": {"logit": list(map(step, a[n], b[n]))}, "obs": list(a[n]), "prev_state": [None] * 3}
        for n in range(4)
    ]
    expected = {
        "deep": {"logit": [collated(a[:, t], b[:, t]) for t in range(3)]},
        "obs": a.swapaxes(0, 1),
        "prev_state": [(None,) * 4] * 3,
    }
    assert_same(timestep_collate(batch), expected)


def test_steps_of_lists_are_checked():
    assert_same(timestep_collate([{"x": [[1, 2]]}]), {"x": [[torch.tensor([1]), torch.tensor([2])]]})
    with pytest.raises(ValueError, match=r'batch\[1\]\["x"\] has 2 steps'):
        timestep_collate([{"x": [[1]]}, {"x": [[1], [2]]}])
    with pytest.raises(ValueError, match=r'batch\[1\]\["x"\]\[1\] has length 2'):
        timestep_collate([{"x": [[1], [2]]}, {"x": [[1], [2, 3]]}])


def test_items_that_are_lists_of_steps_give_fields_of_steps():
    assert_same(timestep_collate([[{"x": 1}, {"x": 2}]]), {"x": torch.tensor([[1], [2]])})


def test_default_decollate_edges():
    assert default_decollate(torch.ones(0, 3)) == []
    with pytest.raises(ValueError, match="has 3 rows"):
        default_decollate({"a": torch.ones(2), "b": torch.ones(3)})
    batch = diff_shape_collate([{"s": "ab", "x": np.ones(1, np.float32)}, {"s": "c", "x": None}])
    assert_same(default_decollate(batch), [{"s": "ab", "x": torch.ones(1)}, {"s": "c", "x": None}])
    assert_same(default_decollate({"h": torch.ones(1)}, ignore=["h"]), [{"h": torch.tensor(1.0)}])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=3), max_size=3))
def test_packer_with_empty_lists_matches_loops(dialogs):
    packer = compat.Packer(dialogs)
    coords = [[b, r, w] for b, d in enumerate(dialogs) for r, turn in enumerate(d) for w in range(len(turn))]
    words = packer.brw_from_list(dialogs)
    assert (packer.coords_brw.tolist(), packer.coords_brw.shape[1]) == (coords, 3)
    assert words.tolist() == [dialogs[b][r][w] for b, r, w in coords]
    assert packer.brw_from_b_expand(torch.arange(len(dialogs))).tolist() == [b for b, _, _ in coords]
    assert torch.equal(packer.brw_from_swx_unpack(packer.swx_from_brw_pack(words)), words)
    assert torch.equal(packer.brw_from_orwb_unpack(packer.orwb_from_brw_pack(words)), words)


def test_packer_leaves_rnn_states_for_the_caller_to_unsort():
    dialogs = [[[[0.5]], [[1.0], [2.0], [3.0]]], [[[4.0], [5.0]]]]
    packer, gru = compat.Packer(dialogs), torch.nn.GRU(1, 2)
    _, last = gru(packer.swx_from_brw_pack(packer.brw_from_list(dialogs)))
    looped = torch.cat([gru(torch.tensor(turn))[1] for dialog in dialogs for turn in dialog])
    torch.testing.assert_close(packer.br_from_sx(last[0]), looped)


def test_packer_checks_the_nesting():
    with pytest.raises(ValueError, match="has length 1"):
        compat.Packer([[[1, 2], [3]]]).brw_from_list([[[1], [2, 3]]])
