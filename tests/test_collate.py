import collections
import copy
import dataclasses
import itertools
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from arraysample import Padded, collate, collate_timesteps, decollate
from tests.helpers import host


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    obs: Any
    reward: Any

    def __post_init__(self):
        assert isinstance(self.reward, float)


def test_containers_keep_their_type_and_order():
    def item(n):
        return collections.OrderedDict(
            z=Pair(n, [n, (n,)]),
            a=Step(np.full(3, n), float(n)),
            counts=collections.defaultdict(list, x=n),
            view=types.MappingProxyType({"x": n}),
        )

    batch = collate([item(1), item(2)])
    assert [type(batch), *map(type, batch.values())] == [type(item(0)), *map(type, item(0).values())]
    assert list(batch) == ["z", "a", "counts", "view"]
    assert (type(batch["z"].right), type(batch["z"].right[1])) == (list, tuple)
    assert batch["a"].obs.tolist() == [[1, 1, 1], [2, 2, 2]]
    assert (
        batch["z"].right[1][0].tolist() == batch["a"].reward.tolist() == batch["view"]["x"].tolist() == [1, 2]
    )
    assert batch["counts"].default_factory is list


def test_keys_match_by_name_and_stay_text():
    key = '"]; raise SystemExit #'
    batch = collate([{key: 1, 2: 2}, {2: 4, key: 3}])
    assert {name: value.tolist() for name, value in batch.items()} == {key: [1, 3], 2: [2, 4]}


def test_strings_bytes_and_none_stay_lists():
    items = [{"s": "a", "b": b"x", "n": None}, {"s": np.str_("bc"), "b": b"", "n": None}]
    assert collate(items, framework="torch") == {"s": ["a", "bc"], "b": [b"x", b""], "n": [None, None]}


@pytest.mark.parametrize(
    "values",
    [
        [1, 2.7],
        [True, False],
        [True, 2],
        [2.5, 1j],
        [1, 2j],
        [np.float32(1), 2.5],
        [np.uint8(200), np.int8(-1)],
        [np.array(1), 2.5],
        [np.array([2**24 + 1]), np.array([0.5], np.float32)],
        [np.arange(4)[::-2], np.arange(2, dtype=">i4")],
    ],
)
@pytest.mark.parametrize("framework", [None, "torch"])
def test_dtypes_promote_as_in_numpy(values, framework):
    (field,) = collate([[value] for value in values], framework=framework)
    for batch in (field, collate(values, framework=framework)):
        assert_array_equal(np.asarray(batch), np.stack(values), strict=True)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_tensors_promote_as_in_numpy_too(make):
    batch = collate([make([2**24 + 1]), torch.tensor([0.5])])
    assert (batch.dtype, batch.tolist()) == (torch.float64, [[2**24 + 1], [0.5]])


@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
def test_every_pair_of_tensor_dtypes_promotes_as_in_numpy(shape):
    names = "bool uint8 int8 uint16 int16 int32 int64 float16 float32 float64 complex64"
    for dtypes in itertools.product(names.split(), repeat=2):
        arrays = [np.full(shape, 1.5).astype(dtype) for dtype in dtypes]
        batch = collate([{"x": torch.from_numpy(array)} for array in arrays])["x"]
        assert_array_equal(batch.numpy(), np.stack(arrays), strict=True)


def test_big_integers_are_exact_or_refused():
    assert collate([1, 2**64 - 1]).tolist() == [1, 2**64 - 1]
    with pytest.raises(ValueError, match=r"items\[1\] is 18446744073709551616"):
        collate([1, 2**64])
    with pytest.raises(ValueError, match="x64"):
        collate([2**32 + 5], framework="jax")
    with pytest.raises(ValueError, match="x64"):
        collate([jnp.array(1), 2**32 + 5])
    with pytest.raises(ValueError, match="x64"):
        collate([jnp.array(1), jnp.array(2**31, jnp.uint32)])


def test_results_are_fresh_native_and_contiguous():
    source = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    for items in ([source], [source, source]):
        batch = collate(items)
        assert_array_equal(batch[0], source)
        assert batch.dtype.isnative and batch.flags.c_contiguous and not np.shares_memory(batch, source)


def test_arrays_stay_in_their_framework():
    item = {"t": torch.ones(2, dtype=torch.bfloat16), "j": jnp.ones(2), "n": np.ones(2, jnp.bfloat16), "p": 1}
    batch = collate([item, item])
    for name in "tjn":
        assert (type(batch[name]), batch[name].dtype) == (type(item[name]), item[name].dtype)
    assert type(batch["p"]) is np.ndarray


@pytest.mark.parametrize("options", [{}, {"framework": "torch"}, {"device": "cpu"}, {"pad": True}])
def test_torch_gradients_flow(options):
    x = torch.nn.Parameter(torch.ones(2))
    batch = collate([x, x * 2, np.ones(2)], **options)
    (batch.data if "pad" in options else batch).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_jax_gradients_flow():
    def loss(x):
        batch = collate([{"a": x, "b": x[:1]}, {"a": 2 * x, "b": x}], pad="b")
        return batch["a"].sum() + batch["b"].data.sum()

    assert jax.jit(jax.grad(loss))(jnp.ones(2)).tolist() == [5, 4]


@pytest.mark.parametrize(
    ("framework", "cls"),
    [("numpy", np.ndarray), ("torch", torch.Tensor), ("jax", jax.Array), (jnp, jax.Array)],
)
def test_framework_converts_every_array(framework, cls):
    item = {"t": torch.ones(2, requires_grad=True), "j": jnp.ones(2), "n": np.ones(2), "p": [1, 1]}
    batch = collate([item], pad="p", framework=framework)
    for array in (batch["t"], batch["j"], batch["n"], *batch["p"]):
        assert isinstance(array, cls)
        assert array.tolist() == [[1, 1]]


@pytest.mark.needs("tensorflow")
def test_tensorflow_in_and_out():
    import tensorflow as tf

    batch = collate([{"x": tf.ones(2), "y": tf.ones(n)} for n in (1, 2)], pad="y")
    assert all(map(tf.is_tensor, (batch["x"], *batch["y"], collate([1, 2], framework="tensorflow"))))
    assert [item["y"].numpy().tolist() for item in decollate(batch)] == [[1], [1, 1]]


RAGGED = [
    ([[1, 2, 3], [4, 5]], r"items\[1\] has length 2 but items\[0\] has 3"),
    ([[1, 2], [3, 4, 5]], r"items\[1\] has length 3 but items\[0\] has 2"),
    ([{"a": 1}, {"a": 1, "b": 2}], r'items\[1\]\["b"\] exists but items\[0\] has no such key'),
    ([{"a": 1}, {"a": 1}, {"b": 2}], r'items\[2\]\["b"\] exists but items\[0\]'),
    ([{"a": 1, "b": 2}, {"a": 1}], r'items\[0\]\["b"\] exists but items\[1\]'),
    ([np.ones(1), np.ones(2)], r"items\[1\] has shape \(2,\) but items\[0\] has \(1,\)"),
    ([np.ones(1), 1.0], r"items\[1\] has shape \(\) but"),
    ([np.ones((0, 2)), np.ones((0, 3))], r"items\[1\] has shape \(0, 3\)"),
    ([np.ones((2, 3)), np.ones((2, 1))], r"items\[1\] has shape \(2, 1\)"),
    ([torch.ones(2), torch.ones(2), torch.ones(1)], r"items\[2\] has shape \(1,\)"),
    ([torch.ones(0), torch.ones(2, 2)], r"items\[1\] has shape \(2, 2\)"),
    ([jnp.ones(1), jnp.ones(2)], r"items\[1\] has shape \(2,\)"),
    ([1, None], r"items\[1\] is None but items\[0\] is of type int"),
    ([None, "a"], r"items\[1\] is of type str but items\[0\] is None"),
    ([1.0, None], r"items\[1\] is None"),
    ([torch.ones(1), None], r"items\[1\] is None"),
    ([1.0, "2"], r"items\[1\] is of type str"),
    ([1, "2"], r"items\[1\] is of type str"),
    ([Pair(1, 2), (1, 2)], r"items\[1\] is of type tuple"),
]


@pytest.mark.parametrize(("items", "message"), RAGGED)
def test_a_mismatch_raises_or_is_kept_whole(items, message):
    with pytest.raises(ValueError, match=message):
        collate(items)
    with pytest.raises(ValueError, match=r'items\[\d\]\["odd"\]'):
        collate([{"odd": item} for item in items])
    batch = collate([{"odd": item, "n": 1} for item in items], ragged="keep")
    assert list(map(id, batch["odd"])) == list(map(id, items))
    assert batch["n"].tolist() == [1] * len(items)


def test_a_message_gives_the_whole_path():
    items = [{"a": [Pair(0, Step(np.ones(n), 0.0))]} for n in (4, 4, 5)]
    with pytest.raises(
        ValueError, match=r'items\[2\]\["a"\]\[0\]\.right\.obs has shape \(5,\).*pad= or keep='
    ):
        collate(items)


def test_a_batch_that_fails_leaves_its_items_untouched():
    items = [collections.defaultdict(int, a=1), collections.defaultdict(int, b=2)]
    before = copy.deepcopy(items)
    with pytest.raises(ValueError, match="no such key"):
        collate(items)
    assert items == before


@pytest.mark.parametrize(
    "value",
    [object(), {1}, range(2), np.array(["a"]), np.array([None]), np.ma.masked_all(2), torch.Size([2])],
)
@pytest.mark.parametrize("ragged", ["error", "keep"])
def test_other_types_suggest_keep(value, ragged):
    items = [{"deep": {"x": value}}] * 2
    with pytest.raises(TypeError, match=r'items\[0\]\["deep"\]\["x"\].*keep='):
        collate(items, ragged=ragged)
    assert collate(items, keep="x")["deep"]["x"][1] is value


def test_one_field_in_two_frameworks_or_on_two_devices():
    with pytest.raises(TypeError, match=r"items\[1\] is a jax array but items\[0\] is a torch array"):
        collate([torch.ones(1), jnp.ones(1)])
    with pytest.raises(ValueError, match=r"items\[1\] has device meta"):
        collate([torch.ones(1), torch.ones(1, device="meta")])


@pytest.mark.parametrize("make", [list, tuple, np.array, torch.tensor, jnp.array])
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
