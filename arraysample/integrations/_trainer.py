"""What `use_token_batches` puts into a `Trainer`: a loader, and a loss that is a mean over tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset

from .._arrays import arrow
from .._checks.arguments import Integer
from .._nesting.containers import is_from
from .._nesting.origins import Origin
from .torch import TokenBatchSampler

IGNORED = -100  # The label that no loss counts.

_LOADER_OPTIONS = (
    "collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


class TokenLoader:
    """Stands in for `get_train_dataloader`, and returns what that does, but with batches by length."""

    def __init__(self, trainer: Any, max_tokens: Integer, **settings: Any) -> None:
        own = trainer.get_train_dataloader
        self._original: Any = own._original if isinstance(own, TokenLoader) else own
        self._trainer, self._max_tokens, self._settings = trainer, max_tokens, settings
        self._dataset, self._lengths = trainer.train_dataset, _lengths(trainer.train_dataset, trainer.model)
        self._sampler(self._lengths)  # Refuses now what it would refuse when training starts.

    def __call__(self) -> DataLoader:
        loader = self._original()
        dataset = loader.dataset
        lengths = self._lengths if dataset is self._dataset else _lengths(dataset, self._trainer.model)
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        loader = DataLoader(dataset, batch_sampler=self._sampler(lengths), **options)
        return self._trainer.accelerator.prepare(loader)

    def _sampler(self, lengths: np.ndarray) -> TokenBatchSampler:
        arguments = self._trainer.args
        seed = arguments.seed if arguments.data_seed is None else arguments.data_seed
        return TokenBatchSampler(lengths, self._max_tokens, seed=seed, **self._settings)


def average_over_tokens(trainer: Any) -> None:
    """Weigh each batch's mean loss by its share of the step's tokens, unless the loss is not `Trainer`'s own.

    `Trainer` leaves that to the model, and many take the number of tokens and ignore it, as T5 does.
    """
    compute_loss, get_batch_samples = trainer.compute_loss, trainer.get_batch_samples
    standard = getattr(compute_loss, "__func__", None) is transformers.Trainer.compute_loss
    # Where the processes share one sequence, `Trainer` counts the tokens by itself.
    if not standard or trainer.compute_loss_func or trainer.get_cp_size() * trainer.get_sp_size() > 1:
        return
    shifts = getattr(trainer.model, "can_generate", bool)() and not _has_decoder(trainer.model)

    def counted(batch: Mapping[str, Any]) -> torch.Tensor:
        """Return how many of each row's predictions the loss is a mean of."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if labels is None:
            return torch.ones_like(batch["input_ids"][:, 0])
        labels = labels.reshape(len(labels), -1)
        return (labels[:, int(shifts and "shift_labels" not in batch) :] != IGNORED).sum(1)

    def batches_and_tokens(batches: Any, count: int, device: torch.device) -> tuple[list[Any], torch.Tensor]:
        batches, _ = get_batch_samples(batches, count, device)
        own = sum((counted(batch).sum().to(device) for batch in batches), torch.tensor(0, device=device))
        return batches, trainer.accelerator.gather(own).sum()

    def weighed(model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None) -> Any:
        if num_items_in_batch is None or not model.training:
            return compute_loss(model, inputs, return_outputs, num_items_in_batch)
        rows = counted(inputs)
        means, outputs = compute_loss(model, inputs, True)
        counts = torch.stack([part.sum() for part in rows.chunk(means.numel())])  # DataParallel has several.
        # The mean of no tokens is NaN, and the processes' gradients will be averaged.
        total = (torch.where(counts > 0, means.float(), 0) * counts).sum()
        loss = total * trainer.accelerator.num_processes / num_items_in_batch.clamp(min=1)
        return (loss, outputs) if return_outputs else loss

    trainer.get_batch_samples, trainer.compute_loss = batches_and_tokens, weighed
    trainer.loss_is_scaled_for_ga = True


def _has_decoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def check_one_text(ids: Any) -> None:
    if len(ids) == 1 and np.ndim(ids) > 1:
        raise ValueError(
            f"An item's input_ids have shape {tuple(np.shape(ids))}, as in a batch of one. Tokenize without "
            "return_tensors, or take [0] of each field."
        )


def _lengths(dataset: Any, model: Any) -> np.ndarray:
    """Return the lengths of each item's inputs, and of its targets if those are a sequence of their own."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise ValueError(
            "train_dataset is missing, empty or iterable, but batches by length need all lengths first. "
            "Pass a dataset that can be indexed."
        )
    if not isinstance(first := dataset[0], Mapping) or "input_ids" not in first:
        raise ValueError("The items of train_dataset have no input_ids. Tokenize the dataset first.")
    check_one_text(first["input_ids"])
    targets = [name for name in ("decoder_input_ids", "labels", "label") if np.ndim(first.get(name, 0))]
    names = ["input_ids", *targets[: _has_decoder(model)]]
    if not is_from("datasets", dataset, "Dataset") or dataset.format["type"] == "custom":
        items = map(dataset.__getitem__, range(len(dataset)))
        return np.array([[len(item[name]) for name in names] for item in items])
    tables = dataset.select_columns(names).with_format("arrow").iter(2**14)
    parts = [[arrow.opened(table[name], Origin.of(name))[0] for name in names] for table in tables]
    return np.concatenate(parts, axis=1).T
