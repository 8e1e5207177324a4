"""Frames that are stored as matrices. Only their labels say which column is which."""

from __future__ import annotations

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._nesting.containers import frame_columns, is_pandas
from .fields import Field


def _labels(leaf: ArrayLike) -> list[object] | None:
    """Return the labels along the last axis of a frame or a series. Arrow's `columns` are its data."""
    if is_pandas(leaf, "Series"):
        return list(leaf.index)
    labels = getattr(leaf, "column_names", getattr(leaf, "columns", None))
    return None if labels is None else list(labels)


def first_labels(leaf: ArrayLike) -> tuple[str, ...]:
    """Return the labels that a first item fixes, if any.

    A series that is indexed by numbers or times is a stretch of a column, and the next will have others.
    """
    labels = _labels(leaf) or []
    is_stretch = is_pandas(leaf, "Series") and not all(isinstance(label, str) for label in labels)
    return () if is_stretch else tuple(map(str, labels))


def check_labels(field: Field, leaf: ArrayLike) -> None:
    """Refuse a frame, or a list of its rows, whose columns a field with labels would mix up or round."""
    if isinstance(leaf, (list, tuple)):
        for member in leaf:
            check_labels(field, member)
    labels = _labels(leaf)
    if labels is not None and tuple(map(str, labels)) != field.labels:
        raise ValueError(
            f"{field.name} has the labels {labels}, but it is stored as a matrix whose columns the first "
            f"item fixed as {list(field.labels)}. Select those, in that order."
        )
    if field.dtype.kind == "f":
        for label, column in frame_columns(leaf) or ():
            _check_integers(field, label, np.asarray(column))


def _check_integers(field: Field, label: object, values: np.ndarray) -> None:
    if values.dtype.kind in "iu":
        with np.errstate(all="ignore"):
            rounded = values[values.astype(field.dtype).astype(values.dtype) != values]
        if rounded.size:
            raise ValueError(
                f"Column {label!r} of {field.name} has {rounded[0]}, which would not survive in a matrix of "
                f"{field.dtype}. Pass dict(frame) from the first item on, to keep each column's dtype."
            )
