"""Train a two-level GRU language model on dialogues.

    python examples/dialogue_gru.py dialogues.jsonl

Each line of the file is a JSON object whose "turns" is a list of strings. One GRU reads the words of each
turn, a second reads the turns of each dialogue, and every word is predicted from the words before it in its
turn and from the turns before that. Nothing is padded.
"""

from __future__ import annotations

import argparse
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from arraysample import Packer, Sequences

Dialogue = list[list[int]]

FORM = 'a UTF-8 file with one JSON object on each line, such as {"turns": ["Hello.", "How can I help?"]}'


def turns_of(line: bytes) -> list[str]:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except json.JSONDecodeError as error:  # Its own message would count lines from this one.
        raise ValueError(f"not JSON ({error.msg}, at character {error.pos + 1})") from None
    turns = record.get("turns") if isinstance(record, dict) else None
    if not isinstance(turns, list) or not all(isinstance(turn, str) for turn in turns):
        raise ValueError('no "turns" that is a list of strings')
    return turns


def read_dialogues(path: Path, vocabulary_size: int) -> list[Dialogue]:
    """Return the turns of each dialogue that has a word, as word numbers, with 0 for the rare words."""
    dialogues = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            turns = turns_of(line) if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}. Expected {FORM}.") from None
        words = [re.findall(r"\w+|[^\w\s]", unicodedata.normalize("NFC", turn).lower()) for turn in turns]
        if any(words):  # A batch without a single word would give the GRU nothing to read.
            dialogues.append(words)
    if not dialogues:
        raise ValueError(f"{path} holds no words. Expected {FORM}.")
    counts = Counter(word for dialogue in dialogues for turn in dialogue for word in turn)
    numbers = {word: number for number, (word, _) in enumerate(counts.most_common(vocabulary_size - 1), 1)}
    return [[[numbers.get(word, 0) for word in turn] for turn in dialogue] for dialogue in dialogues]


def make_batch(dialogues: list[Dialogue]) -> tuple[torch.Tensor, Packer]:
    packer = Packer(dialogues, levels=("dialogue", "turn", "word"))
    return torch.from_numpy(packer.flatten(dialogues, "word")), packer


def previous(rows: torch.Tensor, sequences: Sequences) -> torch.Tensor:
    """Return the row before each row in its sequence, and zeros for the first."""
    return rows.roll(1, 0) * torch.from_numpy(sequences.positions > 0)[:, None]


class DialogueModel(nn.Module):
    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.word_gru = nn.GRU(width, width)
        self.turn_gru = nn.GRU(width, width)
        self.output = nn.Linear(2 * width, vocabulary_size)

    def forward(self, tokens: torch.Tensor, packer: Packer) -> torch.Tensor:
        """Return the logits for each word."""
        words = packer.sequences("word", per="turn")
        turns = packer.sequences("turn", per="dialogue")
        word_states, last_states = self.word_gru(words.pack(self.embedding(tokens)))
        turn_states, _ = self.turn_gru(turns.pack(words.fill_empty(last_states[0])))
        within_turn = previous(words.unpack(word_states), words)
        earlier_turns = words.expand(previous(turns.unpack(turn_states), turns))
        return self.output(torch.cat([within_turn, earlier_turns], dim=1))


def main(arguments: Sequence[str] | None = None) -> list[float]:
    """Train, and return each epoch's mean loss per word."""
    parser = argparse.ArgumentParser(description="Train a two-level GRU language model on dialogues.")
    parser.add_argument("path", type=Path, help=FORM)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, default=2000)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    try:
        dialogues = read_dialogues(options.path, options.vocabulary)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    loader = DataLoader(
        dialogues, options.batch_size, shuffle=True, num_workers=options.workers, collate_fn=make_batch
    )
    model = DialogueModel(options.vocabulary, options.width)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    losses = []
    for epoch in range(1, options.epochs + 1):
        total, count = 0.0, 0
        for tokens, packer in loader:
            loss = nn.functional.cross_entropy(model(tokens, packer), tokens)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(tokens)
            count += len(tokens)
        losses.append(total / count)
        print(f"epoch {epoch}: training loss {losses[-1]:.3f} per word")
    return losses


if __name__ == "__main__":
    main()
