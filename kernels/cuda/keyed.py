"""The kernels that only JAX calls. Reading its key or beta on the host would mean a wait."""

from __future__ import annotations

import numpy as np

from .launcher import Array, Launcher, one_block
from .protocol import REPORT_WORDS
from .twins import twin

keyed_sample = twin("keyed_sample", called="sample")
keyed_alias, unround_total, narrow_float64 = map(twin, ("keyed_alias", "unround_total", "narrow_float64"))
keyed_windows, expect = twin("keyed_windows"), twin("expect", lambda: 1)


def keyed_draw_slots(gpu: Launcher, *arguments: Array) -> None:
    *given, indices, weights, drawn = arguments
    results = indices.size, indices, weights, drawn, gpu.driver.empty(REPORT_WORDS, np.int64)
    call = gpu.new_call("draw_slots")
    gpu.driver.launch("keyed_draw_slots", 1, one_block(indices.size), (*given, *results, *call))


def widen_int32(gpu: Launcher, values: Array, out: Array) -> None:
    gpu.driver.copy(out, values)


narrow_int64 = widen_int32


def widen_float32(gpu: Launcher, values: Array, out: Array) -> None:
    gpu.spread("widen", out.size, values, out.size, out)
