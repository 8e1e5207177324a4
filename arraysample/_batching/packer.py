"""Nested ragged lists, seen as flat rows at each level."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._arrays import arrow
from .._arrays.frameworks import Array, ArrayLike
from .._arrays.segments import offsets_of
from .._nesting.containers import MAX_DEPTH
from .._nesting.origins import Origin
from .lengths import checked_lengths
from .sequences import Sequences, attributes_but
from .stacking import chain, concatenate, lengths_of, rows_of

_LEVELS = ("dialog", "round", "word")


class Packer:
    """The shape of a batch of nested lists, such as dialogues of rounds of words.

    Only lengths are kept, so one packer serves every feature that is nested in the same way.

    >>> dialogs = [[[1, 2], [], [3]], [[4]]]
    >>> packer = Packer(dialogs)
    >>> packer.flatten(dialogs, "word")
    array([1, 2, 3, 4])
    >>> packer.sequences("word", per="round").lengths
    array([2, 0, 1, 1])
    >>> packer.sequences("word", per="dialog").lengths
    array([3, 1])

    Args:
        dialogs: Lists nested as deep as `levels` has names. Any list may be empty, and an array may stand
            for a list. A list column of Arrow or of a Hugging Face dataset, which must hold no null, is read
            through its offsets.
        levels: A name for each depth, outermost first: by default "dialog", "round" and "word".
    """

    def __init__(self, dialogs: ArrayLike, levels: Sequence[str] = _LEVELS) -> None:
        names, lengths = _checked_levels(levels), []
        lists = _Lists([arrow.unwrapped(dialogs)], Origin(lambda _: "dialogs"))
        for depth in range(len(names)):
            if depth:
                lists = lists.inner()
            lengths.append(checked_lengths(lists.lengths, "dialogs"))
        lists.refuse_null_members()
        self._set_up(names, lengths)

    def _set_up(self, levels: tuple[str, ...], lengths: list[np.ndarray]) -> None:
        self._levels = levels
        self._lengths = lengths  # Of the lists that hold each level's entries. The first is the batch itself.
        self._sequences: dict[tuple[int, int], Sequences] = {}

    def __getstate__(self) -> dict[str, Any]:
        return attributes_but(self, "_sequences")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sequences={})

    @classmethod
    def from_lengths(cls, lengths: Iterable[ArrayLike], levels: Sequence[str] = _LEVELS) -> Packer:
        """Build a packer from the lengths at each level but the last, outermost first.

        >>> Packer.from_lengths([[3, 1], [2, 0, 1, 1]])
        <Packer: 2 dialog, 4 round, 4 word>

        Args:
            lengths: One array for each level but the last, with the number of members of each of its entries.
            levels: A name for each depth, outermost first: by default "dialog", "round" and "word".
        """
        names = _checked_levels(levels)
        arrays = [checked_lengths(level, f"lengths[{depth}]") for depth, level in enumerate(lengths)]
        if len(arrays) != len(names) - 1:
            raise ValueError(
                f"lengths has {len(arrays)} entries but levels {names} need {len(names) - 1}. "
                "Pass one list of lengths for each level but the last."
            )
        for depth in range(1, len(arrays)):
            if len(arrays[depth]) != arrays[depth - 1].sum():
                raise ValueError(
                    f"lengths[{depth}] has {len(arrays[depth])} entries but lengths[{depth - 1}] adds up to "
                    f"{arrays[depth - 1].sum()}. Pass one length for each {names[depth]}."
                )
        packer = cls.__new__(cls)
        packer._set_up(names, [np.array([len(arrays[0])], np.int64), *arrays])
        return packer

    def __repr__(self) -> str:
        counts = zip(self._lengths, self._levels, strict=True)
        return f"<Packer: {', '.join(f'{lengths.sum()} {name}' for lengths, name in counts)}>"

    def flatten(self, dialogs: ArrayLike, level: str) -> Array:
        """Return one array with a row for each entry at `level`.

        Arrays stay in their framework, with their gradients. Numbers and Arrow arrays become NumPy.

        Args:
            dialogs: Lists, arrays or a list column, nested as the packer is down to `level`. What lies
                deeper becomes the rows' further axes.
            level: The name of the level whose entries become the rows.
        """
        last = self._depth(level, "level")
        lists = _Lists(
            [arrow.unwrapped(dialogs)], Origin(lambda _: "dialogs", f"Give every {level} one shape.")
        )
        for depth in range(last + 1):
            if depth:
                lists = lists.inner()
            self._check_lengths(lists.lengths, depth, lists.origin)
        return lists.members()

    def sequences(self, level: str, per: str) -> Sequences:
        """Return the rows of one level as a sequence for each entry of an outer one.

        Args:
            level: The name of the level whose entries are the rows.
            per: The name of any level outside it.
        """
        inner, outer = self._depth(level, "level"), self._depth(per, "per")
        if outer >= inner:
            raise ValueError(f"per is {per!r}; it must come before {level!r} in the levels {self._levels}.")
        if (inner, outer) not in self._sequences:
            lengths = self._lengths[outer + 1]
            for deeper in self._lengths[outer + 2 : inner + 1]:
                lengths = np.diff(offsets_of(deeper)[offsets_of(lengths)])
            self._sequences[inner, outer] = Sequences(lengths)
        return self._sequences[inner, outer]

    def _depth(self, level: str, name: str) -> int:
        if level not in self._levels:
            raise ValueError(f"{name} is {level!r}; it must be one of {self._levels}.")
        return self._levels.index(level)

    def _check_lengths(self, lengths: np.ndarray, depth: int, origin: Origin) -> None:
        expected = self._lengths[depth]
        if not np.array_equal(lengths, expected):
            index = int(np.flatnonzero(lengths != expected)[0])
            raise ValueError(
                f"{origin.name(index)} has length {lengths[index]} but the packer was built for "
                f"{expected[index]}. Pass data that is nested in the same way, or build a new Packer."
            )


class _Lists:
    """All the lists at one depth: a Python list of lists and arrays, or one Arrow column of lists."""

    def __init__(self, lists: list[Any] | arrow.Column, origin: Origin) -> None:
        self.origin = origin
        self._column: arrow.Column | None = None  # All members of the lists, if Arrow holds them.
        if not isinstance(lists, list):
            self.lengths, self._column = arrow.opened(lists, origin)
        elif len(lists) == 1 and arrow.is_column(lists[0]):
            self.lengths, self._column = np.array([len(lists[0])], np.int64), lists[0]
        else:
            if "pyarrow" in sys.modules and not set(map(type, lists)) <= {list, tuple, np.ndarray}:
                lists = [self._without_arrow(value, index) for index, value in enumerate(lists)]
            self.lengths, self._lists = lengths_of(lists, origin), lists

    def inner(self) -> _Lists:
        """Return the members, which must be lists too."""
        members = chain(map(rows_of, self._lists)) if self._column is None else self._column
        return _Lists(members, self.origin.inside(self.lengths))

    def members(self) -> Array:
        """Return the members as the rows of a fresh array."""
        if self._column is None:
            return concatenate(self._lists, self.origin, self.lengths)
        rows = arrow.rows_of_column(self._column, self.origin.inside(self.lengths))
        return rows if rows.flags.writeable else rows.copy()  # Arrow's own memory is read-only.

    def refuse_null_members(self) -> None:
        if self._column is not None:
            arrow.checked(self._column, self.origin.inside(self.lengths))

    def _without_arrow(self, value: Any, index: int) -> Any:
        if not arrow.is_column(value):
            return value
        origin = self.origin._replace(name=lambda row: f"{self.origin.name(index)}[{row}]")
        return arrow.as_list_or_array(value, origin)


def _checked_levels(levels: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(levels, (list, tuple)) or not all(isinstance(name, str) for name in levels):
        raise TypeError(f"levels is {levels!r}; it must be a tuple of names, such as {_LEVELS}.")
    if not 2 <= len(levels) <= MAX_DEPTH or len(set(levels)) != len(levels):
        raise ValueError(f"levels is {levels!r}; it must hold from 2 to {MAX_DEPTH} different names.")
    return tuple(levels)
