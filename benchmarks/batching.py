"""Collate and the packer against their peers."""

from __future__ import annotations

import json
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, default_collate

from arraysample import Packer, collate, convert
from arraysample._batching import stacking
from benchmarks.timing import duration, print_header, print_row, race
from benchmarks.workloads import dialogues_file

BATCH = 256
LOADER_BATCHES = 16
PAD = {"input_ids": 0, "attention_mask": 0, "labels": -100}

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


def tokenized(count: int, shortest: int, longest: int) -> list[dict[str, list[int]]]:
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 50_000, rng.integers(shortest, longest + 1)).tolist() for _ in range(count)]
    return [{"input_ids": row, "attention_mask": [1] * len(row), "labels": list(row)} for row in rows]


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


def race_collate(items: list[Any], **effort: Any) -> dict[str, float]:
    torch.testing.assert_close(collate_to_torch(items), default_collate(items), rtol=0, atol=0)
    entrants = {"ours": partial(collate_to_torch, items), "default_collate": partial(default_collate, items)}
    return race(entrants, **effort)


def print_collators() -> None:
    """Each side gives the same tensors. Ours also checks its input, and makes a packed row's `use_cache`."""
    import transformers
    from tokenizers import Tokenizer, models

    from arraysample.integrations.transformers import Collator

    backend = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    model = transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config(n_embd=12, n_layer=1))
    padding = transformers.DataCollatorForSeq2Seq(tokenizer)
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    works = [
        ("`collate` pads", partial(collate_to_torch, pad=PAD, masks=False), padding),
        ("`Collator` pads", Collator(tokenizer), padding),
        ("`Collator` packs", Collator(tokenizer, model, packed=True), flattening),
    ]
    for (work, ours, theirs), (shortest, longest) in product(works, ((8, 32), (32, 512))):
        items = tokenized(32, shortest, longest)
        expected, batch = dict(theirs(items)), ours(items)
        torch.testing.assert_close({name: batch[name] for name in expected}, expected, rtol=0, atol=0)
        times = race({"ours": partial(ours, items), type(theirs).__name__: partial(theirs, items)})
        print_row(f"{work} 32 tokenized items of {shortest} to {longest} tokens", times)


def race_images() -> dict[str, float]:
    items = [torch.rand(3, *size) for size in np.random.default_rng(0).integers(200, 300, (16, 2)).tolist()]

    def by_hand() -> tuple[torch.Tensor, torch.Tensor]:
        height, width = (max(item.shape[axis] for item in items) for axis in (1, 2))
        data, mask = torch.zeros(16, 3, height, width), torch.zeros(16, 1, height, width, dtype=torch.bool)
        for row, item in enumerate(items):
            box = row, slice(None), slice(item.shape[1]), slice(item.shape[2])
            data[box], mask[box] = item, True
        return data, mask

    ours = partial(collate, items, pad=True, pad_axes=(1, 2))
    torch.testing.assert_close(tuple(ours()), by_hand(), rtol=0, atol=0)
    return race({"ours": ours, "a loop in torch": by_hand})


def collate_outside_shared_memory(items: list[Any]) -> Any:
    """Leave it to torch to copy the batch into shared memory."""
    return convert(collate(items), "torch")


def collate_through_the_mapping(items: list[Any]) -> Any:
    with mock.patch.object(stacking, "write_through_file", lambda *_: False):
        return collate_to_torch(items)


def race_loaders(items: list[Any], others: dict[str, Callable[[list[Any]], Any]]) -> dict[str, float]:
    """Return the seconds per batch of an epoch, with workers that are already running."""

    def epoch_with(collate_fn: Callable[[list[Any]], Any]) -> Callable[[], int]:
        dataset = items * LOADER_BATCHES
        loader = DataLoader(
            dataset, len(items), num_workers=2, persistent_workers=True, collate_fn=collate_fn
        )
        return lambda: sum(1 for _ in loader)

    functions = {"ours": collate_to_torch, **others}
    times = race({name: epoch_with(function) for name, function in functions.items()}, rounds=11)
    return {name: seconds / LOADER_BATCHES for name, seconds in times.items()}


def print_loaders() -> None:
    """The last two rows are why shared memory is worth two private calls of torch."""
    others = {
        "default_collate": default_collate,
        "ours without _new_shared": collate_outside_shared_memory,
        "ours without _get_shared_fd": collate_through_the_mapping,
    }
    times = race_loaders(images(BATCH), others)
    for name in others:
        pair = {"ours": times["ours"], name: times[name]}
        print_row("the same through a two-worker DataLoader, per batch", pair)


def print_tensors() -> None:
    print_header("Collate of (tensor, label) pairs, against default_collate")
    rng = np.random.default_rng(0)
    kinds = {
        "float32": lambda values: torch.tensor(values, dtype=torch.float32),
        "int64": lambda values: torch.tensor(values.round(), dtype=torch.int64),
    }
    for count, shape, kind in product((32, BATCH), ((), (17,), (3, 32, 32)), kinds):
        items = [(kinds[kind](np.array(rng.random(shape) * 255)), row % 10) for row in range(count)]
        print_row(
            f"Collate {count} labelled {kind} tensors of shape {shape}", race_collate(items, turn=0.004)
        )
    for kind, make in kinds.items():
        items = list(make(rng.random((BATCH, 17)) * 255))
        print_row(f"Collate {BATCH} bare {kind} tensors of shape (17,)", race_collate(items, turn=0.004))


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


def main() -> None:
    path = dialogues_file()
    source = read_dialogues(path) if path else synthetic_dialogues(BATCH)
    label = f"dialogues from {path.name}" if path else "synthetic dialogues"
    dialogues = list(islice(cycle(source), BATCH))

    print_header(f"Collate and packing, to torch tensors, with {label}")
    small = f"{BATCH} dicts of three small float32 arrays, a float and a bool"
    print_row(f"Collate {small}", race_collate(transitions(BATCH)))
    print_row(f"Collate {BATCH} such dicts of torch tensors", race_collate(transitions(BATCH, torch.tensor)))
    print_row(f"Collate {BATCH} dicts of a 4×84×84 uint8 image and an int", race_collate(images(BATCH)))
    print_loaders()
    print_collators()
    print_row("Pad 16 float32 images of 3×H×W, 200 to 300 a side", race_images())
    print_row(f"{BATCH} dialogues, from nested lists to a PackedSequence", race_packing(dialogues))
    print_tensors()

    columns = ("Work", f"{BATCH} items", f"{10 * BATCH} items", "Time", "Peak memory")
    print_header("Growth at ten times the batch", columns)
    print_growth("collate small dicts", collate_to_torch, transitions(10 * BATCH))
    print_growth("collate images", collate_to_torch, images(10 * BATCH))
    print_growth(
        "the images' bare copy, by np.array", np.array, [item["image"] for item in images(10 * BATCH)]
    )
    print_growth(f"pack {label}", pack_with_packer, dialogues * 10)
