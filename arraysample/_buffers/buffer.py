"""What both buffers share. A buffer's state is a store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import Integer, Size, flag, item_count, shape_of, whole_number
from .._devices.backend import Backend, Device, Raw
from .._devices.staged import open_storage, placement
from .._process import PID
from .._samplers.prioritized import PolicyMethods
from .._samplers.results import Batch, Draw, register_results
from .._schema.fields import Leading
from .._schema.first_item import Choices
from .._schema.schema import Schema, field_names, named_values
from .._state.container import PathLike
from .._state.stateful import State, reopen
from .._state.stream import Seed, Stream
from . import states
from .homes.file_lock import another_buffer
from .homes.folder import Folder, creating
from .homes.memory import Memory
from .store import Store, shaped
from .walks import Epoch, newest_slots

Self = TypeVar("Self", bound="Buffer")


def no_fields_error() -> ValueError:
    return ValueError("The buffer has no fields yet. Add an item first.")


class Buffer(PolicyMethods):
    __slots__ = ()
    _FORMAT = states.FORMAT
    _STORE: ClassVar[type[Store]]
    _state: Any

    def _open(
        self,
        settings: State,
        choices: Choices,
        seed: Seed,
        device: Device,
        framework: Framework,
        storage_device: Device,
        folder: PathLike | None,
    ) -> None:
        stream = Stream.from_seed(seed)
        self._backend = backend = open_storage(device, framework, storage_for(folder, storage_device))
        if (
            (choices.ragged or choices.compress)
            and backend.device != "cpu"
            and "storage_device" not in placement(backend)
        ):
            raise ValueError(
                'Storage on a GPU cannot hold ragged or compressed fields. Pass storage_device="cpu".'
            )
        register_results(backend.framework)
        self._state = self._STORE(backend, {**settings, **choices.to_json(), "format": self._FORMAT}, stream)
        if folder is not None:
            with creating(folder) as home:
                home.publish(self._state, self._labelled_snapshot())

    @classmethod
    def _over(cls: type[Self], store: Store) -> Self:
        """Return a buffer over a store that an integration holds."""
        buffer = object.__new__(cls)
        buffer._backend, buffer._state = store.backend, store
        return buffer

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend, home: Memory | None = None) -> Store:
        register_results(backend.framework)
        return states.restore(cls._STORE, state, backend, home)

    def _snapshot(self) -> State:
        return states.snapshot(self._state)

    def _adopt(self, state: Store) -> None:
        self._state = state.home.adopt(self._state, state)

    def _item_types(self) -> list[type]:
        schema = self._schema()
        return [] if schema is None else schema.structure.types()

    def _schema(self) -> Schema | None:
        with self._backend.lock:
            return self._state.settle()

    def _attach(self, folder: Folder, backend: Backend) -> None:
        self._backend, self._state = backend, self._checked_state(folder.empty_state(), backend)
        folder.join(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._state.home.shared:
            raise ValueError(
                "A buffer in a folder cannot load a state, since other processes may be using it. "
                "Save the state's buffer to a file, and call load(file, folder=) with a new folder."
            )
        super().load_state_dict(state)

    def __getstate__(self) -> State:
        home = self._state.home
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
            return self._state.count()

    def _written_slots(self) -> list[int]:
        with self._backend.lock:
            return self._state.slots_at(slice(None)).tolist()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, self._written_slots())

    def __reversed__(self) -> Iterator[Any]:
        return map(self.__getitem__, reversed(self._written_slots()))

    def _take_over(self) -> None:
        if not self._state.home.shared:
            super()._take_over()
        self._backend.owner = PID[0]

    def _append(self, items: Any, leading: Leading, priorities: ArrayLike) -> None:
        self._before_change()
        backend = self._backend
        if priorities is not None:
            priorities = backend.floats(priorities, self._state.bounds, True)
        while True:
            seen = self._state
            if seen.intakes is None:
                self._schema()
            intakes, new, envs = seen.stage(items, leading)
            with backend.lock:
                store = self._state
                if store.intakes is intakes:
                    return store.append(new, priorities, envs)
                if store is seen and not store.settle():
                    return store.append_first(intakes.schema, new, priorities, envs)
            # Another thread or process has added the first item, or loaded a state.

    def sample(
        self, size: Size, beta: float = 0.4, stratified: bool | None = None, *, replace: bool = True
    ) -> Batch:
        """Draw items with their importance weights. Each field of `data` is contiguous.

        A `TrajectoryBuffer` draws among the steps whose windows are complete, and also gives `masks`,
        `steps`, `next` and `future`.

        Args:
            size: How many to draw, or a shape.
            beta: How far the importance weights undo the bias of priorities: 0 not at all, 1 fully.
            stratified: By default a prioritized buffer draws once from each of `size[-1]` equal slices of the
                total, in random order. True leaves them in slot order, and False makes the draws independent.
            replace: With False, the slots along the last axis are distinct, as if each were removed once
                drawn.

        Raises:
            ValueError: Nothing can be drawn yet, or too few slots for `replace=False`.
        """
        if replace is not True:
            self._backend.kernels.load("sample_ranges", "weigh_slots", "pick_slots")
        with self._backend.lock:
            store = self._state
            if store.intakes is None and not store.settle():
                if shape_of(size)[1]:
                    raise ValueError("The buffer is empty. Add items before drawing from it.")
                return self._empty_batch(*store.draw(size, beta, stratified, replace))
            shape, indices, weights, stamps = store.draw(size, beta, stratified, replace)
            try:
                return store.batch(shape, indices, weights, stamps)
            except Exception:  # The framework cannot hold a value, memory is short, or a value is damaged.
                store.stream.advance(-len(indices))
                raise

    def _empty_batch(self, shape: tuple[int, ...], *draw: Raw) -> Batch:
        """Return a draw of no items from a buffer whose fields have no shapes yet."""
        indices, weights, stamps = map(self._backend.export, shaped(shape, *draw))
        return Batch(indices, weights, stamps, None)

    def _batch_at(self, indices: Raw) -> Batch:
        store = self._state
        drawn = store.pick(indices)
        if not store.settle():
            return self._empty_batch(indices.shape, *drawn)
        if store.draws_in_batch():
            store.stream.for_draw()
            store.stream.advance(indices.size)
        return store.batch(indices.shape, *drawn)

    def gather(self, indices: ArrayLike) -> Batch:
        """Return the batch that `sample` would give if it drew these slots, with weights of 1.

        Args:
            indices: Drawable slots, of any shape.

        Raises:
            IndexError: A slot cannot be drawn. That includes one of mass 0.
        """
        backend = self._backend
        indices = backend.indices(indices, "indices", self.capacity)
        backend.kernels.load("pick_slots")
        with backend.lock:
            return self._batch_at(indices)

    def newest(self, count: Integer) -> Array:
        """Return the slots that became drawable last and still are, oldest first.

        Args:
            count: How many, at most.
        """
        backend, count = self._backend, whole_number(count, "count")
        with backend.lock:
            return backend.export(backend.put(newest_slots(self._state, count)))

    def epoch(self, size: Integer) -> Iterator[Batch]:
        """Return batches that hold each slot that is drawable now once, shuffled, with weights of 1.

        A slot that is overwritten or removed before its turn is left out.

        Args:
            size: The slots in a batch. The last may have fewer.
        """
        backend, size = self._backend, item_count(size, "size")
        backend.kernels.load("pick_slots")
        with backend.lock:
            order = Epoch(self._state)
        return iter(partial(self._next_in, order, size), None)

    def _next_in(self, order: Epoch, size: int) -> Batch | None:
        with self._backend.lock:
            slots = order.take(self._state, size)
            return self._batch_at(self._backend.put(slots)) if len(slots) else None

    def _read(self, indices: ArrayLike, names: tuple[Any, ...] | None) -> Any:
        """Return whole items, or a dict of these top-level fields; None while nothing has a shape."""
        backend = self._backend
        if type(indices) is tuple:
            raise TypeError(f"indices is the tuple {indices}; a buffer has one axis. Pass a list of slots.")
        if type(indices) is not slice:
            indices = backend.indices(
                indices, "indices", self.capacity if self._state.intakes or self._schema() else 0
            )
            backend.kernels.load("check_written")
        with backend.lock:
            store = self._state
            schema = store.settle()
            if type(indices) is slice:
                indices = slots = backend.put(store.slots_at(indices))
            else:
                slots = backend.empty(indices.size, indices.dtype)
                if backend.kernels.check_written(store.written, store.capacity, indices.ravel(), slots):
                    raise store.index_error(indices)
            if schema is None:
                return None
            leaves = store.item_gather(indices.shape, names).run(store.rows, store.heap, slots)
            if names is None:
                return schema.structure.build(leaves)
            return {name: schema.top[name][0].build(leaves) for name in names}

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
            raise no_fields_error()
        return found

    def _write(self, draw: Draw | ArrayLike, values: Any, windows: bool) -> None:
        self._before_change()
        backend, values = self._backend, named_values(values, "values")
        if flag(windows, "windows") and not isinstance(draw, Draw):
            raise TypeError(
                "windows=True needs the batch that the values are for. Get one with gather(indices)."
            )
        backend.kernels.load("write_items")
        seen = self._state
        if seen.intakes is None and not self._schema():
            raise no_fields_error()
        intakes, (indices, stamps) = seen.intakes, self._slots_of(draw, seen)
        if windows:
            shapes = {name: seen.windows.leading(name, indices.shape) for name in values}
            new = {name: intakes.stage_values({name: values[name]}, shapes[name]) for name in values}
        else:
            new = intakes.stage_values(values, indices.shape)
        with backend.lock:
            store = self._state
            if store.intakes is intakes:
                return (store.write_windows if windows else store.write)(new, indices, stamps)
        self._write(draw, values, windows)  # Another thread has loaded a state.

    def remove(self, draw_or_indices: Draw | ArrayLike) -> None:
        """Make slots undrawable. They stay written, and in other steps' windows, until overwritten.

        Args:
            draw_or_indices: What `sample` returned, of which slots that were rewritten since are skipped;
                or written slots, of any shape. A step that still waits for its window is then never drawn.
        """
        self._before_change()
        backend = self._backend
        indices, stamps = self._slots_of(draw_or_indices, self._state)
        backend.kernels.load("remove_items")
        with backend.lock:
            if indices.size and not self._state.has_tree:
                self._state.check_targets(indices, stamps)
                self._adopt(self._state.rebuilt(self._state.extent(), with_tree=True))
            if indices.size:
                self._state.remove(indices, stamps)

    def clear(self) -> None:
        """Forget every item, keeping the fields and the random stream.

        Earlier draws go stale, and `max_priority` is 1 again.
        """
        self._before_change()
        with self._backend.lock:
            self._adopt(self._state.cleared())


def storage_for(folder: PathLike | None, storage_device: Device) -> Device:
    """Return the `storage_device` that goes with `folder`."""
    if folder is not None and str(storage_device) not in ("None", "cpu"):
        raise ValueError(
            f'storage_device is {storage_device!r}, but a folder is on the host. Pass "cpu" or None.'
        )
    return storage_device if folder is None else "cpu"
