"""How every CPU kernel is compiled and cached."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Kernels allocate nothing, and without Numba's runtime an array argument costs no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def _digest_sources() -> str:
    kernels = Path(__file__).resolve().parent.parent
    sources = sorted([*kernels.glob("shared/*.py"), *kernels.glob("cpu/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


_DIGEST = _digest_sources()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point on its first call, and keep the result on disk if there is a place."""
    # Numba's cache watches only the function's own file; the name makes it watch all it may call.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No writable cache folder.
        return numba.njit(**_OPTIONS)(function)


def routine(function: Callable[..., Any]) -> Any:
    """Compile a loop that kernels share."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
