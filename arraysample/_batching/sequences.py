"""Ragged sequences kept as flat rows, and the moves between flat, packed and padded layouts."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._arrays.frameworks import framework_of
from .._arrays.host import to_numpy
from .._arrays.native import is_traced, place, reshape, spread, take
from .._checks.arguments import item_count
from .plans import Plans, checked_lengths, padding_mask
from .stacking import as_array


class Padded(NamedTuple):
    """Sequences padded to one length: `data` is `[B, L, ...]`, and `mask`, `[B, L]`, is False on padding."""

    data: Any
    mask: Any


class Packed(NamedTuple):
    """The fields of torch's `PackedSequence`, for the other frameworks.

    `data` holds every sequence's first row, longest sequence first, then every second row, and so on.
    `batch_sizes` counts the rows of each step; it is a NumPy array, so that it can drive a Python loop.
    `sorted_indices` and its inverse `unsorted_indices` number only the sequences that are not empty.
    """

    data: Any
    batch_sizes: Any
    sorted_indices: Any
    unsorted_indices: Any


class Sequences:
    """Sequences of the given lengths, whose rows lie one after another along an array's first axis.

    Every method indexes in its input's own framework and on its device, so gradients flow.

    >>> sequences = Sequences([1, 0, 2])
    >>> sequences.pack([7, 8, 9]).data
    array([8, 7, 9])
    >>> sequences.pad([7, 8, 9]).data
    array([[7, 0],
           [0, 0],
           [8, 9]])
    """

    def __init__(self, lengths: Any) -> None:
        self._plans = Plans(checked_lengths(lengths, "lengths"))
        self._copies: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        """Return the number of sequences."""
        return self._plans.count

    def __repr__(self) -> str:
        return f"<Sequences: {self._plans.total} rows in {self._plans.count} sequences>"

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows in each sequence."""
        return self._copy_of("lengths")

    @property
    def offsets(self) -> np.ndarray:
        """The bounds of the sequences: sequence `i` is `rows[offsets[i]:offsets[i + 1]]`."""
        return self._copy_of("offsets")

    @property
    def owners(self) -> np.ndarray:
        """The sequence that each row belongs to."""
        return self._copy_of("owners")

    @property
    def positions(self) -> np.ndarray:
        """The position of each row in its sequence."""
        return self._copy_of("positions")

    @property
    def sorted_indices(self) -> np.ndarray:
        """All sequences, longest first, with ties in their given order."""
        return self._copy_of("sorted_indices")

    @property
    def unsorted_indices(self) -> np.ndarray:
        """The inverse of `sorted_indices`: each sequence's rank."""
        return self._copy_of("unsorted_indices")

    def expand(self, per_sequence: Any) -> Any:
        """Repeat each sequence's entry once for each of its rows.

        >>> Sequences([2, 0, 1]).expand([10, 11, 12])
        array([10, 10, 12])
        """
        return take(self._per_sequence(per_sequence), self._plans.owners)

    def sort(self, per_sequence: Any) -> Any:
        """Order one entry per sequence longest first, with ties in their given order."""
        return take(self._per_sequence(per_sequence), self._plans.sorted_indices)

    def unsort(self, per_sequence: Any) -> Any:
        """Undo `sort`."""
        return take(self._per_sequence(per_sequence), self._plans.unsorted_indices)

    def pack(self, rows: Any) -> Any:
        """Order the rows step by step, for an RNN, leaving out empty sequences.

        A torch tensor gives the `PackedSequence` of `pack_sequence(..., enforce_sorted=False)`, with ties
        kept in order. Any other array gives a `Packed`.
        """
        plans = self._plans
        data = take(self._rows(rows, "rows"), plans.pack)
        order = place(plans.packed_sorted_indices.copy(), data)
        inverse = place(plans.packed_unsorted_indices.copy(), data)
        if framework_of(data) != "torch":
            return Packed(data, plans.batch_sizes.copy(), order, inverse)
        import torch

        return torch.nn.utils.rnn.PackedSequence(
            data, torch.from_numpy(plans.batch_sizes.copy()), order, inverse
        )

    def unpack(self, packed: Any) -> Any:
        """Undo `pack`, given a `PackedSequence`, a `Packed` or only its data."""
        plans = self._plans
        if not hasattr(packed, "batch_sizes"):
            return take(self._rows(packed, "packed"), plans.unpack)
        data = self._rows(packed.data, "packed.data")
        if _differs(packed.batch_sizes, plans.batch_sizes):
            raise ValueError(
                "packed.batch_sizes do not fit these lengths. Unpack with the Sequences that packed."
            )
        if _differs(packed.sorted_indices, plans.packed_sorted_indices):
            return take(data, self._unpack_plan(to_numpy(packed.sorted_indices)))
        return take(data, plans.unpack)

    def pad(self, rows: Any, value: Any = 0, multiple: int = 1) -> Padded:
        """Lay the rows out as `[B, L, ...]`, with L the greatest length rounded up to `multiple`.

        A `value` that the rows' dtype cannot hold raises `ValueError`.
        """
        rows = self._rows(rows, "rows")
        mask = padding_mask(self._plans.lengths, item_count(multiple, "multiple"))
        return Padded(spread(rows, mask, value, "value"), place(mask, rows))

    def unpad(self, padded: Any) -> Any:
        """Undo `pad`, given a `Padded` or any `[B, L, ...]` array that is long enough."""
        plans = self._plans
        data = self._per_sequence(padded.data if isinstance(padded, Padded) else padded, "padded")
        if len(data.shape) < 2 or data.shape[1] < plans.longest:
            raise ValueError(
                f"padded has shape {tuple(data.shape)} but the longest sequence has {plans.longest} rows. "
                "Pass an array of shape [sequences, length, ...]."
            )
        mask = np.arange(data.shape[1]) < plans.lengths[:, None]
        if isinstance(padded, Padded) and _differs(padded.mask, mask):
            raise ValueError("padded.mask does not fit these lengths. Unpad with the Sequences that padded.")
        return take(reshape(data, (mask.size, *data.shape[2:])), np.flatnonzero(mask))

    def drop_empty(self, per_sequence: Any) -> Any:
        """Keep the entries of the sequences that `pack` keeps, as for an RNN's initial states."""
        return take(self._per_sequence(per_sequence), self._plans.nonempty)

    def fill_empty(self, per_nonempty_sequence: Any, value: Any = 0) -> Any:
        """Undo `drop_empty`, with `value` for the empty sequences, as for an RNN's final states.

        >>> Sequences([2, 0, 1]).fill_empty([10, 12], value=-1)
        array([10, -1, 12])
        """
        count = len(self._plans.nonempty)
        entries = _counted(per_nonempty_sequence, "per_nonempty_sequence", count, "non-empty sequence")
        return spread(entries, self._plans.lengths > 0, value, "value")

    def _copy_of(self, name: str) -> np.ndarray:
        # The plans must not be open to writes, and torch warns about read-only arrays.
        if name not in self._copies:
            self._copies[name] = getattr(self._plans, name).copy()
        return self._copies[name]

    def _per_sequence(self, value: Any, name: str = "per_sequence") -> Any:
        return _counted(value, name, self._plans.count, "sequence")

    def _rows(self, value: Any, name: str) -> Any:
        return _counted(value, name, self._plans.total, "element of every sequence")

    def _unpack_plan(self, order: np.ndarray) -> np.ndarray:
        """Return the plan for another order of equally long sequences, as torch's unstable sort gives."""
        plans = self._plans
        lengths = plans.lengths[plans.nonempty]
        if _differs(np.sort(order), np.arange(len(lengths))) or (np.diff(lengths[order]) > 0).any():
            raise ValueError(
                "packed.sorted_indices do not fit these lengths. Unpack with the Sequences that packed."
            )
        return plans.unpack + np.repeat(np.argsort(order) - plans.packed_unsorted_indices, lengths)


def _counted(value: Any, name: str, count: int, unit: str) -> Any:
    array = as_array(value, name)
    if not len(array.shape) or array.shape[0] != count:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)} but needs {count} rows. "
            f"Pass one row per {unit}, along the first axis."
        )
    return array


def _differs(given: Any, expected: np.ndarray) -> bool:
    return given is not None and not is_traced(given) and not np.array_equal(to_numpy(given), expected)
