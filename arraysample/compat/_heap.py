"""A segment tree for any operation, in torch, laid out as in ALF's checkpoints."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from .._arrays.frameworks import ArrayLike
from .._checks.inputs import check_indices, host_integers
from .._devices.backend import open_backend, values_for

Operation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def first_leaf(capacity: int) -> int:
    return 1 << (capacity - 1).bit_length()


def leaves_in(nodes: torch.Tensor) -> torch.Tensor:
    """Return a copy of the items of a heap, in order."""
    capacity = len(nodes) // 2
    return nodes[capacity:].roll(capacity - first_leaf(capacity))


def nodes_over(leaves: torch.Tensor, op: Operation) -> torch.Tensor:
    """Return the heap of these items."""
    stop = len(leaves)
    nodes = torch.cat([torch.zeros_like(leaves), leaves.roll(first_leaf(stop) - stop)])
    while stop > 1:
        start = first_leaf(stop) // 2
        children = nodes[2 * start : 2 * stop].clone()
        nodes[start:stop] = op(children[0::2], children[1::2])
        stop = start
    return nodes


class Heap:
    """Node k combines nodes 2k and 2k + 1.

    The items start at the leftmost leaf and wrap around to the shallower level, so that they are combined
    in order, and the operation need not commute.
    """

    def __init__(self, nodes: torch.Tensor, op: Operation) -> None:
        self.nodes, self._op, self._capacity = nodes, op, len(nodes) // 2

    def __getitem__(self, indices: ArrayLike) -> torch.Tensor:
        places = self._places(indices)
        return self.nodes[places.ravel()].reshape(places.shape)

    def __setitem__(self, indices: ArrayLike, values: torch.Tensor) -> None:
        places = self._places(indices)
        # Where each place's value lies, after the checks and broadcasting that the core applies to values.
        sources = np.arange(values.numel()).reshape(values.shape)
        sources = values_for(open_backend("cpu", None), sources, places.shape, "values").ravel()
        places, last = np.unique(places.ravel()[::-1], return_index=True)
        undo = [(places, self.nodes[places])]
        try:
            self.nodes[places] = values.reshape(-1)[sources[::-1][last]]
            while len(places := np.unique(places[places > 1] // 2)):
                undo.append((places, self.nodes[places]))
                self.nodes[places] = self._op(self.nodes[2 * places], self.nodes[2 * places + 1])
        except BaseException:
            for places, before in reversed(undo):
                self.nodes[places] = before
            raise

    def _places(self, indices: ArrayLike) -> np.ndarray:
        capacity = self._capacity
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(capacity))
        indices = host_integers(indices, "indices")
        check_indices(indices, "indices", capacity)
        return np.asarray((indices + first_leaf(capacity)) % capacity + capacity)
