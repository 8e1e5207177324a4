"""Prioritized replay spread over the nodes of a Ray cluster."""

from __future__ import annotations

import importlib
import secrets
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._arrays.dtypes import as_dtype
from ..._arrays.frameworks import NAMES, ArrayLike, Framework, framework_name
from ..._arrays.host import check_holds
from ..._buffers.layout import Layout
from ..._buffers.replay import ReplayBuffer
from ..._checks.arguments import Size, real_number, shape_of
from ..._checks.inputs import PRIORITIES, check_indices, check_values, no_mass_error
from ..._devices.backend import Backend, Device, open_backend, values_for
from ..._devices.cpu import CpuBackend
from ..._devices.fields import pack_on_host
from ..._nesting.structure import key_from_json
from ..._samplers.policies import MOST_EXPONENT
from ..._samplers.results import Batch, Draw
from ..._state.container import PathLike
from ..._state.shard_folder import saving
from ..._state.stream import Seed, Stream
from ._actors import Actors, need_ray
from ._draws import draw_items, hand_over_batch, random_fractions
from ._routing import Partition, group
from ._shard import WEIGHED, layout_from, settings_of, text_of, to_wire

_HOST = CpuBackend(None)
_PER_PROCESS = ("_backend", "_drawing", "_fields", "_writing")


class ShardedReplayBuffer:
    """A `ReplayBuffer` of `capacity` items in all, held by `shards` actors on the running Ray cluster.

    This object is a handle: pass it to other actors, and each copy talks straight to the shards. Draws and
    importance weights are those of one big buffer. The shards keep their items in host memory; `device`
    and `framework` say where `sample` puts a batch. `save` and `load` take a folder that every node sees.
    """

    def __init__(
        self,
        capacity: int,
        shards: int,
        dtypes: Mapping[Any, Any] | None = None,
        alpha: float = 0.6,
        eps: float = 1e-6,
        normalize: str = "batch",
        *,
        device: Device = "cpu",
        framework: Framework = None,
        seed: Seed = None,
    ) -> None:
        partition = Partition(capacity, shards)
        settings = settings_of(ReplayBuffer(1, dtypes, alpha, eps, normalize))
        arguments = [(size, settings) for size in partition.sizes.tolist()]
        self._start(
            "create", arguments, partition, 0, Stream.from_seed(seed), open_backend(device, framework)
        )

    @classmethod
    def _from_files(
        cls, files: Sequence[Path], capacity: int, turn: int, stream: Stream, backend: Backend
    ) -> ShardedReplayBuffer:
        buffer, partition = object.__new__(cls), Partition(capacity, len(files))
        buffer._start("load", [(str(file),) for file in files], partition, turn, stream, backend)
        return buffer

    def _start(
        self,
        method: str,
        arguments: Sequence[Sequence[Any]],
        partition: Partition,
        turn: int,
        stream: Stream,
        backend: Backend,
    ) -> None:
        self._actors = actors = Actors(partition.shards)
        try:
            shards = actors.call(method, dict(enumerate(arguments)))
            settings = shards[0]["settings"]
            layout = next((shard["layout"] for shard in shards if shard["layout"]), None)
            for number, (shard, size) in enumerate(zip(shards, partition.sizes, strict=True)):
                if (shard["capacity"], shard["settings"], shard["layout"] or layout) != (
                    size,
                    settings,
                    layout,
                ):
                    raise ValueError(f"The checkpoint is damaged: shard {number} is of another buffer.")
            actors.call_all("fix_fields", layout)
        except BaseException:
            actors.stop()
            raise
        self._partition, self._turn, self._stream, self._layout = partition, turn, stream, layout
        self._dtypes = {key_from_json(key): name for key, name in settings["dtypes"]}
        self._by_buffer = settings["normalize"] == "buffer"
        self._bounds = PRIORITIES._replace(high=min(shard["highest"] for shard in shards))
        # The largest priority that this handle knows of, and the largest that it has told every shard.
        self._top: float = max(shard["top"] for shard in shards)
        self._told: float = min(shard["top"] for shard in shards)
        self._settle(backend.device, framework_name(backend.framework), backend)

    def _settle(self, device: str, framework: str | None, backend: Backend | None) -> None:
        self._device, self._framework, self._backend = device, framework, backend
        self._fields: Layout | None = None  # With no rows: it checks and packs items.
        self._drawing, self._writing = threading.RLock(), threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _PER_PROCESS}
        with self._drawing:
            return {**state, "_stream": self._stream.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stream=Stream.from_state(state["_stream"]))
        # Copies that all began at one turn, as a task's do each time it runs, would fill one shard alone.
        self._turn = secrets.randbelow(self.capacity)
        self._settle(self._device, self._framework, None)

    def _results_backend(self) -> Backend:
        """Opened late, so that an actor which only extends needs neither the GPU nor the framework."""
        if self._backend is None:
            name = self._framework
            framework = name if name is None or name in NAMES else importlib.import_module(name)
            self._backend = open_backend(self._device, framework)
        return self._backend

    def _known_fields(self) -> Layout | None:
        if self._fields is None and self._layout is not None:
            self._fields = layout_from(self._layout, _HOST, 0)
        return self._fields

    def _priorities(self, priorities: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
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
        """Store a batch: one structure whose every field has a leading batch axis.

        By default the items take the largest priority of all shards, which may lag by a call.
        """
        need_ray()
        if self._layout is None:
            self._layout = self._actors.call("fix_fields", {0: (None,)})[0] or self._layout
        known = self._known_fields()
        dtypes = {} if known else {key: as_dtype(name) for key, name in self._dtypes.items()}
        fields = known or Layout.for_item(_HOST, 0, items, (None,), dtypes, "item")
        leaves, count = fields.intake.conform(fields.structure.leaves(items, "item"), (None,))
        rows = pack_on_host(fields.fields, leaves, count, fields.width).reshape(count, fields.width)
        given = None if priorities is None else self._priorities(priorities, (count,))
        if count == 0:
            return
        if known is None:
            for field in fields.fields:
                check_holds(field.dtype, self._framework or ("numpy" if self._device == "cpu" else "cupy"))
            # Shard 0 decides between actors that offer their first items at once.
            offered = text_of(fields)
            (self._layout,) = self._actors.call("fix_fields", {0: (offered,)})
            if self._layout != offered:
                return self.extend(items, priorities)
            self._fields = fields
        with self._writing:
            top = self._top if given is None else max(self._top, float(given.max()))
            arguments = {
                shard: (top, self._layout, to_wire(rows[own]), None if given is None else to_wire(given[own]))
                for shard, own in self._groups(self._partition.deal(self._turn, count), top).items()
            }
            self._heard(top, self._actors.call("extend", arguments))
            self._turn = (self._turn + count) % self.capacity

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

    def sample(self, size: Size, beta: float = 0.4, stratified: bool = True) -> Batch:
        """Draw items with their importance weights, in two rounds of parallel calls."""
        need_ray()
        shape, count, width = shape_of(size)
        beta = real_number(beta, "beta", MOST_EXPONENT)
        backend = self._results_backend()
        with self._drawing:
            fractions = random_fractions(*self._stream.position(), count, width if stratified else 0)
            drawn = None
            while drawn is None:  # Again only if a shard lost all its mass between the rounds.
                totals, least = self._weigh()
                if count and not any(totals):
                    raise no_mass_error()
                floor = least if self._by_buffer else None
                drawn = draw_items(self._actors, self._partition, fractions, totals, floor, beta)
            batch = hand_over_batch(backend, self._known_fields(), drawn, shape)
            self._stream.advance(count)
            return batch

    def update(self, draw: Draw | ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of drawn items, in one round, skipping those that were overwritten since.

        Plain indices in place of `draw` have no such check.
        """
        indices = _HOST.indices(draw.indices if isinstance(draw, Draw) else draw, "indices", self.capacity)
        stamps = _HOST.stamps(draw.stamps) if isinstance(draw, Draw) else None
        if stamps is not None and stamps.shape != indices.shape:
            raise ValueError(f"draw.stamps has shape {stamps.shape} but draw.indices has {indices.shape}.")
        check_indices(indices, "indices", self.capacity)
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
        self._heard(top, self._actors.call("update", arguments))

    def __len__(self) -> int:
        return sum(self._actors.call_all("length"))

    @property
    def capacity(self) -> int:
        """The number of slots in all shards together."""
        return self._partition.capacity

    def reseed(self, seed: Seed) -> None:
        """Restart this handle's random stream. Until then, a copy of a handle repeats the original's."""
        stream = Stream.from_seed(seed)
        with self._drawing:
            self._stream = stream

    def to(self, device: Device) -> ShardedReplayBuffer:
        """Return a handle on the same shards that puts its batches on `device`, continuing the stream."""
        moved = object.__new__(type(self))
        moved.__setstate__({**self.__getstate__(), "_device": device})
        moved._device, moved._turn = moved._results_backend().device, self._turn
        return moved

    def _save_folder(self, path: PathLike) -> None:
        need_ray()
        with self._writing, self._drawing:
            state = {
                "capacity": self.capacity,
                "shards": self._partition.shards,
                "turn": self._turn,
                "device": self._device,
                "framework": self._framework,
                **self._stream.state(),
            }
            with saving(path, state) as files:
                self._actors.call("save", {shard: (str(file),) for shard, file in enumerate(files)})

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(capacity={self.capacity}, shards={self._partition.shards}, "
            f"device={self._device!r}, framework={self._framework!r})"
        )
