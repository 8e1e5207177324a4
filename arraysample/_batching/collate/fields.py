"""Walk the structure that a batch's items share, once, with all the items' values for each field."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NoReturn

import numpy as np

from ..._arrays.dtypes import is_numeric
from ..._arrays.native import place, reshape, spread
from ..._nesting import containers as _nested
from ..plans import padding_mask
from ..sequences import Padded
from ..stacking import Origin, concatenate, is_leaf, lengths_of, shape_of, stack_leaves
from .alike import stack_alike
from .output import Output


class PerItem(list):
    """One value for each item of a batch. Its type tells `decollate` that it is not structure."""


def field_names(names: Any, argument: str) -> frozenset[Any]:
    if isinstance(names, (tuple, list)):
        return frozenset(names)
    if names is None or names is False:
        return frozenset()
    if names is not True and isinstance(names, (str, bytes, int)):
        return frozenset([names])
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} is {names!r}; it must be a field's name or a collection of names.")
    return frozenset(names)


def is_named(names: frozenset[Any], container: Any, key: Any, depth: int) -> bool:
    # Positions count only in the item itself: 0 would otherwise name the start of every inner list.
    return key in names and (depth == 0 or kind_of(container) != "sequence")


def kind_of(value: Any) -> Any:
    """Return what must agree between items for them to be collated, or None for an unknown type."""
    if isinstance(value, (np.ndarray, float, int)):
        return "leaf"
    if value is None:
        return "none"
    if isinstance(value, (str, bytes)):
        return "text"
    if isinstance(value, PerItem):
        return "listed"
    if isinstance(value, dict):
        return "mapping"
    if isinstance(value, (list, tuple)):
        return type(value) if _nested.is_namedtuple(value) else "sequence"
    if is_leaf(value):
        return "leaf"
    if isinstance(value, Mapping):
        return "mapping"
    return type(value) if _nested.is_dataclass(value) else None


def kinds_of(values: Sequence[Any], types: set[type]) -> set[Any]:
    if len(types) == 1:
        return {kind_of(values[0])}
    return set(map(kind_of, dict(zip(map(type, values), values, strict=True)).values()))


def columns_of(
    values: Sequence[Any], types: set[type], kind: Any
) -> tuple[Sequence[Any], list[Sequence[Any]]] | None:
    """Return the containers' keys and each key's values, or None if keys or lengths differ."""
    first = values[0]
    if kind != "mapping" and not isinstance(first, (list, tuple)):
        keys = _nested.members(first)[0]  # type: ignore[index]
        return keys, [list(map(attrgetter(key), values)) for key in keys]
    if list(map(len, values)).count(len(first)) != len(values):
        return None
    if kind != "mapping":
        return getattr(first, "_fields", range(len(first))), list(zip(*values, strict=True))
    keys = list(first)
    # Looking a missing key up in a defaultdict would add it.
    if types != {dict} and not all(key in value for key in keys for value in values):
        return None
    try:
        return keys, _transposed(values, keys)
    except KeyError:
        return None


def _transposed(mappings: Sequence[Any], keys: list[Any]) -> list[Sequence[Any]]:
    if len(keys) < 2:  # `itemgetter` gives a tuple only for several keys.
        return [[mapping[key] for mapping in mappings] for key in keys]
    return list(zip(*map(itemgetter(*keys), mappings), strict=True))


def member_origin(origin: Origin, container: Any, key: Any) -> Origin:
    return Origin(lambda index: origin.name(index) + _nested.step(container, key), *origin[1:])


def refuse_members(values: Sequence[Any], origin: Origin) -> NoReturn:
    """Raise for the first container whose keys or length differ from the first one's."""
    first = values[0]
    for index, value in enumerate(values):
        if not isinstance(first, Mapping):
            if len(value) != len(first):
                raise ValueError(
                    f"{origin.name(index)} has length {len(value)} but {origin.name(0)} has {len(first)}. "
                    f"{origin.shape_remedy}"
                )
            continue
        for has, lacks in ((index, 0), (0, index)):
            for key in values[has]:
                if key not in values[lacks]:
                    raise ValueError(
                        f"{origin.name(has)}{_nested.step(first, key)} exists but {origin.name(lacks)} has "
                        "no such key. Give every item the same keys."
                    )
    raise ValueError(f"{origin.name(0)} lists a key that it does not hold. Pass plain dicts.")


def refuse_kinds(values: Sequence[Any], origin: Origin) -> NoReturn:
    """Raise for the first value of an unknown type, or else for the first that is unlike the first."""
    kinds = list(map(kind_of, values))
    if None in kinds:
        index = kinds.index(None)
        raise TypeError(f"{origin.name(index)} is {_described(values[index])}. {origin.type_remedy}")
    index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
    raise ValueError(
        f"{origin.name(index)} is {_described(values[index])} but {origin.name(0)} is "
        f"{_described(values[0])}. {origin.shape_remedy}"
    )


def _described(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


class Collator:
    """The options of one call, and the walk that applies them."""

    def __init__(
        self,
        output: Output,
        keep: frozenset[Any] = frozenset(),
        pad: frozenset[Any] = frozenset(),
        keep_ragged: bool = False,
        pad_value: Any = 0,
        pad_multiple: int = 1,
    ) -> None:
        self.output, self.keep, self.pad, self.keep_ragged = output, keep, pad, keep_ragged
        self.pad_value, self.pad_multiple = pad_value, pad_multiple
        # (T, B) while the values are time steps, which come in that order.
        self.grid: tuple[int, int] | None = None

    def field(self, values: Sequence[Any], origin: Origin, depth: int = 0) -> Any:
        types = set(map(type, values))
        kinds = kinds_of(values, types)
        if len(kinds) > 1 or None in kinds:
            if self.keep_ragged and ("none" in kinds or None not in kinds):
                return self.listed(values)
            refuse_kinds(values, origin)
        (kind,) = kinds
        if kind in ("none", "text", "listed"):
            return self.listed(values)
        if kind != "leaf":
            return self._container(values, types, kind, origin, depth)
        if self.keep_ragged and len(set(map(shape_of, values))) > 1:
            return self.listed(values)
        return self.stack(values, types, origin)

    def _container(
        self, values: Sequence[Any], types: set[type], kind: Any, origin: Origin, depth: int
    ) -> Any:
        _nested.check_depth(depth + 1, "items")
        parts = columns_of(values, types, kind)
        if parts is None:
            return self.unlike(values, origin)
        first = values[0]
        children: list[Any] = []
        for key, column in zip(*parts, strict=True):
            if self.keep and is_named(self.keep, first, key, depth):
                children.append(self.listed(column))
            elif self.pad and is_named(self.pad, first, key, depth):
                children.append(self.padded(column, member_origin(origin, first, key)))
            elif not self.output.in_worker and (array := stack_alike(column)) is not None:
                children.append(self.finish(array, column))
            else:
                children.append(self.field(column, member_origin(origin, first, key), depth + 1))
        try:
            return self.rebuild(first, parts[0], children)
        except TypeError as error:
            raise TypeError(
                f"{origin.name(0)} is {_described(first)}, which cannot hold arrays. {origin.type_remedy}"
            ) from error

    def stack(self, values: Sequence[Any], types: set[type], origin: Origin, axis: int = 0) -> Any:
        return self.finish(
            stack_leaves(values, types, origin, axis, self.output.shares(values[0])), values, axis
        )

    def finish(self, array: Any, values: Sequence[Any], axis: int = 0) -> Any:
        """Deliver the `array` that `values` were stacked into along `axis`."""
        if self.grid and axis == 0:
            array = reshape(array, (*self.grid, *array.shape[1:]))
        return self.output.deliver(array)

    def rebuild(self, like: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
        return _nested.rebuild(like, keys, children)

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

    def padded(self, values: Sequence[Any], origin: Origin) -> Padded:
        origin = Origin(origin.name, "Only the first axis may differ.", origin.type_remedy)
        lengths = lengths_of(values, set(map(type, values)), origin, allow_none=True)
        rows = concatenate(values, origin, lengths)
        if isinstance(rows, np.ndarray):
            if not is_numeric(rows.dtype):
                raise TypeError(f"{origin.name(int(lengths.argmax()))} holds strings. {origin.type_remedy}")
            if not lengths.any() and not any(map(is_leaf, values)) and isinstance(self.pad_value, float):
                # No item gives a dtype, so the padding does.
                rows = rows.astype(np.float64)
        mask = padding_mask(lengths, self.pad_multiple)
        data = spread(rows, mask, self.pad_value, f"pad_value for {origin.name(0)}", self.output.shares(rows))
        return Padded(self.output.deliver(data), self.output.deliver(place(mask, rows)))
