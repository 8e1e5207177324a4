"""Hand-offs that only a real GPU can show: shared memory, and order across streams.

Each ordering test holds one stream back with a long kernel, so a missing wait reads stale values.
"""

from __future__ import annotations

import numpy as np
import pytest

from arraysample import PrioritizedSampler, ReplayBuffer, SumTree, convert
from tests.support.helpers import host

pytestmark = pytest.mark.gpu

SIZE = 1000
STALL_CYCLES = 200_000_000  # About a tenth of a second.
FRAMEWORKS = [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("cupy", "torch", "jax")]
needs_torch = pytest.mark.needs("torch")


def stall(handle):
    """Keep the stream with this handle busy."""
    import cupy

    source = """extern "C" __global__ void spin(long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;) {}
    }"""
    external = type("External", (), {"__cuda_stream__": lambda self: (0, handle)})()
    with cupy.cuda.Stream.from_external(external):
        cupy.RawKernel(source, "spin")((1,), (1,), (STALL_CYCLES,))


def native(array, framework):
    """Return a NumPy array as a framework's own array on the GPU."""
    module = __import__(framework)
    if framework == "jax":
        return module.device_put(array, module.devices("gpu")[0])
    return module.asarray(array, device="cuda") if framework == "torch" else module.asarray(array)


def address(array):
    if hasattr(array, "data_ptr"):
        return array.data_ptr()
    return array.unsafe_buffer_pointer() if hasattr(array, "unsafe_buffer_pointer") else array.data.ptr


def twice(scenario):
    """The first run compiles and allocates, which can wait for the GPU and so hide a missing order."""
    scenario(1.0)
    scenario(2.0)


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_arrays_go_in_and_out_without_a_copy(source, framework):
    backend = SumTree(1, device="cuda", framework=framework)._backend
    given = native(np.arange(SIZE, dtype=np.float32), source)
    assert address(backend.data(given, "given")) == address(given)
    with backend.lock:
        result = backend.empty(SIZE, np.float32)
        assert address(backend.export(result)) == address(result)


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_buffer_step_equals_the_cpus(source, framework):
    rng = np.random.default_rng(0)
    items = {"obs": rng.random((99, 3), np.float32), "action": np.arange(99, dtype=np.int32)}
    items["done"] = rng.random(99) < 0.5
    errors = rng.random(32, np.float32)
    on_cpu, on_gpu = ReplayBuffer(64, seed=0), ReplayBuffer(64, device="cuda", framework=framework, seed=0)
    on_cpu.extend(items)
    on_gpu.extend({name: native(rows, source) for name, rows in items.items()})
    for _ in range(3):
        expected, batch = on_cpu.sample(32), on_gpu.sample(32)
        assert batch.indices.__dlpack_device__()[0] == 2  # CUDA memory.
        np.testing.assert_array_equal(host(batch.weights), expected.weights)
        for name in items:
            np.testing.assert_array_equal(host(batch.data[name]), expected.data[name], strict=True)
        on_cpu.update(expected, errors)
        on_gpu.update(batch, native(errors, source))
    assert 0 in on_gpu.sample(0).data["obs"].shape


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_convert_stays_on_the_gpu(source, target):
    values = np.arange(SIZE, dtype=np.float32)
    given = native(values, source)
    result = convert(given, target)
    assert result.__dlpack_device__()[0] == 2
    # JAX's arrays are immutable, so no other framework may share one.
    assert (address(result) == address(given)) == (source != "jax" or target == "jax")
    np.testing.assert_array_equal(host(result), values)


@needs_torch
def test_awkward_tensors():
    import torch

    base = torch.tensor([[1.0, 9], [2, 9], [3, 9]], device="cuda", requires_grad=True)
    negated = torch.complex(base[:, 1], -base[:, 0]).conj().imag
    pinned = torch.tensor([1.0, 2, 3]).pin_memory()
    for framework in ("torch", None):
        for values in (
            base[:, 0],
            base[:, 0].bfloat16(),
            base[:, 0].half(),
            base[:, 0].int(),
            negated,
            pinned,
        ):
            tree = SumTree(3, device="cuda", framework=framework)
            tree[torch.arange(3, device="cuda", dtype=torch.int32)] = values
            assert host(tree[:]).tolist() == [1, 2, 3]


@needs_torch
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_input_from_a_torch_side_stream_is_awaited(framework):
    import torch

    tree, side = SumTree(SIZE, device="cuda", framework=framework), torch.cuda.Stream()
    indices, values = torch.arange(SIZE, device="cuda"), torch.zeros(SIZE, device="cuda")
    torch.cuda.synchronize()

    def scenario(value):
        with torch.cuda.stream(side):
            stall(side.cuda_stream)
            tree[indices] = values.fill_(value)
        assert tree.total == value * SIZE

    twice(scenario)


@needs_torch
def test_torch_results_belong_to_torchs_current_stream():
    import torch

    tree = SumTree(SIZE, device="cuda", framework="torch")
    indices, first, second = torch.arange(SIZE, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()

    def scenario(value):
        with torch.cuda.stream(first):
            stall(first.cuda_stream)
            tree[indices] = torch.full((SIZE,), value, device="cuda")
        with torch.cuda.stream(second):
            assert tree[indices].sum().item() == value * SIZE

    twice(scenario)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_work_on_a_cupy_side_stream_is_awaited(framework):
    import cupy

    tree = SumTree(SIZE, device="cuda", framework=framework)
    indices, side = cupy.arange(SIZE), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()

    def scenario(value):
        with side:
            stall(side.ptr)
            tree[indices] = cupy.full(SIZE, value)
            assert float(tree[indices].sum()) == value * SIZE

    twice(scenario)


@pytest.mark.needs("jax")
def test_a_jax_input_is_not_reused_while_a_kernel_waits_for_it():
    import cupy
    import jax.numpy as jnp

    tree = SumTree(SIZE, device="cuda")
    indices, side = cupy.arange(SIZE), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()

    def scenario(value):
        with side:
            stall(side.ptr)
            tree[indices] = jnp.full(SIZE, value)
        for _ in range(20):
            jnp.full(SIZE, 7.0).block_until_ready()
        assert tree.total == value * SIZE

    twice(scenario)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("dtype", [np.float32, np.int64])  # JAX shares one, and narrows the other.
def test_a_dropped_result_is_not_reused_while_jax_has_yet_to_read_it(dtype):
    import cupy
    import jax
    import jax.numpy as jnp

    @jax.jit
    def keep_busy(matrix):
        for _ in range(30):
            matrix = jnp.tanh(matrix @ matrix)
        return matrix

    buffer = ReplayBuffer(8, device="cuda", framework="jax")
    buffer.extend(np.arange(8, dtype=dtype))
    slots, matrix = [cupy.full(SIZE, slot) for slot in range(8)], jnp.ones((8192, 8192))
    for _ in range(2):
        keep_busy(matrix)
        sums = [buffer[indices].sum() for indices in slots]
        assert [int(total) for total in sums] == [slot * SIZE for slot in range(8)]


@pytest.mark.needs("jax")
def test_a_jax_input_can_be_donated_after_check():
    import jax
    import jax.numpy as jnp

    tree, values = SumTree(SIZE, device="cuda"), jnp.ones(SIZE)
    tree[:] = values
    tree.check()
    assert jax.jit(jnp.negative, donate_argnums=0)(values).sum() == -tree.total == -SIZE
    assert values.is_deleted()


@needs_torch
def test_a_step_returns_while_the_gpu_is_busy():
    import torch

    sampler = PrioritizedSampler(SIZE, device="cuda", framework="torch")
    sampler.add(np.arange(SIZE))
    errors, stream = torch.rand(256, device="cuda"), torch.cuda.current_stream()
    for _ in range(3):  # Until the pool has every block that a step needs: growing it may wait.
        sampler.update(sampler.sample(256), errors)
    stall(stream.cuda_stream)
    sampler.update(sampler.sample(256), errors)
    # Not the stream itself: `check` records an event there after it has waited, which takes a moment.
    stepped = stream.record_event()
    assert not stepped.query()
    sampler.check()
    assert stepped.query()


@needs_torch
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("framework", ["torch", None])
def test_graph_capture_is_refused(framework):
    import torch

    tree = SumTree.from_weights([0, 1], device="cuda", framework=framework)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        tree.sample(1)
    assert tree.sample(1).tolist() == [1]


def test_rows_beyond_four_gibibytes():
    import cupy

    frame = 2**20
    buffer = ReplayBuffer(4100, device="cuda")
    for start in range(0, 4100, 100):
        numbers = cupy.arange(start, start + 100, dtype=np.int32)
        buffer.extend(cupy.broadcast_to(numbers[:, None], (100, frame // 4)))
    slots = [0, 2047, 2048, 4096, 4099]
    assert (host(buffer[slots]) == np.array(slots)[:, None]).all()
