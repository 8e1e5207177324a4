"""Padding by field, on either side and to a fixed length, and chosen dtypes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from arraysample import collate, decollate
from tests.support.batching import JAX, TORCH, Pair


@pytest.mark.parametrize("make", [list, np.array, TORCH])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=4).filter(any),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 6]),
    st.sampled_from([1, 3]),
)
def test_padding_matches_a_loop(make, rows, side, length, multiple):
    items = [{"x": make(row), "deep": {"y": make(row)}} for row in rows]
    options = {"pad": {"x": 7, "y": -100}, "pad_side": side, "pad_length": length, "pad_multiple": multiple}
    width = length or next(n for n in range(0, 9, multiple) if n >= max(map(len, rows)))

    def padded(rows, value):
        gaps = [[value] * (width - len(row)) for row in rows]
        return np.array(
            [gap + row if side == "left" else row + gap for row, gap in zip(rows, gaps, strict=True)]
        )

    batch, plain = collate(items, **options), collate(items, **options, masks=False)
    for result, expected in [
        (batch["x"].data, padded(rows, 7)),
        (batch["x"].mask, padded([[True] * len(row) for row in rows], False)),
        (batch["deep"]["y"].data, padded(rows, -100)),
        (plain["x"], padded(rows, 7)),
    ]:
        assert isinstance(result, np.ndarray if make is list else type(make([1])))
        assert_array_equal(np.asarray(result), expected, strict=True)
        assert np.asarray(result).flags.c_contiguous
    assert [item["deep"]["y"].tolist() for item in decollate(batch)] == rows


@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
def test_left_padding_keeps_rows_in_order(make):
    items = [make([[1, 2], [3, 4]]), None, make([[5, 6]])]
    batch = collate(items, pad=True, pad_value=9, pad_side="left")
    assert batch.data.tolist() == [[[1, 2], [3, 4]], [[9, 9], [9, 9]], [[9, 9], [5, 6]]]
    assert [row.tolist() for row in decollate(batch)] == [[[1, 2], [3, 4]], [], [[5, 6]]]


def test_none_in_a_mapping_stands_for_pad_value():
    items = [{"x": [1], "y": [1]}, {"x": [], "y": []}]
    batch = collate(items, pad={"x": None, "y": 0, "absent": 3}, pad_value=-1, masks=False)
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[1], [-1]], [[1], [0]])


@pytest.mark.parametrize("position", [0, np.int64(0)])
def test_a_position_names_a_field_of_a_named_tuple_too(position):
    items = [Pair([1, 2], Pair([3], 4))] * 2
    batch = collate(items, pad=position, masks=False, dtypes={"left": np.int8})
    assert_array_equal(batch.left, np.array([[1, 2], [1, 2]], np.int8), strict=True)
    assert [column.tolist() for column in batch.right.left] == [[3, 3]]
    assert collate(items, keep=position).left == [[1, 2], [1, 2]]


@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
def test_dtypes_reach_every_array_under_a_name(make):
    items = [
        {"obs": {"a": make([0.1]), "b": [n, 2], "flag": n}, "ids": make(np.full(n, 200, np.uint8)), "n": n}
        for n in (0, 1)
    ]
    batch = collate(
        items, pad={"ids": -100}, dtypes={"obs": np.float16, "flag": bool, "ids": "int32", "z": int}
    )
    for result, expected in [
        (batch["obs"]["a"], np.full((2, 1), 0.1, np.float16)),
        (batch["obs"]["b"][0], np.array([0, 1], np.float16)),
        (batch["obs"]["flag"], np.array([False, True])),
        (batch["ids"].data, np.array([[-100], [200]], np.int32)),
        (batch["n"], np.array([0, 1], np.int64)),
    ]:
        assert_array_equal(np.asarray(result), expected, strict=True)
    assert type(batch["obs"]["a"]) is type(batch["ids"].data) is type(make(0))


@pytest.mark.needs("torch", "ml_dtypes")
def test_dtypes_take_torch_spellings_and_keep_gradients():
    import torch

    x = torch.ones(2, requires_grad=True)
    items = [{"x": x, "y": 0.5, "z": [0.5]}] * 3
    batch = collate(
        items, pad="z", masks=False, dtypes=dict.fromkeys("xyz", torch.bfloat16), framework="torch"
    )
    assert {field.dtype for field in batch.values()} == {torch.bfloat16}
    batch["x"].sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("make", [lambda value: value, np.array, TORCH])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, "uint8"), (-1, "uint16"), (0.5, "int64"), (np.nan, "int32"), (2, "bool"), (1e9, "float16")],
)
def test_a_value_that_would_not_survive_is_refused(make, value, dtype):
    with pytest.raises(ValueError, match=rf'items\[1\]\["x"\] holds {value}.*survive in {dtype}'):
        collate([{"x": make(1)}, {"x": make(value)}], dtypes={"x": dtype})
    with pytest.raises(ValueError, match=rf'items\[1\]\["x"\]\[1\] holds {value}.*survive in {dtype}'):
        collate([{"x": make([1])}, {"x": make([1, value])}], pad="x", dtypes={"x": dtype})


@pytest.mark.needs("jax")
def test_dtypes_never_wrap_around_in_jax():
    import jax.numpy as jnp

    with pytest.raises(ValueError, match="2147483648"):
        collate([{"x": jnp.array(2**31, jnp.uint32)}], dtypes={"x": np.int64})


def test_true_names_the_items_themselves_in_dtypes_too():
    assert collate([[1], []], pad=True, masks=False, dtypes={True: np.int8}).dtype == np.int8


ITEMS = [{"x": [1], "s": "a"}, {"x": [2, 3, 4], "s": "b"}]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pad_length": 2}, ValueError, r'items\[1\]\["x"\] has length 3 but pad_length is 2'),
        ({"pad_length": 0}, ValueError, "pad_length is 0"),
        ({"pad_length": 4.0}, TypeError, "pad_length is 4.0"),
        ({"pad_length": 6, "pad_multiple": 4}, ValueError, "no multiple of pad_multiple"),
        ({"pad_length": 4, "pad": (), "keep": "x"}, ValueError, "pad names no field"),
        ({"pad_side": "both"}, ValueError, "pad_side is 'both'"),
        ({"masks": ["x"]}, TypeError, "masks is"),
        ({"pad": {"x": 0.5}}, ValueError, r'items\[0\]\["x"\] is 0.5, which int64 cannot hold'),
        ({"pad": {"x": "<pad>"}}, ValueError, "'<pad>', which int64 cannot hold"),
        ({"pad": {"x": [0]}}, TypeError, "one number"),
        ({"pad": {"x": -100}, "dtypes": {"x": np.uint8}}, ValueError, "-100, which uint8 cannot hold"),
        ({"pad": {"x": 1}, "keep": "x"}, ValueError, "both pad and keep"),
        ({"keep": {"s": False}}, TypeError, "keep is"),
        ({"dtypes": np.int32}, TypeError, "pass a mapping"),
        ({"dtypes": {"x": None}}, TypeError, "numeric dtype"),
        ({"dtypes": {"x": str}}, TypeError, "numeric dtype"),
        ({"dtypes": {"s": int}}, TypeError, r'items\[0\]\["s"\] is text'),
        ({"dtypes": {"s": int}, "keep": "s"}, ValueError, "both dtypes and keep"),
        ({"dtypes": {"x": int}, "pad": True}, ValueError, "no fields for dtypes"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        collate(ITEMS, **{"pad": "x", **options})


def test_an_integer_is_not_rounded_on_its_way_to_an_integer_dtype():
    with pytest.raises(ValueError, match="survive"):
        collate([{"x": 2**53 + 1}, {"x": 1.0}], dtypes={"x": np.int64})
