"""Recognising arrays and frameworks, without importing any."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

Array = Any  # An array of the framework that the caller chose.
ArrayLike = Any  # Any DLPack array, list or scalar.
Framework = Any  # A name, a module with `from_dlpack`, or None.

NAMES = ("numpy", "cupy", "torch", "jax", "tensorflow")

_ARRAY_TYPES = (
    ("torch", "Tensor"),
    ("jax", "Array"),
    ("cupy", "ndarray"),
    ("tensorflow", "Tensor"),
    ("tensorflow", "Variable"),
)
_DLPACK_GPU = (2, 13)  # CUDA memory, and managed memory.


def framework_of(value: object) -> str | None:
    """Return the name of an array's framework, "dlpack" for any other array, and None for a non-array."""
    if isinstance(value, np.ndarray):
        return "numpy"
    if value is None or isinstance(value, (int, float, str, list, np.generic)):
        return None
    for name, attribute in _ARRAY_TYPES:
        if isinstance(value, getattr(sys.modules.get(name), attribute, ())):
            return name
    return "dlpack" if hasattr(type(value), "__dlpack__") else None


def gpu_of(value: Any) -> int | None:
    """Return the number of the CUDA device that holds `value`, or None if none does."""
    source = framework_of(value)
    if source == "torch":
        return value.device.index if value.is_cuda else None
    if source == "jax":
        devices = () if isinstance(value, sys.modules["jax"].core.Tracer) else value.devices()
        if len(devices) != 1 or next(iter(devices)).platform != "gpu":
            return None
    elif source == "tensorflow":
        return int(value.device.rpartition(":")[2]) if "GPU:" in value.device else None
    elif source in (None, "numpy"):
        return None
    kind, ordinal = value.__dlpack_device__()
    return int(ordinal) if kind in _DLPACK_GPU else None


def resolve_framework(framework: Framework) -> Framework:
    """Return one of NAMES, imported, or another module with `from_dlpack`, or None."""
    if framework is None:
        return None
    name = framework if isinstance(framework, str) else getattr(framework, "__name__", None)
    name = "jax" if name in ("jax.numpy", "jax.dlpack") else name
    if name in NAMES:
        importlib.import_module(name)
        return name
    if hasattr(framework, "from_dlpack"):
        return framework
    error = ValueError if isinstance(framework, str) else TypeError
    raise error(f"framework is {framework!r}; pass one of {NAMES}, or a module that has from_dlpack.")


def framework_name(framework: Framework) -> str | None:
    """Return the text that stands for a resolved framework in a file or a pickle."""
    return framework if framework is None or isinstance(framework, str) else framework.__name__
