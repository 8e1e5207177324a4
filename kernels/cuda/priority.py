"""Prioritized replay kernels."""

from __future__ import annotations

import numpy as np

from ..shared.layout import OK
from .elementwise import IMPORTANCE_WEIGHTS
from .launcher import ONE_BLOCK, Array, Launcher, one_block
from .protocol import ADD, LEAST, REMOVE, UPDATE
from .writes import write_batch

_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))


def add_slots(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    indices: Array,
    priorities: Array,
    alpha: float,
    eps: float,
    high: float,
) -> int:
    call = gpu.new_call("add_slots")
    write_batch(
        gpu,
        call,
        nodes,
        meta,
        ADD,
        indices.size,
        indices,
        priorities,
        high=high,
        stamps=stamps,
        alpha=alpha,
        eps=eps,
    )
    return OK


def remove_slots(gpu: Launcher, nodes: Array, meta: Array, stamps: Array, indices: Array) -> int:
    write_batch(gpu, gpu.new_call("remove_slots"), nodes, meta, REMOVE, indices.size, indices, stamps=stamps)
    return OK


def update_slots(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    indices: Array,
    drawn: Array,
    priorities: Array,
    alpha: float,
    eps: float,
    high: float,
) -> int:
    call = gpu.new_call("update_slots")
    write_batch(
        gpu,
        call,
        nodes,
        meta,
        UPDATE,
        indices.size,
        indices,
        priorities,
        0.0,
        high,
        stamps,
        drawn,
        alpha,
        eps,
    )
    return OK


def draw_slots(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    key: int,
    counter: int,
    strata: int,
    beta: float,
    indices: Array,
    weights: Array,
    drawn: Array,
) -> int:
    count = indices.size
    call = gpu.new_call("draw_slots")
    arguments = (nodes, meta, stamps, key, counter, strata, beta, count, indices, weights, drawn, *call)
    if count > ONE_BLOCK:
        gpu.status[LEAST : LEAST + 1].fill(_INFINITY_BITS)
        gpu.spread("draw_slots", count, *arguments)
        gpu.driver.apply(IMPORTANCE_WEIGHTS.kernel, indices, nodes, gpu.status, beta, weights)
    elif count:
        gpu.driver.launch("draw_slots", 1, one_block(count), arguments)
    return OK
