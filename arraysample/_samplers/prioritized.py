"""Prioritized sampling of slots (Schaul et al. 2016), alone or under a buffer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import Size, item_count, one_of, real_number, shape_of, whole_number
from .._checks.inputs import LARGEST, Bounds, index_error, no_mass_error, value_error, weight_bounds
from .._devices.backend import Device, Raw, open_backend, values_for
from .._state.stateful import Seeded, State, stored_array
from .._state.stream import Seed, Stream
from ..kernels.shared.layout import BAD_INDEX, NONZERO, SERIAL, TOP, USED
from ..kernels.shared.priority import LAST_SERIAL
from .nodes import Nodes
from .results import Draw, register_with_jax

_MOST_EXPONENT = 1000.0


class Prioritized(Seeded):
    """Slots with masses and stamps."""

    __slots__ = (
        "_alpha",
        "_bounds",
        "_eps",
        "_latest",
        "_no_priorities",
        "_no_stamps",
        "_nodes",
        "_normalize",
        "_stamps",
    )

    def _open(
        self,
        capacity: int,
        alpha: float,
        eps: float,
        normalize: str,
        device: Device,
        framework: Framework,
        seed: Seed,
    ) -> None:
        capacity = item_count(capacity)
        self._stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        self._set_up(capacity, alpha, eps, normalize)

    def _set_up(
        self, capacity: int, alpha: float, eps: float, normalize: str, masses: Raw = None, words: Any = None
    ) -> None:
        backend = self._backend
        self._alpha = real_number(alpha, "alpha", _MOST_EXPONENT)
        self._eps = real_number(eps, "eps", LARGEST)
        self._normalize = one_of(normalize, "normalize", ("batch", "buffer"))
        mass_bounds = weight_bounds("masses", capacity)
        # The largest priority whose mass is within bounds, less a margin for rounding.
        exponent = math.log(mass_bounds.high) / self._alpha if self._alpha else math.inf
        highest = math.exp(min(exponent, math.log(LARGEST)) - 1e-9) - self._eps
        if highest < 1:
            raise ValueError(f"With alpha={alpha} and eps={eps} a sum of masses could overflow. Lower them.")
        self._bounds = Bounds("priorities", 0.0, highest)
        masses = None if masses is None else backend.floats(masses, mass_bounds)
        self._nodes = Nodes(backend, capacity, mass_bounds, masses, least=normalize == "buffer", words=words)
        self._stamps = backend.allocate(capacity, np.int32)
        self._no_priorities, self._no_stamps = backend.allocate(0, np.float64), backend.allocate(0, np.int32)
        self._latest: tuple[Array, Array, Raw, Raw] | None = None
        if backend.framework == "jax":
            register_with_jax()

    def _snapshot_slots(self, count: int) -> State:
        """Return the settings, and the first `count` slots."""
        meta = self._backend.get(self._nodes.meta)
        return {
            "capacity": self._nodes.capacity,
            "alpha": self._alpha,
            "eps": self._eps,
            "normalize": self._normalize,
            "max_priority": float(meta.view(np.float64)[TOP]),
            "last_stamp": int(meta[SERIAL]),
            "masses": self._nodes.values[:count],
            "stamps": self._stamps[:count],
            **self._stream.state(),
        }

    def _restore_slots(self, state: Mapping[str, Any], count: int, words: dict[int, int]) -> None:
        self._stream = Stream.from_state(state)
        masses = stored_array(state, "masses", np.float64, (count,))[:]
        stamps = stored_array(state, "stamps", np.int32, (count,))[:]
        if masses[stamps == 0].any():
            raise ValueError("a slot without a stamp has mass")
        top = real_number(state["max_priority"], "max_priority", LARGEST)
        words = {
            **words,
            TOP: int(np.float64(top).view(np.int64)),
            SERIAL: whole_number(state["last_stamp"], "last_stamp", most=LAST_SERIAL),
            USED: int(np.count_nonzero(stamps)),
        }
        self._set_up(
            item_count(state["capacity"]), state["alpha"], state["eps"], state["normalize"], masses, words
        )
        real_number(top, "max_priority", self._bounds.high)
        self._backend.assign(self._stamps[:count], stamps)

    def _size_text(self) -> str:
        return f"capacity={self.capacity}, alpha={self._alpha}"

    def _word(self, word: int) -> int:
        with self._backend.lock:
            return self._backend.item(self._nodes.meta, word)

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._nodes.capacity

    @property
    def num_drawable(self) -> int:
        """The number of slots that `sample` can return."""
        return self._word(NONZERO)

    def _draw(self, size: Size, beta: float, stratified: bool) -> tuple[tuple[int, ...], Raw, Raw, Raw]:
        """Return the shape, and flat indices, weights and stamps. The caller locks, and moves the stream."""
        shape, count, width = shape_of(size)
        if type(beta) is not float or not 0.0 < beta <= _MOST_EXPONENT:
            beta = real_number(beta, "beta", _MOST_EXPONENT)
        backend, nodes = self._backend, self._nodes
        empty = backend.empty
        indices, weights, stamps = empty(count, np.int64), empty(count, np.float32), empty(count, np.int32)
        key, counter = self._stream.position()
        strata = width if stratified else 0
        if count and backend.kernels.draw_slots(
            nodes.values, nodes.meta, self._stamps, key, counter, strata, beta, indices, weights, stamps
        ):
            raise no_mass_error()
        return shape, indices, weights, stamps

    def _export_draw(
        self, shape: tuple[int, ...], indices: Raw, weights: Raw, stamps: Raw
    ) -> tuple[Array, Array, Array]:
        export = self._backend.export
        if len(shape) != 1:
            indices, weights, stamps = indices.reshape(shape), weights.reshape(shape), stamps.reshape(shape)
        results = export(indices), export(weights), export(stamps)
        # The next update is usually of this draw, and need not take its arrays back from the framework.
        self._latest = results[0], results[2], indices, stamps
        return results

    def _refusal(self, fault: int, indices: Raw, priorities: Raw) -> Exception:
        if fault == BAD_INDEX:
            return index_error(indices, "indices", self._nodes.capacity)
        return value_error(priorities, self._bounds)

    def update(self, draw: Draw | ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of drawn slots, skipping those that were rewritten or removed since.

        Plain indices in place of `draw` have no such check. No update makes an empty slot drawable.
        """
        backend, bounds, latest = self._backend, self._bounds, self._latest
        if not isinstance(draw, Draw):
            indices, stamps = backend.indices(draw, "indices", self._nodes.capacity), self._no_stamps
        elif latest and draw.indices is latest[0] and draw.stamps is latest[1]:
            _, _, indices, stamps = latest
        else:
            indices = backend.indices(draw.indices, "indices", self._nodes.capacity)
            stamps = backend.stamps(draw.stamps)
            if stamps.shape != indices.shape:
                raise ValueError(
                    f"draw.stamps has shape {stamps.shape} but draw.indices has {indices.shape}."
                )
        flat = priorities = backend.floats(priorities, bounds)
        if flat.shape != indices.shape:
            flat = values_for(backend, flat, indices.shape, "priorities")
        with backend.lock:
            nodes = self._nodes
            fault = backend.kernels.update_slots(
                nodes.values, nodes.meta, self._stamps, indices.ravel(), stamps.ravel(), flat.ravel(),
                self._alpha, self._eps, self._bounds.high,
            )  # fmt: skip
        if fault:
            raise self._refusal(fault, indices, priorities)

    def probabilities(self, indices: ArrayLike) -> Array:
        """Return the chance that one draw gives each slot; 0 for a slot that cannot be drawn."""
        backend = self._backend
        indices = backend.indices(indices, "indices", self._nodes.capacity)
        with backend.lock:
            nodes = self._nodes
            out = backend.empty(indices.shape, np.float64)
            if backend.kernels.read(nodes.values, nodes.capacity, nodes.root, indices.ravel(), out.ravel()):
                raise index_error(indices, "indices", nodes.capacity)
            return backend.export(out)


class PrioritizedSampler(Prioritized):
    """Prioritized replay over `capacity` slots of your own storage. `len` counts the slots in use.

    A slot's mass is `(priority + eps) ** alpha`. Its importance weight is `probability ** -beta`, divided
    by the largest in the batch (`normalize="batch"`) or among all drawable slots (`"buffer"`).

    >>> sampler = PrioritizedSampler(8, alpha=1, eps=0, seed=0)
    >>> sampler.add([0, 1], priorities=[1, 3])
    >>> draw = sampler.sample(4, beta=1)
    >>> draw.indices, draw.weights.round(2)
    (array([0, 1, 1, 1]), array([1.  , 0.33, 0.33, 0.33], dtype=float32))
    >>> sampler.update(draw, [2, 2, 2, 2])
    >>> sampler.probabilities([0, 1, 2])
    array([0.5, 0.5, 0. ])
    """

    __slots__ = ()
    _KIND = "PrioritizedSampler"

    def __init__(
        self,
        capacity: int,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        self._open(capacity, alpha, eps, normalize, device, framework, seed)

    def _snapshot(self) -> State:
        used = np.flatnonzero(self._backend.get(self._stamps))
        return self._snapshot_slots(int(used[-1]) + 1 if used.size else 0)

    def _restore(self, state: Mapping[str, Any]) -> None:
        count = whole_number(state["masses"].shape[0], "masses", most=item_count(state["capacity"]))
        self._restore_slots(state, count, {})

    def __len__(self) -> int:
        return self._word(USED)

    def add(self, indices: ArrayLike, priorities: ArrayLike = None) -> None:
        """Say that these slots hold new items. They default to the largest priority so far, at least 1."""
        backend = self._backend
        indices = backend.indices(indices, "indices", self._nodes.capacity)
        flat = self._no_priorities
        if priorities is not None:
            priorities = backend.floats(priorities, self._bounds)
            flat = values_for(backend, priorities, indices.shape, "priorities").ravel()
        with backend.lock:
            nodes = self._nodes
            fault = indices.size and backend.kernels.add_slots(
                nodes.values,
                nodes.meta,
                self._stamps,
                indices.ravel(),
                flat,
                self._alpha,
                self._eps,
                self._bounds.high,
            )
        if fault:
            raise self._refusal(fault, indices, priorities)

    def remove(self, indices: ArrayLike) -> None:
        """Empty these slots."""
        backend = self._backend
        indices = backend.indices(indices, "indices", self._nodes.capacity)
        with backend.lock:
            nodes = self._nodes
            if backend.kernels.remove_slots(nodes.values, nodes.meta, self._stamps, indices.ravel()):
                raise index_error(indices, "indices", nodes.capacity)

    def sample(self, size: Size, beta: float = 0.4, stratified: bool = True) -> Draw:
        """Draw slots in proportion to their masses. A stratified draw comes in slot order."""
        with self._backend.lock:
            shape, indices, weights, stamps = self._draw(size, beta, stratified)
            self._stream.counter += len(indices)
            return Draw(*self._export_draw(shape, indices, weights, stamps))
