"""Casts that give the CPU's bits. CuPy's own lose float32 denormals, and round to bfloat16 otherwise.

A number travels as its bits in the low bytes of a word, and its dtype as the `number_code`.
"""

from __future__ import annotations

import math

import numpy as np

from ...shared import shared
from ...shared.layout import BAD_CAST
from ...shared.power import bits_of, float_of
from ...shared.signatures import Bytes, Floats, Floats32, Ints
from ..protocol import BY_FLOAT32, DIGITS_SHIFT, IS_FLOAT, SIZE_MASK
from .common import kernel, reject, thread, threads

_FLOAT32 = 23 << DIGITS_SHIFT | IS_FLOAT | 4


@shared
def _format(code: int) -> tuple[int, int, int]:
    """Return the place of a dtype's top bit, its digits, and for a float the exponent of infinity."""
    top, digits = 8 * (code & SIZE_MASK) - 1, code >> DIGITS_SHIFT
    return top, digits, (1 << max(top - digits, 0)) - 1


@shared
def _power_of_two(exponent: int) -> float:
    return float_of((1023 + exponent) << 52)


@shared
def _widened(bits: int, code: int) -> float:
    top, digits, infinite = _format(code)
    sign, exponent, fraction = bits >> top << 63, bits >> digits & infinite, bits & (1 << digits) - 1
    if digits == 52:
        return float_of(bits)
    if exponent == 0:
        return float_of(sign | bits_of(fraction * _power_of_two(1 - (infinite >> 1) - digits)))
    exponent = 2047 if exponent == infinite else exponent - (infinite >> 1) + 1023
    return float_of(sign | exponent << 52 | fraction << (52 - digits))


@shared
def _narrowed(value: float, code: int) -> int:
    """Return the bits of the nearest float of a dtype. A tie goes to the even one."""
    (top, digits, infinite), bits = _format(code), bits_of(value)
    sign, exponent, fraction = (bits >> 63 & 1) << top, bits >> 52 & 2047, bits & (1 << 52) - 1
    if digits == 52:
        return bits
    if exponent == 2047:
        return sign | infinite << digits | min(fraction, 1) << (digits - 1) | fraction >> (52 - digits)
    exponent, whole = exponent - 1023 + (infinite >> 1), fraction | 1 << 52
    dropped = min(52 - digits + max(1 - exponent, 0), 62)
    rounded = (whole + (1 << (dropped - 1)) - 1 + (whole >> dropped & 1)) >> dropped
    return sign | min((max(exponent - 1, 0) << digits) + rounded, infinite << digits)


@shared
def converted(bits: int, given: int, stored: int) -> tuple[int, bool, float]:
    """Return a number's bits in another dtype, whether it survives there, and its value for a message."""
    (given_top, given_digits, _), (top, digits, _) = _format(given), _format(stored)
    if given & IS_FLOAT:
        value = _widened(bits, given)
    else:
        negative = given_digits == given_top and bits >> given_top != 0
        if negative:
            bits |= -1 << given_top
        size = -bits if negative else bits
        if size >> 53 and digits != 52:  # A sticky low bit makes two roundings as good as one.
            size = size & ~2047 | min(size & 2047, 1) << 11
        value = -np.float64(np.uint64(size)) if negative else np.float64(np.uint64(size))
        if not stored & IS_FLOAT:
            fits = digits == top and bits >> top == -1 if negative else digits == 64 or bits >> digits == 0
            return bits, fits, value
    if stored & IS_FLOAT:
        rounded = _widened(_narrowed(value, _FLOAT32), _FLOAT32) if stored & BY_FLOAT32 else value
        bits = _narrowed(rounded, stored)
        return bits, abs(_widened(bits, stored)) < math.inf or not abs(value) < math.inf, value
    stop = _power_of_two(digits)
    fits = (-stop if digits == top else 0.0) <= value < stop and value == math.trunc(value)
    return int(value if value < 2.0**63 else value - 2.0**64), fits, value


@kernel
def cast(
    values: Bytes,
    given: int,
    count: int,
    out: Bytes,
    stored: int,
    field: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Convert `count` numbers, and reject the call if one would not survive."""
    given_size, size = given & SIZE_MASK, stored & SIZE_MASK
    for j in range(thread(), count, threads()):
        bits = 0
        for byte in range(given_size):
            bits |= (values[j * given_size + byte] & 255) << 8 * byte
        bits, survives, value = converted(bits, given, stored)
        if not survives:
            reject((status, report, ticket), BAD_CAST, j, bits_of(value), field)
        for byte in range(size):
            out[j * size + byte] = bits >> 8 * byte


@kernel
def widen(values: Floats32, count: int, out: Floats) -> None:
    """A tiny weight must stay drawable."""
    for j in range(thread(), count, threads()):
        out[j] = values[j]
