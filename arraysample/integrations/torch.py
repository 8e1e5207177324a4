"""Samplers for torch's DataLoader: indices by weight, and batches by length."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._arrays.segments import longest_first
from .._batching.lengths import checked_lengths
from .._checks.arguments import Integer, item_count, whole_number
from .._samplers.alias import AliasSampler, weight_vector
from .._samplers.trees import SumTree
from .._state.stream import Seed
from ._epochs import EpochSampler

__all__ = ["TokenBatchSampler", "WeightedSampler"]


class WeightedSampler(EpochSampler[int]):
    """`WeightedRandomSampler` and `DistributedSampler` in one, with no limit of 2**24 items.

    Each epoch is one draw of `num_samples`, the same on every rank; rank r takes every `world_size`-th
    index from r on. Each iteration is the next epoch, unless `set_epoch` says otherwise.

    Accelerate and Lightning divide a sampler among the processes themselves. Under them pass
    `rank=0, world_size=1`, or it is divided twice and most of each epoch is lost.

    >>> list(WeightedSampler([0, 1, 0], 6, rank=1, world_size=2))
    [1, 1, 1]

    Args:
        weights: One finite, non-negative weight for each item of the dataset, `[N]`.
        num_samples: The indices in an epoch, over all ranks. A rank gets `num_samples // world_size`.
        replacement: Whether an index may come up more than once in an epoch. It may by default.
        seed: Decides every epoch's draw, on which `torch.manual_seed` has no effect. It is 0 by default, and
            must be the same on every rank. None takes a fresh one, in a single process only.
        rank: This process's number. The default is `torch.distributed`'s, or else 0.
        world_size: The number of processes. The default is `torch.distributed`'s, or else 1.
    """

    _FORMAT = 1

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: Integer,
        replacement: bool = True,
        *,
        seed: Seed = 0,
        rank: Integer | None = None,
        world_size: Integer | None = None,
    ) -> None:
        super().__init__(seed, rank, world_size)
        self._num_samples = whole_number(num_samples, "num_samples")
        self._source: AliasSampler | SumTree
        if replacement:
            self._source = AliasSampler(weights)
        else:
            self._source = tree = SumTree.from_weights(weight_vector(weights))
            if self._num_samples > tree.count_nonzero:
                raise ValueError(
                    f"num_samples is {num_samples}, but only {tree.count_nonzero} weights are above 0. "
                    "Draw fewer, or pass replacement=True."
                )

    def __len__(self) -> int:
        return self._num_samples // self._world_size

    def _entries(self, seed: np.random.SeedSequence, skipped: int) -> Iterator[int]:
        source, count = self._source, self._num_samples
        source.reseed(seed)
        drawn = source.sample(count, replace=False) if isinstance(source, SumTree) else source.sample(count)
        # A memoryview makes each Python integer only when it is reached.
        return iter(memoryview(drawn[self._rank :: self._world_size][skipped : len(self)]))

    def _sizes(self) -> dict[str, int]:
        return {"num_samples": self._num_samples}


class TokenBatchSampler(EpochSampler[list[int]]):
    """A `batch_sampler` that puts items of like length together, so that little of a batch is padding.

    An epoch holds each index exactly once over all ranks, and every rank and epoch has the same number of
    batches. The order of the batches, and of equally long items, is shuffled anew for each epoch. Each
    iteration is the next epoch, unless `set_epoch` says otherwise.

    Accelerate divides the batches among the processes itself. Under it pass `rank=0, world_size=1`, or they
    are divided twice and most of each epoch is lost. Lightning cannot divide them: keep the defaults, and
    pass `use_distributed_sampler=False` to its `Trainer`.

    >>> sorted(TokenBatchSampler([2, 8, 3, 7, 1], max_tokens=16))
    [[1, 3], [2, 0, 4]]

    Args:
        lengths: The number of tokens in each item of the dataset, `[N]`.
        max_tokens: The most that a batch's number of items times its greatest length may be.
        seed: Decides every epoch's order, on which `torch.manual_seed` has no effect. It is 0 by default, and
            must be the same on every rank. None takes a fresh one, in a single process only.
        rank: This process's number. The default is `torch.distributed`'s, or else 0.
        world_size: The number of processes. The default is `torch.distributed`'s, or else 1.

    Raises:
        ValueError: An item is longer than `max_tokens`, or there are too few items to give every rank the
            same number of batches.
    """

    _FORMAT = 1

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: Integer,
        *,
        seed: Seed = 0,
        rank: Integer | None = None,
        world_size: Integer | None = None,
    ) -> None:
        super().__init__(seed, rank, world_size)
        self._max_tokens = item_count(max_tokens, "max_tokens")
        self._lengths = lengths = checked_lengths(lengths, "lengths", any_total=True)
        if lengths.max(initial=0) > self._max_tokens:
            index = lengths.argmax()
            raise ValueError(
                f"lengths[{index}] is {lengths[index]} but max_tokens is {self._max_tokens}. Raise "
                "max_tokens, or shorten or leave out such items."
            )
        sizes = _batch_sizes(np.sort(lengths)[::-1], self._max_tokens)
        self._bounds = np.cumsum([0, *_evened_out(sizes, self._world_size)])
        self._checksum = zlib.crc32(lengths.astype("<i8").data)

    def __len__(self) -> int:
        return (len(self._bounds) - 1) // self._world_size

    def _entries(self, seed: np.random.SeedSequence, skipped: int) -> Iterator[list[int]]:
        # NumPy keeps a bit generator's stream across its versions, but not that of `Generator.permutation`.
        bits, bounds = np.random.Philox(seed), self._bounds
        shuffled, batches = (
            np.argsort(bits.random_raw(count), kind="stable")
            for count in (len(self._lengths), len(bounds) - 1)
        )
        items = shuffled[longest_first(self._lengths[shuffled])]
        own = batches[self._rank :: self._world_size][skipped:]
        return (items[bounds[batch] : bounds[batch + 1]].tolist() for batch in own)

    def _sizes(self) -> dict[str, int]:
        return {"lengths_checksum": self._checksum, "max_tokens": self._max_tokens}


def _batch_sizes(falling_lengths: np.ndarray, max_tokens: int) -> list[int]:
    """Fill each batch as far as its first item allows, which gives the fewest batches."""
    sizes, start, count = [], 0, len(falling_lengths)
    while start < count:
        longest = int(falling_lengths[start])
        sizes.append(min(max_tokens // longest if longest else count, count - start))
        start += sizes[-1]
    return sizes


def _evened_out(sizes: list[int], world_size: int) -> list[int]:
    """Halve the batch with the most items until the ranks can share the batches equally."""
    missing = -len(sizes) % world_size
    if len(sizes) + missing > sum(sizes):
        raise ValueError(
            f"{sum(sizes)} items cannot make {len(sizes) + missing} batches, the fewest that {world_size} "
            "ranks can share equally. Raise max_tokens, or use fewer ranks."
        )
    for _ in range(missing):
        at = sizes.index(max(sizes))
        sizes[at : at + 1] = sizes[at] // 2, (sizes[at] + 1) // 2
    return sizes
