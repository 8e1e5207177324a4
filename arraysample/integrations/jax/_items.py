"""A buffer's items: their containers and fields, and new values in the fields' dtypes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.casts import changed, surviving_range
from ..._arrays.dtypes import is_extension, is_numeric, same_size_integer
from ..._checks.inputs import first_of, host_array
from ..._nesting.containers import members
from ..._nesting.structure import Structure
from ..._schema.fields import Field
from ..._schema.schema import Schema
from ._inputs import in_jax

# A cast to one of these only rounds, as JAX's own arithmetic does, unless a float64 is beyond 3e38.
_WIDE_FLOATS = ("bfloat16", "float32", "float64", "complex64", "complex128")


def _survival_error(label: str, value: object, field: Field) -> ValueError:
    return ValueError(
        f"{label} is {value}, which would not survive in the field's dtype, {field.dtype}. example_item "
        "fixes that dtype, and JAX has none of 64 bits without x64."
    )


def cast(field: Field, array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Return values in the field's dtype, or refuse them if the cast could do more than round a float."""
    if array.dtype == field.dtype:
        return array
    if not isinstance(array, jax.core.Tracer):
        host = np.asarray(array)
        if (lost := changed(host, field.dtype)).any():
            raise _survival_error(*first_of(lost, host, field.name), field)
        return (host if field.dtype.kind == "c" else host.real).astype(field.dtype)
    real = isinstance(array.dtype, np.dtype) and (array.dtype.kind != "c" or field.dtype.kind == "c")
    if not (real and (field.dtype.name in _WIDE_FLOATS or not surviving_range(array.dtype, field.dtype))):
        raise TypeError(
            f"{field.name} is a traced {array.dtype}, whose values might not survive in the field's dtype, "
            f"{field.dtype}. Cast it with astype, or give example_item that dtype."
        )
    return array.astype(field.dtype)


class Items:
    """It is part of a pytree's structure, so those that describe the same items are equal."""

    def __init__(
        self, capacity: int, structure: Structure, kinds: Iterable[tuple[tuple[int, ...], np.dtype]]
    ) -> None:
        """`kinds` has each leaf's shape and dtype, which is narrowed if JAX runs without x64."""
        held = []
        for (label, _), (shape, dtype) in zip(structure.paths("example_item"), kinds, strict=True):
            if not (isinstance(dtype, np.dtype) and is_numeric(dtype)):
                raise TypeError(
                    f"{label} has dtype {dtype}; a buffer in JAX holds arrays of numbers, in dicts, tuples "
                    "and dataclasses. Store a key as jax.random.key_data(key)."
                )
            if is_extension(dtype) and (jnp.iinfo if "int" in dtype.name else jnp.finfo)(dtype).bits < 8:
                raise TypeError(f"{label} has dtype {dtype}, of which XLA packs several in a byte. Widen it.")
            name = "item" + label.removeprefix("example_item")
            held.append(Field(name, tuple(shape), jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))))
        self.schema = layout = Schema("item", capacity, structure, held)
        self.structure, self.fields, self.width, self.size = (
            structure,
            layout.fields,
            layout.width,
            layout.size,
        )
        # The fields as the kernels copy them. XLA can describe only NumPy's own dtypes to CuPy.
        self.copied = tuple(
            field._replace(dtype=np.dtype(same_size_integer(field.dtype)))
            if is_extension(field.dtype)
            else field
            for field in layout.fields
            if field.size
        )
        self._identity = json.dumps(layout.to_json()), *structure.types()

    @classmethod
    def like(cls, capacity: int, example: Any) -> Items:
        structure = Structure.of(example)
        leaves = [
            leaf if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)) else host_array(leaf, label)
            for (label, _), leaf in zip(
                structure.paths("example_item"), structure.leaves(example, "example_item"), strict=True
            )
        ]
        return cls(capacity, structure, [(leaf.shape, leaf.dtype) for leaf in leaves])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Items) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return ", ".join(f"{field.name}: {field.dtype}{list(field.shape)}" for field in self.fields)

    def check_held(self) -> None:
        """Refuse fields of 64 bits once x64 is off, since JAX would give the kernels narrower arrays."""
        for field in self.fields:
            if jax.dtypes.canonicalize_dtype(field.dtype) != field.dtype:
                raise ValueError(
                    f"{field.name} has dtype {field.dtype}, which JAX lacks now that x64 is off. Turn it on "
                    "again, or rebuild the buffer with from_state_dict(buffer.state_dict())."
                )

    def take(self, items: Any, batched: bool) -> tuple[int, list[jax.Array | np.ndarray]]:
        """Return the number of items, which is 1 unless they are `batched`, and each `copied` field, flat."""
        self.check_held()
        arrays: list[jax.Array | np.ndarray] = []
        for field, leaf in zip(self.fields, self.structure.leaves(items, "item"), strict=True):
            if not isinstance(leaf, (list, tuple)) and members(leaf):
                raise ValueError(
                    f"{field.name} is a {type(leaf).__name__}, but example_item has an array there."
                )
            array = in_jax(leaf)
            if array is None:
                array = host_array(leaf, field.name)
            if batched and array.ndim == 0:
                raise ValueError(f"{field.name} is one number; every field needs a leading batch axis.")
            leading = (arrays[0] if arrays else array).shape[:1] if batched else ()
            if array.shape != leading + field.shape:
                why = f"{leading[0]} rows of example_item's shape" if batched else "as in example_item"
                raise ValueError(
                    f"{field.name} has shape {array.shape}; it must be {leading + field.shape}, {why}."
                )
            arrays.append(cast(field, array))
        filled = zip(
            (array for array, field in zip(arrays, self.fields, strict=True) if field.size),
            self.copied,
            strict=True,
        )
        return len(arrays[0]) if batched else 1, [array.ravel().view(field.dtype) for array, field in filled]

    def build(self, shape: tuple[int, ...], copied: Iterable[jax.Array]) -> Any:
        """Return items of this leading shape from their `copied` fields."""
        remaining = iter(copied)
        return self.structure.build(
            (next(remaining).view(field.dtype) if field.size else jnp.zeros(0, field.dtype)).reshape(
                shape + field.shape
            )
            for field in self.fields
        )
