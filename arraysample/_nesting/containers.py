"""The containers that may nest arrays: how to take each apart and put it back together."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

MAX_DEPTH = 64


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def members(value: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """Return a container's keys and children, or None for a leaf."""
    if isinstance(value, Mapping):
        return list(value), list(value.values())
    if is_namedtuple(value):
        return value._fields, value
    if isinstance(value, (list, tuple)):
        return range(len(value)), value
    if is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return names, [getattr(value, name) for name in names]
    return None


def frame_columns(value: Any) -> dict[Any, np.ndarray] | None:
    """Return a pandas frame's columns by label, each in its own dtype, or None for anything else."""
    if not isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return None
    return {label: np.asarray(column) for label, column in value.items()}


def new_dataclass(cls: type, names: Iterable[str], children: Iterable[Any]) -> Any:
    """Fill an instance without `__init__`, whose checks and conversions were written for one item."""
    instance: Any = object.__new__(cls)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(instance, name, child)
    return instance


def rebuild(like: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """Return a container of `like`'s type that holds `children`. The inverse of `members`."""
    cls = type(like)
    if cls is dict:
        return dict(zip(keys, children, strict=True))
    if isinstance(like, dict) or (isinstance(like, MutableMapping) and hasattr(like, "__copy__")):
        # A copy keeps what a constructor would need, such as a defaultdict's factory.
        result = copy.copy(like)
        for key, child in zip(keys, children, strict=True):
            result[key] = child
        return result
    if isinstance(like, Mapping):
        return cls(dict(zip(keys, children, strict=True)))
    if is_namedtuple(like):
        return cls._make(children)
    if isinstance(like, (list, tuple)):
        return cls(children)
    return new_dataclass(cls, keys, children)


def step(container: Any, key: Any) -> str:
    """Spell the access to a member as the user would type it: `.obs`, `["obs"]` or `[0]`."""
    if is_namedtuple(container) or is_dataclass(container):
        return f".{key}"
    return f'["{key}"]' if isinstance(key, str) else f"[{key!r}]"


def check_depth(depth: int, name: str) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} nests more than {MAX_DEPTH} deep, or contains itself. Flatten it.")


def map_leaves(function: Callable[[Any], Any], value: Any, name: str, depth: int = 0) -> Any:
    """Return `value` with `function` applied to every leaf."""
    parts = members(value)
    if parts is None:
        return function(value)
    check_depth(depth + 1, name)
    keys, children = parts
    result = rebuild(value, keys, [map_leaves(function, child, name, depth + 1) for child in children])
    if is_dataclass(value):  # Keep what `__post_init__` added.
        for attribute in getattr(value, "__dict__", {}).keys() - set(keys):
            vars(result)[attribute] = vars(value)[attribute]
    return result
