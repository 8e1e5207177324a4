"""Ragged sequences kept as flat rows, and the moves between flat, packed and padded layouts."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args, overload

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, ops_of
from .._arrays.host import to_numpy
from .._arrays.native import checked_filler, place, reduce_rows, reshape, spread, take
from .._arrays.ops import TORCH
from .._arrays.segments import Segments
from .._checks.arguments import Integer, item_count, one_of
from .bins import Bins
from .lengths import Fill, checked_lengths, counted, flat_rows, lengths_between, padding_mask

Reduction = Literal["sum", "mean", "max", "min", "first", "last"]
_REDUCTIONS = get_args(Reduction)


class Padded(NamedTuple):
    """Sequences padded to one length.

    Args:
        data: The rows of each sequence, with padding, `[B, L, ...]`.
        mask: True on the sequences' own rows and False on padding, `[B, L]`; but see `collate`'s `pad_axes`.
    """

    data: Array
    mask: Array


class Packed(NamedTuple):
    """The fields of torch's `PackedSequence`, for the other frameworks.

    Args:
        data: Every sequence's first row, longest sequence first, then every second row, and so on.
        batch_sizes: The number of rows in each step. It is a NumPy array, so that it can drive a Python loop.
        sorted_indices: The sequences, longest first. Only those that are not empty are numbered.
        unsorted_indices: The inverse of `sorted_indices`.
    """

    data: Array
    batch_sizes: np.ndarray
    sorted_indices: Array
    unsorted_indices: Array


class Sequences:
    """Sequences of the given lengths, whose rows lie one after another along an array's first axis.

    Every method indexes in its input's own framework and on its device, so gradients flow. Each read of
    an attribute makes a new array.

    >>> sequences = Sequences([1, 0, 2])
    >>> sequences.pack([7, 8, 9]).data
    array([8, 7, 9])
    >>> sequences.pad([7, 8, 9]).data
    array([[7, 0],
           [0, 0],
           [8, 9]])

    Args:
        lengths: The number of rows in each sequence, `[B]`. Their sum is called `total` below.
    """

    def __init__(self, lengths: ArrayLike) -> None:
        self._segments = Segments(checked_lengths(lengths, "lengths"))

    @classmethod
    def from_offsets(cls, offsets: ArrayLike) -> Sequences:
        """Build the sequences from their bounds, as a CSR matrix or an Arrow list array keeps them.

        >>> Sequences.from_offsets([0, 2, 2, 5]).lengths
        array([2, 0, 3])

        Args:
            offsets: 0 and then the end of each sequence, `[B + 1]`. They must not fall.
        """
        return cls(lengths_between(offsets))

    def __getstate__(self) -> dict[str, Any]:
        return {**attributes_but(self, "_segments"), "lengths": self._segments.lengths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The first release pickled its segments, in place of the lengths.
        lengths = vars(self).pop("lengths") if "lengths" in state else vars(self).pop("_plans").lengths
        Sequences.__init__(self, lengths)

    def __len__(self) -> int:
        """Return the number of sequences."""
        return self._segments.count

    def __repr__(self) -> str:
        return f"<Sequences: {self._segments.total} rows in {self._segments.count} sequences>"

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

    def expand(self, per_sequence: ArrayLike) -> Array:
        """Repeat each sequence's entry once for each of its rows.

        Args:
            per_sequence: One entry for each sequence, `[B, ...]`.
        """
        return take(self._per_sequence(per_sequence), self._segments.owners)

    def reduce(self, rows: ArrayLike, how: Reduction, value: Fill = 0) -> Array:
        """Pool each sequence's rows into one, without padding. The result is `[B, ...]`.

        Floats keep their dtype. Bools and integers are summed in 64 bits (32 in JAX without x64), and
        averaged as floats.

        >>> Sequences([2, 0, 1]).reduce([1, 2, 5], "sum", value=-1)
        array([ 3, -1,  5])

        Args:
            rows: One row for each element of every sequence, `[total, ...]`.
            how: "sum", "mean", "max", "min", "first" or "last".
            value: What an empty sequence gives, 0 by default.

        Raises:
            ValueError: The result's dtype cannot hold `value`, whether or not a sequence is empty; or it
                cannot hold a sum of integers. Traced rows have no values to check, so their sums wrap around.
        """
        segments, rows = self._segments, self._rows(rows, "rows", value)
        one_of(how, "how", _REDUCTIONS)
        nonempty = segments.nonempty
        if how == "first":
            pooled = take(rows, segments.offsets[nonempty])
        elif how == "last":
            pooled = take(rows, segments.offsets[nonempty + 1] - 1)
        else:
            pooled = reduce_rows(rows, segments, how)
            pooled = pooled if len(nonempty) == segments.count else take(pooled, nonempty)
        if len(nonempty) < segments.count:
            return spread(pooled, segments.lengths > 0, value, "value")
        if type(value) is not int or value:  # Refuse a bad value now, not in some later batch.
            checked_filler(value, pooled, "value")
        return pooled

    def sort(self, per_sequence: ArrayLike) -> Array:
        """Order one entry per sequence longest first, with ties in their given order.

        Args:
            per_sequence: One entry for each sequence, `[B, ...]`.
        """
        return take(self._per_sequence(per_sequence), self._segments.sorted_indices)

    def unsort(self, per_sequence: ArrayLike) -> Array:
        """Undo `sort`.

        Args:
            per_sequence: One entry for each sequence, longest first, `[B, ...]`.
        """
        return take(self._per_sequence(per_sequence), self._segments.unsorted_indices)

    @overload
    def pack(self, rows: np.ndarray | list[Any]) -> Packed: ...
    @overload
    def pack(self, rows: ArrayLike) -> Any: ...  # torch's rows give its own PackedSequence.
    def pack(self, rows: ArrayLike) -> Any:
        """Order the rows step by step, for an RNN, leaving out empty sequences.

        A torch tensor gives the `PackedSequence` of `pack_sequence(..., enforce_sorted=False)`, with ties
        kept in order. Any other array gives a `Packed`, which has the same fields.

        Args:
            rows: One row for each element of every sequence, `[total, ...]`.
        """
        segments = self._segments
        data = take(self._rows(rows, "rows"), segments.pack)
        order = place(segments.packed_sorted_indices.copy(), data)
        inverse = place(segments.packed_unsorted_indices.copy(), data)
        sizes = segments.batch_sizes.copy()
        if ops_of(data) is TORCH:
            return TORCH.module.nn.utils.rnn.PackedSequence(data, TORCH.share(sizes), order, inverse)
        return Packed(data, sizes, order, inverse)

    def unpack(self, packed: Packed | ArrayLike) -> Array:
        """Undo `pack`.

        Args:
            packed: A `PackedSequence`, a `Packed`, or only its data, `[total, ...]`.
        """
        segments = self._segments
        if not hasattr(packed, "batch_sizes"):
            return take(self._rows(packed, "packed"), segments.unpack)
        data = self._rows(packed.data, "packed.data")
        if _differs(packed.batch_sizes, segments.batch_sizes):
            raise ValueError(
                "packed.batch_sizes do not fit these lengths. Unpack with the Sequences that packed."
            )
        if _differs(packed.sorted_indices, segments.packed_sorted_indices):
            return take(data, self._unpack_index(to_numpy(packed.sorted_indices)))
        return take(data, segments.unpack)

    def pad(self, rows: ArrayLike, value: Fill = 0, multiple: Integer = 1) -> Padded:
        """Lay the rows out as `[B, L, ...]`, with L the greatest length rounded up to `multiple`.

        Args:
            rows: One row for each element of every sequence, `[total, ...]`.
            value: What the padding holds, 0 by default.
            multiple: What L must be a multiple of, 1 by default.

        Raises:
            ValueError: The rows' dtype cannot hold `value`.
        """
        rows = self._rows(rows, "rows", value)
        multiple = item_count(multiple, "multiple")
        mask = padding_mask(self._segments.lengths, -(-self._segments.longest // multiple) * multiple)
        return Padded(spread(rows, mask, value, "value"), place(mask, rows))

    def unpad(self, padded: Padded | ArrayLike) -> Array:
        """Undo `pad`.

        Args:
            padded: A `Padded`, or any `[B, L, ...]` array that is long enough and is padded on the right.
        """
        segments = self._segments
        data = self._per_sequence(padded.data if isinstance(padded, Padded) else padded, "padded")
        if len(data.shape) < 2 or data.shape[1] < segments.longest:
            raise ValueError(
                f"padded has shape {tuple(data.shape)} but the longest sequence has {segments.longest} rows. "
                "Pass an array of shape [sequences, length, ...]."
            )
        mask = padding_mask(segments.lengths, data.shape[1])
        if isinstance(padded, Padded) and _differs(padded.mask, mask):
            raise ValueError("padded.mask does not fit these lengths. Unpad with the Sequences that padded.")
        return take(reshape(data, (mask.size, *data.shape[2:])), np.flatnonzero(mask))

    def drop_empty(self, per_sequence: ArrayLike) -> Array:
        """Keep the entries of the sequences that `pack` keeps, as for an RNN's initial states.

        Args:
            per_sequence: One entry for each sequence, `[B, ...]`.
        """
        return take(self._per_sequence(per_sequence), self._segments.nonempty)

    def fill_empty(self, per_nonempty_sequence: ArrayLike, value: Fill = 0) -> Array:
        """Undo `drop_empty`, with `value` for the empty sequences, as for an RNN's final states.

        >>> Sequences([2, 0, 1]).fill_empty([10, 12], value=-1)
        array([10, -1, 12])

        Args:
            per_nonempty_sequence: One entry for each sequence that has rows, along the first axis.
            value: What the empty sequences get, 0 by default. The entries' dtype must be able to hold it.
        """
        count = len(self._segments.nonempty)
        entries = counted(per_nonempty_sequence, "per_nonempty_sequence", count, "non-empty sequence", value)
        return spread(entries, self._segments.lengths > 0, value, "value")

    def bins(self, width: Integer, split: bool = False) -> Bins:
        """Fit the sequences, each whole and in order, into bins of one width.

        Args:
            width: The number of rows in a bin, such as a model's context length.
            split: Cut a sequence that is longer than `width` into full pieces and a remainder. By default
                such a sequence raises `ValueError`.
        """
        return Bins(self._segments.lengths, width, split)

    def _copy_of(self, name: str) -> np.ndarray:
        # The segments must not be open to writes, and torch warns about read-only arrays.
        return getattr(self._segments, name).copy()

    def _per_sequence(self, value: ArrayLike, name: str = "per_sequence") -> Array:
        return counted(value, name, self._segments.count, "sequence")

    def _rows(self, value: ArrayLike, name: str, fill: Fill = 0) -> Array:
        return flat_rows(value, name, self._segments.total, fill)

    def _unpack_index(self, order: np.ndarray) -> np.ndarray:
        """Return the index for another order of equally long sequences, as torch's unstable sort gives."""
        segments = self._segments
        lengths = segments.lengths[segments.nonempty]
        if _differs(np.sort(order), np.arange(len(lengths))) or (np.diff(lengths[order]) > 0).any():
            raise ValueError(
                "packed.sorted_indices do not fit these lengths. Unpack with the Sequences that packed."
            )
        return segments.unpack + np.repeat(np.argsort(order) - segments.packed_unsorted_indices, lengths)


def attributes_but(obj: object, *names: str) -> dict[str, Any]:
    """Return what a user or a subclass has set on `obj`, which a pickle must keep."""
    return {name: value for name, value in vars(obj).items() if name not in names}


def _differs(given: Array | None, expected: np.ndarray) -> bool:
    return not (given is None or ops_of(given).is_traced(given) or np.array_equal(to_numpy(given), expected))
