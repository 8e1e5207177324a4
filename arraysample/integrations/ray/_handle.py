"""Replay spread over the nodes of a Ray cluster."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..._arrays.frameworks import ArrayLike, Framework, framework_name
from ..._checks.arguments import Integer, Size, real_number, shape_of
from ..._checks.inputs import PRIORITIES, check_indices, check_values, host_array, no_mass_error
from ..._checks.transforms import refuse_transforms
from ..._devices.backend import Backend, Device, open_backend, values_for
from ..._devices.cpu import CpuBackend
from ..._nesting.structure import key_from_json
from ..._samplers.origins import shared_stamps
from ..._samplers.policies import MOST_EXPONENT, no_priorities, strata_for
from ..._samplers.results import Batch, Draw
from ..._schema.conform import conform
from ..._schema.fields import pack_rows
from ..._schema.first_item import Choices, schema_for
from ..._schema.schema import Schema
from ..._state.container import PathLike
from ..._state.shard_folder import Saved, checked_timeout, saving
from ..._state.stateful import reopen
from ..._state.stream import Seed, Stream
from ._actors import Actors, Round, need_ray
from ._draws import Drawn, draw_items, hand_over_batch, split_by_count, split_by_mass
from ._routing import Partition, group
from ._shard import WEIGHED, new_store, schema_from, settings_of, text_of, to_wire

_HOST = CpuBackend(None)
_PER_PROCESS = ("_backend", "_drawing", "_fields", "_writing")


class ShardedReplayBuffer:
    """A `ReplayBuffer` of `capacity` items in all, held by `shards` actors on the running Ray cluster.

    This object is a handle: pass it to other actors, and each copy talks straight to the shards. Draws and
    importance weights are those of one big buffer. `save` and `load` take a folder that every node sees.

    Args:
        capacity: The number of items in all shards together.
        shards: The number of actors. They go to the cluster's nodes in turn, and keep items in host memory.
        dtypes: The dtype to store a field in, by its name at any depth; by default that of the first item.
        alpha: How much priorities count: 0 not at all, 1 in proportion.
        eps: Added to every priority, so that a priority of 0 can still be drawn.
        normalize: What the importance weights are divided by: the largest in the batch ("batch"), or the
            largest among all drawable slots ("buffer").
        prioritized: False gives plain replay: independent uniform draws, weights of 1, and no priorities.
        timeout: The seconds to wait for the shards in each round of calls, after which `TimeoutError` names
            one that is late; by default there is no limit. It is saved, and does not limit their start.
        device: Where `sample` puts a batch: "cpu", "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.
    """

    # For the pickles that do not say.
    _prioritized = True
    _origin: Any = None

    def __init__(
        self,
        capacity: Integer,
        shards: Integer,
        dtypes: Mapping[Any, DTypeLike] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        prioritized: bool = True,
        timeout: float | None = None,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        partition, timeout = Partition(capacity, shards), checked_timeout(timeout)
        given = {"alpha": alpha, "eps": eps, "normalize": normalize, "prioritized": prioritized}
        settings = settings_of(new_store(1, given | Choices(dtypes).to_json()))
        start = Saved(partition.capacity, 0, Stream.from_seed(seed), open_backend(device, framework), timeout)
        self._start("create", [(size, settings) for size in partition.sizes.tolist()], start)

    @classmethod
    def _from_files(cls, files: Sequence[Path], saved: Saved) -> ShardedReplayBuffer:
        buffer = object.__new__(cls)
        buffer._start("load", [(str(file),) for file in files], saved)
        return buffer

    def _start(self, method: str, arguments: Sequence[Sequence[object]], start: Saved) -> None:
        capacity, turn, stream, backend, timeout = start
        partition = Partition(capacity, len(arguments))
        self._actors = actors = Actors(partition.shards)
        try:
            shards = actors.call(method, dict(enumerate(arguments)))
            settings = shards[0]["settings"]
            layout = next((shard["schema"] for shard in shards if shard["schema"]), None)
            for number, (shard, size) in enumerate(zip(shards, partition.sizes, strict=True)):
                found = shard["capacity"], shard["settings"], shard["schema"] or layout
                if found != (size, settings, layout):
                    raise ValueError(f"The checkpoint is damaged: shard {number} is of another buffer.")
            actors.call_all("fix_fields", layout)
            if timeout is not None:
                actors.call_all("warm_up")
        except BaseException:
            actors.stop()
            raise
        actors.timeout, self._prioritized = timeout, settings["prioritized"]
        self._partition, self._turn, self._stream, self._layout = partition, turn, stream, layout
        self._dtypes = {key_from_json(key): name for key, name in settings["dtypes"]}
        # Each shard counts its own stamps, so the origin has the last of each.
        self._origin = *shards[0]["origin"][:2], tuple(shard["origin"][2] for shard in shards)
        self._by_buffer = settings["normalize"] == "buffer"
        self._bounds = PRIORITIES._replace(high=min(shard["highest"] for shard in shards))
        # The largest priority that this handle knows of, and the largest that it has told every shard.
        self._top: float = max(shard["top"] for shard in shards)
        self._told: float = min(shard["top"] for shard in shards)
        self._set_up_here(backend.device, framework_name(backend.framework), backend)

    def _set_up_here(self, device: str, framework: str | None, backend: Backend | None) -> None:
        self._device, self._framework, self._backend = device, framework, backend
        self._fields: Schema | None = None
        self._drawing, self._writing = threading.RLock(), threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _PER_PROCESS}
        with self._drawing:
            return {**state, "_stream": self._stream.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stream=Stream.from_state(state["_stream"]))
        self._stream.note_copy()
        # Copies that all began at one turn, as a task's do each time it runs, would fill one shard alone.
        self._turn = secrets.randbelow(self.capacity)
        self._set_up_here(self._device, self._framework, None)

    def _results_backend(self) -> Backend:
        """Opened late, so that an actor which only extends needs neither the GPU nor the framework."""
        if self._backend is None:
            self._backend = reopen({"device": self._device, "framework": self._framework})
        return self._backend

    def _known_fields(self) -> Schema | None:
        if self._fields is None and self._layout is not None:
            self._fields = schema_from(self._layout, 0)
        return self._fields

    def _need_priorities(self, what: str) -> None:
        if not self._prioritized:
            raise no_priorities(what)

    def _priorities(self, priorities: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        self._need_priorities("A priority")
        values = _HOST.floats(priorities, self._bounds)
        flat = values_for(_HOST, values, shape, "priorities").ravel()
        check_values(values, self._bounds)
        return flat

    def _groups(self, owners: np.ndarray, top: float) -> dict[int, np.ndarray]:
        """Return each shard's positions. A new largest priority goes to the other shards too."""
        return group(owners, range(self._partition.shards) if top > self._told else ())

    def _heard(self, top: float, replies: Sequence[float]) -> None:
        """Record a round that carried `top`. If threads race here, a shard is merely told twice."""
        self._told = max(self._told, top)
        self._top = max(self._top, top, *replies)

    def extend(self, items: Any, priorities: ArrayLike = None) -> None:
        """Store a batch of items, in one round of parallel calls.

        Args:
            items: One structure whose every field has a leading batch axis.
            priorities: One for each item, or one for all; by default the largest priority of all shards,
                which may lag by a call.
        """
        refuse_transforms()
        need_ray()
        if self._layout is None:
            self._layout = self._actors.call("fix_fields", {0: (None,)})[0] or self._layout
        known = self._known_fields()
        fields = known or schema_for("item", 0, items, (None,), Choices(self._dtypes), host_array)
        if not known:
            fields.check_held(self._framework or ("numpy" if self._device == "cpu" else "cupy"))
            fields.refuse_varying(
                "a buffer on Ray", 'Name a fixed size in dtypes=, such as "U16", or use a folder.'
            )
        # Only a process that has opened JAX knows whether it has x64.
        for_jax = self._backend is not None and self._framework == "jax"
        leaves, (count,) = conform(
            fields.fields, fields.structure.leaves(items, "item"), (None,), host_array, for_jax
        )
        rows = pack_rows(fields.fields, leaves, count, fields.width).reshape(count, fields.width)
        given = None if priorities is None else self._priorities(priorities, (count,))
        if count == 0:
            return
        if not self._deal(fields, (known and self._layout) or text_of(fields), rows, given):
            self.extend(items, priorities)

    def _deal(self, fields: Schema, layout: str, rows: np.ndarray, given: np.ndarray | None) -> bool:
        """Send packed rows to the shards, or return False if another handle has just fixed other fields."""
        with self._writing:
            top = self._top if given is None else max(self._top, float(given.max()))
            token, turn = secrets.randbits(62), (self._turn + len(rows)) % self.capacity
            common = token, top, layout
            arguments = {
                shard: (*common, to_wire(rows[own]), None if given is None else to_wire(given[own]))
                for shard, own in self._groups(self._partition.deal(self._turn, len(rows)), top).items()
            }

            def deliver(call: Callable[[str, Round], list[float]]) -> bool:
                if self._layout is None:  # Shard 0 decides between actors that send first items at once.
                    (self._layout,) = self._actors.call("fix_fields", {0: (layout,)})
                if self._layout != layout:
                    return False
                self._fields, self._turn = fields, turn
                self._heard(top, call("extend", arguments))
                return True

            return self._actors.write(deliver)

    def _weigh(self) -> tuple[Sequence[float], Sequence[float]]:
        """Return every shard's total mass and least positive mass."""
        top, layout = self._top, self._layout
        # Arguments make the round a third slower, and nearly always there is no news to send.
        news = (top, layout is None) if top > self._told or layout is None else ()
        replies = self._actors.call_all("weigh", *news)
        tops, totals, least = zip(*map(WEIGHED.unpack_from, replies), strict=True)
        self._heard(top, tops)
        self._layout = self._layout or max(replies, key=len)[WEIGHED.size :].decode() or None
        return totals, least

    def _draw(self, count: int, strata: int, beta: float) -> Drawn | None:
        """Return None if a shard lost all its mass between the two rounds."""
        totals, least = self._weigh()
        owners = points = np.empty(0, np.int64)
        if count and not any(totals):
            raise no_mass_error()
        if count and self._prioritized:
            owners, points = split_by_mass(self._stream, count, strata, np.array(totals))
        elif count:
            owners, points = split_by_count(self._stream, count, np.array(totals))
        floor = least if self._by_buffer else None
        return draw_items(self._actors, self._partition, owners, points, totals, floor, beta)

    def sample(self, size: Size, beta: float = 0.4, stratified: bool | None = None) -> Batch:
        """Draw items with their importance weights, in two rounds of parallel calls.

        Args:
            size: How many to draw, or a shape.
            beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully.
            stratified: By default a prioritized buffer draws once from each of `size[-1]` equal slices of the
                total, in random order. True leaves them in slot order, and False makes the draws independent.

        Raises:
            ValueError: Nothing can be drawn yet.
        """
        need_ray()
        shape, count, width = shape_of(size)
        beta = real_number(beta, "beta", MOST_EXPONENT) * self._prioritized  # At 0 every weight is 1.
        strata = strata_for(self._prioritized, width, stratified)
        backend, drawn = self._results_backend(), None
        with self._drawing:
            while drawn is None:
                drawn = self._draw(count, strata, beta)
            batch = hand_over_batch(backend, self._known_fields(), drawn, shape)
            self._stream.advance(count)
            batch._origin = self._origin
            return batch

    def update(self, draw: Draw | ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of drawn items, in one round, skipping those that were overwritten since.

        Args:
            draw: What `sample` returned. Plain indices of any shape serve too, but have no check for
                overwritten items.
            priorities: Non-negative numbers, such as `abs(td_error)`: one for each index, or one for all.
        """
        refuse_transforms()
        self._need_priorities("update")
        indices = _HOST.indices(draw.indices if isinstance(draw, Draw) else draw, "indices", self.capacity)
        stamps = _HOST.stamps(draw.stamps) if isinstance(draw, Draw) else None
        if stamps is not None and stamps.shape != indices.shape:
            raise ValueError(f"draw.stamps has shape {stamps.shape} but draw.indices has {indices.shape}.")
        check_indices(indices, "indices", self.capacity)
        if self._origin and (origin := getattr(draw, "_origin", None)) and origin != self._origin:
            stamps = shared_stamps(_HOST, self._origin, origin, stamps, self._partition.owners(indices))
        values = self._priorities(priorities, indices.shape)
        owners = self._partition.owners(indices.ravel())
        slots = indices.ravel() - self._partition.starts[owners]
        top = self._top
        arguments = {
            shard: (
                top,
                to_wire(slots[own]),
                None if stamps is None else to_wire(stamps.ravel()[own]),
                to_wire(values[own]),
            )
            for shard, own in self._groups(owners, top).items()
        }
        self._actors.write(lambda call: self._heard(top, call("update", arguments)))

    def __len__(self) -> int:
        return sum(self._actors.call_all("length"))

    @property
    def capacity(self) -> int:
        """The number of slots in all shards together."""
        return self._partition.capacity

    def reseed(self, seed: Seed) -> None:
        """Restart this handle's random stream. A copy of a seeded handle repeats the original's until then.

        Args:
            seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.
        """
        stream = Stream.from_seed(seed)
        with self._drawing:
            self._stream = stream

    def to(self, device: Device) -> ShardedReplayBuffer:
        """Return a handle on the same shards that continues the same random stream.

        Args:
            device: Where it puts its batches: "cpu", "cuda", "cuda:N" or a `torch.device`.
        """
        moved = object.__new__(type(self))
        moved.__setstate__({**self.__getstate__(), "_device": device})
        moved._stream = Stream.from_state(self._stream.state())
        moved._device, moved._turn = moved._results_backend().device, self._turn
        return moved

    def _save_folder(self, path: PathLike) -> None:
        need_ray()
        with self._writing, self._drawing:
            state = {
                "capacity": self.capacity,
                "shards": self._partition.shards,
                "turn": self._turn,
                "timeout": self._actors.timeout,
                "device": self._device,
                "framework": self._framework,
                **self._stream.state(),
            }
            with saving(path, state) as files:
                self._actors.call("save", {shard: (str(file),) for shard, file in enumerate(files)})

    def __repr__(self) -> str:
        policy = "" if self._prioritized else "prioritized=False, "
        return (
            f"{type(self).__name__}(capacity={self.capacity}, shards={self._partition.shards}, "
            f"{policy}device={self._device!r}, framework={self._framework!r})"
        )
