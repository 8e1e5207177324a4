"""ALF's segment trees."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._arrays.casts import changed
from .._arrays.dtypes import as_dtype
from .._arrays.dynamo import keep_eager
from .._arrays.frameworks import ArrayLike
from .._arrays.host import to_numpy
from .._arrays.interop import hand_over
from .._arrays.native import promotion_dtype, without_small_floats
from .._checks.arguments import Integer, item_count, shown
from .._checks.inputs import check_numbers, check_real_dtype, host_array, host_floats
from .._devices.backend import Device, open_backend
from .._samplers.trees import MaxTree, MinTree, SumTree
from ._heap import Heap, Operation, leaves_in, nodes_over

_KERNELS = (
    ((torch.add, operator.add), SumTree, "total"),
    ((torch.min, torch.minimum), MinTree, "min"),
    ((torch.max, torch.maximum), MaxTree, "max"),
)


class SegmentTree(torch.nn.Module):
    """Combines its leaves with `op`. The contents travel in the owner's `state_dict`.

    Args:
        capacity: The number of leaves, all zero at first.
        op: An associative element-wise function of two tensors. Add, min and max run on the core's trees.
        dtype: The dtype that values are rounded to and returned in, float32 by default.
        device: Where the tree lives, the CPU by default.
        name: What messages call the tree, by default its class's name.

    >>> import torch
    >>> from arraysample.compat import SegmentTree
    >>> tree = SegmentTree(3, torch.mul)
    >>> tree[torch.arange(3)] = torch.tensor([2.0, 3.0, 4.0])
    >>> tree.summary()
    tensor(24.)
    """

    def __init__(
        self,
        capacity: Integer,
        op: Operation,
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
        name: str = "SegmentTree",
    ) -> None:
        super().__init__()
        if not callable(op):
            raise TypeError(f"op is {op!r}; pass a function of two tensors, such as torch.add.")
        self._tree: Any  # One of the core's trees, or a Heap.
        self._dtype: torch.dtype
        self._capacity, self._op, self._name = item_count(capacity), op, name
        open_backend(device, "torch")  # Its errors name what is missing, and torch's do not.
        self._fill(torch.zeros(self._capacity, dtype=dtype, device=device))

    def __getstate__(self) -> dict[str, Any]:
        # A heap is stored as its tensor, so that pickles name no private class.
        tree = self._tree.nodes if isinstance(self._tree, Heap) else self._tree
        return {**super().__getstate__(), "_tree": tree}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self._tree, torch.Tensor):
            self._tree = Heap(self._tree, self._op)

    def __setitem__(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Set some leaves. Among duplicates the last wins.

        Args:
            indices: Integers of any shape, or a slice.
            values: One number, or an array of that shape. They are rounded to `dtype` if it is a float type.
        """
        values = self._rounded(values)
        tree = self._tree
        if not isinstance(tree, Heap) and not self._suits_kernels(values):
            tree = Heap(nodes_over(self[:], self._op), self._op)
        tree[indices] = values
        self._tree = tree

    def __getitem__(self, idx: ArrayLike) -> torch.Tensor:
        """Return some leaves.

        Args:
            idx: Integers of any shape, or a slice.
        """
        return self._tree[idx].to(self._dtype)

    def summary(self) -> torch.Tensor:
        """Return all the leaves combined, as a 0-d tensor."""
        if isinstance(self._tree, Heap):
            return self._tree.nodes[1].clone()
        return torch.tensor(getattr(self._tree, self._root), dtype=self._dtype, device=self._device)

    def _fill(self, leaves: torch.Tensor) -> None:
        """Replace the contents, and take the dtype and device of `leaves`."""
        kernel = next((kernel for kernel in _KERNELS if self._op in kernel[0]), None)
        if kernel and self._suits_kernels(leaves):
            tree: Any = kernel[1](self._capacity, device=leaves.device, framework="torch")
            tree[:] = leaves
            tree.check()
            self._root = kernel[2]
        else:
            tree = Heap(nodes_over(leaves, self._op), self._op)
        self.__dict__.update(_tree=tree, _dtype=leaves.dtype, _device=leaves.device)

    def _suits_kernels(self, values: torch.Tensor) -> bool:
        """Whether the core holds these exactly. It keeps float64, and sums only non-negative numbers."""
        if values.is_complex() or _too_wide(values):
            return False
        return self._op not in _KERNELS[0][0] or bool(((values >= 0) & values.isfinite()).all())

    def _rounded(self, values: ArrayLike) -> torch.Tensor:
        if not isinstance(values, torch.Tensor):
            check_numbers(values := host_array(values, "values"), "values")
        if not self._dtype.is_complex and values.dtype != object:
            check_real_dtype(
                values.dtype if type(values) is np.ndarray else promotion_dtype(values), "values"
            )
        if not (values.dtype is self._dtype or self._dtype.is_floating_point or self._dtype.is_complex):
            host, dtype = to_numpy(without_small_floats(values)), as_dtype(self._dtype)
            if (wrong := changed(host, dtype)).any():
                found = shown(host[wrong][0])
                raise ValueError(f"values holds {found}, which {self._dtype} cannot. Widen the dtype.")
            values = host.astype(dtype)
        elif values.dtype == object:
            values = host_floats(values, "values")
        return hand_over(values, "torch").to(self._device, self._dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        # How `.to()`, `.cuda()`, `.double()` and `.share_memory()` reach a module's tensors.
        probe = fn(torch.zeros(1, dtype=self._dtype, device=self._device))
        if probe.is_cpu and probe.is_shared():
            raise RuntimeError(
                f"{self._name} cannot be shared between processes. Keep it in one, and send it the updates."
            )
        if (probe.dtype, probe.device) != (self._dtype, self._device):
            self._fill(self[:].to(probe))
        return super()._apply(fn, *args, **kwargs)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "_values"] = nodes_over(self[:], self._op)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, (_, _, missing_keys, _, error_msgs) = prefix + "_values", rest
        others = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(others, prefix, *rest)
        if key not in state_dict:
            missing_keys.append(key)
        elif (shape := tuple(state_dict[key].shape)) != (2 * self._capacity,):
            error_msgs.append(
                f"size mismatch for {key}: it has shape {shape}, but a capacity of {self._capacity} needs "
                f"({2 * self._capacity},)."
            )
        else:
            self._fill(self._rounded(leaves_in(hand_over(state_dict[key], "torch"))))


class SumSegmentTree(SegmentTree):
    """A `SegmentTree` of non-negative values that adds them.

    Args:
        capacity: The number of leaves, all zero at first.
        dtype: The dtype that values are rounded to and returned in, float32 by default.
        device: Where the tree lives, the CPU by default.
        name: What messages call the tree, by default its class's name.
    """

    def __init__(
        self,
        capacity: Integer,
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
        name: str = "SumSegmentTree",
    ) -> None:
        super().__init__(capacity, torch.add, dtype, device, name)

    @property
    def nnz(self) -> int:
        """The number of values above 0."""
        return self._tree.count_nonzero

    def find_sum_bound(self, thresholds: ArrayLike) -> torch.Tensor:
        """Return the item that each threshold falls in. It never has value 0.

        Args:
            thresholds: Prefix sums from 0 to `summary()`, of any shape.
        """
        if isinstance(thresholds, torch.Tensor) and not thresholds.is_complex():
            targets = thresholds.detach().double()
        else:
            targets = torch.from_numpy(np.array(host_floats(thresholds, "thresholds")))
        total = self._tree.total
        # Rounding to `dtype` can lift the summary past the total.
        rounded = torch.tensor(total, dtype=self._dtype, device="cpu").item()
        return self._tree.search(targets.masked_fill((targets > total) & (targets <= rounded), total))

    def _suits_kernels(self, values: torch.Tensor) -> bool:
        # Only the core can search, so what it cannot hold is an error here.
        if _too_wide(values):
            raise ValueError("values holds an integer past 2**53, which the sums cannot keep. Scale it down.")
        return True


class MinSegmentTree(SegmentTree):
    """A `SegmentTree` whose summary is the minimum. Leaves start at zero, so set them all.

    Args:
        capacity: The number of leaves, all zero at first.
        dtype: The dtype that values are rounded to and returned in, float32 by default.
        device: Where the tree lives, the CPU by default.
        name: What messages call the tree, by default its class's name.
    """

    def __init__(
        self,
        capacity: Integer,
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
        name: str = "MinSegmentTree",
    ) -> None:
        super().__init__(capacity, torch.min, dtype, device, name)


class MaxSegmentTree(SegmentTree):
    """A `SegmentTree` whose summary is the maximum.

    Args:
        capacity: The number of leaves, all zero at first.
        dtype: The dtype that values are rounded to and returned in, float32 by default.
        device: Where the tree lives, the CPU by default.
        name: What messages call the tree, by default its class's name.
    """

    def __init__(
        self,
        capacity: Integer,
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
        name: str = "MaxSegmentTree",
    ) -> None:
        super().__init__(capacity, torch.max, dtype, device, name)


for _cls in (SegmentTree, SumSegmentTree, MinSegmentTree, MaxSegmentTree):
    _cls.__module__ = __package__  # So that what is stored names no private module.
    keep_eager(_cls)


def _too_wide(values: torch.Tensor) -> bool:
    return values.dtype == torch.int64 and bool(((values > 2**53) | (values < -(2**53))).any())
