"""What is known of a call while it is traced: its arrays, and the kernels that run on them in turn."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._checks.inputs import PRIORITIES, Bounds
from ..._schema.fields import Field
from ...kernels.shared.columns import Column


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


class Step(NamedTuple):
    kernel: str
    arguments: tuple[
        Any, ...
    ]  # Numbers, the types above, or a GPU's `source`: arrays with their items' sizes.


class Program(NamedTuple):
    platform: str
    entries: Entries
    arrays: tuple[Memory, ...]
    steps: tuple[Step, ...]

    def operands(self) -> list[int]:
        return [number for number, memory in enumerate(self.arrays) if memory.given]

    def results(self) -> list[int]:
        return [number for number, memory in enumerate(self.arrays) if memory.written]
