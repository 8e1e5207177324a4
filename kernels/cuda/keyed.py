"""The kernels that only JAX calls. Reading its key or beta on the host would mean a wait."""

from __future__ import annotations

import numpy as np

from .launcher import Array, Launcher, one_block
from .protocol import REPORT_WORDS


def keyed_sample(gpu: Launcher, nodes: Array, meta: Array, key: Array, strata: int, out: Array) -> None:
    gpu.spread("keyed_sample", out.size, nodes, meta, key, strata, out.size, out, *gpu.new_call("sample"))


def keyed_alias(gpu: Launcher, table: Array, key: Array, out: Array) -> None:
    gpu.spread("keyed_alias", out.size, table, table.size, key, out.size, out)


def keyed_draw_slots(gpu: Launcher, *arguments: Array) -> None:
    *given, indices, weights, drawn = arguments
    results = indices.size, indices, weights, drawn, gpu.driver.empty(REPORT_WORDS, np.int64)
    call = gpu.new_call("draw_slots")
    gpu.driver.launch("keyed_draw_slots", 1, one_block(indices.size), (*given, *results, *call))


def unround_total(gpu: Launcher, nodes: Array, meta: Array, targets: Array) -> None:
    gpu.spread("unround_total", targets.size, nodes, meta, targets, targets.size)


def copy_into(gpu: Launcher, values: Array, out: Array, start: int = 0) -> None:
    gpu.driver.copy(out, values[start : start + out.size])


widen_int32 = narrow_int64 = copy_into


def widen_float32(gpu: Launcher, values: Array, out: Array) -> None:
    gpu.spread("widen", out.size, values, out.size, out)


def narrow_float64(gpu: Launcher, values: Array, out: Array) -> None:
    gpu.spread("narrow", out.size, values, out.size, out)
