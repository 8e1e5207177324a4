"""Data types that NumPy lacks or spells differently: bfloat16 and its kin, and torch's."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def is_extension(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or is_extension(dtype)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


def float_limits(dtype: np.dtype) -> np.finfo:
    return (sys.modules["ml_dtypes"] if is_extension(dtype) else np).finfo(dtype)


def as_dtype(spelling: Any) -> np.dtype:
    """Return the native NumPy dtype for a dtype of any framework, or for `dtype_name`'s text."""
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    if isinstance(spelling, str) and spelling.startswith(("bfloat", "float4_", "float6_", "float8_")):
        try:
            import ml_dtypes  # noqa: F401  Importing it teaches NumPy the names.
        except ImportError:
            raise TypeError(f"NumPy has no {spelling}. Install ml_dtypes, or cast to float32.") from None
    dtype = np.dtype(getattr(spelling, "as_numpy_dtype", spelling))
    if dtype.kind in "iu":  # NumPy has two types of each name for 64 bits, and torch knows one.
        return np.dtype(dtype.name)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def dtype_name(dtype: np.dtype) -> str:
    return dtype.name if is_numeric(dtype) else dtype.str


def same_size_integer(dtype: Any) -> str:
    """Name the type under which an extension dtype's bits can cross DLPack."""
    return f"int{8 * dtype.itemsize}"
