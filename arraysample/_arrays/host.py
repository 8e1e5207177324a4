"""Host memory between frameworks: any array to NumPy, and NumPy to any framework."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from .dtypes import as_dtype, is_extension, is_numeric, same_size_integer
from .frameworks import Array, Framework, framework_of, gpu_of

ALIGNMENT = 64  # A cache line, and what JAX and TensorFlow need to share memory.

_WITHOUT_X64 = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def aligned_empty(
    shape: int | tuple[int, ...], dtype: Any = np.float64, allocate: Any = np.empty
) -> np.ndarray:
    count = shape if isinstance(shape, int) else math.prod(shape)
    memory = allocate(count * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def check_unmasked(value: Any, name: str) -> None:
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise TypeError(f"{name} has masked entries, which would be read as data. Use its filled() method.")


def to_numpy(value: Any) -> np.ndarray:
    """Return any array's values on the host. The result may alias `value`, and may be read-only."""
    source = framework_of(value)
    if source == "torch":
        return _torch_to_numpy(value)
    if source == "cupy":
        return value.get()
    if source == "dlpack":
        if gpu_of(value) is None:
            return np.from_dlpack(value)
        import cupy

        return cupy.from_dlpack(value).get()
    array = np.asarray(value.numpy() if source == "tensorflow" and not value.shape.rank else value)
    if source in ("jax", "tensorflow"):  # Their arrays are immutable.
        array = array.view()
        array.flags.writeable = False
    return array


def _torch_to_numpy(tensor: Any) -> np.ndarray:
    if not tensor.is_floating_point() or str(tensor.dtype)[6:] in ("float16", "float32", "float64"):
        return tensor.numpy(force=True)
    bits = getattr(sys.modules["torch"], same_size_integer(tensor.dtype))
    return tensor.detach().resolve_neg().view(bits).numpy(force=True).view(as_dtype(tensor.dtype))


def jax_narrows(dtype_name: str) -> str | None:
    """Return the type that JAX would store this one as, if that is a narrower one."""
    return None if sys.modules["jax"].config.jax_enable_x64 else _WITHOUT_X64.get(dtype_name)


def check_fits_jax(low: int, high: int, narrow: str) -> None:
    limits = np.iinfo(narrow)
    if low < limits.min or high > limits.max:
        raise ValueError(
            f"{low if low < limits.min else high} does not fit in {narrow}, the widest that JAX has without "
            'x64. Call jax.config.update("jax_enable_x64", True).'
        )


def obstacle(array: np.ndarray, framework: Framework) -> str | None:
    """Say why `framework` cannot safely share `array`, or return None if it can."""
    if framework == "numpy":
        return None
    if framework == "cupy":
        return "it is in host memory"
    flags = array.flags
    if not flags.writeable:
        return "it is read-only"
    if not (array.dtype.isnative and flags.aligned):
        return "it is byte-swapped or misaligned"
    if framework == "torch":
        odd = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        return "it has a negative or fractional stride" if odd else None
    if not flags.c_contiguous:
        return "it is not contiguous"
    if framework == "jax" and jax_narrows(array.dtype.name):
        return f"JAX has no {array.dtype.name} without x64"
    if framework in ("jax", "tensorflow") and array.ctypes.data % ALIGNMENT:
        return f"it is not {ALIGNMENT}-byte aligned"
    return None


def clean_copy(array: np.ndarray, framework: Framework) -> np.ndarray:
    """Return a copy that has no `obstacle`."""
    narrow = jax_narrows(array.dtype.name) if framework == "jax" else None
    if narrow and array.dtype.kind in "iu" and array.size:
        check_fits_jax(int(array.min()), int(array.max()), narrow)
    result = aligned_empty(array.shape, narrow or as_dtype(array.dtype))
    with np.errstate(over="ignore"):
        np.copyto(result, array, casting="unsafe")
    return result


def check_holds(dtype: np.dtype, framework: Framework) -> None:
    if framework not in (None, "numpy") and (not is_numeric(dtype) or dtype.char in "gG"):
        raise TypeError(f'Only NumPy has arrays of dtype {dtype}. Encode them, or pass framework="numpy".')


def share(array: np.ndarray, framework: Framework) -> Array:
    """Wrap an array that has no `obstacle`. CuPy uploads it."""
    if framework == "numpy":
        return array
    if not isinstance(framework, str):
        return framework.from_dlpack(array)
    module = sys.modules[framework]
    if framework == "cupy":
        return module.asarray(array)
    extension = is_extension(array.dtype)
    if framework == "jax":
        if extension:
            return module.device_put(array, module.devices("cpu")[0], may_alias=True)
        return module.dlpack.from_dlpack(array)
    # By name, since torch knows only one of NumPy's two spellings of a 64-bit integer.
    bits = array.view(same_size_integer(array.dtype) if extension else array.dtype.name)
    if framework == "torch":
        tensor = module.from_numpy(bits)
        return tensor.view(getattr(module, array.dtype.name)) if extension else tensor
    if extension and array.dtype.name != "bfloat16":
        raise TypeError(f"TensorFlow cannot take {array.dtype.name} through DLPack. Cast it to float32.")
    tensor = module.experimental.dlpack.from_dlpack(bits.__dlpack__())
    return module.bitcast(tensor, array.dtype) if extension else tensor
