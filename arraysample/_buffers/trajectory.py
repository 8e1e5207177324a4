"""A replay buffer of steps in episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._arrays.frameworks import ArrayLike, Framework
from .._checks.arguments import Integer
from .._checks.inputs import host_integers
from .._devices.backend import Device
from .._samplers.results import Draw
from .._schema.first_item import Choices
from .._state.container import PathLike
from .._state.stream import Seed
from .buffer import Buffer
from .step_store import StepStore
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
        autoreset: How an episode ends without `final=`, which by default is an error: "next_step" if the row
            after `done` holds the final observation; "same_step" if no final observation is stored, and that
            row begins the next episode.
        dtypes: The dtype to store a field in, by its name at any depth; by default that of the first item.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the batch ("batch"), or the
            largest among all drawable slots ("buffer").
        batch_first: Give windows and masks as contiguous `[B, T, ...]`.
        fill: What an offset beyond the episode gives: its first or last row ("edge"), or zeros ("zero").
            With "skip", a step whose window would reach there is never drawn.
        future_fields: The top-level fields that come again in `batch.future`, at one row drawn uniformly
            among the later ones of the episode, for hindsight relabelling.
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

    >>> buffer = TrajectoryBuffer(100, windows={"obs": range(-1, 1)}, next_fields=["obs"])
    >>> buffer.add({"obs": [7]}, done=[True], final={"obs": [8]})
    >>> batch = buffer.sample(1)
    >>> batch.data["obs"].T, batch.masks["obs"].T, batch.next["obs"].T
    (array([[7, 7]]), array([[False,  True]]), array([[7, 8]]))
    """

    __slots__ = ()
    _KIND, _STORE = "TrajectoryBuffer", StepStore

    def __init__(
        self,
        capacity: Integer,
        num_envs: Integer = 1,
        windows: Mapping[Any, Iterable[Integer]] | None = None,
        period: Integer = 1,
        n_step: Integer = 1,
        next_fields: Iterable[Any] = (),
        autoreset: str | None = None,
        dtypes: Mapping[Any, Any] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        batch_first: bool = False,
        fill: str = "edge",
        future_fields: Iterable[Any] = (),
        prioritized: bool = True,
        ragged: Iterable[Any] = (),
        compress: Iterable[Any] = (),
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
        choices = Choices(dtypes, ragged, compress)
        self._open(settings | checked.to_json(), choices, seed, device, framework, storage_device, folder)

    def add(
        self,
        step: Any,
        done: ArrayLike,
        env_ids: ArrayLike = None,
        final: Mapping[Any, Any] | None = None,
        *,
        priorities: ArrayLike = None,
    ) -> None:
        """Store one step of each environment.

        Args:
            step: A structure whose every field has a leading axis of environments.
            done: For each environment, whether this step ended its episode: terminated or truncated.
            env_ids: The distinct environments that stepped, in the order of the leading axis; by default all.
                The others stand still.
            final: Top-level fields as they are after the step, such as `{"obs": next_obs}`, with the step's
                leading axis. Where `done` is true, they are stored at once as the final-observation row, and
                the next step begins an episode. Elsewhere the next step must equal them.
            priorities: One for each environment, or one for all, with which the steps enter once they can be
                drawn; by default `max_priority` as it is then.

        Raises:
            ValueError: An episode ends without `final` or `autoreset`; or a step is not the `final` before
                it, as after a reset that `end_episodes` was not told of.
        """
        self._append((step, done, env_ids, final), (), priorities)

    def extend(
        self,
        steps: Any,
        done: ArrayLike,
        env_ids: ArrayLike = None,
        final: Mapping[Any, Any] | None = None,
        *,
        priorities: ArrayLike = None,
    ) -> None:
        """Store T steps of each environment, exactly as T calls of `add` would.

        Args:
            steps: A structure whose every field has the leading axes `[T, environments]`.
            done: `[T, environments]` flags, as in `add`.
            env_ids: As in `add`.
            final: As in `add`, with the leading axes `[T, environments]`.
            priorities: As in `add`, with the axes `[T, environments]`.

        Raises:
            ValueError: As in `add`; or the steps would go round one environment's ring, though the buffer as
                a whole has room for them.
        """
        self._append((steps, done, env_ids, final), (None,), priorities)

    def end_episodes(self, env_ids: ArrayLike = None) -> None:
        """Cut the open episodes, so that the next step begins a new one: for environments that were reset.

        An episode ends on the `final` of its last step, as if that had been truncated. If it had none, its
        last row becomes its final observation, or with `autoreset="same_step"` its last step.

        Args:
            env_ids: Distinct environments; by default all.
        """
        self._before_change()
        self._backend.kernels.load("end_episodes")
        envs = None if env_ids is None else host_integers(env_ids, "env_ids")
        with self._backend.lock:
            self._state.end_episodes(self._state.chosen_envs(envs))

    def write(
        self, draw_or_indices: Draw | ArrayLike, values: Mapping[Any, Any], *, windows: bool = False
    ) -> None:
        """Replace some top-level fields of stored items, keeping their priorities and stamps.

        Among duplicates the last wins.

        Args:
            draw_or_indices: What `sample` returned, of which slots that were rewritten since are skipped;
                or written slots, of any shape.
            values: New values by field name, with the indices' shape as their leading axes. They are checked
                as in `add`.
            windows: By default each step's own row is written. With True, which needs a batch, a field has
                the shape of its window and is written where the mask is true. Where windows overlap, the
                later entry of the batch wins.
        """
        self._write(draw_or_indices, values, windows)
