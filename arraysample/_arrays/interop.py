"""`convert`: handing arrays to a framework, sharing memory wherever that is safe."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .._nesting.containers import map_leaves
from .cuda_jax import lend_to_jax
from .frameworks import Array, Framework, framework_name, framework_of, gpu_of, resolve_framework
from .host import (
    check_fits_jax,
    check_holds,
    check_unmasked,
    clean_copy,
    jax_narrows,
    obstacle,
    share,
    to_numpy,
)


def convert(x: Any, framework: Framework, *, copy: bool | None = None) -> Any:
    """Hand an array, or every array in a nested structure, to `framework`.

    With `copy=None` the result shares memory where that is safe, and is a copy otherwise.
    `copy=False` raises `ValueError` rather than copy, and `copy=True` always copies. Results carry no
    gradient. What is not an array passes through.

    >>> convert({"x": np.arange(3)[::-1], "name": "a"}, "torch")
    {'x': tensor([2, 1, 0]), 'name': 'a'}
    """
    target = resolve_framework(framework)
    if target is None:
        raise TypeError('framework is None; name the one to convert to, such as "numpy" or "torch".')
    if copy not in (None, True, False):
        raise TypeError(f"copy is {copy!r}; pass None, True or False.")
    return map_leaves(lambda leaf: hand_over(leaf, target, copy), x, "x")


def hand_over(value: Any, target: Framework, copy: bool | None = None) -> Array:
    """`convert` for one leaf and a resolved framework."""
    source = framework_of(value)
    if source is None:
        return value
    if source == "torch":
        value = value.detach()
    elif source == "tensorflow":
        if isinstance(value, sys.modules[source].Variable):
            _must_copy("a Variable's memory moves when it is assigned to", target, copy)
        value = sys.modules[source].stop_gradient(value)
    elif source == "jax" and isinstance(value, sys.modules[source].core.Tracer):
        value = sys.modules[source].lax.stop_gradient(value)
    elif source != target:
        check_unmasked(value, "An array")
    if source == target:
        return _native_copy(value, source) if copy else value
    if source == "torch" and (value.is_conj() or value.is_neg()):
        _must_copy("torch has yet to negate or conjugate it", target, copy)
        value, copy = value.resolve_conj().resolve_neg(), None
    on_gpu = gpu_of(value) is not None
    if on_gpu and holds_gpu_memory(target):
        return _hand_over_on_gpu(value, source, target, copy)
    if on_gpu or _is_remote(value, source):
        _must_copy("it is not in host memory", target, copy)
    array = to_numpy(value)
    check_holds(array.dtype, target)
    reason = obstacle(array, target)
    if reason and array.size:
        _must_copy(reason, target, copy)
    return share(clean_copy(array, target) if reason or copy else array, target)


def _must_copy(reason: str, target: Framework, copy: bool | None) -> None:
    if copy is not None and not copy:
        raise ValueError(f"{framework_name(target)} cannot share this array: {reason}. Pass copy=None.")


def _is_remote(value: Any, source: str) -> bool:
    """Whether reading an array that no CUDA device holds still copies it: another accelerator, or shards."""
    if source == "jax":
        return [device.platform for device in value.devices()] != ["cpu"]
    return source == "torch" and not value.is_cpu


def _native_copy(value: Any, source: str) -> Array:
    """Return a contiguous copy in the same framework and on the same device."""
    module = sys.modules.get(source)
    if module is None:
        import cupy

        return cupy.from_dlpack(value).copy()
    if source == "torch":
        return value.clone(memory_format=module.contiguous_format)
    if source == "tensorflow":
        with module.device(value.device):
            return module.raw_ops.DeepCopy(x=value)
    if source == "cupy":
        with value.device:
            return value.copy()
    return value.copy()


def holds_gpu_memory(framework: Framework) -> bool:
    """Whether this installation of a framework can use CUDA memory. An unknown one is taken not to."""
    if framework == "torch":
        return sys.modules["torch"].cuda.is_available()
    if framework == "jax":
        return sys.modules["jax"].default_backend() == "gpu"
    if framework == "tensorflow":
        return bool(sys.modules["tensorflow"].config.list_logical_devices("GPU"))
    return framework == "cupy"


def _gpu_obstacle(value: Any, source: str, target: str) -> str | None:
    if source in ("jax", "tensorflow"):
        return "it is read-only" if target in ("torch", "cupy") else None
    if source == "dlpack":
        return None if target == "cupy" else "its layout is unknown"
    if target == "torch":
        return "it has a negative stride" if min(value.strides, default=0) < 0 else None
    if target == "cupy":
        return None
    contiguous = value.is_contiguous() if source == "torch" else value.flags.c_contiguous
    address = value.data_ptr() if source == "torch" else value.data.ptr
    return None if contiguous and address % 64 == 0 else "it is not contiguous and 64-byte aligned"


def _hand_over_on_gpu(value: Any, source: str, target: str, copy: bool | None) -> Array:
    reason = _gpu_obstacle(value, source, target)
    if reason:
        _must_copy(reason, target, copy)
    if reason and source in ("jax", "tensorflow"):
        return _copy_immutable(value, source, target)
    if reason or copy:
        value = _native_copy(value, source)
        source = framework_of(value) or source
    name = str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch.")
    narrow = jax_narrows(name) if target == "jax" else None
    if narrow:
        _must_copy(f"JAX has no {name} without x64", target, copy)
        if np.dtype(narrow).kind in "iu" and 0 not in value.shape:
            if source == "tensorflow":
                return hand_over(to_numpy(value), target)
            check_fits_jax(int(value.min()), int(value.max()), narrow)
    if source == "torch":
        with sys.modules["torch"].cuda.device(value.device):  # torch exports only from the current one.
            return share_gpu_memory(value, target)
    if source == "cupy":
        with value.device:  # CuPy orders the consumer after the current device's stream.
            return share_gpu_memory(value, target)
    return share_gpu_memory(value, target)


def _copy_immutable(value: Any, source: str, target: str) -> Array:
    """Copy into torch's or CuPy's own memory, and wait: the source's allocator knows no other streams."""
    module = sys.modules[target]
    if source == "tensorflow":
        # TensorFlow refuses a consumer's stream. It finishes its work before it gives out a capsule.
        value = sys.modules[source].experimental.dlpack.to_dlpack(value)
    shared = module.from_dlpack(value)
    result = _native_copy(shared, target)
    if target == "torch":
        module.cuda.current_stream(result.device).synchronize()
    else:
        module.cuda.get_current_stream(result.device.id).synchronize()
    return result


def share_gpu_memory(value: Any, target: str) -> Array:
    """Wrap a GPU array that `target` can share, ordered after the work that makes it."""
    module = sys.modules[target]
    if target == "tensorflow":
        # TensorFlow takes only a bare capsule, which orders nothing: the work has to be finished.
        import cupy

        array = cupy.from_dlpack(value)
        array.device.synchronize()
        return module.experimental.dlpack.from_dlpack(array.__dlpack__())
    return lend_to_jax(value) if target == "jax" else module.from_dlpack(value)
