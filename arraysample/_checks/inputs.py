"""Users' arrays as clean host arrays, and the errors that say what is wrong with one."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dtypes import is_numeric
from .._arrays.frameworks import ArrayLike, framework_of
from .._arrays.host import check_unmasked, to_numpy
from .._nesting.containers import check_depth
from .arguments import MAX_ITEMS

LARGEST = sys.float_info.max

_NUMBERS = {bool, int, float, complex, *np.sctypeDict.values()}


class Bounds(NamedTuple):
    """An argument's name and the values that it may hold. NaN is never one of them."""

    name: str
    low: float
    high: float


def weight_bounds(name: str, capacity: int) -> Bounds:
    """Weights within these cannot overflow a sum."""
    return Bounds(name, 0.0, LARGEST / (2 * capacity))


def host_array(value: ArrayLike, name: str, depth: int = 0) -> np.ndarray:
    """Return an array, a number, or nested lists of either, as NumPy. It may alias `value`."""
    if not isinstance(value, (list, tuple)):
        check_unmasked(value, name)
        return to_numpy(value)
    check_depth(depth + 1, name)
    if not set(map(type, value)) <= _NUMBERS:
        # One by one, since NumPy would drop a mask, and cannot read gradients or GPU memory.
        members = [host_array(member, name, depth + 1)[()] for member in value]
    else:
        members = list(value)
    try:
        array = np.asarray(members)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    return _unrounded(members, array) if array.dtype == np.float64 and (abs(array) >= 2**53).any() else array


def _unrounded(members: list[Any], array: np.ndarray) -> np.ndarray:
    """NumPy reads integers beside a float, or on both sides of 2**63, as floats, which may round them."""
    exact = np.array([member.tolist() if hasattr(member, "tolist") else member for member in members], object)
    if all(isinstance(number, int) and 0 <= number < 2**64 for number in exact.flat):
        return exact.astype(np.uint64)
    return (
        exact if any(isinstance(number, int) and float(number) != number for number in exact.flat) else array
    )


def check_integer_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "iu":
        remedy = "Pass the positions where it is true." if dtype.kind == "b" else "Cast them."
        raise TypeError(f"{name} has dtype {dtype}; {name} must be integers. {remedy}")


def check_real_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind == "c" or not is_numeric(dtype):
        raise TypeError(f"{name} has dtype {dtype}; {name} must be real numbers.")


def _clean(array: np.ndarray, dtype: type) -> np.ndarray:
    """Kernels are compiled for one kind of array: contiguous, aligned, native and writeable."""
    return array if array.dtype == dtype and array.flags.carray else np.array(array, dtype, order="C")


def host_integers(value: ArrayLike, name: str) -> np.ndarray:
    array = host_array(value, name)
    if array.size == 0 and not framework_of(value):  # An empty list has no dtype of its own.
        return np.empty(array.shape, np.int64)
    if array.dtype == object and all(type(member) is int for member in array.flat):
        too_large = bool(array.size) and max(map(abs, array.flat)) >= 2**63
    else:
        check_integer_dtype(array.dtype, name)
        too_large = array.dtype.kind == "u" and array.itemsize == 8 and int(array.max(initial=0)) >= 2**63
    if too_large:
        raise IndexError(f"{name} holds {max(array.flat, key=abs)}, which is too large for an index.")
    return _clean(array, np.int64)


def host_floats(value: ArrayLike, name: str) -> np.ndarray:
    if framework_of(value) == "torch" and value.is_floating_point() and value.element_size() < 4:
        value = value.float()  # So that bfloat16 does not need ml_dtypes.
    array = host_array(value, name)
    if array.dtype != object or not all(hasattr(member, "__float__") for member in array.flat):
        check_real_dtype(array.dtype, name)
    try:
        return _clean(array, np.float64)
    except OverflowError:
        raise ValueError(f"{name} holds a number too large for float64. Scale them down.") from None


def check_item_limit(value: ArrayLike, name: str) -> None:
    """Refuse too many items before anything is allocated for them."""
    count = len(value) if isinstance(value, range) else math.prod(getattr(value, "shape", ()))
    if count > MAX_ITEMS:
        raise ValueError(f"{name} has {count} items; at most {MAX_ITEMS} are supported.")


def first_of(bad: np.ndarray, array: np.ndarray, name: str) -> tuple[str, Any]:
    """Return `name[position]` and the value there, for the first position where `bad` is true."""
    position = np.unravel_index(np.argmax(bad), bad.shape)
    label = f"{name}[{', '.join(map(str, position))}]" if position else name
    return label, array[position]


def describe_index(label: str, index: int, name: str, limit: int, low: int = 0) -> IndexError:
    allowed = f"{name} must be from {low} to {limit - 1}" if limit > low else "there are no items"
    return IndexError(f"{label} is {index}; {allowed}.")


def describe_value(label: str, value: float, bounds: Bounds) -> ValueError:
    if math.isnan(value):
        rule = "must be numbers. Look for what made a NaN."
    elif value < bounds.low:
        rule = "must be non-negative." + (" Pass abs(td_error)." if bounds.name.startswith("prior") else "")
    elif bounds.name == "prefix_sums":
        rule = f"must be at most the total, {bounds.high}."
    elif math.isinf(value):
        rule = "must be finite. Clip them."
    else:
        rule = f"must be at most {bounds.high:.3g}, or their sum could overflow. Scale them down."
    return ValueError(f"{label} is {value}; {bounds.name} {rule}")


def index_error(indices: Any, name: str, limit: int, low: int = 0) -> IndexError:
    """Return the error for indices that a kernel refused."""
    array = to_numpy(indices)
    return describe_index(*first_of((array < low) | (array >= limit), array, name), name, limit, low)


def value_error(values: Any, bounds: Bounds) -> ValueError:
    """Return the error for values that a kernel refused."""
    array = to_numpy(values)
    good = (array >= bounds.low) & (array <= bounds.high)
    return describe_value(*first_of(~good, array, bounds.name), bounds)


def check_indices(indices: np.ndarray, name: str, limit: int, low: int = 0) -> None:
    if indices.size and not (indices.min() >= low and indices.max() < limit):
        raise index_error(indices, name, limit, low)


def check_values(values: np.ndarray, bounds: Bounds) -> None:
    if values.size and not (values.min() >= bounds.low and values.max() <= bounds.high):
        raise value_error(values, bounds)


def no_mass_error() -> ValueError:
    return ValueError(
        "There is nothing to draw: every weight is 0, or no item has been added. Add one first."
    )
