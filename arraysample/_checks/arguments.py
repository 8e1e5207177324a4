"""Checks on arguments that are plain numbers."""

from __future__ import annotations

import decimal
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_ITEMS = 2**31 - 1

Integer = int | np.integer
Size = Integer | Sequence[Integer]


def shown(value: Any) -> Any:
    """Return `value` for a message, with an integer of too many digits to read or print in short form."""
    return f"{decimal.Decimal(value):.3g}" if isinstance(value, int) and abs(value) > 10**40 else value


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, (bool, np.bool_)):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; pass an integer.")


def whole_number(value: Any, name: str, least: int = 0, most: float = math.inf) -> int:
    number = integer(value, name)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} is {shown(number)}; it must be {bound}.")
    return number


def item_count(value: Any, name: str = "capacity") -> int:
    return whole_number(value, name, 1, MAX_ITEMS)


def real_number(value: Any, name: str, most: float) -> float:
    """Return a float from 0 to `most`."""
    if isinstance(value, (str, bytes)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}; pass a number.")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is {shown(value)}; it must be from 0 to {most:g}.") from None
    if not 0 <= number <= most:
        raise ValueError(f"{name} is {number}; it must be from 0 to {most:g}.")
    return number + 0.0  # Not -0.0.


def flag(value: object, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is {value!r}; pass True or False.")
    return bool(value)


def one_of(value: object, name: str, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; pass {' or '.join(map(repr, options))}.")
    return value


def shape_of(size: Any) -> tuple[tuple[int, ...], int, int]:
    """Return the shape that `size` asks for, its number of draws, and the draws in one row."""
    if type(size) is int and size >= 0:
        return (size,), size, size
    lengths = size if isinstance(size, (tuple, list)) or getattr(size, "ndim", 0) == 1 else (size,)
    shape = tuple(whole_number(length, "size") for length in lengths)
    return shape, math.prod(shape), shape[-1] if shape else 1
