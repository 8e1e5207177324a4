"""Walk the structure that a batch's items share, once, with all the items' values for each field."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._arrays.arrow import is_arrow, without_arrow
from ..._arrays.dtypes import is_numeric
from ..._arrays.frameworks import Array
from ..._arrays.native import place, reshape, spread
from ..._nesting.containers import check_depth, rebuild
from ..._nesting.origins import Origin
from ..sequences import Padded
from ..stacking import concatenate, is_leaf, leaf_shape, lengths_of, stack_leaves
from .alike import stack_alike
from .boxes import Boxes
from .columns import PerItem, Stacked, columns_of, described, kinds_of, refuse_kinds, refuse_members
from .names import names_of
from .output import Output, cast_exactly
from .padding import FIRST, Axes, Padding


class Collator:
    """The options of one call, and the walk that applies them."""

    pad: Mapping[Hashable, tuple[complex, Axes]] | None = None  # Each padded field's value and axes.
    padding = Padding()
    dtypes: Mapping[Hashable, np.dtype] | None = None
    grid: tuple[int, int] | None = None  # (T, B) while the values are time steps, which come in that order.

    def __init__(self, output: Output, keep: frozenset[Hashable], keep_ragged: bool = False) -> None:
        self.output, self.keep, self.keep_ragged = output, keep, keep_ragged
        self.stacks_at_once = not output.in_worker  # `stack_alike` builds nothing in shared memory.

    def field(self, values: Sequence[Any], origin: Origin, depth: int = 0) -> Any:
        if self.stacks_at_once and (array := stack_alike(values)) is not None:
            return self.finish(array, values)
        return self.examine(values, origin, depth, None)

    def examine(self, values: Sequence[Any], origin: Origin, depth: int, dtype: np.dtype | None) -> Any:
        """Collate a field that `stack_alike` cannot. `dtype` is the one that the field was given."""
        types = set(map(type, values))
        kinds = kinds_of(values, types)
        if None in kinds and any(map(is_arrow, values)):
            return self.examine(without_arrow(values, origin), origin, depth, dtype)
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
            return self._containers(values, types, origin, depth, dtype)
        if self.keep_ragged and len(set(map(leaf_shape, values))) > 1:
            return self.listed(values)
        if dtype is None:
            return self.stack(values, types, origin)
        return self.finish(cast_exactly(stack_leaves(values, types, origin), dtype, origin), values)

    def _containers(
        self, values: Sequence[Any], types: set[type], origin: Origin, depth: int, outer: np.dtype | None
    ) -> Any:
        check_depth(depth + 1, "items")
        if (columns := columns_of(values, types)) is None:
            return self.unlike(values, origin)
        first, keep, pad, dtypes = values[0], self.keep, self.pad, self.dtypes
        children: list[Any] = []
        for position, (key, column) in enumerate(columns.items()):
            names = names_of(first, key, position, depth) if keep or pad or dtypes else ()
            dtype = next((dtypes[name] for name in names if name in dtypes), outer) if dtypes else None
            if keep and not keep.isdisjoint(names):
                child: Any = self.kept(column, origin.member(first, key), depth + 1)
            elif pad and (fills := [pad[name] for name in names if name in pad]):
                child = self.padded(column, origin.member(first, key), *fills[0], dtype)
            elif dtype is None and self.stacks_at_once and (array := stack_alike(column)) is not None:
                child = self.finish(array, column)
            else:
                child = self.examine(column, origin.member(first, key), depth + 1, dtype)
            children.append(child)
        try:
            return self.rebuild(values, list(columns), children)
        except TypeError as error:
            problem = f"is {described(first)}, which cannot hold arrays"
            raise TypeError(f"{origin.name(0)} {problem}. {origin.type_remedy}") from error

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
        if type(first) is Padded and len(leaf_shape(children[1])) > 2:
            return Stacked(*children)
        # Comparing attributes is slow, and those of a mapping that is no dict only describe its contents.
        extras = hasattr(first, "__dict__") and vars(first).keys() - keys
        carry = extras and (isinstance(first, dict) or not isinstance(first, Mapping))
        return rebuild(first, keys, children, containers if carry else ())

    def kept(self, values: Sequence[Any], origin: Origin, depth: int) -> PerItem:
        return self.listed(values)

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
        self, values: Sequence[Any], origin: Origin, value: complex, axes: Axes, dtype: np.dtype | None
    ) -> Padded | Array:
        origin = Origin(origin.name, "Name the axes that differ in pad_axes=.", origin.type_remedy)
        if None in kinds_of(values, set(map(type, values))):
            values = without_arrow(values, origin)
        lengths = lengths_of(values, origin, allow_none=True)
        name = f"The pad_value for {origin.name(0)}"
        if axes == FIRST:
            mask = places = self.padding.mask(lengths, origin)
        else:
            boxes = Boxes(values, axes, self.padding, origin)
            if dtype is None and (data := boxes.copied(value, name)) is not None:
                return self._with_mask(data, boxes.mask, data)
            values, mask, places = boxes.rows(), boxes.mask, boxes.places
            lengths = lengths_of(values, origin, allow_none=True)
        rows = concatenate(values, origin, lengths)
        if isinstance(rows, np.ndarray) and not is_numeric(rows.dtype):
            raise TypeError(f"{origin.name(int(lengths.argmax()))} holds strings. {origin.type_remedy}")
        if dtype is not None:
            rows = cast_exactly(rows, dtype, origin.inside(lengths, indexed=axes == FIRST))
        elif isinstance(value, (float, np.floating)) and not lengths.any() and not any(map(is_leaf, values)):
            rows = rows.astype(np.float64)  # No item gives a dtype, so the padding does.
        return self._with_mask(spread(rows, places, value, name, self.output.shares(rows)), mask, rows)

    def _with_mask(self, data: Array, mask: np.ndarray, like: Array) -> Padded | Array:
        data = self.output.deliver(data)
        return Padded(data, self.output.deliver(place(mask, like))) if self.padding.masks else data
