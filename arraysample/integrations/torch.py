"""Samplers for torch's DataLoader: indices by weight or from a mixture, and batches by length."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._arrays.segments import offsets_of
from .._batching.by_length import Batcher
from .._checks.arguments import MAX_ITEMS, Integer, flag, whole_number
from .._samplers.alias import AliasSampler, draws_at, weight_vector
from .._samplers.mixture import Mixture
from .._samplers.trees import SumTree
from .._state.stream import Seed
from ..kernels.shared.philox import philox
from ._epochs import Default, EpochSampler, Progress
from ._hosts import Host

__all__ = ["MixtureSampler", "TokenBatchSampler", "WeightedSampler"]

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
        if flag(replacement, "replacement"):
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
        source, seed, step = self._source, start.seed(), groups.step
        # A memoryview makes each Python integer only when it is reached.
        if isinstance(source, SumTree):
            source.reseed(seed)
            drawn = source.sample(self._num_samples, replace=False)
            return iter(drawn[groups.start + rank :: step][: len(groups)].data)
        draws = (draws_at(source, seed, chunk.start, len(chunk) * step) for chunk in _chunks(groups))
        return itertools.chain.from_iterable(drawn[rank::step].data for drawn in draws)

    def _settings(self, place: Progress) -> dict[str, int]:
        replacement = int(isinstance(self._source, AliasSampler))
        return {
            "num_samples": self._num_samples,
            "replacement": replacement,
            "weights_checksum": self._checksum,
        }


class MixtureSampler(EpochSampler[int]):
    """A `Mixture` as indices into the `ConcatDataset` of its sources, in constant memory.

    Epoch e is the `num_samples` positions from `e * num_samples` on. Each step's positions go round the ranks
    from a random start, so that every rank has the mixture's shares. Each iteration is the next epoch, unless
    `set_epoch` says otherwise. The defaults also serve under Accelerate, `Trainer` and Lightning.

    >>> sorted(MixtureSampler(Mixture([2, 3]), num_samples=5))
    [0, 1, 2, 3, 4]

    Args:
        mixture: Decides the order, and must be the same on every rank. A state also resumes beside a mixture
            that was reweighted from the state's position or later.
        num_samples: The indices in an epoch, over all ranks. A rank gets `num_samples // world_size`.
        rank: This process's number. The default is `torch.distributed`'s, or else 0.
        world_size: The number of processes. The default is `torch.distributed`'s, or else 1.

    Raises:
        TypeError: `mixture` is no `Mixture`.
    """

    _CONTINUES = True

    def __init__(
        self,
        mixture: Mixture,
        num_samples: Integer,
        *,
        rank: Integer | None = None,
        world_size: Integer | None = None,
    ) -> None:
        if not isinstance(mixture, Mixture):
            raise TypeError(f"mixture is of type {type(mixture).__name__}. Pass a Mixture(sizes, weights).")
        super().__init__(0, rank, world_size)
        self._num_samples = whole_number(num_samples, "num_samples", most=2**62)
        self._mixture = Mixture([1])  # A copy on the CPU, whose results are NumPy's.
        self._mixture.load_state_dict(state := mixture.state_dict())
        self._checksum = zlib.crc32(mixture.sizes.astype("<i8").data, zlib.crc32(state["key"].encode()))

    def _count(self, parts: int) -> int:
        return self._num_samples

    def _entries(self, start: Progress, groups: range, rank: int) -> Iterator[int]:
        first = whole_number(start.epoch * self._num_samples, "The epoch's first position", most=2**62)
        width, offsets = groups.step * Host().step_entries(), offsets_of(self._mixture.sizes)

        def indices(chunk: range) -> memoryview:
            places = np.arange(chunk.start + rank, chunk.stop, chunk.step)
            if width > 1:
                # Sources come up at regular intervals, so plain striding could give one rank all of one.
                within = (places - groups.start) % width
                begins: Any = places - within
                sizes = np.minimum(width, self._num_samples - begins)
                turns = (philox(0, first + begins, begins)[0] >> 1).astype(np.int64) % sizes
                places = begins + (within + turns) % sizes
            sources, items = self._mixture[first + places]
            return (offsets[sources] + items).data

        return itertools.chain.from_iterable(map(indices, _chunks(groups)))

    def _settings(self, place: Progress) -> dict[str, int]:
        counts = self._mixture.counts(place.epoch * self._num_samples + place.position).astype("<i8")
        return {"num_samples": self._num_samples, "mixture_checksum": zlib.crc32(counts.data, self._checksum)}


class TokenBatchSampler(EpochSampler[list[int]]):
    """A `batch_sampler` whose epochs are those of `batches_by_length`, divided among the ranks.

    An epoch holds each index exactly once over all ranks, and every rank and epoch has the same number of
    batches. Each iteration is the next epoch, unless `set_epoch` says otherwise.

    The defaults also serve under Accelerate and Hugging Face's `Trainer`. Lightning refuses any batch
    sampler on several processes, unless its `Trainer` has `use_distributed_sampler=False`.

    >>> sorted(TokenBatchSampler([2, 8, 3, 7, 1], max_tokens=16))
    [[1, 3], [2, 0, 4]]

    Args:
        lengths: The number of tokens in each item, `[N]`, or in each of its k fields, `[N, k]`.
        max_tokens: The most that a batch may cost: its items times its greatest length.
        multiple: What a padded batch's lengths are rounded up to a multiple of, 1 by default.
        max_items: The most items in a batch. By default there is no limit.
        packed: Whether a batch costs the sum of its lengths instead. Not by default.
        jitter: An item sorts as if up to this share longer, 0.05 by default, so that its companions change.
        shuffle: Whether each epoch has an order of its own, the default. If not, the longest come first.
        seed: Decides every epoch's order, on which `torch.manual_seed` has no effect. It is 0 by default, and
            must be the same on every rank. None takes a fresh one, in a single process only.
        rank: This process's number. The default is `torch.distributed`'s, or else 0.
        world_size: The number of processes. The default is `torch.distributed`'s, or else 1.

    Raises:
        ValueError: An item costs more than `max_tokens`, or there are too few items to give every rank the
            same number of batches.
    """

    _BATCHES = True
    _FORMAT_1: ClassVar = {
        "multiple": 1,
        "max_items": MAX_ITEMS,
        "packed": 0,
        "jitter_millionths": 0,
        "shuffle": 1,
    }

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: Integer,
        *,
        multiple: Integer = 1,
        max_items: Integer | None = None,
        packed: bool = False,
        jitter: float = 0.05,
        shuffle: bool = True,
        seed: Seed = 0,
        rank: Integer | None = None,
        world_size: Integer | None = None,
    ) -> None:
        super().__init__(seed, rank, world_size)
        self._batcher = Batcher(lengths, max_tokens, multiple, max_items, packed, jitter, shuffle)
        self._checksum = zlib.crc32(self._batcher.lengths.astype("<i8").tobytes())
        self._count(self._world_size)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_batcher": self._batcher.arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_batcher" in state:
            self._batcher = Batcher(**state["_batcher"])
        else:  # Format 1.
            lengths, max_tokens, _ = map(self.__dict__.pop, ("_lengths", "_max_tokens", "_bounds"))
            self._batcher = Batcher(lengths, max_tokens, 1, None, False, 0, True)

    @property
    def sampler(self) -> TokenBatchSampler:
        """This object, since Accelerate and Lightning call `batch_sampler.sampler.set_epoch`."""
        return self

    def _count(self, parts: int) -> int:
        return len(self._batcher.cuts(parts).bounds) - 1

    def _entries(self, start: Progress, groups: range, rank: int) -> Iterator[list[int]]:
        cuts = self._batcher.cuts(start.parts, jittered=not start.unjittered)
        own = slice(groups.start + rank, None, groups.step)
        return map(np.ndarray.tolist, self._batcher.batches(cuts, start.seed(), own))

    def _settings(self, place: Progress) -> dict[str, int]:
        batcher, names = self._batcher, ("max_tokens", "multiple", "max_items", "packed", "shuffle")
        return {
            "lengths_checksum": self._checksum,
            **{name: int(getattr(batcher, name)) for name in names},
            "jitter_millionths": 0 if place.unjittered else batcher.jitter,
            "world_size": place.parts,
        }


def _chunks(groups: range) -> Iterator[range]:
    size = max(_CHUNK // groups.step, 1)
    return (groups[at : at + size] for at in range(0, len(groups), size))


def _weights_checksum(source: AliasSampler | SumTree) -> int:
    weights = source.state_dict()["leaves" if isinstance(source, SumTree) else "weights"]
    return zlib.crc32(weights.astype("<f8", copy=False).data)
