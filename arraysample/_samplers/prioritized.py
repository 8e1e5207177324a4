"""`PrioritizedSampler`, and the methods that it shares with the buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import Integer, Size, item_count, whole_number
from .._devices.backend import Backend, Device, Raw, open_backend
from .._state.stateful import Seeded, State
from .._state.stream import Seed, Stream
from ..kernels.shared.layout import ALPHA, TOP, USED
from .origins import shared_stamps
from .policies import Policy
from .results import Draw, register_results


class PolicyMethods(Seeded):
    """The public face of a slot policy, for a `Stateful` whose state is one."""

    __slots__ = ()

    def _adopt(self, state: Any) -> None:
        """Replace the state with one that was rebuilt from it. The caller holds the lock."""
        self._state = state

    def _size_text(self) -> str:
        setting = f"alpha={self.alpha}" if self._state.prioritized else "prioritized=False"
        return f"capacity={self.capacity}, {setting}"

    def _slots_of(self, draw: Draw | ArrayLike, policy: Policy) -> tuple[Raw, Raw]:
        """Return the slots and stamps of a draw. Plain indices have no stamps."""
        backend = self._backend
        if not isinstance(draw, Draw):
            return backend.indices(draw, "indices", policy.capacity), policy.no_stamps
        indices = backend.indices(draw.indices, "indices", policy.capacity)
        stamps = backend.stamps(draw.stamps)
        if stamps.shape != indices.shape:
            raise ValueError(f"draw.stamps has shape {stamps.shape} but draw.indices has {indices.shape}.")
        if draw._origin != policy.origin and draw._origin is not None:
            stamps = shared_stamps(backend, policy.origin, draw._origin, stamps)
        return indices, stamps

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._state.capacity

    @property
    def num_drawable(self) -> int:
        """The number of slots that `sample` can return."""
        with self._backend.lock:
            return self._state.num_drawable()

    @property
    def alpha(self) -> float:
        """The exponent that turns a priority into a mass.

        Setting it rescales every mass, as if the priorities had been given under it, in time proportional
        to the capacity. At 0 the priorities are gone, and it can no longer be set.
        """
        with self._backend.lock:
            return self._state.with_priorities("alpha").setting(ALPHA)

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        self._before_change()
        self._backend.kernels.load("read_slots", "find_masses")
        with self._backend.lock:
            self._adopt(self._state.rescaled(alpha))

    @property
    def max_priority(self) -> float:
        """The priority that the next new item takes. It begins at 1, and can be set.

        A larger priority raises it.
        """
        with self._backend.lock:
            return self._state.with_priorities("max_priority").real(TOP)

    @max_priority.setter
    def max_priority(self, value: float) -> None:
        self._before_change()
        with self._backend.lock:
            self._state.set_max_priority(value)

    def update(self, draw: Draw | ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of drawn slots, skipping those that were rewritten or removed since.

        No update makes an empty slot drawable. Among duplicates the last wins.

        Args:
            draw: What `sample` returned. Plain indices of any shape serve too, but have no check for
                rewritten slots.
            priorities: Non-negative numbers, such as `abs(td_error)`: one for each index, or one for all.

        Raises:
            ValueError: `draw` is from another object than this one, its copies or its checkpoints.
        """
        self._before_change()
        backend, policy = self._backend, self._state
        indices, stamps = self._slots_of(draw, policy)
        priorities = backend.floats(priorities, policy.bounds, True)
        with backend.lock:
            self._state.update(indices, stamps, priorities)

    def probabilities(self, indices: ArrayLike) -> Array:
        """Return the chance that one draw gives each slot; 0 for a slot that cannot be drawn.

        Args:
            indices: Slots, of any shape. The result has that shape.
        """
        return self._read_slots(indices, False)

    def priorities(self, indices: ArrayLike) -> Array:
        """Return the slots' priorities, exact up to rounding; 0 for a slot that is not in use.

        Args:
            indices: Slots, of any shape. The result has that shape.

        Raises:
            ValueError: `alpha` is 0, so that the priorities are gone.
        """
        return self._read_slots(indices, True)

    def _read_slots(self, indices: ArrayLike, as_priority: bool) -> Array:
        backend = self._backend
        indices = backend.indices(indices, "indices", self.capacity)
        backend.kernels.load("read_slots")
        with backend.lock:
            return backend.export(self._state.read(indices, as_priority))


class PrioritizedSampler(PolicyMethods):
    """Prioritized replay over slots of your own storage. `len` counts the slots in use.

    A slot's mass is `(priority + eps) ** alpha`, and it is drawn in proportion to that.

    Args:
        capacity: The number of slots.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the batch ("batch"), or the
            largest among all drawable slots ("buffer").
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.

    >>> sampler = PrioritizedSampler(8, alpha=1, eps=0, seed=0)
    >>> sampler.add([0, 1], priorities=[1, 3])
    >>> draw = sampler.sample(4, beta=1, stratified=True)
    >>> draw.indices, draw.weights.round(2)
    (array([0, 1, 1, 1]), array([1.  , 0.33, 0.33, 0.33], dtype=float32))
    >>> sampler.update(draw, [2, 2, 2, 2])
    >>> sampler.probabilities([0, 1, 2])
    array([0.5, 0.5, 0. ])
    """

    __slots__ = ()
    _KIND = "PrioritizedSampler"
    _state: Policy

    def __init__(
        self,
        capacity: Integer,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        settings = {"capacity": item_count(capacity), "alpha": alpha, "eps": eps, "normalize": normalize}
        stream = Stream.from_seed(seed)
        self._backend = open_backend(device, framework)
        register_results(self._backend.framework)
        self._state = Policy(self._backend, settings, stream)

    def _snapshot(self) -> State:
        policy = self._state
        used = np.flatnonzero(self._backend.get(policy.stamps))
        state = {**policy.slot_state(int(used[-1]) + 1 if used.size else 0), **policy.stream.state()}
        del state["prioritized"]
        return state

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> Policy:
        register_results(backend.framework)
        count = whole_number(state["masses"].shape[0], "masses", most=item_count(state["capacity"]))
        return Policy(backend, state, Stream.from_state(state), count)

    def __len__(self) -> int:
        with self._backend.lock:
            return self._state.word(USED)

    def add(self, indices: ArrayLike, priorities: ArrayLike = None) -> None:
        """Say that these slots hold new items.

        Args:
            indices: Slots, of any shape.
            priorities: One for each index, or one for all; by default `max_priority`.
        """
        self._before_change()
        backend, policy = self._backend, self._state
        indices = backend.indices(indices, "indices", policy.capacity)
        priorities = None if priorities is None else backend.floats(priorities, policy.bounds, True)
        with backend.lock:
            self._state.enter(indices, priorities)

    def remove(self, indices: ArrayLike) -> None:
        """Empty these slots.

        Args:
            indices: Slots, of any shape.
        """
        self._before_change()
        indices = self._backend.indices(indices, "indices", self.capacity)
        with self._backend.lock:
            self._state.leave(indices)

    def sample(self, size: Size, beta: float = 0.4, stratified: bool | None = None) -> Draw:
        """Draw slots in proportion to their masses, with importance weights `probability ** -beta`.

        Args:
            size: How many to draw, or a shape.
            beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully.
            stratified: By default there is one draw from each of `size[-1]` equal slices of the total, in
                random order. True leaves them in slot order, and False makes the draws independent.

        Raises:
            ValueError: Nothing can be drawn yet.
        """
        backend = self._backend
        with backend.lock:
            policy = self._state
            shape, indices, weights, stamps = policy.draw(size, beta, stratified)
            if len(shape) != 1:
                indices, weights, stamps = (one.reshape(shape) for one in (indices, weights, stamps))
            draw = Draw(backend.export(indices), backend.export(weights), backend.export(stamps))
            draw._origin = policy.origin
            return draw
