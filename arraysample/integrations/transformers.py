"""Padded or packed batches for Hugging Face's models, and batches by length inside its `Trainer`."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding

from .._arrays.host import to_numpy
from .._arrays.interop import convert
from .._arrays.segments import ranges
from .._batching.collate.api import checked_items
from .._batching.collate.padding import Padding
from .._batching.stacking import chain, concatenate, is_leaf, leaf_shape, lengths_of, stack
from .._checks.arguments import Integer, flag, item_count, one_of
from .._nesting.origins import Origin
from ._leaks import check_kept_apart, longest_row
from ._trainer import IGNORED, TokenLoader, average_over_tokens, check_one_text

__all__ = ["Collator", "use_token_batches"]

_PADDING = {"labels": IGNORED, "shift_labels": IGNORED, "special_tokens_mask": 1}
_ITEMS = Origin.of("items")
_IDS = ("input_ids", "labels")
_OWN_LENGTHS = (*_IDS, "decoder_input_ids", "decoder_attention_mask")
_USUAL_DTYPES = {torch.float64: torch.float32, torch.int32: torch.int64}

# Each field's values for all tokens, and the items' lengths.
_Tokens = dict[str, tuple[np.ndarray, np.ndarray]]


class Collator:
    """A `data_collator` that pads as `DataCollatorForSeq2Seq` does, or packs the items into one row.

    Labels are padded with -100, `special_tokens_mask` with 1, and other fields that have a value for each
    token with 0. A packed row comes with the positions, boundaries and labels that keep its documents apart.
    Its labels are the items' own, or else their tokens. Tokens whose `attention_mask` is 0 are left out.

    Args:
        tokenizer: Only its `pad_token_id` and `padding_side` are read.
        model: Makes an encoder-decoder's `decoder_input_ids`. Packing needs it, and tries it first.
        packed: Whether a batch is one row without padding, `[1, total]`. Not by default.
        pad_multiple: What a padded batch's lengths are rounded up to a multiple of, 1 by default.

    Raises:
        ValueError: With `packed`, the model is missing, is no causal language model, or lets one document
            change another's logits.
    """

    def __init__(
        self, tokenizer: Any, model: Any = None, *, packed: bool = False, pad_multiple: Integer = 1
    ) -> None:
        self._tokenizer, self._packed = tokenizer, flag(packed, "packed")
        self._multiple = item_count(pad_multiple, "pad_multiple")
        self._decoder_inputs = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        self._longest = math.inf
        if packed:
            check_kept_apart(model, self)
            self._longest = longest_row(model)

    def __call__(self, items: Iterable[Mapping[str, Any]]) -> BatchEncoding:
        """Return the batch of some tokenized items, as torch tensors."""
        tokens, others = _fields(checked_items(items, "items"))
        if not self._packed:
            return BatchEncoding(self._padded(tokens) | others)
        batch = _packed(tokens)
        if batch["input_ids"].shape[1] > self._longest and len(batch["cu_seq_lens_q"]) > 2:
            raise ValueError(
                f"Beyond {self._longest} tokens this model's attention depends on the place in the row. Keep "
                "max_tokens within that, or pass packed=False."
            )
        return BatchEncoding(others | batch)  # A class label gives way to the tokens' own.

    def _padded(self, tokens: _Tokens) -> dict[str, Any]:
        pad_id, side = self._tokenizer.pad_token_id, self._tokenizer.padding_side
        if pad_id is None:
            raise ValueError("The tokenizer has no padding token. Set its pad_token, to its eos_token, say.")
        padding = Padding(one_of(side, "padding_side", ("right", "left")) == "left", None, self._multiple)
        own = tokens["input_ids"][1]
        real, batch = padding.mask(own, _ITEMS), {}
        for name, (values, lengths) in tokens.items():
            mask = real if lengths.tobytes() == own.tobytes() else padding.mask(lengths, _ITEMS)
            fill = pad_id if name in ("input_ids", "decoder_input_ids") else _PADDING.get(name, 0)
            padded = np.full(mask.shape + values.shape[1:], fill, values.dtype)
            padded[mask] = values
            batch[name] = torch.from_numpy(padded)
        if "attention_mask" not in batch:
            batch["attention_mask"] = torch.from_numpy(real.astype(np.int64))
        if batch.setdefault("labels") is not None and self._decoder_inputs:
            batch["decoder_input_ids"] = self._decoder_inputs(labels=batch["labels"])
        return batch


def use_token_batches(trainer: Any, max_tokens: Integer) -> Any:
    """Make a `Trainer` train on batches by length, in place of `per_device_train_batch_size`, and return it.

    Each item comes once an epoch over all processes, and a resumed run sees the batches of an unbroken one.
    The seed is `data_seed`, or else `seed`. Unless the trainer has a loss of its own, a step's loss is the
    mean over all its tokens.

    Args:
        trainer: A `Trainer`, or a subclass, whose `train_dataset` has items with `input_ids`.
        max_tokens: The most tokens in one process's batch, with the padding and an encoder-decoder's targets.

    Raises:
        ValueError: The dataset is missing, iterable or not tokenized, or an item exceeds `max_tokens`.
    """
    collator = trainer.data_collator
    if isinstance(collator, Collator):
        packed, multiple = collator._packed, collator._multiple
    else:
        packed, multiple = False, getattr(collator, "pad_to_multiple_of", None) or 1
        if getattr(collator, "padding", None) == "max_length":
            multiple *= math.ceil((collator.max_length or collator.tokenizer.model_max_length) / multiple)
    if packed and trainer.args.n_gpu > 1:
        raise ValueError(
            "DataParallel cannot divide a packed row. Start a process for each GPU, by torchrun."
        )
    trainer.get_train_dataloader = TokenLoader(trainer, max_tokens, packed=packed, multiple=multiple)
    average_over_tokens(trainer)
    return trainer


def _fields(items: Sequence[Any]) -> tuple[_Tokens, dict[str, Any]]:
    """Return the fields that have a value for each token, and the batch of all others."""
    for index, item in enumerate(items):
        if not isinstance(item, (dict, Mapping)) or "input_ids" not in item:
            raise ValueError(f"items[{index}] has no input_ids. Pass dicts, as a tokenizer returns them.")
        if item.keys() != items[0].keys():
            raise ValueError(f"items[{index}] has the fields {list(item)} but items[0] has {list(items[0])}.")
    tokens: _Tokens = {}
    others = {}
    for key in sorted(items[0], key=lambda key: (key != "input_ids", key not in ("label", "labels"))):
        if key == "label" and "labels" in items[0]:  # `Trainer` keeps this column, which no model takes.
            continue
        name, values = "labels" if key == "label" else key, [item[key] for item in items]
        first = values[0]
        if name == "labels" and all(value is None for value in values):
            continue
        origin = Origin(f"items[{{}}][{key!r}]".format, "Pad it, or leave it out.")
        needed = name == "input_ids" or (name == "labels" and not is_leaf(first))
        if needed or isinstance(first, (list, tuple, range)) or leaf_shape(first):
            lengths = lengths_of(values, origin)
            if name in _OWN_LENGTHS or any(lengths.tobytes() == own.tobytes() for _, own in tokens.values()):
                tokens[name] = _joined(values, lengths, origin, name in _IDS), lengths
                continue
        if name == "attention_mask":
            raise ValueError("An attention_mask is not as long as its input_ids. Make it so, or drop it.")
        others[name] = _stacked(values, origin)
    check_one_text(items[0]["input_ids"])
    return tokens, others


def _stacked(values: list[Any], origin: Origin) -> Any:
    if not (is_leaf(values[0]) or isinstance(values[0], (list, tuple, range))):
        return values  # Text and the like.
    field = convert(stack(values, origin), "torch")
    return field.to(_USUAL_DTYPES.get(field.dtype, field.dtype))


def _joined(values: list[Any], lengths: np.ndarray, origin: Origin, ids: bool) -> Any:
    """Return all items' values as one new array. Integers become int64, and floats float32."""
    if set(map(type, values)) == {list}:
        flat = chain(values)
        joined = np.empty(len(flat), np.int64)
        # This refuses all but integers by itself, in half the time of looking at each type first.
        try:
            struct.Struct(f"{len(flat)}q").pack_into(joined.data, 0, *flat)
        except (struct.error, TypeError):
            pass
        else:
            return joined.astype(bool) if flat and type(flat[0]) is bool and not ids else joined
    joined = to_numpy(concatenate(values, origin, lengths))
    kind = joined.dtype.kind if joined.size else "i"
    if kind not in ("iu" if ids else "biuf"):
        wanted = "integers" if ids else "numbers"
        raise TypeError(f"{origin.name(0)} and its like have dtype {joined.dtype}; they must be {wanted}.")
    return joined.astype({"b": bool, "f": np.float32}.get(kind, np.int64))


def _packed(tokens: _Tokens) -> dict[str, Any]:
    ids, lengths = tokens["input_ids"]
    for name, (_, own) in tokens.items():
        if (unlike := own != lengths).any():
            raise ValueError(
                f"items[{(at := unlike.argmax())}] has {own[at]} {name} for {lengths[at]} input_ids. Packing "
                f"needs one for each token; a label of {IGNORED} is not learned."
            )
    row = {"labels": ids.copy()} | {name: values for name, (values, _) in tokens.items()}
    # An item may be packed already, and then its positions say where its documents begin.
    begins = (ranges(0, lengths) == 0) | (row.pop("position_ids", 1) == 0)
    documents = np.cumsum(begins)
    if "attention_mask" in row and not (kept := row.pop("attention_mask") != 0).all():
        row, documents = {name: values[kept] for name, values in row.items()}, documents[kept]
    if not len(documents):
        raise ValueError("The items hold no token, so there is no row to make. Filter out empty items.")
    bounds = np.concatenate([[0], np.flatnonzero(documents[1:] != documents[:-1]) + 1, [len(documents)]])
    lengths = np.diff(bounds)
    row["labels"][bounds[:-1]] = IGNORED  # It would be predicted from the document before.
    row["position_ids"] = ranges(0, lengths)
    row["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    batch: dict[str, Any] = {name: torch.from_numpy(values[None]) for name, values in row.items()}
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(bounds.astype(np.int32))
    batch["max_length_q"] = batch["max_length_k"] = int(lengths.max())
    batch["use_cache"] = False  # With a cache, transformers builds no mask from the positions.
    return batch
