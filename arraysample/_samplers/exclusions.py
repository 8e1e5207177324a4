"""The forms of `exclude=`, as one array that is padded with -1."""

from __future__ import annotations

import math

import numpy as np

from .._arrays.arrow import is_column
from .._arrays.frameworks import ArrayLike
from .._checks.inputs import host_array, host_integers
from .._devices.backend import Backend, Raw


def exclusions(backend: Backend, exclude: ArrayLike, shape: tuple[int, ...], items: int) -> Raw:
    """Return `shape[:-1] + (m,)` items on the device."""
    if getattr(exclude, "_fields", None) == ("data", "mask"):  # `Padded`, which lies beside this layer.
        data, mask = host_integers(exclude.data, "exclude.data"), host_array(exclude.mask, "exclude.mask")
        if mask.shape != data.shape:
            raise ValueError(f"exclude.mask has shape {mask.shape} but exclude.data has {data.shape}.")
        exclude = np.where(mask, data, -1)
    try:
        lists = backend.indices(exclude, "exclude", items, -1)
    except (TypeError, ValueError):
        if not (_is_listed(exclude) or isinstance(exclude, (set, frozenset))):
            raise
        lists = None
    if lists is None:
        lists = backend.indices(_padded(exclude, shape), "exclude", items, -1)
    if lists.ndim == 0 or lists.shape[:-1] != shape[:-1]:
        raise _wrong_shape(f"exclude has shape {lists.shape}", shape)
    return lists


def _is_listed(value: ArrayLike) -> bool:
    """Objects in an array or a column are listed too."""
    objects = getattr(value, "dtype", None) is np.dtype(object)
    return objects or isinstance(value, (list, tuple)) or is_column(value)


def _wrong_shape(found: str, shape: tuple[int, ...]) -> ValueError:
    wanted = "".join(f"{length}, " for length in shape[:-1])
    return ValueError(f"{found}; size {shape} needs ({wanted}m), padded with -1, or a list for each row.")


def _padded(ragged: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    rows = [("exclude", ragged)]
    for length in shape[:-1]:
        for label, row in rows:
            if not (_is_listed(row) or getattr(row, "ndim", 0) > 0) or len(row) != length:
                raise _wrong_shape(f"{label} is not a list of {length} rows", shape)
        rows = [(f"{label}[{j}]", member) for label, row in rows for j, member in enumerate(row)]
    lists = []
    for label, row in rows:
        lists.append(host_integers(list(row) if isinstance(row, (set, frozenset)) else row, label))
        if lists[-1].ndim != 1:
            raise _wrong_shape(f"{label} has shape {lists[-1].shape}", shape)
    padded = np.full((math.prod(shape[:-1]), max(map(len, lists), default=0)), -1, np.int64)
    for target, listed in zip(padded, lists, strict=True):
        target[: len(listed)] = listed
    return padded.reshape(*shape[:-1], padded.shape[1])
