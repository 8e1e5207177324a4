"""DI-engine's collate functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import is_numeric
from .._arrays.interop import convert
from .._arrays.native import reshape
from .._batching.collate.api import checked_items
from .._batching.collate.columns import PerItem, kind_of, refuse_members
from .._batching.collate.fields import Collator
from .._batching.collate.inverse import Splitter
from .._batching.collate.names import field_names
from .._batching.collate.output import Output
from .._batching.collate.steps import StepWalk
from .._batching.stacking import Origin, rows_of

_NUMBERS = {bool, int, float}
_ORIGIN = Origin(
    "batch[{}]".format,
    "Use diff_shape_collate, or arraysample.collate with pad= or keep=.",
    "Only numbers and numeric arrays are stacked: use arraysample.collate with keep=.",
)


def default_collate(batch: Iterable[Any], cat_1dim: bool = True) -> Any:
    """Collate into torch tensors, as `collate(batch, framework="torch")` does.

    Python floats become float32, tuples become lists, and with `cat_1dim` arrays of shape `(1,)` give `[B]`.
    """
    return _Collator(cat_1dim).field(checked_items(batch, "batch"), _ORIGIN)


def timestep_collate(batch: Iterable[Any]) -> Any:
    """Collate B dicts whose fields hold T steps into `[T, B, ...]` tensors.

    Steps of shape `(1,)` give `[T, B]`, and `"prev_state"` becomes T tuples of B.
    """
    origin = _ORIGIN._replace(shape_remedy="Use arraysample.collate_timesteps with keep=.")
    return StepWalk(_Collator(True, keep=frozenset(["prev_state"]))).field(
        checked_items(batch, "batch"), origin
    )


def diff_shape_collate(batch: Iterable[Any]) -> Any:
    """Collate as `default_collate(batch, cat_1dim=False)`, but leave uneven fields as lists.

    A field is uneven if it holds a `None` or its shapes differ. Its NumPy arrays become tensors.
    """
    return _UnevenCollator(False, keep_ragged=True).field(checked_items(batch, "batch"), _ORIGIN)


def default_decollate(
    batch: Any, ignore: Iterable[str] = ("prev_state", "prev_actor_state", "prev_critic_state")
) -> list[Any]:
    """Split a batch into B items.

    A tensor of shape `[B]` gives rows of shape `(1,)`, a sequence gives tuples and a dict gives dicts.
    A field named in `ignore` is only indexed.
    """
    return _Splitter(field_names(ignore, "ignore")).split(batch)


class _Collator(Collator):
    def __init__(self, cat_1dim: bool, **options: Any) -> None:
        super().__init__(Output("torch", None), **options)
        self._cat_1dim = cat_1dim

    def finish(self, array: Any, values: Sequence[Any], axis: int = 0) -> Any:
        numbers = type(values[0]) in _NUMBERS and set(map(type, values)) <= _NUMBERS
        if numbers and array.dtype == np.float64:
            array = array.astype(np.float32)
        elif self._cat_1dim and tuple(array.shape[axis + 1 :]) == (1,):
            array = reshape(array, tuple(array.shape[:-1]))
        return super().finish(array, values, axis)

    def rebuild(self, like: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
        return list(children) if kind_of(like) == "sequence" else super().rebuild(like, keys, children)


class _UnevenCollator(_Collator):
    def unlike(self, containers: Sequence[Any], origin: Origin) -> PerItem:
        if isinstance(containers[0], Mapping):
            refuse_members(containers, origin)
        return self.listed(containers)

    def listed(self, values: Sequence[Any]) -> PerItem:
        return PerItem(map(_as_tensor, values))


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if not is_numeric(value.dtype):
        raise TypeError(f"batch holds an array of dtype {value.dtype}. {_ORIGIN.type_remedy}")
    return convert(value, "torch")


class _Splitter(Splitter):
    def rows(self, array: Any) -> Sequence[Any]:
        return rows_of(reshape(array, (array.shape[0], 1)) if len(array.shape) == 1 else array)

    def rebuild(self, like: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
        return tuple(children) if kind_of(like) == "sequence" else super().rebuild(like, keys, children)
