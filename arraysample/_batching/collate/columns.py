"""Take like containers apart into one column of values for each key, or say which of them differs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..._nesting.containers import is_dataclass, is_namedtuple, is_pandas, members, step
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
        return type(value) if is_namedtuple(value) else "sequence"
    if is_leaf(value):
        return "leaf"
    if isinstance(value, Mapping):
        return "mapping"
    return type(value) if is_dataclass(value) else None


def kinds_of(values: Sequence[Any], types: set[type]) -> set[Any]:
    if len(types) == 1:
        return {kind_of(values[0])}
    return set(map(kind_of, dict(zip(map(type, values), values, strict=True)).values()))


def columns_of(values: Sequence[Any], types: set[type]) -> tuple[Sequence[Any], list[Sequence[Any]]] | None:
    """Return the keys of containers of one kind and each key's values, or None if keys or lengths differ."""
    first = values[0]
    if isinstance(first, (list, tuple)):
        try:
            return getattr(first, "_fields", range(len(first))), list(zip(*values, strict=True))
        except ValueError:
            return None
    if types != {dict}:  # A lookup could add a key to a defaultdict, and a TensorDict's length counts rows.
        values = [dict(zip(*members(value), strict=True)) for value in values]  # type: ignore[misc]
    keys = list(values[0])
    try:
        columns = [[value[key] for value in values] for key in keys]
    except KeyError:
        return None
    return (keys, columns) if sum(map(len, values)) == len(keys) * len(values) else None


def member_origin(origin: Origin, container: Any, key: Any) -> Origin:
    return Origin(lambda index: origin.name(index) + step(container, key), *origin[1:])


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
            for key in list(values[has].keys()):
                if key not in set(values[lacks].keys()):
                    raise ValueError(
                        f"{origin.name(has)}{step(first, key)} exists but {origin.name(lacks)} has "
                        "no such key. Give every item the same keys."
                    )
    raise ValueError(f"{origin.name(0)} lists a key that it does not hold. Pass plain dicts.")


def refuse_kinds(values: Sequence[Any], origin: Origin) -> NoReturn:
    """Raise for the first value of an unknown type, or else for the first that is unlike the first."""
    kinds = list(map(kind_of, values))
    if None in kinds:
        index = kinds.index(None)
        remedy = remedy_for(values[index], origin.type_remedy)
        raise TypeError(f"{origin.name(index)} is {described(values[index])}. {remedy}")
    index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
    raise ValueError(
        f"{origin.name(index)} is {described(values[index])} but {origin.name(0)} is "
        f"{described(values[0])}. {origin.shape_remedy}"
    )


def remedy_for(value: object, otherwise: str) -> str:
    if is_pandas(value, "DataFrame", "Series"):
        return "Pass its to_numpy() for one array, or a dict of arrays or numbers to go by its labels."
    return otherwise


def described(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"
