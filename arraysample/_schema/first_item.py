"""Reading a schema off the first item."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import as_dtype, dtype_name, is_inexact
from .._checks.inputs import check_numbers
from .._nesting.containers import is_pandas
from .._nesting.structure import Structure, key_from_json, key_to_json
from .conform import Read
from .fields import REFERENCE, Field, Leading, Varying
from .labels import first_labels
from .schema import Schema, field_names
from .varying import codec, is_ragged_value, ragged_rows, text_form, unnest


class Choices:
    """What a buffer's arguments say about its fields, which they name at any depth."""

    def __init__(self, dtypes: Any = None, ragged: Any = (), compress: Any = ()) -> None:
        if not isinstance(dtypes, (Mapping, type(None))):
            raise TypeError(f'dtypes is {dtypes!r}; pass a mapping such as {{"reward": np.float32}}.')
        for argument, names in (("ragged", ragged), ("compress", compress)):
            if isinstance(names, bool):
                raise TypeError(f'{argument} is {names}; pass the names of fields, such as ["obs"].')
        self.dtypes = {_plain(key): as_dtype(dtype) for key, dtype in (dtypes or {}).items()}
        self.ragged = list(map(_plain, field_names(ragged, "ragged")))
        self.compress = list(map(_plain, field_names(compress, "compress")))
        if self.compress:
            codec()

    def to_json(self) -> dict[str, Any]:
        return {
            "dtypes": [[key_to_json(key), dtype_name(dtype)] for key, dtype in self.dtypes.items()],
            "ragged": list(map(key_to_json, self.ragged)),
            "compress": list(map(key_to_json, self.compress)),
        }

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Choices:
        names = [
            map(key_from_json, state[key] if state["format"] > 2 else ()) for key in ("ragged", "compress")
        ]
        return cls({key_from_json(key): dtype for key, dtype in state["dtypes"]}, *names)


def _plain(key: Any) -> Any:
    return key_from_json(key_to_json(key))


def _refuse_unstacked(structure: Structure, arrays: Sequence[Any], name: str, count: int | None) -> None:
    """Refuse a first batch that makes sense if its lists are read as the batch axis, not as structure."""
    lengths, lists = set() if count is None else {count}, []

    def form(node: Structure, own: Sequence[Any], is_field: bool) -> dict[Any, Any]:
        """Rows of a batch often differ in dtype. But a bare `[floats, integers]` is a pair of fields."""
        kinds = [is_field and is_inexact(array.dtype) for array in own]
        paths = [keys for _, keys in node.paths("")]
        return {keys: (array.shape, kind) for keys, array, kind in zip(paths, own, kinds, strict=True)}

    def visit(node: Structure, own: Sequence[Any], label: str) -> None:
        if node.cls is None:
            lengths.add(own[0].shape[0] if own[0].shape else -1)
            return
        remaining = iter(own)
        shares = [list(itertools.islice(remaining, child.leaf_count)) for child in node.children]
        bare = node is structure and count != len(shares)
        forms = [
            form(child, share, bare and child.cls is None)
            for child, share in zip(node.children, shares, strict=True)
        ]
        if node.cls is list and own and forms.count(forms[0]) == len(forms):
            lengths.add(len(shares))
            lists.append(label)
            return
        for key, child, share in zip(node.keys, node.children, shares, strict=True):
            visit(child, share, label + node.step(key))

    visit(structure, arrays, name)
    if lists and len(lengths) == 1:
        raise ValueError(
            f"{lists[0]} is a list of like members, which could be the batch axis or separate fields. "
            "Stack them for the first (np.stack, or collate for whole items), or pass a tuple for the second."
        )


def _refuse_objects(leaf: Any, array: np.ndarray, label: str) -> None:
    """Say why a first item's leaf has no dtype of its own."""
    if is_pandas(leaf, "DataFrame", "Series"):
        raise TypeError(
            f"{label} is a {type(leaf).__name__} whose values share no dtype but object. Pass a mapping "
            "of its parts, such as dict(frame), and encode what is no number."
        )
    check_numbers(array, label)
    raise TypeError(
        f"{label} has dtype object: its numbers are Python objects, or too large for 64 bits. Cast them, or "
        "name the field in dtypes=."
    )


def schema_for(name: str, capacity: int, item: Any, leading: Leading, choices: Choices, read: Read) -> Schema:
    """Return the schema of items like those that `item` holds behind its `leading` axes."""

    def is_leaf(value: Any, keys: tuple[Any, ...]) -> bool:
        is_ragged = any(key in choices.ragged for key in keys) and is_ragged_value(value, bool(leading))
        return is_ragged or text_form(value, len(leading)) is not None

    structure = Structure.of(item, is_leaf)
    paths = list(structure.paths(name))
    for argument in ("dtypes", "ragged", "compress"):
        for key in getattr(choices, argument):
            if not any(key in keys for _, keys in paths):
                raise ValueError(
                    f"{argument} names {key!r}, but the fields are {', '.join(label for label, _ in paths)}."
                )
    found = [
        _field_for(label, keys, leaf, leading, choices, read)
        for (label, keys), leaf in zip(paths, structure.leaves(item, name), strict=True)
    ]
    if leading:
        _refuse_unstacked(structure, [array for _, array in found], name, leading[0])
    return Schema(name, capacity, structure, [field for field, _ in found])


def _field_for(
    label: str, keys: tuple[Any, ...], leaf: Any, leading: Leading, choices: Choices, read: Read
) -> tuple[Field, Any]:
    """Return a leaf's field, and its values as an array."""
    dtype = next((choices.dtypes[key] for key in reversed(keys) if key in choices.dtypes), None)
    compressed = any(key in choices.compress for key in keys)
    form = text_form(leaf, len(leading)) if dtype is None else None
    if form or any(key in choices.ragged for key in keys):
        values = unnest(leaf, leading, label)
        shape, dtype = ((), np.dtype(np.uint8)) if form else ragged_rows(values, dtype, label)
        return Field(label, *REFERENCE, (), Varying(form or "ragged", shape, dtype, compressed)), values
    array = read(leaf, label)
    if array.dtype.kind == "O" and dtype is None:
        _refuse_objects(leaf, array, label)
    shape, dtype = array.shape[len(leading) :], as_dtype(array.dtype) if dtype is None else dtype
    labels = first_labels(leaf) if shape else ()
    if compressed:
        return Field(label, *REFERENCE, labels, Varying("array", shape, dtype, True)), array
    return Field(label, shape, dtype, labels), array
