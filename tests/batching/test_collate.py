import collections
import copy
import dataclasses
import itertools
import types
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from arraysample import collate, decollate
from tests.support.batching import JAX, TORCH, Pair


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
    assert collate(items) == {"s": ["a", "bc"], "b": [b"x", b""], "n": [None, None]}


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
@pytest.mark.parametrize("framework", [None, pytest.param("torch", marks=pytest.mark.needs("torch"))])
def test_dtypes_promote_as_in_numpy(values, framework):
    (field,) = collate([[value] for value in values], framework=framework)
    for batch in (field, collate(values, framework=framework)):
        assert_array_equal(np.asarray(batch), np.stack(values), strict=True)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("make", [np.array, TORCH])
def test_tensors_promote_as_in_numpy_too(make):
    import torch

    batch = collate([make([2**24 + 1]), torch.tensor([0.5])])
    assert (batch.dtype, batch.tolist()) == (torch.float64, [[2**24 + 1], [0.5]])


@pytest.mark.needs("torch")
@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
def test_every_pair_of_tensor_dtypes_promotes_as_in_numpy(shape):
    import torch

    names = "bool uint8 int8 uint16 int16 int32 int64 float16 float32 float64 complex64"
    for dtypes in itertools.product(names.split(), repeat=2):
        arrays = [np.full(shape, 1.5).astype(dtype) for dtype in dtypes]
        batch = collate([{"x": torch.from_numpy(array)} for array in arrays])["x"]
        assert_array_equal(batch.numpy(), np.stack(arrays), strict=True)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
@pytest.mark.parametrize("place", [0, 70, 99])
def test_one_tensor_of_integers_among_many_floats_promotes_them(shape, place):
    import torch

    arrays = [np.full(shape, 0.5, np.float32)] * 100
    for odd in (np.full(shape, 2**24 + 1), np.ones(shape, np.float32)):
        arrays[place] = odd
        assert_array_equal(
            collate(list(map(torch.from_numpy, arrays))).numpy(), np.stack(arrays), strict=True
        )


def test_big_integers_are_exact_or_refused():
    assert collate([1, 2**64 - 1]).tolist() == [1, 2**64 - 1]
    with pytest.raises(ValueError, match=r"items\[1\] is 18446744073709551616"):
        collate([1, 2**64])


@pytest.mark.needs("jax")
def test_jax_refuses_what_it_would_wrap_around():
    import jax.numpy as jnp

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


@pytest.mark.needs("jax", "torch")
def test_arrays_stay_in_their_framework():
    import jax.numpy as jnp
    import torch

    item = {"t": torch.ones(2, dtype=torch.bfloat16), "j": jnp.ones(2), "n": np.ones(2, jnp.bfloat16), "p": 1}
    batch = collate([item, item])
    for name in "tjn":
        assert (type(batch[name]), batch[name].dtype) == (type(item[name]), item[name].dtype)
    assert type(batch["p"]) is np.ndarray


@pytest.mark.needs("torch")
@pytest.mark.parametrize("options", [{}, {"framework": "torch"}, {"device": "cpu"}, {"pad": True}])
def test_torch_gradients_flow(options):
    import torch

    x = torch.nn.Parameter(torch.ones(2))
    batch = collate([x, x * 2, np.ones(2)], **options)
    (batch.data if "pad" in options else batch).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.needs("jax")
def test_jax_gradients_flow():
    import jax
    import jax.numpy as jnp

    def loss(x):
        batch = collate([{"a": x, "b": x[:1]}, {"a": 2 * x, "b": x}], pad="b")
        return batch["a"].sum() + batch["b"].data.sum()

    assert jax.jit(jax.grad(loss))(jnp.ones(2)).tolist() == [5, 4]


@pytest.mark.needs("jax", "torch")
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_framework_converts_every_array(framework):
    import jax
    import jax.numpy as jnp
    import torch

    cls = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}[framework]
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
    ([1, None], r"items\[1\] is None but items\[0\] is of type int"),
    ([None, "a"], r"items\[1\] is of type str but items\[0\] is None"),
    ([1.0, None], r"items\[1\] is None"),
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


@pytest.mark.parametrize("make", [TORCH, JAX])
def test_a_mismatch_in_other_frameworks(make):
    two, one, none = (make(np.ones(n, np.float32)) for n in (2, 1, 0))
    for odd, found in [(one, r"has shape \(1,\)"), (none, r"has shape \(0,\)"), (None, "is None")]:
        items = [{"x": value} for value in (two, two, odd)]
        with pytest.raises(ValueError, match=rf'items\[2\]\["x"\] {found}'):
            collate(items)
        assert collate(items, ragged="keep")["x"][2] is odd


@pytest.mark.needs("torch")
def test_a_container_that_cannot_hold_arrays_suggests_keep():
    import torch

    with pytest.raises(TypeError, match=r"cannot hold arrays.*keep="):
        collate([torch.Size([2])] * 2)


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
    [object(), {1}, range(2), np.array(["a"]), np.array([None]), np.ma.masked_all(2)],
)
@pytest.mark.parametrize("ragged", ["error", "keep"])
def test_other_types_suggest_keep(value, ragged):
    items = [{"deep": {"x": value}}] * 2
    with pytest.raises(TypeError, match=r'items\[0\]\["deep"\]\["x"\].*keep='):
        collate(items, ragged=ragged)
    assert collate(items, keep="x")["deep"]["x"][1] is value


@pytest.mark.needs("jax", "torch")
def test_one_field_in_two_frameworks_or_on_two_devices():
    import jax.numpy as jnp
    import torch

    with pytest.raises(TypeError, match=r"items\[1\] is a jax array but items\[0\] is a torch array"):
        collate([torch.ones(1), jnp.ones(1)])
    with pytest.raises(ValueError, match=r"items\[1\] has device meta"):
        collate([torch.ones(1), torch.ones(1, device="meta")])
