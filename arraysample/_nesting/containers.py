"""The containers that may nest arrays: how to take each apart and put it back together."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

MAX_DEPTH = 64


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_from(module: str, value: object, *kinds: str) -> bool:
    """Whether `value` is of one of these classes of a module, which is never imported for this."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(value, getattr(loaded, kind, ())) for kind in kinds)


def is_pandas(value: object, *kinds: str) -> bool:
    return is_from("pandas", value, *kinds)


def members(value: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """Return a container's keys and children, or None for a leaf. A pandas frame or series is a leaf."""
    if type(value) is np.ndarray:
        return None
    if type(value) is dict:
        return list(value), list(value.values())
    if isinstance(value, Mapping):
        keys = list(value.keys())  # Iterating over a TensorDict itself gives its rows.
        return keys, [value[key] for key in keys]
    if is_namedtuple(value):
        return value._fields, value
    if isinstance(value, (list, tuple)):
        return range(len(value)), value
    if is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return names, [getattr(value, name) for name in names]
    return None


def frame_columns(value: Any) -> list[tuple[Hashable, Any]] | None:
    """Return the labels and columns of a pandas frame or an Arrow table, or None for anything else."""
    if is_from("pyarrow", value, "Table", "RecordBatch"):
        return list(zip(value.column_names, value.columns, strict=True))
    return list(value.items()) if is_pandas(value, "DataFrame") else None


def labelled(value: Any) -> dict[Hashable, Any] | None:
    """Return a frame's columns or a series' entries by label, or None for anything else."""
    pairs = list(value.items()) if is_pandas(value, "Series") else frame_columns(value)
    if pairs is not None and len(dict(pairs)) < len(pairs):
        ((label, _),) = collections.Counter(label for label, _ in pairs).most_common(1)
        raise ValueError(f"The {type(value).__name__} has the label {label!r} twice. Rename one.")
    return None if pairs is None else dict(pairs)


def new_container(cls: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """Return a dict, OrderedDict, list, tuple, NamedTuple or dataclass that holds `children`."""
    if issubclass(cls, dict):
        return cls(zip(keys, children, strict=True))
    if issubclass(cls, (list, tuple)):
        return getattr(cls, "_make", cls)(children)
    instance = object.__new__(cls)  # Without `__init__`, whose checks were written for one item.
    for name, child in zip(keys, children, strict=True):
        object.__setattr__(instance, name, child)
    return instance


def rebuild(like: Any, keys: Sequence[Any], children: Sequence[Any], sources: Sequence[Any] = ()) -> Any:
    """Return a container of `like`'s type that holds `children`. The inverse of `members`.

    Attributes beside the members belong to the container that has them. They are kept only if `sources`,
    the containers that the children came from, are given and agree on them. A mapping whose type cannot
    hold the children gives a dict.
    """
    cls = type(like)
    if cls is dict or cls is list or cls is tuple:
        return new_container(cls, keys, children)
    agreed = bool(sources) and all(same_attributes(source, like, keys) for source in sources)
    if isinstance(like, Mapping):
        return _new_mapping(like, dict(zip(keys, children, strict=True)), agreed)
    result = new_container(cls, keys, children)
    if agreed and (extras := extras_of(like, keys)):
        vars(result).update(extras)
    return result


def extras_of(container: object, keys: Sequence[Any]) -> dict[str, Any]:
    return {name: value for name, value in getattr(container, "__dict__", {}).items() if name not in keys}


def same_attributes(one: object, other: object, keys: Sequence[Any] = ()) -> bool:
    first, second = extras_of(one, keys), extras_of(other, keys)
    return first.keys() == second.keys() and all(
        value is second[name] or (type(value) in (str, int, float) and repr(value) == repr(second[name]))
        for name, value in first.items()
    )


def _new_mapping(like: Any, contents: dict[Any, Any], with_extras: bool) -> Mapping[Any, Any]:
    """Mapping types share no constructor, so try each way in turn, and check what it gives."""
    cls: Any = type(like)
    # Copying a mapping that is no dict and has no `__copy__` would share its storage.
    copies = with_extras and (isinstance(like, dict) or hasattr(like, "__copy__"))
    ways: list[Callable[[], Any]] = [lambda: _filled(copy.copy(like), like, contents)] if copies else []
    if isinstance(like, dict):
        ways.append(lambda: _filled(cls.__new__(cls), like, contents))
    for way in (*ways, lambda: cls(contents), lambda: _filled(cls(), like, contents)):
        with contextlib.suppress(Exception):
            result = way()
            # Unless it is a copy, a mapping that iterates over rows would not know its new length.
            held = list(result.keys() if copies else result)
            if held == list(contents) and all(type(result[key]) is type(contents[key]) for key in held):
                return result
    return contents


def _filled(result: Any, like: Any, contents: dict[Any, Any]) -> Any:
    """Put `contents` in a mapping, and in its attributes too where `like` keeps its members there."""
    attributes = getattr(like, "__dict__", {})
    if attributes is like:
        object.__setattr__(result, "__dict__", result)
    if isinstance(like, collections.defaultdict):
        result.default_factory = like.default_factory
    for key, child in contents.items():
        result[key] = child
        if key in attributes and attributes[key] is like[key]:
            vars(result)[key] = result[key]
    return result


def step(container: object, key: object) -> str:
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
    return rebuild(value, keys, [map_leaves(function, child, name, depth + 1) for child in children], [value])
