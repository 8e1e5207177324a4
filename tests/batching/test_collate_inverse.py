"""`decollate` and `collate_timesteps`, alone and against `collate` over random structures."""

import copy
import dataclasses
import pickle
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from arraysample import Padded, collate, collate_timesteps, decollate
from tests.support.batching import JAX, TORCH, Pair


@dataclasses.dataclass
class Box:
    content: Any


class Source(np.random.Generator):
    """A random generator that also says how to `make` the arrays of some leaves."""

    def __init__(self, seed, make):
        super().__init__(np.random.PCG64(seed))
        self.make = make


# A maker takes a Source and returns one item, so one maker's items share their structure.
EVEN_LEAVES = [
    lambda rng: int(rng.integers(-9, 9)),
    lambda rng: rng.random(),
    lambda rng: rng.random() < 0.5,
    lambda rng: str(rng.integers(99)),
    lambda rng: None,
    lambda rng: rng.random((2, 3), np.float32),
    lambda rng: rng.integers(0, 9, 1, np.uint8),
    lambda rng: np.empty((0, 2)),
    lambda rng: rng.make(rng.random(2)),
    lambda rng: {"kept": [{1}, "a", None][: rng.integers(4)]},
]
UNEVEN_LEAVES = [
    lambda rng: {"padded": rng.random((rng.integers(3), 2))},
    lambda rng: {"padded": rng.make(np.arange(rng.integers(3)))},
    lambda rng: rng.random(rng.integers(2)),
    lambda rng: [None, 1.5][rng.integers(2)],
    lambda rng: [1] * rng.integers(3),
    lambda rng: {"ab"[rng.integers(2)]: 1},
]


def containers(children):
    several = st.lists(children, max_size=3)
    return st.one_of(
        several.map(lambda makers: lambda rng: [make(rng) for make in makers]),
        several.map(lambda makers: lambda rng: tuple(make(rng) for make in makers)),
        several.map(lambda makers: lambda rng: {"zya"[i]: make(rng) for i, make in enumerate(makers)}),
        st.tuples(children, children).map(lambda makers: lambda rng: Pair(makers[0](rng), makers[1](rng))),
        children.map(lambda make: lambda rng: Box(make(rng))),
    )


def makers_of(leaves):
    tree = st.recursive(st.sampled_from(leaves), containers, max_leaves=8)
    return tree.map(lambda make: lambda rng: {"tree": make(rng), "n": rng.random()})


def assert_same(result, expected):
    if isinstance(expected, (int, float)) or hasattr(expected, "shape"):
        assert_array_equal(np.asarray(result), np.asarray(expected), strict=True)
        return
    assert type(result) is type(expected)
    if isinstance(expected, Box):
        assert_same(result.content, expected.content)
    elif isinstance(expected, dict):
        assert_same(list(result.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    else:
        assert result == expected


quick = settings(max_examples=80, deadline=None, derandomize=True)


@pytest.mark.parametrize("array", [np.array, TORCH])
@quick
@given(makers_of(EVEN_LEAVES + UNEVEN_LEAVES), st.integers(1, 4), st.booleans())
def test_decollate_undoes_collate(array, make, size, convert):
    rng, framework = Source(size, array), type(array(0)).__module__ if convert else None
    items = [make(rng) for _ in range(size)]
    before = copy.deepcopy(items)
    batch = collate(items, pad="padded", keep="kept", ragged="keep", pad_multiple=2, framework=framework)
    assert_same(decollate(batch), before)
    assert_same(decollate(pickle.loads(pickle.dumps(batch)), keep="kept"), before)
    assert_same(items, before)


@pytest.mark.parametrize("array", [np.array, TORCH])
@quick
@given(makers_of(EVEN_LEAVES), st.integers(1, 3), st.integers(1, 3))
def test_timesteps_are_a_collate_per_step(array, make, steps, size):
    rng = Source(steps, array)
    sequences = [[make(rng) for _ in range(steps)] for _ in range(size)]
    by_field = [{key: [step[key] for step in sequence] for key in ("tree", "n")} for sequence in sequences]
    for items in (sequences, by_field):
        for t, batch in enumerate(decollate(collate_timesteps(items, keep="kept"))):
            assert_same(decollate(batch, keep="kept"), [sequence[t] for sequence in sequences])


@pytest.mark.parametrize("make", [np.asarray, TORCH, JAX])
def test_a_timestep_field_may_be_one_array(make):
    fields = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for items in ([make(fields[0]), make(fields[1])], [make(fields[0]), list(make(fields[1]))]):
        batch = collate_timesteps([{"deep": Box(item)} for item in items])["deep"].content
        assert type(batch) is type(make(0))
        assert_array_equal(np.asarray(batch), fields.swapaxes(0, 1), strict=True)
        assert np.asarray(batch).flags.c_contiguous


def test_the_same_dict_twice_works_and_is_untouched():
    item = {"x": [1, 2, 3], "state": [None, "a", {1}], "name": ["p", "q", "r"]}
    before = copy.deepcopy(item)
    batch = collate_timesteps([item, item], keep=["state"])
    assert batch["x"].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert batch["state"] == [(None, None), ("a", "a"), ({1}, {1})]
    assert batch["name"] == [("p", "p"), ("q", "q"), ("r", "r")]
    assert item == before


def test_a_kept_mapping_of_steps_becomes_steps_of_mappings():
    items = [{"state": {"h": [1, 2], "c": np.array([3, 4])}}]
    assert collate_timesteps(items, keep="state") == {"state": [({"h": 1, "c": 3},), ({"h": 2, "c": 4},)]}


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "items is empty"),
        ([[], []], r"items\[0\] has no steps"),
        ([[1, 2], [1, 2, 3]], r"items\[1\] has 3 steps but items\[0\] has 2"),
        ([{"a": [1, 2], "b": np.ones(3)}], r'items\[0\]\["b"\] has 3 steps but items\[0\]\["a"\] has 2'),
        ([{"a": [1, 2], "kept": [1]}], r'items\[0\]\["kept"\] has 1 steps'),
        ([{"kept": {"h": [1], "c": [1, 2]}}], r"have \[1, 2\] steps"),
        ([{"a": [1, 2], "id": "xy"}], r'items\[0\]\["id"\] is one str'),
        ([{"a": [1], "n": 3}], r'items\[0\]\["n"\] is one int'),
        ([{"a": [1]}, {"a": [1], "b": [1]}], r'items\[1\]\["b"\] exists'),
        ([{"a": [1]}, [{"a": 1}]], r"items\[1\] is of type list"),
        ([[{"a": 1}] * 3, [{"a": 1}, {"a": 1}, {"a": np.ones(2)}]], r'items\[1\]\[2\]\["a"\] has shape'),
        ([np.ones((2, 3)), np.ones((2, 1))], r"items\[1\] has shape \(2, 1\)"),
    ],
)
def test_bad_timesteps(items, message):
    before = repr(items)
    with pytest.raises(ValueError, match=message):
        collate_timesteps(items, keep="kept")
    assert repr(items) == before


@pytest.mark.parametrize("make", [np.asarray, TORCH, JAX])
def test_decollate_gives_arrays_of_the_same_framework(make):
    assert decollate(make(np.ones((0, 3)))) == []
    rows = decollate(make([1, 2]))
    assert [(type(row), tuple(row.shape), int(row)) for row in rows] == [
        (type(make(0)), (), n) for n in (1, 2)
    ]


def test_decollate_passes_strings_through():
    batch = {"x": np.arange(2), "names": ["ab", "cd"], "split": "train", "nothing": None}
    assert decollate(batch)[1] == {"x": 1, "names": "cd", "split": "train", "nothing": None}


def test_decollate_hands_out_kept_fields_as_they_are():
    states = [np.ones(5), {"h": 1}]
    items = decollate({"x": np.arange(2), "deep": {"state": states}}, keep="state")
    assert [id(item["deep"]["state"]) for item in items] == list(map(id, states))


def test_decollate_follows_any_mask():
    padded = Padded(np.array([[0, 1], [2, 3]]), np.array([[False, True], [True, True]]))
    assert [row.tolist() for row in decollate(padded)] == [[1], [2, 3]]


def test_batches_can_be_collated_again():
    batches = [collate([{"s": "a", "p": [1]}, {"s": name, "p": [2, 3]}], pad="p") for name in "xyz"]
    assert_same(decollate(collate(batches)), batches)


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"a": np.ones(2), "b": np.ones(3)}, ValueError, r'batch\["b"\] has 3 rows but batch\["a"\] has 2'),
        ({"a": np.ones(2), "b": ["x"]}, ValueError, r'batch\["b"\] has 1 rows'),
        ({"a": np.ones(2), "kept": [1, 2, 3]}, ValueError, r'batch\["kept"\] has 3 rows'),
        ({"a": np.ones(2), "kept": "ab"}, TypeError, "sequence of B"),
        ({"a": np.ones(2), "loss": np.array(1.0)}, ValueError, r'batch\["loss"\] is a single number'),
        ({"a": [object()]}, TypeError, "keep="),
        (Padded(np.ones((2, 3)), np.ones((2, 2), bool)), ValueError, "batch.mask has"),
        ({}, ValueError, "size is unknown"),
    ],
)
def test_bad_batches(batch, error, message):
    with pytest.raises(error, match=message):
        decollate(batch, keep="kept")
