"""`SumTree` and `AliasSampler` as pytrees."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._checks.arguments import Integer, Size, item_count
from ..._checks.inputs import PREFIX_SUMS, check_item_limit, host_floats, weight_bounds
from ..._samplers import alias, trees
from ..._state.stream import Stream
from ...kernels.shared.layout import DEPTH, NONZERO, OFFSETS, SUM, lay_out_tree
from ._inputs import (
    Operand,
    as_pairs,
    draws_of,
    floats_of,
    from_pairs,
    in_jax,
    indices_of,
    key_of,
    values_for,
)
from ._program import Entries
from ._pytree import Device, Place, Pytree, find_place, host, within_plan, zeros


class Plan(NamedTuple):
    capacity: int
    meta: bytes = b""  # That of an empty tree.


def _is_traced(weights: ArrayLike) -> bool:
    return isinstance(in_jax(weights), jax.core.Tracer)


class SumTree(Pytree):
    """Weights that change, all 0 at first, as an immutable pytree. Its sums are float64 with or without x64.

    Args:
        capacity: The number of weights, which is also `len(tree)`.
        device: "cpu", "cuda", "cuda:N" or a `jax.Device`; by default JAX's own.

    >>> import jax
    >>> tree = SumTree(4).set([1, 3], [0.0, 2.5])
    >>> jax.jit(lambda tree, key: tree.sample(key, 3))(tree, jax.random.key(0)).tolist()
    [3, 3, 3]
    """

    __slots__ = ()
    __iter__ = None  # Python would index on and on, since a bad index raises no IndexError here.
    _ORDINARY = trees.SumTree

    def __init__(self, capacity: Integer, *, device: Device = None) -> None:
        capacity, place = item_count(capacity), find_place(device)
        meta, length = lay_out_tree(capacity, SUM, True, False)
        nodes = zeros(place, 2 * length)
        self._hold(place, Plan(capacity, meta.tobytes()), nodes=nodes, meta=as_pairs(meta))

    @classmethod
    def from_weights(cls, weights: ArrayLike, *, device: Device = None) -> SumTree:
        """Return a tree that holds a copy of some weights.

        Args:
            weights: A 1-D array of finite, non-negative numbers. It may be traced.
            device: "cpu", "cuda", "cuda:N" or a `jax.Device`; by default JAX's own.
        """
        check_item_limit(weights, "weights")
        shape, flat = floats_of(
            weights if _is_traced(weights) else host_floats(weights, "weights"), "weights"
        )
        if len(shape) != 1 or shape == (0,):
            raise ValueError(f"weights has shape {shape}; pass a 1-D array of at least one weight.")
        if _is_traced(weights):
            return cls(shape[0], device=device)._written(indices_of(jnp.arange(shape[0])), flat, "weights")
        tree, leaves = object.__new__(cls), flat.view(np.float64)
        tree._adopt(cls._ORDINARY._built(host(), shape[0], None, leaves, "weights"), find_place(device))
        return tree

    def _adopt(self, state: trees.TreeState, place: Place) -> None:
        nodes = state.nodes
        empty = nodes.meta.copy()
        empty[NONZERO] = 0
        plan = Plan(nodes.capacity, empty.tobytes())
        self._hold(place, plan, nodes=as_pairs(nodes.values), meta=as_pairs(nodes.meta))

    def _ordinary(self) -> trees.SumTree:
        return trees.SumTree.from_weights(
            from_pairs(self._arrays()["nodes"], np.float64)[: len(self)], seed=0
        )

    def _arrays(self) -> dict[str, jax.Array]:
        arrays = super()._arrays()
        return arrays | {"meta": within_plan(arrays["meta"], self._plan.meta)}

    def _indices(self, indices: ArrayLike | slice) -> Operand:
        return indices_of(np.arange(*indices.indices(len(self))) if type(indices) is slice else indices)

    def _written(self, indices: Operand, values: jax.Array | np.ndarray, name: str) -> SumTree:
        bounds = weight_bounds(name, len(self))
        call = self._call(Entries(indices.shape, len(self), bounds))
        call.run("write", *call.leaves("nodes", "meta"), indices.flat, values, 0.0, bounds.high)
        return self._with(**call.changed())

    def _read(self, indices: Operand, limit: int) -> jax.Array:
        call = self._call(Entries(indices.shape, limit))
        return call.compute(np.float64, "read", *call.leaves("nodes"), limit, -1, indices.flat)

    def __len__(self) -> int:
        return self._plan.capacity

    def set(self, indices: ArrayLike | slice, values: ArrayLike) -> SumTree:
        """Return a tree with some weights replaced. Among duplicates the last wins.

        Args:
            indices: Integers of any shape, or a slice.
            values: Finite, non-negative numbers: one for each index, or one for all.
        """
        chosen = self._indices(indices)
        return self._written(chosen, values_for(values, chosen.shape, "values"), "values")

    def __getitem__(self, indices: ArrayLike | slice) -> jax.Array:
        """Return some weights, rounded to float32 without x64.

        Args:
            indices: Integers of any shape, or a slice. The result has that shape.
        """
        return self._read(self._indices(indices), len(self))

    @property
    def total(self) -> jax.Array:
        """The sum of the weights, rounded to float32 without x64."""
        meta = np.frombuffer(self._plan.meta, np.int64)
        root = int(meta[OFFSETS + meta[DEPTH]])
        return self._read(indices_of(root), root + 1)

    def search(self, prefix_sums: ArrayLike) -> jax.Array:
        """Return the item that each prefix sum falls in. It never has weight 0.

        Args:
            prefix_sums: Numbers from 0 to `total`, of any shape. The result has that shape.
        """
        shape, flat = floats_of(prefix_sums, "prefix_sums")
        call = self._call(Entries(shape, bounds=PREFIX_SUMS))
        arrays = *call.leaves("nodes", "meta"), call.wide(flat)
        if flat.dtype == np.float32 or not jax.config.jax_enable_x64:
            call.run("unround_total", *arrays)
        return call.compute(np.int64, "search", *arrays)

    def sample(self, key: jax.Array, size: Size, stratified: bool = False) -> jax.Array:
        """Draw items with replacement, in proportion to their weights. Some weight must be above 0.

        Args:
            key: One JAX key. The same key gives the same draws.
            size: How many to draw, or a shape. It cannot be traced.
            stratified: Draw once from each of `size[-1]` equal slices of the total, in order.
        """
        words, (shape, width) = key_of(key), draws_of(size)
        call = self._call(Entries(shape))
        strata = width if stratified else 0
        return call.compute(np.int64, "keyed_sample", *call.leaves("nodes", "meta"), words, strata)


class AliasSampler(Pytree):
    """Draws from fixed weights in O(1) each, as an immutable pytree. It is built outside `jit`.

    Args:
        weights: A 1-D array of finite, non-negative numbers, of which some are above 0.
        device: "cpu", "cuda", "cuda:N" or a `jax.Device`; by default JAX's own.

    >>> import jax
    >>> AliasSampler([0, 5, 0]).sample(jax.random.key(0), 3).tolist()
    [1, 1, 1]
    """

    __slots__ = ()
    _ORDINARY = alias.AliasSampler

    def __init__(self, weights: ArrayLike, *, device: Device = None) -> None:
        if _is_traced(weights):
            raise TypeError(
                "weights is traced, but an alias table is built on the host. Build the AliasSampler outside "
                "the transformed function, or use SumTree.from_weights."
            )
        state = alias.one_table(host(), alias.weight_vector(weights), Stream.from_seed(0))
        self._adopt(state, find_place(device))

    def _adopt(self, state: alias.AliasState, place: Place) -> None:
        weights = state.weights[: state.size]
        self._hold(place, Plan(state.size), table=as_pairs(state.table), weights=as_pairs(weights))

    def _ordinary(self) -> alias.AliasSampler:
        return alias.AliasSampler(from_pairs(self._arrays()["weights"], np.float64), seed=0)

    def __len__(self) -> int:
        return self._plan.capacity

    def sample(self, key: jax.Array, size: Size) -> jax.Array:
        """Draw items with replacement, in proportion to their weights.

        Args:
            key: One JAX key. The same key gives the same draws.
            size: How many to draw, or a shape. It cannot be traced.
        """
        words, (shape, _) = key_of(key), draws_of(size)
        call = self._call(Entries(shape))
        return call.compute(np.int64, "keyed_alias", *call.leaves("table"), words)
