"""Turn a list of like-shaped items into one batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ..._checks.arguments import item_count, one_of
from ..stacking import Origin
from .fields import Collator, field_names
from .output import Output
from .steps import StepWalk

_KEEP = "Only numbers and numeric arrays are stacked: name the field in keep=."


def collate(
    items: Iterable[Any],
    pad: Any = (),
    keep: Any = (),
    ragged: Literal["error", "keep"] = "error",
    pad_value: Any = 0,
    pad_multiple: int = 1,
    *,
    framework: Any = None,
    device: Any = None,
) -> Any:
    """Stack B like-shaped items, leaf by leaf, into one item of `[B, ...]` arrays.

    Mappings, NamedTuples, dataclasses, tuples and lists keep their type and order. Strings, bytes and
    fields that are always `None` stay a list of B. Mixed dtypes promote as in NumPy.

    - `pad` names fields, at any depth, that are ragged along their first axis; `True` means the items
      themselves. They come as `Padded(data, mask)`, filled with `pad_value` to a multiple of `pad_multiple`.
    - `keep` names fields to leave as a list of B.
    - `ragged` says what becomes of any other field whose keys, lengths or shapes differ, or that is
      sometimes `None`: a `ValueError` that names it, or with `"keep"` a list of B.
    - `framework` and `device` say where the arrays go. By default arrays stay where they are, with their
      gradients, and Python numbers become NumPy.

    >>> collate([{"id": "a", "x": 1}, {"id": "b", "x": 2.5}])
    {'id': ['a', 'b'], 'x': array([1. , 2.5])}
    >>> collate([[5, 6], [7]], pad=True).data
    array([[5, 6],
           [7, 0]])
    """
    one_of(ragged, "ragged", ("error", "keep"))
    kept, padded = field_names(keep, "keep"), field_names(() if pad is True else pad, "pad")
    if kept & padded:
        raise ValueError(f"{next(iter(kept & padded))!r} is in both pad and keep. Name it in one of them.")
    multiple = item_count(pad_multiple, "pad_multiple")
    collator = Collator(Output(framework, device), kept, padded, ragged == "keep", pad_value, multiple)
    origin = Origin("items[{}]".format, "Name the field in pad= or keep=.", _KEEP)
    values = checked_items(items, "items")
    return collator.padded(values, origin) if pad is True else collator.field(values, origin)


def collate_timesteps(
    items: Iterable[Any], keep: Any = (), *, framework: Any = None, device: Any = None
) -> Any:
    """Stack B sequences of T steps into `[T, B, ...]` arrays, by the rules of `collate`.

    A sequence is a list of steps, or a mapping of fields that each hold T steps, in a list or along an
    array's first axis. A field named in `keep` becomes T tuples of B.

    >>> collate_timesteps([{"reward": [1, 2, 3]}, {"reward": [4, 5, 6]}])["reward"]
    array([[1, 4],
           [2, 5],
           [3, 6]])
    """
    walk = StepWalk(Collator(Output(framework, device), field_names(keep, "keep")))
    origin = Origin("items[{}]".format, "Name the field in keep=.", _KEEP)
    return walk.field(checked_items(items, "items"), origin)


def checked_items(items: Any, name: str) -> Sequence[Any]:
    if not isinstance(items, (list, tuple)):
        if isinstance(items, (Mapping, str, bytes)) or not isinstance(items, Iterable):
            raise TypeError(f"{name} is of type {type(items).__name__}. Pass a list of items.")
        items = list(items)
    if not items:
        raise ValueError(f"{name} is empty, so the batch has no structure. Pass at least one item.")
    return items
