"""One hop of a sampled subgraph. The functions that return a count wait for it."""

from __future__ import annotations

import numpy as np

from .launcher import Array, Launcher, one_block
from .twins import twin


def _running_sums(gpu: Launcher, values: Array) -> int:
    """Replace each value by the sum of those before it, and return the last sum."""
    threads = one_block(values.size)
    gpu.driver.launch(
        "running_sums", 1, threads, (values, values.size - 1, gpu.driver.empty(threads, np.int64))
    )
    return values[-1:].get().item()


def mark_nodes(gpu: Launcher, marks: Array, nodes: Array, present: bool) -> None:
    gpu.spread("mark_nodes", nodes.size, marks, nodes, nodes.size, 0, int(present))


def count_edges(
    gpu: Launcher, offsets: Array, frontier: Array, fanout: int, replace: bool, bounds: Array
) -> int:
    gpu.spread("count_edges", frontier.size, offsets, frontier, frontier.size, fanout, int(replace), bounds)
    return _running_sums(gpu, bounds)


draw_edges = twin("draw_edges", lambda frontier: frontier.size)


def place_sources(gpu: Launcher, marks: Array, nodes: Array, known: int, sources: Array) -> int:
    count, new_before = sources.size, gpu.driver.empty(sources.size + 1, np.int64)
    gpu.spread("mark_nodes", count, marks, sources, count, known, 1)
    gpu.spread("flag_new_nodes", count, marks, sources, count, known, new_before)
    new = _running_sums(gpu, new_before)
    gpu.spread("place_sources", count, marks, sources, count, known, new_before, nodes)
    mark_nodes(gpu, marks, nodes[: known + new], True)  # A place is never after its claim, so it wins.
    return known + new
