"""Slot policies: which slots can be drawn, and how often (Schaul et al. 2016).

A policy knows nothing of what the slots hold. Its methods are called under the backend's lock, with arrays
that are on the device already.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .._checks.arguments import Size, flag, item_count, one_of, real_number, shape_of, whole_number
from .._checks.inputs import LARGEST, PRIORITIES, index_error, no_mass_error, value_error, weight_bounds
from .._devices.backend import Backend, Raw, values_for
from .._state.stateful import State, stored_array
from .._state.stream import Stream
from ..kernels.cpu import entries
from ..kernels.shared.layout import (
    ALPHA,
    BAD_INDEX,
    CAPACITY,
    EPS,
    HIGH,
    META_WORDS,
    NONZERO,
    SERIAL,
    TOP,
    USED,
)
from ..kernels.shared.priority import LAST_SERIAL
from .nodes import Nodes
from .origins import origin_of

MOST_EXPONENT = 1000.0

_INT64, _INT32, _FLOAT32 = np.dtype(np.int64), np.dtype(np.int32), np.dtype(np.float32)

Self = TypeVar("Self", bound="Policy")
Drawn = tuple[tuple[int, ...], Raw, Raw, Raw]  # The shape asked for, and flat slots, weights and stamps.


def no_priorities(what: str) -> ValueError:
    return ValueError(f"{what} needs priorities, and this buffer was built with prioritized=False.")


def priorities_gone() -> ValueError:
    return ValueError("With alpha=0 every mass is 1, so the priorities are gone. Build a new object.")


def strata_for(prioritized: bool, width: int, stratified: bool | None) -> int:
    """Return the kernels' `strata` for rows of `width` draws. It is negative for rows that are shuffled."""
    if stratified and not prioritized:
        raise no_priorities("stratified=True")
    return -width * prioritized if stratified is None else width * bool(stratified)


def _distinct_below(limit: int, words: list[int]) -> list[int]:
    """Return the start of a Fisher-Yates shuffle of `range(limit)`, with a random word for each entry."""
    chosen, moved = [], dict[int, int]()
    for place, word in enumerate(words):
        other = place + (word * (limit - place) >> 64)
        chosen.append(moved.get(other, other))
        moved[other] = moved.get(place, place)
    return chosen


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _highest_priority(capacity: int, alpha: float, eps: float) -> float:
    """Return the largest priority whose mass cannot overflow a sum, less a margin for rounding."""
    exponent = math.log(weight_bounds("masses", capacity).high) / alpha if alpha else math.inf
    highest = math.exp(min(exponent, math.log(LARGEST)) - 1e-9) - eps
    if highest < 1:
        raise ValueError(f"With alpha={alpha} and eps={eps} a sum of masses could overflow. Lower them.")
    return highest


class Policy:
    """Slots are drawn in proportion to their masses, `(priority + eps) ** alpha`, or else uniformly.

    A uniform policy whose slots in use are always the first ones needs no tree. Any other has one, if only of
    ones and zeros.
    """

    nodes: Raw
    meta: Raw
    stamps: Raw

    def __init__(
        self, backend: Backend, state: Mapping[str, Any], stream: Stream, count: int = 0, gaps: bool = True
    ) -> None:
        """Begin with the `count` slots of a state, or with just its settings."""
        self.backend, self.stream, self.origin = backend, stream, origin_of(state)
        self.capacity = item_count(state["capacity"])
        self.prioritized = flag(state.get("prioritized", True), "prioritized")
        self.normalize = one_of(state["normalize"], "normalize", ("batch", "buffer"))
        self.no_priorities, self.no_stamps = backend.allocate(0, np.float64), backend.allocate(0, np.int32)
        self._load_slots(state, count, self.prioritized or gaps)

    def hold(self, **arrays: Raw) -> None:
        """Take some of the kernels' arrays. `slots` is those of a policy."""
        for name, array in arrays.items():
            setattr(self, name, array)
        self.slots, self.has_tree = (self.nodes, self.meta, self.stamps), self.nodes.size > 0

    def _load_slots(self, state: Mapping[str, Any], count: int, has_tree: bool) -> None:
        backend, capacity = self.backend, self.capacity
        alpha = real_number(state["alpha"], "alpha", MOST_EXPONENT) * self.prioritized
        eps = real_number(state["eps"], "eps", LARGEST)
        self.bounds = PRIORITIES._replace(high=_highest_priority(capacity, alpha, eps))
        stamps, masses = np.empty(0, np.int32), None
        words = {TOP: _bits(1), ALPHA: _bits(alpha), EPS: _bits(eps), HIGH: _bits(self.bounds.high)}
        if count or "stamps" in state:
            stamps = stored_array(state, "stamps", np.int32, (count,))[:]
            masses = (
                stored_array(state, "masses", np.float64, (count,))[:] if self.prioritized else stamps != 0
            )
            if masses[stamps == 0].any() or not (has_tree or stamps.all()):
                raise ValueError("a slot without a stamp has mass")
            words[TOP] = _bits(real_number(state["max_priority"], "max_priority", self.bounds.high))
            words[SERIAL] = whole_number(state["last_stamp"], "last_stamp", most=LAST_SERIAL)
            words[USED] = int(np.count_nonzero(stamps))
        self._first_words = words
        if has_tree:
            bounds = weight_bounds("masses", capacity)
            leaves = None if masses is None else backend.floats(masses, bounds)
            least = self.prioritized and self.normalize == "buffer"
            tree = Nodes(backend, capacity, bounds, leaves, least=least, words=words)
            nodes, meta = tree.values, tree.meta
        else:
            meta = np.zeros(META_WORDS, np.int64)
            meta[[CAPACITY, *words]] = capacity, *words.values()
            nodes, meta = self.no_priorities, backend.put(meta)
        self.hold(nodes=nodes, meta=meta, stamps=backend.allocate(capacity, np.int32))
        backend.assign(self.stamps[:count], stamps)

    def slot_state(self, count: int) -> State:
        """Return the settings, and views of the first `count` slots."""
        meta = self.backend.get(self.meta)
        reals = meta.view(np.float64)
        return {
            "family": self.origin[0],
            "capacity": self.capacity,
            "prioritized": self.prioritized,
            "alpha": reals.item(ALPHA),
            "eps": reals.item(EPS),
            "normalize": self.normalize,
            "max_priority": reals.item(TOP),
            "last_stamp": meta.item(SERIAL),
            **({"masses": self.nodes[:count]} if self.prioritized else {}),
            "stamps": self.stamps[:count],
        }

    def rebuilt(self: Self, count: int, with_tree: bool = False, **changes: Any) -> Self:
        """Return a copy whose slots are made afresh from the first `count`, which checks them."""
        other = copy.copy(self)
        other._load_slots(self.slot_state(count) | changes, count, with_tree or self.has_tree)
        return other

    def word(self, word: int) -> int:
        return self.backend.item(self.meta, word)

    def real(self, word: int) -> float:
        return self.backend.item(self.meta.view(np.float64), word)

    def setting(self, word: int) -> float:
        """`real` without a wait, for a word that no kernel changes. On the host another process may."""
        if type(self.meta) is np.ndarray:
            return self.real(word)
        return float(np.int64(self._first_words[word]).view(np.float64))

    def num_drawable(self) -> int:
        return self.word(NONZERO if self.has_tree else USED)

    def with_priorities(self: Self, what: str) -> Self:
        """Return this policy, or refuse `what` for want of priorities."""
        if not self.prioritized:
            raise no_priorities(what)
        return self

    def read(self, indices: Raw, as_priority: bool) -> Raw:
        """Return the slots' priorities, or else their probabilities."""
        if as_priority and not self.with_priorities("priorities").setting(ALPHA):
            raise priorities_gone()
        out = self.backend.empty(indices.shape, np.float64)
        if self.backend.kernels.read_slots(*self.slots, int(as_priority), indices.ravel(), out.ravel()):
            raise index_error(indices, "indices", self.capacity)
        return out

    def refusal(self, fault: int, indices: Raw, priorities: Raw) -> Exception:
        if fault == BAD_INDEX:
            return index_error(indices, "indices", self.capacity)
        # Another process may have changed alpha, and the bound with it.
        return value_error(priorities, self.bounds._replace(high=self.real(HIGH)))

    def nothing_to_draw(self) -> ValueError:
        if self.word(USED):
            return no_mass_error()
        return ValueError(
            "There is nothing to draw: no item has been added, all were removed, or every step still lacks "
            "rows that its windows need. Add more, until num_drawable is above 0."
        )

    def draw(self, size: Size, beta: float, stratified: bool | None, replace: bool = True) -> Drawn:
        shape, count, width = shape_of(size)
        if type(beta) is not float or not 0.0 < beta <= MOST_EXPONENT:
            beta = real_number(beta, "beta", MOST_EXPONENT)
        strata = strata_for(self.prioritized, width, stratified)
        kernels, empty = self.backend.kernels, self.backend.empty
        indices, weights, stamps = empty(count, _INT64), empty(count, _FLOAT32), empty(count, _INT32)
        if replace is not True and not flag(replace, "replace"):
            self._draw_distinct(width, stratified, beta, indices, weights, stamps)
            return shape, indices, weights, stamps
        words = self.stream.for_draw()
        if self.has_tree:
            fault = kernels.draw_slots(
                self.nodes, self.meta, self.stamps, words, strata, beta, indices, weights, stamps
            )
        else:
            fault = kernels.draw_uniform(self.meta, self.stamps, words, indices, weights, stamps)
        if fault:
            raise self.nothing_to_draw()
        return shape, indices, weights, stamps

    def _draw_distinct(
        self, width: int, stratified: bool | None, beta: float, indices: Raw, weights: Raw, stamps: Raw
    ) -> None:
        """Unlike `SumTree`'s, these draws only read the tree, so a process that is killed loses no mass."""
        backend, available = self.backend, self.num_drawable()
        if stratified:
            raise ValueError("stratified=True draws with replacement; drop it or replace=False.")
        if indices.size == 0:
            return
        if width > available:
            raise ValueError(
                f"size asks for {width} distinct slots, but only {available} can be drawn. Draw fewer, or "
                "pass replace=True."
            )
        if self.has_tree:
            ends, rows = np.array([0, self.capacity], np.int64), np.zeros(indices.size // width, np.int64)
            tree = self.nodes, self.meta, self.capacity, backend.put(ends), backend.put(rows)
            backend.kernels.sample_ranges(*tree, False, False, self.stream.for_draw(), width, indices)
            backend.kernels.weigh_slots(*self.slots, beta, indices, weights, stamps)
        else:
            rows = self.stream.random_words(indices.size).reshape(-1, width).tolist()
            chosen = np.array([_distinct_below(available, row) for row in rows], np.int64).ravel()
            backend.kernels.pick_slots(*self.slots, backend.put(chosen), indices, weights, stamps)

    def flat_priorities(self, priorities: Raw | None, shape: tuple[int, ...]) -> Raw:
        """Return the kernels' `priorities` for items of this shape."""
        if priorities is None:
            return self.no_priorities
        self.with_priorities("A priority")
        return values_for(self.backend, priorities, shape, "priorities").ravel()

    def enter(self, indices: Raw, priorities: Raw | None) -> None:
        flat = self.flat_priorities(priorities, indices.shape)
        if fault := indices.size and self.backend.kernels.add_slots(*self.slots, indices.ravel(), flat):
            raise self.refusal(fault, indices, priorities)

    def leave(self, indices: Raw) -> None:
        if self.backend.kernels.remove_slots(*self.slots, indices.ravel()):
            raise index_error(indices, "indices", self.capacity)

    def update(self, indices: Raw, stamps: Raw, priorities: Raw) -> None:
        if not self.prioritized:
            raise no_priorities("update")
        update = self.backend.kernels.update_slots
        if indices.ndim == 1 == priorities.ndim and len(indices) == len(priorities):
            fault = update(self.nodes, self.meta, self.stamps, indices, stamps, priorities)
        else:
            flat = self.flat_priorities(priorities, indices.shape)
            fault = update(*self.slots, indices.ravel(), stamps.ravel(), flat)
        if fault:
            raise self.refusal(fault, indices, priorities)

    def set_max_priority(self, value: float) -> None:
        top = real_number(value, "max_priority", self.with_priorities("max_priority").setting(HIGH))
        self.backend.assign(self.meta[TOP : TOP + 1], np.array([_bits(top)], np.int64))

    def largest_to_come(self) -> float:
        """Return the largest priority that a slot may yet take without a call that gives it."""
        return self.real(TOP)

    def rescaled(self: Self, alpha: float) -> Self:
        """Return a policy with the same priorities under another alpha, worked out on the host."""
        backend, alpha = self.with_priorities("alpha").backend, real_number(alpha, "alpha", MOST_EXPONENT)
        if alpha and alpha == self.real(ALPHA):
            return self
        priorities = backend.get(self.read(backend.put(np.arange(self.capacity, dtype=np.int64)), True))
        largest = max(priorities.max(), self.largest_to_come())
        if largest > _highest_priority(self.capacity, alpha, self.real(EPS)):
            raise ValueError(
                f"With alpha={alpha} the priority {largest:g} could overflow a sum. Lower either."
            )
        meta, masses = np.array(backend.get(self.meta)), np.empty(self.capacity)
        meta[ALPHA] = _bits(alpha)
        entries.find_masses(meta, priorities, masses)
        masses[backend.get(self.stamps) == 0] = 0
        return self.rebuilt(self.capacity, alpha=alpha, masses=masses)
