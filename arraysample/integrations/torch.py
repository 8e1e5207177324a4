"""A weighted sampler for torch's DataLoader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._arrays.frameworks import ArrayLike
from .._checks.arguments import whole_number
from .._samplers.alias import AliasSampler, weight_vector
from .._samplers.trees import SumTree
from .._state.stateful import FORMAT
from .._state.stream import Seed, seed_sequence

__all__ = ["WeightedSampler"]

_CHUNK = 4096  # Indices turned into Python integers at a time.


class WeightedSampler(torch.utils.data.Sampler):
    """`WeightedRandomSampler` and `DistributedSampler` in one, with no limit of 2**24 items.

    Each epoch is one draw of `num_samples`, the same on every rank; rank r takes every `world_size`-th
    index from r on. Both default to `torch.distributed`'s. Each iteration is the next epoch, unless
    `set_epoch` says otherwise.

    >>> list(WeightedSampler([0, 1, 0], 6, rank=1, world_size=2))
    [1, 1, 1]
    """

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: int,
        replacement: bool = True,
        *,
        seed: Seed = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        self._world_size = whole_number(world_size, "world_size", 1)
        if rank is None and not distributed and self._world_size > 1:
            raise ValueError(
                f"world_size is {world_size} but torch.distributed is not initialised. Pass rank=."
            )
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        self._rank = whole_number(rank, "rank", most=self._world_size - 1)
        if seed is None and self._world_size > 1:
            raise ValueError(
                "seed is None, so the ranks would split different draws. Pass them the same seed."
            )
        self._seed = int(seed_sequence(seed).generate_state(1, np.uint64).view(np.int64)[0])
        self._num_samples = whole_number(num_samples, "num_samples")
        self._source: AliasSampler | SumTree
        if replacement:
            self._source = AliasSampler(weights)
        else:
            self._source = tree = SumTree.from_weights(weight_vector(weights))
            if num_samples > tree.count_nonzero:
                raise ValueError(
                    f"num_samples is {num_samples}, but only {tree.count_nonzero} weights are above 0. "
                    "Draw fewer, or pass replacement=True."
                )
        self._next = (0, 0)  # The epoch that the next iteration runs, and the indices that it skips.
        self._running: list[int] | None = None  # The latest iteration's epoch and indices yielded.

    def __len__(self) -> int:
        return self._num_samples // self._world_size

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. If a loaded state is part way through that epoch, it resumes there."""
        epoch = whole_number(epoch, "epoch")
        self._next = self._next if epoch == self._next[0] else (epoch, 0)
        self._running = None

    def __iter__(self) -> Iterator[int]:
        # A generator, so an epoch begins at its first index: DataLoader may call iter() twice.
        epoch, skipped = self._next
        self._next = (epoch + 1, 0)
        self._running = progress = [epoch, skipped]
        source = self._source
        source.reseed(np.random.SeedSequence(self._seed % 2**64, spawn_key=(epoch,)))
        count = self._num_samples
        drawn = source.sample(count, replace=False) if isinstance(source, SumTree) else source.sample(count)
        own = drawn[self._rank :: self._world_size][: len(self)]
        for start in range(skipped, len(own), _CHUNK):
            for index in own[start : start + _CHUNK].tolist():
                progress[1] += 1
                yield index
        if self._running is progress:
            self._running = None

    def state_dict(self) -> dict[str, int]:
        """Return the seed, the epoch and how many of its indices were yielded, prefetched ones included."""
        epoch, yielded = self._running or self._next
        sizes = {"num_samples": self._num_samples, "world_size": self._world_size}
        return {"format": FORMAT, "seed": self._seed, "epoch": epoch, "yielded": yielded, **sizes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue where `state` was taken."""
        if set(state) != set(self.state_dict()) or state["format"] != FORMAT:
            raise ValueError(
                f"This is not a WeightedSampler's state of format {FORMAT}: its keys are {list(state)}."
            )
        for name, own in (("num_samples", self._num_samples), ("world_size", self._world_size)):
            if state["yielded"] and state[name] != own:
                raise ValueError(
                    f"The state is part way through an epoch with {name}={state[name]}, not {own}. Use "
                    "set_epoch to begin an epoch instead."
                )
        position = (
            whole_number(state["epoch"], "epoch"),
            whole_number(state["yielded"], "yielded", most=len(self)),
        )
        self._seed = whole_number(state["seed"], "seed", -(2**63))
        self._next, self._running = position, None
