"""Whole sequences fitted into bins of one width, for training without padding."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._arrays.frameworks import Array, ArrayLike
from .._arrays.native import checked_filler, reshape, spread, take
from .._arrays.segments import offsets_of, ranges
from .._checks.arguments import Integer, item_count
from .._checks.inputs import check_indices, host_integers
from ..kernels.cpu import entries
from ..kernels.cpu.bins import COLUMNS, LENGTH, OWNER, START
from .lengths import Fill, checked_lengths, counted, flat_rows, padding_mask


class _Layout(NamedTuple):
    """The pieces of some bins, bin by bin. A piece is a sequence, or a part of one that was split."""

    width: int
    total: int  # The flat rows of all sequences, also of those in other bins.
    whole: bool  # Whether every one of those rows lies here exactly once.
    bounds: np.ndarray  # Bin i holds the pieces from bounds[i] to bounds[i + 1].
    pieces: np.ndarray  # For each piece, as int32: its first flat row, its length and its sequence.

    @property
    def starts(self) -> np.ndarray:
        return self.pieces[:, START].astype(np.int64)

    @property
    def lengths(self) -> np.ndarray:
        return self.pieces[:, LENGTH].astype(np.int64)

    @property
    def owners(self) -> np.ndarray:
        return self.pieces[:, OWNER].astype(np.int64)


class Bins:
    """Whole sequences fitted into bins of one width, as `Sequences.bins` returns them.

    The rule is best-fit decreasing: longest first, each sequence goes to the fullest bin that has room. In a
    bin the sequences lie longest first, and padding comes last. An empty sequence lies nowhere. This
    takes memory for each sequence, not for each row.

    >>> bins = Bins([2, 3, 1, 1], width=4)
    >>> bins.pack([1, 2, 3, 4, 5, 6, 7])
    array([[3, 4, 5, 6],
           [1, 2, 7, 0]])
    >>> bins.owners
    array([[ 1,  1,  1,  2],
           [ 0,  0,  3, -1]])

    Args:
        lengths: The number of rows in each sequence, `[B]`.
        width: The number of rows in a bin.
        split: Cut a sequence that is longer than `width` into full pieces and a remainder. By default such
            a sequence raises `ValueError`.
    """

    def __init__(self, lengths: ArrayLike, width: Integer, split: bool = False) -> None:
        lengths = checked_lengths(lengths, "lengths", copy=False)
        self._layout = fitted(lengths, item_count(width, "width"), split)

    def __len__(self) -> int:
        """Return the number of bins."""
        return len(self._layout.bounds) - 1

    def __repr__(self) -> str:
        return f"<Bins: {self._layout.lengths.sum()} rows in {len(self)} bins of {self._layout.width}>"

    def __getstate__(self) -> dict[str, object]:
        return self._layout._asdict()

    def __setstate__(self, state: dict[str, object]) -> None:
        self._layout = _Layout._make(state[name] for name in _Layout._fields)

    def __getitem__(self, indices: ArrayLike | slice) -> Bins:
        """Return some bins alone. They pack from the same flat rows, and read only their own.

        >>> Bins([2, 3, 1, 1], width=4)[[1]].pack([1, 2, 3, 4, 5, 6, 7])
        array([[1, 2, 7, 0]])

        Args:
            indices: The bins, in the order wanted: a slice, or integers of any shape, which are flattened.
                One integer gives one bin.
        """
        layout, count = self._layout, len(self)
        if isinstance(indices, slice):
            chosen = np.arange(*indices.indices(count), dtype=np.int64)
        else:
            chosen = host_integers(indices, "indices")
            check_indices(chosen, "indices", count)
            chosen = chosen.ravel()
        counts = layout.bounds[chosen + 1] - layout.bounds[chosen]
        part = Bins.__new__(Bins)
        part._layout = layout._replace(
            whole=layout.whole and len(chosen) == count and bool(np.bincount(chosen, minlength=count).all()),
            bounds=offsets_of(counts),
            pieces=layout.pieces[ranges(layout.bounds[chosen], counts)],
        )
        return part

    @property
    def owners(self) -> np.ndarray:
        """The sequence that each place belongs to, and -1 in padding: `[len(bins), width]`, made anew."""
        return self._spread(np.repeat(self._layout.owners, self._layout.lengths), -1)

    @property
    def positions(self) -> np.ndarray:
        """Each place's position in its piece, and 0 in padding: `[len(bins), width]`, made anew."""
        return self._spread(ranges(0, self._layout.lengths), 0)

    def pack(self, rows: ArrayLike, value: Fill = 0) -> Array:
        """Lay the rows out as `[len(bins), width, ...]`, in their own framework and with gradients.

        Args:
            rows: One row for each element of every sequence, `[total, ...]`, also for only some bins.
            value: What the padding holds, 0 by default.

        Raises:
            ValueError: The rows' dtype cannot hold `value`.
        """
        layout = self._layout
        rows = flat_rows(rows, "rows", layout.total, value)
        if not isinstance(rows, np.ndarray):
            return self._spread(take(rows, ranges(layout.starts, layout.lengths)), value)
        if rows.dtype.hasobject or not rows.flags.c_contiguous:
            # NumPy's `take` would first copy all of a strided array, however few rows it is asked for.
            return self._spread(rows[ranges(layout.starts, layout.lengths)], value)
        binned = np.empty((len(self), layout.width, *rows.shape[1:]), rows.dtype)
        binned[...] = checked_filler(value, rows, "value")
        size = rows.itemsize * math.prod(rows.shape[1:])
        runs = layout.starts * size, layout.lengths * size, self._places() * size
        entries.copy_runs(rows.reshape(-1).view(np.uint8), *runs, binned.reshape(-1).view(np.uint8))
        return binned

    def unpack(self, binned: ArrayLike) -> Array:
        """Undo `pack`, and return the flat rows in their first order.

        Args:
            binned: An array of shape `[len(bins), width, ...]`, such as a model's output for packed tokens.

        Raises:
            ValueError: These are not all the bins, each exactly once.
        """
        layout = self._layout
        if not layout.whole:
            raise ValueError(
                "Only the whole of the bins can unpack, and these were chosen by indexing. For the rows "
                "of these bins, take binned[bins.owners >= 0]."
            )
        if isinstance(binned, list) and not binned and not len(self):  # An empty list has no second axis.
            binned = np.empty((0, layout.width), np.int64)
        data = counted(binned, "binned", len(self), "bin")
        if tuple(data.shape[1:2]) != (layout.width,):
            raise ValueError(
                f"binned has shape {tuple(data.shape)} but the bins have width {layout.width}. "
                "Pass an array of shape [bins, width, ...]."
            )
        order = np.argsort(layout.starts)
        flat = reshape(data, (len(self) * layout.width, *data.shape[2:]))
        return take(flat, ranges(self._places()[order], layout.lengths[order]))

    def _places(self) -> np.ndarray:
        """Return where each piece starts, counted through all bins."""
        layout = self._layout
        before = offsets_of(layout.lengths)
        padding_before = np.arange(len(self), dtype=np.int64) * layout.width - before[layout.bounds[:-1]]
        return before[:-1] + np.repeat(padding_before, np.diff(layout.bounds))

    def _spread(self, rows: Array, value: Fill) -> Array:
        """Pad rows that already lie in the order of the pieces."""
        layout = self._layout
        filled = np.diff(offsets_of(layout.lengths)[layout.bounds])
        return spread(rows, padding_mask(filled, layout.width), value, "value")


def fitted(lengths: np.ndarray, width: int, split: bool) -> _Layout:
    longest = int(lengths.max(initial=0))
    if longest > width and not split:
        raise ValueError(
            f"Sequence {lengths.argmax()} has {longest} rows but width is {width}. Raise width, or pass "
            "split=True to cut such sequences into pieces."
        )
    count = np.count_nonzero(lengths) + int(((lengths[lengths > width] - 1) // width).sum())
    # Every row's number fits in int32, and a large call's time goes into the memory that it touches.
    pieces, spare = np.empty((count, COLUMNS), np.int32), np.empty((count, COLUMNS), np.int32)
    keys, longest = np.empty(count, np.int32), min(longest, width)
    entries.cut(lengths, width, pieces)

    # A radix sort by how much shorter than the longest a piece is. One pass serves the usual widths.
    for shift in range(0, longest.bit_length(), 16):
        np.subtract(longest, pieces[:, LENGTH], out=keys)
        keys >>= shift
        keys &= 0xFFFF
        entries.sort_by(keys, pieces, np.zeros(min(longest, 0xFFFF) + 2, np.int64), spare)
        pieces, spare = spare, pieces

    opened = entries.best_fit(pieces, width, keys)
    bounds = np.zeros(opened + 1, np.int64)
    entries.sort_by(keys, pieces, bounds, spare)
    return _Layout(width, int(lengths.sum()), True, bounds, spare)
