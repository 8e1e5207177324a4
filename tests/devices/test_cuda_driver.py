"""Devices, streams and lifetimes. The emulator raises if two streams touch memory in no defined order."""

from __future__ import annotations

import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

from arraysample import MinTree, PrioritizedSampler, ReplayBuffer, SumTree, choice, convert
from arraysample._devices.cuda import driver
from tests.objects import SEEDED, build
from tests.support.cuda import on_gpu
from tests.support.emulator import KernelError, emulated_gpu
from tests.support.helpers import indices_of, run_python

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.emulator]


@pytest.fixture
def gpu():
    with emulated_gpu(devices=2) as emulated:
        yield emulated


@pytest.fixture
def cupy(gpu):
    return sys.modules["cupy"]


@pytest.fixture
def torch(gpu, monkeypatch):
    from tests.support.emulator.torch_double import Torch

    monkeypatch.setitem(sys.modules, "torch", Torch())
    return sys.modules["torch"]


def test_without_cupy_the_error_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"needs CuPy.*arraysample\[cuda13\].*arraysample\[cuda12\]"):
        SumTree(4, device="cuda")


def test_without_a_gpu_the_error_names_the_driver():
    script = """
import arraysample
try:
    arraysample.SumTree(4, device="cuda")
except RuntimeError as error:
    print(error)
"""
    assert "needs an NVIDIA GPU, and a driver" in run_python("-c", script, CUDA_VISIBLE_DEVICES="")


def test_a_device_that_does_not_exist_is_refused(gpu):
    with pytest.raises(RuntimeError, match='"cuda:2", but only 2 GPUs'):
        SumTree(4, device="cuda:2")


def test_a_forked_child_is_refused_and_the_parent_goes_on():
    script = """
import os
from arraysample import SumTree
from tests.support.emulator import emulated_gpu
with emulated_gpu():
    tree = SumTree.from_weights([0, 1], device="cuda")
    if os.fork() == 0:
        for call in (lambda: tree.sample(1), lambda: tree[[0]], lambda: SumTree(1, device="cuda")):
            try:
                call()
            except RuntimeError as error:
                print("spawn" in str(error), flush=True)
        os._exit(0)
    os.wait()
    print(tree.total)
"""
    assert run_python("-c", script).split() == ["True", "True", "True", "1.0"]


def test_a_fork_after_another_library_started_cuda_is_explained(cupy):
    failure = cupy.cuda.runtime.CUDARuntimeError(3)
    with (
        mock.patch.object(cupy.cuda.runtime, "getDeviceCount", side_effect=failure),
        pytest.raises(RuntimeError, match="forked"),
    ):
        SumTree(4, device="cuda")


def test_an_object_keeps_its_device_and_leaves_the_current_one(cupy):
    with cupy.cuda.Device(1):
        buffer = ReplayBuffer(9, device="cuda")
        indices = on_gpu(np.arange(2))
    buffer.extend(on_gpu(np.arange(4.0)), 2.0)  # From the other GPU.
    batch = buffer.sample(4)
    buffer.update(batch, np.ones(4, np.float32))
    assert "cuda:1" in repr(buffer) and batch.data.device.id == 1
    assert buffer[indices].tolist() == [0, 1]
    assert buffer.to("cuda:0").sample(1).data.device.id == cupy.cuda.runtime.getDevice() == 0


def hop_between_streams(cupy):
    tree = SumTree(9, device="cuda")
    for value, stream in enumerate([cupy.cuda.Stream(), cupy.cuda.Stream(), cupy.cuda.get_current_stream()]):
        with stream:
            tree[[value]] = value + 1
    assert tree.total == 6


def test_a_new_stream_waits_for_the_old(cupy):
    hop_between_streams(cupy)
    with (
        mock.patch("tests.support.emulator.streams.Stream.wait_event"),
        pytest.raises(KernelError, match="two streams"),
    ):
        hop_between_streams(cupy)


def test_graph_capture_is_refused_and_changes_nothing(cupy, torch):
    trees = [SumTree.from_weights([1, 2], device="cuda", framework=name, seed=0) for name in (None, "torch")]
    stream, indices = cupy.cuda.Stream(), torch.tensor([0])
    stream.capturing = True
    for tree in trees:
        with stream, pytest.raises(RuntimeError, match="CUDA graph"):
            tree.sample(3)
    with torch.cuda.stream(stream):
        for call in (lambda: trees[1].sample(3), lambda: trees[0].sample(3), lambda: trees[0][indices]):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                call()
    assert cupy.cuda.get_current_stream().ptr == 0
    expected = SumTree.from_weights([1, 2], seed=0).sample(30).tolist()
    assert trees[0].sample(30).tolist() == torch.to_list(trees[1].sample(30)) == expected


def test_with_torch_a_step_runs_on_its_stream_without_a_copy(gpu, cupy, torch):
    sampler = PrioritizedSampler(4, alpha=1, eps=0, device="cuda", framework="torch")
    sampler.add([0, 1])
    sampler.sample(1)
    with torch.cuda.stream(cupy.cuda.Stream()):
        priorities = torch.tensor(np.array([1, 3], np.float32), requires_grad=True)
        counts = gpu.launches + 2, gpu.downloads
        sampler.update(sampler.sample(2, stratified=True), priorities)
        assert (gpu.launches, gpu.downloads) == counts
        # A CuPy array belongs to CuPy's stream, which is still the default one.
        assert torch.to_list(sampler.probabilities(on_gpu(np.arange(2)))) == [0.25, 0.75]
    assert cupy.cuda.get_current_stream().ptr == 0


def test_a_tensor_is_ordered_before_another_frameworks_stream(cupy, torch):
    tree = SumTree(4, device="cuda:1")
    with cupy.cuda.Device(1), torch.cuda.stream(cupy.cuda.Stream()):
        values = torch.tensor(np.ones(4), requires_grad=True)
        cupy.cuda.runtime.setDevice(0)
        tree[:] = values
    assert tree.total == 4


class Foreign:
    """An array of some other library, which could reuse the memory as soon as this is freed."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def assert_lives_until_the_gpu_is_done(gpu, reference):
    gc.collect()
    assert reference() is not None
    gpu.drain()
    SumTree(1, device="cuda")  # Any later call lets go of it.
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("dtype", [np.float64, np.int8])  # Read by our kernel, or by a cast before it.
def test_a_borrowed_input_outlives_its_kernels(gpu, dtype):
    tree, values = SumTree(4, device="cuda"), Foreign(on_gpu(np.ones(4, dtype)))
    reference = weakref.ref(values)
    gpu.lagging = True
    tree[:] = values
    del values
    assert_lives_until_the_gpu_is_done(gpu, reference)
    assert tree.total == 4


def test_the_report_outlives_its_kernels(gpu):
    tree = SumTree(4, device="cuda")
    reference = weakref.ref(
        tree._backend.lock.launcher.report.obj, lambda _: behind.append(gpu.submitted - gpu.finished)
    )
    gpu.lagging, behind = True, []
    tree[[1]] = 1
    del tree
    assert reference() is None and behind == [0]


def test_an_object_in_a_cycle_leaves_no_destroyed_event(gpu, cupy):
    gpu.lagging = True
    cycle = [SumTree(4, device="cuda")]
    with cupy.cuda.Stream():
        cycle[0][0] = 1
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert SumTree.from_weights([1, 2], device="cuda").total == 3
    assert not driver._parked


def test_an_event_that_a_finalizer_brings_back_is_caught(cupy):
    class Parks:
        def __del__(self):
            parked.append(self.event)

    parked, cycle = [], Parks()
    cycle.event, cycle.itself = cupy.cuda.Event(disable_timing=True), cycle
    del cycle
    gc.collect()
    with pytest.raises(KernelError, match="destroyed"):
        _ = parked[0].done


@pytest.mark.parametrize("kind", SEEDED)
def test_an_object_on_another_gpu_opens_no_context_on_the_first(gpu, kind):
    obj = build(kind, device="cuda:1")
    obj.sample([0], 2) if kind == "RowSampler" else obj.sample(2)
    obj.state_dict()
    del obj
    assert gpu.opened == {1} and gpu.get_context() == 0


@pytest.mark.parametrize("framework", [None, "torch"])
def test_a_step_records_no_event_while_the_stream_is_unchanged(gpu, cupy, torch, framework):
    stream = cupy.cuda.Stream()
    with stream, torch.cuda.stream(stream):
        sampler = PrioritizedSampler(4, device="cuda", framework=framework)
        sampler.add([0, 1])
        sampler.update(sampler.sample(2), torch.tensor(np.ones(2)))
    assert gpu.events == 0


def prefetch(gpu, cupy, torch, draw):
    """Draw on a side stream and read on the main one, as torch's manual has it. Then let the batch go."""
    gpu.pooling = gpu.lagging = True
    side, main = cupy.cuda.Stream(), torch.stream_in_use
    for _ in range(3):
        with torch.cuda.stream(side):
            tensors = draw()
            gpu.drain()
            SumTree(1, device="cuda")  # Any call lets go of what was parked.
        main.wait_event(side.record())
        while tensors:
            tensors[-1].record_stream(main)
            tensors.pop().clone()


@pytest.mark.parametrize("options", [{}, {"storage_device": "cpu"}])
def test_torchs_usual_prefetch_is_safe(gpu, cupy, torch, options):
    def draw():
        batch = buffer.sample(4)
        return [batch.indices, batch.weights, batch.stamps, *batch.data.values()]

    buffer = ReplayBuffer(8, device="cuda", framework="torch", **options)
    buffer.extend({"x": np.arange(8.0), "y": np.ones((8, 3), np.uint16)})
    prefetch(gpu, cupy, torch, draw)


def test_a_prefetch_from_cupys_pool_is_caught(gpu, cupy, torch):
    def draw():
        with torch.stream_in_use:
            return [torch.from_dlpack(cupy.zeros(4))]

    with pytest.raises(KernelError, match="two streams"):
        prefetch(gpu, cupy, torch, draw)


@pytest.mark.parametrize("kind", SEEDED)
def test_tensors_from_torchs_allocator_hold_the_cpus_draws(torch, kind):
    arguments = ([2, 0], 3) if kind == "RowSampler" else ((2, 3),)
    drawn, expected = (
        build(kind, **options).sample(*arguments)
        for options in ({"device": "cuda", "framework": "torch"}, {})
    )
    assert torch.to_list(getattr(drawn, "indices", drawn)) == indices_of(expected).tolist()


def test_memory_used_on_a_second_stream_outlives_its_kernels(gpu, cupy):
    tree = SumTree(4, device="cuda")
    reference = weakref.ref(tree._state.nodes.values)
    gpu.lagging = True
    with cupy.cuda.Stream():
        tree[0] = 1
    tree._state = None  # As `load_state_dict` lets go of it.
    assert_lives_until_the_gpu_is_done(gpu, reference)


def test_a_large_upload_is_not_staged(gpu, monkeypatch):
    tree = SumTree(100, device="cuda")
    monkeypatch.setattr(driver, "_MOST_STAGED", 80)
    waits = gpu.downloads
    tree[np.arange(10)] = np.arange(10)
    assert gpu.downloads == waits
    tree[np.arange(100)[::-1]] = 1
    assert gpu.downloads == waits + 1 and tree.total == 100


def test_borrowed_indices_outlive_the_write_that_follows_a_broadcast(gpu, monkeypatch):
    tree, indices = SumTree(4, device="cuda"), Foreign(on_gpu(np.arange(4)))
    reference, write = weakref.ref(indices), tree._backend.kernels.write

    def write_late(*arguments):  # The GPU has finished the broadcast, but will not start the write yet.
        gpu.lagging = True
        return write(*arguments)

    monkeypatch.setattr(tree._backend.kernels, "write", write_late)
    tree[indices] = 1
    del indices
    assert_lives_until_the_gpu_is_done(gpu, reference)
    assert tree.total == 4


def test_choice_reads_its_weights_on_torchs_stream(cupy, torch):
    with torch.cuda.stream(cupy.cuda.Stream()):
        assert torch.to_list(choice([0, 1.0], 4, device="cuda", framework="torch")) == [1] * 4


def test_a_stream_chosen_with_use_stays_current(cupy, torch):
    chosen = cupy.cuda.Stream().use()
    for options in ({"device": "cuda", "framework": "torch"}, {"device": "cuda:1"}):
        SumTree.from_weights([1, 2], **options).sample(1)
        assert cupy.cuda.get_current_stream() is chosen


def test_a_tensor_is_ordered_before_the_per_thread_stream(gpu, cupy, torch):
    from tests.support.emulator.streams import Stream

    Stream(gpu, 2).use()
    tree = SumTree(4, device="cuda")
    tree[:] = torch.tensor(np.ones(4))
    assert tree.total == 4
    assert convert(torch.tensor([1, 2]), "cupy").tolist() == [1, 2]


def test_a_scalar_negative_zero_keeps_its_sign(cupy):
    tree = MinTree(1, device="cuda")
    tree[0] = -0.0
    on_cpu = MinTree(1)
    on_cpu[0] = -0.0
    assert tree[0].get().tobytes() == on_cpu[0].tobytes()
    assert np.signbit(tree._backend.put(np.array(-0.0)).get())
    assert np.signbit(convert(np.array(-0.0), "cupy").get())


def test_only_a_call_with_input_from_the_host_waits(gpu):
    tree, other = SumTree.from_weights([1, 2], device="cuda"), on_gpu(np.array([0.5]))
    for given in (9, [9], [[9, 1]]):
        with pytest.raises(ValueError, match=r"^prefix_sums"):
            tree.search(given)
    waits = gpu.downloads
    tree.search(other)
    assert gpu.downloads == waits
