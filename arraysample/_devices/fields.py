"""The leaves of a buffer's items as columns of rows of bytes, and casting host values to fit them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._arrays.casts import changed
from .._arrays.dtypes import is_extension, is_numeric
from .._checks.inputs import first_of

# A field of more bytes than this lies apart from the smaller ones, so that reading those stays cheap.
_WIDE = 512


class Field(NamedTuple):
    name: str  # As the user would spell it: item["obs"].
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # Bytes from the start of a packed row, which has all the fields.
    size: int  # Bytes.
    at: int  # Where a ring has the field of slot 0.
    stride: int  # Bytes from one slot of a ring to the next.
    labels: tuple[str, ...] = ()  # Those of its last axis, if the first item had a table there.

    def packed(self, width: int) -> Field:
        """Return the field as it lies in packed rows."""
        return self._replace(at=self.offset, stride=width)


# New values as the kernels take them: `source`, `plan`, their count, and the fields and leaves that they are.
New = tuple[Any, Any, int, Sequence[Field], Sequence[Any]]
# The axes before each field's own. None in the first place stands for any length.
Leading = tuple[int | None, ...]


class Stager(Protocol):
    """Puts the leaves of some fields in the form that one device's kernels take."""

    def quick(self, leaves: Sequence[Any], leading: Leading) -> New | None:
        """Stage leaves like some that were staged before, or return None."""

    def stage(self, leaves: Sequence[Any], arrays: Sequence[Any], leading: Leading, count: int) -> New:
        """Stage `leaves`, which the backend's `data` gave as `arrays` of the right shapes."""


def lay_out(leaves: Sequence[tuple[str, tuple[int, ...], np.dtype]], slots: int) -> tuple[list[Field], int]:
    """Return the fields for (name, shape, dtype) triples, in their order, and the width of a packed row.

    A ring has a bank of `slots` rows for the small fields, then one for the wide fields. In a row, sizes
    with more factors of two come first, which aligns every field without gaps.
    """
    sizes = [math.prod(shape) * dtype.itemsize for _, shape, dtype in leaves]
    unit = max(8, *(math.gcd(dtype.itemsize, 16) for _, _, dtype in leaves))
    order = sorted(range(len(leaves)), key=lambda number: -math.gcd(sizes[number], 16))
    fields, start = {}, 0
    for wide in (False, True):
        bank = [number for number in order if (sizes[number] > _WIDE) == wide]
        stride, within = -(-sum(sizes[number] for number in bank) // unit) * unit, 0
        for number in bank:
            fields[number] = Field(
                *leaves[number], start + within, sizes[number], start * slots + within, stride
            )
            within += sizes[number]
        start += stride
    return [fields[number] for number in range(len(leaves))], max(unit, start)


def banks(fields: Sequence[Field]) -> list[tuple[int, int, int, int]]:
    """Return the fewest `(at, stride, offset, size)` that cover the fields and nothing else."""
    spans: list[tuple[int, int, int, int]] = []
    for field in sorted(
        (field for field in fields if field.size and field.stride), key=lambda field: field.offset
    ):
        at, stride, offset, size = spans[-1] if spans else (0, 0, 0, 0)
        if (field.at, field.stride, field.offset) == (at + size, stride, offset + size):
            spans[-1] = at, stride, offset, size + field.size
        else:
            spans.append((field.at, field.stride, field.offset, field.size))
    return spans


def column(view: Callable[..., Any], rows: Any, field: Field, leading: tuple[int, ...]) -> Any:
    """Return a field in the first slots as a strided array, with `leading` axes. `view` is the backend's."""
    strides = [
        math.prod(shape[axis + 1 :]) * unit
        for shape, unit in ((leading, field.stride), (field.shape, field.dtype.itemsize))
        for axis in range(len(shape))
    ]
    return view(leading + field.shape, field.dtype, rows, 0 if 0 in leading else field.at, tuple(strides))


def as_stored(field: Field) -> Field:
    """Return the field as states hold it: as bytes, if its dtype is one that not all frameworks have."""
    if is_numeric(field.dtype) and not is_extension(field.dtype):
        return field
    return field._replace(shape=(*field.shape, field.dtype.itemsize), dtype=np.dtype(np.uint8))


def done_field(width: int) -> tuple[Field, int]:
    """Return a trajectory's flags as a field that no ring stores, and the width of rows that end in it."""
    return Field("done", (), np.dtype(bool), width + 8, 1, 0, 0), width + 16


def survival_error(label: str, value: Any, field: Field) -> ValueError:
    if field.name == "done":
        return ValueError(f"{label} is {value}; done must be true or false.")
    return ValueError(
        f"{label} is {value}, which would not survive in the field's dtype, {field.dtype}. The first item "
        "fixed that dtype; choose another with dtypes= when you build the buffer."
    )


def unwritten_error(label: str, slot: int) -> IndexError:
    """For a ring whose environments have written different numbers of rows."""
    return IndexError(f"{label} is {slot}, which is no written slot. Slot = row * num_envs + env.")


def cast_on_host(field: Field, values: np.ndarray) -> np.ndarray:
    """Return `values` in the field's dtype, or refuse one that would not survive."""
    if values.dtype == field.dtype:
        return values
    if values.size and values.dtype != object and is_numeric(field.dtype) and not is_numeric(values.dtype):
        # No entry is named, since in a list one string turns the numbers beside it into strings too.
        raise ValueError(f"{field.name} holds text or dates ({values.dtype}). Put numbers in their place.")
    lost = changed(values, field.dtype)
    if lost.any():
        raise survival_error(*first_of(lost, values, field.name), field)
    with np.errstate(all="ignore"):
        return (values.real if values.dtype.kind == "c" and field.dtype.kind != "c" else values).astype(
            field.dtype, "C"
        )


def pack_on_host(fields: Sequence[Field], leaves: Sequence[np.ndarray], count: int, width: int) -> np.ndarray:
    """Return `count` packed rows, flat, that hold each leaf in its field."""
    rows = np.zeros(count * width, np.uint8)
    for field, values in zip(fields, leaves, strict=True):
        leading = values.shape[: values.ndim - len(field.shape)]
        column(np.ndarray, rows, field.packed(width), leading)[...] = cast_on_host(field, values)
    return rows
