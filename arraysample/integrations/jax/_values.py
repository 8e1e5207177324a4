"""New values on their way into a kernel. A traced one meets the same cast rule as any other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.casts import surviving_range
from ..._arrays.dtypes import is_extension, same_size_integer
from ..._buffers.staging import columns_for
from ..._schema.fields import Field
from ..._schema.schema import Schema
from ._calls import Call
from ._inputs import floats_of
from ._program import CAST_FIELDS


def _lost(array: jax.Array, dtype: np.dtype) -> jax.Array | None:
    """Return where a cast would do more than round to a float, or None if it never does."""
    if array.dtype.kind == "c" and not np.can_cast(array.dtype, dtype):
        real, imaginary = _lost(array.real, dtype), _lost(array.imag, dtype)
        imaginary = imaginary if dtype.kind == "c" else array.imag != 0
        return imaginary if real is None else real | imaginary
    if not (bounds := surviving_range(array.dtype, dtype)):
        return None
    low, stop, whole = bounds
    if array.dtype.kind in "iu":
        own, number = np.iinfo(array.dtype), array.dtype.type
        least, most = max(math.ceil(low), own.min), min(math.ceil(stop) - 1, own.max)
        return (array < number(least)) | (array > number(most))
    wide = array.astype(np.float64 if array.dtype.itemsize == 8 else np.float32)
    if whole:
        return ~((wide >= low) & (wide < stop) & (wide == jnp.trunc(wide)))
    return jnp.isfinite(wide) & (abs(wide) >= stop)


def _cast(call: Call, field: Field, array: Any) -> Any:
    if array.dtype == field.dtype:
        return array
    if not isinstance(array, jax.core.Tracer) or not array.size:
        return field.cast(np.asarray(array)) if array.size else np.empty(0, field.dtype)
    if is_extension(field.dtype) and field.dtype.itemsize == 1:  # Most of these have no infinity.
        raise TypeError(f"{field.name} is a traced {array.dtype}. Cast it to {field.dtype} with astype.")
    flat = array.ravel()
    if (lost := _lost(flat, field.dtype)) is not None:
        first = lost.argmax().astype(np.int32)
        place, value = jnp.where(lost.any(), first, -1)[None], floats_of(flat[first].real, field.name).flat
        call.run("expect", place, -1, value, CAST_FIELDS.setdefault(field, len(CAST_FIELDS)))
    return (flat if field.dtype.kind == "c" else flat.real).astype(field.dtype)


def as_copied(field: Field) -> Field:
    """Return a field as the kernels copy it. XLA can describe only NumPy's own dtypes to CuPy."""
    if is_extension(field.dtype):
        return field._replace(dtype=np.dtype(same_size_integer(field.dtype)))
    return field


def staged(call: Call, schema: Schema, fields: Sequence[Field], arrays: Sequence[Any]) -> tuple[Any, Any]:
    """Return the kernels' `source` and `columns` for an array of each field. Empty fields are left out."""
    pairs = [(field, array) for field, array in zip(fields, arrays, strict=True) if field.size]
    flats = [_cast(call, field, array).ravel().view(as_copied(field).dtype) for field, array in pairs]
    fields = [field for field, _ in pairs]
    # XLA may round one expression differently in two places, such as a `final` and the next step.
    return call.columns(fields, [column._replace(loose=1) for column in columns_for(schema, fields)], flats)
