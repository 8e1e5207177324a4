"""Nested ragged lists, seen as flat rows at each level."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._nesting.containers import MAX_DEPTH
from .plans import checked_lengths, offsets_of
from .sequences import Sequences
from .stacking import Origin, chain, concatenate, lengths_of, rows_of

_LEVELS = ("dialog", "round", "word")


class Packer:
    """The shape of a batch of nested lists, such as dialogues of rounds of words.

    `levels` names each depth, outermost first. Any list may be empty, and an array may stand for a list.
    Only lengths are kept, so one packer serves every feature that is nested in the same way.

    >>> dialogs = [[[1, 2], [], [3]], [[4]]]
    >>> packer = Packer(dialogs)
    >>> packer.flatten(dialogs, "word")
    array([1, 2, 3, 4])
    >>> packer.sequences("word", per="round").lengths
    array([2, 0, 1, 1])
    >>> packer.sequences("word", per="dialog").lengths
    array([3, 1])
    """

    def __init__(self, dialogs: Any, levels: Sequence[str] = _LEVELS) -> None:
        self._levels = _checked_levels(levels)
        self._lengths: list[np.ndarray] = []
        self._sequences: dict[tuple[int, int], Sequences] = {}
        nodes, origin = [dialogs], Origin(lambda _: "dialogs")
        for depth in range(len(self._levels)):
            if depth:
                nodes, origin = chain(map(rows_of, nodes)), origin.inside(self._lengths[-1])
            self._lengths.append(checked_lengths(lengths_of(nodes, set(map(type, nodes)), origin), "dialogs"))

    @classmethod
    def from_lengths(cls, lengths: Iterable[Any], levels: Sequence[str] = _LEVELS) -> Packer:
        """Build a packer from the lengths at each level but the last, outermost first.

        >>> Packer.from_lengths([[3, 1], [2, 0, 1, 1]])
        <Packer: 2 dialog, 4 round, 4 word>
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
        packer._levels, packer._lengths, packer._sequences = names, [np.array([len(arrays[0])]), *arrays], {}
        return packer

    def __repr__(self) -> str:
        counts = zip(self._lengths, self._levels, strict=True)
        return f"<Packer: {', '.join(f'{lengths.sum()} {name}' for lengths, name in counts)}>"

    def flatten(self, dialogs: Any, level: str) -> Any:
        """Return one array with a row for each entry at `level`.

        `dialogs` must be nested as the packer is, down to that level; what lies deeper becomes the rows'
        further axes. Arrays stay in their framework, with their gradients, and numbers become NumPy.

        >>> Packer([[[1, 2], [3]], [[4]]]).flatten([[0.5, 1.5], [2.5]], "round")
        array([0.5, 1.5, 2.5])
        """
        last = self._depth(level, "level")
        nodes, origin = [dialogs], Origin(lambda _: "dialogs", f"Give every {level} one shape.")
        for depth in range(last):
            self._check_lengths(lengths_of(nodes, set(map(type, nodes)), origin), depth, origin)
            nodes, origin = chain(map(rows_of, nodes)), origin.inside(self._lengths[depth])
        self._check_lengths(lengths_of(nodes, set(map(type, nodes)), origin), last, origin)
        return concatenate(nodes, origin, self._lengths[last])

    def sequences(self, level: str, per: str) -> Sequences:
        """Return the rows of `level` as one sequence for each entry of the outer level `per`."""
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


def _checked_levels(levels: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(levels, (list, tuple)) or not all(isinstance(name, str) for name in levels):
        raise TypeError(f"levels is {levels!r}; it must be a tuple of names, such as {_LEVELS}.")
    if not 2 <= len(levels) <= MAX_DEPTH or len(set(levels)) != len(levels):
        raise ValueError(f"levels is {levels!r}; it must hold from 2 to {MAX_DEPTH} different names.")
    return tuple(levels)
