"""What is known of a call while it is traced: its arrays, and the kernels that run on them in turn."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._checks.inputs import PRIORITIES, Bounds
from ..._schema.fields import Field
from ...kernels.shared.columns import Column

# The `reason` of the kernel `expect`: the number of a field that a value would not survive in, or FOREIGN.
CAST_FIELDS: dict[Field, int] = {}
FOREIGN = -1


def expectation_error(reason: int, place: int = 0, value: float = 0.0) -> ValueError:
    if reason == FOREIGN:
        return ValueError(
            "These leaves are of a buffer with other fields or settings. Restore them into a buffer that is "
            "built as the saved one was."
        )
    field = list(CAST_FIELDS)[reason]
    return field.survival_error(f"{field.name}[{place}]", value)


class Array(NamedTuple):
    """One of a program's arrays, as a kernel reads it."""

    number: Any  # None for an empty array.
    dtype: np.dtype


class Memory(NamedTuple):
    """The same array as XLA has it, which is flat. One that is both given and written changes in place."""

    length: int
    dtype: np.dtype
    given: bool
    written: bool


class Table(NamedTuple):
    """Words of int64 on the host. Where one is an `Array`, it is that array's address."""

    words: tuple[int | Array, ...]


class Columns(NamedTuple):
    """A buffer's fields with their columns, which on a GPU stand for the stager that packs them."""

    fields: tuple[Field, ...]
    columns: tuple[Column, ...]


class Group(NamedTuple):
    """The arguments that a kernel takes as one tuple."""

    members: tuple[Any, ...]


class Entries(NamedTuple):
    """A call's indices or values as the user gave them, for the words of an error."""

    shape: tuple[int, ...] = ()
    limit: int = 0
    bounds: Bounds = PRIORITIES
    names: tuple[str, ...] = ()  # Of the columns of new values.


class Step(NamedTuple):
    kernel: str
    arguments: tuple[Any, ...]  # Numbers, the types above, or a GPU's `source`: arrays with their sizes.


class Program(NamedTuple):
    platform: str
    entries: Entries
    arrays: tuple[Memory, ...]
    steps: tuple[Step, ...]
    faults: int | None = None  # The array in which a GPU leaves a refusal, if the program changes an object.

    def operands(self) -> list[int]:
        return [number for number, memory in enumerate(self.arrays) if memory.given]

    def results(self) -> list[int]:
        return [number for number, memory in enumerate(self.arrays) if memory.written]
