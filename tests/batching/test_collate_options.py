import numpy as np
import pytest
from numpy.testing import assert_array_equal

from arraysample import Padded, collate, collate_timesteps, decollate
from tests.support.batching import JAX, TORCH, Pair
from tests.support.helpers import host, run_python


@pytest.mark.parametrize("make", [list, tuple, np.array, TORCH, JAX])
def test_pad(make):
    items = [{"deep": Pair(row, 1)} for row in (make([1, 2, 3]), None, [], make([4]))]
    data, mask = padded = collate(items, pad=["left"], pad_value=-1, pad_multiple=2)["deep"].left
    assert type(padded) is Padded
    assert data.tolist() == [[1, 2, 3, -1], [-1] * 4, [-1] * 4, [4, -1, -1, -1]]
    assert (np.asarray(data).dtype.kind, type(mask)) == ("i", type(data))
    assert_array_equal(np.asarray(mask), np.asarray(data) != -1, strict=True)


def test_pad_always_gives_padded():
    assert collate([np.ones((2, 3))] * 4, pad=True).data.shape == (4, 2, 3)
    assert collate([[[1, 2]], [], np.ones((3, 2))], pad=True).data.shape == (3, 3, 2)
    for value in (0, np.nan):
        assert [field.shape for field in collate([None, []], pad=True, pad_value=value)] == [(2, 0), (2, 0)]


def test_a_position_names_a_field_of_the_item_itself():
    tokens, inner = collate([([1, 2], [5, 6]), ([3], [7, 8])], pad=0)
    assert tokens.data.tolist() == [[1, 2], [3, 0]]
    assert [field.tolist() for field in inner] == [[5, 7], [6, 8]]


@pytest.mark.parametrize(
    ("items", "options", "error", "message"),
    [
        ([], {}, ValueError, "items is empty"),
        ({"a": 1}, {}, TypeError, "list of items"),
        ([1], {"ragged": "pad"}, ValueError, "ragged is 'pad'"),
        ([1], {"keep": True}, TypeError, "keep is True"),
        ([1], {"keep": "a", "pad": "a"}, ValueError, "both pad and keep"),
        ([1], {"pad_multiple": 0}, ValueError, "pad_multiple is 0"),
        (["a"], {"framework": "theano"}, ValueError, "theano"),
        (["a"], {"device": "tpu"}, ValueError, "tpu"),
        (["a"], {"device": "cuda:99"}, RuntimeError, "cuda"),
        ([np.ones(1, np.uint8)], {"pad": True, "pad_value": -1}, ValueError, "pad_value.*uint8 cannot hold"),
        ([[1], [2, 3]], {"pad": True, "pad_value": 0.5}, ValueError, "pad_value.*int64 cannot hold"),
        ([[1], 2], {"pad": True}, TypeError, r"items\[1\] is a single number"),
        ([{"a": [1]}], {"pad": True}, TypeError, r"items\[0\] is of type dict"),
        ([[], ["a"]], {"pad": True}, TypeError, r"items\[1\] holds strings"),
        (
            [None, np.ones((1, 2)), np.ones((1, 1))],
            {"pad": True},
            ValueError,
            r"items\[2\] has rows of shape",
        ),
        ([[[1]], [[2], [3, 4]]], {"pad": True}, ValueError, r"items\[1\]\[1\] has length 2"),
    ],
)
def test_bad_arguments(items, options, error, message):
    with pytest.raises(error, match=message):
        collate(items, **options)


def test_nesting_is_limited():
    item = np.ones(1)
    for _ in range(64):
        item = [item]
    assert len(decollate(collate([item]))) == 1
    loop = {}
    loop.update(a=loop, b=loop)
    for bad in ([item], loop):
        with pytest.raises(ValueError, match="more than 64 deep"):
            collate([bad])
        with pytest.raises(ValueError, match="more than 64 deep"):
            decollate(bad)


def test_device_places_every_array(device):
    items = [{"x": np.full(2, n, np.float16), "p": [n] * n, "s": "a"} for n in (1, 2)]
    batch, steps = collate(items, pad="p", device=device), collate_timesteps([[1, 2]], device=device)
    arrays = [batch["x"], *batch["p"], steps]
    assert {type(array).__module__.split(".")[0] for array in arrays} == {
        "numpy" if device == "cpu" else "cupy"
    }
    expected = [[[1, 1], [2, 2]], [[1, 0], [2, 2]], [[True, False], [True, True]], [[1], [2]]]
    assert [host(array).tolist() for array in arrays] == expected
    assert (host(batch["x"]).dtype, batch["s"]) == (np.float16, ["a", "a"])


@pytest.mark.needs("jax")
def test_host_values_join_a_jax_array_on_its_device():
    script = """
import jax, numpy as np, arraysample
batch = arraysample.collate([jax.device_put(np.ones(1, np.float32), jax.devices()[1]), np.zeros(1)])
print(batch.tolist(), batch.device.id)
"""
    two_devices = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert run_python("-c", script, **two_devices).strip() == "[[1.0], [0.0]] 1"
