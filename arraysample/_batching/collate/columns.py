"""Take like containers apart into one column of values for each key, or say which of them differs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NoReturn

import numpy as np

from ..._nesting import containers as _nested
from ..stacking import Origin, is_leaf


class PerItem(list):
    """One value for each item of a batch. Its type tells `decollate` that it is not structure."""

    __module__ = "arraysample._collate_fields"  # The path that stored batches name, which is kept for good.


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
        raise TypeError(f"{origin.name(index)} is {described(values[index])}. {origin.type_remedy}")
    index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
    raise ValueError(
        f"{origin.name(index)} is {described(values[index])} but {origin.name(0)} is "
        f"{described(values[0])}. {origin.shape_remedy}"
    )


def described(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"
