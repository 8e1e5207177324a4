"""A buffer's items: one row of bytes a slot, so that all fields of an item share their cache lines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dtypes import as_dtype, dtype_name, is_numeric
from .._arrays.frameworks import Array
from .._arrays.host import ALIGNMENT, check_holds
from .._checks.arguments import whole_number
from .._devices.backend import Backend, Raw
from .._devices.fields import Field, RowPacker, as_stored, column, lay_out
from .._nesting.containers import members
from .._nesting.structure import Structure
from .._state.stateful import State, chunks, stored_array


def round_up(size: int) -> int:
    """Pad a part of a shared allocation, so that the next starts as aligned as the first."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class Part(NamedTuple):
    """One output of a gather: a field at `math.prod(shape)` consecutive entries of the slots."""

    field: Field
    first: int
    shape: tuple[int, ...]


class Gather:
    """A plan to copy parts out of the rows, in one kernel call and into one allocation."""

    def __init__(self, backend: Backend, rows: Raw, parts: Sequence[Part]) -> None:
        self._backend, self._rows = backend, rows
        self._outputs = []
        self._size = 0
        columns = []
        for field, first, shape in parts:
            columns.append((field.offset, field.size, first, math.prod(shape), self._size))
            export = backend.export if field.dtype.char in "?bBhief" else backend.export_data
            self._outputs.append((export, shape + field.shape, field.dtype, self._size))
            self._size += round_up(field.size * math.prod(shape))
        self._plan = backend.put(np.array(columns, np.int64))

    def run(self, slots: Raw) -> Iterator[Array]:
        """Return the parts in the framework. The caller holds the lock."""
        backend = self._backend
        memory, view = backend.empty(self._size, np.uint8), backend.view
        backend.kernels.gather(self._rows, slots, self._plan, memory)
        return iter(
            [export(view(shape, dtype, memory, start)) for export, shape, dtype, start in self._outputs]
        )


def _refuse_unstacked(structure: Structure, kinds: Sequence[Any], name: str, count: int | None) -> None:
    """Refuse a first batch that makes sense if its lists are read as the batch axis, not as structure."""
    lengths, lists = set() if count is None else {count}, []

    def visit(node: Structure, own: Sequence[Any], label: str) -> None:
        if node.cls is None:
            lengths.add(own[0][0][0] if own[0][0] else -1)
            return
        remaining = iter(own)
        shares = [list(itertools.islice(remaining, child.leaf_count)) for child in node.children]
        if node.cls is list and own and shares.count(shares[0]) == len(shares):
            lengths.add(len(shares))
            lists.append(label)
            return
        for key, child, share in zip(node.keys, node.children, shares, strict=True):
            visit(child, share, label + node.step(key))

    visit(structure, kinds, name)
    if lists and len(lengths) == 1:
        raise ValueError(
            f"{lists[0]} is a list of like members, which could be the batch axis or separate fields. "
            "Stack them for the first (np.stack, or collate for whole items), or pass a tuple for the second."
        )


class Storage:
    """The rows, and the structure, shapes and dtypes that the first item fixed."""

    def __init__(
        self,
        backend: Backend,
        capacity: int,
        structure: Structure,
        leaves: Sequence[tuple[Any, np.dtype]],
        name: str,
    ) -> None:
        """`leaves` has each leaf's shape and dtype. `name` is what errors call an item."""
        if not leaves:
            raise ValueError(f"{name} holds no array or number.")
        named = [(label, *leaf) for (label, _), leaf in zip(structure.paths(name), leaves, strict=True)]
        for label, _, dtype in named:
            if not (is_numeric(dtype) or dtype.kind in "mMSU"):
                raise TypeError(
                    f"{label} has dtype {dtype}; a buffer holds arrays and numbers, in containers."
                )
            if dtype.itemsize == 0:
                raise TypeError(
                    f'{label} has dtype {dtype}, which holds nothing. Give a length, as in "U16".'
                )
            check_holds(dtype, backend.framework or ("numpy" if backend.device == "cpu" else "cupy"))
        self._backend = backend
        self.structure = structure
        self.fields, self.width = lay_out(named)
        self.rows = backend.allocate((capacity, self.width), np.uint8)
        self.pack_quickly = RowPacker(self.fields, self.width).pack

    @classmethod
    def for_item(
        cls,
        backend: Backend,
        capacity: int,
        item: Any,
        batched: bool,
        dtypes: Mapping[Any, np.dtype],
        name: str,
        count: int | None = None,
    ) -> Storage:
        """Return storage for items like this one, or like those along its first axis, of length `count`."""
        structure = Structure.of(item)
        paths = list(structure.paths(name))
        for key in dtypes:
            if not any(key in keys for _, keys in paths):
                raise ValueError(
                    f"dtypes names {key!r}, but the fields are {', '.join(label for label, _ in paths)}."
                )
        leaves, kinds = [], []
        for (label, keys), leaf in zip(paths, structure.leaves(item, name), strict=True):
            array = backend.data(leaf, label)
            named = [dtypes[key] for key in keys if key in dtypes]
            leaves.append((array.shape[batched:], named[-1] if named else as_dtype(array.dtype)))
            kinds.append((array.shape, array.dtype))
        if batched:
            _refuse_unstacked(structure, kinds, name, count)
        return cls(backend, capacity, structure, leaves, name)

    def conform(
        self, leaves: Sequence[Any], batched: bool, count: int | None = None
    ) -> tuple[list[Raw], int]:
        """Return the leaves as arrays of the right shapes, and how many items they hold."""
        arrays = []
        for field, leaf in zip(self.fields, leaves, strict=True):
            if not isinstance(leaf, (np.ndarray, list, tuple)) and members(leaf):
                raise ValueError(
                    f"{field.name} is a {type(leaf).__name__}, but the first item had an array there."
                )
            array = self._backend.data(leaf, field.name)
            if batched and count is None:
                if array.ndim == 0:
                    raise ValueError(f"{field.name} is one number; every field needs a leading batch axis.")
                count = array.shape[0]
            wanted = (count, *field.shape) if batched else field.shape
            if array.shape != wanted:
                why = f"{count} rows of the first item's shape" if batched else "as in the first item"
                raise ValueError(f"{field.name} has shape {array.shape}; it must be {wanted}, {why}.")
            arrays.append(array)
        return arrays, 1 if count is None else count

    def _stored_column(self, field: Field, count: int) -> Raw:
        return column(self._backend.view, self.rows, as_stored(field), count, self.width)

    def snapshot(self, filled: int) -> State:
        return {
            "structure": self.structure.to_json(),
            "fields": [
                {"shape": list(field.shape), "dtype": dtype_name(field.dtype)} for field in self.fields
            ],
            **{f"field_{n}": self._stored_column(field, filled) for n, field in enumerate(self.fields)},
        }

    @classmethod
    def from_state(
        cls, backend: Backend, capacity: int, state: Mapping[str, Any], filled: int, name: str
    ) -> Storage:
        leaves = [
            (tuple(whole_number(length, "shape") for length in field["shape"]), as_dtype(field["dtype"]))
            for field in state["fields"]
        ]
        storage = cls(
            backend, capacity, Structure.from_json(state["structure"], state.get("types", ())), leaves, name
        )
        for number, field in enumerate(storage.fields):
            target = storage._stored_column(field, filled)
            source = stored_array(state, f"field_{number}", target.dtype, target.shape)
            for rows in chunks(target):
                backend.assign(target[rows], source[rows])
        return storage
