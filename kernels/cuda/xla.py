"""The functions of `kernels.cpu.xla` for a GPU, on one lane's operands and then its results.

State comes as uint32, which is viewed here as what it holds. Nothing waits for the GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import priority, ring, tree
from .gather import gather
from .launcher import Array, Launcher, one_block
from .protocol import REPORT_WORDS


class Settings(NamedTuple):
    """What `kernels.cpu.xla_frame` says of the same words."""

    entries: int
    option: int
    limit: int
    bound: float
    starts: tuple[int, ...]  # Where a gather puts each field, and then where it ends.
    stager: Callable[[Any], Any]  # Takes the driver, and gives the `ring.Plan` for fields as bytes.


def _indices(gpu: Launcher, given: Array) -> Array:
    if given.dtype != np.int32:
        return given.view(np.int64)
    wide = gpu.driver.empty(given.size, np.int64)
    gpu.driver.copy(wide, given)
    return wide


def _to_write(given: Array) -> Array:
    """The write kernel takes float32 as it is."""
    return given if given.dtype == np.float32 else given.view(np.float64)


def _values(gpu: Launcher, given: Array) -> Array:
    """Return a copy as float64."""
    given = _to_write(given)
    wide = gpu.driver.empty(given.size, np.float64)
    if given.dtype == np.float32:
        gpu.spread("widen", wide.size, given, wide.size, wide)
    else:
        gpu.driver.copy(wide, given)
    return wide


def _room(gpu: Launcher, out: Array) -> Array:
    """Return where a kernel can put the 64-bit numbers that `_give` then moves to `out`."""
    return out if out.itemsize == 8 else gpu.driver.empty(out.size, f"{out.dtype.kind}8")


def _give(gpu: Launcher, wide: Array, out: Array) -> None:
    if out.dtype == np.float32:
        gpu.spread("narrow", out.size, wide, out.size, out)
    elif wide is not out:
        gpu.driver.copy(out, wide)


def _tree(nodes: Array, meta: Array) -> tuple[Array, Array]:
    return nodes.view(np.float64), meta.view(np.int64)


def write(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    indices, values = _indices(gpu, operands[2]), _to_write(operands[3])
    tree.write(gpu, *_tree(*results), indices, values, 0.0, settings.bound)


def read(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    (nodes, indices), (out,) = operands, results
    wide = _room(gpu, out)
    tree.read(gpu, nodes.view(np.float64), settings.limit, -1, _indices(gpu, indices), wide)
    _give(gpu, wide, out)


def search(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    arrays, targets, (out,) = _tree(*operands[:2]), _values(gpu, operands[2]), results
    if settings.option:
        gpu.spread("unround_total", out.size, *arrays, targets, out.size)
    wide = _room(gpu, out)
    tree.search(gpu, *arrays, targets, wide)
    _give(gpu, wide, out)


def sample(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    (nodes, meta, key), (out,) = operands, results
    wide = _room(gpu, out)
    draws = (key.view(np.int64), settings.option, out.size, wide)
    gpu.spread("keyed_sample", out.size, *_tree(nodes, meta), *draws, *gpu.new_call("sample"))
    _give(gpu, wide, out)


def sample_alias(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    (table, key), (out,) = operands, results
    wide = _room(gpu, out)
    gpu.spread(
        "keyed_alias", out.size, table.view(np.uint64), settings.limit, key.view(np.int64), out.size, wide
    )
    _give(gpu, wide, out)


def append_items(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    (nodes, meta), (stamps, rows), count = _tree(*results[:2]), results[2:], settings.entries
    if nodes.size < stamps.size:  # Without a tree `nodes` is a stand-in, and must not size the scratch.
        nodes = nodes[:0]
    fields = operands[6:]
    priorities = _to_write(fields.pop()) if settings.option else None
    source = [field.view(np.uint8).reshape(count, -1) for field in fields]
    place = rows.view(np.uint8), _indices(gpu, operands[4]), None
    ring.append_items(
        gpu, nodes, meta, stamps, *place, source, settings.stager(gpu.driver), count, priorities
    )


def update_slots(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    stamps, indices, priorities = operands[2], _indices(gpu, operands[3]), _to_write(operands[4])
    drawn = operands[5] if settings.option else None
    priority.update_slots(gpu, *_tree(*results), stamps, indices, drawn, priorities)


def draw_items(gpu: Launcher, settings: Settings, operands: list[Array], results: list[Array]) -> None:
    (nodes, meta, stamps, rows, key, beta, plan), (out, weights, drawn, *fields) = operands, results
    wide, unread = _room(gpu, out), gpu.driver.empty(REPORT_WORDS, np.int64)
    draws = (key.view(np.int64), settings.option, _values(gpu, beta), settings.bound, out.size)
    arguments = (*_tree(nodes, meta), stamps, *draws, wide, weights, drawn, unread)
    gpu.driver.launch("keyed_draw_slots", 1, one_block(out.size), (*arguments, *gpu.new_call("draw_slots")))
    _give(gpu, wide, out)
    gathered = gpu.driver.empty(settings.starts[-1], np.uint8)
    gather(gpu, rows, wide, plan.view(np.int64), gathered)
    for field, start in zip(fields, settings.starts, strict=False):
        gpu.driver.copy(field.view(np.uint8), gathered[start : start + field.nbytes])
