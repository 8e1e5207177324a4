"""A replay buffer of independent items."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._arrays.frameworks import ArrayLike, Framework
from .._checks.arguments import Integer
from .._devices.backend import Device
from .._samplers.results import Draw
from .._schema.first_item import Choices
from .._state.container import PathLike
from .._state.stream import Seed
from .buffer import Buffer
from .store import Store


class ReplayBuffer(Buffer):
    """A ring of items, filled from slot 0 and drawn by priority or uniformly.

    An item is an array, a number, text or a nested structure of them. The first fixes keys, shapes and
    dtypes. A slot is drawn in proportion to its mass, `(priority + eps) ** alpha`.

    Args:
        capacity: The number of items that it holds before it writes over the oldest.
        dtypes: The dtype to store a field in, by its name at any depth; by default that of the first item.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the batch ("batch"), or the
            largest among all drawable slots ("buffer").
        prioritized: False gives plain replay: independent uniform draws, weights of 1, and no priorities.
        ragged: Fields, by their names at any depth, whose first axis varies. They come back as `Padded`.
        compress: Fields, by their names at any depth, to store compressed with LZ4. It needs the lz4 package.
        folder: An absent or empty folder to keep the buffer in, as files that processes share; by default
            it lives in memory.
        storage_device: "cpu" keeps items and priorities on the host, so that `device` only says where batches
            go; by default they are on `device`.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.

    >>> buffer = ReplayBuffer(1000, dtypes={"reward": np.float32}, seed=0)
    >>> buffer.add({"obs": [0.5, 1.5], "reward": 1})
    >>> batch = buffer.sample(2)
    >>> batch.data["reward"]
    array([1., 1.], dtype=float32)
    >>> buffer.update(batch, [0.3, 0.3])
    """

    __slots__ = ()
    _KIND, _STORE = "ReplayBuffer", Store

    def __init__(
        self,
        capacity: Integer,
        dtypes: Mapping[Any, Any] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        prioritized: bool = True,
        ragged: Iterable[Any] = (),
        compress: Iterable[Any] = (),
        folder: PathLike | None = None,
        storage_device: Device = None,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        settings = {
            "capacity": capacity,
            "alpha": alpha,
            "eps": eps,
            "normalize": normalize,
            "prioritized": prioritized,
        }
        self._open(
            settings, Choices(dtypes, ragged, compress), seed, device, framework, storage_device, folder
        )

    def add(self, item: Any, priority: ArrayLike = None) -> None:
        """Store one item, over the oldest if the ring is full.

        Args:
            item: An array, a number or a nested structure of them, like the first item.
            priority: One non-negative number; by default `max_priority`.
        """
        self._append(item, (), priority)

    def extend(self, items: Any, priorities: ArrayLike = None) -> None:
        """Store a batch of items.

        Args:
            items: One structure whose every field has a leading batch axis.
            priorities: One for each item, or one for all; by default `max_priority`.
        """
        self._append(items, (None,), priorities)

    def write(self, draw_or_indices: Draw | ArrayLike, values: Mapping[Any, Any]) -> None:
        """Replace some top-level fields of stored items, keeping their priorities and stamps.

        Among duplicates the last wins.

        Args:
            draw_or_indices: What `sample` returned, of which slots that were rewritten since are skipped;
                or written slots, of any shape.
            values: New values by field name, with the indices' shape as their leading axes. They are checked
                as in `add`.
        """
        self._write(draw_or_indices, values, False)
