import copy
import functools
import io
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from arraysample.compat import (
    MaxSegmentTree,
    MinSegmentTree,
    SegmentTree,
    SumSegmentTree,
    SumTree_tn,
)
from tests.support.helpers import fits

quick = settings(max_examples=40, deadline=None, derandomize=True)
WEIGHTS = np.array([1.0, 0.0, 5.0, 2.0, 0.5])


def sum_tree(weights):
    tree = SumTree_tn(len(weights), device="cpu")
    tree.update(torch.arange(len(weights)), torch.tensor(weights, dtype=torch.float64))
    return tree


def test_draws_follow_the_weights_and_the_global_seed():
    torch.manual_seed(0)
    draws, others = (np.asarray(sum_tree(WEIGHTS).sample(200_000)) for _ in range(2))
    assert fits(draws, WEIGHTS)
    assert not fits(draws, WEIGHTS * [1.05, 1, 1, 1, 1])
    assert not np.array_equal(draws, others)
    torch.manual_seed(0)
    assert np.array_equal(sum_tree(WEIGHTS).sample(200_000), draws)


@quick
@given(st.lists(st.integers(0, 3), min_size=1, max_size=20))
def test_sum_tree_search_from_every_node(weights):
    tree = sum_tree(weights)
    assert len(tree.parents) == tree.levels - 1
    assert tree.parents[-1].tolist() == [sum(weights)]
    for level, sums in enumerate(tree.parents[:]):
        span = 2 ** (level + 1)
        groups = [weights[start : start + span] for start in range(0, len(weights), span)]
        assert sums.tolist() == list(map(sum, groups))
        values, nodes, expected = [], [], []
        for node, group in enumerate(groups):
            owners = np.repeat(np.arange(len(group)), group) + node * span
            for value, owner in enumerate([*owners, *owners[-1:]]):
                values.append(value)
                nodes.append(node)
                expected.append([owner])
        assert tree.search(torch.tensor(values), level, torch.tensor(nodes)[:, None]).tolist() == expected


def test_sum_tree_does_not_drift_or_lose_small_weights():
    tree = sum_tree([1e17, 1, 1, 1])
    assert tree.search([0.5, 1.5], 0, [[1.0], [1.0]]).tolist() == [[2], [3]]
    leaves = tree.leaves
    tree.update(torch.tensor([0, 0]), torch.tensor([[7.0], [1.0]], requires_grad=True))
    assert (tree.parents[-1].item(), leaves.tolist()) == (4, [1, 1, 1, 1])
    assert tree.sample(3).dtype == torch.int64


def test_sum_tree_default_device_works():
    tree = SumTree_tn(1)
    tree.update(0, 2.0)
    assert tree.sample(2).tolist() == [0, 0]
    assert tree.sample(2).device.type == tree.leaves.device.type == tree.device.type


@pytest.mark.parametrize(
    ("method", "arguments", "error"),
    [
        ("update", ([0, 4], [1, 1]), IndexError),
        ("update", ([0, 1], [5, np.nan]), ValueError),
        ("search", ([3.5], 0, [[0]]), ValueError),
        ("search", ([0], 0, [[1]]), ValueError),
        ("search", ([0], 0, [[0.5]]), ValueError),
        ("search", ([0], 0, [[2]]), IndexError),
        ("search", ([0], 2, [[0]]), ValueError),
        ("search", ([0, 1], 0, [[0]]), ValueError),
    ],
)
def test_sum_tree_refuses_bad_input_unchanged(method, arguments, error):
    tree = sum_tree([1, 2, 0, 0])
    with pytest.raises(error):
        getattr(tree, method)(*arguments)
    assert (tree.leaves.tolist(), tree.parents[0].tolist()) == ([1, 2, 0, 0], [3, 0])


def first_nonzero(left, right):
    return torch.where(left != 0, left, right)


@quick
@given(
    st.integers(1, 11),
    st.sampled_from([torch.add, operator.add, torch.min, torch.maximum, first_nonzero]),
    st.sampled_from([torch.float32, torch.int64]),
    st.lists(st.lists(st.tuples(st.integers(0, 10), st.integers(-2, 9)), max_size=6), max_size=4),
)
def test_segment_trees_match_a_fold(capacity, op, dtype, updates):
    tree, leaves = SegmentTree(capacity, op, dtype), torch.zeros(capacity, dtype=dtype)
    for update in updates:
        for index, value in update:
            leaves[index % capacity] = value
        tree[[index % capacity for index, _ in update]] = torch.tensor([value for _, value in update])
    restored = SegmentTree(capacity, op, dtype)
    restored.load_state_dict(tree.state_dict())
    for each in (tree, restored, copy.deepcopy(tree)):
        torch.testing.assert_close(each[torch.arange(capacity)], leaves)
        torch.testing.assert_close(each.summary(), functools.reduce(op, leaves))


def test_min_and_max_leaves_start_at_zero():
    least, most = MinSegmentTree(3), MaxSegmentTree(3)
    least[[0, 1]], most[[0, 1]] = [3, 5], [-3, -5]
    assert (least.summary(), most.summary()) == (0, 0)


def test_the_rounded_summary_is_a_valid_threshold():
    tree = SumSegmentTree(3)
    tree[[0, 1]] = [0.1, 0.2]
    assert tree.summary().item() > tree[[0, 1]].double().sum().item()
    assert tree.find_sum_bound(tree.summary()[None]).tolist() == [1]
    assert tree.find_sum_bound([0, tree.summary().item()]).tolist() == [0, 1]
    with pytest.raises(ValueError, match="at most the total"):
        tree.find_sum_bound(tree.summary().nextafter(torch.tensor(1.0)))


def test_duplicates_count_once():
    tree = SumSegmentTree(4)
    tree[torch.zeros(17, dtype=torch.int64)] = torch.arange(1.0, 18.0)
    assert (tree.summary(), tree.nnz) == (17, 1)


def test_wide_integers_are_exact_or_refused():
    tree = MaxSegmentTree(2, torch.int64)
    tree[0] = 2**53 + 1
    assert tree.summary().item() == tree[0].item() == 2**53 + 1
    with pytest.raises(ValueError, match="past 2"):
        SumSegmentTree(2, torch.int64)[0] = 2**53 + 1


def picky_add(left, right):
    if (left + right > 9).any():
        raise ArithmeticError
    return left + right


@pytest.mark.parametrize(
    ("op", "indices", "values", "error"),
    [
        *[
            (op, *case)
            for op in (None, torch.add, picky_add)
            for case in [
                ([0, 4], [1, 1], IndexError),
                ([0, -1], [1, 1], IndexError),
                ([0.0], [1], TypeError),
                ([0, 1, 2], [1, 1], ValueError),
                ([0], [0.5], ValueError),
                ([0], [2**40], ValueError),
                ([0], [1j], TypeError),
            ]
        ],
        (None, [0, 1], [1, -1], ValueError),
        (picky_add, [3], [8], ArithmeticError),
    ],
)
def test_segment_trees_refuse_bad_input_unchanged(op, indices, values, error):
    tree = SumSegmentTree(4, torch.int32) if op is None else SegmentTree(4, op, torch.int32)
    tree[0] = 2
    with pytest.raises(error):
        tree[indices] = values
    tree[1] = 3
    assert (tree[:].tolist(), tree.summary()) == ([2, 3, 0, 0], 5)


def test_old_checkpoints_load_and_new_ones_have_their_layout():
    # Capacity 5: items 0 and 1 lie at 8 and 9, and the rest wrap around to 5, 6 and 7.
    old = {"tree._values": torch.tensor([0.0, 12, 3, 9, 3, 0, 4, 5, 1, 2])}
    owner = torch.nn.ModuleDict({"tree": SumSegmentTree(5)})
    owner.load_state_dict(old)
    assert (owner.tree[:].tolist(), owner.tree.nnz, owner.tree.summary()) == ([1, 2, 0, 4, 5], 4, 12)
    file = io.BytesIO()
    torch.save(owner.state_dict(), file)
    torch.testing.assert_close(dict(torch.load(io.BytesIO(file.getvalue()))), old)
    for state, message in [
        ({}, "Missing"),
        ({**old, "tree.x": 1}, "Unexpected"),
        ({"tree._values": torch.ones(8)}, "size"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            owner.load_state_dict(state)


def test_segment_trees_follow_their_owner():
    owner = torch.nn.ModuleList([SumSegmentTree(2), SegmentTree(2, first_nonzero)])
    for tree in owner:
        tree[1] = 1.5
    for tree in owner.double():
        torch.testing.assert_close(tree.summary(), torch.tensor(1.5, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="cannot be shared"):
        owner.share_memory()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_segment_tree_names_the_value_that_it_cannot_take(dtype):
    tree = MaxSegmentTree(2, dtype)
    with pytest.raises(TypeError, match=r"values\[1\] is None"):
        tree[:] = [1.0, None]
    with pytest.raises(ValueError, match=r"1.00e\+400"):
        tree[:] = [1.0, 10**400]
    tree[:] = [1.0, 2**53 + 1]
    assert tree[:].tolist() == [1, 2**53 + (dtype is torch.int64)]
