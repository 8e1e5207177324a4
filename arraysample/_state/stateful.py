"""What every tree, sampler and buffer shares: a backend, a state, and moving between devices."""

from __future__ import annotations

import copy
import importlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._arrays.frameworks import NAMES, Framework, framework_name, framework_of
from .._arrays.host import to_numpy
from .._arrays.interop import hand_over
from .._devices.backend import Backend, Device, open_backend
from .._nesting.structure import loaded_type, type_name
from .stream import Seed, Stream

FORMAT = 1
_CHUNK_BYTES = 1 << 22

State = dict[str, Any]
Self = TypeVar("Self", bound="Stateful")


def stored_array(state: Mapping[str, Any], key: str, dtype: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Return an array of a state, checked; by default it may be any 1-D one. A file's is not read yet."""
    array = to_numpy(state[key]) if framework_of(state[key]) else state[key]
    if array.dtype != dtype or (len(array.shape) != 1 if shape is None else array.shape != shape):
        raise ValueError(f'"{key}" is {array.dtype} of shape {array.shape}')
    return array


def chunks(array: Any) -> Iterator[slice]:
    """Cut an array's first axis into pieces of a few megabytes, so that copying it needs no more."""
    step = max(1, _CHUNK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    return (slice(start, start + step) for start in range(0, array.shape[0], step))


class Stateful:
    """A subclass keeps its data in slots, and says how to read it out and how to set it up again."""

    __slots__ = ("__weakref__", "_backend")

    _KIND: ClassVar[str]  # The name in a state. A user's subclass inherits it.
    _FORMAT: ClassVar[int] = FORMAT
    _backend: Backend

    def _snapshot(self) -> State:
        """Return JSON values, and views of arrays on the device. The caller holds the lock."""
        raise NotImplementedError

    def _restore(self, state: Mapping[str, Any]) -> None:
        """Fill a new object that has only its backend."""
        raise NotImplementedError

    def _labelled_snapshot(self) -> State:
        self._backend.check()
        return {"format": FORMAT, "class": self._KIND, **self._snapshot()}

    def _host_state(self) -> State:
        backend = self._backend
        with backend.lock:
            return {
                key: np.array(backend.get(value), order="C") if framework_of(value) else copy.deepcopy(value)
                for key, value in self._labelled_snapshot().items()
            }

    def _item_types(self) -> list[type]:
        """Return the user's classes that a state only names, but that a copy should keep."""
        return []

    @classmethod
    def _from_state(cls: type[Self], state: Mapping[str, Any], backend: Backend) -> Self:
        if not isinstance(state, Mapping):
            raise TypeError(f"state is a {type(state).__name__}; pass what state_dict() returned.")
        if state.get("class") != cls._KIND:
            owner = f"a {state['class']}" if "class" in state else "something else"
            raise ValueError(f"This is the state of {owner}, not of a {cls._KIND}.")
        version = state.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise ValueError(
                f"This state has format {version}, which is newer than {FORMAT}. Upgrade arraysample."
            )
        restored = object.__new__(cls)
        restored._backend = backend
        try:
            if version != FORMAT:
                raise ValueError(f"its format is {version!r}")
            restored._restore(state)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"This {cls._KIND} state is damaged: {reason}") from error
        return restored

    def _become(self, other: Stateful) -> None:
        for cls in type(self).__mro__:
            for name in vars(cls).get("__slots__", ()) if cls.__module__.startswith("arraysample") else ():
                if name != "__weakref__":
                    setattr(self, name, getattr(other, name))

    def state_dict(self) -> State:
        """Return a copy of everything but device and framework, as JSON values and NumPy arrays.

        With `framework="torch"` the arrays are CPU tensors, so that a default `torch.load` reads them.
        """
        state = self._host_state()
        if self._backend.framework == "torch":
            return {key: hand_over(value, "torch") for key, value in state.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace everything but device and framework with a state of the same class, from any device.

        Draws made after the state was taken are void: do not pass them to `update`.
        """
        self.check()  # An earlier call's fault is not this state's.
        restored = self._from_state(state, self._backend)
        with self._backend.lock:
            self._become(restored)

    def to(self: Self, device: Device) -> Self:
        """Return a copy on `device` that continues the same random stream."""
        backend = open_backend(device, self._backend.framework)
        moved = self._from_state({**self._host_state(), "types": self._item_types()}, backend)
        getattr(moved, "__dict__", {}).update(getattr(self, "__dict__", {}))
        return moved

    def check(self) -> None:
        """Wait for the GPU, and raise the error of any call that it refused. Does nothing on the CPU."""
        with self._backend.lock:
            self._backend.check()

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = self.to(self._backend.device)
        getattr(copied, "__dict__", {}).update(copy.deepcopy(getattr(self, "__dict__", {}), memo))
        return copied

    def __getstate__(self) -> State:
        importable = [cls for cls in self._item_types() if loaded_type(type_name(cls)) is cls]
        return {
            "device": self._backend.device,
            "framework": framework_name(self._backend.framework),
            "state": {**self._host_state(), "types": importable},
            "attributes": getattr(self, "__dict__", {}),
        }

    def __setstate__(self, pickled: State) -> None:
        name: Framework = pickled["framework"]
        framework = name if name is None or name in NAMES else importlib.import_module(name)
        self._become(self._from_state(pickled["state"], open_backend(pickled["device"], framework)))
        getattr(self, "__dict__", {}).update(pickled["attributes"])

    def _size_text(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        backend = self._backend
        return (
            f"{type(self).__name__}({self._size_text()}, device={backend.device!r}, "
            f"framework={framework_name(backend.framework)!r})"
        )


class Seeded(Stateful):
    """Adds a random stream."""

    __slots__ = ("_stream",)

    _stream: Stream

    def reseed(self, seed: Seed) -> None:
        """Restart the random stream, as if the object had been built with this `seed`."""
        stream = Stream.from_seed(seed)
        with self._backend.lock:
            self._stream = stream
