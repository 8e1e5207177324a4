"""Packing, pooling and batches by length."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
from trl import pack_dataset

from arraysample import Bins, Packer, Sequences
from arraysample.integrations.torch import TokenBatchSampler
from benchmarks.batching import peak_bytes
from benchmarks.timing import duration, print_header, print_row, race
from benchmarks.workloads import dialogues_file
from examples.dialogue_gru import read_dialogues

COUNT = 100_000
WIDTH = 1024


def turn_lengths(path: Path | None) -> list[list[int]]:
    """Return the number of tokens in each turn of each dialogue."""
    if path:
        return [list(map(len, dialogue)) for dialogue in read_dialogues(path, 2)]
    rng = np.random.default_rng(0)
    return [rng.integers(1, 24, rng.integers(4, 22)).tolist() for _ in range(1024)]


def dataset_of(lengths: np.ndarray) -> datasets.Dataset:
    tokens = np.random.default_rng(0).integers(1, 50_000, lengths.sum(), np.int32)
    column = pa.ListArray.from_arrays(Sequences(lengths).offsets.astype(np.int32), tokens)
    return datasets.Dataset.from_dict({"input_ids": column})


def plan_and_pack(dataset: datasets.Dataset) -> np.ndarray:
    column = dataset.with_format("arrow")["input_ids"]
    packer = Packer(column, levels=("text", "token"))
    return packer.sequences("token", per="text").bins(WIDTH).pack(packer.flatten(column, "token"))


def plan(lengths: np.ndarray, width: int = WIDTH) -> Bins:
    return Sequences(lengths).bins(width)


def race_pooling(lengths: Sequence[int], features: int) -> dict[str, float]:
    """Both sides have their index ready, as in a model that pools more than once."""
    sequences = Sequences(lengths)
    rows, owners = torch.randn(sum(lengths), features), torch.from_numpy(sequences.owners)

    def index_add() -> torch.Tensor:
        return torch.zeros(len(lengths), features).index_add_(0, owners, rows)

    torch.testing.assert_close(sequences.reduce(rows, "sum"), index_add())
    return race({"ours": lambda: sequences.reduce(rows, "sum"), "index_add": index_add})


def print_result(work: str, result: str) -> None:
    print(f"| {work} | {result} |", flush=True)


def print_growth(name: str, small: partial, large: partial) -> None:
    times = race({"small": small, "large": large}, rounds=5)
    ratio = times["large"] / times["small"]
    result = f"{duration(times['small'])} to {duration(times['large'])}, {ratio:.1f}×"
    print_result(f"time to {name}, at ten times the sequences", result)


def main() -> None:
    path = dialogues_file()
    datasets.disable_progress_bars()
    turns = turn_lengths(path)
    dialogues = np.array(list(map(sum, turns)))
    many = np.random.default_rng(0).choice(dialogues, 10 * COUNT)
    lengths = many[:COUNT]
    dataset = dataset_of(lengths)

    print_header(f"Packing and pooling, with the lengths of {path.name if path else 'synthetic dialogues'}")
    packers = {"ours": partial(plan_and_pack, dataset), "pack_dataset": partial(pack_dataset, dataset, WIDTH)}
    print_row(f"Plan and pack a dataset of {COUNT:,} sequences to width {WIDTH}", race(packers, rounds=5))
    for count, features in ((16, 64), (256, 256)):
        batch = [length for dialogue in turns[:count] for length in dialogue]
        work = f"`reduce` by sum, {sum(batch):,} torch rows of {features} floats in {len(batch):,} turns"
        print_row(work, race_pooling(batch, features))

    print_header("Fill and growth", ("Work", "Result"))
    binned = packers["ours"]()
    assert np.count_nonzero(binned) == lengths.sum()
    ours, theirs = (lengths.sum() / (len(rows) * WIDTH) for rows in (binned, packers["pack_dataset"]()))
    print_result("Real tokens in bins", f"{ours:.1%}; pack_dataset {theirs:.1%}")
    for max_tokens in (4096, 8192):
        places = sum(
            len(batch) * dialogues[batch].max() for batch in TokenBatchSampler(dialogues, max_tokens)
        )
        work = (
            f"Real tokens in `TokenBatchSampler`'s batches of {max_tokens}, on {len(dialogues):,} dialogues"
        )
        print_result(work, f"{dialogues.sum() / places:.1%}")
    print_growth("plan", partial(plan, lengths), partial(plan, many))
    print_growth("plan and pack", packers["ours"], partial(plan_and_pack, dataset_of(many)))
    peak = peak_bytes(partial(plan, lengths))
    for grown, work in (
        ("sequences", partial(plan, many)),
        ("tokens in as many sequences", partial(plan, 10 * lengths, 10 * WIDTH)),
    ):
        ratio = peak_bytes(work) / peak
        result = f"{peak / COUNT:.0f} bytes a sequence, then {ratio:.1f}×"
        print_result(f"peak memory to plan, at ten times the {grown}", result)
