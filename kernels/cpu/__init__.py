"""The CPU kernels. They take contiguous arrays, write into their outputs and return a fault code."""

from .alias import sample_alias, sample_excluding, sample_ranges, sample_rows
from .priority import add_slots, draw_slots, remove_slots, update_slots
from .ring import append_items, append_steps, check_filled, find_windows, gather
from .tree import fill, read, reduce, sample, sample_distinct, search, write

__all__ = [
    "add_slots",
    "append_items",
    "append_steps",
    "check_filled",
    "draw_slots",
    "fill",
    "find_windows",
    "gather",
    "read",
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
]
