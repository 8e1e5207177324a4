"""Data types that NumPy lacks or spells differently: bfloat16 and its kin, and other frameworks' own."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

DType = Any  # A dtype of any framework, or its name.


@functools.lru_cache(maxsize=256, typed=True)
def name_of(dtype: Hashable) -> str:
    """Return NumPy's name for a dtype of any framework. NumPy itself takes microseconds to spell one."""
    return getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]


def is_small_float(name: str) -> bool:
    """Whether this names bfloat16 or one of its kin, which NumPy has only through ml_dtypes."""
    return name.startswith(("bfloat", "float4_", "float6_", "float8_"))


def widened(name: str) -> np.dtype:
    """Return the dtype of this name, with float32 for the small floats, since it holds all their values."""
    return np.dtype("float32" if is_small_float(name) else name)


def is_extension(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or is_extension(dtype)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or is_small_float(name_of(dtype))


def as_dtype(spelling: DType) -> np.dtype:
    """Return the native NumPy dtype for a dtype of any framework, or for `dtype_name`'s text."""
    if type(spelling).__module__ == "torch":
        spelling = name_of(spelling)
    if isinstance(spelling, str) and is_small_float(spelling):
        try:
            import ml_dtypes  # noqa: F401  Importing it teaches NumPy the names.
        except ImportError:
            raise TypeError(f"NumPy has no {spelling}. Install ml_dtypes, or cast to float32.") from None
    dtype = np.dtype(getattr(spelling, "as_numpy_dtype", spelling))
    if dtype.kind in "iu":  # NumPy has two types of each name for 64 bits, and torch knows one.
        return np.dtype(name_of(dtype))
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def dtype_name(dtype: np.dtype) -> str:
    return dtype.name if is_numeric(dtype) else dtype.str


def same_size_integer(dtype: DType) -> str:
    """Name the type under which an extension dtype's bits can cross DLPack."""
    return f"int{8 * dtype.itemsize}"
