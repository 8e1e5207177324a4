"""Walk the structure that a batch's items share, once, with all the items' values for each field."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._arrays.dtypes import is_numeric
from ..._arrays.frameworks import Array
from ..._arrays.native import place, reshape, spread
from ..._nesting import containers as _nested
from ..sequences import Padded
from ..stacking import Origin, concatenate, is_leaf, lengths_of, shape_of, stack_leaves
from .alike import stack_alike
from .columns import PerItem, columns_of, described, kinds_of, member_origin, refuse_kinds, refuse_members
from .names import look_up, names_of
from .output import Output, cast_exactly
from .padding import Padding


@dataclass(slots=True)
class Collator:
    """The options of one call, and the walk that applies them."""

    output: Output
    keep: frozenset[Hashable] = frozenset()
    keep_ragged: bool = False
    pad: Mapping[Hashable, complex] | None = None  # Each padded field's value.
    padding: Padding = Padding()  # noqa: RUF009  It is immutable.
    dtypes: Mapping[Hashable, np.dtype] | None = None
    grid: tuple[int, int] | None = None  # (T, B) while the values are time steps, which come in that order.

    def field(self, values: Sequence[Any], origin: Origin, depth: int = 0) -> Any:
        if not self.output.in_worker and (array := stack_alike(values)) is not None:
            return self.finish(array, values)
        return self._field(values, origin, depth, None)

    def _field(self, values: Sequence[Any], origin: Origin, depth: int, dtype: np.dtype | None) -> Any:
        types = set(map(type, values))
        kinds = kinds_of(values, types)
        if len(kinds) > 1 or None in kinds:
            if self.keep_ragged and ("none" in kinds or None not in kinds):
                return self.listed(values)
            refuse_kinds(values, origin)
        (kind,) = kinds
        if kind == "text" and dtype is not None:
            raise TypeError(f"{origin.name(0)} is text, which cannot become {dtype}. Take it out of dtypes=.")
        if kind in ("none", "text", "listed"):
            return self.listed(values)
        if kind != "leaf":
            parts = columns_of(values, types)
            if parts is None:
                return self.unlike(values, origin)
            return self._container(values, *parts, origin, depth, dtype)
        if self.keep_ragged and len(set(map(shape_of, values))) > 1:
            return self.listed(values)
        if dtype is None:
            return self.stack(values, types, origin)
        return self.finish(cast_exactly(stack_leaves(values, types, origin), dtype, origin), values)

    def _container(
        self,
        values: Sequence[Any],
        keys: Sequence[Hashable],
        columns: list[Sequence[Any]],
        origin: Origin,
        depth: int,
        outer_dtype: np.dtype | None,
    ) -> Any:
        _nested.check_depth(depth + 1, "items")
        first, keep, pad, dtypes = values[0], self.keep, self.pad, self.dtypes
        children: list[Any] = []
        for position, (key, column) in enumerate(zip(keys, columns, strict=True)):
            names = names_of(first, key, position, depth) if keep or pad or dtypes else ()
            dtype = look_up(dtypes, names, outer_dtype) if dtypes else None
            if keep and not keep.isdisjoint(names):
                children.append(self.listed(column))
            elif pad and not pad.keys().isdisjoint(names):
                children.append(
                    self.padded(column, member_origin(origin, first, key), look_up(pad, names, 0), dtype)
                )
            elif dtype is None and not self.output.in_worker and (array := stack_alike(column)) is not None:
                children.append(self.finish(array, column))
            else:
                children.append(self._field(column, member_origin(origin, first, key), depth + 1, dtype))
        try:
            return self.rebuild(values, keys, children)
        except TypeError as error:
            raise TypeError(
                f"{origin.name(0)} is {described(first)}, which cannot hold arrays. {origin.type_remedy}"
            ) from error

    def stack(self, values: Sequence[Any], types: set[type], origin: Origin, axis: int = 0) -> Array:
        array = stack_leaves(values, types, origin, axis, self.output.shares(values[0]))
        return self.finish(array, values, axis)

    def finish(self, array: Array, values: Sequence[Any], axis: int = 0) -> Array:
        """Deliver the `array` that `values` were stacked into along `axis`."""
        if self.grid and axis == 0:
            array = reshape(array, (*self.grid, *array.shape[1:]))
        return self.output.deliver(array)

    def rebuild(self, containers: Sequence[Any], keys: Sequence[Hashable], children: Sequence[Any]) -> Any:
        first = containers[0]
        # The attributes of a mapping that is no dict describe its contents, so they never carry over.
        own = isinstance(first, dict) or not isinstance(first, Mapping)
        return _nested.rebuild(first, keys, children, containers if own else ())

    def unlike(self, containers: Sequence[Any], origin: Origin) -> PerItem:
        """Handle containers whose keys or lengths differ."""
        if not self.keep_ragged:
            refuse_members(containers, origin)
        return self.listed(containers)

    def listed(self, values: Sequence[Any]) -> PerItem:
        if self.grid is None:
            return PerItem(values)
        width = self.grid[1]
        return PerItem(tuple(values[start : start + width]) for start in range(0, len(values), width))

    def padded(
        self, values: Sequence[Any], origin: Origin, value: complex, dtype: np.dtype | None = None
    ) -> Padded | Array:
        origin = Origin(origin.name, "Only the first axis may differ.", origin.type_remedy)
        lengths = lengths_of(values, set(map(type, values)), origin, allow_none=True)
        mask = self.padding.mask(lengths, origin)
        rows = concatenate(values, origin, lengths)
        if isinstance(rows, np.ndarray) and not is_numeric(rows.dtype):
            raise TypeError(f"{origin.name(int(lengths.argmax()))} holds strings. {origin.type_remedy}")
        if dtype is not None:
            rows = cast_exactly(rows, dtype, origin.inside(lengths))
        elif isinstance(value, (float, np.floating)) and not lengths.any() and not any(map(is_leaf, values)):
            rows = rows.astype(np.float64)  # No item gives a dtype, so the padding does.
        name = f"The pad_value for {origin.name(0)}"
        data = self.output.deliver(spread(rows, mask, value, name, self.output.shares(rows)))
        return Padded(data, self.output.deliver(place(mask, rows))) if self.padding.masks else data
