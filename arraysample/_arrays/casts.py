"""The rule for whether a value survives a cast: it may be rounded to a float, and nothing else may change."""

from __future__ import annotations

import math
import numbers
import sys
from typing import Any

import numpy as np

from .dtypes import is_extension, is_inexact, is_numeric


def changed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return where a cast to `dtype` would do more to `values` than round them to a float."""
    with np.errstate(all="ignore"):
        return np.asarray(_changed(values, np.dtype(dtype)), bool)


def _changed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == object:  # Integers that no dtype holds exactly, or what is no number at all.
        real = np.vectorize(_is_real, otypes=[bool])(values)
        values = np.where(real, values, 0)
        if dtype.kind in "iu":
            low, stop = _whole_range(dtype)
            return ~real | (values % 1 != 0) | (values < low) | (values >= stop)
        return ~real | _changed(values.astype(np.float64), dtype)
    if not (is_numeric(dtype) and is_numeric(values.dtype)):
        if dtype.kind != values.dtype.kind and {dtype.kind, values.dtype.kind} != {"U", "T"}:
            return np.ones(values.shape, bool)
        try:
            back = values.astype(dtype).astype(values.dtype)
        except OverflowError:  # A date beyond the field's range, which before NumPy 2.5 wraps around.
            return np.ones(values.shape, bool)
        return (back != values) & (values == values)  # NaT equals nothing.
    if values.dtype.kind == "c" and dtype.kind != "c":
        return (values.imag != 0) | _changed(values.real, dtype)
    if is_extension(values.dtype):
        values = values.astype(np.float32)
    if is_inexact(dtype):
        return overflowed(values, values.astype(dtype))
    if values.dtype.kind == "f" and dtype.kind in "iu":
        # ARM casts 2.0**63 to the largest int64, which compares equal to it.
        return (values.astype(dtype) != values) | (values >= np.float64(_whole_range(dtype)[1]))
    return values.astype(dtype) != values


def _is_real(value: object) -> bool:
    if isinstance(value, int):
        return abs(value) <= sys.float_info.max
    return isinstance(value, (numbers.Number, np.bool_)) and not isinstance(
        value, (complex, np.complexfloating)
    )


def _whole_range(dtype: np.dtype) -> tuple[int, int]:
    """Return the least value of an integer or bool dtype, and one past its greatest."""
    count = 2 if dtype.kind == "b" else 256**dtype.itemsize
    return (-count // 2, count // 2) if dtype.kind == "i" else (0, count)


def overflowed(values: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Return where rounding to a float made or lost an infinity or a NaN."""
    return (np.isinf(values) != np.isinf(rounded)) | (np.isnan(values) != np.isnan(rounded))


def surviving_range(given: np.dtype, stored: np.dtype) -> tuple[float, float, int] | None:
    """Return the rule as bounds for a kernel, or None if every real value of dtype `given` survives.

    A value survives if `low <= value < stop` and, with `whole`, it is an integer. Without `whole`,
    infinities and NaN survive too.
    """
    if np.can_cast(given, stored):
        return None
    if stored.kind in "biu":
        low, stop = _whole_range(stored)
        return float(low), float(stop), 1
    limits = (sys.modules["ml_dtypes"] if is_extension(stored) else np).finfo(stored)
    overflow = math.ldexp(1 - float(limits.eps) / 4, limits.maxexp)  # Half a step past the largest.
    if given.kind in "iu" and _whole_range(given)[1] <= overflow:
        return None
    return math.nextafter(-overflow, 0), overflow, 0


def check_narrowing(array: Any, narrow: str) -> None:
    """Refuse integers, on the host or a GPU, that JAX would wrap around when it stores them as `narrow`."""
    if np.dtype(narrow).kind in "iu" and 0 not in array.shape:
        low, stop = _whole_range(np.dtype(narrow))
        for end in (int(array.min()), int(array.max())):
            if not low <= end < stop:
                _refuse_for_jax(end, narrow)


def overflow_refused(narrow: str) -> np.errstate:
    """Return a context in which NumPy's cast of floats to `narrow` refuses to make one infinite."""
    return np.errstate(all="ignore", over="call", call=lambda *_: _refuse_for_jax("A value", narrow))


def _refuse_for_jax(value: object, narrow: str) -> None:
    raise ValueError(
        f"{value} does not fit in {narrow}, the widest that JAX has without x64. "
        'Call jax.config.update("jax_enable_x64", True).'
    )
