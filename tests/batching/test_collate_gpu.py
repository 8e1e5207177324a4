"""Batching of arrays that are on a GPU. These use the frameworks' own kernels, which the emulator lacks."""

import importlib

import numpy as np
import pytest

from arraysample import Packer, Sequences, collate, collate_timesteps, compat, decollate
from arraysample._arrays.frameworks import ops_of
from tests.support.helpers import assert_same, host

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("framework", ["cupy", "torch"])
def test_results_stay_on_the_gpu(framework):
    module, options = importlib.import_module(framework), {"device": "cuda"} if framework == "torch" else {}
    on_host = np.arange(10, dtype=np.float32).reshape(5, 2)
    on_gpu = module.asarray(on_host, **options)

    def results(rows):
        s, dialogs = Sequences([2, 0, 3]), [[rows[:2], []], [rows[2:]]]
        batch = collate([{"x": rows[n], "p": rows[:n]} for n in (1, 2)], pad="p")
        return [
            *(s.pack(rows).data, s.pack(rows).sorted_indices, s.unpack(s.pack(rows))),
            *(*s.pad(rows, -1), s.unpad(s.pad(rows)), s.fill_empty(s.drop_empty(rows[:3]))),
            *(batch["x"], *batch["p"], *decollate(batch)[0].values()),
            *(collate_timesteps([rows, rows]), Packer(dialogs).flatten(dialogs, "word")),
        ]

    assert all(ops_of(result).gpu_of(result) is not None for result in results(on_gpu))
    assert_same(results(on_gpu), results(on_host))


def test_a_loader_pins_the_batch_and_device_keeps_gradients():
    import torch

    def to_batch(items):
        return collate(items, pad=True, framework="torch")

    (batch,) = torch.utils.data.DataLoader([[1], [2, 3]], 2, collate_fn=to_batch, pin_memory=True)
    assert batch.data.is_pinned() and batch.mask.is_pinned()
    x = torch.ones(2, requires_grad=True)
    moved = collate([x, x], device="cuda")
    moved.sum().backward()
    assert (moved.is_cuda, x.grad.tolist()) == (True, [2, 2])


def test_compat_trees():
    old, new = compat.SumTree_tn(4), compat.SumSegmentTree(4).cuda()
    old.update([1, 3], [1.0, 2.0])
    new[[1, 3]] = [1.0, 2.0]
    results = [old.leaves, old.parents[0], old.search([1], 0, [[1]]), new.find_sum_bound(new.summary())]
    assert all(result.is_cuda for result in results)
    assert [host(result).tolist() for result in results] == [[0, 1, 0, 2], [1, 2], [[3]], 3]
