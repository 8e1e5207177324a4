"""Checking new values against the fields that they are for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays.casts import changed, surviving_range
from .._arrays.dtypes import is_numeric
from .._arrays.host import to_numpy
from .._arrays.ops import JAX
from .._checks.arguments import MAX_ITEMS
from .._checks.inputs import check_numbers, first_of
from .._nesting.containers import members
from .fields import DONE, Field, Leading
from .labels import check_labels
from .varying import codec, ragged_array, text_to_bytes, unnest

Read = Callable[[Any, str], Any]  # Turns a leaf, given with its name, into an array on any device.

_FEW = 64  # Up to this many values, Python finds the least and the largest faster than NumPy.
_NARROWED = {np.dtype(wide): np.dtype(narrow) for wide, narrow in ("qi", "QI", "df", "DF")}
_NARROW_RANGES = {wide: surviving_range(np.dtype(float), narrow) for wide, narrow in _NARROWED.items()}


def is_wide(field: Field) -> bool:
    """Whether JAX without x64 has only a narrower dtype."""
    return field.dtype in _NARROWED


def check_fits_jax(field: Field, leaf: Any) -> None:
    """Refuse a number or a host array for a wide field, if a batch could not hand it to JAX."""
    values = np.asarray(leaf)
    if values.dtype.kind in "biuf" and values.size:
        ends = values.ravel().tolist() if values.size <= _FEW else [values.min().item(), values.max().item()]
        low, stop, _ = _NARROW_RANGES[field.dtype] or (0, 0, 0)
        if low <= min(ends) and max(ends) < stop:
            return
    if JAX.narrows(field.dtype.name):
        lost = changed(field.cast(values), _NARROWED[field.dtype])
        if lost.any():
            label, value = first_of(lost, values, field.name)
            raise ValueError(
                f"{label} is {value}, which does not fit in {_NARROWED[field.dtype]}, the widest that JAX "
                'has without x64. Store smaller numbers, or call jax.config.update("jax_enable_x64", True).'
            )


def _check_ends(field: Field, leaf: Any) -> None:
    """NumPy's strings drop the zeros at their end."""
    if isinstance(leaf, (list, tuple)):
        for member in leaf:
            _check_ends(field, member)
    elif isinstance(leaf, (str, bytes)) and leaf[-1:] in ("\0", b"\0"):
        raise ValueError(
            f"{field.name} has {leaf!r}, whose last zero would not survive in the field's dtype, "
            f"{field.dtype}. A new buffer keeps str and bytes whole, unless dtypes= names their field."
        )


def _read(field: Field, leaf: Any, read: Read) -> Any:
    if not isinstance(leaf, (np.ndarray, list, tuple)) and members(leaf):
        raise ValueError(f"{field.name} is a {type(leaf).__name__}, but the first item had an array there.")
    if field.labels:
        check_labels(field, leaf)
    if field.dtype.kind in "SU":
        _check_ends(field, leaf)
    array = read(leaf, field.name)
    if array.dtype.kind == "O" and is_numeric(field.dtype):
        try:
            check_numbers(array, field.name)
        except TypeError as error:  # Whatever a field cannot take is a ValueError.
            raise ValueError(str(error)) from None
    return array


def _shape_error(field: Field, shape: tuple[int, ...], axes: tuple[int, ...]) -> ValueError:
    if field.number == DONE.number:
        return ValueError(f"done has shape {shape}; pass one flag for each environment, shape {axes}.")
    why = f"{' × '.join(map(str, axes))} rows of the first item's shape" if axes else "as in the first item"
    only_length = field.shape and len(shape) == len(axes + field.shape) and shape[: len(axes)] == axes
    hint = " For a first axis that varies, build a buffer with ragged=." if only_length else ""
    return ValueError(f"{field.name} has shape {shape}; it must be {axes + field.shape}, {why}.{hint}")


def conform(
    fields: Sequence[Field], leaves: Sequence[Any], leading: Leading, read: Read, for_jax: bool = False
) -> tuple[list[Any], tuple[int, ...]]:
    """Return the leaves as arrays of the right shapes, and the lengths of their leading axes.

    A field whose size varies gives an array of `bytes`. The others' values are still to be cast.
    """
    arrays: list[Any] = []
    axes = tuple(length or 0 for length in leading)
    for stored, leaf in zip(fields, leaves, strict=True):
        varying = stored.varying
        field = stored._replace(shape=varying.shape, dtype=varying.dtype) if varying else stored
        if varying and varying.form != "array":
            array, own_shape = unnest(leaf, leading, field.name), field._replace(shape=())
        else:
            array, own_shape = _read(field, leaf, read), field
        if None in leading and not arrays:
            if array.ndim == 0:
                raise ValueError(f"{field.name} is one number; every field needs a leading batch axis.")
            axes = (array.shape[0], *axes[1:])
        if math.prod(axes) > MAX_ITEMS:
            raise ValueError(f"{field.name} has {math.prod(axes)} items; a call takes at most {MAX_ITEMS}.")
        if field.number == DONE.number and array.shape == (*axes, 1):
            array = array[..., 0]
        if array.size == 0 and array.shape == axes[: array.ndim]:  # An empty list has no further axes.
            array = np.empty(axes + own_shape.shape, own_shape.dtype)
        if array.shape != axes + own_shape.shape:
            raise _shape_error(own_shape, array.shape, axes)
        if varying:
            array = _encoded(field, to_numpy(array), axes, for_jax)
        elif for_jax and is_wide(field) and isinstance(array, np.ndarray):
            check_fits_jax(field, array)
        arrays.append(array)
    return arrays, axes


def _encoded(field: Field, values: np.ndarray, axes: tuple[int, ...], for_jax: bool) -> np.ndarray:
    """`field` has the shape and dtype of its `varying`."""
    assert field.varying
    form, encoded = field.varying.form, np.empty(axes, object)
    for place in np.ndindex(axes):
        label = f"{field.name}[{', '.join(map(str, place))}]" if place else field.name
        if form in ("str", "bytes"):
            raw = text_to_bytes(values[place], form, label)
        else:
            array = ragged_array(values[place], label) if form == "ragged" else values[(*place, ...)]
            if form == "ragged" and array.shape[1:] != field.shape and array.shape != (0,):
                raise ValueError(f"{label} has shape {array.shape}; its rows must have {field.shape}.")
            raw = _array_to_bytes(field, array, label, for_jax)
        encoded[place] = codec().compress(raw) if raw and field.varying.compressed else raw
    return encoded


def _array_to_bytes(field: Field, rows: np.ndarray, label: str, for_jax: bool) -> bytes:
    if rows.dtype != field.dtype or for_jax:
        field = field._replace(name=label)
        rows = field.cast(rows)
        if for_jax and is_wide(field):
            check_fits_jax(field, rows)
    return rows.tobytes()
