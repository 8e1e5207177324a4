"""New values in the form that one device's kernels take."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .._arrays.host import to_numpy
from .._schema.fields import Field


@dataclasses.dataclass(slots=True)
class Staged:
    """`source` and `columns` are the kernels' arguments. `leaves` begins with a value for each of `fields`.

    Without `columns` the values are not ready. Either they go in pieces, and `source` lists their columns; or
    some vary in size, and `finish` stages the leaves once those are in the heap.
    """

    source: Any
    columns: Any
    count: int
    axes: tuple[int, ...]
    fields: Sequence[Field]
    leaves: Sequence[Any]
    finish: Callable[[Sequence[Any]], Staged] | None = None
    uploader: Any = None  # The `columns` for each piece that goes to a GPU.

    def cast_error(self) -> ValueError:
        """Raise or return the error for values that a kernel would not cast."""
        for field, leaf in zip(self.fields, self.leaves, strict=False):
            if hasattr(leaf, "dtype"):
                field.cast(to_numpy(leaf))
        return ValueError("An array changed while it was being stored. Pass a copy of it.")
