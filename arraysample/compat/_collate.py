"""DI-engine's collate functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import is_numeric
from .._arrays.frameworks import Array
from .._arrays.host import PYTHON_NUMBERS
from .._arrays.interop import convert
from .._arrays.native import reshape
from .._batching.collate.api import checked_items
from .._batching.collate.columns import PerItem, kind_of, part_of, refuse_members
from .._batching.collate.fields import Collator
from .._batching.collate.inverse import Splitter
from .._batching.collate.names import field_names
from .._batching.collate.output import Output
from .._batching.collate.steps import StepWalk
from .._batching.stacking import rows_of
from .._nesting.origins import Origin

_ORIGIN = Origin(
    "batch[{}]".format,
    "Use diff_shape_collate, or arraysample.collate with pad= or keep=.",
    "Only numbers and numeric arrays are stacked: use arraysample.collate with keep=.",
)


def default_collate(batch: Iterable[Any], cat_1dim: bool = True) -> Any:
    """Collate as `collate(batch, framework="torch")` does, but Python floats become float32 and tuples lists.

    Args:
        batch: The B items, at least one.
        cat_1dim: Whether arrays of shape `(1,)` give `[B]`, the default, rather than `[B, 1]`.
    """
    return _Collator(cat_1dim).field(checked_items(batch, "batch"), _ORIGIN)


def timestep_collate(batch: Iterable[Any]) -> Any:
    """Collate sequences of steps into `[T, B, ...]` tensors. Steps of shape `(1,)` give `[T, B]`.

    A field whose steps are lists, tuples or dicts stays a list of T, each collated by `default_collate`.
    `"prev_state"` becomes T tuples of B.

    Args:
        batch: B dicts whose fields each hold T steps, in a list or along an array's first axis.
    """
    origin = _ORIGIN._replace(shape_remedy="Use arraysample.collate_timesteps with keep=.")
    walk = _StepWalk(_Collator(True, keep=frozenset(["prev_state"])))
    return walk.field(checked_items(batch, "batch"), origin)


def diff_shape_collate(batch: Iterable[Any]) -> Any:
    """Collate as `default_collate(batch, cat_1dim=False)` does, but leave uneven fields as lists.

    Args:
        batch: The B items. A field is uneven if it holds a `None` or its shapes differ. Its NumPy arrays
            still become tensors.
    """
    return _UnevenCollator(False, keep_ragged=True).field(checked_items(batch, "batch"), _ORIGIN)


def default_decollate(
    batch: Any, ignore: Iterable[str] = ("prev_state", "prev_actor_state", "prev_critic_state")
) -> list[Any]:
    """Split a batch into B items.

    Args:
        batch: A tensor of shape `[B, ...]`, which gives its rows, or of shape `[B]`, which gives rows of
            shape `(1,)`. A sequence of those gives tuples, and a dict gives dicts.
        ignore: The names of fields that are only indexed. By default, those of recurrent states.
    """
    return _Splitter(field_names(ignore, "ignore")).split(batch)


class _Collator(Collator):
    def __init__(self, cat_1dim: bool, keep: frozenset[str] = frozenset(), keep_ragged: bool = False) -> None:
        super().__init__(Output("torch", None), keep, keep_ragged)
        self._cat_1dim = cat_1dim

    def finish(self, array: Array, values: Sequence[Any], axis: int = 0) -> Array:
        numbers = type(values[0]) in PYTHON_NUMBERS and set(map(type, values)) <= PYTHON_NUMBERS
        if numbers and array.dtype == np.float64:
            array = array.astype(np.float32)
        elif self._cat_1dim and tuple(array.shape[axis + 1 :]) == (1,):
            array = reshape(array, tuple(array.shape[:-1]))
        return super().finish(array, values, axis)

    def rebuild(self, containers: Sequence[Any], keys: Sequence[Any], children: Sequence[Any]) -> Any:
        return (
            list(children)
            if kind_of(containers[0]) == "sequence"
            else super().rebuild(containers, keys, children)
        )


class _StepWalk(StepWalk):
    def steps(self, values: Sequence[Any], origin: Origin, depth: int) -> Any:
        if not depth or kind_of(rows_of(values[0])[0]) in ("leaf", "text", "none", None):
            return super().steps(values, origin, depth)
        # The original stacks a field's steps only if they are tensors.
        steps = enumerate(zip(*map(rows_of, values), strict=True))
        return [_Collator(True).field(step, origin.member((), t), depth + 1) for t, step in steps]


class _UnevenCollator(_Collator):
    def unlike(self, containers: Sequence[Any], origin: Origin) -> PerItem:
        if isinstance(containers[0], Mapping):
            refuse_members(containers, origin)
        return self.listed(containers)

    def listed(self, values: Sequence[Any]) -> PerItem:
        return PerItem(map(_as_tensor, values))


def _as_tensor(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return value
    if not is_numeric(value.dtype):
        raise TypeError(f"batch holds an array of dtype {value.dtype}. {_ORIGIN.type_remedy}")
    return convert(value, "torch")


class _Splitter(Splitter):
    def rows(self, array: Array) -> Sequence[Array]:
        return rows_of(reshape(array, (array.shape[0], 1)) if len(array.shape) == 1 else array)

    @staticmethod
    def rebuild(whole: object, keys: Sequence[Any], children: Sequence[Any]) -> Any:
        return tuple(children) if kind_of(whole) == "sequence" else part_of(whole, keys, children)
