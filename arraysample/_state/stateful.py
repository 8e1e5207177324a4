"""What every tree, sampler and buffer shares: a backend, one state object, and moving between devices."""

from __future__ import annotations

import copy
import importlib
import types
from collections.abc import Mapping
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._arrays.dtypes import DType
from .._arrays.frameworks import NAMES, framework_name, framework_of
from .._arrays.host import to_numpy
from .._arrays.interop import hand_over
from .._checks.transforms import refuse_transforms
from .._devices.backend import Backend, Device, Raw
from .._devices.staged import open_storage, placement
from .._nesting.structure import loaded_type, type_name
from .._process import PID, is_living_parent
from .stream import Seed, Stream

State = dict[str, Any]
Self = TypeVar("Self", bound="Stateful")

KINDS: dict[str, type[Stateful]] = {}  # Our classes, by the name that their states have.


def check_format(subject: object, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise ValueError(
            f"{subject} has format {version}, which is newer than {newest}. Upgrade arraysample."
        )


def stored_array(
    state: Mapping[str, Any], key: str, dtype: DType, shape: tuple[int, ...] | None = None
) -> Raw:
    """Return an array of a state, checked; by default it may be any 1-D one. A file's is not read yet."""
    array = to_numpy(state[key]) if framework_of(state[key]) else state[key]
    if array.dtype != dtype or (len(array.shape) != 1 if shape is None else array.shape != shape):
        raise ValueError(f'"{key}" is {array.dtype} of shape {array.shape}')
    return array


def _copied_to_host(backend: Backend, array: Raw) -> np.ndarray:
    host = backend.get(array)
    return host.copy() if isinstance(array, np.ndarray) else host


def reopen(place: Mapping[str, Any]) -> Backend:
    """Open a pickled `placement`."""
    name = place["framework"]
    framework = name if name is None or name in NAMES else importlib.import_module(name)
    return open_storage(place["device"], framework, place.get("storage_device"))


def _sent(obj: Stateful) -> tuple[Any, ...]:
    """Pickle an object for `multiprocessing`, so that the copy knows which process it came from."""
    return *(*obj.__reduce_ex__(4), None, None, None)[:5], partial(_received, PID[0])


def _received(sender: int, obj: Stateful, pickled: State) -> None:
    obj.__setstate__(pickled)
    obj._backend.owner = sender
    if stream := getattr(obj._state, "stream", None):
        stream.note_copy()


class Stateful:
    """All that a subclass holds is the one object `_state`, so that one assignment replaces it whole.

    A method reads `_state` once, under the backend's lock, for the arrays that it gives a kernel.
    """

    __slots__ = ("__weakref__", "_backend", "_state")
    __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]

    _KIND: ClassVar[str]  # The name in a state. A user's subclass inherits it.
    _FORMAT: ClassVar[int] = 1  # The version of this class's states. `_restore` reads every earlier one.
    _backend: Backend
    _state: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _sent)
        if hasattr(cls, "_KIND"):
            KINDS.setdefault(cls._KIND, cls)

    def _before_change(self) -> None:
        """Refuse a change that a transform would not repeat, or that would be lost with this process."""
        refuse_transforms()
        if self._backend.owner != PID[0]:
            self._take_over()

    def _take_over(self) -> None:
        if is_living_parent(self._backend.owner):
            raise RuntimeError(
                f"This {type(self).__name__} is a copy of one in the parent process, which would never see "
                "the change. To share a buffer between processes, build it with folder=. To keep a copy of "
                "this process's own, use copy.deepcopy of it."
            )
        self._backend.owner = PID[0]

    def _snapshot(self) -> State:
        """Return JSON values, and views of arrays on the device. The caller holds the lock."""
        raise NotImplementedError

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> Any:
        """Return a `_state` that holds a copy of a snapshot."""
        raise NotImplementedError

    def _size_text(self) -> str:
        raise NotImplementedError

    def _item_types(self) -> list[type]:
        """Return the user's classes that a state only names, but that a copy should keep."""
        return []

    def _importable_types(self) -> list[type]:
        """Return those that a pickle can hold, so that unpickling imports their modules."""
        return [cls for cls in self._item_types() if loaded_type(type_name(cls)) is cls]

    def _labelled_snapshot(self) -> State:
        self._backend.check()
        return {"format": self._FORMAT, "class": self._KIND, **self._snapshot()}

    def _host_state(self) -> State:
        backend = self._backend
        with backend.lock:
            return {
                key: _copied_to_host(backend, value) if hasattr(value, "dtype") else copy.deepcopy(value)
                for key, value in self._labelled_snapshot().items()
            }

    @classmethod
    def _from_state(cls: type[Self], state: Mapping[str, Any], backend: Backend, **options: object) -> Self:
        restored = object.__new__(cls)
        restored._backend, restored._state = backend, cls._checked_state(state, backend, **options)
        return restored

    @classmethod
    def _checked_state(cls, state: Mapping[str, Any], backend: Backend, **options: object) -> Any:
        """`_restore`, with an error that says what is wrong with the state."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state is a {type(state).__name__}; pass what state_dict() returned.")
        if state.get("class") != cls._KIND:
            owner = f"a {state['class']}" if "class" in state else "something else"
            raise ValueError(f"This is the state of {owner}, not of a {cls._KIND}.")
        version = state.get("format")
        check_format("This state", version, cls._FORMAT)
        try:
            if version not in range(1, cls._FORMAT + 1):
                raise ValueError(f"its format is {version!r}")
            return cls._restore(state, backend, **options)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"This {cls._KIND} state is damaged: {reason}") from error

    def state_dict(self) -> State:
        """Return a copy of everything but device and framework, as JSON values and NumPy arrays.

        With `framework="torch"` the arrays are CPU tensors, so that a default `torch.load` reads them.
        """
        state = self._host_state()
        if self._backend.framework == "torch":
            return {key: hand_over(value, "torch") for key, value in state.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything but device and framework with a state.

        Args:
            state: What `state_dict` returned, for the same class and on any device.
        """
        refuse_transforms()
        self.check()  # An earlier call's fault is not this state's.
        restored = self._checked_state(state, self._backend)
        with self._backend.lock:
            self._state, self._backend.owner = restored, PID[0]

    def to(self: Self, device: Device) -> Self:
        """Return a copy in memory that continues the same random stream.

        Args:
            device: Where the copy lives: "cpu", "cuda", "cuda:N" or a `torch.device`. A buffer that has
                `storage_device="cpu"` or a folder keeps its items on the host.
        """
        old = self._backend
        backend = open_storage(device, old.framework, placement(old).get("storage_device"))
        with old.lock:
            moved = self._from_state({**self._labelled_snapshot(), "types": self._item_types()}, backend)
        getattr(moved, "__dict__", {}).update(getattr(self, "__dict__", {}))
        return moved

    def check(self) -> None:
        """Wait for the GPU, and raise the error of any call that it refused. Does nothing on the CPU."""
        with self._backend.lock:
            self._backend.check()

    def __deepcopy__(self: Self, memo: dict[int, object]) -> Self:
        copied = memo[id(self)] = self.to(self._backend.device)
        getattr(copied, "__dict__", {}).update(copy.deepcopy(getattr(self, "__dict__", {}), memo))
        return copied

    def __getstate__(self) -> State:
        state = self._host_state()
        return {
            **placement(self._backend),
            "state": {**state, "types": self._importable_types()},
            "attributes": getattr(self, "__dict__", {}),
        }

    def __setstate__(self, pickled: State) -> None:
        self._backend = reopen(pickled)
        self._state = self._checked_state(pickled["state"], self._backend)
        getattr(self, "__dict__", {}).update(pickled["attributes"])

    def __repr__(self) -> str:
        backend = self._backend
        return (
            f"{type(self).__name__}({self._size_text()}, device={backend.device!r}, "
            f"framework={framework_name(backend.framework)!r})"
        )


class Seeded(Stateful):
    """For a `_state` that has a `stream`."""

    __slots__ = ()

    def reseed(self, seed: Seed) -> None:
        """Restart the random stream, as if the object had been built with this seed.

        Args:
            seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.
        """
        refuse_transforms()
        stream = Stream.from_seed(seed)
        with self._backend.lock:
            self._state.stream.restart(stream)
