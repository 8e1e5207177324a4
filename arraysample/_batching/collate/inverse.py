"""Split a batch back into its items."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice, pairwise, repeat
from typing import Any

import numpy as np

from ..._arrays.arrow import is_column, read
from ..._arrays.frameworks import Array
from ..._arrays.host import to_numpy
from ..._arrays.native import reshape, take
from ..._arrays.segments import offsets_of
from ..._nesting.containers import check_depth, members, step
from ..sequences import Padded
from ..stacking import is_leaf, leaf_shape, rows_of
from .columns import PerItem, Stacked, described, part_of, remedy_for
from .names import Names, field_names, names_of


def decollate(batch: Any, keep: Names = ()) -> list[Any]:
    """Split a batch along its first axis into a list of items. The inverse of `collate`.

    Numbers and padded lists come back as arrays, and rows may be views of the batch.

    Args:
        batch: An array of B rows, or containers that hold such arrays and lists of B strings or numbers.
            A `Padded` gives its rows without their padding, on whichever side and axes that is.
        keep: The names of fields that are sequences of B values, to hand out as they are. None by default.

    Raises:
        ValueError: The fields have different numbers of rows, or none tells the size.

    >>> decollate(collate([{"id": "a", "x": [5, 6]}, {"id": "b", "x": [7]}], pad="x"))
    [{'id': 'a', 'x': array([5, 6])}, {'id': 'b', 'x': array([7])}]
    """
    return Splitter(field_names(keep, "keep")).split(batch)


class Splitter:
    """Finds each field's rows, and checks that their counts agree before any item is built."""

    rebuild = staticmethod(part_of)

    def __init__(self, keep: frozenset[Hashable]) -> None:
        self._keep = keep
        self._first: tuple[int, str] | None = None

    def split(self, batch: object) -> list[Any]:
        items = self._parts(batch, "batch", 0)
        if self._first is None:
            raise ValueError("batch holds no array or list of values, so its size is unknown.")
        return list(islice(items, self._first[0]))

    def rows(self, array: Array) -> Sequence[Array]:
        return rows_of(array)

    def _parts(self, value: Any, path: str, depth: int) -> Iterable[Any]:
        """Return each item's part of a field, without end if the field does not tell their number."""
        if value is None or isinstance(value, (str, bytes)):
            return repeat(value)
        if isinstance(value, PerItem) or _is_plain_column(value):
            return self._counted(value, path)
        if isinstance(value, Padded) and type(value) is not Stacked and len(leaf_shape(value.mask)) >= 2:
            return self._counted(_unpadded(value, path), path)
        if is_leaf(value := read(value, path) if is_column(value) else value):
            if not leaf_shape(value):
                raise ValueError(f"{path} is a single number, so it has no rows. Leave it out of the batch.")
            return self._counted(self.rows(value), path)
        if (parts := members(value)) is None:
            remedy = remedy_for(value, "Name the list that holds it in keep=.")
            raise TypeError(f"{path} is {described(value)}. {remedy}")
        check_depth(depth + 1, "batch")
        columns = []
        for position, (key, child) in enumerate(zip(*parts, strict=True)):
            kept = child is not None and self._keep.intersection(names_of(value, key, position, depth))
            inner = path + step(value, key)
            columns.append(self._kept(child, inner) if kept else self._parts(child, inner, depth + 1))
        rows = zip(*columns, strict=False) if columns else repeat(())
        return (self.rebuild(value, parts[0], row) for row in rows)

    def _kept(self, value: object, path: str) -> Sequence[Any]:
        has_rows = is_leaf(value) and leaf_shape(value)
        if not has_rows and (isinstance(value, (str, bytes)) or not isinstance(value, Sequence)):
            raise TypeError(f"{path} is {described(value)}; a kept field must be a sequence of B.")
        return self._counted(rows_of(value), path)

    def _counted(self, rows: Sequence[Any], path: str) -> Sequence[Any]:
        self._first = self._first or (len(rows), path)
        if len(rows) != self._first[0]:
            raise ValueError(
                f"{path} has {len(rows)} rows but {self._first[1]} has {self._first[0]}. Every field needs "
                "one row per item; name a list of per-item values in keep=."
            )
        return rows


def _is_plain_column(value: Any) -> bool:
    """Whether `value` is a list of strings, numbers or Nones, as other libraries' collate functions leave."""
    if type(value) not in (list, tuple) or not value:
        return False
    return all(member is None or isinstance(member, (str, bytes, int, float, np.generic)) for member in value)


def _unpadded(padded: Padded, path: str) -> list[Array]:
    mask, shape = to_numpy(padded.mask).astype(bool), leaf_shape(padded.data)
    joined, rest = shape[: mask.ndim], shape[mask.ndim :]
    # Between the batch's axis and the last, a mask has 1 for an axis that is not padded.
    whole = [axis for axis in range(1, mask.ndim - 1) if mask.shape[axis] == 1]
    if mask.shape != tuple(1 if axis in whole else size for axis, size in enumerate(joined)):
        raise ValueError(f"{path}.data has shape {shape} but {path}.mask has {mask.shape}. Cut both alike.")
    sizes, axes = np.empty((len(mask), mask.ndim - 1), np.int64), range(1, mask.ndim)
    for axis in axes:
        held = mask.any(axis=tuple(other for other in axes if other != axis))
        sizes[:, axis - 1] = joined[axis] if axis in whole else held.sum(axis=1)
    places = np.broadcast_to(mask, joined)
    counts = places.sum(axis=tuple(axes), dtype=np.int64)
    if (uneven := counts != sizes.prod(axis=1)).any():
        raise ValueError(
            f"{path}.mask[{uneven.argmax()}] is not a rectangle, so that item is no one array. "
            "Pass padded._asdict() to split its data and its mask as they are."
        )
    rows = take(reshape(padded.data, (math.prod(joined), *rest)), np.flatnonzero(places))
    parts = [rows[start:stop, ...] for start, stop in pairwise(offsets_of(counts).tolist())]
    return [reshape(part, (*own, *rest)) for part, own in zip(parts, sizes.tolist(), strict=True)]
