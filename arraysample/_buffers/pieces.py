"""Storing large values of another dtype or layout on the CPU, without a second copy of them.

A piece at a time is converted into scratch, and given to the kernel. Everything is checked first, and all the
pieces then run in one C loop, where Python runs no signal handler. So the call is still whole or undone.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._arrays.casts import changed, surviving_range
from .._schema.fields import Field
from ..kernels.shared.columns import as_words
from .staged import Staged

PIECE_BYTES = 1 << 20  # The scratch stays in the cache.

Call = partial[Any]  # Of a C function.


def _checked(field: Field, array: np.ndarray, parts: Sequence[slice]) -> np.ndarray:
    """Return values that an assignment can cast to the field, or refuse one that would not survive."""
    if not {array.dtype.kind, field.dtype.kind} <= set("biuf"):
        return field.cast(array)
    if surviving_range(array.dtype, field.dtype) and any(
        changed(array[part], field.dtype).any() for part in parts
    ):
        field.cast(array)  # It raises, with the value's place in the whole array.
    return array


def in_pieces(new: Staged, calls_for: Callable[..., Sequence[Call]], unit: int = 1) -> list[Call]:
    """Check staged values, cut them along their first axis, and return the calls that store each piece.

    `calls_for(items, source, columns)` returns those that store a slice of the items once it is converted.
    They must be unable to refuse. A slice has a multiple of `unit` items.
    """
    length, each = new.axes[0], new.count // new.axes[0]
    least, width = max(1, unit // each), sum(field.size for field in new.fields)
    step = min(length, least * max(1, PIECE_BYTES // (least * each * width)))
    parts = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    pairs, columns = [], []
    for field, column, array in zip(new.fields, new.source, new.leaves, strict=True):
        scratch = np.empty((step, *array.shape[1:]), field.dtype)
        pairs.append((scratch, _checked(field, array, parts)))
        columns.append(column._replace(start=scratch.ctypes.data, step=field.size))
    calls: list[Call] = []
    words = as_words(columns)
    for part in parts:
        size = part.stop - part.start
        # Not `np.copyto`, whose dispatcher is Python.
        calls += [partial(operator.setitem, scratch[:size], ..., array[part]) for scratch, array in pairs]
        calls += calls_for(slice(part.start * each, part.stop * each), b"", words)
    return calls


def run_whole(calls: Sequence[Call]) -> None:
    with np.errstate(all="ignore"):
        collections.deque(map(partial.__call__, calls), 0)
