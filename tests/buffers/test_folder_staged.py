"""`storage_device="cpu"`: items on the host, and batches on the GPU."""

import copy
import pickle
import sys

import numpy as np
import pytest

from arraysample import attach, load, save
from tests.support.cuda import assert_same_bits, on_gpu
from tests.support.folders import KINDS, Child, calls, contents, filled, numbered, store

pytestmark = pytest.mark.needs("cupy")


def is_on_gpu(array):
    return type(array).__module__ == "cupy"


def keeps_items_on_host(buffer):
    return isinstance(buffer._state.rows, np.ndarray)


@pytest.mark.emulator
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_takes_one_copy_and_no_wait(kind, tmp_path):
    from tests.support.emulator import emulated_gpu

    with emulated_gpu() as gpu:
        for options in ({"storage_device": "cpu"}, {"folder": tmp_path / "buffer"}):
            buffer, twin = filled(kind, device="cuda", **options), filled(kind)
            gpu.lagging, gpu.uploads, gpu.downloads, gpu.launches = True, 0, 0, 0
            batches, expected = [], []
            for each, results in ((buffer, batches), (twin, expected)):
                for size in (5, 5, (2, 3)):
                    results.append(each.sample(size))
                    store(each, [size != 5] * 3)  # The copies have not run yet, and must not see this.
                results.append(each[[1, 0]])
            assert (gpu.uploads, gpu.downloads, gpu.launches) == (4, 0, 0)
            assert gpu.finished < gpu.submitted
            assert all(map(is_on_gpu, [batches[0].indices, batches[0].weights, *batches[0].data.values()]))
            assert_same_bits(batches, expected)
            gpu.lagging = False


@pytest.mark.parametrize("kind", ["replay", "trajectory"])
def test_every_call_takes_and_gives_gpu_arrays(cuda, kind):
    buffer, twin = filled(kind, device="cuda", storage_device="cpu"), filled(kind)
    for each, put in ((buffer, on_gpu), (twin, lambda value: value)):
        batch = each.sample(4)
        each.update(batch, put(np.arange(4.0)))
        each.write(batch, put(numbered([1, 2, 3, 4])))
        each.add(
            put(numbered(7 if kind == "replay" else [7, 8])),
            put(np.ones(() if kind == "replay" else 2, bool)),
        )
        for name, (call, parts) in calls(kind, np.random.default_rng(0)).items():
            if name != "clear":
                call(each, parts)
    results = [
        [
            each.probabilities([0, 1]),
            each.priorities([2]),
            each.get([3], "high")["high"],
            each.sample(0).indices,
        ]
        for each in (buffer, twin)
    ]
    assert all(map(is_on_gpu, results[0]))
    assert_same_bits(*results)
    assert contents(buffer) == contents(twin)


def test_storage_device_is_kept_and_can_be_overridden(cuda, tmp_path):
    buffer, file, plain = (
        filled("replay", device="cuda", storage_device="cpu"),
        tmp_path / "a",
        tmp_path / "b",
    )
    save(buffer, file)
    save(filled("replay", device="cuda"), plain)
    on_host = [
        load(file),
        load(plain, storage_device="cpu"),
        load(plain, folder=tmp_path / "folder"),
        pickle.loads(pickle.dumps(buffer)),
        copy.deepcopy(buffer),
        buffer.to("cpu").to("cuda"),
    ]
    for each in [*on_host, load(file, storage_device="cuda"), load(plain)]:
        assert keeps_items_on_host(each) == (each in on_host)
        batch = each.sample(5)
        assert is_on_gpu(batch.indices)
        assert_same_bits(batch, filled("replay").sample(5))
    assert not is_on_gpu(attach(tmp_path / "folder").sample(1).indices)
    assert is_on_gpu(attach(tmp_path / "folder", "cuda").sample(1).indices)


def test_a_forked_actor_adds_without_the_gpu(cuda, tmp_path):
    buffer = filled("replay", device="cuda", folder=tmp_path / "buffer")
    Child(lambda: store(buffer, [77])).result()
    assert buffer[0]["number"].get() == 77


@pytest.mark.emulator
def test_a_batch_for_torch_is_copied_on_its_current_stream(monkeypatch):
    """The emulator refuses a read from a stream that is not ordered after the copy."""
    from tests.support.emulator import emulated_gpu
    from tests.support.emulator.streams import Stream
    from tests.support.emulator.torch_double import Torch

    with emulated_gpu() as gpu:
        torch = Torch()
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setattr("arraysample._buffers.buffer.register_results", lambda _: None)
        buffer, twin = (
            filled("replay", device="cuda", storage_device="cpu", framework="torch"),
            filled("replay"),
        )
        gpu.lagging = True
        for _ in range(2):
            with torch.cuda.stream(Stream(gpu)):
                waits, batch, expected = gpu.downloads, buffer.sample(4), twin.sample(4)
                assert gpu.downloads == waits
                assert torch.to_list(batch.data["high"]) == expected.data["high"].tolist()
                assert torch.to_list(batch.weights) == expected.weights.tolist()
