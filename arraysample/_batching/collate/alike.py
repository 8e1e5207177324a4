"""The short way to stack a field whose values are all alike, where checks would cost more than the copy."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import countOf
from typing import Any

import numpy as np

from ..._arrays.frameworks import Array

_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(float)}


def stack_alike(values: Sequence[Any]) -> Array | None:
    """Stack Python numbers or tensors. Return None for whatever needs promoting or explaining."""
    cls = type(values[0])
    if cls in _DTYPES:
        try:
            alike = countOf(map(type, values), cls) == len(values)
            return np.fromiter(values, _DTYPES[cls], len(values)) if alike else None
        except OverflowError:
            return None
    torch = sys.modules.get("torch")
    if torch is None or cls is not torch.Tensor:
        return None
    # torch checks types and shapes itself. It promotes as NumPy does, except that it fits integers into a
    # float type that is too narrow for them.
    first, dtype = values[0], values[0].dtype
    safe = dtype is torch.float64 or not (dtype.is_floating_point or dtype.is_complex)
    # For many small tensors it is quicker to look at their stack than at each one's dtype.
    look = dtype is torch.float32 and len(values) >= 64 and 0 < first.numel() <= 256 and first.is_cpu
    try:
        if not (safe or look or _have_one_dtype(values)):
            return None
        result = torch.stack(values)
        if look and not (_start_with_fractions(result.numpy(force=True)) or _have_one_dtype(values)):
            return None
    except (AttributeError, RuntimeError, TypeError):
        return None
    return result if result.dtype is dtype and type(result) is cls else None


def _have_one_dtype(tensors: Sequence[Array]) -> bool:
    return [tensor.dtype for tensor in tensors].count(tensors[0].dtype) == len(tensors)


def _start_with_fractions(rows: np.ndarray) -> bool:
    """Whether no row can have come from integers. Reading each dtype adds 45% to stacking small tensors."""
    if rows.item(0).is_integer():
        return False
    firsts = rows.ravel()[:: rows.size // len(rows)]
    return not np.count_nonzero(np.trunc(firsts) == firsts)
