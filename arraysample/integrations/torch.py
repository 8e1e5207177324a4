"""Samplers for torch's DataLoader: indices by weight, and batches by length."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._arrays.segments import longest_first
from .._batching.lengths import checked_lengths
from .._checks.arguments import Integer, item_count, whole_number
from .._samplers.alias import AliasSampler, draws_at, weight_vector
from .._samplers.trees import SumTree
from .._state.stream import Seed
from ._epochs import Default, EpochSampler, Progress

__all__ = ["TokenBatchSampler", "WeightedSampler"]

_CHUNK = 2**16  # How many indices are drawn at a time, over all ranks.


class WeightedSampler(EpochSampler[int]):
    """`WeightedRandomSampler` and `DistributedSampler` in one, with no limit of 2**24 items.

    Each epoch is one draw of `num_samples`, the same on every rank; rank r takes every `world_size`-th
    index from r on. Each iteration is the next epoch, unless `set_epoch` says otherwise. The defaults also
    serve under Accelerate, Hugging Face's `Trainer` and Lightning.

    >>> list(WeightedSampler([0, 1, 0], 6, rank=1, world_size=2))
    [1, 1, 1]

    Args:
        weights: One finite, non-negative weight for each item of the dataset, `[N]`.
        num_samples: The indices in an epoch, over all ranks. A rank gets `num_samples // world_size`.
        replacement: Whether an index may come up more than once in an epoch. It may by default.
        seed: Decides every epoch's draw, and must be the same on every rank. The default is torch's seed at
            the first iteration, or 0 among several ranks. None takes a fresh one, in a single process only.
        rank: This process's number. The default is `torch.distributed`'s, or else 0.
        world_size: The number of processes. The default is `torch.distributed`'s, or else 1.
    """

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: Integer,
        replacement: bool = True,
        *,
        seed: Seed | Default = Default.SEED,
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
        self._checksum = _weights_checksum(self._source)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_checksum": _weights_checksum(state["_source"]), **state})

    def _count(self, parts: int) -> int:
        return self._num_samples

    def _entries(self, start: Progress, groups: range, rank: int) -> Iterator[int]:
        source, seed, step = self._source, _epoch_seed(start), groups.step
        # A memoryview makes each Python integer only when it is reached.
        if isinstance(source, SumTree):
            source.reseed(seed)
            drawn = source.sample(self._num_samples, replace=False)
            return iter(drawn[groups.start + rank :: step][: len(groups)].data)
        size = max(_CHUNK // step, 1)
        chunks = (groups[at : at + size] for at in range(0, len(groups), size))
        draws = (draws_at(source, seed, chunk.start, len(chunk) * step) for chunk in chunks)
        return itertools.chain.from_iterable(drawn[rank::step].data for drawn in draws)

    def _settings(self, parts: int) -> dict[str, int]:
        replacement = int(isinstance(self._source, AliasSampler))
        return {
            "num_samples": self._num_samples,
            "replacement": replacement,
            "weights_checksum": self._checksum,
        }


class TokenBatchSampler(EpochSampler[list[int]]):
    """A `batch_sampler` that puts items of like length together, so that little of a batch is padding.

    An epoch holds each index exactly once over all ranks, and every rank and epoch has the same number of
    batches. The order of the batches, and of equally long items, is shuffled anew for each epoch. Each
    iteration is the next epoch, unless `set_epoch` says otherwise.

    The defaults also serve under Accelerate and Hugging Face's `Trainer`. Lightning refuses any batch
    sampler on several processes, unless its `Trainer` has `use_distributed_sampler=False`.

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

    _BATCHES = True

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
        self._checksum = zlib.crc32(lengths.astype("<i8").data)
        self._sizes = _batch_sizes(np.sort(lengths)[::-1], self._max_tokens)
        self._count(self._world_size)

    def __setstate__(self, state: dict[str, Any]) -> None:
        sizes = _batch_sizes(np.sort(state["_lengths"])[::-1], state["_max_tokens"])
        super().__setstate__({"_sizes": sizes, **state})

    @property
    def sampler(self) -> TokenBatchSampler:
        """This object, since Accelerate and Lightning call `batch_sampler.sampler.set_epoch`."""
        return self

    def _count(self, parts: int) -> int:
        return len(_evened_out(list(self._sizes), parts))

    def _entries(self, start: Progress, groups: range, rank: int) -> Iterator[list[int]]:
        bounds = np.cumsum([0, *_evened_out(list(self._sizes), start.parts)])
        # NumPy keeps a bit generator's stream across its versions, but not that of `Generator.permutation`.
        bits = np.random.Philox(_epoch_seed(start))
        shuffled, batches = (
            np.argsort(bits.random_raw(count), kind="stable")
            for count in (len(self._lengths), len(bounds) - 1)
        )
        items = shuffled[longest_first(self._lengths[shuffled])]
        own = (batches[group + rank] for group in groups)
        return (items[bounds[batch] : bounds[batch + 1]].tolist() for batch in own)

    def _settings(self, parts: int) -> dict[str, int]:
        return {"lengths_checksum": self._checksum, "max_tokens": self._max_tokens, "world_size": parts}


def _epoch_seed(start: Progress) -> np.random.SeedSequence:
    return np.random.SeedSequence((start.key or 0) % 2**64, spawn_key=(start.epoch,))


def _weights_checksum(source: AliasSampler | SumTree) -> int:
    weights = source.state_dict()["leaves" if isinstance(source, SumTree) else "weights"]
    return zlib.crc32(weights.astype("<f8", copy=False).data)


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
