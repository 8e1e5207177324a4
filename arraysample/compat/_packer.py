"""The three-level dialogue packer, whose names spell orders of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays.dynamo import keep_eager
from .._arrays.frameworks import Array, ArrayLike
from .._arrays.interop import convert
from .._batching import packer as _packer
from .._batching.sequences import Sequences
from .._batching.stacking import chain

if TYPE_CHECKING:
    from torch.nn.utils.rnn import PackedSequence


class _attribute:
    """An attribute that is made anew at each read, so that a write to it changes nothing here."""

    def __init__(self, compute: Callable[[Packer], Any]) -> None:
        self._compute = compute

    def __get__(self, packer: Packer | None, owner: type | None = None) -> Any:
        return self if packer is None else self._compute(packer)


keep_eager(_attribute)


class Packer:
    """Moves rows between the orders of a batch of dialogues (b) of rounds (r) of words (w).

    `b`, `br` and `brw` are the given orders. `sb`, `sx` and `ob` are dialogues by falling round count, rounds
    by falling word count and dialogues by falling word count; `srb`, `swx` and `orwb` are their members,
    packed. A method `Y_from_X` takes order X to order Y, as does `x[packer.indices_X2Y]`.

    Args:
        list_brw: A list of dialogues, each a list of rounds, each a list of words. Only lengths are read.
    """

    def __init__(self, list_brw: ArrayLike) -> None:
        self._packer = _packer.Packer(list_brw)
        self._rounds = self._packer.sequences("round", per="dialog")
        self._words = self._packer.sequences("word", per="round")
        self._flat = self._packer.sequences("word", per="dialog")

    b_lens = _attribute(lambda self: self._rounds.lengths)
    br_lens = _attribute(lambda self: self._words.lengths)
    b_lens_flat = _attribute(lambda self: self._flat.lengths)
    coords_br = _attribute(lambda self: np.column_stack([self._rounds.owners, self._rounds.positions]))
    coords_brw = _attribute(
        lambda self: np.column_stack([self.coords_br[self._words.owners], self._words.positions])
    )
    coords_flat = _attribute(lambda self: np.column_stack([self._flat.owners, self._flat.positions]))
    dense_shape = _attribute(
        lambda self: np.array([len(self._rounds), self.b_lens.max(initial=0), self.br_lens.max(initial=0)])
    )

    indices_b2br = _attribute(lambda self: self._rounds.owners)
    indices_br2brw = _attribute(lambda self: self._words.owners)
    indices_b2brw = _attribute(lambda self: self._flat.owners)
    indices_b2sb = _attribute(lambda self: self._rounds.sorted_indices)
    indices_sb2b = _attribute(lambda self: self._rounds.unsorted_indices)
    indices_br2sx = _attribute(lambda self: self._words.sorted_indices)
    indices_sx2br = _attribute(lambda self: self._words.unsorted_indices)
    indices_b2ob = _attribute(lambda self: self._flat.sorted_indices)
    indices_ob2b = _attribute(lambda self: self._flat.unsorted_indices)
    indices_br2srb = _attribute(lambda self: self._rounds._copy_of("pack"))
    indices_srb2br = _attribute(lambda self: self._rounds._copy_of("unpack"))
    indices_brw2swx = _attribute(lambda self: self._words._copy_of("pack"))
    indices_swx2brw = _attribute(lambda self: self._words._copy_of("unpack"))
    indices_brw2orwb = _attribute(lambda self: self._flat._copy_of("pack"))
    indices_orwb2brw = _attribute(lambda self: self._flat._copy_of("unpack"))

    batch_sizes_srb = _attribute(lambda self: convert(self._rounds._copy_of("batch_sizes"), "torch"))
    batch_sizes_swx = _attribute(lambda self: convert(self._words._copy_of("batch_sizes"), "torch"))
    batch_sizes_orwb = _attribute(lambda self: convert(self._flat._copy_of("batch_sizes"), "torch"))

    def brw_from_list(self, list_brw: ArrayLike) -> Array:
        """Return one tensor with a row for each word.

        Args:
            list_brw: Lists nested as the packer's were, with a number, a list or an array for each word.
        """
        return self._flatten(list_brw, "word")

    def br_from_list(self, list_br: ArrayLike) -> Array:
        """Return one tensor with a row for each round.

        Args:
            list_br: A list for each dialogue, with a number, a list or an array for each round.
        """
        return self._flatten(list_br, "round")

    def br_from_b_expand(self, b_in: ArrayLike) -> Array:
        """Repeat each dialogue's row for each of its rounds.

        Args:
            b_in: One row for each dialogue, in the given order.
        """
        return self._rounds.expand(b_in)

    def brw_from_br_expand(self, br_in: ArrayLike) -> Array:
        """Repeat each round's row for each of its words.

        Args:
            br_in: One row for each round, in the given order.
        """
        return self._words.expand(br_in)

    def brw_from_b_expand(self, b_in: ArrayLike) -> Array:
        """Repeat each dialogue's row for each of its words.

        Args:
            b_in: One row for each dialogue, in the given order.
        """
        return self._flat.expand(b_in)

    def srb_from_br_pack(self, br_in: ArrayLike) -> PackedSequence:
        """Pack the rounds of each dialogue into a `PackedSequence` without sort indices.

        Args:
            br_in: One row for each round, in the given order.
        """
        return _pack(self._rounds, br_in)

    def swx_from_brw_pack(self, brw_in: ArrayLike) -> PackedSequence:
        """Pack the words of each round into a `PackedSequence` without sort indices.

        Args:
            brw_in: One row for each word, in the given order.
        """
        return _pack(self._words, brw_in)

    def orwb_from_brw_pack(self, brw_in: ArrayLike) -> PackedSequence:
        """Pack the words of each dialogue into a `PackedSequence` without sort indices.

        Args:
            brw_in: One row for each word, in the given order.
        """
        return _pack(self._flat, brw_in)

    def br_from_srb_unpack(self, srb_in: PackedSequence | ArrayLike) -> Array:
        """Undo `srb_from_br_pack`.

        Args:
            srb_in: A `PackedSequence` in order `srb`, or its data.
        """
        return self._rounds.unpack(srb_in)

    def brw_from_swx_unpack(self, swx_in: PackedSequence | ArrayLike) -> Array:
        """Undo `swx_from_brw_pack`.

        Args:
            swx_in: A `PackedSequence` in order `swx`, or its data.
        """
        return self._words.unpack(swx_in)

    def brw_from_orwb_unpack(self, orwb_in: PackedSequence | ArrayLike) -> Array:
        """Undo `orwb_from_brw_pack`.

        Args:
            orwb_in: A `PackedSequence` in order `orwb`, or its data.
        """
        return self._flat.unpack(orwb_in)

    def sb_from_b(self, b_in: ArrayLike) -> Array:
        """Order dialogues by falling round count.

        Args:
            b_in: One row for each dialogue, in the given order.
        """
        return self._rounds.sort(b_in)

    def b_from_sb(self, sb_in: ArrayLike) -> Array:
        """Undo `sb_from_b`.

        Args:
            sb_in: One row for each dialogue, by falling round count.
        """
        return self._rounds.unsort(sb_in)

    def sx_from_br(self, br_in: ArrayLike) -> Array:
        """Order rounds by falling word count.

        Args:
            br_in: One row for each round, in the given order.
        """
        return self._words.sort(br_in)

    def br_from_sx(self, sx_in: ArrayLike) -> Array:
        """Undo `sx_from_br`.

        Args:
            sx_in: One row for each round, by falling word count.
        """
        return self._words.unsort(sx_in)

    def ob_from_b(self, b_in: ArrayLike) -> Array:
        """Order dialogues by falling word count.

        Args:
            b_in: One row for each dialogue, in the given order.
        """
        return self._flat.sort(b_in)

    def b_from_ob(self, ob_in: ArrayLike) -> Array:
        """Undo `ob_from_b`.

        Args:
            ob_in: One row for each dialogue, by falling word count.
        """
        return self._flat.unsort(ob_in)

    def _flatten(self, nested: ArrayLike, level: str) -> Array:
        rows = self._packer.flatten(nested, level)
        if isinstance(rows, np.ndarray) and rows.dtype == np.float64 and _holds_python_numbers(nested):
            rows = rows.astype(np.float32)
        return _as_torch(rows)


def _holds_python_numbers(values: ArrayLike) -> bool:
    while len(values) and set(map(type, values)) <= {list, tuple}:
        values = chain(values)
    return set(map(type, values)) <= {bool, int, float}


def _as_torch(rows: Array) -> Array:
    import torch

    return rows if isinstance(rows, torch.Tensor) else convert(rows, "torch")


def _pack(sequences: Sequences, rows: ArrayLike) -> PackedSequence:
    import torch

    packed = sequences.pack(rows)
    # With sort indices an RNN would unsort its states, and the caller would then do it again.
    return torch.nn.utils.rnn.PackedSequence(_as_torch(packed.data), _as_torch(packed.batch_sizes))
