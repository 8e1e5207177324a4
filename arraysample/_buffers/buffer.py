"""What both buffers share. A buffer holds a ring, a slot policy and a random stream."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from .._arrays.frameworks import ArrayLike, Framework
from .._checks.arguments import flag, item_count
from .._devices.backend import Backend, Device, Raw
from .._devices.file_lock import another_buffer
from .._devices.staged import open_storage, placement
from .._nesting.containers import labelled, members
from .._nesting.structure import key_from_json
from .._process import PID
from .._samplers.policies import Policy, open_policy
from .._samplers.prioritized import PolicyMethods
from .._samplers.results import Batch, Draw, register_results
from .._state.container import PathLike
from .._state.stateful import State, reopen
from .._state.stream import Seed, Stream
from .folder import Folder, creating
from .gather import Gather, Part, plan_gather
from .layout import Layout, field_names
from .ring import Memory, Ring


class BufferState(NamedTuple):
    policy: Policy
    stream: Stream
    ring: Any  # A `Ring`, or a `StepRing`.


def named_values(values: Any, argument: str) -> Mapping[Any, Any]:
    """Return an argument that gives values for some top-level fields as a dict."""
    if type(values) is dict:
        return values
    parts = None if type(values) in (list, tuple) else members(labelled(values) or values)
    if parts is None:
        raise TypeError(f'{argument} is a {type(values).__name__}; pass a mapping such as {{"obs": values}}.')
    return dict(zip(*parts, strict=True))


def empty_error() -> ValueError:
    return ValueError("The buffer is empty. Add items before drawing from it.")


class Buffer(PolicyMethods):
    __slots__ = ()
    _FORMAT = 2
    _HAS_GAPS: ClassVar[bool]  # Whether a written slot can be undrawable.
    _state: BufferState

    @staticmethod
    def _new_ring(backend: Backend, state: Mapping[str, Any], dtypes: Any, home: Memory) -> Ring:
        """Return an empty ring for a state's settings."""
        raise NotImplementedError

    def _open(
        self,
        settings: State,
        dtypes: Any,
        seed: Seed,
        device: Device,
        framework: Framework,
        storage_device: Device,
        folder: PathLike | None,
    ) -> None:
        stream = Stream.from_seed(seed)
        settings = {
            **settings,
            "format": self._FORMAT,
            "prioritized": flag(settings["prioritized"], "prioritized"),
        }
        self._backend = backend = open_storage(device, framework, storage_for(folder, storage_device))
        register_results(backend.framework)
        # The ring comes first, so that bad `dtypes` are refused before a large tree is filled.
        ring = self._new_ring(backend, settings, dtypes, Memory())
        self._state = BufferState(open_policy(backend, settings, gaps=self._HAS_GAPS), stream, ring)
        if folder is not None:
            with creating(folder) as home:
                self._state = home.publish(self._state, self._labelled_snapshot())

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend, home: Memory | None = None) -> BufferState:
        register_results(backend.framework)
        if state["format"] > 1:  # Before that, every buffer was prioritized.
            flag(state["prioritized"], "prioritized")
        dtypes = {key_from_json(key): dtype for key, dtype in state["dtypes"]}
        ring = cls._new_ring(backend, state, dtypes, home or Memory())
        if ring.capacity != item_count(state["capacity"]):
            raise ValueError("its ring does not hold whole rows of environments")
        written = ring.written_of(state, ring.capacity, ring.envs)
        extent = min(int(written.max()) * ring.envs, ring.capacity)
        policy = open_policy(backend, state, extent, cls._HAS_GAPS)
        ring.restore(state, written, extent)
        return BufferState(policy, Stream.from_state(state), ring)

    def _snapshot(self) -> State:
        policy, stream, ring = self._state
        extent = int(ring.filled().max()) * ring.envs
        return {**policy.snapshot(extent), **stream.state(), **ring.snapshot(extent)}

    def _adopt(self, state: BufferState) -> None:
        self._state = state.ring.home.adopt(self._state, state)

    def _item_types(self) -> list[type]:
        layout = self._layout()
        return [] if layout is None else layout.structure.types()

    def _layout(self) -> Layout | None:
        with self._backend.lock:
            return self._state.ring.settle()

    def _attach(self, folder: Folder, backend: Backend) -> None:
        self._backend = backend
        self._state = folder.join(self._from_state(folder.empty_state(), backend)._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._state.ring.home.shared:
            raise ValueError(
                "A buffer in a folder cannot load a state, since other processes may be using it. "
                "Save the state's buffer to a file, and call load(file, folder=) with a new folder."
            )
        super().load_state_dict(state)

    def __getstate__(self) -> State:
        home = self._state.ring.home
        if not home.shared:
            return super().__getstate__()
        return {
            **placement(self._backend),
            "folder": str(home.path),
            "origin": home.index.get("origin"),
            "types": self._importable_types(),
            "attributes": getattr(self, "__dict__", {}),
        }

    def __setstate__(self, pickled: State) -> None:
        if "folder" not in pickled:
            return super().__setstate__(pickled)
        folder = Folder.existing(pickled["folder"])
        if folder.index.get("origin") != pickled.get("origin"):
            raise another_buffer(folder.path)
        self._attach(folder, reopen(pickled))
        getattr(self, "__dict__", {}).update(pickled["attributes"])

    def __len__(self) -> int:
        with self._backend.lock:
            return self._state.ring.count()

    def _written_slots(self) -> list[int]:
        with self._backend.lock:
            return self._state.ring.slots_at(slice(None)).tolist()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, self._written_slots())

    def __reversed__(self) -> Iterator[Any]:
        return map(self.__getitem__, reversed(self._written_slots()))

    def _take_over(self) -> None:
        if not self._state.ring.home.shared:
            super()._take_over()
        self._backend.owner = PID[0]

    def _read(self, indices: ArrayLike, names: tuple[Any, ...] | None) -> Any:
        """Return whole items, or a dict of these top-level fields; None while nothing has a shape."""
        backend = self._backend
        if type(indices) is tuple:
            raise TypeError(f"indices is the tuple {indices}; a buffer has one axis. Pass a list of slots.")
        if type(indices) is not slice:
            indices = backend.indices(
                indices, "indices", self.capacity if self._state.ring.layout or self._layout() else 0
            )
            backend.kernels.load("check_written")
        with backend.lock:
            ring = self._state.ring
            layout = ring.layout or ring.settle()
            if type(indices) is slice:
                indices = slots = backend.put(ring.slots_at(indices))
            else:
                slots = backend.empty(indices.size, indices.dtype)
                if backend.kernels.check_written(ring.written, ring.capacity, indices.ravel(), slots):
                    raise ring.index_error(indices)
            if layout is None:
                return None
            leaves = plan_items(layout, indices.shape, names).run(ring.rows, slots)
            if names is None:
                return layout.structure.build(leaves)
            return {name: layout.top[name][0].build(leaves) for name in names}

    def __getitem__(self, indices: ArrayLike | slice) -> Any:
        """Return the items in these slots, as they were added.

        Args:
            indices: Slots, of any shape; or a slice of the written slots, in slot order.

        Raises:
            IndexError: A slot has not been written.
        """
        return self._read(indices, None)

    def get(self, indices: ArrayLike | slice, fields: Iterable[Any]) -> dict[Any, Any]:
        """Return a dict of just some top-level fields of the items in these slots. The others are not read.

        Args:
            indices: As for `buffer[indices]`.
            fields: The name of a top-level field, or several names.
        """
        found = self._read(indices, tuple(field_names(fields, "fields")))
        if found is None:
            raise ValueError("The buffer has no fields yet. Add an item first.")
        return found

    def write(self, draw_or_indices: Draw | ArrayLike, values: Mapping[Any, Any]) -> None:
        """Replace some top-level fields of stored items, keeping their priorities and stamps.

        Among duplicates the last wins. In a `TrajectoryBuffer` it writes the drawn step's own row.

        Args:
            draw_or_indices: What `sample` returned, of which slots that were rewritten since are skipped;
                or written slots, of any shape.
            values: New values by field name, with the indices' shape as their leading axes. They are checked
                as in `add`.
        """
        self._before_change()
        backend, values = self._backend, named_values(values, "values")
        backend.kernels.load("write_items")
        while True:
            policy, _, ring = self._state
            layout = ring.layout or self._layout()
            if layout is None:
                raise ValueError("The buffer has no fields yet. Add an item first.")
            intake, leaves = layout.part(values, "values")
            indices, stamps = self._slots_of(draw_or_indices, policy)
            new = intake.quick(leaves, indices.shape) or intake.take(leaves, indices.shape)
            with backend.lock:
                policy, _, ring = self._state
                if ring.layout is layout:  # Unless another thread has loaded a state.
                    return ring.write(policy, new, indices, stamps)

    def clear(self) -> None:
        """Forget every item, keeping the fields and the random stream.

        Earlier draws go stale, and `max_priority` is 1 again.
        """
        self._before_change()
        with self._backend.lock:
            policy, stream, ring = self._state
            self._adopt(BufferState(policy.cleared(), stream, ring.cleared()))


def storage_for(folder: PathLike | None, storage_device: Device) -> Device:
    """Return the `storage_device` that goes with `folder`."""
    if folder is not None and str(storage_device) not in ("None", "cpu"):
        raise ValueError(
            f'storage_device is {storage_device!r}, but a folder is on the host. Pass "cpu" or None.'
        )
    return storage_device if folder is None else "cpu"


def plan_items(layout: Layout, shape: tuple[int, ...], names: tuple[Any, ...] | None = None) -> Gather:
    """Return the plan that gathers items of this leading shape: whole, or these top-level fields."""

    def make() -> Gather:
        fields = layout.fields if names is None else layout.fields_of(names, "fields")
        return plan_gather(layout.backend, [Part(field, 0, shape) for field in fields])

    return layout.plan(shape if names is None else ("get", shape, names), make)


def empty_batch(backend: Backend, shape: tuple[int, ...], *draw: Raw) -> Batch:
    """Return a draw of no items from a buffer whose fields have no shapes yet."""
    indices, weights, stamps = map(backend.export, shaped(shape, *draw))
    return Batch(indices, weights, stamps, None)


def shaped(shape: tuple[int, ...], *arrays: Raw) -> list[Raw]:
    return [array.reshape(shape) for array in arrays]
