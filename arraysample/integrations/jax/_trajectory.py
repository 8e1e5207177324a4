"""`TrajectoryBuffer` as a pytree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._buffers import trajectory
from ..._buffers.staging import step_fields
from ..._buffers.window_gather import Probes
from ..._buffers.windows import Windows
from ..._checks.arguments import Integer
from ..._checks.slots import ending_error
from ..._samplers.results import Batch
from ..._schema.fields import Leading
from ...kernels.shared.trajectory import HAD_PRIORITIES
from ._buffer import SLOTS, Buffer
from ._calls import Call
from ._inputs import as_pairs
from ._program import Array, Table
from ._pytree import Device


class TrajectoryBuffer(Buffer):
    """Steps from several environments, each stored once and drawn with its neighbours, as a pytree.

    Each environment has a ring of its own, and slot = `row * num_envs + env`. A row holds the observation
    before its action.

    Args:
        capacity: The number of rows over all environments, rounded up to a multiple of `num_envs`.
        example_step: One step of one environment, as `example_item` is for `ReplayBuffer`.
        num_envs: The number of environments.
        windows: For some top-level fields, offsets from the drawn step, such as `{"obs": range(-3, 1)}`. Such
            a field comes as `[T, B, ...]`, with a mask of the real steps in `batch.masks`.
        period: Only every `period`-th step of an episode is drawn.
        n_step: How many transitions on `batch.next` lies, unless the episode ends first.
        next_fields: The top-level fields that come again in `batch.next`.
        autoreset: How an episode ends without `final=`: "next_step" if the row after `done` holds the final
            observation; "same_step" if none is stored, and that row begins the next episode.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the "batch" or the "buffer".
        batch_first: Give windows and masks as `[B, T, ...]`.
        fill: What an offset beyond the episode gives: its first or last row ("edge"), or zeros ("zero").
            With "skip", a step whose window would reach there is never drawn.
        future_fields: The top-level fields that come again in `batch.future`, at one row drawn uniformly
            among the later ones of the episode.
        prioritized: False gives plain replay: independent uniform draws, weights of 1, and no priorities.
        device: "cpu", "cuda", "cuda:N" or a `jax.Device`; by default JAX's own.

    >>> import jax
    >>> buffer = TrajectoryBuffer(100, {"obs": 0}, windows={"obs": range(-1, 1)}, next_fields=["obs"])
    >>> buffer = buffer.add({"obs": [7]}, done=[True], final={"obs": [8]})
    >>> batch = buffer.sample(jax.random.key(0), 1)
    >>> batch.data["obs"].T.tolist(), batch.masks["obs"].T.tolist(), batch.next["obs"].T.tolist()
    ([[7, 7]], [[False, True]], [[7, 8]])
    """

    __slots__ = ()
    _ORDINARY = trajectory.TrajectoryBuffer

    def __init__(
        self,
        capacity: Integer,
        example_step: Any,
        num_envs: Integer = 1,
        windows: Mapping[Any, Iterable[Integer]] | None = None,
        period: Integer = 1,
        n_step: Integer = 1,
        next_fields: Iterable[Any] = (),
        autoreset: str | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        batch_first: bool = False,
        fill: str = "edge",
        future_fields: Iterable[Any] = (),
        prioritized: bool = True,
        device: Device = None,
    ) -> None:
        options = autoreset, batch_first, fill, future_fields
        checked = Windows(capacity, num_envs, windows, period, n_step, next_fields, *options)
        settings = {"capacity": checked.capacity, "alpha": alpha, "eps": eps, "normalize": normalize}
        self._open({**settings, "prioritized": prioritized, **checked.to_json()}, example_step, device)

    def _append(
        self, steps: Any, done: ArrayLike, final: Any, leading: Leading, priorities: ArrayLike
    ) -> TrajectoryBuffer:
        plan = self._plan
        if final is None and plan.windows.autoreset is None:  # Whether `done` is ever true is not known yet.
            raise ending_error("An episode may end")
        names, after = plan.windows.read_final(plan.schema, final)
        leaves = *plan.schema.structure.leaves(steps, "step"), *after, done
        fields = step_fields(plan.schema, names)
        call, axes, (ring, *new) = self._stage(fields, leaves, (*leading, plan.envs))
        rules = plan.windows.rules.tolist()
        rules[HAD_PRIORITIES] = int(plan.prioritized)
        episodes = Table(tuple(rules)), *call.leaves("marks", "waiting", "finals")
        envs, given = as_pairs(np.arange(plan.envs, dtype=np.int64)), self._new_priorities(priorities, axes)
        call.run("append_steps", call.leaves(*SLOTS), ring, episodes, envs, *new, math.prod(axes), given)
        return self._with(**call.changed())

    def add(
        self,
        step: Any,
        done: ArrayLike,
        *,
        final: Mapping[Any, Any] | None = None,
        priorities: ArrayLike = None,
    ) -> TrajectoryBuffer:
        """Return the buffer with one more step of each environment.

        Args:
            step: A structure like `example_step`, whose every field has a leading axis of environments.
            done: For each environment, whether this step ended its episode: terminated or truncated.
            final: Top-level fields as they are after the step and before any reset, such as
                `{"obs": next_obs}`. Where `done` is true they are stored as the final-observation row;
                elsewhere the next step must equal them. It is required unless `autoreset` was given.
            priorities: One for each environment, or one for all, with which the steps enter once they can be
                drawn; by default the largest so far.
        """
        return self._append(step, done, final, (), priorities)

    def extend(
        self,
        steps: Any,
        done: ArrayLike,
        *,
        final: Mapping[Any, Any] | None = None,
        priorities: ArrayLike = None,
    ) -> TrajectoryBuffer:
        """Return the buffer with T more steps of each environment, exactly as T calls of `add` would.

        Args:
            steps: A structure whose every field has the leading axes `[T, environments]`, as from `scan`.
            done: `[T, environments]` flags, as in `add`.
            final: As in `add`, with the leading axes `[T, environments]`.
            priorities: As in `add`, with the axes `[T, environments]`.
        """
        return self._append(steps, done, final, (None,), priorities)

    def _batch(self, call: Call, key: Any, shape: tuple[int, ...], draw: Sequence[Array]) -> Batch:
        windows = self._plan.windows
        probes = Probes(self._plan.schema, windows, shape)
        slots, steps = call.empty(probes.slot_count, np.int64), call.empty(math.prod(shape), np.int64)
        flags = call.empty(max(probes.mask_bytes, 1), np.uint8)
        tables = *call.leaves("marks", "written"), as_pairs(windows.rules), as_pairs(probes.words)
        call.run("keyed_windows", *tables, key, draw[0], flags, steps, slots)
        (*drawn, real), leaves = self._gather(call, slots, probes.parts, *draw, steps, flags)
        masks = (real[at : at + math.prod(own)].reshape(own) != 0 for own, at in probes.masks.values())
        return probes.batch(itertools.chain((array.reshape(shape) for array in drawn), masks, leaves))
