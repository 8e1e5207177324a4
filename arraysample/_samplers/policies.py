"""Slot policies: which slots can be drawn, and how often (Schaul et al. 2016).

A policy knows nothing of what the slots hold. Its methods are called under the backend's lock, with arrays
that are on the device already.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._checks.arguments import Size, item_count, one_of, real_number, shape_of, whole_number
from .._checks.inputs import (
    LARGEST,
    PRIORITIES,
    index_error,
    no_mass_error,
    value_error,
    weight_bounds,
)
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

Drawn = tuple[tuple[int, ...], Raw, Raw, Raw]  # The shape asked for, and flat slots, weights and stamps.


def no_priorities(what: str) -> ValueError:
    return ValueError(f"{what} needs priorities, and this buffer was built with prioritized=False.")


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _highest_priority(capacity: int, alpha: float, eps: float) -> float:
    """Return the largest priority whose mass cannot overflow a sum, less a margin for rounding."""
    exponent = math.log(weight_bounds("masses", capacity).high) / alpha if alpha else math.inf
    highest = math.exp(min(exponent, math.log(LARGEST)) - 1e-9) - eps
    if highest < 1:
        raise ValueError(f"With alpha={alpha} and eps={eps} a sum of masses could overflow. Lower them.")
    return highest


def open_policy(backend: Backend, state: Mapping[str, Any], count: int = 0, gaps: bool = True) -> Policy:
    """Return the policy of a state that has `count` slots, or an empty one for just its settings.

    Without `gaps`, the slots in use are always the first ones, and a uniform policy needs no tree.
    """
    return (Prioritized if state.get("prioritized", True) else Uniform)(backend, state, count, gaps)


class Policy:
    """`nodes`, `meta` and `stamps` are the kernels' arrays."""

    __slots__ = (
        "_first_words",
        "backend",
        "bounds",
        "capacity",
        "has_tree",
        "meta",
        "no_priorities",
        "no_stamps",
        "nodes",
        "normalize",
        "origin",
        "stamps",
    )  # fmt: skip

    prioritized: bool

    def __init__(self, backend: Backend, state: Mapping[str, Any], count: int, gaps: bool) -> None:
        self.backend, self.has_tree = backend, self.prioritized or gaps
        self.origin = origin_of(state)
        self.capacity = capacity = item_count(state["capacity"])
        alpha = real_number(state["alpha"], "alpha", MOST_EXPONENT) * self.prioritized
        eps = real_number(state["eps"], "eps", LARGEST)
        self.normalize = one_of(state["normalize"], "normalize", ("batch", "buffer"))
        self.bounds = PRIORITIES._replace(high=_highest_priority(capacity, alpha, eps))
        stamps, masses = np.empty(0, np.int32), None
        words = {TOP: _bits(1), ALPHA: _bits(alpha), EPS: _bits(eps), HIGH: _bits(self.bounds.high)}
        if count or "stamps" in state:
            stamps = stored_array(state, "stamps", np.int32, (count,))[:]
            masses = (
                stored_array(state, "masses", np.float64, (count,))[:] if self.prioritized else stamps != 0
            )
            if masses[stamps == 0].any() or not (self.has_tree or stamps.all()):
                raise ValueError("a slot without a stamp has mass")
            words[TOP] = _bits(real_number(state["max_priority"], "max_priority", self.bounds.high))
            words[SERIAL] = whole_number(state["last_stamp"], "last_stamp", most=LAST_SERIAL)
            words[USED] = int(np.count_nonzero(stamps))
        self._first_words = words
        self.no_priorities, self.no_stamps = backend.allocate(0, np.float64), backend.allocate(0, np.int32)
        if self.has_tree:
            bounds = weight_bounds("masses", capacity)
            leaves = None if masses is None else backend.floats(masses, bounds)
            least = self.prioritized and self.normalize == "buffer"
            tree = Nodes(backend, capacity, bounds, leaves, least=least, words=words)
            self.nodes, self.meta = tree.values, tree.meta
        else:
            meta = np.zeros(META_WORDS, np.int64)
            meta[[CAPACITY, *words]] = capacity, *words.values()
            self.nodes, self.meta = self.no_priorities, backend.put(meta)
        self.stamps = backend.allocate(capacity, np.int32)
        backend.assign(self.stamps[:count], stamps)

    def snapshot(self, count: int) -> State:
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

    def rebuilt(self, count: int, **changes: Any) -> Policy:
        """Return a policy made afresh from the first `count` slots, which checks them."""
        return open_policy(
            self.backend, {**self.snapshot(count), "origin": self.origin, **changes}, count, self.has_tree
        )

    def cleared(self) -> Policy:
        """Return a policy with no slot in use. Its stamps go on counting, so that earlier draws are stale."""
        return self.rebuilt(0, max_priority=1.0)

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

    def read(self, indices: Raw, as_priority: bool) -> Raw:
        """Return the slots' priorities, or else their probabilities."""
        backend = self.backend
        out = backend.empty(indices.shape, np.float64)
        arrays = self.nodes, self.meta, self.stamps
        if backend.kernels.read_slots(*arrays, int(as_priority), indices.ravel(), out.ravel()):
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
            "There is nothing to draw: no item has been added, or every step still waits for the rows that "
            "its windows need. Add more, until num_drawable is above 0."
        )

    def draw(self, stream: Stream, size: Size, beta: float, stratified: bool | None) -> Drawn:
        raise NotImplementedError

    def with_priorities(self, what: str) -> Prioritized:
        """Return this policy, or refuse `what` for want of priorities."""
        raise no_priorities(what)

    def update(self, indices: Raw, stamps: Raw, priorities: Raw) -> None:
        raise no_priorities("update")

    def flat_priorities(self, priorities: Raw | None, shape: tuple[int, ...]) -> Raw:
        """Return the kernels' `priorities` for items of this shape."""
        if priorities is None:
            return self.no_priorities
        self.with_priorities("A priority")
        return values_for(self.backend, priorities, shape, "priorities").ravel()


class Uniform(Policy):
    """Every slot in use is as likely as any other. If they have gaps, a tree of ones and zeros finds them."""

    __slots__ = ()
    prioritized = False

    def draw(self, stream: Stream, size: Size, beta: float, stratified: bool | None) -> Drawn:
        shape, count, _ = shape_of(size)
        if type(beta) is not float or not 0.0 < beta <= MOST_EXPONENT:
            real_number(beta, "beta", MOST_EXPONENT)
        if stratified:
            raise no_priorities("stratified=True")
        kernels, empty = self.backend.kernels, self.backend.empty
        indices, weights, stamps = empty(count, _INT64), empty(count, _FLOAT32), empty(count, _INT32)
        words = stream.for_draw()
        if self.has_tree:
            fault = kernels.draw_slots(
                self.nodes, self.meta, self.stamps, words, 0, 0.0, indices, weights, stamps
            )
        else:
            fault = kernels.draw_uniform(self.meta, self.stamps, words, indices, weights, stamps)
        if fault:
            raise self.nothing_to_draw()
        return shape, indices, weights, stamps


class Prioritized(Policy):
    """Slots are drawn in proportion to their masses, `(priority + eps) ** alpha`."""

    __slots__ = ()
    prioritized = True

    def with_priorities(self, what: str) -> Prioritized:
        return self

    def draw(self, stream: Stream, size: Size, beta: float, stratified: bool | None) -> Drawn:
        shape, count, width = shape_of(size)
        if type(beta) is not float or not 0.0 < beta <= MOST_EXPONENT:
            beta = real_number(beta, "beta", MOST_EXPONENT)
        empty, strata = self.backend.empty, width if stratified is None or stratified else 0
        indices, weights, stamps = empty(count, _INT64), empty(count, _FLOAT32), empty(count, _INT32)
        if self.backend.kernels.draw_slots(
            self.nodes, self.meta, self.stamps, stream.for_draw(), strata, beta, indices, weights, stamps
        ):
            raise self.nothing_to_draw()
        return shape, indices, weights, stamps

    def enter(self, indices: Raw, priorities: Raw | None) -> None:
        flat = self.flat_priorities(priorities, indices.shape)
        arrays = self.nodes, self.meta, self.stamps
        if fault := indices.size and self.backend.kernels.add_slots(*arrays, indices.ravel(), flat):
            raise self.refusal(fault, indices, priorities)

    def leave(self, indices: Raw) -> None:
        if self.backend.kernels.remove_slots(self.nodes, self.meta, self.stamps, indices.ravel()):
            raise index_error(indices, "indices", self.capacity)

    def update(self, indices: Raw, stamps: Raw, priorities: Raw) -> None:
        update = self.backend.kernels.update_slots
        if indices.ndim == 1 == priorities.ndim and len(indices) == len(priorities):
            fault = update(self.nodes, self.meta, self.stamps, indices, stamps, priorities)
        else:
            flat = self.flat_priorities(priorities, indices.shape)
            fault = update(self.nodes, self.meta, self.stamps, indices.ravel(), stamps.ravel(), flat)
        if fault:
            raise self.refusal(fault, indices, priorities)

    def priorities(self, indices: Raw) -> Raw:
        if not self.setting(ALPHA):
            raise ValueError("With alpha=0 every mass is 1, so the priorities are gone. Build a new object.")
        return self.read(indices, True)

    def set_max_priority(self, value: float) -> None:
        top = real_number(value, "max_priority", self.setting(HIGH))
        self.backend.assign(self.meta[TOP : TOP + 1], np.array([_bits(top)]))

    def rescaled(self, alpha: float) -> Policy:
        """Return a policy with the same priorities under another alpha, worked out on the host."""
        backend, alpha = self.backend, real_number(alpha, "alpha", MOST_EXPONENT)
        if alpha and alpha == self.real(ALPHA):
            return self
        priorities = backend.get(self.priorities(backend.put(np.arange(self.capacity, dtype=np.int64))))
        largest = max(priorities.max(), self.real(TOP))
        if largest > _highest_priority(self.capacity, alpha, self.real(EPS)):
            raise ValueError(
                f"With alpha={alpha} the priority {largest:g} could overflow a sum. Lower either."
            )
        meta, masses = np.array(backend.get(self.meta)), np.empty(self.capacity)
        meta[ALPHA] = _bits(alpha)
        entries.find_masses(meta, priorities, masses)
        masses[backend.get(self.stamps) == 0] = 0
        return self.rebuilt(self.capacity, alpha=alpha, masses=masses)
