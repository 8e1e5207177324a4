"""The schema of an example, whose containers are whatever JAX calls a pytree."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.dtypes import as_dtype, is_extension, is_numeric
from ..._nesting.containers import members
from ..._nesting.structure import Structure, is_number_list, key_from_json, key_to_json
from ..._schema.fields import Field
from ..._schema.labels import first_labels
from ..._schema.schema import Schema
from ._inputs import array_of


class ExampleField(Field):
    def survival_error(self, label: str, value: Any) -> ValueError:
        return ValueError(
            f"{label} is {value}, which would not survive in the field's dtype, {self.dtype}. The example "
            "fixes that dtype, and JAX has none of 64 bits without x64."
        )


def _key(entry: Any) -> Any:
    """Return an entry of a path as a key that a state can hold."""
    key = next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), entry)
    try:
        return key_from_json(key_to_json(key))
    except TypeError:
        return str(key)


def _top_of(value: Any) -> tuple[list[Any], list[Any], Any]:
    """Return the path entries and the children of a pytree's root, and the root alone as a treedef."""
    pairs, treedef = jax.tree.flatten_with_path(value, lambda child: child is not value)
    return [path[0] for path, _ in pairs if path], [child for _, child in pairs], treedef


class Node(Structure):
    """A container that JAX takes apart. `cls` is the nearest kind that a state can name."""

    __slots__ = ("treedef",)
    treedef: Any

    def leaves(self, item: Any, name: str) -> Sequence[Any]:
        entries, values, treedef = _top_of(item)
        if treedef == self.treedef:
            each = zip(self.keys, self.children, values, strict=True)
            return [leaf for key, child, value in each for leaf in child.leaves(value, name + self.step(key))]
        kind = self.treedef.node_data()[0]
        only_static = type(item) is kind and tuple(map(_key, entries)) == self.keys
        if (only_static and not isinstance(item, Mapping)) or (kind is type(None) and not members(item)):
            raise ValueError(f"{name} is a {treedef}, but the example has a {self.treedef} there.")
        return super().leaves(item, name)

    def build(self, leaves: Iterator[Any]) -> Any:
        return self.treedef.unflatten([child.build(leaves) for child in self.children])


def structure_of(value: Any) -> Structure:
    """A list of numbers is one array. A mapping or dataclass that JAX does not know is a container too."""
    if is_number_list(value, 0) and value:
        return Structure()
    entries, values, treedef = _top_of(value)
    if treedef.node_data() is None:
        if isinstance(value, Mapping):
            return structure_of(dict(value))
        own = Structure.of(value, lambda _, path: bool(path))
        return Structure(own.cls, own.keys, list(map(structure_of, (members(value) or ((), ()))[1])))
    is_named = entries and all(isinstance(entry, jax.tree_util.GetAttrKey) for entry in entries)
    kind = type(value) if is_named or type(value) in (list, tuple, collections.OrderedDict) else dict
    node = Node(kind, list(map(_key, entries)), list(map(structure_of, values)))
    node.treedef = treedef
    return node


def treedefs_in(structure: Structure) -> tuple[Any, ...]:
    own = getattr(structure, "treedef", structure.cls)
    return own, *(treedef for child in structure.children for treedef in treedefs_in(child))


def skeleton(structure: Structure) -> Any:
    """Return an example that has just the containers."""
    return structure.build(itertools.repeat(np.zeros(())))


def _field(label: str, like: Any, labels: tuple[str, ...]) -> Field:
    dtype = like.dtype
    if not (isinstance(dtype, np.dtype) and is_numeric(dtype)):
        raise TypeError(
            f"{label} has dtype {dtype}; a buffer in JAX holds arrays of numbers, in any pytree. Store a key "
            "as jax.random.key_data(key)."
        )
    if is_extension(dtype) and (jnp.iinfo if "int" in dtype.name else jnp.finfo)(dtype).bits < 8:
        raise TypeError(f"{label} has dtype {dtype}, of which XLA packs several in a byte. Widen it.")
    return ExampleField(label, tuple(like.shape), jax.dtypes.canonicalize_dtype(as_dtype(dtype)), labels)


def schema_like(name: str, capacity: int, example: Any) -> Schema:
    """Return the schema of items like `example`. Without x64 its fields have at most 32 bits."""
    structure, fields = structure_of(example), []
    for (label, _), leaf in zip(structure.paths(name), structure.leaves(example, name), strict=True):
        like = leaf if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)) else array_of(leaf, label)
        fields.append(_field(label, like, first_labels(leaf) if like.shape else ()))
    return Schema(name, capacity, structure, fields)


def schema_from(stored: Schema, capacity: int, example: Any) -> tuple[Schema, list[Field]]:
    """Return a state's schema in the containers of `example`, if any, and each field's stored one."""
    stored.refuse_varying("a buffer in JAX", "Pad or encode it to a fixed shape.")
    structure = structure_of(skeleton(stored.structure) if example is None else example)
    paths = {keys: label for label, keys in structure.paths(stored.name)}
    found = dict(zip((keys for _, keys in stored.structure.paths("")), stored.fields, strict=True))
    if paths.keys() != found.keys():
        raise ValueError(
            f"The state has the fields {', '.join(field.name for field in stored.fields)}, but the example "
            f"has {', '.join(paths.values())}. Pass an example= with the same fields."
        )
    fields = [_field(label, found[keys], found[keys].labels) for keys, label in paths.items()]
    return Schema(stored.name, capacity, structure, fields), [found[keys] for keys in paths]
