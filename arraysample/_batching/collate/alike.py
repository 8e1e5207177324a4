"""The short way to stack a field whose values are all alike, where checks would cost more than the copy."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import countOf
from typing import Any

import numpy as np

from ..._arrays.frameworks import Array

_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(float)}
_MANY = 64  # From this many tensors on, it is quicker to look at their stack than at each one's dtype.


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
    try:
        # torch checks types and shapes itself. It promotes as NumPy does, except that it fits integers into
        # a float type that is too narrow for them.
        result = torch.stack(values)
        dtype = result.dtype
        if dtype is torch.float32:
            if len(values) >= _MANY and result.is_cpu and _start_with_fractions(result.numpy(force=True)):
                return result
        elif dtype is torch.float64 or not (dtype.is_floating_point or dtype.is_complex):
            return result
    except (RuntimeError, TypeError):
        return None
    return result if [value.dtype for value in values].count(dtype) == len(values) else None


def _start_with_fractions(rows: np.ndarray) -> bool:
    """Whether no row can have come from integers. Reading each dtype adds 45% to stacking small tensors."""
    if not rows.size or rows.item(0).is_integer():
        return False
    firsts = rows.ravel()[:: rows.size // len(rows)]
    return not np.count_nonzero(np.trunc(firsts) == firsts)
