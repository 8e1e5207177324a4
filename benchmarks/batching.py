"""Collate and the packer against torch: `python -m benchmarks.batching [--dialogues PATH]`."""

from __future__ import annotations

import argparse
import json
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, default_collate

from arraysample import Packer, collate
from benchmarks.timing import duration, print_header, print_row, race

BATCH = 256
LOADER_BATCHES = 32

Dialogue = list[list[int]]
collate_to_torch = partial(collate, framework="torch")


def transitions(count: int, leaf: Callable[[np.ndarray], Any] = np.asarray) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    return [
        {
            "obs": leaf(rng.random(17, np.float32)),
            "action": leaf(rng.random(6, np.float32)),
            "next_obs": leaf(rng.random(17, np.float32)),
            "reward": rng.random(),
            "done": rng.random() < 0.1,
        }
        for _ in range(count)
    ]


def images(count: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    return [{"image": rng.integers(0, 256, (4, 84, 84), np.uint8), "label": row % 10} for row in range(count)]


def read_dialogues(path: Path) -> list[Dialogue]:
    """Return the dialogues of a JSON Lines file of `{"turns": [...]}`, with a number for each word."""
    numbers: dict[str, int] = {}
    with path.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["turns"] for line in lines if line.strip()]
    # `pack_sequence` refuses an empty turn.
    return [
        [[numbers.setdefault(word, len(numbers)) for word in turn.split()] for turn in turns if turn.split()]
        for turns in texts
    ]


def synthetic_dialogues(count: int) -> list[Dialogue]:
    rng = np.random.default_rng(0)
    return [
        [rng.integers(0, 5000, rng.integers(1, 24)).tolist() for _ in range(rng.integers(4, 22))]
        for _ in range(count)
    ]


def pack_with_packer(dialogues: list[Dialogue]) -> PackedSequence:
    packer = Packer(dialogues)
    return packer.sequences("word", per="round").pack(torch.from_numpy(packer.flatten(dialogues, "word")))


def pack_with_torch(dialogues: list[Dialogue]) -> PackedSequence:
    turns = [torch.tensor(turn) for dialogue in dialogues for turn in dialogue]
    return pack_sequence(turns, enforce_sorted=False)


def race_collate(items: list[dict[str, Any]]) -> dict[str, float]:
    torch.testing.assert_close(collate_to_torch(items), default_collate(items), rtol=0, atol=0)
    return race({"ours": lambda: collate_to_torch(items), "default_collate": lambda: default_collate(items)})


def race_loaders(items: list[dict[str, Any]]) -> dict[str, float]:
    """Return the seconds per batch of an epoch, with workers that are already running."""

    def epoch_with(collate_fn: Callable[[list[Any]], Any]) -> Callable[[], int]:
        dataset = items * LOADER_BATCHES
        loader = DataLoader(
            dataset, len(items), num_workers=2, persistent_workers=True, collate_fn=collate_fn
        )
        return lambda: sum(1 for _ in loader)

    times = race({"ours": epoch_with(collate_to_torch), "default_collate": epoch_with(default_collate)})
    return {name: seconds / LOADER_BATCHES for name, seconds in times.items()}


def race_packing(dialogues: list[Dialogue]) -> dict[str, float]:
    ours, theirs = partial(pack_with_packer, dialogues), partial(pack_with_torch, dialogues)
    torch.testing.assert_close(pad_packed_sequence(ours()), pad_packed_sequence(theirs()))
    return race({"ours": ours, "pack_sequence": theirs})


def peak_bytes(work: Callable[[], object]) -> int:
    """Return the most memory that Python and NumPy held during `work`. torch's own is not traced."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def print_growth(name: str, function: Callable[[list[Any]], object], items: list[Any]) -> None:
    work = {"small": partial(function, items[:BATCH]), "large": partial(function, items)}
    times = race(work, rounds=11)
    small, large = peak_bytes(work["small"]), peak_bytes(work["large"])
    print(
        f"| {name} | {duration(times['small'])} | {duration(times['large'])} "
        f"| {times['large'] / times['small']:.1f}× | {large / small:.1f}× |",
        flush=True,
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time collate and the packer against torch.")
    parser.add_argument("--dialogues", type=Path, help='a JSON Lines file of {"turns": ["...", ...]}')
    path = parser.parse_args(arguments).dialogues
    source = read_dialogues(path) if path else synthetic_dialogues(BATCH)
    label = f"dialogues from {path.name}" if path else "synthetic dialogues"
    dialogues = list(islice(cycle(source), BATCH))

    print_header("Collate and packing, to torch tensors")
    small = f"{BATCH} dicts of three small float32 arrays, a float and a bool"
    print_row(f"collate {small}", race_collate(transitions(BATCH)), 5)
    print_row("the same with torch tensors as leaves", race_collate(transitions(BATCH, torch.tensor)), 0.9)
    whole = transitions(BATCH, lambda array: torch.tensor(array).round())
    print_row("the same with whole numbers, where every tensor's dtype has to be read", race_collate(whole))
    print_row(f"collate {BATCH} dicts of a 4×84×84 uint8 image and an int", race_collate(images(BATCH)), 1)
    print_row("the same through a two-worker DataLoader, per batch", race_loaders(images(BATCH)), 1)
    print_row(f"{BATCH} {label}, nested lists to a PackedSequence", race_packing(dialogues), 10)

    columns = ("Work", f"{BATCH} items", f"{10 * BATCH} items", "Time", "Peak memory")
    print_header("Growth at ten times the batch", columns)
    print_growth("collate small dicts", collate_to_torch, transitions(10 * BATCH))
    print_growth("collate images", collate_to_torch, images(10 * BATCH))
    print_growth(
        "the images' bare copy, by np.array", np.array, [item["image"] for item in images(10 * BATCH)]
    )
    print_growth(f"pack {label}", pack_with_packer, dialogues * 10)


if __name__ == "__main__":
    main()
