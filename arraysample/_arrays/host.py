"""Host memory: allocating it, and reading arrays and Python's numbers into it."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .dtypes import DType, is_numeric
from .frameworks import ArrayLike, Framework, ops_for, ops_of
from .ops import NUMPY
from .ops.base import ALIGNMENT

PYTHON_NUMBERS = frozenset({bool, int, float, complex})
_CHUNK_BYTES = 1 << 22


def aligned_empty(
    shape: int | tuple[int, ...], dtype: DType = np.float64, allocate: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    count = shape if isinstance(shape, int) else math.prod(shape)
    memory = allocate(count * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # Faster than `ctypes.data`.
    return np.ndarray(shape, dtype, memory, -address % ALIGNMENT)


def chunks(array: ArrayLike) -> Iterator[slice]:
    """Cut an array's first axis into pieces of a few megabytes, so that copying it needs no more."""
    step = max(1, _CHUNK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    return (slice(start, start + step) for start in range(0, array.shape[0], step))


def check_unmasked(value: object, name: str) -> None:
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise TypeError(f"{name} has masked entries, which would be read as data. Use its filled() method.")


def check_holds(dtype: np.dtype, framework: Framework) -> None:
    if (not is_numeric(dtype) or dtype.char in "gG") and ops_for(framework) is not NUMPY:
        raise TypeError(f'Only NumPy has arrays of dtype {dtype}. Encode them, or pass framework="numpy".')


def to_numpy(value: ArrayLike) -> np.ndarray:
    """Return any array's values on the host. The result may alias `value`, and may be read-only."""
    return ops_of(value).to_numpy(value)


def from_numbers(values: Sequence[complex], types: set[type]) -> np.ndarray:
    """Return a flat list of `PYTHON_NUMBERS`, whose set of `types` is given, as an array.

    Integers beside a float are rounded to floats. Those that no dtype has the range for stay objects.
    """
    if int in types and types <= {bool, int}:
        # `struct` is faster than `np.array`, which would also round 2**63 to a float beside a smaller int.
        for code, integer in (("q", np.int64), ("Q", np.uint64)):
            result = np.empty(len(values), integer)
            try:
                struct.Struct(f"{len(values)}{code}").pack_into(result.data, 0, *values)
            except struct.error:
                continue
            return result
        return np.array(values, object)
    try:
        dtype = complex if complex in types else bool if types == {bool} else float
        return np.fromiter(values, dtype, len(values))
    except OverflowError:
        return np.array(values, object)
