"""Checking new values against the fields that they are for."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import is_numeric
from .._arrays.ops import JAX
from .._checks.callers import users_level
from .._checks.inputs import check_numbers
from .._devices.backend import Backend, Raw
from .._devices.fields import Field, Leading, New, cast_on_host
from .._nesting.containers import members
from .tables import check_table

# What JAX can hold of the wide integers without x64.
_NARROWED = {np.dtype(np.int64): (-(2**31), 2**31), np.dtype(np.uint64): (0, 2**32)}
_FEW = 64  # Up to this many values, Python finds the least and the largest faster than NumPy.


class Intake:
    """Takes one leaf for each of `fields`. Call it outside the lock, since a leaf can run user code."""

    def __init__(self, backend: Backend, fields: Sequence[Field], width: int) -> None:
        self._backend, self._fields = backend, fields
        self._stager = backend.stager(fields, width)
        for_jax = backend.framework == JAX.name
        self._wide = [
            (number, *_NARROWED[field.dtype])
            for number, field in enumerate(fields)
            if for_jax and field.dtype in _NARROWED
        ]
        self.quick = self._quick_for_jax if self._wide else self._stager.quick

    def _quick_for_jax(self, leaves: Sequence[Any], leading: Leading) -> New | None:
        new = self._stager.quick(leaves, leading)
        return new if new and self._too_wide(leaves) is None else None

    def _too_wide(self, leaves: Sequence[Any]) -> Field | None:
        """Return a field with an integer that JAX cannot hold. To look at one on a GPU would mean a wait."""
        for number, low, stop in self._wide:
            least = most = leaf = leaves[number]
            if type(leaf) is not int:
                if (
                    not isinstance(leaf, (np.ndarray, np.integer))
                    or not leaf.size
                    or leaf.dtype.kind not in "iuf"
                ):
                    continue
                values = (
                    leaf.ravel().tolist() if leaf.size <= _FEW else [leaf.min().item(), leaf.max().item()]
                )
                least, most = min(values), max(values)
            if (least < low or most >= stop) and JAX.narrows(self._fields[number].dtype.name):
                return self._fields[number]
        return None

    def take(self, leaves: Sequence[Any], leading: Leading) -> New:
        """Check and stage leaves. A caller in a hurry tries `quick` first."""
        arrays, count = self.conform(leaves, leading)
        new = self._stager.stage(leaves, arrays, leading, count)
        self.warn_if_too_wide(arrays)
        return new

    def warn_if_too_wide(self, arrays: Sequence[Raw]) -> None:
        if field := self._too_wide(arrays):
            # Without the value, so that Python shows it once for a field.
            warnings.warn(
                f"{field.name} has an integer that needs more than 32 bits, the most that JAX has without "
                "x64, so every sample that draws it will fail. Store smaller numbers, or call "
                'jax.config.update("jax_enable_x64", True).',
                RuntimeWarning,
                stacklevel=users_level(),
            )

    def conform(self, leaves: Sequence[Any], leading: Leading) -> tuple[list[Raw], int]:
        """Return the leaves as arrays of the right shapes, and how many items they hold."""
        arrays: list[Raw] = []
        axes = tuple(length or 0 for length in leading)
        for field, leaf in zip(self._fields, leaves, strict=True):
            if not isinstance(leaf, (np.ndarray, list, tuple)) and members(leaf):
                raise ValueError(
                    f"{field.name} is a {type(leaf).__name__}, but the first item had an array there."
                )
            if field.labels:
                check_table(field, leaf)
            array = self._backend.data(leaf, field.name)
            if array.dtype.kind == "O" and is_numeric(field.dtype):
                try:
                    check_numbers(array, field.name)
                except TypeError as error:  # Whatever a field cannot take is a ValueError.
                    raise ValueError(str(error)) from None
            if None in leading and not arrays:
                if array.ndim == 0:
                    raise ValueError(f"{field.name} is one number; every field needs a leading batch axis.")
                axes = (array.shape[0], *axes[1:])
            if field.name == "done" and array.shape == (*axes, 1):
                array = array[..., 0]
            if array.shape != axes + field.shape:
                raise _shape_error(field, array.shape, axes)
            arrays.append(array)
        return arrays, math.prod(axes)


def _shape_error(field: Field, shape: tuple[int, ...], axes: tuple[int, ...]) -> ValueError:
    if field.name == "done":
        return ValueError(f"done has shape {shape}; pass one flag for each environment, shape {axes}.")
    why = f"{' × '.join(map(str, axes))} rows of the first item's shape" if axes else "as in the first item"
    return ValueError(f"{field.name} has shape {shape}; it must be {axes + field.shape}, {why}.")


def refuse_cast(*staged: New) -> None:
    """Raise the error for values that a kernel would not cast."""
    for *_, fields, leaves in staged:
        for field, leaf in zip(fields, leaves, strict=False):
            if isinstance(leaf, np.ndarray):
                cast_on_host(field, leaf)
    raise ValueError("An array changed while it was being stored. Pass a copy of it.")
