"""The CUDA kernels: the functions of `kernels.cpu`, each with a `Launcher` before the same arguments.

They return before the GPU has run, so with OK; the launcher hears of a rejected call later.
"""

from .alias import sample_alias, sample_excluding, sample_ranges, sample_rows
from .gather import check_written, find_windows, gather
from .priority import add_slots, draw_slots, draw_uniform, read_slots, remove_slots, update_slots
from .ring import append_items, append_steps, end_episodes, write_items
from .tree import fill, read, reduce, sample, sample_distinct, search, write

__all__ = [
    "add_slots",
    "append_items",
    "append_steps",
    "check_written",
    "draw_slots",
    "draw_uniform",
    "end_episodes",
    "fill",
    "find_windows",
    "gather",
    "read",
    "read_slots",
    "reduce",
    "remove_slots",
    "sample",
    "sample_alias",
    "sample_distinct",
    "sample_excluding",
    "sample_ranges",
    "sample_rows",
    "search",
    "update_slots",
    "write",
    "write_items",
]
