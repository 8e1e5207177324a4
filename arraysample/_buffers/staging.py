"""New values on their way in. Call it outside the lock, since reading a leaf can run a user's code."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._devices.backend import Backend
from .._devices.cpu import CpuBackend
from .._schema.conform import check_fits_jax, conform, is_wide
from .._schema.fields import DONE, Field, Leading
from .._schema.schema import Schema
from ..kernels.shared.columns import COLUMN_WORDS, Column
from .host_stager import HostStager
from .staged import Staged

_MOST_INTAKES = 64  # They are kept by choice of fields, and a program uses a few.


def columns_for(schema: Schema, fields: Sequence[Field]) -> list[Column]:
    """A field that is listed a second time is its value in `final`."""
    last = {field.number: place for place, field in enumerate(fields)}
    return [
        schema.column_of(field)._replace(after=(last[field.number] - place) * COLUMN_WORDS)
        for place, field in enumerate(fields)
    ]


def step_fields(schema: Schema, final: Sequence[Any]) -> list[Field]:
    """Return the fields of all that comes with a step, given the names in its `final`."""
    after = [field._replace(stride=0) for field in schema.fields_in(final, "final")]
    return [*schema.fields, *after, DONE]


def _stager_for(backend: Any, fields: Sequence[Field], columns: Sequence[Column]) -> Any:
    if isinstance(backend, CpuBackend):
        return HostStager(fields, columns)
    from .gpu_stager import GpuStager  # Late, as all of the GPU's code is.

    driver, cast_fields = backend.stager_parts
    return GpuStager(driver, cast_fields, fields, columns)


class Intake:
    """Takes one leaf for each of `fields`. A caller in a hurry tries `quick` before `take`."""

    def __init__(self, backend: Backend, schema: Schema, fields: Sequence[Field]) -> None:
        self._read, self._fields, self._for_jax = backend.data, fields, backend.framework == "jax"
        self._stager = _stager_for(backend, fields, columns_for(schema, fields))
        self._varies = any(field.varying for field in fields)
        # Whether `quick` can take leaves once they are read, since they have nothing else to check.
        self._is_plain = (isinstance(backend, CpuBackend) or backend.framework == "torch") and not any(
            field.varying or field.labels or field.dtype.kind in "SU" for field in fields
        )
        self._names = [field.name for field in fields]
        self._wide = [place for place, field in enumerate(fields) if self._for_jax and is_wide(field)]
        self.quick = self._checked_quick if self._wide or self._varies else self._stager.quick

    def _checked_quick(self, leaves: Sequence[Any], leading: Leading) -> Staged | None:
        new = None if self._varies else self._stager.quick(leaves, leading)
        for place in self._wide if new else ():
            check_fits_jax(self._fields[place], leaves[place])
        return new

    def take(self, leaves: Sequence[Any], leading: Leading) -> Staged:
        if self._is_plain and (new := self.quick(list(map(self._read, leaves, self._names)), leading)):
            self._stager.learn(leaves, leading, new.axes)
            return new
        arrays, axes = conform(self._fields, leaves, leading, self._read, self._for_jax)
        if self._varies:
            finish = partial(self._finish, leading, axes)
            return Staged(None, None, math.prod(axes), axes, self._fields, arrays, finish)
        self._stager.learn(leaves, leading, axes)
        return self._stager.stage(arrays, leading, axes)

    def _finish(self, leading: Leading, axes: tuple[int, ...], arrays: Sequence[np.ndarray]) -> Staged:
        return self._stager.quick(arrays, leading) or self._stager.stage(arrays, leading, axes)


class Intakes:
    """A schema's intakes on one backend: for `whole` items, and for each choice of top-level fields."""

    def __init__(self, backend: Backend, schema: Schema) -> None:
        schema.check_held(backend.framework or ("numpy" if backend.device == "cpu" else "cupy"))
        if not isinstance(backend, CpuBackend):
            schema.refuse_varying("storage on a GPU", 'Pass storage_device="cpu".')
        self._backend, self.schema = backend, schema
        self.whole = Intake(backend, schema, schema.fields)
        self._others: dict[tuple[Any, ...], Intake] = {}

    def _new(self, key: tuple[Any, ...], fields: Sequence[Field]) -> Intake:
        if len(self._others) >= _MOST_INTAKES:
            self._others = {}
        return self._others.setdefault(key, Intake(self._backend, self.schema, fields))

    def of_steps(self, final: Iterable[Any]) -> Intake:
        key = "final", *final
        return self._others.get(key) or self._new(key, step_fields(self.schema, key[1:]))

    def stage_values(self, values: Mapping[Any, Any], leading: Leading) -> Staged:
        """Stage the argument of `write`."""
        key = "values", *values
        intake = self._others.get(key) or self._new(key, self.schema.fields_in(key[1:], "values"))
        leaves = self.schema.leaves_in(values, "values")
        return intake.quick(leaves, leading) or intake.take(leaves, leading)
