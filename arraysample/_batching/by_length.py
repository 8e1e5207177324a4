"""Batches of items of like length, each within a budget of tokens.

An epoch sorts the items by their jittered lengths. Which places of that order share a batch is fixed once, by
the longest item that each place can get, so every epoch has as many batches and none exceeds the budget.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._arrays.segments import longest_first, offsets_of
from .._checks.arguments import MAX_ITEMS, Integer, flag, item_count, real_number
from .._checks.inputs import check_item_limit, host_array
from .._state.stream import Seed, epoch_seed, key_of_seed
from .bins import fitted
from .lengths import checked_lengths

_MILLION = 10**6  # Jitter is kept in millionths, so that it is exact.


def batches_by_length(
    lengths: ArrayLike,
    max_tokens: Integer,
    *,
    multiple: Integer = 1,
    max_items: Integer | None = None,
    packed: bool = False,
    jitter: float = 0.05,
    shuffle: bool = True,
    seed: Seed = 0,
) -> list[np.ndarray]:
    """Return one epoch's batches as arrays of indices, each of which costs at most `max_tokens`.

    Every index comes once. A batch's cost is its items times its greatest length. Give each epoch a seed of
    its own; the number of batches stays the same.

    >>> batches_by_length([2, 8, 3, 7, 1], max_tokens=16, shuffle=False)
    [array([1, 3]), array([2, 0, 4])]

    Args:
        lengths: The number of tokens in each item, `[N]`. With `[N, k]` an item has k fields that are padded
            apart, such as source and target, and the greatest lengths of all k count.
        max_tokens: The most that a batch may cost.
        multiple: What a padded batch's lengths are rounded up to a multiple of, 1 by default.
        max_items: The most items in a batch. By default there is no limit.
        packed: Whether a batch is one unpadded row, which costs the sum of its lengths. Not by default.
        jitter: An item sorts as if up to this share longer, so that its companions change. It is 0.05 by
            default, and is lowered where it would add a tenth to the number of batches.
        shuffle: Whether the order is random, the default. If not, the longest come first, without jitter.
        seed: A non-negative integer or a `SeedSequence`, 0 by default. None takes fresh entropy.

    Raises:
        ValueError: A length is negative, or an item alone costs more than `max_tokens`.
        TypeError: The lengths are not integers.
    """
    batcher = Batcher(lengths, max_tokens, multiple, max_items, packed, jitter, shuffle)
    return list(batcher.batches(batcher.cuts(1), epoch_seed(key_of_seed(seed), 0), slice(None)))


class Cuts(NamedTuple):
    """Batch i is made of `places[bounds[i] : bounds[i + 1]]` of an order that was jittered by so much."""

    jitter: int
    bounds: np.ndarray
    places: np.ndarray | slice


class Batcher:
    """The checked arguments of `batches_by_length`, and what all epochs have in common."""

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: Integer,
        multiple: Integer,
        max_items: Integer | None,
        packed: bool,
        jitter: float,
        shuffle: bool,
    ) -> None:
        self.lengths, self.max_tokens = _checked_columns(lengths), item_count(max_tokens, "max_tokens")
        self.multiple, self.packed = item_count(multiple, "multiple"), flag(packed, "packed")
        self.max_items = MAX_ITEMS if max_items is None else item_count(max_items, "max_items")
        self.shuffle = flag(shuffle, "shuffle")
        self.jitter = round(real_number(jitter, "jitter", 1) * _MILLION) * self.shuffle
        self._cuts: dict[tuple[int, int], Cuts] = {}
        if self.packed:
            self._costs = self.lengths.sum(axis=1, keepdims=True)
        else:
            self._costs = -(-self.lengths // self.multiple) * self.multiple
        if (alone := self._costs.sum(axis=1)).max(initial=0) > self.max_tokens:
            index = alone.argmax()
            given = self.lengths[index].squeeze().tolist()
            cost = "" if given == alone.item(index) else f", which costs {alone[index]},"
            raise ValueError(
                f"lengths[{index}] is {given}{cost} but max_tokens is {self.max_tokens}. Raise max_tokens, "
                "or shorten or leave out such items."
            )
        self._keys = self._costs.max(axis=1)

    def arguments(self) -> dict[str, Any]:
        names = "lengths", "max_tokens", "multiple", "max_items", "packed", "shuffle"
        return {name: getattr(self, name) for name in names} | {"jitter": self.jitter / _MILLION}

    def cuts(self, parts: int, jittered: bool = True) -> Cuts:
        """Return batches that so many ranks can share equally."""
        jitter = self.jitter if jittered else 0
        if (parts, jitter) not in self._cuts:
            self._cuts[parts, jitter] = self._affordable_cuts(parts, jitter)
        return self._cuts[parts, jitter]

    def batches(self, cuts: Cuts, seed: np.random.SeedSequence, chosen: slice) -> Iterator[np.ndarray]:
        """Return some of an epoch's batches."""
        keys, bounds = self._keys, cuts.bounds
        items, order = np.arange(len(keys)), np.arange(len(bounds) - 1)
        if self.shuffle:
            # NumPy keeps a bit generator's stream across its versions, but not that of its permutations.
            bits = np.random.Philox(seed)
            items, order = (np.argsort(bits.random_raw(len(each)), kind="stable") for each in (items, order))
            keys = keys + (bits.random_raw(len(keys)) >> 1).astype(np.int64) % (_slack(keys, cuts.jitter) + 1)
        items = items[longest_first(keys[items])][cuts.places]
        return (items[bounds[batch] : bounds[batch + 1]] for batch in order[chosen])

    def _affordable_cuts(self, parts: int, jitter: int) -> Cuts:
        order = longest_first(self._keys)
        keys, count = self._keys[order], len(order)
        # Items that tie come in any order, so each stands for the greatest costs among them.
        is_first = np.diff(keys, prepend=-1) != 0
        ties, greatest = is_first.cumsum() - 1, np.maximum.reduceat(self._costs[order], is_first.nonzero()[0])

        def fill(jitter: int) -> tuple[list[int], np.ndarray | slice]:
            # An item can get any place from its `reach` on, and a place any item from its own on.
            reach = np.searchsorted(-keys, -(keys + _slack(keys, jitter)))
            if self.packed:
                return self._fill_packed(keys[reach])

            def cost(start: int, size: int) -> int:
                if greatest.shape[1] == 1:
                    return keys.item(reach[start])
                last = reach.searchsorted(start + size) - 1
                return int(greatest[ties[reach[start]] : ties[last] + 1].max(axis=0).sum())

            return self._fill(cost, count), slice(None)

        sizes, places = fill(0)
        fewest = len(sizes) + -len(sizes) % parts
        if fewest > count:
            raise ValueError(
                f"{count} items cannot make {fewest} batches, the fewest that {parts} ranks can share "
                "equally. Use fewer ranks, or allow larger batches if there are more items than ranks."
            )
        while jitter and count:
            more = fill(jitter)
            if (needed := len(more[0]) + -len(more[0]) % parts) <= count and 10 * needed < 11 * fewest:
                sizes, places = more
                break
            jitter //= 2
        for _ in range(-len(sizes) % parts):  # Halve the batch that has the most items.
            at = sizes.index(max(sizes))
            sizes[at : at + 1] = sizes[at] // 2, (sizes[at] + 1) // 2
        return Cuts(jitter, offsets_of(np.array(sizes, np.int64)), places)

    def _fill_packed(self, costs: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the sizes of the batches and their places, given each place's cost."""
        sizes: list[int] = []
        layout = fitted(np.maximum(costs, 1), self.max_tokens, split=False)  # Bins leave out the empty.
        for size in np.diff(layout.bounds).tolist():
            pieces = -(-size // self.max_items)
            sizes += [(size + piece) // pieces for piece in range(pieces)]
        return sizes, layout.owners

    def _fill(self, cost: Callable[[int, int], int], count: int) -> list[int]:
        """Return the sizes of the batches. `cost(start, size)` is the most for one item in those places."""

        def fitting(start: int, size: int) -> int:
            # Several fields' greatest costs may not fit together, but any one item does.
            return max(self.max_tokens // each, 1) if (each := cost(start, size)) else count

        sizes, start = [], 0
        while start < count:
            most = min(fitting(start, 1), self.max_items, count - start)
            sizes.append(min(fitting(start, most), most))
            start += sizes[-1]
        return sizes


def _slack(keys: np.ndarray, jitter: int) -> np.ndarray:
    return keys * jitter // _MILLION


def _checked_columns(lengths: ArrayLike) -> np.ndarray:
    """Return `[N, k]` lengths, as a copy."""
    check_item_limit(lengths, "lengths")
    array = host_array(lengths, "lengths")
    if array.ndim != 2 or not array.shape[1]:
        return checked_lengths(array if array.size else lengths, "lengths", any_total=True)[:, None]
    columns = [checked_lengths(one, f"lengths[:, {k}]", any_total=True) for k, one in enumerate(array.T)]
    return np.stack(columns, axis=1)
