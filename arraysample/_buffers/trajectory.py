"""A prioritized replay buffer of steps in episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._arrays.frameworks import ArrayLike, Framework
from .._checks.arguments import Size, shape_of
from .._devices.backend import Device, Raw
from .._devices.fields import DONE
from .._samplers.results import Batch
from .._state.stateful import State, stored_array
from .._state.stream import Seed
from ..kernels.shared.trajectory import FAR, FINAL
from .buffer import Buffer
from .storage import Storage
from .windows import WindowGather, Windows


class TrajectoryBuffer(Buffer):
    """Steps from `num_envs` environments, each stored once and drawn with the steps around it.

    `windows` maps a top-level field to offsets from the drawn step; that field comes as `[T, B, ...]`,
    and an offset beyond the episode repeats its end. `next_fields` come again in `batch.next`, up to
    `n_step` transitions on. Only every `period`-th step of an episode is drawn. With
    `autoreset="next_step"` the row after `done` holds the final observation; with `"same_step"` it begins
    the next episode. `capacity` counts steps over all environments. The rest is as in `ReplayBuffer`.

    >>> buffer = TrajectoryBuffer(100, windows={"obs": range(-1, 1)}, next_fields=["obs"])
    >>> buffer.add({"obs": [7]}, done=[True])
    >>> buffer.add({"obs": [8]}, done=[False])
    >>> batch = buffer.sample(1)
    >>> batch.data["obs"].T, batch.masks["obs"].T, batch.next["obs"].T
    (array([[7, 7]]), array([[False,  True]]), array([[7, 8]]))
    """

    __slots__ = ("_marks", "_windows")
    _KIND, _ITEM = "TrajectoryBuffer", "step"

    def __init__(
        self,
        capacity: int,
        num_envs: int = 1,
        windows: Mapping[Any, Iterable[int]] | None = None,
        period: int = 1,
        n_step: int = 1,
        next_fields: Iterable[Any] = (),
        autoreset: str = "next_step",
        dtypes: Mapping[Any, Any] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        self._windows = Windows(capacity, num_envs, windows, period, n_step, next_fields, autoreset)
        self._start_empty(dtypes)
        self._open(self._windows.capacity, alpha, eps, normalize, device, framework, seed)
        self._marks = self._backend.allocate((self.capacity, 2), np.int64)

    def _snapshot(self) -> State:
        state = super()._snapshot()
        marks = self._marks[: state["filled"]]
        return {**state, **self._windows.to_json(), "positions": marks[:, 0], "following": marks[:, 1]}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._windows = windows = Windows.from_json(state)
        if any(state[key] % windows.num_envs for key in ("capacity", "cursor", "filled")):
            raise ValueError("its ring does not hold whole rows of environments")
        super()._restore(state)
        if self._storage is not None:
            windows.check_names(self._storage)
        self._marks = self._backend.allocate((self.capacity, 2), np.int64)
        for word, (key, least) in enumerate((("positions", 0), ("following", FINAL))):
            values = stored_array(state, key, np.int64, (state["filled"],))[:]
            if values.min(initial=least) < least or values.max(initial=0) > FAR:
                raise ValueError(f'"{key}" is out of range')
            self._backend.assign(self._marks[: len(values), word], values)

    def _new_storage(self, item: Any, batched: bool, count: int | None) -> Storage:
        storage = super()._new_storage(item, batched, count)
        self._windows.check_names(storage)
        return storage

    def _append(self, storage: Storage, new_rows: Raw, done: Raw) -> None:
        backend, nodes = self._backend, self._nodes
        if len(done) != self._windows.num_envs:
            raise ValueError("The buffer was loaded with another num_envs during this call.")
        flags = backend.pack([DONE], [done], len(done), 1)
        backend.kernels.append_steps(
            nodes.values, nodes.meta, self._stamps, storage.rows, new_rows, self._marks, self._windows.rules,
            flags, self._alpha, self._eps,
        )  # fmt: skip

    def add(self, step: Any, done: ArrayLike) -> None:
        """Store one step of every environment. `done` is terminated or truncated.

        Every field of `step`, and `done`, has a leading axis of `num_envs`.
        """
        envs = self._windows.num_envs
        flags = self._backend.data(done, "done")
        if flags.shape not in ((envs,), (envs, 1)):
            raise ValueError(
                f"done has shape {flags.shape}; pass one flag for each environment, shape ({envs},)."
            )
        self._store(step, True, envs, flags if flags.ndim == 1 else flags[:, 0])

    def _plan_windows(self, storage: Storage, shape: tuple[int, ...]) -> WindowGather:
        return WindowGather(self._backend, storage, self._windows, shape)

    def sample(self, size: Size, beta: float = 0.4, stratified: bool = True) -> Batch:
        """Draw among the steps whose windows are complete. The batch has `masks`, `steps` and `next`."""
        with self._backend.lock:
            self._need_items(shape_of(size)[1])
            shape, indices, weights, stamps = self._draw(size, beta, stratified)
            rest = (
                (None,)
                if self._storage is None
                else self._plan(self._plan_windows, shape).run(self._marks, indices)
            )
            self._stream.counter += len(indices)
            return Batch(*self._export_draw(shape, indices, weights, stamps), *rest)
