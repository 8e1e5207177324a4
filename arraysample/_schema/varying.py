"""Values whose size varies, as bytes: text, ragged arrays and compressed ones."""

from __future__ import annotations

import functools
import itertools
import math
from types import ModuleType
from typing import Any

import numpy as np

from .._arrays.dtypes import as_dtype
from .._batching.sequences import Padded
from .._checks.inputs import check_numbers, check_rows, host_array
from .._nesting.containers import is_pandas, members
from .._nesting.structure import is_number_list
from .fields import Leading

_TEXT_ERRORS = "surrogatepass"  # So that every str comes back as it was.


@functools.cache
def codec() -> ModuleType:
    try:
        import lz4.block
    except ImportError as error:
        raise ImportError('compress= needs lz4. Run `pip install "arraysample[compress]"`.') from error
    return lz4.block


def damaged(name: str) -> ValueError:
    return ValueError(f"A stored value of {name} is damaged. Write over it, or remove its slot.")


def text_form(value: Any, axes: int) -> str | None:
    """Return "str" or "bytes" for Python's text behind this many axes. NumPy's strings are arrays."""
    if axes:
        if hasattr(value, "to_pylist") and not hasattr(value, "columns"):
            value = value[:1].to_pylist()
        elif is_pandas(value, "Series"):
            value = value.head(1).tolist()
        elif isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
            value = value[:1].tolist()
        return text_form(value[0], axes - 1) if isinstance(value, (list, tuple)) and value else None
    if isinstance(value, np.generic):
        return None
    return "str" if isinstance(value, str) else "bytes" if isinstance(value, bytes) else None


def text_to_bytes(value: Any, form: str, label: str) -> bytes:
    if form == "str" and isinstance(value, str):
        return str.encode(value, "utf-8", _TEXT_ERRORS)
    if form == "bytes" and isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType":
        raise ValueError(f"{label} is null. Fill it in, with an empty text for one.")
    raise ValueError(f"{label} is of type {type(value).__name__}, but the first item had a {form} there.")


def text_from_bytes(stored: memoryview | bytes, form: str) -> str | bytes:
    return str(stored, "utf-8", _TEXT_ERRORS) if form == "str" else bytes(stored)


def is_ragged_value(value: Any, is_batch: bool) -> bool:
    """Whether a container under a name in `ragged` is one field, and no set of them."""
    if type(value) is tuple and is_batch:
        return all(members(member) is None or is_number_list(member, 0) for member in value)
    if type(value) is tuple:
        return all(isinstance(member, (int, float, np.generic)) for member in value)
    return isinstance(value, (list, Padded))


def _on_host(padded: Padded, name: str) -> Padded:
    data, mask = host_array(padded.data, f"{name}.data"), host_array(padded.mask, f"{name}.mask")
    if mask.ndim == 0 or data.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"{name} has data of shape {data.shape}, which does not begin with its mask's, {mask.shape}."
        )
    if mask.dtype != bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name}.mask has other values than true and false.")
    return Padded(data, mask.astype(bool, copy=False))


def _along_first_axis(values: Any, name: str) -> list[Any]:
    if isinstance(values, Padded):
        data, mask = _on_host(values, name)
        if mask.ndim > 1:
            return list(map(Padded, data, mask))
    elif isinstance(values, (list, tuple)):
        return list(values)
    elif hasattr(values, "to_pylist"):  # Arrow's lists and text.
        return values.to_pylist()
    elif getattr(values, "is_nested", False):  # torch's jagged tensors.
        return list(values.unbind())
    elif hasattr(values, "iloc"):
        return values.tolist()
    elif not isinstance(values, (str, bytes)) and (array := host_array(values, name)).ndim:
        check_rows(array, name)
        return list(array)
    raise ValueError(f"{name} is a single value where a batch is needed. Pass a list with a value for each.")


def unnest(leaf: Any, leading: Leading, name: str) -> np.ndarray:
    """Return the values behind a leaf's leading axes, as an array of objects."""
    values, shape = [leaf], []
    for wanted in leading:
        lists = [_along_first_axis(value, name) for value in values]
        lengths = sorted(set(map(len, lists))) or [wanted or 0]
        if len(lengths) > 1:
            raise ValueError(
                f"{name} has lists of {lengths[0]} and of {lengths[1]} values along a leading axis."
            )
        values = list(itertools.chain.from_iterable(lists))
        shape += lengths
    return np.fromiter(values, object, len(values)).reshape(shape)


def ragged_array(value: Any, label: str) -> np.ndarray:
    if isinstance(value, Padded):
        data, mask = _on_host(value, label)
        if mask.ndim > 1:
            raise ValueError(f"{label} has a mask of shape {mask.shape}, where one value is needed.")
        return data[mask]
    array = host_array(value, label)
    if array.ndim == 0:
        found = (
            "one number" if members(value) is None and array.dtype.kind in "biufc" else type(value).__name__
        )
        raise ValueError(f"{label} is {found}; a ragged value is an array or a list, of any length.")
    return array


def ragged_rows(values: np.ndarray, dtype: np.dtype | None, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape of one row of a ragged field, and its dtype, in which a value with none has no say."""
    arrays = [ragged_array(value, name) for value in values.flat]
    filled = [array for array in arrays if len(array)]
    if dtype is None and arrays and not filled:
        raise ValueError(
            f"{name} has no rows, so its dtype is unknown. Begin with a value that has some, or name the "
            "field in dtypes=."
        )
    shape = (filled or arrays)[0].shape[1:] if arrays else ()
    if math.prod(shape) == 0:
        raise ValueError(f"{name} has rows of shape {shape}, which hold nothing.")
    for array in filled:
        check_numbers(array, name)
    if dtype is None:
        dtype = as_dtype(np.result_type(*{array.dtype for array in filled} or {np.dtype(float)}))
    return shape, dtype
