"""Storing large values from the host without a second copy of them, where the kernels cannot read them.

A piece at a time is converted into scratch, and given to the kernel. Everything is checked first, and no
signal handler runs between two pieces. So the call is still whole or undone.
"""

from __future__ import annotations

import collections
import contextlib
import operator
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._arrays.casts import changed, surviving_range
from .._schema.fields import Field
from ..kernels.shared.columns import as_words
from .staged import Staged

PIECE_BYTES = 1 << 20  # The scratch stays in the cache.

Call = partial[Any]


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
        ready = ([scratch[:size] for scratch, _ in pairs], new.uploader) if new.uploader else (b"", words)
        calls += calls_for(slice(part.start * each, part.stop * each), *ready)
    return calls


@contextlib.contextmanager
def _handlers_deferred() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    in_python: dict[int, Any] = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: list[Any] = []
    try:
        for number in in_python:
            signal.signal(number, lambda *arguments: arrived.append(arguments))
        yield
    finally:
        for number, handler in in_python.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            in_python[number](number, frame)


def run_whole(calls: Sequence[Call], in_python: bool = False) -> None:
    """The CPU's calls are C functions, between which Python runs no handler. A GPU's are `in_python`."""
    defers = in_python and threading.current_thread() is threading.main_thread()
    with np.errstate(all="ignore"), _handlers_deferred() if defers else contextlib.nullcontext():
        collections.deque(map(partial.__call__, calls), 0)
