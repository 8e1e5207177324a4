"""What the classes share: being a pytree, living on a platform, and the ordinary classes' states."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._devices.backend import Backend, open_backend
from ..._nesting.structure import loaded_type, type_name
from ..._state.stateful import State, Stateful
from ...kernels.shared.layout import CAPACITY, NONZERO, SERIAL, TOP, USED
from ...kernels.shared.priority import LAST_SERIAL
from . import _cuda
from ._calls import Call
from ._inputs import as_pairs
from ._program import Entries

Device: TypeAlias = str | jax.Device | None
Self = TypeVar("Self", bound="Pytree")


class Place(NamedTuple):
    platform: str  # "cpu" or "cuda".
    device: jax.Device | None  # None leaves arrays uncommitted, on JAX's default device.


def _platform_of(device: jax.Device) -> str:
    platform = device.platform
    if platform == "gpu":  # JAX has that one name for NVIDIA's and AMD's.
        platform = "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    if platform not in ("cpu", "cuda"):
        raise ValueError(
            f'arraysample has no kernels for the platform "{platform}", only for "cpu" and "cuda". Pass '
            'device="cpu", and run the functions that use the object there.'
        )
    return platform


def find_place(device: Device) -> Place:
    default = jax.config.jax_default_device
    if not isinstance(default, jax.Device):
        default = jax.local_devices(backend=default)[0]
    if device is None:
        return Place(_platform_of(default), None)
    if isinstance(device, str):
        platform, _, number = device.partition(":")
        if platform not in ("cpu", "cuda") or not (number.isdecimal() or device == platform):
            raise ValueError(f'device is {device!r}; pass "cpu", "cuda", "cuda:N" or a jax.Device of those.')
        try:
            found = jax.local_devices(backend=platform)
            return Place(platform, None if not number and default in found else found[int(number or 0)])
        except (RuntimeError, IndexError) as error:
            raise RuntimeError(
                f"device is {device!r}, which JAX does not have; it has {jax.local_devices()}. Pass one of "
                "those, or install JAX for that platform."
            ) from error
    if not isinstance(device, jax.Device):
        raise TypeError(f'device is {device!r}; pass "cpu", "cuda", "cuda:N" or a jax.Device of those.')
    return Place(_platform_of(device), device)


def host() -> Backend:
    return open_backend("cpu", None)


def zeros(place: Place, length: int) -> jax.Array:
    return jnp.zeros(length, np.uint32, device=place.device)


def within_plan(meta: jax.Array, planned: bytes) -> jax.Array:
    """Return `meta` with the words that say where things lie taken from the plan, which is static.

    A leaf can be replaced by any array, and the kernels must stay inside theirs whatever it holds.
    """
    low, high = (np.frombuffer(planned, np.int64).copy() for _ in range(2))
    moving = [TOP, SERIAL, USED, NONZERO]
    low[moving], high[moving] = 0, (-1, LAST_SERIAL, high[CAPACITY], -1)
    return jnp.clip(meta, as_pairs(low), as_pairs(high))


class Static(NamedTuple):
    """All of an object but its arrays. Objects with equal ones share their compiled programs."""

    platform: str
    plan: Any  # Each class's own, and hashable.
    leaves: tuple[tuple[str, tuple[int, ...], np.dtype], ...]  # Each one's name, shape and dtype.


class Pytree:
    __slots__ = ("__weakref__", "_leaves", "_static")

    _ORDINARY: ClassVar[Any]  # The ordinary class of the same name.
    _static: Static
    _leaves: tuple[jax.Array, ...]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)
        with contextlib.suppress(ImportError):  # Flax saves only the classes that it has been told of.
            from flax.serialization import register_serialization_state

            register_serialization_state(cls, cls._named, cls._restored)

    def _flatten(self) -> tuple[tuple[jax.Array, ...], Static]:
        return self._leaves, self._static

    def _flatten_with_keys(self) -> tuple[Iterable[tuple[object, jax.Array]], Static]:
        keys = [jax.tree_util.GetAttrKey(name) for name, _, _ in self._static.leaves]
        return list(zip(keys, self._leaves, strict=True)), self._static

    @classmethod
    def _unflatten(cls: type[Self], static: Static, leaves: Iterable[jax.Array]) -> Self:
        made = object.__new__(cls)
        made._static, made._leaves = static, tuple(leaves)
        return made

    def _hold(self, place: Place, plan: Hashable, **leaves: jax.Array | np.ndarray) -> None:
        """Fill a new object."""
        if place.platform == "cuda":
            leaves["faults"] = zeros(place, _cuda.FAULTS_LENGTH)
        kinds = tuple((name, leaf.shape, leaf.dtype) for name, leaf in leaves.items())
        self._static = Static(place.platform, plan, kinds)
        self._leaves = tuple(jax.device_put(leaf, place.device) for leaf in leaves.values())

    @property
    def _plan(self) -> Any:
        return self._static.plan

    def _named(self) -> dict[str, jax.Array]:
        return {name: leaf for (name, _, _), leaf in zip(self._static.leaves, self._leaves, strict=True)}

    def _with(self: Self, **changed: jax.Array) -> Self:
        return self._unflatten(self._static, (self._named() | changed).values())

    def _restored(self: Self, saved: Mapping[str, Any]) -> Self:
        if saved.keys() != self._named().keys():
            raise ValueError(
                f"The saved leaves, {list(saved)}, are of an object with other fields or settings than this "
                f"{type(self).__name__}. Restore them into one that is built as the saved one was."
            )
        return self._with(**saved)

    def _call(self, entries: Entries) -> Call:
        return Call(self._static.platform, entries, self._arrays())

    def _stack_shape(self) -> tuple[int, ...]:
        """Return the leading axes that `vmap` or `scan` has given the leaves."""
        return tuple(np.shape(self._leaves[0])[:-1])

    def _arrays(self) -> dict[str, jax.Array]:
        """Return the leaves, once they are found to be what the kernels take them for."""
        for (name, shape, dtype), leaf in zip(self._static.leaves, self._leaves, strict=True):
            found = getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
            if found != (shape, dtype):
                raise ValueError(
                    f"The leaf {name} of this {type(self).__name__} is {found[1]} of shape {found[0]}, not "
                    f"{dtype} of shape {shape}. If it is a stack of states, call this under jax.vmap, or "
                    "take one with jax.tree.map(lambda leaf: leaf[i], stack)."
                )
        return {name: jnp.asarray(leaf) for name, leaf in self._named().items()}

    def _ordinary(self) -> Stateful:
        """Return an object of the ordinary class, with seed 0, that holds the same."""
        raise NotImplementedError

    def _adopt(self, state: Any, place: Place) -> None:
        """Fill a new object from what the ordinary class builds on the host, which nobody else may have."""
        raise NotImplementedError

    def _pickled_options(self) -> State:
        """Return the arguments with which `from_state_dict` gives back the same treedef."""
        return {}

    def check(self) -> None:
        """Wait for this state, and raise the error of any call that was refused. Call it outside `jit`.

        On a GPU that is a refused change that led to this state, which then takes changes again; or else a
        refused read of any object since the last check.
        """
        if any(isinstance(leaf, jax.core.Tracer) for leaf in self._leaves):
            raise TypeError(
                f"This {type(self).__name__} is being traced, and has no values yet. Return it from the "
                "transformed function, and check or save it there."
            )
        jax.block_until_ready(self._leaves)
        if self._static.platform == "cuda":
            faults = self._named()["faults"]
            if error := _cuda.own_error(faults):
                self._leaves = self._with(faults=faults * 0)._leaves
                raise error
            _cuda.check_reads()

    def state_dict(self) -> State:
        """Return the state as the ordinary class of this name would, with the random stream of seed 0."""
        self.check()
        state = self._ordinary().state_dict()
        state.pop("family", None)  # A pytree is a value, and its batches belong to no one object.
        return state

    @classmethod
    def from_state_dict(cls: type[Self], state: Mapping[str, Any], *, device: Device = None) -> Self:
        """Return an object that holds a copy of a state. Its random stream is ignored.

        Args:
            state: What `state_dict` returned, in this class or the ordinary one of its name.
            device: "cpu", "cuda", "cuda:N" or a `jax.Device`; by default JAX's own.
        """
        place, made = find_place(device), object.__new__(cls)
        made._adopt(cls._ORDINARY._checked_state(state, host()), place)
        return made

    def __getstate__(self) -> State:
        """A stack of states is pickled as a list of them."""
        self.check()
        shape, states = self._stack_shape(), []
        for lane in np.ndindex(shape):
            ordinary = self._unflatten(self._static, [leaf[lane] for leaf in self._leaves])._ordinary()
            types = [cls for cls in ordinary._item_types() if loaded_type(type_name(cls)) is cls]
            states.append({**ordinary.state_dict(), "family": None, "types": types})
        return {"device": self._static.platform, "shape": shape, "states": states, **self._pickled_options()}

    def __setstate__(self, pickled: State) -> None:
        options = {key: pickled[key] for key in ("device", "example") if key in pickled}
        lanes = [self.from_state_dict(state, **options) for state in pickled["states"]]
        self._static, self._leaves = lanes[0]._static, lanes[0]._leaves
        if shape := pickled["shape"]:
            columns = zip(*(lane._leaves for lane in lanes), strict=True)
            self._leaves = tuple(jnp.stack(column).reshape(shape + column[0].shape) for column in columns)

    def __copy__(self: Self) -> Self:
        return self._with()

    def __deepcopy__(self: Self, memo: dict[int, object]) -> Self:
        """The copy outlives a donation of the original."""
        return jax.tree.map(jnp.copy, self)

    def __repr__(self) -> str:
        static = self._static
        return f"{type(self).__name__}(capacity={static.plan.capacity}, device={static.platform!r})"
