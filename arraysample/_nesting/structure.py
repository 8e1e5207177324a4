"""The containers of a buffer's items: learnt from the first item, required of the rest, stored as JSON."""

from __future__ import annotations

import collections
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .containers import check_depth, is_dataclass, is_namedtuple, labelled, members, new_container, step

IsLeaf = Callable[[Any, tuple[Any, ...]], bool]

_PLAIN: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict, "list": list, "tuple": tuple}


def is_number_list(value: Any, depth: int) -> bool:
    check_depth(depth, "The item")
    return isinstance(value, list) and all(
        isinstance(member, (int, float, complex, np.generic)) or is_number_list(member, depth + 1)
        for member in value
    )


def key_from_json(key: Any) -> Any:
    return tuple(map(key_from_json, key)) if isinstance(key, list) else key


def key_to_json(key: Any) -> Any:
    if isinstance(key, tuple):
        return [key_to_json(part) for part in key]
    key = key.item() if isinstance(key, np.generic) else key
    if key is None or type(key) in (str, int, float, bool):
        return key
    raise TypeError(f"The key {key!r} could not be saved. Use strings, numbers or tuples of them as keys.")


def type_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def loaded_type(name: str) -> Any:
    """Return what a `type_name` stands for among the modules that are loaded, or None."""
    module, _, qualified_name = name.rpartition(":")
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # Not getattr: a module's hook may import.
    return found


def _container_type(name: str, keys: Sequence[Any], found: Any) -> type:
    """Return `found` if it is a NamedTuple or dataclass of these keys, or else a NamedTuple of its name."""
    if isinstance(found, type):
        if issubclass(found, tuple) and list(getattr(found, "_fields", ())) == list(keys):
            return found
        if dataclasses.is_dataclass(found) and [one.name for one in dataclasses.fields(found)] == list(keys):
            return found
    module, _, qualified_name = name.rpartition(":")
    stand_in: Any = collections.namedtuple(qualified_name.rpartition(".")[2], keys, rename=True)  # type: ignore[misc]
    stand_in.__module__, stand_in.__qualname__ = module, qualified_name  # So that it is saved as it was.
    return _picklable(stand_in, name, keys)


def _picklable(stand_in: Any, name: str, keys: Sequence[Any]) -> type:
    """Pickle would look for the class under its name, where it is not."""
    stand_in.__reduce__ = lambda self: (_unpickle_stand_in, (name, keys, tuple(self)))
    return stand_in


def _unpickle_stand_in(name: str, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    cls = _container_type(name, keys, loaded_type(name))
    return Structure(cls, keys, [Structure()] * len(keys)).build(iter(values))


class Structure:
    """A container of structures, or a leaf if `cls` is None."""

    __slots__ = ("_flat_getter", "children", "cls", "keys", "leaf_count")

    def __init__(self, cls: Any = None, keys: Sequence[Any] = (), children: Sequence[Structure] = ()) -> None:
        self.cls, self.keys, self.children = cls, tuple(keys), tuple(children)
        self.leaf_count: int = 1 if cls is None else sum(child.leaf_count for child in children)
        flat_dict = cls is dict and len(keys) > 1 and all(child.cls is None for child in children)
        self._flat_getter = operator.itemgetter(*keys) if flat_dict else None

    @classmethod
    def of(cls, item: Any, is_leaf: IsLeaf | None = None, path: tuple[Any, ...] = ()) -> Structure:
        """A list of numbers is a leaf, and so is a container for which `is_leaf(container, path)` holds."""
        parts = members(item)
        if parts is None or is_number_list(item, len(path)) or (is_leaf and is_leaf(item, path)):
            return cls()
        check_depth(len(path) + 1, "The item")
        keys, values = parts
        kind: Any = type(item)
        if not (is_namedtuple(item) or is_dataclass(item) or kind is collections.OrderedDict):
            kind = dict if isinstance(item, Mapping) else list if isinstance(item, list) else tuple
        keys = [key_from_json(key_to_json(key)) for key in keys]
        return cls(
            kind,
            keys,
            [cls.of(value, is_leaf, (*path, key)) for key, value in zip(keys, values, strict=True)],
        )

    def step(self, key: Any) -> str:
        return step({}, key) if self.cls in _PLAIN.values() else f".{key}"

    def paths(self, name: str) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Yield each leaf's name as the user would spell it, and the keys that lead to it."""
        if self.cls is None:
            yield name, ()
        for key, child in zip(self.keys, self.children, strict=True):
            for label, keys in child.paths(name + self.step(key)):
                yield label, (key, *keys)

    def leaves(self, item: Any, name: str) -> Sequence[Any]:
        """Return the leaves of an item that has these keys, in whatever container and order."""
        if self._flat_getter and type(item) is dict and len(item) == len(self.keys):
            try:
                return self._flat_getter(item)
            except KeyError:
                pass
        if self.cls is None:
            return (item,)
        by_label = labelled(item)
        parts = members(item if by_label is None else by_label)
        if parts is None:
            raise ValueError(
                f"{name} is a {type(item).__name__}, but the first item had a {self.cls.__name__} there."
            )
        if isinstance(item, list) and issubclass(self.cls, dict) and 0 not in self.keys:
            raise ValueError(
                f"{name} is a list, but the first item had a mapping there. "
                "Stack a list of items with collate."
            )
        keys, values = parts
        if isinstance(item, (tuple, list)) and not is_namedtuple(item) and issubclass(self.cls, tuple):
            keys = self.keys if len(item) == len(self.keys) else keys  # A plain tuple for a named one.
        by_key = dict(zip(keys, values, strict=True))
        for key in (*self.keys, *by_key):
            if (key in by_key) != (key in self.keys):
                problem = "is new" if key in by_key else "is missing"
                raise ValueError(
                    f"{name}{self.step(key)} {problem}: the first item fixed the keys {list(self.keys)}."
                )
        found: list[Any] = []
        for key, child in zip(self.keys, self.children, strict=True):
            found += (by_key[key],) if child.cls is None else child.leaves(by_key[key], name + self.step(key))
        return found

    def build(self, leaves: Iterator[Any]) -> Any:
        """Return an item of this structure, taking its leaves from an iterator."""
        if self._flat_getter:
            return dict(zip(self.keys, leaves))  # noqa: B905  There may be more leaves, for others.
        if self.cls is None:
            return next(leaves)
        return new_container(self.cls, self.keys, [child.build(leaves) for child in self.children])

    def to_json(self) -> dict[str, Any] | None:
        if self.cls is None:
            return None
        plain = self.cls in _PLAIN.values()
        return {
            "type": self.cls.__name__ if plain else type_name(self.cls),
            "keys": [key_to_json(key) for key in self.keys],
            "children": [child.to_json() for child in self.children],
        }

    def types(self) -> list[type]:
        """Return the NamedTuple and dataclass types within."""
        own = [] if self.cls is None or self.cls in _PLAIN.values() else [self.cls]
        return own + [cls for child in self.children for cls in child.types()]

    @classmethod
    def from_json(
        cls, node: Mapping[str, Any] | None, types: Sequence[type] = (), depth: int = 0
    ) -> Structure:
        """The inverse of `to_json`. A named type is looked for in `types`, then in the loaded modules."""
        if node is None:
            return cls()
        check_depth(depth + 1, "The item")
        name, keys = node["type"], [key_from_json(key) for key in node["keys"]]
        if ":" in name:
            known = {type_name(given): given for given in types}
            kind = _container_type(name, keys, known.get(name) or loaded_type(name))
        else:
            kind = _PLAIN[name]
        return cls(kind, keys, [cls.from_json(child, types, depth + 1) for child in node["children"]])
