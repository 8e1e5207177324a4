"""`x ** y` from basic operations.

The C library's `pow` differs between devices in its last bit and cannot be vectorised. This one is
within a few units in the last place for the exponents of prioritized replay.
"""

from __future__ import annotations

import math

import numpy as np

from . import shared

_SMALLEST_NORMAL = 2.0**-1022
_LIFT = 2.0**54
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_LN2 = math.log(2)
_TWO_OVER_LN2 = 2 / _LN2
_ROUNDER = 1.5 * 2.0**52  # Adding this and taking it away rounds to a whole number.
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))  # Near it, the bits count in steps of 1.
_BIAS = 1024  # Makes every exponent positive.


@shared
def bits_of(value: float) -> int:
    return np.float64(value).view(np.int64)  # type: ignore[return-value]


@shared
def float_of(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@shared
def _top_bits(bits: int, dropped: int) -> int:
    return np.int64(np.uint64(bits) >> np.uint64(dropped))  # type: ignore[return-value]


@shared
def _log2_near_one(m: float) -> float:
    """The series of 2 atanh((m - 1) / (m + 1)), for m between the roots of 1/2 and 2."""
    s = (m - 1.0) / (m + 1.0)
    z = s * s
    tail = 1 / 11 + z * (1 / 13 + z * (1 / 15 + z * (1 / 17 + z * (1 / 19))))
    return _TWO_OVER_LN2 * s * (1.0 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * tail)))))


@shared
def exp2_near_zero(f: float) -> float:
    """Taylor's series, for f between -1/2 and 1/2."""
    x = f * _LN2
    tail = 1 / 3628800 + x * (1 / 39916800 + x * (1 / 479001600 + x * (1 / 6227020800)))
    tail = 1 / 720 + x * (1 / 5040 + x * (1 / 40320 + x * (1 / 362880 + x * tail)))
    return 1.0 + x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * tail)))))


@shared
def split(x: float) -> tuple[float, float]:
    """Return the exponent of x, and the logarithm of the rest."""
    denormal = x < _SMALLEST_NORMAL
    bits = bits_of(x * _LIFT if denormal else x)
    # AVX2 has no signed shift, comparison or conversion of 64-bit integers, so these keep clear of them.
    biased = _top_bits(bits - _ROOT_HALF_BITS + (_BIAS << 52), 52)
    mantissa = float_of(bits - ((biased - _BIAS) << 52))
    exponent = float_of(_ROUNDER_BITS + biased) - (_ROUNDER + (_BIAS + 54) if denormal else _ROUNDER + _BIAS)
    return exponent, _log2_near_one(mantissa)


@shared
def times(y: float, exponent: float, logarithm: float) -> tuple[float, float]:
    """Return y times a logarithm that was `split`, as a whole number and a fraction."""
    # y * exponent can be large; with y split in two, the large part of it is exact.
    y_high = float_of((bits_of(y) >> 27) << 27)
    large = y_high * exponent
    small = (y - y_high) * exponent + y * logarithm
    whole = (large + small + _ROUNDER) - _ROUNDER
    return whole, (large - whole) + small


@shared
def scaled(x: float, y: float, whole: float, result: float) -> float:
    """Return `x ** y`, which is `result * 2 ** whole` but for the special cases."""
    # Two factors, since 2 ** whole alone may not be a float when the result is.
    whole = whole if whole > -2040.0 else -2040.0
    whole = whole if whole < 2040.0 else 2040.0
    both = bits_of(whole + (_ROUNDER + 2 * 1023)) - _ROUNDER_BITS  # The sum of their biased exponents.
    half = _top_bits(both, 1)
    result = result * float_of(half << 52) * float_of((both - half) << 52)
    result = x if (x == 0.0) | (y == 1.0) else result
    return 1.0 if y == 0.0 else result


@shared
def power(x: float, y: float) -> float:
    """Return `x ** y` for finite x >= 0 and 0 <= y <= 1e12. Exact for y = 0 and y = 1."""
    exponent, logarithm = split(x)
    whole, fraction = times(y, exponent, logarithm)
    return scaled(x, y, whole, exp2_near_zero(fraction))
