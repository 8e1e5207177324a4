"""What prioritized draws return."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any, Generic, TypeVar, cast

from .._arrays.frameworks import Framework

Own = TypeVar("Own")  # An array of the framework that the caller chose.


@dataclasses.dataclass(eq=False)
class Draw(Generic[Own]):
    """Drawn slots. Pass it back to `update`, which then skips the slots that were rewritten since.

    Args:
        indices: The slots, in the shape that was asked for.
        weights: Their float32 importance weights.
        stamps: Their int32 stamps, which say what each slot held.
    """

    indices: Own
    weights: Own
    stamps: Own
    # Set by `sample`. With an annotation it would be a field, which every library would take for an array.
    _origin = cast(Any, None)


@dataclasses.dataclass(eq=False)
class Batch(Draw[Own]):
    """A `Draw` with its items. What follows `data` is None unless it is from a `TrajectoryBuffer`.

    Args:
        indices: The slots, in the shape that was asked for.
        weights: Their float32 importance weights.
        stamps: Their int32 stamps, which say what each slot held.
        data: The items, in their own structure.
        masks: For each window, a bool array that is true at the episode's real steps.
        steps: The real transitions between each step and its `next`, at most `n_step`.
        next: Each of `next_fields`, that many steps on.
        future: Each of `future_fields`, at one later row of the episode.
    """

    # With Any in place of None, a trajectory's user needs no check that cannot fail.
    data: Any
    masks: dict[Any, Own] | Any = None
    steps: Own | Any = None
    next: dict[Any, Any] | Any = None
    future: dict[Any, Any] | Any = dataclasses.field(default=None, kw_only=True)


def register_results(framework: Framework) -> None:
    """Make the results pytrees, if they are to hold JAX's arrays."""
    if framework == "jax":
        register_with_jax()


@functools.cache
def register_with_jax() -> None:
    for cls in (Draw, Batch):
        names = [field.name for field in dataclasses.fields(cls)]
        sys.modules["jax"].tree_util.register_dataclass(cls, data_fields=names, meta_fields=[])
