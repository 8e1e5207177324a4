"""Kernels that read a ring."""

from __future__ import annotations

import numpy as np

from ..shared.layout import OK
from .elementwise import GATHER
from .launcher import Array, Launcher
from .protocol import CHECK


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


def gather(gpu: Launcher, rows: Array, slots: Array, columns: Array, out: Array) -> None:
    if out.size:
        gpu.driver.apply(GATHER.kernel, rows.view(np.uint32), slots, columns, out.view(np.uint32))
