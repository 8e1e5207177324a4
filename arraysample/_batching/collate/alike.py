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
    dtype = values[0].dtype
    safe = dtype is torch.float64 or not (dtype.is_floating_point or dtype.is_complex)
    try:
        if not safe and [tensor.dtype for tensor in values].count(dtype) != len(values):
            return None
        result = torch.stack(values)
    except (AttributeError, RuntimeError, TypeError):
        return None
    return result if result.dtype is dtype and type(result) is cls else None
