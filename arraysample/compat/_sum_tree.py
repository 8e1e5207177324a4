"""The batched torch sum tree that goes by the name `SumTree_tn`."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.dynamo import keep_eager
from .._arrays.frameworks import Array, ArrayLike
from .._arrays.host import to_numpy
from .._arrays.native import place
from .._checks.arguments import Integer, Size, item_count, whole_number
from .._checks.inputs import check_indices, first_of, host_floats, host_integers
from .._devices.backend import Device, open_backend
from .._samplers.trees import SumTree


class SumTree_tn:
    """A sum tree of `max_size` weights, with torch tensors in and out.

    `levels` counts the levels of `parents` and that of the leaves. The seed comes from torch's global
    generator.

    Args:
        max_size: The number of weights, all zero at first.
        device: Where the tree lives. By default CUDA if it is usable, else the CPU.

    >>> from arraysample.compat import SumTree_tn
    >>> tree = SumTree_tn(3, device="cpu")
    >>> tree.update([2], [0.5])
    >>> tree.parents[-1], tree.sample(2)
    (tensor([0.5000], dtype=torch.float64), tensor([2, 2]))
    """

    _leaves: Any = None  # Kept, so that `tree.leaves[idx]` does not cost a copy of every leaf.
    _seen: object = None  # Its `_edition` when it last matched the tree.

    def __init__(self, max_size: Integer, device: Device = None) -> None:
        import torch

        self.max_size = item_count(max_size, "max_size")
        device = _default_device() if device is None else device
        self._tree = SumTree(self.max_size, device=device, framework="torch")
        self._tree.reseed(int(torch.randint(2**63 - 1, (), device="cpu")))
        self.device = torch.device(device)
        self.levels = len(self.parents) + 1

    @property
    def leaves(self) -> Array:
        """The float64 weights. A write to this tensor changes nothing here: use `update`."""
        if self._seen != _edition(self._leaves):
            with importlib.import_module("torch").inference_mode(False):  # Its tensors count no writes.
                self._leaves = self._tree[:]
            self._seen = _edition(self._leaves)
        return self._leaves

    @property
    def parents(self) -> _Parents:
        """`parents[k]` holds the sums of consecutive groups of `2 ** (k + 1)` leaves, up to the total."""
        return _Parents(self._tree, self.leaves)

    def update(self, idx: ArrayLike, value: ArrayLike) -> None:
        """Set some weights. Among duplicates the last wins.

        Args:
            idx: The leaves to set, as integers of any shape.
            value: Their weights, finite and non-negative: one number, or an array of that shape.
        """
        leaves, self._seen = self.leaves, None  # An interrupt may come between the two writes.
        positions = place(host_integers(idx, "idx"), leaves)
        self._tree[positions] = value
        self._tree.check()  # A bad index must be reported before torch meets it on a GPU.
        leaves[positions] = self._tree[positions]
        self._seen = _edition(leaves)

    def sample(self, batchsize: Size) -> Array:
        """Draw int64 indices with replacement, in proportion to their weights.

        Args:
            batchsize: How many to draw.
        """
        return self._tree.sample(batchsize)

    def search(self, value: ArrayLike, level: Integer, idx: ArrayLike) -> Array:
        """Descend from some nodes to the leaves, and return the leaves' indices, of shape `[B, 1]`.

        Args:
            value: B prefix sums, each counted from the start of its node.
            level: The entry of `parents` that the nodes are in.
            idx: The B nodes, as whole numbers of any dtype.
        """
        count = len(self.parents)
        level = whole_number(level, "level", -count, count - 1) % count
        targets, nodes = host_floats(value, "value").ravel(), host_floats(idx, "idx").ravel()
        if len(targets) != len(nodes):
            raise ValueError(
                f"value holds {len(targets)} prefix sums but idx {len(nodes)} nodes. Pass one each."
            )
        if (nodes != np.floor(nodes)).any():
            label, node = first_of(nodes != np.floor(nodes), nodes, "idx")
            raise ValueError(f"{label} is {node}; nodes must be whole numbers.")
        check_indices(nodes, "idx", self.parents.width(level))
        nodes = nodes.astype(np.int64)
        sums = self.parents.sums(level, nodes)
        inside = (targets >= 0) & (targets <= sums) & (sums > 0)
        if not inside.all():
            label, target = first_of(~inside, targets, "value")
            raise ValueError(
                f"{label} is {target} but its node's sum is {sums[np.argmin(inside)]}. "
                "Pass a prefix sum from 0 to that, in a node with some weight."
            )
        if level == count - 1:
            return self._tree.search(targets)[:, None]
        # Adding the weight before the node, to search from the root, could round the prefix sum away.
        for below in range(level - 1, -2, -1):
            left, right = self.parents.sums(below, 2 * nodes), self.parents.sums(below, 2 * nodes + 1)
            turns = (targets >= left) & (right > 0)
            targets, nodes = targets - left * turns, 2 * nodes + turns
        return place(nodes[:, None], self.leaves)


class _Parents(Sequence):
    """The levels of a binary tree over the leaves, each summed when it is read."""

    def __init__(self, tree: SumTree, like: Array) -> None:
        self._tree, self._like = tree, like

    def __len__(self) -> int:
        return max(1, (len(self._tree) - 1).bit_length())

    def __getitem__(self, level: int | slice) -> Any:
        chosen = range(len(self))[level]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return place(self.sums(chosen, np.arange(self.width(chosen), dtype=np.int64)), self._like)

    def width(self, level: int) -> int:
        return -(-len(self._tree) >> (level + 1))

    def sums(self, level: int, nodes: np.ndarray) -> np.ndarray:
        """Return the sums of some nodes of a level, where level -1 is the leaves."""
        if level == len(self) - 1:
            return np.full(len(nodes), self._tree.total)
        start, stop = (np.minimum(edge << (level + 1), len(self._tree)) for edge in (nodes, nodes + 1))
        return to_numpy(self._tree.reduce(start, stop))


keep_eager(_Parents)


def _edition(tensor: Array) -> tuple[int, object]:
    """Return what changes with every write in place. torch's count of those is private."""
    return id(tensor), getattr(tensor, "_version", object())


def _default_device() -> str:
    import torch

    if not torch.cuda.is_available():
        return "cpu"
    try:
        open_backend("cuda", "torch")
    except RuntimeError:
        return "cpu"
    return "cuda"
