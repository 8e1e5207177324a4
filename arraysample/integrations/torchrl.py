"""A prioritized sampler for torchrl's replay buffers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

try:
    import torch
    from torchrl.data.replay_buffers import samplers
    from torchrl.data.replay_buffers.storages import Storage
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'arraysample.integrations.torchrl needs torchrl. Run pip install "arraysample[torchrl]".'
    ) from error

from .._arrays.frameworks import ArrayLike
from .._arrays.ops.torch import TORCH
from .._checks.arguments import Integer, item_count, one_of, real_number
from .._checks.inputs import host_floats, host_integers
from .._samplers import prioritized
from .._samplers.policies import MOST_EXPONENT
from .._samplers.trees import MaxTree
from .._state.container import PathLike, replacing
from .._state.stream import Seed
from ._seeds import seed_from

__all__ = ["PrioritizedSampler"]

_KIND, _FORMAT = "torchrl.PrioritizedSampler", 2
_FILE = "arraysample_sampler.pt"
_CPU = torch.device("cpu")


class PrioritizedSampler(samplers.PrioritizedSampler):
    """torchrl's `PrioritizedSampler`, with its arguments and behaviour, and none of its compiled code.

    Draws are independent, the importance weights are divided by the largest in the buffer, and a negative
    index is skipped. Priorities are kept on the host, in float64.

    Args:
        max_capacity: The number of slots. It grows to the storage's, if that is larger.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        dtype: The dtype of the importance weights, `torch.float32` or `torch.float64`. Either way they have
            float32's precision.
        reduction: How a `TensorDictReplayBuffer` turns an item's several priorities into one: "max", "min",
            "median", "mean" or "sum".
        max_priority_within_buffer: Give a new item the largest priority that the buffer holds now; by default
            it takes the largest so far.
        device: Where indices and weights go; by default the storage's GPU if it has one, or else the CPU.
        seed: A non-negative integer or a `SeedSequence`; by default draws follow the global generator that
            torchrl's do. In a buffer that has a `generator`, that decides the draws instead.
    """

    # A pickle of format 1 lacks both. It does not say whether it had a seed, so it goes on with its stream.
    _seeded = True
    _raw: np.ndarray | None = None  # While alpha is 0, the priorities, which the masses no longer tell.

    def __init__(
        self,
        max_capacity: Integer,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        device: torch.device | str | None = None,
        *,
        seed: Seed = None,
    ) -> None:
        # The base's constructor is left out, since it builds the compiled trees.
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype is {dtype!r}; pass torch.float32 or torch.float64.")
        self.dtype, self.beta = dtype, beta
        self.reduction = one_of(reduction, "reduction", ("max", "min", "median", "mean", "sum"))
        self._device = None if device is None else torch.device(device)
        self._max_capacity = item_count(max_capacity, "max_capacity")
        self._slots = prioritized.PrioritizedSampler(
            max_capacity, alpha, eps, "buffer", framework="torch", seed=seed
        )
        self._seeded, self._raw = seed is not None, None if alpha else np.ones(self._max_capacity)
        self._eps = float(eps)
        self._held = MaxTree(self._max_capacity, framework="torch") if max_priority_within_buffer else None
        self._reach = 0  # No slot from this one on has a priority.

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(max_capacity={self._max_capacity}, alpha={self.alpha}, beta={self.beta}, "
            f"eps={self._eps}, reduction={self.reduction!r})"
        )

    @property
    def device(self) -> torch.device:
        """Where indices and weights go, unless a storage on a GPU decides it."""
        return self._device or _CPU

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be set, as torchrl's schedulers do."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = real_number(beta, "beta", MOST_EXPONENT)

    @property
    def alpha(self) -> float:
        """The exponent that turns a priority into a mass.

        Setting it rescales every mass, in time proportional to the capacity.
        """
        return self._slots.alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        alpha, old = real_number(alpha, "alpha", MOST_EXPONENT), self.alpha
        every = np.arange(self._slots.capacity)
        if old:
            raw = None if alpha else self._slots.priorities(every).numpy()
            self._slots.alpha, self._raw = alpha, raw
        elif alpha:
            slots = _restored(self._slots, {**self._slots.state_dict(), "alpha": alpha})
            slots.update(every, 1.0 if self._raw is None else self._raw)
            slots.max_priority = self._slots.max_priority
            self._slots, self._raw = slots, None

    @property
    def default_priority(self) -> float:
        """The priority that a new item takes."""
        if self._held is None:
            return self._slots.max_priority
        return self._held.max if len(self._slots) else 1.0

    def sample(
        self, storage: Storage, batch_size: int
    ) -> tuple[torch.Tensor | tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
        """Return indices into the storage, and their importance weights under "priority_weight".

        Args:
            storage: The buffer's storage. If it has several dimensions, the indices are a tuple of as many.
            batch_size: How many to draw.

        Raises:
            RuntimeError: The storage is empty.
        """
        stored = len(storage)
        if not stored:
            raise RuntimeError("Cannot sample from an empty storage. Add items first.")
        if self._reach > stored:  # A late update, or another buffer has emptied the storage.
            self._forget_from(stored)
        device = self._device or getattr(storage, "device", None)
        on_gpu = device != _CPU and str(device).startswith("cuda")
        if self._rng is not None or (on_gpu and not self._seeded):
            source = device if self._rng is None else self._rng.device
            self._slots.reseed(torch.randint(2**62, (), generator=self._rng, device=source).item())
        elif not self._seeded:
            self._slots.reseed(seed_from(np.random))
        draw = self._slots.sample(batch_size, self._beta, False)
        index, weights = draw.indices, draw.weights
        if self.dtype is not torch.float32:
            weights = weights.to(self.dtype)
        if storage.ndim > 1:
            index = torch.from_numpy(np.stack(np.unravel_index(index.numpy(), storage.shape)))
        if self._device or on_gpu:
            index, weights = index.to(device), weights.to(device)
        return index.unbind() if storage.ndim > 1 else index, {"priority_weight": weights}

    def update_priority(
        self, index: ArrayLike, priority: ArrayLike, *, storage: Storage | None = None
    ) -> None:
        """Set priorities. Among duplicates the last wins.

        torchrl passes plain indices, so a priority that comes after its item was overwritten lands on the
        newer item.

        Args:
            index: One slot or `[n]` of them; or `[n, storage.ndim]` coordinates. Negative ones are skipped.
            priority: Non-negative numbers: one for each index, or one for all.
            storage: The buffer's storage, which gives coordinates their meaning. Plain slots need none.
        """
        # What torchrl itself passes needs none of the general checks, which take a tenth of a small step.
        usual = type(index) is type(priority) is torch.Tensor and index.dtype is torch.int64
        if usual and priority.dtype is torch.float32:
            slots, priorities = TORCH.to_numpy(index), TORCH.to_numpy(priority)
        else:
            slots, priorities = host_integers(index, "index"), host_floats(priority, "priority")
        if slots.ndim != 1:
            slots = _slots_at(slots, storage)
        if priorities.shape != slots.shape:
            priorities = priorities.reshape(() if priorities.size == 1 else -1)
        if priorities.ndim and len(priorities) != len(slots):
            raise RuntimeError(
                f"priority has {len(priorities)} values for {len(slots)} indices; pass as many, or one."
            )
        try:
            self._slots.add(slots, priorities)
        except IndexError:  # Negative indices are rare, and so is growth, so they are looked for only now.
            kept = slots >= 0
            slots, priorities = slots[kept], priorities[kept] if priorities.ndim else priorities
            if len(slots) and slots.max() >= self._slots.capacity:
                self._grow(slots.max(), getattr(storage, "max_size", 0))
            self._slots.add(slots, priorities)
        if self._held is not None:
            self._held[slots] = priorities
        if self._raw is not None:
            self._raw[slots] = priorities
        if self._reach < self._slots.capacity and len(slots):
            if not self._reach:  # In torchrl the first priorities replace the 1 that it begins with.
                self._slots.max_priority = priorities.max()
            self._reach = max(self._reach, int(slots.max()) + 1)

    def _grow(self, slot: int, size: int) -> None:
        """Take on the storage's size, which torchrl rounds up to whole rows of environments."""
        if slot >= size:
            raise IndexError(
                f"index has the slot {slot}, but max_capacity is {self._max_capacity}, and no larger "
                "storage was given. Pass slots of the buffer's storage."
            )
        held, used = None, np.arange(self._reach)
        if self._held is not None:
            held = MaxTree(size, framework="torch")
            held[used] = self._held[used]
        self.__dict__.update(
            _slots=_restored(self._slots, {**self._slots.state_dict(), "capacity": size}),
            _held=held,
            _raw=None if self._raw is None else np.resize(self._raw, size),
        )

    def add(self, index: ArrayLike) -> None:
        """Do nothing: the writer has already given the new item its priority, through `mark_update`.

        Args:
            index: The item's slot.
        """

    def extend(self, index: ArrayLike) -> None:
        """Do nothing, like `add`.

        Args:
            index: The items' slots.
        """

    def _forget_from(self, first: int) -> None:
        slots = np.arange(first, self._reach)
        self._slots.remove(slots)
        if self._held is not None:
            self._held[slots] = 0
        self._reach = first

    def _empty(self) -> None:
        self._forget_from(0)
        self._slots.max_priority = 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the priorities, `alpha`, `beta`, `eps` and the random stream.

        A default `torch.load` reads it.
        """
        return {
            "class": _KIND,
            "format": _FORMAT,
            "max_capacity": self._max_capacity,
            "beta": self._beta,
            "seeded": self._seeded,
            "raw": None if self._raw is None else torch.tensor(self._raw),
            "slots": self._slots.state_dict(),
            "held": None if self._held is None else self._held.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace what `state_dict` covers. A sampler with another `seed` keeps its own random stream.

        Args:
            state_dict: From a sampler of this class, with the same `max_capacity` and
                `max_priority_within_buffer`.
        """
        state = state_dict
        if state.get("class") != _KIND:
            raise ValueError(
                "This is not the state of arraysample's sampler. Load it with the class that saved it."
            )
        if state["format"] > _FORMAT:
            raise ValueError(
                f"This state has format {state['format']}, which is too new. Upgrade arraysample."
            )
        if (state["held"] is None) != (self._held is None):
            raise ValueError(
                f"This state needs a sampler with max_priority_within_buffer={self._held is None}."
            )
        own, saved = self._slots.state_dict(), state["slots"]
        if self._seeded and saved["key"] != own["key"]:
            saved = {**saved, "key": own["key"], "counter": own["counter"]}
        slots, raw = _restored(self._slots, saved), state.get("raw")
        if (capacity := state.get("max_capacity", slots.capacity)) != self._max_capacity:
            raise RuntimeError(
                f"The state has max_capacity={capacity}, but this sampler {self._max_capacity}."
            )
        self.__dict__.update(
            _slots=slots,
            _held=None if self._held is None else _restored(self._held, state["held"]),
            _raw=None if slots.alpha else np.ones(slots.capacity) if raw is None else raw.numpy().copy(),
            _beta=real_number(state["beta"], "beta", MOST_EXPONENT),
            _seeded=self._seeded or state.get("seeded", False),
            _eps=saved["eps"],
            _reach=len(saved["stamps"]),
        )

    def dumps(self, path: PathLike) -> None:
        """Write `state_dict()` into a folder. An earlier one there stays whole until this one is.

        Args:
            path: The folder, which is made if it is absent.
        """
        file = Path(path, _FILE)
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            torch.save(self.state_dict(), draft)

    def loads(self, path: PathLike) -> None:
        """Read what `dumps` wrote. It runs no code from the folder.

        Args:
            path: The folder.
        """
        file = Path(path, _FILE)
        if not file.exists():
            raise FileNotFoundError(
                f"{path} has no {_FILE}. Load it with the class of sampler that saved it."
            )
        self.load_state_dict(torch.load(file, weights_only=True))


def _restored(like: Any, state: Mapping[str, Any]) -> Any:
    restored = type(like)(1, framework="torch")
    restored.load_state_dict(state)
    return restored


def _slots_at(index: np.ndarray, storage: Storage | None) -> np.ndarray:
    """Return one slot, or coordinates, as flat slots, with -1 for coordinates that have a negative one."""
    if not index.ndim:
        return index.reshape(1)
    shape = getattr(storage, "shape", None)
    if shape is None or index.shape[-1] != len(shape):
        raise RuntimeError(
            f"index has shape {index.shape}. Pass flat slots, or coordinates along the last axis and "
            "the storage that has as many dimensions."
        )
    coordinates = index.reshape(-1, len(shape)).T
    return np.where(coordinates.min(0) < 0, -1, np.ravel_multi_index(tuple(coordinates.clip(0)), shape))
