"""Containers, empty values and global settings as users really bring them to `collate` and its kin."""

import dataclasses
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from arraysample import Packer, collate, collate_timesteps, compat, decollate
from tests.support.batching import JAX, TORCH
from tests.support.helpers import run_python

needs_torch = pytest.mark.needs("torch")
COLLATES = [
    collate,
    collate_timesteps,
    *(
        pytest.param(function, marks=needs_torch)
        for function in (compat.default_collate, compat.diff_shape_collate, compat.timestep_collate)
    ),
]
DECOLLATES = [decollate, compat.default_decollate]
# With as many steps as items, and symmetric, these are the same batch whichever axis comes first.
ROWS = np.array([[1, 2], [2, 3]])


class SelfDict(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class MirrorDict(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        vars(self).update(fields)


@pytest.mark.parametrize("cls", [SelfDict, MirrorDict])
@pytest.mark.parametrize("function", COLLATES)
def test_attributes_that_are_members_are_collated(function, cls):
    items = [cls(x=row) for row in ROWS]
    batch = function(items)
    assert (type(batch), batch.x.tolist(), batch["x"].tolist()) == (cls, ROWS.tolist(), ROWS.tolist())
    assert [item.x.tolist() for item in items] == ROWS.tolist()
    for split in DECOLLATES:
        assert [item.x.tolist() for item in split(batch)] == ROWS.tolist()


class Tagged(dict):
    pass


@dataclasses.dataclass
class Box:
    x: Any


@pytest.mark.parametrize("cls", [Tagged, Box])
@pytest.mark.parametrize("function", COLLATES)
def test_other_attributes_are_right_for_every_item_or_absent(function, cls):
    items = [cls(x=row) for row in ROWS]
    items[0].tag = items[1].tag = "same"
    assert [item.tag for item in decollate(function(items))] == ["same", "same"]
    items[1].tag = "other"
    batch = function(items)
    assert type(batch) is cls and not hasattr(batch, "tag")
    batch.tag = ["same", "other"]
    assert not any(hasattr(item, "tag") for item in decollate(batch))


@pytest.mark.needs("torch", "tensordict")
@pytest.mark.parametrize("function", COLLATES)
@pytest.mark.parametrize("batch_size", [[], [2]])
def test_a_tensordict_goes_by_its_keys(function, batch_size):
    import torch
    from tensordict import TensorDict

    rows = torch.tensor(ROWS)
    items = [TensorDict({"x": row, "deep": {"y": -row}}, batch_size) for row in rows]
    batch = function(items)
    assert (batch["x"].tolist(), batch["deep"]["y"].tolist()) == (ROWS.tolist(), (-ROWS).tolist())
    assert type(function(items[:1])) is type(batch)
    assert function([items[0], {"deep": {"y": rows[1]}, "x": rows[1]}])["x"].tolist() == ROWS.tolist()
    with pytest.raises(ValueError, match=r'\[1\]\["z"\] exists'):
        function([items[0], items[1].clone().set("z", rows[0])])
    for split in DECOLLATES:
        assert [item["deep"]["y"].tolist() for item in split(torch.stack(items))] == (-ROWS).tolist()


@pytest.mark.needs("pandas")
@pytest.mark.parametrize("function", COLLATES)
def test_pandas_is_refused_with_a_remedy(function):
    import pandas as pd

    frame = pd.DataFrame({0: [1, 2], 1: [3, 4]})
    with pytest.raises(TypeError, match=r"DataFrame, a frame of columns.*records"):
        function(frame)
    for item in (frame, frame.iloc[0]):
        with pytest.raises((TypeError, ValueError), match=rf"\[0\].*{type(item).__name__}.*to_numpy"):
            function([item, item])
        with pytest.raises(TypeError, match=rf"{type(item).__name__}.*to_numpy"):
            decollate({"x": item})
    assert function(pd.Series(list(ROWS), index=[5, 4])).tolist() == ROWS.tolist()


@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
def test_an_empty_array_decides_neither_dtype_nor_row_shape(make):
    numbers, rows = make(np.array([1, 2], np.int16)), make(np.ones((2, 4), np.int16))
    for full, empty in [(numbers, make([])), (rows, make([])), (rows, make(np.ones((0, 4), np.float32)))]:
        for items in ([full, empty], [empty, None, full]):
            data, mask = collate(items, pad=True)
            assert (data.dtype, data.shape) == (full.dtype, (len(items), *full.shape))
            assert mask.sum(1).tolist() == [2 * (item is full) for item in items]
    batch = collate([make([]), [1, 2]], pad=True, masks=False)
    assert (type(batch), batch.dtype, batch.tolist()) == (type(numbers), make([1]).dtype, [[0, 0], [1, 2]])
    assert collate([make([]), rows[:0]], pad=True).data.shape == (2, 0, 4)
    with pytest.raises(ValueError, match=r"items\[1\] has rows of shape \(3,\)"):
        collate([rows, make(np.ones((0, 3), np.int16))], pad=True)


@pytest.mark.parametrize("other", [1, 1.0, 1j, np.float32(1), np.array(1)])
@pytest.mark.parametrize("digits", [400, 5000])
def test_a_huge_integer_is_named(other, digits):
    message = rf"\[1\] is 1.00e\+{digits}, which float64 cannot hold. Scale it down"
    for call in (collate, lambda row: collate([row], pad=True), lambda row: collate_timesteps([row])):
        with pytest.raises(ValueError, match=message):
            call([other, 10**digits])


@needs_torch
def test_the_default_device_does_not_leak_in():
    import torch

    items = [{"x": torch.ones(n), "y": torch.ones(1), "z": [n] * n, "n": n} for n in (1, 2)]
    with torch.device("meta"):
        batch = collate(items, pad={"x": -1, "z": 7}, pad_side="left", dtypes={"y": int}, framework="torch")
        results = [*batch["x"], batch["y"], batch["z"].data, batch["n"], decollate(batch)[0]["x"]]
        results.append(collate_timesteps([[1, 2]], framework="torch", device="cpu"))
    assert [result.tolist() for result in results] == [
        *([[-1, 1], [1, 1]], [[False, True], [True, True]], [[1], [1]]),
        *([[7, 1], [2, 2]], [1, 2], [1], [[1], [2]]),
    ]


@pytest.mark.needs("jax", "torch")
def test_a_batch_for_jax_leaves_the_step_on_its_own_device():
    script = """
import jax, torch, arraysample
jax.config.update("jax_default_device", jax.devices()[1])
for options in ({}, {"device": "cpu"}):
    batch = arraysample.collate([(1, torch.ones(1), [2])], pad=2, framework="jax", **options)
    print(*[jax.jit(abs)(array).device.id for array in jax.tree.leaves(batch)])
"""
    two_devices = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert run_python("-c", script, **two_devices).split() == ["1"] * 8


@pytest.mark.needs("array_api_strict")
def test_arrays_known_only_through_dlpack_are_padded_and_cast():
    import array_api_strict as xp

    items = [{"x": xp.asarray([1] * n), "y": xp.asarray(n)} for n in (1, 2)]
    batch = collate(items, pad="x", pad_side="left", masks=False, dtypes={"x": np.int8, "y": np.int8})
    assert_array_equal(np.from_dlpack(batch["x"]), np.array([[0, 1], [1, 1]], np.int8), strict=True)
    assert (type(batch["y"]), batch["y"].dtype) == (type(items[0]["y"]), xp.int8)


@pytest.mark.needs("torch")
def test_no_tensors_attributes_stand_for_the_others():
    import torch

    class Scan(torch.Tensor):
        """As MONAI's MetaTensor does, a result takes the attributes of the first input that has some."""

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            result = super().__torch_function__(function, types, arguments, options)
            inputs = arguments[0] if isinstance(arguments[0], (list, tuple)) else arguments[:1]
            if isinstance(result, Scan):
                vars(result).update(vars(next(each for each in inputs if isinstance(each, Scan))))
            return result

    def scan(unit):
        tensor = torch.ones(2, requires_grad=True).as_subclass(Scan)
        tensor.unit = unit
        return tensor

    for items in ([scan("mm"), scan("cm")], [torch.ones(2), scan("cm")], [scan("mm"), torch.ones(2)]):
        flat = Packer(items, ("a", "b")).flatten(items, "b")
        for batch in (collate(items), collate(items, pad=True).data, collate_timesteps(items), flat):
            assert type(batch) is torch.Tensor and batch.requires_grad and batch.sum() == 4
    assert collate([scan("mm"), scan("mm")]).unit == "mm"
