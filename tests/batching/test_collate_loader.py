"""Collate as a DataLoader's `collate_fn`, and without torch."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from arraysample import Padded, collate, collate_timesteps, decollate
from tests.support.helpers import run_python

ITEMS = [
    {
        "image": np.full((2, 3), n, np.uint8),
        "half": torch.full((2,), n, dtype=torch.bfloat16),
        "mixed": np.ones(1, np.float32 if n % 2 else np.int64),
        "nothing": np.empty(0),
        "tokens": list(range(n)),
        "frames": torch.ones(n, 2),
        "label": n,
        "name": str(n),
    }
    for n in range(6)
]


def to_batch(items):
    return collate(items, pad=("tokens", "frames"), framework="torch")


def tensors_of(batch):
    fields = [value if isinstance(value, Padded) else [value] for value in batch.values()]
    return [tensor for field in fields for tensor in field if torch.is_tensor(tensor)]


def collate_and_report(items):
    """Return the batch, whether it is in shared memory, and how many bytes were copied to get there."""
    copied, share = [], torch.Tensor.share_memory_

    def counting_share(tensor):
        copied.append(0 if tensor.is_shared() else tensor.nbytes)
        return share(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "share_memory_", counting_share)
        batch = to_batch(items)
        steps = collate_timesteps([item["image"] for item in items], framework="torch")
    shared = all(tensor.is_shared() for tensor in [steps, *tensors_of(batch)] if tensor.numel())
    return batch, shared, sum(copied)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_build_the_same_batches_in_shared_memory(method):
    loader = DataLoader(
        ITEMS, 3, num_workers=1, collate_fn=collate_and_report, multiprocessing_context=method
    )
    for (batch, shared, copied), items in zip(loader, (ITEMS[:3], ITEMS[3:]), strict=True):
        torch.testing.assert_close(tensors_of(batch), tensors_of(to_batch(items)), rtol=0, atol=0)
        assert [item["name"] for item in decollate(batch)] == [item["name"] for item in items]
        assert shared
        assert copied <= batch["label"].nbytes + batch["tokens"].mask.nbytes + batch["frames"].mask.nbytes


@pytest.mark.filterwarnings("ignore:.*fork")
def test_large_arrays_of_any_layout_reach_shared_memory_intact():
    images = np.random.default_rng(0).integers(0, 2**15, (1100, 32, 64), np.int16)
    items = [
        {
            "plain": image,
            "turned": image.T,
            "swapped": image.astype(">i2"),
            "mixed": image.astype("hi"[n % 2]),
        }
        for n, image in enumerate(images)
    ]
    loader = DataLoader(items, len(items), num_workers=1, collate_fn=to_batch, multiprocessing_context="fork")
    (batch,) = loader
    for name, field in batch.items():
        assert np.array_equal(field, images.swapaxes(1, 2) if name == "turned" else images)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_an_error_in_a_worker_names_the_field(make):
    items = [{"tokens": [], "x": make(n)} for n in (2, 1)]
    with pytest.raises(ValueError, match=r'items\[1\]\["x"\] has shape \(1,\)'):
        list(DataLoader(items, 2, num_workers=1, collate_fn=to_batch, multiprocessing_context="fork"))


def test_pinning_reaches_every_tensor_and_keeps_the_structure(monkeypatch):
    pinned = []
    # Real pinning needs a GPU; what matters here is that torch's walk finds the tensors.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: pinned.append(tensor) or tensor)
    batch = to_batch(ITEMS)
    result = pin_memory(batch)
    assert list(map(id, pinned)) == list(map(id, tensors_of(batch)))
    assert list(map(type, result.values())) == list(map(type, batch.values()))


def test_batching_imports_no_framework():
    code = """
import sys
sys.modules.update(torch=None, jax=None, tensorflow=None, cupy=None)
from arraysample import Packer, collate, collate_timesteps, decollate
items = [{"x": [1, 2], "n": 1.5}, {"x": [3], "n": 2}]
print(decollate(collate(items, pad="x", device="cpu"))[1]["x"], collate_timesteps([[1, 2]]).shape)
print(Packer([[[1], [2, 3]]]).sequences("word", per="round").pack([1, 2, 3]).data)
"""
    assert run_python("-c", code).splitlines() == ["[3] (2, 1)", "[2 1 3]"]
