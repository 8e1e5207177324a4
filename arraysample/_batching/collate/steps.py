"""Find the time axis of each field of a batch of sequences, and collate it as `[T, B, ...]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.arrow import is_arrow
from ..._nesting.containers import check_depth, members
from ..._nesting.origins import Origin
from ..stacking import chain, is_leaf, leaf_shape, rows_of
from .columns import Kind, PerItem, kind_of, kinds_of, part_of, remedy_for
from .fields import Collator


class StepWalk(Collator):
    """Walks the containers above the time axis, and leaves what lies below it to another `Collator`."""

    def __init__(self, below: Collator) -> None:
        super().__init__(below.output, below.keep)
        self._below, self.stacks_at_once = below, False
        self._first: tuple[int, Origin] | None = None

    def examine(self, values: Sequence[Any], origin: Origin, depth: int, dtype: np.dtype | None) -> Any:
        types = set(map(type, values))
        kinds = kinds_of(values, types)
        if any(map(_has_fields, kinds)) or (None in kinds and any(map(is_arrow, values))):
            return super().examine(values, origin, depth, dtype)
        self._count_steps(values, origin)
        if kinds == {"leaf"}:
            return self._below.stack(values, types, origin, axis=1)
        return self.steps(values, origin, depth)

    def kept(self, values: Sequence[Any], origin: Origin, depth: int) -> PerItem:
        values = [_steps_of(value, origin, index, depth) for index, value in enumerate(values)]
        self._count_steps(values, origin)
        return self._below.listed(_time_major(values))

    def steps(self, values: Sequence[Any], origin: Origin, depth: int) -> Any:
        """Collate values that each hold T steps, of which some are in a list."""
        width = len(values)
        step_origin = origin._replace(name=lambda index: f"{origin.name(index % width)}[{index // width}]")
        return self._below.field(_time_major(values), step_origin, depth and depth + 1)

    def _count_steps(self, values: Sequence[Any], origin: Origin) -> None:
        """Check that every value so far holds T steps, and tell the walk below."""
        for index, value in enumerate(values):
            count = _length(value, origin, index)
            self._first = self._first or (count, origin)
            if count != self._first[0]:
                raise ValueError(
                    f"{origin.name(index)} has {count} steps but {self._first[1].name(0)} has "
                    f"{self._first[0]}. Cut or pad the sequences to one length."
                )
        if count == 0:
            raise ValueError(f"{origin.name(0)} has no steps. Pass sequences of at least one step.")
        self._below.grid = (count, len(values))


def _time_major(values: Sequence[Any]) -> list[Any]:
    return chain(zip(*map(rows_of, values), strict=True))


def _has_fields(kind: Kind) -> bool:
    return kind == "mapping" or isinstance(kind, type)


def _length(value: Any, origin: Origin, index: int) -> int:
    if isinstance(value, (list, tuple)):
        return len(value)
    if is_leaf(value) and leaf_shape(value):
        return value.shape[0]
    remedy = remedy_for(value, "Repeat it for each step, or collate it apart.")
    raise ValueError(
        f"{origin.name(index)} is one {type(value).__name__}, not a list or an array of steps. {remedy}"
    )


def _steps_of(value: Any, origin: Origin, index: int, depth: int) -> Sequence[Any]:
    """Return one item's kept field as a sequence of steps, turning fields of steps into steps of fields."""
    parts = members(value) if _has_fields(kind_of(value)) else None
    if parts is None:
        _length(value, origin, index)
        return rows_of(value)
    check_depth(depth + 1, "items")
    columns = [
        _steps_of(child, origin.member(value, key), index, depth + 1)
        for key, child in zip(*parts, strict=True)
    ]
    if len(set(map(len, columns))) > 1:
        raise ValueError(
            f"The fields of {origin.name(index)} have {list(map(len, columns))} steps. Give them one length."
        )
    return [part_of(value, parts[0], step) for step in zip(*columns, strict=True)]
