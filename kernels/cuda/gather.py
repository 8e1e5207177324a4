"""Kernels that read a ring."""

from __future__ import annotations

from collections.abc import Sequence

from ..shared.layout import OK
from .launcher import Array, Launcher
from .protocol import ARRAYS, CHECK


def find_windows(
    gpu: Launcher,
    marks: Array,
    written: Array,
    rules: Array,
    probes: Array,
    key: int,
    counter: int,
    indices: Array,
    slots: Array,
    masks: Array,
    steps: Array,
) -> None:
    tables = (marks, written, gpu.uploaded(rules), probes, len(probes))
    gpu.spread("find_windows", slots.size, *tables, key, counter, indices, indices.size, slots, masks, steps)


def check_written(gpu: Launcher, written: Array, capacity: int, indices: Array, slots: Array) -> int:
    checked = (written, written.size, capacity, indices, indices.size, slots)
    gpu.spread(
        "check_slots", indices.size, *checked, None, None, 0, None, CHECK, *gpu.new_call("check_written")
    )
    return OK


def gather(gpu: Launcher, rows: Array, slots: Array, columns: Array, out: Sequence[Array]) -> None:
    """Here each column has an array of its own, so that a framework can free and track each."""
    for first in range(0, len(out), ARRAYS):
        arrays = out[first : first + ARRAYS]
        most, unused = max([array.size for array in arrays]), [None] * (ARRAYS - len(arrays))
        gpu.spread("gather", most, rows, slots, columns, first, len(arrays), *arrays, *unused)
