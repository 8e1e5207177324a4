"""Reading another library's memory by address, for when wrapping it in an array would take longer."""

from __future__ import annotations

import numpy as np

from .intrinsics import pointer, pointer_at
from .jit import kernel


@kernel
def widen_from(address: int, out: np.ndarray) -> None:
    """Fill the float64 `out` from as many contiguous float32 at `address`."""
    source, target = pointer_at(address, np.float32), pointer(out)
    for j in range(len(out)):
        target[j] = source[j]
