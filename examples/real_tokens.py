"""Report how much of a language model's batches is real tokens: padded, batched by length, and packed.

    python -m examples.real_tokens dialogues.jsonl

Each line of the file is a JSON object whose "turns" is a list of strings. A dialogue is one sequence, and its
words and punctuation marks are the tokens. All three ways get the same room in a batch, and every batch of an
epoch is really built and counted.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from arraysample import Packer, batches_by_length, collate
from examples.dialogue_gru import FORM, read_dialogues

PADDING = -1  # No word has this number.


def loaders(texts: list[list[int]], width: int, batch_size: int) -> dict[str, DataLoader]:
    """Return three loaders of `{"input_ids": [B, L]}`, with B × L at most `batch_size` × `width`."""
    packer = Packer(texts, levels=("text", "token"))
    tokens, sequences = (
        torch.from_numpy(packer.flatten(texts, "token")),
        packer.sequences("token", per="text"),
    )
    bins = sequences.bins(width)
    by_length = batches_by_length(sequences.lengths, max_tokens=batch_size * width)

    def pack(indices: list[int]) -> dict[str, torch.Tensor]:
        return {"input_ids": bins[indices].pack(tokens, PADDING)}

    items = [{"input_ids": text} for text in texts]
    pad = partial(collate, pad={"input_ids": PADDING}, masks=False, framework="torch")
    return {
        "padding": DataLoader(items, batch_size, shuffle=True, collate_fn=pad),
        "batches by length": DataLoader(items, batch_sampler=by_length, collate_fn=pad),
        "packing": DataLoader(range(len(bins)), batch_size, shuffle=True, collate_fn=pack),
    }


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    """Print and return the share of real tokens in an epoch, for each way."""
    parser = argparse.ArgumentParser(description="Report the share of real tokens in three kinds of batch.")
    parser.add_argument("path", type=Path, help=FORM)
    parser.add_argument("--width", type=int, default=1024, help="the model's context length")
    parser.add_argument("--batch-size", type=int, default=8, help="how many full contexts fit in a batch")
    options = parser.parse_args(arguments)
    if min(options.width, options.batch_size) < 1:
        parser.error("--width and --batch-size must be at least 1")
    try:
        dialogues = read_dialogues(options.path, vocabulary_size=50_000)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    texts = [[word for turn in dialogue for word in turn] for dialogue in dialogues]
    longest = max(map(len, texts))
    if longest > options.width:
        parser.error(f"the longest dialogue has {longest} tokens; pass --width {longest} or more")

    torch.manual_seed(0)
    print(f"{len(texts)} dialogues, {sum(map(len, texts))} tokens, at most {longest} in one")
    shares = {}
    for way, loader in loaders(texts, options.width, options.batch_size).items():
        real = places = 0
        for batch in loader:
            real += int((batch["input_ids"] != PADDING).sum())
            places += batch["input_ids"].numel()
        shares[way] = real / places
        print(f"{way}: {shares[way]:.1%} real tokens, in {len(loader)} batches")
    return shares


if __name__ == "__main__":
    main()
