import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from arraysample import Padded, collate, convert, decollate


@st.composite
def ragged(draw):
    rank = draw(st.integers(1, 4))
    axes = draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    model = draw(st.lists(st.integers(1, 3), min_size=rank, max_size=rank))
    shapes = [
        [draw(st.integers(0, 3)) if axis in axes else size for axis, size in enumerate(model)]
        for _ in range(draw(st.integers(1, 3)))
    ]
    items = [np.arange(np.prod(shape), dtype=np.int16).reshape(shape[::-1]).T for shape in shapes]
    return items, axes, [axis - rank * draw(st.booleans()) for axis in axes]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    ragged(),
    st.sampled_from(["left", "right"]),
    st.sampled_from([(1, None), (2, None), (1, 5)]),
    st.booleans(),
)
def test_equals_numpys_pad(case, side, sizing, cast):
    (items, axes, spelled), (multiple, length) = case, sizing
    batch = collate(
        items,
        True,
        pad_value=-1,
        pad_axes=spelled,
        dtypes={True: "int16"} if cast else None,
        pad_side=side,
        pad_multiple=multiple,
        pad_length=length,
    )
    shape = np.max([item.shape for item in items], axis=0)
    shape[axes] = length or -(-shape[axes] // multiple) * multiple

    def padded(item, value):
        widths = [(more, 0) if side == "left" else (0, more) for more in shape - item.shape]
        return np.pad(item, widths, constant_values=value)

    assert_array_equal(batch.data, np.stack([padded(item, -1) for item in items]), strict=True)
    index = [slice(None) if at in axes else slice(1) if at < max(axes) else 0 for at in range(len(shape))]
    masks = [padded(np.ones(item.shape, bool), False)[tuple(index)] for item in items]
    assert_array_equal(batch.mask, np.stack(masks), strict=True)
    for back, item in zip(decollate(batch), items, strict=True):
        if item.size:
            assert_array_equal(back, item, strict=True)
        assert back.size == item.size


def test_fields_lists_and_blanks():
    items = [{"x": [[1], [2]], "y": [1]}, {"x": None, "y": [2, 3]}, {"x": [], "y": []}]
    items.append({"x": np.array([[3, 4], [5, 6]]), "y": []})
    batch = collate(items, {"x": 9, "y": None}, pad_axes={"x": np.int8(-1)}, dtypes={"x": "int8"})
    assert batch["x"].data.tolist() == [[[1, 9], [2, 9]], *[[[9, 9], [9, 9]]] * 2, [[3, 4], [5, 6]]]
    assert (batch["x"].data.dtype, batch["y"].mask.shape) == (np.int8, (4, 2))
    assert [item["x"].shape for item in decollate(batch)] == [(2, 1), (2, 0), (2, 0), (2, 2)]
    assert collate([None, []], True, pad_axes={True: -1}, pad_length=2).data.tolist() == [[0, 0]] * 2


@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "jax")]
)
def test_arrays_stay_in_their_framework(framework):
    hosts = [np.arange(6, dtype="f4").reshape(1, 2, 3), np.ones((1, 3, 1), "f4")]
    items = convert(hosts, framework)
    batch = collate(items, True, pad_axes=(1, 2))
    assert type(batch.data) is type(batch.mask) is type(items[0])
    assert_array_equal(batch.data, collate(hosts, True, pad_axes=(1, 2)).data)
    for back, host in zip(decollate(batch), hosts, strict=True):
        assert_array_equal(np.asarray(back), host, strict=True)


@pytest.mark.needs("torch")
def test_gradients_flow():
    import torch

    items = [torch.ones(2, width, requires_grad=True) for width in (1, 2)]
    (collate(items, True, pad_axes=1).data * torch.arange(8).reshape(2, 2, 2)).sum().backward()
    assert [item.grad.tolist() for item in items] == [[[0], [2]], [[4, 5], [6, 7]]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, r'items\[1\]\["x"\] has rows of shape \(4,\).*pad_axes='),
        ({"pad_axes": 1}, ValueError, r'items\[1\]\["x"\] has shape \(3, 4\) but .* \(2, 3\)'),
        ({"pad_axes": (0, 2)}, ValueError, r"pad_axes is \(0, 2\) but .* has shape \(2, 3\)"),
        ({"pad_axes": (1, -1)}, ValueError, "at most once"),
        ({"pad_axes": ()}, ValueError, "is empty"),
        ({"pad_axes": True}, TypeError, "pass an integer"),
        ({"pad_axes": {"x": 1.0}}, TypeError, r"pad_axes\['x'\] is 1.0"),
        ({"pad_axes": {"y": 1}}, ValueError, "'y' is in pad_axes but not in pad"),
        ({"pad_axes": 1, "pad": ()}, ValueError, "pad names no field"),
        ({"pad_axes": (0, 1), "pad_length": 3}, ValueError, "has length 4 but pad_length is 3"),
        ({"pad_axes": (0, 1), "pad_length": 10**6}, ValueError, "2147483647 places"),
        ({"pad_axes": (0, 1), "dtypes": {"x": "int8"}}, ValueError, r'items\[1\]\["x"\] holds 300'),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        collate([{"x": np.ones((2, 3))}, {"x": np.full((3, 4), 300)}], **{"pad": "x", **options})


def test_padded_batches_can_be_collated_and_split_again():
    for axes in (0, 1):
        batch = collate([np.ones((2, 2))] * 2, True, pad_axes=axes, pad_length=3)
        first, _ = decollate(pickle.loads(pickle.dumps(collate([batch, batch]))))
        assert type(first) is Padded and first.data.tolist() == batch.data.tolist()


def test_masks_that_decollate_cannot_undo():
    with pytest.raises(ValueError, match=r"mask\[0\] is not a rectangle"):
        decollate(Padded(np.ones((1, 2, 2)), np.eye(2)[None]))
    for shape in ((1, 3, 2), (1, 2)):
        with pytest.raises(ValueError, match="Cut both alike"):
            decollate(Padded(np.ones(shape), np.ones((1, 2, 2))))
