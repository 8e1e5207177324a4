"""Checking new values against the fields that they are for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._devices.backend import Backend, Raw
from .._devices.fields import Field, Leading, New, cast_on_host
from .._nesting.containers import members


class Intake:
    """Takes one leaf for each of `fields`. Call it outside the lock, since a leaf can run user code."""

    def __init__(self, backend: Backend, fields: Sequence[Field], width: int) -> None:
        self._backend, self._fields = backend, fields
        self._stager = backend.stager(fields, width)
        self.quick = self._stager.quick

    def take(self, leaves: Sequence[Any], leading: Leading) -> New:
        """Check and stage leaves. A caller in a hurry tries `quick` first."""
        arrays, count = self.conform(leaves, leading)
        return self._stager.stage(leaves, arrays, leading, count)

    def conform(self, leaves: Sequence[Any], leading: Leading) -> tuple[list[Raw], int]:
        """Return the leaves as arrays of the right shapes, and how many items they hold."""
        arrays: list[Raw] = []
        axes = tuple(length or 0 for length in leading)
        for field, leaf in zip(self._fields, leaves, strict=True):
            if not isinstance(leaf, (np.ndarray, list, tuple)) and members(leaf):
                raise ValueError(
                    f"{field.name} is a {type(leaf).__name__}, but the first item had an array there."
                )
            array = self._backend.data(leaf, field.name)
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
