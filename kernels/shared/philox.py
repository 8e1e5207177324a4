"""Philox4x32-10 (Salmon et al. 2011): random bits as a pure function of key and counter."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import shared

# Numba turns uint64 mixed with a Python int into int64 or float64, so every constant is uint64.
LOW = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)
_MULTIPLIER_0, _MULTIPLIER_1 = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_BUMP_0, _BUMP_1 = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_SPARE_BITS = np.uint64(11)
_ULP = 2.0**-53


@shared
def philox(key: int, counter: int, attempt: int) -> tuple[Any, Any]:
    """Return 128 bits as two uint64. `attempt` fills the upper counter words, for draws that retry."""
    k0, k1 = np.uint64(key) & LOW, np.uint64(key) >> HALF
    c0, c1 = np.uint64(counter) & LOW, np.uint64(counter) >> HALF
    c2, c3 = np.uint64(attempt) & LOW, np.uint64(attempt) >> HALF
    for _ in range(10):
        p0, p1 = c0 * _MULTIPLIER_0, c2 * _MULTIPLIER_1
        c0, c1, c2, c3 = (p1 >> HALF) ^ c1 ^ k0, p1 & LOW, (p0 >> HALF) ^ c3 ^ k1, p0 & LOW
        k0, k1 = (k0 + _BUMP_0) & LOW, (k1 + _BUMP_1) & LOW
    return (c1 << HALF) | c0, (c3 << HALF) | c2


@shared
def uniform(key: int, counter: int, attempt: int) -> float:
    """Return a multiple of 2**-53 in [0, 1)."""
    bits, _ = philox(key, counter, attempt)
    return np.float64(np.int64(bits >> _SPARE_BITS)) * _ULP
