"""The lengths, offsets and rows that users pass for ragged sequences, checked."""

from __future__ import annotations

import numpy as np

from .._arrays.frameworks import Array, ArrayLike
from .._checks.arguments import MAX_ITEMS
from .._checks.inputs import check_rising, integer_vector
from .stacking import as_array

Fill = complex | str | np.generic  # What padding holds.


def checked_lengths(
    lengths: ArrayLike, name: str, *, any_total: bool = False, copy: bool = True
) -> np.ndarray:
    """Return one non-negative int64 length per sequence: a copy, unless the caller will not keep it."""
    array = integer_vector(lengths, name)
    if array.min(initial=0) < 0:
        index = int(array.argmin())
        raise ValueError(f"{name}[{index}] is {array[index]}; lengths must be non-negative.")
    # The first test keeps the sum from wrapping around.
    if int(array.max(initial=0)) > MAX_ITEMS or (not any_total and array.sum() > MAX_ITEMS):
        raise ValueError(f"{name} adds up to more than {MAX_ITEMS} rows. Split the batch.")
    return array.copy() if copy else array


def lengths_between(offsets: ArrayLike) -> np.ndarray:
    form = "0 and then the end of each sequence"
    bounds = integer_vector(offsets, "offsets")
    if not bounds.size:
        raise ValueError(f"offsets is empty; it must hold {form}.")
    if bounds[0]:
        raise ValueError(
            f"offsets[0] is {bounds[0]}; offsets must hold {form}. For a slice of longer offsets, pass "
            "offsets - offsets[0], and use rows[offsets[0]:offsets[-1]]."
        )
    check_rising(bounds, "offsets", " For lengths, call Sequences(lengths).")
    return checked_lengths(np.diff(bounds), "offsets")


def padding_mask(lengths: np.ndarray, width: int) -> np.ndarray:
    if len(lengths) * width > MAX_ITEMS:
        raise ValueError(f"Padding to [{len(lengths)}, {width}] takes over {MAX_ITEMS} places. Pad less.")
    return np.arange(width) < lengths[:, None]


def counted(value: ArrayLike, name: str, count: int, unit: str, fill: Fill = 0) -> Array:
    """Return `value` as an array of `count` rows, one per `unit`. `fill` is what will be put beside them."""
    array = as_array(value, name)
    if not len(array.shape) or array.shape[0] != count:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)} but needs {count} rows. "
            f"Pass one row per {unit}, along the first axis."
        )
    # An empty list has no dtype, so it must not be the reason why a fraction or an infinity is refused.
    untyped = not count and isinstance(value, (list, tuple))
    return np.empty(0) if untyped and isinstance(fill, float) and not fill.is_integer() else array


def flat_rows(value: ArrayLike, name: str, count: int, fill: Fill = 0) -> Array:
    return counted(value, name, count, "element of every sequence", fill)
