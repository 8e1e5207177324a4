"""Row operations done in an array's own framework and on its device, so that gradients flow."""

from __future__ import annotations

import functools
import numbers

import numpy as np

from .casts import changed, overflowed
from .dtypes import DType, as_dtype, is_small_float, name_of, widened
from .frameworks import Array, ArrayLike, find_ops, ops_of
from .host import to_numpy
from .interop import hand_over
from .ops import DLPACK, NUMPY, TORCH, Ops
from .ops.base import per_sequence
from .segments import Segments
from .shared_memory import host_result


def place(host: np.ndarray, like: ArrayLike) -> Array:
    return ops_of(like).place(host, like)


def adopt(array: ArrayLike, like: Array) -> Array:
    """Like `place`, for a user's array: of any framework and layout, and checked for overflow."""
    ops = ops_of(like)
    if find_ops(array) is ops:
        return array
    with ops.on_device(like):
        return ops.move(hand_over(to_numpy(array), ops.name, ops.immutable or None), like)


def reshape(array: Array, shape: tuple[int, ...]) -> Array:
    return ops_of(array).reshape(array, shape)


def take(array: Array, index: np.ndarray, shared: bool = False) -> Array:
    return ops_of(array).take(array, index, shared)


def promotion_dtype(array: Array) -> np.dtype:
    """Return the array's dtype in NumPy's terms, with float32 for the small floats that NumPy lacks."""
    return widened(name_of(array.dtype))


def cast(array: Array, dtype: np.dtype) -> Array:
    return ops_of(array).cast(array, name_of(dtype))


def without_small_floats(value: ArrayLike) -> ArrayLike:
    """Return an array of bfloat16 or its kin as float32, which needs no ml_dtypes, and all else as it is."""
    ops = find_ops(value)
    small = ops is not None and is_small_float(ops.dtype_name(value))
    return cast(value, np.dtype(np.float32)) if small else value


def reduce_rows(rows: Array, segments: Segments, how: str) -> Array:
    """Return the "sum", "mean", "max" or "min" of each sequence's rows. An empty one gives finite values.

    Bools and integers are summed in 64 bits and averaged in float64, where the framework has those. Floats
    keep their dtype, and those of under 32 bits are added up in float32.
    """
    ops = ops_of(rows)
    if ops is DLPACK:
        return ops.place(reduce_rows(to_numpy(rows), segments, how), rows)
    work, final = _reduction_dtypes(rows.dtype, how)
    result = ops.reduce(ops.cast(rows, work) if work else rows, segments, "sum" if how == "mean" else how)
    if how == "mean":
        counts = per_sequence(np.maximum(segments.lengths, 1), rows).astype(name_of(result.dtype))
        with ops.on_device(rows):
            result = result / ops.place(counts, rows)
    if how == "sum" and work in ("int64", "uint64") and not ops.is_traced(result):
        _check_sums(rows, segments, result)
    return ops.cast(result, final) if final else result


def _check_sums(rows: Array, segments: Segments, sums: Array) -> None:
    """A sum that has wrapped around is at least 2**bits from the sum of the same rows as floats."""
    bits = 8 * as_dtype(sums.dtype).itemsize
    if 8 * as_dtype(rows.dtype).itemsize + 32 <= bits:  # There are too few rows for that.
        return
    rough, exact = NUMPY.reduce(to_numpy(rows).astype(float), segments, "sum"), to_numpy(sums)
    if len(wrapped := np.argwhere(abs(rough - exact) > 2.0 ** (bits - 1))):
        raise ValueError(
            f"Sequence {wrapped[0, 0]} adds up to {rough[tuple(wrapped[0])]:.4g}, which {exact.dtype} cannot "
            f"hold. Cast the rows to floats{', or enable x64 in JAX' if bits < 64 else ''}."
        )


def _reduction_dtypes(dtype: DType, how: str) -> tuple[str | None, str | None]:
    """Return what to cast the rows to and what to cast the result to, with None for no cast."""
    given, adds = name_of(dtype), how in ("sum", "mean")
    if is_small_float(given) or given == "float16":
        return "float32", given
    kind = as_dtype(dtype).kind
    if kind not in ("biufc" if adds else "biuf"):
        raise TypeError(f"rows has dtype {given}, which has no {how}. Pass real numbers.")
    if adds and kind in "biu":
        return "float64" if how == "mean" else "uint64" if given in ("uint32", "uint64") else "int64", None
    return ("uint8", given) if kind == "b" else (None, None)


def spread(rows: Array, mask: np.ndarray, value: ArrayLike, name: str, shared: bool = False) -> Array:
    """Return an array with `rows`, in order, where `mask` is True and `value` elsewhere."""
    ops = ops_of(rows)
    if ops is DLPACK:
        return place(spread(to_numpy(rows), mask, value, name), rows)
    filler = checked_filler(value, rows, name)
    shape = (*mask.shape, *rows.shape[1:])
    if ops is NUMPY:
        result, out = host_result(shape, rows.dtype, shared)
        out[...] = filler
        out[mask] = rows
        return result
    count = rows.shape[0]
    index = np.full(mask.shape, count)
    index[mask] = np.arange(count)
    last = ops.place(np.full((1, *rows.shape[1:]), filler), rows)
    last = last if last.dtype == rows.dtype else ops.cast(last, name_of(rows.dtype))
    return ops.reshape(ops.take(ops.join([rows, last], None), index.ravel(), shared), shape)


def checked_filler(value: ArrayLike, rows: Array, name: str) -> np.ndarray:
    """Return `value` as a read-only 0-d array, if the dtype of `rows` can hold it. Floats may round."""
    if find_ops(value) is not None and not tuple(value.shape):
        value = to_numpy(value)[()]
    if isinstance(rows, np.ndarray) and rows.dtype == object:
        return np.full((), value, object)
    if not isinstance(value, (numbers.Number, str, np.generic)):
        raise TypeError(f"{name} is {value!r}; it must be one number.")
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value
    filler = _filler(value, repr(value), rows.dtype, ops_of(rows))
    if filler is None:
        raise ValueError(f"{name} is {value!r}, which {rows.dtype} cannot hold. Pass a value that it can.")
    return filler


@functools.lru_cache(maxsize=64, typed=True)
def _filler(value: ArrayLike, spelling: str, dtype: DType, ops: Ops) -> np.ndarray | None:
    """The check takes longer than padding a small batch. `spelling` tells -0.0 from 0.0 in the cache."""
    name = name_of(dtype)
    in_torch = ops is TORCH and is_small_float(name)  # Only torch has these without ml_dtypes.
    given, held = np.array(value), widened(name) if in_torch else as_dtype(dtype)
    if held.kind in "mM" and given.dtype.kind == "i":
        given = given.astype(np.int64).view(held)
    if held.kind != "O" and changed(given, held):
        return None
    filler = (given if held.kind == "c" else given.real).astype(held)
    if in_torch and overflowed(filler, to_numpy(ops.cast(ops.cast(ops.share(filler), name), "float32"))):
        return None
    filler.flags.writeable = False
    return filler
