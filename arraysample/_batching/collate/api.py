"""Turn a list of like-shaped items into one batch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..._arrays.dtypes import as_dtype, is_numeric
from ..._arrays.frameworks import Framework
from ..._checks.arguments import Integer, Size, one_of
from ..._checks.inputs import check_rows
from ..._devices.backend import Device
from ..._nesting.origins import Origin
from .fields import Collator
from .names import Names, field_names
from .output import Output
from .padding import FIRST, Axes, Padding, checked_axes
from .steps import StepWalk

_NONE = ()
_KEEP = "Only numbers and numeric arrays are stacked: name the field in keep=."
_ITEMS = Origin("items[{}]".format, "Name the field in pad= or keep=.", _KEEP)
_SEQUENCES = _ITEMS._replace(shape_remedy="Name the field in keep=.")


def collate(
    items: Iterable[Any],
    pad: Names | Mapping[Any, complex | None] = _NONE,
    keep: Names = (),
    ragged: Literal["error", "keep"] = "error",
    pad_value: complex = 0,
    pad_multiple: Integer = 1,
    *,
    pad_axes: Size | Mapping[Any, Size] = 0,
    pad_side: Literal["right", "left"] = "right",
    pad_length: Integer | None = None,
    masks: bool = True,
    dtypes: Mapping[Any, Any] | None = None,
    framework: Framework = None,
    device: Device = None,
) -> Any:
    """Stack B like-shaped items, leaf by leaf, into one item of `[B, ...]` arrays.

    Mappings, NamedTuples, dataclasses, tuples and lists keep their type and order. Strings, bytes and
    fields that are always `None` stay a list of B. Mixed dtypes promote as in NumPy.

    Args:
        items: The B items, at least one.
        pad: The fields whose lengths differ, to be padded to `[B, L, ...]`: a name, a list
            of names, a mapping from each name to its padding, or `True` for the items themselves. A name
            matches a key or an attribute at any depth, or a position in the item. None by default.
        keep: The names of fields to leave as a list of B, unconverted. None by default.
        ragged: What becomes of any other field whose keys, lengths or shapes differ, or that is sometimes
            `None`: by default a `ValueError` that names it, or with `"keep"` a list of B.
        pad_value: The padding of the fields that `pad` gives no number of their own, 0 by default.
        pad_multiple: L is the greatest length, rounded up to a multiple of this. 1 by default.
        pad_axes: The axis or axes of an item that may differ, or a mapping of those by name; by default the
            first. Each gets its own L. The mask has the batch's axis and the item's up to the last padded
            one, with 1 for those not padded: `[B, 1, T]` for -1 and items of `[80, T]`.
        pad_side: Whether the padding goes to the `"right"` of each item, the default, or to its `"left"`.
        pad_length: A fixed L. A longer item is refused, never cut. By default L follows the batch.
        masks: Whether a padded field comes as `Padded(data, mask)`, the default, or as the data alone.
        dtypes: A mapping from names, as in `pad`, to the dtype of the arrays under each. Numbers may be
            rounded to a float type; any other change is refused. By default the values decide.
        framework: The type of the arrays. By default they stay in their own framework, with their gradients,
            and Python numbers become NumPy.
        device: Where the arrays go. By default they stay where they are.

    Raises:
        ValueError: The items do not match, an item is longer than `pad_length`, or a value or its padding
            does not fit the field's dtype.
        TypeError: A field is of a type that cannot be stacked.

    >>> collate([{"id": "a", "x": 1}, {"id": "b", "x": 2.5}])
    {'id': ['a', 'b'], 'x': array([1. , 2.5])}
    >>> collate([{"y": [5, 6]}, {"y": [7]}], pad={"y": -100}, pad_side="left", masks=False)["y"]
    array([[   5,    6],
           [-100,    7]])
    """
    one_of(ragged, "ragged", ("error", "keep"))
    collator = Collator(Output(framework, device), field_names(keep, "keep"), ragged == "keep")
    values = checked_items(items, "items")
    # The checks of the other options would add a quarter to the time of a small batch.
    if (
        pad is _NONE
        and pad_length is dtypes is None
        and type(pad_axes) is int
        and (pad_axes, pad_side, pad_multiple, masks) == (0, "right", 1, True)
    ):
        return collator.field(values, _ITEMS)
    collator.padding = Padding.checked(pad_side, pad_length, pad_multiple, masks)
    collator.pad = _padded_fields(pad, pad_value, pad_axes)
    if pad_length is not None and not collator.pad:
        raise ValueError(f"pad_length is {pad_length} but pad names no field. Name those to pad in pad=.")
    if dtypes is not None:
        collator.dtypes = _checked_dtypes(dtypes)
    for name in collator.keep:
        for argument, named in (("pad", collator.pad), ("dtypes", collator.dtypes)):
            if named and name in named:
                raise ValueError(f"{name!r} is in both {argument} and keep. Name it in one of them.")
    if pad is not True:
        return collator.field(values, _ITEMS)
    dtype = collator.dtypes.get(True) if collator.dtypes else None
    if dtypes and dtype is None:
        raise ValueError("With pad=True the items have no fields for dtypes to name. Pass {True: dtype}.")
    return collator.padded(values, _ITEMS, *collator.pad[True], dtype)


def collate_timesteps(
    items: Iterable[Any], keep: Names = (), *, framework: Framework = None, device: Device = None
) -> Any:
    """Stack B sequences of T steps into `[T, B, ...]` arrays, by the rules of `collate`.

    Args:
        items: The B sequences. Each is a list of steps, or a mapping of fields that each hold T steps, in a
            list or along an array's first axis.
        keep: The names of fields to leave unconverted, as T tuples of B. None by default.
        framework: The type of the arrays. By default they stay in their own, and Python numbers become NumPy.
        device: Where the arrays go. By default they stay where they are.

    >>> collate_timesteps([{"reward": [1, 2, 3]}, {"reward": [4, 5, 6]}])["reward"]
    array([[1, 4],
           [2, 5],
           [3, 6]])
    """
    walk = StepWalk(Collator(Output(framework, device), field_names(keep, "keep")))
    return walk.field(checked_items(items, "items"), _SEQUENCES)


def checked_items(items: Iterable[Any], name: str) -> Sequence[Any]:
    if not isinstance(items, (list, tuple)):
        # Iterating over a frame, of pandas, polars or Arrow, gives its labels or its columns.
        if hasattr(type(items), "columns") and hasattr(type(items), "shape"):
            raise TypeError(
                f"{name} is a {type(items).__name__}, a frame of columns. Pass a list of its rows, such as "
                'frame.to_dict("records").'
            )
        if isinstance(items, (Mapping, str, bytes)) or not isinstance(items, Iterable):
            raise TypeError(f"{name} is of type {type(items).__name__}. Pass a list of items.")
        check_rows(items, name)
        items = list(items)
    if not items:
        raise ValueError(f"{name} is empty, so the batch has no structure. Pass at least one item.")
    return items


def _padded_fields(pad: Any, pad_value: complex, pad_axes: Any) -> dict[Hashable, tuple[complex, Axes]]:
    """Return each padded field's value and axes. The items themselves have the name True."""
    if not isinstance(pad, Mapping):
        pad = dict.fromkeys([True] if pad is True else field_names(pad, "pad"))
    if isinstance(pad_axes, Mapping):
        axes = {name: checked_axes(own, f"pad_axes[{name!r}]") for name, own in pad_axes.items()}
    else:
        axes = dict.fromkeys(pad, common := checked_axes(pad_axes, "pad_axes"))
        if not pad and common != FIRST:
            raise ValueError(f"pad_axes is {pad_axes} but pad names no field. Name those to pad in pad=.")
    if others := axes.keys() - pad.keys():
        raise ValueError(f"{others.pop()!r} is in pad_axes but not in pad. Name it in both.")
    return {name: (pad_value if own is None else own, axes.get(name, FIRST)) for name, own in pad.items()}


def _checked_dtypes(dtypes: Mapping[Hashable, object]) -> dict[Hashable, np.dtype]:
    if not isinstance(dtypes, Mapping):
        raise TypeError(f'dtypes is {dtypes!r}; pass a mapping such as {{"input_ids": np.int32}}.')
    checked = {}
    for name, spelling in dtypes.items():
        checked[name] = as_dtype(spelling)
        if spelling is None or not is_numeric(checked[name]):  # NumPy reads None as float64.
            raise TypeError(f"dtypes[{name!r}] is {spelling!r}; pass a numeric dtype, such as np.int32.")
    return checked
