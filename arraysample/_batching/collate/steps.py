"""Find the time axis of each field of a batch of sequences, and collate it as `[T, B, ...]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._nesting import containers as _nested
from ..stacking import Origin, chain, is_leaf, rows_of, shape_of
from .columns import (
    columns_of,
    kind_of,
    kinds_of,
    member_origin,
    refuse_kinds,
    refuse_members,
    remedy_for,
)
from .fields import Collator


class StepWalk:
    """Walks the containers above the time axis, and leaves what lies below it to a `Collator`."""

    def __init__(self, collator: Collator) -> None:
        self._collator = collator
        self._first: tuple[int, Origin] | None = None

    def field(self, values: Sequence[Any], origin: Origin, depth: int = 0) -> Any:
        collator, first = self._collator, values[0]
        types = set(map(type, values))
        kinds = kinds_of(values, types)
        if kinds == {"leaf"}:
            self.count_steps(values, origin)
            return collator.stack(values, types, origin, axis=1)
        if not any(map(_has_fields, kinds)):
            return self.steps(values, origin, depth)
        if len(kinds) > 1:
            refuse_kinds(values, origin)
        _nested.check_depth(depth + 1, "items")
        parts = columns_of(values, types)
        if parts is None:
            refuse_members(values, origin)
        children = []
        for key, column in zip(*parts, strict=True):
            member = member_origin(origin, first, key)
            if key in collator.keep:
                column = [_steps_of(value, member, index, depth + 1) for index, value in enumerate(column)]
                children.append(collator.listed(self._time_major(column, member)))
            else:
                children.append(self.field(column, member, depth + 1))
        return collator.rebuild(values, parts[0], children)

    def steps(self, values: Sequence[Any], origin: Origin, depth: int) -> Any:
        """Collate values that each hold T steps, of which some are in a list."""
        width = len(values)
        step_origin = origin._replace(name=lambda index: f"{origin.name(index % width)}[{index // width}]")
        return self._collator.field(self._time_major(values, origin), step_origin, depth and depth + 1)

    def _time_major(self, values: Sequence[Any], origin: Origin) -> list[Any]:
        self._collator.grid = (self.count_steps(values, origin), len(values))
        return chain(zip(*map(rows_of, values), strict=True))

    def count_steps(self, values: Sequence[Any], origin: Origin) -> int:
        """Return T, after checking that every value so far holds that many steps."""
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
        return count


def _has_fields(kind: Any) -> bool:
    return kind == "mapping" or isinstance(kind, type)


def _length(value: Any, origin: Origin, index: int) -> int:
    if isinstance(value, (list, tuple)):
        return len(value)
    if is_leaf(value) and shape_of(value):
        return value.shape[0]
    remedy = remedy_for(value, "Repeat it for each step, or collate it apart.")
    raise ValueError(
        f"{origin.name(index)} is one {type(value).__name__}, not a list or an array of steps. {remedy}"
    )


def _steps_of(value: Any, origin: Origin, index: int, depth: int) -> Sequence[Any]:
    """Return one item's kept field as a sequence of steps, turning fields of steps into steps of fields."""
    parts = _nested.members(value) if _has_fields(kind_of(value)) else None
    if parts is None:
        _length(value, origin, index)
        return rows_of(value)
    _nested.check_depth(depth + 1, "items")
    keys = parts[0]
    columns = [
        _steps_of(child, member_origin(origin, value, key), index, depth + 1)
        for key, child in zip(*parts, strict=True)
    ]
    if len(set(map(len, columns))) > 1:
        raise ValueError(
            f"The fields of {origin.name(index)} have {list(map(len, columns))} steps. Give them one length."
        )
    return [_nested.rebuild(value, keys, step) for step in zip(*columns, strict=True)]
