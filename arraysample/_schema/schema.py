"""What the first item fixes: the containers, shapes and dtypes of all items, and their places in a ring."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import as_dtype, dtype_name, is_numeric
from .._arrays.frameworks import Framework
from .._arrays.host import check_holds
from .._checks.arguments import flag, one_of, whole_number
from .._nesting.containers import labelled, members
from .._nesting.structure import Structure
from ..kernels.shared.columns import Column
from .fields import REFERENCE, Field, Varying, lay_out


def field_names(names: Any, argument: str) -> list[Any]:
    """Return one name or a collection of them as a list without repeats."""
    if names is None:
        raise TypeError(f'{argument} is None; pass names of top-level fields, such as ["obs"].')
    return list(
        dict.fromkeys(names if isinstance(names, Iterable) and not isinstance(names, str) else [names])
    )


def named_values(values: Any, argument: str) -> Mapping[Any, Any]:
    """Return an argument that gives values for some top-level fields as a dict."""
    if type(values) is dict:
        return values
    parts = None if type(values) in (list, tuple) else members(labelled(values) or values)
    if parts is None:
        raise TypeError(f'{argument} is a {type(values).__name__}; pass a mapping such as {{"obs": values}}.')
    return dict(zip(*parts, strict=True))


def _field_to_json(field: Field) -> dict[str, Any]:
    values = field.varying or field
    entry: dict[str, Any] = {"shape": list(values.shape), "dtype": dtype_name(values.dtype)}
    if field.varying:
        entry |= {"form": field.varying.form, "compressed": field.varying.compressed}
    return entry | {"labels": list(field.labels)} if field.labels else entry


def _field_from_json(label: str, entry: Mapping[str, Any]) -> Field:
    shape, dtype = tuple(whole_number(length, "shape") for length in entry["shape"]), as_dtype(entry["dtype"])
    labels = tuple(map(str, entry.get("labels", ())))
    if "form" not in entry:
        return Field(label, shape, dtype, labels)
    form = one_of(entry["form"], "form", ("array", "ragged", "str", "bytes"))
    return Field(
        label, *REFERENCE, labels, Varying(form, shape, dtype, flag(entry["compressed"], "compressed"))
    )


class Schema:
    """The fields of the items in a ring of `capacity` slots. `name` is what errors call an item.

    The ring takes `size` bytes. It has one slot more, which always holds zeros.
    """

    def __init__(self, name: str, capacity: int, structure: Structure, fields: Sequence[Field]) -> None:
        if not fields:
            raise ValueError(f"{name} holds no array or number.")
        for field in fields:
            dtype = (field.varying or field).dtype
            if not (is_numeric(dtype) or dtype.kind in "mMSU"):
                raise TypeError(
                    f"{field.name} has dtype {dtype}; a buffer holds arrays, numbers and text, in containers."
                )
            if dtype.itemsize == 0:
                raise TypeError(
                    f'{field.name} has dtype {dtype}, which holds nothing. Give a length, as in "U16".'
                )
        self.name, self.structure = name, structure
        self.fields, self.width = lay_out(fields, capacity + 1)
        self.size = (capacity + 1) * self.width
        self.varying = [field for field in self.fields if field.varying]
        # A row of `finals` is a packed row, a flag for each field, and in its last byte one for them all.
        self.final_width = self.width + (len(fields) // 16 + 1) * 16
        remaining = iter(self.fields)
        # Each top-level field's own structure and leaves.
        self.top: dict[Any, tuple[Structure, list[Field]]] = {
            key: (child, list(itertools.islice(remaining, child.leaf_count)))
            for key, child in zip(structure.keys, structure.children, strict=True)
        }

    def to_json(self) -> dict[str, Any]:
        return {"structure": self.structure.to_json(), "fields": list(map(_field_to_json, self.fields))}

    @classmethod
    def from_json(cls, name: str, capacity: int, state: Mapping[str, Any]) -> Schema:
        structure = Structure.from_json(state["structure"], state.get("types", ()))
        pairs = zip(structure.paths(name), state["fields"], strict=True)
        return cls(name, capacity, structure, [_field_from_json(label, entry) for (label, _), entry in pairs])

    def check_held(self, framework: Framework) -> None:
        for field in self.fields:
            check_holds((field.varying or field).dtype, framework)

    def refuse_varying(self, place: str, remedy: str) -> None:
        """For a `place` that holds only fields of a fixed size."""
        if self.varying:
            raise ValueError(
                f"{self.varying[0].name} varies in size, as text and ragged or compressed fields do, and "
                f"{place} cannot hold that. {remedy}"
            )

    def column_of(self, field: Field) -> Column:
        """Return what the kernels know of a field before they are told where its values are."""
        column = Column(field.at, field.stride, field.size, kept=field.offset, flag=self.width + field.number)
        if field.dtype.char not in "efdFD" and field.dtype.name != "bfloat16":
            return column
        infinity = np.array(np.inf, field.dtype).real
        return column._replace(unit=infinity.itemsize, infinity=infinity.view(f"i{infinity.itemsize}").item())

    def fields_of(self, names: Iterable[Any], argument: str) -> list[Field]:
        """Return the leaves of these top-level fields, which came in `argument`."""
        for name in names:
            if name not in self.top:
                raise ValueError(
                    f"{argument} names {name!r}, but the {self.name}'s top-level fields are {list(self.top)}."
                )
        return [field for name in names for field in self.top[name][1]]

    def fields_in(self, names: Iterable[Any], argument: str) -> list[Field]:
        """`fields_of`, named as parts of `argument`."""
        fields = self.fields_of(names, argument)
        return [field._replace(name=argument + field.name.removeprefix(self.name)) for field in fields]

    def leaves_in(self, values: Mapping[Any, Any], argument: str) -> list[Any]:
        """Return the leaves of `values`, whose keys are top-level fields."""
        leaves: list[Any] = []
        for name, value in values.items():
            child = self.top[name][0]
            leaves += [value] if child.cls is None else child.leaves(value, f"{argument}[{name!r}]")
        return leaves
