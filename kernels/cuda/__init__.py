"""The CUDA kernels: the functions of `kernels.cpu`, each with a `Launcher` before the same arguments.

They return before the GPU has run, so with OK; the launcher hears of a rejected call later.
"""

from .alias import sample_alias, sample_excluding, sample_one_alias, sample_ranges, sample_rows
from .gather import check_written, find_windows, gather
from .mixture import read_mixture
from .priority import add_slots, draw_slots, draw_uniform, read_slots, remove_slots, update_slots
from .ring import append_items, append_steps, end_episodes, write_items
from .sparse import (
    distinct_negatives,
    distinct_neighbours,
    read_negatives,
    sample_negatives,
    sample_neighbours,
    walk_graph,
)
from .tree import fill, read, reduce, sample, sample_distinct, sample_one, search, write

__all__ = [
    "add_slots",
    "append_items",
    "append_steps",
    "check_written",
    "distinct_negatives",
    "distinct_neighbours",
    "draw_slots",
    "draw_uniform",
    "end_episodes",
    "fill",
    "find_windows",
    "gather",
    "read",
    "read_mixture",
    "read_negatives",
    "read_slots",
    "reduce",
    "remove_slots",
    "sample",
    "sample_alias",
    "sample_distinct",
    "sample_excluding",
    "sample_negatives",
    "sample_neighbours",
    "sample_one",
    "sample_one_alias",
    "sample_ranges",
    "sample_rows",
    "search",
    "update_slots",
    "walk_graph",
    "write",
    "write_items",
]
