"""Take like containers apart into one column of values for each key, or say which of them differs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

from ..._nesting.containers import frame_columns, is_dataclass, is_namedtuple, is_pandas, members, rebuild
from ..._nesting.origins import Origin, check_same
from ..sequences import Padded
from ..stacking import is_leaf

Kind = str | type | None
_PLAIN_DICTS = {dict, OrderedDict}


class PerItem(list):
    """One value for each item of a batch. Its type tells `decollate` that it is not structure."""

    __module__ = "arraysample._collate_fields"  # The path that stored batches name, which is kept for good.


class Stacked(Padded):
    """Whole `Padded` batches, collated. Its type tells `decollate` that their first axis is not padded."""

    __slots__ = ()
    __module__ = PerItem.__module__


def kind_of(value: object) -> Kind:
    """Return what must agree between items for them to be collated, or None for an unknown type."""
    if value is None:
        return "none"
    if isinstance(value, (str, bytes)):
        return "text"
    if isinstance(value, PerItem):
        return "listed"
    if isinstance(value, (list, tuple)):
        return type(value) if is_namedtuple(value) else "sequence"
    if type(value) is not dict and is_leaf(value):
        return "leaf"
    if isinstance(value, Mapping):
        return "mapping"
    return type(value) if is_dataclass(value) else None


def kinds_of(values: Sequence[Any], types: set[type]) -> set[Kind]:
    if len(types) == 1:
        return {kind_of(values[0])}
    return set(map(kind_of, dict(zip(map(type, values), values, strict=True)).values()))


def columns_of(values: Sequence[Any], types: set[type]) -> Mapping[Hashable, Sequence[Any]] | None:
    """Return each key's values in containers of one kind, or None if their keys or lengths differ."""
    first = values[0]
    if not types <= _PLAIN_DICTS and not isinstance(first, (list, tuple)):
        if not isinstance(first, Mapping):
            return {key: [getattr(value, key) for value in values] for key in _as_dict(first)}
        values = list(map(_as_dict, values))
    try:
        if isinstance(first, (list, tuple)):
            keys = getattr(first, "_fields", range(len(first)))
            return dict(zip(keys, zip(*values, strict=True), strict=True))
        columns = {key: [value[key] for value in values] for key in values[0]}
    except (KeyError, ValueError):
        return None
    return columns if sum(map(len, values)) == len(columns) * len(values) else None


def _as_dict(container: object) -> dict[Any, Any]:
    """A lookup could add a key to a defaultdict, and a TensorDict's length and iteration go by its rows."""
    return dict(zip(*members(container), strict=True))  # type: ignore[misc]


def part_of(whole: object, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """Return one row of a container. Its attributes carry over only if they cannot describe its rows."""
    if type(whole) is Stacked:
        return Padded(*children)
    extras = [value for name, value in getattr(whole, "__dict__", {}).items() if name not in keys]
    carry = extras and all(value is None or isinstance(value, (str, bool)) for value in extras)
    return rebuild(whole, keys, children, [whole] if carry else ())


def refuse_members(values: Sequence[Any], origin: Origin) -> NoReturn:
    """Raise for the first container whose keys or length differ from the first one's."""
    if not isinstance(values[0], Mapping):
        check_same(list(map(len, values)), "length", origin)
    held = list(map(_as_dict, values))
    pairs = (pair for index in range(len(held)) for pair in ((index, 0), (0, index)))
    has, lacks, key = next((a, b, key) for a, b in pairs for key in held[a] if key not in held[b])
    raise ValueError(
        f"{origin.member(values[0], key).name(has)} exists but {origin.name(lacks)} has no such key. "
        "Give every item the same keys."
    )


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
    if is_pandas(value, "Series") or frame_columns(value) is not None:
        return "Pass a dict of arrays or numbers to go by its labels, or one array, as from to_numpy()."
    return otherwise


def described(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"
