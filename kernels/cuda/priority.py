"""Slot policy kernels."""

from __future__ import annotations

import numpy as np

from ..shared.layout import OK
from .elementwise import IMPORTANCE_WEIGHTS
from .launcher import ONE_BLOCK, Array, Launcher, one_block, take_draws
from .protocol import ADD, LEAST, REMOVE, UPDATE
from .writes import write_batch

_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))


def add_slots(
    gpu: Launcher, nodes: Array, meta: Array, stamps: Array, indices: Array, priorities: Array
) -> int:
    call = gpu.new_call("add_slots")
    gpu.run(
        write_batch(gpu, call, nodes, meta, ADD, indices.size, indices, priorities, stamps=stamps, serials=1)
    )
    return OK


def remove_slots(gpu: Launcher, nodes: Array, meta: Array, stamps: Array, indices: Array) -> int:
    call = gpu.new_call("remove_slots")
    gpu.run(write_batch(gpu, call, nodes, meta, REMOVE, indices.size, indices, stamps=stamps))
    return OK


def update_slots(
    gpu: Launcher, nodes: Array, meta: Array, stamps: Array, indices: Array, drawn: Array, priorities: Array
) -> int:
    call = gpu.new_call("update_slots")
    gpu.run(
        write_batch(
            gpu, call, nodes, meta, UPDATE, indices.size, indices, priorities, stamps=stamps, drawn=drawn
        )
    )
    return OK


def draw_slots(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    stream: np.ndarray,
    strata: int,
    beta: float,
    indices: Array,
    weights: Array,
    drawn: Array,
) -> int:
    _draw(
        gpu,
        (nodes, meta, stamps),
        (*take_draws(stream, indices.size), strata, 0),
        beta,
        indices,
        weights,
        drawn,
    )
    return gpu.draw_outcome(meta, stream, indices.size)


def weigh_slots(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    beta: float,
    indices: Array,
    weights: Array,
    drawn: Array,
) -> None:
    _draw(gpu, (nodes, meta, stamps), (0, 0, 0, 1), beta, indices, weights, drawn)


def _draw(
    gpu: Launcher, slots: tuple, draws: tuple, beta: float, indices: Array, weights: Array, drawn: Array
) -> None:
    count = indices.size
    arguments = (*slots, *draws, beta, count, indices, weights, drawn, *gpu.new_call("draw_slots"))
    if count > ONE_BLOCK:
        gpu.status[LEAST : LEAST + 1].fill(_INFINITY_BITS)
        gpu.spread("draw_slots", count, *arguments)
        gpu.driver.apply(IMPORTANCE_WEIGHTS.kernel, indices, slots[0], gpu.status, beta, weights)
    elif count:
        gpu.driver.launch("draw_slots", 1, one_block(count), arguments)


def pick_slots(
    gpu: Launcher,
    nodes: Array,
    meta: Array,
    stamps: Array,
    indices: Array,
    slots: Array,
    weights: Array,
    drawn: Array,
) -> int:
    results = (slots, weights, drawn, *gpu.new_call("pick_slots"))
    gpu.spread("pick_slots", indices.size, nodes, meta, stamps, indices, indices.size, *results)
    return OK


def draw_uniform(
    gpu: Launcher,
    meta: Array,
    stamps: Array,
    stream: np.ndarray,
    indices: Array,
    weights: Array,
    drawn: Array,
) -> int:
    if indices.size:
        draws = (*take_draws(stream, indices.size), indices.size, indices, weights, drawn)
        gpu.spread("draw_uniform", indices.size, meta, stamps, *draws, *gpu.new_call("draw_slots"))
    return gpu.draw_outcome(meta, stream, indices.size)


def read_slots(
    gpu: Launcher, nodes: Array, meta: Array, stamps: Array, as_priority: int, indices: Array, out: Array
) -> int:
    call = gpu.new_call("read_priorities" if as_priority else "read_shares")
    gpu.spread("read_slots", out.size, nodes, meta, stamps, as_priority, indices, out.size, out, *call)
    return OK
