"""Row operations done in an array's own framework and on its device, so that gradients flow."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .dtypes import same_size_integer
from .frameworks import framework_of
from .host import to_numpy
from .interop import hand_over
from .shared_memory import host_result, tensor_result


def is_traced(array: Any) -> bool:
    """Whether `array` is a placeholder of `jax.jit` or `tf.function`, which has no values to read."""
    framework = framework_of(array)
    if framework == "jax":
        return isinstance(array, sys.modules["jax"].core.Tracer)
    return framework == "tensorflow" and sys.modules["tensorflow"].is_symbolic_tensor(array)


def place(host: np.ndarray, like: Any) -> Any:
    """Return `host` in the framework and on the device of `like`, sharing memory if they allow it."""
    framework = framework_of(like)
    if framework == "torch":
        return sys.modules["torch"].from_numpy(host).to(like.device, non_blocking=True)
    if framework == "jax":
        devices = () if is_traced(like) or not like.committed else tuple(like.devices())
        return sys.modules["jax"].device_put(host, devices[0] if len(devices) == 1 else None)
    if framework == "cupy":
        with like.device:
            return sys.modules["cupy"].asarray(host)
    if framework == "tensorflow":
        return sys.modules["tensorflow"].constant(host)
    if framework == "dlpack" and hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().asarray(host, device=like.device)
    return host


def adopt(array: Any, like: Any) -> Any:
    """Like `place`, for a user's array: of any framework and layout, and checked for overflow."""
    framework = framework_of(like)
    if framework_of(array) == framework:
        return array
    if framework == "cupy":
        return place(to_numpy(array), like)
    result = hand_over(to_numpy(array), framework)
    if framework == "jax":  # The hand-off commits it to the CPU.
        return place(to_numpy(result), like)
    return result.to(like.device) if framework == "torch" else result


def reshape(array: Any, shape: tuple[int, ...]) -> Any:
    framework = framework_of(array)
    if framework == "tensorflow":
        return sys.modules["tensorflow"].reshape(array, shape)
    if framework == "dlpack":
        return place(to_numpy(array).reshape(shape), array)
    return array.reshape(shape)


def take(array: Any, index: np.ndarray, shared: bool = False) -> Any:
    """Return `array[index]` for a flat index that is known to be in range."""
    framework = framework_of(array)
    if framework == "dlpack":
        return place(to_numpy(array).take(index, axis=0), array)
    index = place(index, array)
    if framework == "torch":
        torch = sys.modules["torch"]
        # `index_select` lacks these dtypes, but moves the same bits as signed integers.
        wide_unsigned = str(array.dtype) in ("torch.uint16", "torch.uint32", "torch.uint64")
        bits = array.view(getattr(torch, same_size_integer(array.dtype))) if wide_unsigned else array
        out = tensor_result([bits], (len(index), *array.shape[1:])) if shared else None
        rows = torch.index_select(bits, 0, index, out=out)
        return rows.view(array.dtype) if wide_unsigned else rows
    if framework == "tensorflow":
        return sys.modules["tensorflow"].gather(array, index)
    if framework == "cupy":
        with array.device:
            return array.take(index, axis=0)
    return array.take(index, axis=0)


def join(arrays: Sequence[Any], axis: int | None, shared: bool = False) -> Any:
    """Stack arrays of one framework and dtype along a new `axis`, or with None, concatenate their rows."""
    first = arrays[0]
    framework = framework_of(first)
    if framework == "torch":
        torch = sys.modules["torch"]
        if axis is None:
            return torch.cat(arrays)
        shape = (*first.shape[:axis], len(arrays), *first.shape[axis:])
        return torch.stack(arrays, axis, out=tensor_result(arrays, shape) if shared else None)
    if framework == "tensorflow":
        tf = sys.modules["tensorflow"]
        return tf.concat(arrays, 0) if axis is None else tf.stack(arrays, axis)
    if framework == "cupy":
        cupy = sys.modules["cupy"]
        with first.device:
            return cupy.concatenate(arrays) if axis is None else cupy.stack(arrays, axis)
    jnp = sys.modules["jax.numpy"]
    return jnp.concatenate(arrays) if axis is None else jnp.stack(arrays, axis)


def promotion_dtype(array: Any) -> np.dtype:
    """Return the array's dtype in NumPy's terms, with float32 for the small floats that NumPy lacks."""
    name = getattr(array.dtype, "name", None) or str(array.dtype).removeprefix("torch.")
    return np.dtype("float32" if name.startswith(("bfloat", "float4_", "float6_", "float8_")) else name)


def cast(array: Any, dtype: np.dtype) -> Any:
    framework = framework_of(array)
    if framework == "torch":
        return array.to(getattr(sys.modules["torch"], dtype.name))
    if framework == "tensorflow":
        return sys.modules["tensorflow"].cast(array, dtype)
    if framework == "jax":
        return array.astype(sys.modules["jax"].dtypes.canonicalize_dtype(dtype))
    return array.astype(dtype, copy=False)


def spread(rows: Any, mask: np.ndarray, value: Any, name: str, shared: bool = False) -> Any:
    """Return an array with `rows`, in order, where `mask` is True and `value` elsewhere."""
    framework = framework_of(rows)
    if framework == "dlpack":
        return place(spread(to_numpy(rows), mask, value, name), rows)
    filler = _filler(rows, value, name)
    shape = (*mask.shape, *rows.shape[1:])
    if framework == "numpy":
        result, out = host_result(shape, rows.dtype, shared)
        out[...] = filler[0]
        out[mask] = rows
        return result
    count = rows.shape[0]
    index = np.full(mask.shape, count)
    index[mask] = np.arange(count)
    return reshape(take(join([rows, filler], None), index.ravel(), shared), shape)


def _filler(rows: Any, value: Any, name: str) -> Any:
    """Return one row full of `value`, if the dtype of `rows` can hold it. Floats may round."""
    if framework_of(value) is not None and not tuple(value.shape):
        value = to_numpy(value)[()]
    if isinstance(value, np.generic):
        value = value.item()
    shape = (1, *rows.shape[1:])
    if isinstance(rows, np.ndarray) and rows.dtype == object:
        return np.full(shape, value, object)
    if not isinstance(value, (numbers.Number, str)):
        raise TypeError(f"{name} is {value!r}; it must be one number.")
    framework = framework_of(rows)
    try:
        if framework == "torch":
            torch = sys.modules["torch"]
            held = torch.tensor(value, dtype=rows.dtype)
        else:
            # As an object a complex number is refused, where NumPy would warn and drop half of it.
            given = np.array([value], object if isinstance(value, complex) else None)
            with np.errstate(all="ignore"):
                held = given.astype(getattr(rows.dtype, "as_numpy_dtype", rows.dtype))
        fits = _survived(value, held.item())
    except (OverflowError, RuntimeError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"{name} is {value!r}, which {rows.dtype} cannot hold. Pass a value that it can.")
    if framework == "torch":
        return held.to(rows.device).expand(shape)
    return place(np.full(shape, held[0], held.dtype), rows)


def _survived(value: Any, held: Any) -> bool:
    if isinstance(held, (int, str)) or isinstance(value, str):
        return held == value
    return held == value or all(test(value) == test(held) for test in (np.isnan, np.isinf))
