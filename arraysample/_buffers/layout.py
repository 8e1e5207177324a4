"""What the first item fixes: the containers, shapes and dtypes of all items, and their place in a ring."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from .._arrays.dtypes import as_dtype, dtype_name, is_inexact, is_numeric
from .._arrays.host import check_holds
from .._checks.arguments import whole_number
from .._checks.inputs import check_numbers
from .._devices.backend import Backend, Raw
from .._devices.fields import Field, Leading, done_field, lay_out
from .._nesting.containers import is_pandas
from .._nesting.structure import Structure
from .._state.stateful import State
from .intake import Intake
from .tables import first_labels

_MOST_PLANS = 32  # Plans are kept by batch shape and choice of fields, and a program uses a few.

Plan = TypeVar("Plan")


def field_names(names: Any, argument: str) -> list[Any]:
    """Return one name or a collection of them as a list without repeats."""
    if names is None:
        raise TypeError(f'{argument} is None; pass names of top-level fields, such as ["obs"].')
    return list(
        dict.fromkeys(names if isinstance(names, Iterable) and not isinstance(names, str) else [names])
    )


def _refuse_unstacked(structure: Structure, arrays: Sequence[Raw], name: str, count: int | None) -> None:
    """Refuse a first batch that makes sense if its lists are read as the batch axis, not as structure."""
    lengths, lists = set() if count is None else {count}, []

    def form(node: Structure, own: Sequence[Raw], is_field: bool) -> dict[Any, Any]:
        """Rows of a batch often differ in dtype. But a bare `[floats, integers]` is a pair of fields."""
        kinds = [is_field and is_inexact(array.dtype) for array in own]
        paths = [keys for _, keys in node.paths("")]
        return {keys: (array.shape, kind) for keys, array, kind in zip(paths, own, kinds, strict=True)}

    def visit(node: Structure, own: Sequence[Raw], label: str) -> None:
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


class Layout:
    """The fields of the items in a ring of `capacity` slots, which takes `size` bytes.

    The ring has one slot more, which always holds zeros. `name` is what errors call an item; a "step"
    comes with its `done`, which `intake` takes as a last leaf.
    """

    def __init__(
        self,
        backend: Backend,
        capacity: int,
        structure: Structure,
        leaves: Sequence[tuple[Any, np.dtype]],
        name: str,
        labels: Sequence[tuple[str, ...]] = (),
    ) -> None:
        """`leaves` has each leaf's shape and dtype, and `labels` each one's `Field.labels`."""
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
        self.backend, self.structure, self.name = backend, structure, name
        self.fields, self.width = lay_out(named, capacity + 1)
        for number, own in enumerate(labels):
            self.fields[number] = self.fields[number]._replace(labels=own)
        self.size = (capacity + 1) * self.width
        done, width = done_field(self.width)
        self.intake = Intake(
            backend, *(([*self.fields, done], width) if name == "step" else (self.fields, self.width))
        )
        remaining = iter(self.fields)
        # Each top-level field's own structure and leaves.
        self.top: dict[Any, tuple[Structure, list[Field]]] = {
            key: (child, list(itertools.islice(remaining, child.leaf_count)))
            for key, child in zip(structure.keys, structure.children, strict=True)
        }
        self.plans: dict[Any, Any] = {}

    @classmethod
    def for_item(
        cls,
        backend: Backend,
        capacity: int,
        item: Any,
        leading: Leading,
        dtypes: Mapping[Any, np.dtype],
        name: str,
    ) -> Layout:
        """Return the layout for items like those that `item` holds behind its `leading` axes."""
        structure = Structure.of(item)
        paths = list(structure.paths(name))
        for key in dtypes:
            if not any(key in keys for _, keys in paths):
                raise ValueError(
                    f"dtypes names {key!r}, but the fields are {', '.join(label for label, _ in paths)}."
                )
        leaves, arrays, labels = [], [], []
        for (label, keys), leaf in zip(paths, structure.leaves(item, name), strict=True):
            array = backend.data(leaf, label)
            named = [dtypes[key] for key in keys if key in dtypes]
            if array.dtype.kind == "O" and not named:
                _refuse_objects(leaf, array, label)
            shape = array.shape[len(leading) :]
            leaves.append((shape, named[-1] if named else as_dtype(array.dtype)))
            arrays.append(array)
            labels.append(first_labels(leaf) if shape else ())
        if leading:
            _refuse_unstacked(structure, arrays, name, leading[0])
        return cls(backend, capacity, structure, leaves, name, labels)

    def to_json(self) -> State:
        return {
            "structure": self.structure.to_json(),
            "fields": [
                {"shape": list(field.shape), "dtype": dtype_name(field.dtype)}
                | ({"labels": list(field.labels)} if field.labels else {})
                for field in self.fields
            ],
        }

    @classmethod
    def from_json(cls, backend: Backend, capacity: int, state: Mapping[str, Any], name: str) -> Layout:
        leaves = [
            (tuple(whole_number(length, "shape") for length in field["shape"]), as_dtype(field["dtype"]))
            for field in state["fields"]
        ]
        structure = Structure.from_json(state["structure"], state.get("types", ()))
        labels = [tuple(map(str, field.get("labels", ()))) for field in state["fields"]]
        return cls(backend, capacity, structure, leaves, name, labels)

    def plan(self, key: Any, make: Callable[[], Plan]) -> Plan:
        """Return `make()`, which is kept in `plans` under `key`."""
        plan = self.plans.get(key)
        if plan is None:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            plan = self.plans[key] = make()
        return plan

    def fields_of(self, names: Iterable[Any], argument: str) -> list[Field]:
        """Return the leaves of these top-level fields, which came in `argument`."""
        for name in names:
            if name not in self.top:
                raise ValueError(
                    f"{argument} names {name!r}, but the {self.name}'s top-level fields are {list(self.top)}."
                )
        return [field for name in names for field in self.top[name][1]]

    def _intake_of(self, names: Iterable[Any], argument: str) -> Intake:
        fields = self.fields_of(names, argument)
        renamed = [field._replace(name=argument + field.name.removeprefix(self.name)) for field in fields]
        return Intake(self.backend, renamed, self.width)

    def part(self, values: Mapping[Any, Any], argument: str) -> tuple[Intake, list[Any]]:
        """Return the intake for the top-level fields in `values`, and their leaves."""
        names = tuple(values.keys())
        key = "part", argument, names
        intake = self.plans.get(key) or self.plan(key, partial(self._intake_of, names, argument))
        leaves: list[Any] = []
        for name in names:
            child = self.top[name][0]
            leaves += (
                [values[name]] if child.cls is None else child.leaves(values[name], f"{argument}[{name!r}]")
            )
        return intake, leaves
