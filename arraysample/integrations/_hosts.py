"""What Accelerate, Lightning and torch's DataLoader are doing with the sampler that they call.

They have no hook that would tell a sampler, so this module, and no other, looks for them on the stack.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

_PACKAGES = ("accelerate.data_loader", "lightning", "pytorch_lightning", "torch.utils.data", "torchdata")
_PREPARED = "DataLoaderShard DataLoaderDispatcher"  # Accelerate's loaders.


def _is(obj: object, classes: str) -> bool:
    """Go by names, so as to import none of these libraries."""
    return any(cls.__name__ in classes.split() for cls in type(obj).__mro__)


class Host:
    """The libraries' calls that have led to the present one."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, Any]] = []  # A method's name and its object, from the innermost.
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith("arraysample."):
                owner = frame.f_locals.get("self") if module.startswith(_PACKAGES) else None
                self._calls.append((frame.f_code.co_name, owner))

    def _find(self, classes: str, method: str | None = None) -> Any:
        owners = (owner for name, owner in self._calls if owner is not None and method in (None, name))
        return next((owner for owner in owners if _is(owner, classes)), None)

    def ranks(self) -> tuple[int, int] | None:
        """Return Lightning's rank and number of ranks, which count the parts of one model as one."""
        ranks = getattr(self._find("Trainer"), "distributed_sampler_kwargs", None)
        return (ranks["rank"], ranks["num_replicas"]) if ranks else None

    def parts(self) -> int | None:
        """Return among how many ranks the host divides what it is given, if it takes on that job."""
        if (shard := self._find("BatchSamplerShard IterableDatasetShard")) is not None:
            return shard.num_processes
        if (wrapper := self._find("DistributedSampler")) is not None:
            return getattr(wrapper, "num_replicas", None)  # It asks for the length while it is being built.
        if self.dispatches():
            return sys.modules["accelerate"].PartialState().num_processes
        return None if self._find(_PREPARED) is None else 1

    def dispatches(self) -> bool:
        """Say if one process joins the batches of all, and cuts them apart in the middle."""
        return self._find("DataLoaderDispatcher") is not None

    def counts_from_zero(self) -> bool:
        """Say if `set_epoch` is only a loader's count of its own iterations, which knows of no resume."""
        return self._find(f"{_PREPARED} _FabricDataLoader", "__iter__") is not None

    def will_discard(self) -> bool:
        """Say if a StatefulDataLoader's workers are reading ahead for an iterator that will not be used."""
        restored = getattr(self._find("StatefulDataLoader", "_get_iterator"), "next_iter_state", None) or {}
        return restored.get("_iterator_finished") or self._find(_PREPARED, "__init__") is not None

    def discard_early_iterator(self) -> None:
        """Drop the iterator that `prepare` begins for a StatefulDataLoader, before any epoch is chosen."""
        loader = self._find(_PREPARED, "__iter__")
        if getattr(loader, "_initial_iter_for_state_dict", False):
            loader.load_state_dict({})

    def restores_without_sampler(self) -> bool:
        """Say if Accelerate restores a count of batches, having left the sampler's state out."""
        loader = self._find(_PREPARED, "__iter__")
        restores = getattr(loader, "next_iter_state", None)
        return bool(restores) and not hasattr(iter(loader.batch_sampler or ()), "state_dict")

    def skips(self) -> bool:
        """Say if `skip_first_batches` drops the start of this iteration."""
        return getattr(self._find("SkipBatchSampler"), "skip_batches", 0) > 0

    def unheard_loader(self) -> Any:
        """Return Accelerate's loader if its `set_epoch` may not reach the sampler. It keeps `iteration`."""
        loader = self._find(_PREPARED, "__iter__")
        unbatched = (
            self._find("BatchSamplerShard") is not None and getattr(loader, "batch_sampler", 0) is None
        )
        return loader if unbatched or self._find("SkipBatchSampler") is not None else None

    def announce_epoch(self) -> int | None:
        """Return the epoch that Lightning will set, if its workers read ahead before it has done so."""
        loop = self._find("_FitLoop", "setup_data")
        if loop is None or self._find("_BaseDatasetFetcher") is not None:
            return None
        epochs = loop.epoch_progress.current
        epoch = epochs.started if loop.epoch_loop.batch_progress.is_last_batch else epochs.processed
        if (wrapper := self._find("DistributedSampler")) is not None:  # It shuffles by the epoch too.
            wrapper.set_epoch(epoch)
        return epoch

    def step_entries(self) -> int:
        """Return how many entries in a row one step takes over all ranks, if the host divides them, or 1."""
        return self._batching()[0] * self._batches_a_step() if (self.parts() or 1) > 1 else 1

    def _batches_a_step(self) -> int:
        joins = self.dispatches() and not self._find("DataLoaderDispatcher").split_batches
        return (self.parts() or 1) if joins else 1

    def _batching(self) -> tuple[int, int, Any]:
        """Return the entries that a batch uses up, the batches skipped, and the iterator that takes them."""
        width, skipped = 1, 0
        for _, owner in self._calls:
            if _is(owner, "SkipBatchSampler"):
                skipped += owner.skip_batches
            elif _is(owner, "BatchSamplerShard"):
                width *= 1 if owner.split_batches else owner.num_processes
            elif _is(owner, "BatchSampler _BatchSamplerIterator"):  # The second is torchdata's.
                width *= owner.batch_size
            else:
                break
        return width, skipped, owner

    def handed_over(self) -> Callable[[], int | None] | None:
        """Return a function that counts the entries that the loop has got, while the loader holds others."""
        prepared, (width, skipped, owner) = self._find(_PREPARED, "__iter__"), self._batching()
        if not _is(owner, "_SingleProcessDataLoaderIter _MultiProcessingDataLoaderIter"):
            return None
        counters = vars(owner)  # Holding the iterator itself would keep its workers alive.
        ahead = self._batches_a_step()

        def count() -> int | None:
            held = 0 if prepared is None or prepared.end_of_dataloader else ahead
            if not held and counters.get("_send_idx") == counters.get("_rcvd_idx"):
                return None
            return (skipped + max(counters["_num_yielded"] - held, 0)) * width

        return count
