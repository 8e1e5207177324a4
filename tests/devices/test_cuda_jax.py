"""Memory that JAX borrows is not reused while a queued computation may read it."""

from __future__ import annotations

import collections
import contextlib
import sys
import types
import weakref

import numpy as np
import pytest

from arraysample import ReplayBuffer, convert
from arraysample._arrays.ops import CUPY, jax_loans
from tests.support.cuda import on_gpu
from tests.support.emulator import emulated_gpu


@pytest.fixture(autouse=True)
def nothing_lent(monkeypatch):
    for name in ("_returned", "_draining"):
        monkeypatch.setattr(jax_loans, name, collections.deque())


def block_of(array):
    from tests.support.emulator import memory  # It needs CuPy.

    return memory.block_of(array)


class Array:
    """Like JAX's on a GPU, it lets go of its memory when it is dropped, whatever is still queued."""

    def __init__(self, jax, memory=None):
        self.jax, self.memory, self.needs = jax, memory, jax.queued

    @property
    def dtype(self):
        return self.memory.dtype

    def view(self, dtype):
        return Array(self.jax, CUPY.view(self.memory, dtype))

    def __neg__(self):
        self.jax.queued += 1
        return Array(self.jax)

    def is_ready(self):
        return self.jax.finished >= self.needs

    def devices(self):
        return {self.jax}

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.memory.__dlpack__(**options)


class Jax(types.ModuleType):
    """Stands in `sys.modules["jax"]`, and for its one device. It counts computations."""

    Array = Array
    platform = "gpu"
    config = types.SimpleNamespace(jax_enable_x64=True)
    core = types.SimpleNamespace(Tracer=())
    ensure_compile_time_eval = contextlib.nullcontext

    def __init__(self):
        super().__init__("jax")
        self.queued = self.finished = 0
        self.dlpack = types.SimpleNamespace(from_dlpack=self._from_dlpack)

    def _from_dlpack(self, array):
        return Array(self, array.__dlpack__())

    def default_backend(self):
        return self.platform

    def device_put(self, value, device):
        return Array(self)


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", Jax())
    monkeypatch.setattr("arraysample._samplers.results.register_with_jax", lambda: None)
    with emulated_gpu() as gpu:
        sys.modules["jax"].gpu = gpu
        yield sys.modules["jax"]


@pytest.mark.emulator
@pytest.mark.needs("cupy")
@pytest.mark.parametrize("dtype", [np.float32, np.int64])  # The two ways out of a buffer.
def test_a_dropped_batch_is_kept_until_jax_has_caught_up(jax, dtype):
    buffer = ReplayBuffer(4, device="cuda", framework="jax")
    buffer.extend(np.arange(4, dtype=dtype))
    data = buffer.sample(2).data
    memory, loss = weakref.ref(block_of(data.memory)), -data
    del data
    for _ in range(3):
        buffer.sample(2)
    assert memory() is not None and not loss.is_ready()
    jax.finished = jax.queued
    buffer.sample(2)
    assert memory() is None


@pytest.mark.emulator
@pytest.mark.needs("cupy")
def test_a_copy_of_a_jax_array_is_finished_and_not_in_jaxs_memory(jax):
    given = Array(jax, on_gpu(np.arange(3.0)))
    jax.gpu.lagging = True
    copy = convert(given, "cupy")
    assert jax.gpu.finished == jax.gpu.submitted
    assert block_of(copy) is not block_of(given.memory) and copy.tolist() == [0, 1, 2]


@pytest.mark.emulator
@pytest.mark.needs("cupy", "ml_dtypes")
def test_float8_crosses_between_cupy_and_jax(jax):
    import ml_dtypes

    values = np.array([0.5, -3, 448], ml_dtypes.float8_e4m3fn)
    given = convert(convert(values, "cupy"), "jax")
    buffer = ReplayBuffer(3, device="cuda", framework="jax")
    buffer.extend(given)
    for result in (given.memory, convert(given, "cupy"), buffer[:].memory):
        np.testing.assert_array_equal(result.get(), values, strict=True)
    with pytest.raises(ValueError, match="CuPy cannot export float8"):
        convert(convert(values, "cupy"), "jax", copy=False)


@pytest.mark.needs("jax")
def test_real_jax_gives_memory_back_even_while_tracing():
    import jax

    def lend(value):
        return jax_loans.lend_to_jax(np.full(3, value, np.float32))

    source = np.ones(3, np.float32)
    memory = weakref.ref(source)
    assert jax_loans.lend_to_jax(source).tolist() == [1, 1, 1]
    del source
    assert jax.jit(lambda x: x + lend(2))(1.0).tolist() == [3, 3, 3]
    assert memory() is not None
    jax_loans._draining[0][0].block_until_ready()
    lend(0)
    assert memory() is None
