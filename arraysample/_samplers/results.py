"""What prioritized draws return."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

from .._arrays.frameworks import Array, Framework


@dataclasses.dataclass(eq=False)
class Draw:
    """Drawn slots. Pass it back to `update`, which then skips the slots that were rewritten since.

    `indices` are the slots, `weights` their float32 importance weights, and `stamps` their int32 stamps.
    """

    indices: Array
    weights: Array
    stamps: Array


@dataclasses.dataclass(eq=False)
class Batch(Draw):
    """A `Draw` with the items in `data`, which has their structure.

    From a `TrajectoryBuffer` it also has `masks` (a `[T, B]` bool array for each window), `steps` (the
    real transitions ahead, at most `n_step`), `next` (each of `next_fields`, that many steps on), and
    `future` (each of `future_fields`, at one later row of the episode).
    """

    data: Any
    masks: dict[Any, Array] | None = None
    steps: Array | None = None
    next: dict[Any, Any] | None = None
    future: dict[Any, Any] | None = dataclasses.field(default=None, kw_only=True)


def register_results(framework: Framework) -> None:
    """Make the results pytrees, if they are to hold JAX's arrays."""
    if framework == "jax":
        register_with_jax()


@functools.cache
def register_with_jax() -> None:
    for cls in (Draw, Batch):
        names = [field.name for field in dataclasses.fields(cls)]
        sys.modules["jax"].tree_util.register_dataclass(cls, data_fields=names, meta_fields=[])
