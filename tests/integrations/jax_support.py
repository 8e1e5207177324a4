"""What the tests of `integrations.jax` share: its CUDA path on the emulator, and ordinary twins."""

import contextlib
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

import arraysample
from arraysample.integrations.jax import _cuda, _lanes
from tests.support.emulator import emulated_gpu
from tests.support.helpers import assert_same

KEY = jax.random.wrap_key_data(np.uint32([3, 7]))

# XLA's threads take denormals for zero, and so would a thread that they start. A GPU does not.
_DEVICE_THREAD = ThreadPoolExecutor(1)


@contextlib.contextmanager
def emulated_xla():
    """Run the CUDA callbacks in XLA's CPU programs, whose buffers the emulator takes for GPU memory."""
    import cupy

    from tests.support.emulator.memory import Block, pointer_to

    def as_device_memory(buffer):
        host = np.asarray(buffer)
        block = host.reshape(-1).view(np.uint8).view(Block)
        block.ptr = host.ctypes.data
        return cupy.ndarray(host.shape, host.dtype, pointer_to(block, 0, block))

    def on_emulator(launch, *arguments, **options):
        def callback(_, results, *operands):
            # Each call gets another stream, so the emulator sees whether the shared scratch is ordered.
            context = types.SimpleNamespace(stream=cupy.cuda.Stream().ptr)
            arrays = list(map(as_device_memory, results)), *map(as_device_memory, operands)
            _DEVICE_THREAD.submit(launch, context, *arrays).result()

        return buffer_callback(callback, *arguments, **options)

    _DEVICE_THREAD.submit(int).result()
    local_devices = jax.local_devices
    with (
        emulated_gpu() as gpu,
        mock.patch.object(_lanes, "buffer_callback", on_emulator),
        mock.patch.object(_lanes, "check_platform"),
        mock.patch.object(_cuda, "_launchers", {}),
        mock.patch.object(jax, "local_devices", lambda backend=None: local_devices(backend="cpu")),
    ):
        yield gpu


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Where there is a GPU, only the tests that ask for a `platform` use it."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.needs("cupy"))])
def platform(request, on_the_cpu):
    emulated = request.param == "cuda" and not request.config.getoption("--gpu")
    with emulated_xla() if emulated else jax.default_device(jax.local_devices(backend=request.param)[0]):
        yield request.param


@contextlib.contextmanager
def x64_as(enabled):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield enabled
    finally:
        jax.config.update("jax_enable_x64", before)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with x64_as(request.param):
        yield request.param


def rekeyed(ordinary, key):
    """Give an ordinary object the stream that a JAX key stands for."""
    low, high = jax.random.key_data(key).tolist()
    ordinary.load_state_dict({**ordinary.state_dict(), "key": f"{high:08x}{low:08x}", "counter": 0})
    return ordinary


def assert_equal(actual, expected):
    """Compare JAX's results with ordinary ones, which it holds in 32 bits without x64."""
    assert type(actual) is type(expected) or isinstance(actual, jax.Array)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        wanted = np.asarray(wanted)
        wanted = wanted.astype(jax.dtypes.canonicalize_dtype(wanted.dtype))
        np.testing.assert_array_equal(np.asarray(got), wanted, strict=True)


def assert_same_state(obj, ordinary):
    twin = ordinary.to("cpu")
    twin.reseed(0)
    assert_same(obj.state_dict(), twin.state_dict())


def ordinary_of(obj):
    """Return an ordinary object that has loaded the state of one in JAX."""
    cls = getattr(arraysample, type(obj).__name__)
    ordinary = cls([1] if cls is arraysample.AliasSampler else 1)
    ordinary.load_state_dict(obj.state_dict())
    return ordinary


@contextlib.contextmanager
def refused(platform, obj, match):
    """Expect our message from the block on the CPU, and from a check after it on a GPU."""
    errors = jax.errors.JaxRuntimeError if platform == "cpu" else (ValueError, IndexError)
    with pytest.raises(errors, match=match):
        yield lambda result: result.check() if hasattr(result, "check") else jax.block_until_ready(result)
        obj.check()
