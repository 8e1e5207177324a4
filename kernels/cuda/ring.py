"""Kernels for a ring of rows: `rows` is uint8 `[capacity, row bytes]`, and a row is whole 8-byte words."""

from __future__ import annotations

import numpy as np

from ..shared.layout import OK
from ..shared.trajectory import AHEAD, BACK, most_changes
from .elementwise import GATHER, SCATTER
from .launcher import Array, Launcher
from .protocol import ADD, AT_CURSOR, CHANGED
from .writes import write_batch


def _check_casts(gpu: Launcher, call: tuple[Array, Array, int]) -> None:
    for values, *rule in gpu.casts:
        gpu.spread("check_cast", values.size, values, values.size, *rule, *call)


def _scatter(gpu: Launcher, meta: Array, rows: Array, new_rows: Array, ticket: int) -> None:
    """Copy as many of the last rows as fit to just before the cursor, which has moved already."""
    kept = new_rows[-rows.size :] if new_rows.size > rows.size else new_rows
    words = kept.view(np.uint64)
    gpu.driver.apply(
        SCATTER.kernel, words, words.size, rows.shape[1] // 8, meta, gpu.status, ticket, rows.view(np.uint64)
    )


def append_items(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    rows: Array,
    new_rows: Array,
    priorities: Array,
    alpha: float,
    eps: float,
    high: float,
) -> int:
    call = gpu.new_call("append_items")
    _check_casts(gpu, call)
    count = new_rows.size // rows.shape[1]
    write_batch(
        gpu,
        call,
        nodes,
        meta,
        ADD,
        count,
        values=priorities,
        high=high,
        stamps=stamps,
        alpha=alpha,
        eps=eps,
        source=AT_CURSOR,
        advance=count,
    )
    _scatter(gpu, meta, rows, new_rows, call[-1])
    return OK


def append_steps(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    rows: Array,
    new_rows: Array,
    marks: Array,
    rules: Array,
    done: Array,
    alpha: float,
    eps: float,
) -> None:
    call = status, _, ticket = gpu.new_call("append_steps")
    _check_casts(gpu, call)
    envs, most = done.size, most_changes(rules.item(BACK), rules.item(AHEAD))
    changes = gpu.driver.empty(envs * most, np.int64)
    gpu.spread("record_steps", envs, meta, marks, gpu.uploaded(rules), done, changes, most, status, ticket)
    write_batch(
        gpu,
        call,
        nodes,
        meta,
        ADD,
        changes.size,
        changes,
        stamps=stamps,
        alpha=alpha,
        eps=eps,
        source=CHANGED,
        advance=envs,
    )
    _scatter(gpu, meta, rows, new_rows, ticket)


def find_windows(
    gpu: Launcher,
    marks: Array,
    rules: Array,
    lines: Array,
    indices: Array,
    slots: Array,
    masks: Array,
    steps: Array,
) -> None:
    tables = (gpu.uploaded(rules), lines, len(lines))
    work = indices.size * max(1, len(lines))
    gpu.spread("find_windows", work, marks, *tables, indices, indices.size, slots, masks, steps)


def check_filled(gpu: Launcher, meta: Array, indices: Array, slots: Array) -> int:
    gpu.spread(
        "check_filled", indices.size, meta, indices, indices.size, slots, *gpu.new_call("check_filled")
    )
    return OK


def gather(gpu: Launcher, rows: Array, slots: Array, plan: Array, out: Array) -> None:
    if out.size:
        words = rows.view(np.uint32)
        gpu.driver.apply(GATHER.kernel, words, rows.shape[1], slots, plan, out.view(np.uint32))
