"""Storing large values of another dtype or layout on the CPU, without a second copy of them.

A piece at a time is converted into scratch, and given to the kernel. Everything is checked first, and all the
pieces then run in one C loop, where Python runs no signal handler. So the call is still whole or undone.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._arrays.casts import changed, surviving_range
from .fields import Field, New, cast_on_host

PIECE_BYTES = 1 << 20  # The scratch stays in the cache.


def _checked(field: Field, array: np.ndarray, parts: Sequence[slice]) -> np.ndarray:
    """Return values that `np.copyto` can cast to the field, or refuse one that would not survive."""
    if not {array.dtype.kind, field.dtype.kind} <= set("biuf"):
        return cast_on_host(field, array)
    if surviving_range(array.dtype, field.dtype) and any(
        changed(array[part], field.dtype).any() for part in parts
    ):
        cast_on_host(field, array)  # It raises, with the value's place in the whole array.
    return array


def store_in_pieces(
    staged: Sequence[New], calls_for: Callable[..., Sequence[partial[Any]]], unit: int = 1
) -> None:
    """Cut values that were staged for the same items along their first axis, and store each piece.

    `calls_for(items, source, plan, ...)` returns the calls that store a slice of the items, given a `source`
    and a `plan` for each of `staged`. They must be unable to refuse. A slice has a multiple of `unit` items.
    """
    _, _, count, _, (first, *_) = staged[0]
    length, each = len(first), count // len(first)
    least, width = max(1, unit // each), sum(field.size for new in staged for field in new[3])
    step = min(length, least * max(1, PIECE_BYTES // (least * each * width)))
    parts = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    pairs, arguments = [], []
    for *_, fields, arrays in staged:
        plan = []
        for field, array in zip(fields, arrays, strict=False):
            scratch = np.empty((step, *array.shape[1:]), field.dtype)
            pairs.append((scratch, _checked(field, array, parts)))
            plan.append((field.at, field.stride, field.size, scratch.ctypes.data, field.size, 0))
        arguments += [b"", np.array(plan, np.int64).reshape(-1, 6)]
    calls: list[partial[Any]] = []
    for part in parts:
        size = part.stop - part.start
        calls += [partial(np.copyto, scratch[:size], array[part], "unsafe") for scratch, array in pairs]
        calls += calls_for(slice(part.start * each, part.stop * each), *arguments)
    with np.errstate(all="ignore"):
        collections.deque(map(partial.__call__, calls), 0)
