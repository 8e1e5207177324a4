"""The arrays of one tree on a device."""

from __future__ import annotations

import numpy as np

from .._checks.inputs import Bounds, value_error
from .._devices.backend import Backend, Raw
from ..kernels.shared.layout import DEPTH, OFFSETS, SUM, lay_out_tree


class InNumba:
    """A class that users' `numba.njit` functions can take. Only they make it import Numba."""

    __slots__ = ()

    @property
    def _numba_type_(self) -> object:
        from .in_numba import type_of

        return type_of(self)


class Nodes:
    """`values` and `meta` are the kernels' `nodes` and `meta`; `root` is the root's place in `values`."""

    __slots__ = ("capacity", "meta", "root", "values")

    def __init__(
        self,
        backend: Backend,
        capacity: int,
        bounds: Bounds,
        leaves: Raw | None = None,
        op: int = SUM,
        least: bool = False,
        words: dict[int, int] | None = None,
        prefixes: bool = True,
    ) -> None:
        """Build a tree that begins with `leaves`. `words` sets entries of `meta`.

        A tree that serves only draws within ranges needs no `prefixes`, the running sums.
        """
        meta, length = lay_out_tree(capacity, op, prefixes and backend.keeps_prefixes and op == SUM, least)
        for word, value in (words or {}).items():
            meta[word] = value
        self.capacity = capacity
        self.root = int(meta[OFFSETS + meta[DEPTH]])
        with backend.lock:
            self.meta = backend.put(meta)
            # An empty sum tree is all zeros, and needs no kernel.
            empty = op == SUM and (leaves is None or leaves.size == 0)
            self.values = backend.allocate(length, np.float64, zeroed=empty)
            given = backend.empty(0, np.float64) if leaves is None else leaves.ravel()
            if not empty and backend.kernels.fill(self.values, self.meta, given, bounds.low, bounds.high):
                raise value_error(leaves, bounds)
            backend.check()
