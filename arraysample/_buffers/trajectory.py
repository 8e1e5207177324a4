"""A replay buffer of steps in episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from .._arrays.frameworks import ArrayLike, Framework
from .._checks.arguments import Integer, Size, shape_of
from .._checks.inputs import check_indices, host_integers
from .._devices.backend import Backend, Device, Raw
from .._devices.fields import Leading
from .._samplers.results import Batch
from .._state.container import PathLike
from .._state.stream import Seed
from .buffer import Buffer, empty_batch, empty_error, named_values, shaped
from .gather import WindowGather
from .ring import Memory
from .step_ring import StepRing
from .windows import Windows


class TrajectoryBuffer(Buffer):
    """Steps from several environments, each stored once and drawn with the steps around it.

    Each environment has a ring of its own, and slot = `row * num_envs + env`. A row holds the observation
    before its action. Priorities are as in `ReplayBuffer`.

    Args:
        capacity: The number of rows over all environments, rounded up to a multiple of `num_envs`.
        num_envs: The number of environments.
        windows: For some top-level fields, offsets from the drawn step, such as `{"obs": range(-3, 1)}`. Such
            a field comes as `[T, B, ...]`, with a mask of the real steps in `batch.masks`.
        period: Only every `period`-th step of an episode is drawn.
        n_step: How many transitions on `batch.next` lies, unless the episode ends first.
        next_fields: The top-level fields that come again in `batch.next`.
        autoreset: "next_step" if the row after `done` holds the final observation, or `final=` gives it;
            "same_step" if no final observation is stored, and that row begins the next episode.
        dtypes: The dtype to store a field in, by its name at any depth; by default that of the first item.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the batch ("batch"), or the
            largest among all drawable slots ("buffer").
        batch_first: Give windows and masks as contiguous `[B, T, ...]`.
        fill: What an offset beyond the episode gives: its first or last row ("edge"), or zeros ("zero").
        future_fields: The top-level fields that come again in `batch.future`, at one row drawn uniformly
            among the later ones of the episode, for hindsight relabelling.
        prioritized: False gives plain replay: independent uniform draws, weights of 1, and no priorities.
        folder: An absent or empty folder to keep the buffer in, as files that processes share; by default
            it lives in memory.
        storage_device: "cpu" keeps items and priorities on the host, so that `device` only says where batches
            go; by default they are on `device`.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.

    >>> buffer = TrajectoryBuffer(100, windows={"obs": range(-1, 1)}, next_fields=["obs"])
    >>> buffer.add({"obs": [7]}, done=[True], final={"obs": [8]})
    >>> batch = buffer.sample(1)
    >>> batch.data["obs"].T, batch.masks["obs"].T, batch.next["obs"].T
    (array([[7, 7]]), array([[False,  True]]), array([[7, 8]]))
    """

    __slots__ = ()
    _KIND, _HAS_GAPS = "TrajectoryBuffer", True

    def __init__(
        self,
        capacity: Integer,
        num_envs: Integer = 1,
        windows: Mapping[Any, Iterable[Integer]] | None = None,
        period: Integer = 1,
        n_step: Integer = 1,
        next_fields: Iterable[Any] = (),
        autoreset: str = "next_step",
        dtypes: Mapping[Any, Any] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        batch_first: bool = False,
        fill: str = "edge",
        future_fields: Iterable[Any] = (),
        prioritized: bool = True,
        folder: PathLike | None = None,
        storage_device: Device = None,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        checked = Windows(
            capacity,
            num_envs,
            windows,
            period,
            n_step,
            next_fields,
            autoreset,
            batch_first,
            fill,
            future_fields,
        )
        settings = {
            "capacity": checked.capacity,
            "alpha": alpha,
            "eps": eps,
            "normalize": normalize,
            "prioritized": prioritized,
        }
        self._open(settings | checked.to_json(), dtypes, seed, device, framework, storage_device, folder)

    @staticmethod
    def _new_ring(backend: Backend, state: Mapping[str, Any], dtypes: Any, home: Memory) -> StepRing:
        return StepRing(backend, Windows.from_json(state), dtypes, home)

    def _chosen(self, env_ids: ArrayLike, ring: StepRing) -> Raw:
        """Return the environments as the kernels take them. Either device checks them on the host."""
        envs = host_integers(env_ids, "env_ids")
        if envs.ndim != 1:
            raise ValueError(f"env_ids has shape {envs.shape}; pass a 1-D list of environments.")
        listed = envs.tolist()
        if listed and not 0 <= min(listed) <= max(listed) < ring.envs:
            check_indices(envs, "env_ids", ring.envs)
        if len(set(listed)) < len(listed):
            raise ValueError(f"env_ids lists {np.bincount(envs).argmax()} twice; they must be distinct.")
        return self._backend.put(np.array(listed, np.int64))

    def _store(self, steps: Any, done: ArrayLike, env_ids: ArrayLike, final: Any, time: Leading) -> None:
        self._before_change()
        backend = self._backend
        while True:
            seen = self._state.ring
            envs = seen.every_env if env_ids is None else self._chosen(env_ids, seen)
            leading = (*time, len(envs))
            layout = seen.layout or self._layout() or seen.layout_for(steps, leading)
            leaves, intake = (*layout.structure.leaves(steps, "step"), done), layout.intake
            new, finals = intake.quick(leaves, leading) or intake.take(leaves, leading), None
            if final is not None:
                seen.windows.need_final_rows("final")
                intake, parts = layout.part(named_values(final, "final"), "final")
                if not parts:
                    raise ValueError('final is empty; pass the final observations: {"obs": next_obs}.')
                leading = (new[2] // len(envs) if len(envs) else None, len(envs)) if time else leading
                finals = intake.quick(parts, leading) or intake.take(parts, leading)
            with backend.lock:
                policy, _, ring = self._state
                if ring is seen and ring.layout is layout:
                    return ring.append_steps(policy, new, finals, envs)
                if ring is seen and not ring.settle():
                    return ring.append_first(
                        layout, new[2], partial(ring.append_steps, policy, new, finals, envs)
                    )
            # Another thread or process has added the first step, or loaded a state.

    def add(
        self, step: Any, done: ArrayLike, env_ids: ArrayLike = None, final: Mapping[Any, Any] | None = None
    ) -> None:
        """Store one step of each environment.

        Args:
            step: A structure whose every field has a leading axis of environments.
            done: For each environment, whether this step ended its episode: terminated or truncated.
            env_ids: The distinct environments that stepped, in the order of the leading axis; by default all.
                The others stand still.
            final: Top-level fields as they are after the step, such as `{"obs": next_obs}`, with the step's
                leading axis. Where `done` is true, the final-observation row is stored at once: the step with
                these fields replaced. The next step then begins an episode.
        """
        self._store(step, done, env_ids, final, ())

    def extend(
        self, steps: Any, done: ArrayLike, env_ids: ArrayLike = None, final: Mapping[Any, Any] | None = None
    ) -> None:
        """Store T steps of each environment, exactly as T calls of `add` would.

        Args:
            steps: A structure whose every field has the leading axes `[T, environments]`.
            done: `[T, environments]` flags, as in `add`.
            env_ids: As in `add`.
            final: As in `add`, with the leading axes `[T, environments]`.
        """
        self._store(steps, done, env_ids, final, (None,))

    def end_episodes(self, env_ids: ArrayLike = None) -> None:
        """Cut the open episodes, so that the next step begins a new one: for environments that were reset.

        With `autoreset="next_step"` an episode's last row becomes its final observation, as if the step
        before had been truncated. With `"same_step"` it becomes its last step.

        Args:
            env_ids: Distinct environments; by default all.
        """
        self._before_change()
        self._backend.kernels.load("end_episodes")
        while True:
            seen = self._state.ring
            envs = seen.every_env if env_ids is None else self._chosen(env_ids, seen)
            with self._backend.lock:
                policy, _, ring = self._state
                if ring is seen:
                    return ring.end_episodes(policy, envs)

    def sample(self, size: Size, beta: float = 0.4, stratified: bool | None = None) -> Batch:
        """Draw among the steps whose windows are complete, with `masks`, `steps`, `next` and `future`.

        Args:
            size: How many to draw, or a shape.
            beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully.
            stratified: Draw once from each of `size` equal slices of the total. The batch is then in slot
                order. By default True if the buffer is prioritized, and otherwise False.

        Raises:
            ValueError: Nothing can be drawn yet.
        """
        with self._backend.lock:
            policy, stream, ring = self._state
            layout = ring.layout or ring.settle()
            if layout is None and shape_of(size)[1]:
                raise empty_error()
            shape, indices, weights, stamps = policy.draw(stream, size, beta, stratified)
            draw = (indices, weights, stamps) if len(shape) == 1 else shaped(shape, indices, weights, stamps)
            if layout is None:
                return empty_batch(self._backend, shape, indices, weights, stamps)
            try:
                key = "windows", shape
                gather = layout.plans.get(key) or layout.plan(
                    key, partial(WindowGather, layout, ring.windows, shape)
                )
                key_word, counter = stream.words.tolist()
                batch = gather.run(
                    ring.rows, ring.marks, ring.written, key_word, counter - len(indices), indices, *draw
                )
            except Exception:  # The framework cannot hold a value, or memory is short.
                stream.advance(-len(indices))
                raise
            batch._origin = policy.origin
            return batch
