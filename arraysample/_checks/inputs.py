"""Users' arrays as clean host arrays, and the errors that say what is wrong with one."""

from __future__ import annotations

import importlib.util
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays import arrow
from .._arrays.dtypes import is_numeric
from .._arrays.frameworks import ArrayLike, find_ops
from .._arrays.host import PYTHON_NUMBERS, check_unmasked, from_numbers, to_numpy
from .._arrays.native import without_small_floats
from .._arrays.ops import NUMPY
from .._nesting.containers import check_depth, frame_columns, is_from, is_pandas, step
from .arguments import MAX_ITEMS, shown

LARGEST = sys.float_info.max

_NUMBERS = PYTHON_NUMBERS | set(np.sctypeDict.values())


class Bounds(NamedTuple):
    """An argument's name and the values that it may hold. NaN is never one of them."""

    name: str
    low: float
    high: float
    if_negative: str = ""  # The remedy that a message adds for a negative value.
    high_is: str = ""  # What a message calls `high`, unless it only keeps sums from overflowing.


# Each use sets its own `high`.
PRIORITIES = Bounds("priorities", 0.0, math.inf, if_negative=" Pass abs(td_error).")
PREFIX_SUMS = Bounds("prefix_sums", 0.0, math.inf, high_is="the total")


def weight_bounds(name: str, capacity: int) -> Bounds:
    """Weights within these cannot overflow a sum."""
    return Bounds(name, 0.0, LARGEST / (2 * capacity))


def host_array(value: ArrayLike, name: str, depth: int = 0) -> np.ndarray:
    """Return an array, a number, or nested lists of either, as NumPy. It may alias `value`.

    Anything else comes back as objects, for the caller to refuse.
    """
    if type(value) is np.ndarray:
        return value
    if ops := find_ops(value):
        if ops is NUMPY:
            check_unmasked(value, name)
        return ops.to_numpy(value)
    if type(value) in _NUMBERS:
        return from_numbers([value], {int}).reshape(()) if type(value) is int else np.asarray(value)
    if isinstance(value, range):
        check_item_limit(value, name)
    if isinstance(value, (list, tuple, range)):
        return _from_list(value, name, depth + 1)
    if isinstance(value, Mapping):  # NumPy would read the keys of one that is no dict.
        return np.fromiter([value], object).reshape(())
    if arrow.is_arrow(value):
        return np.asarray(arrow.read(value, name))
    if is_pandas(value, "Series", "Index") or is_from("pandas.api.extensions", value, "ExtensionArray"):
        return _from_series(value, name)
    if columns := frame_columns(value):
        return _from_frame(value, [host_array(one, name + step({}, label)) for label, one in columns], name)
    if columns is None and hasattr(value, "__arrow_c_stream__") and importlib.util.find_spec("pyarrow"):
        pyarrow = importlib.import_module("pyarrow")  # For polars and its like, which NumPy reads no better.
        return host_array(
            (pyarrow.table if hasattr(value, "columns") else pyarrow.chunked_array)(value), name
        )
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is a {type(value).__name__} that is no array: {error}") from None


def _from_list(members: Sequence[Any], name: str, depth: int) -> np.ndarray:
    check_depth(depth, name)
    types = set(map(type, members))
    if types <= PYTHON_NUMBERS:
        array = from_numbers(members, types)
        if int not in types:
            return array
    else:
        if not types <= _NUMBERS:
            # One by one, since NumPy would drop a mask, and cannot read gradients or GPU memory.
            members = [host_array(member, name, depth) for member in members]
        try:
            array = np.asarray(members)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from None
        if array.dtype == object:  # Among objects NumPy leaves a 0-d array as it is.
            return np.frompyfunc(lambda one: one[()] if type(one) is np.ndarray else one, 1, 1)(array)
    if not _may_be_rounded(array):
        return array
    exact = np.array([member.tolist() if hasattr(member, "tolist") else member for member in members], object)
    if all(isinstance(number, int) and 0 <= number < 2**64 for number in exact.flat):
        return exact.astype(np.uint64)
    return exact if _rounded(exact).any() else array


def _from_series(series: Any, name: str) -> np.ndarray:
    if is_pandas(series.dtype, "ArrowDtype"):
        return arrow.read(getattr(series, "array", series).__arrow_array__(), name)
    # In NumPy's own numbers and dates, NaN and NaT are values.
    has_nulls = series.dtype == object or not isinstance(series.dtype, np.dtype)
    if has_nulls and (nulls := np.asarray(series.isna())).any():
        raise arrow.null_error(f"{name}[{nulls.argmax()}]")
    array = np.asarray(series)
    if array.dtype != object:
        return array
    array = _from_list(array.tolist(), name, 1)  # A column of arrays, lists or strings.
    _refuse_rounded(array, series, name)
    return array


def _from_frame(frame: Any, columns: list[np.ndarray], name: str) -> np.ndarray:
    plain = all(column.ndim == 1 and column.dtype.kind in "iuf" for column in columns)
    array = np.stack(columns, 1) if plain else np.asarray(frame)
    exact = np.stack(columns, 1, dtype=object) if _may_be_rounded(array) else array
    _refuse_rounded(exact, frame, name)
    return array


def _refuse_rounded(exact: np.ndarray, frame: object, name: str) -> None:
    if exact.dtype == object and (rounded := _rounded(exact)).any():
        label, number = first_of(rounded, exact, name)
        raise ValueError(
            f"{label} is {number}, which the {type(frame).__name__}'s one dtype would round. Pass a mapping "
            "of its parts, such as dict(frame)."
        )


def _may_be_rounded(array: np.ndarray) -> bool:
    """Integers beside a float, or on both sides of 2**63, are read as floats, which may round them."""
    return array.dtype == np.float64 and bool((abs(array) >= 2**53).any())


@partial(np.vectorize, otypes=[bool])
def _rounded(number: object) -> bool:
    return isinstance(number, int) and (abs(number) > LARGEST or float(number) != number)


def check_numbers(array: np.ndarray, name: str) -> None:
    """Name the first of an array of objects that is no number, if there is one."""
    if array.dtype != object:
        return
    strange = np.vectorize(lambda member: not hasattr(type(member), "__float__"), otypes=[bool])(array)
    if strange.any():
        label, member = first_of(strange, array, name)
        if hasattr(type(member), "toarray"):
            remedy = "Make it dense with toarray()."
        elif isinstance(member, Mapping):
            remedy = f"Pass list({label}.values()), or one of its values."
        elif isinstance(member, Iterable) and not isinstance(member, (str, bytes)):
            remedy = f"Pass list({label})."
        else:
            remedy = "Put a number in its place."
        found = "None" if member is None else f"of type {type(member).__name__}"
        raise TypeError(f"{label} is {found}, where numbers are needed. {remedy}")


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
    check_item_limit(value, name)
    array = host_array(value, name)
    if array.size == 0 and not find_ops(value):  # An empty list has no dtype of its own.
        return np.empty(array.shape, np.int64)
    if array.dtype == object and all(type(member) is int for member in array.flat):
        too_large = bool(array.size) and max(map(abs, array.flat)) >= 2**63
    else:
        check_numbers(array, name)
        check_integer_dtype(array.dtype, name)
        too_large = array.dtype.kind == "u" and array.itemsize == 8 and int(array.max(initial=0)) >= 2**63
    if too_large:
        raise IndexError(f"{name} holds {shown(max(array.flat, key=abs))}, which is too large for int64.")
    return _clean(array, np.int64)


def host_floats(value: ArrayLike, name: str) -> np.ndarray:
    check_item_limit(value, name)
    array = host_array(without_small_floats(value), name)
    if array.dtype != object:
        check_real_dtype(array.dtype, name)
    check_numbers(array, name)
    try:
        return _clean(array, np.float64)
    except OverflowError:
        label, number = first_of(np.asarray(abs(array) > LARGEST), array, name)
        raise ValueError(f"{label} is {number}, which is too large for float64. Scale them down.") from None


def vector(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}; pass a 1-D array.")
    return array


def integer_vector(value: ArrayLike, name: str) -> np.ndarray:
    """`host_integers` for lengths, sizes or offsets, where a huge number is a bad value and no bad index."""
    try:
        return vector(host_integers(arrow.unwrapped(value), name), name)
    except IndexError as error:
        raise ValueError(error) from None


def checked_offsets(value: ArrayLike, name: str, entries: int, remedy: str = "") -> np.ndarray:
    """Return the bounds of the rows of a CSR array that has this many entries."""
    offsets = integer_vector(value, name)
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != entries:
        found = f"run from {offsets[0]} to {offsets[-1]}" if len(offsets) else "are empty"
        raise ValueError(f"{name} {found}; they must run from 0 to the number of entries, {entries}.{remedy}")
    check_rising(offsets, name)
    return offsets


def check_item_limit(value: ArrayLike, name: str, most: int = MAX_ITEMS) -> None:
    """Refuse too many items before anything is allocated for them."""
    count = math.prod(getattr(value, "shape", ()))
    if isinstance(value, range):  # `len` overflows on a long one.
        count = -((value.start - value.stop) // value.step)
    if count > most:
        raise ValueError(f"{name} has {shown(count)} items; at most {most} are supported.")


def check_rows(value: ArrayLike, name: str) -> None:
    """Refuse too many rows before a loop over them."""
    check_item_limit(range(value.shape[0]) if getattr(value, "shape", ()) else value, name)


def first_of(bad: np.ndarray, array: np.ndarray, name: str) -> tuple[str, Any]:
    """Return `name[position]` and the value there, for the first position where `bad` is true."""
    position = np.unravel_index(np.argmax(bad), bad.shape)
    label = f"{name}[{', '.join(map(str, position))}]" if position else name
    return label, shown(array[position])


def describe_index(label: str, index: int, name: str, limit: int, low: int = 0) -> IndexError:
    allowed = f"{name} must be from {low} to {limit - 1}" if limit > low else "there are no items"
    return IndexError(f"{label} is {index}; {allowed}.")


def describe_value(label: str, value: float, bounds: Bounds) -> ValueError:
    if math.isnan(value):
        rule = "must be numbers. Look for what made a NaN."
    elif value < bounds.low:
        rule = f"must be non-negative.{bounds.if_negative}"
    elif bounds.high_is:
        rule = f"must be at most {bounds.high_is}, {bounds.high}."
    elif math.isinf(value):
        rule = "must be finite. Clip them."
    else:
        rule = f"must be at most {bounds.high:.3g}, or their sum could overflow. Scale them down."
    return ValueError(f"{label} is {value}; {bounds.name} {rule}")


def index_error(indices: ArrayLike, name: str, limit: int, low: int = 0) -> IndexError:
    """Return the error for indices that a kernel refused."""
    array = to_numpy(indices)
    return describe_index(*first_of((array < low) | (array >= limit), array, name), name, limit, low)


def value_error(values: ArrayLike, bounds: Bounds) -> ValueError:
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


def check_rising(offsets: np.ndarray, name: str, remedy: str = "") -> None:
    falls = np.append(False, offsets[1:] < offsets[:-1])
    if falls.any():
        label, value = first_of(falls, offsets, name)
        raise ValueError(f"{label} is {value}, less than the one before it; offsets must not fall.{remedy}")


def no_mass_error() -> ValueError:
    return ValueError(
        "There is nothing to draw: every weight is 0, or no item has been added. Add one first."
    )


def too_few_negatives(subject: str, left: int, needed: int) -> ValueError:
    remedy = "Draw fewer, or with replacement." if left else "Leave that row out."
    return ValueError(
        f"{subject} has too few items left: it needs {needed}, and has {left} of weight above 0 besides its "
        f"positives. {remedy}"
    )
