"""The short way to stack a field whose values are all alike, where checks would cost more than the copy."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import countOf
from typing import Any

import numpy as np


def stack_alike(values: Sequence[Any]) -> Any:
    """Stack floats, bools or tensors. Return None for whatever needs promoting or explaining."""
    cls = type(values[0])
    if cls is float or cls is bool:
        alike = countOf(map(type, values), cls) == len(values)
        return np.fromiter(values, cls, len(values)) if alike else None
    torch = sys.modules.get("torch")
    if torch is None or cls is not torch.Tensor:
        return None
    try:
        # torch checks types and shapes itself.
        result = torch.stack(values)
        if _promoted_as_in_numpy(result, torch):
            return result
    except (RuntimeError, TypeError):
        return None
    return result if [value.dtype for value in values].count(result.dtype) == len(values) else None


def _promoted_as_in_numpy(result: Any, torch: Any) -> bool:
    """Whether the result alone shows it. Reading every tensor's dtype adds 40% to stacking small ones.

    torch departs from NumPy only by fitting integers into a float type that is too narrow for them.
    """
    dtype = result.dtype
    if dtype is not torch.float32:
        return dtype is torch.float64 or not (dtype.is_floating_point or dtype.is_complex)
    if not result.is_cpu or not result.numel():
        return False
    # A row that starts with a fraction did not come from integers.
    rows = result.numpy(force=True)
    firsts = rows.ravel()[:: rows.size // len(rows)]
    return not np.count_nonzero(np.trunc(firsts) == firsts)
