"""`Mixture`: an endless order over several datasets, as a pure function of the position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework
from .._checks.arguments import Integer, integer, shown, whole_number
from .._checks.inputs import check_item_limit, describe_index, first_of, index_error, integer_vector
from .._devices.backend import Backend, Device, open_backend
from .._state.stateful import State, Stateful, stored_array
from .._state.stream import Seed, seed_sequence
from ..kernels.shared.mixture import BITS, INVERSE, LAST_POSITION, ONE, ROUNDS, SIZE, SOURCE_KEY, SOURCE_WORDS
from ..kernels.shared.philox import philox
from .alias import weight_vector
from .periods import Period, next_period

_MOST_SOURCES, _LARGEST_SIZE = 2**20, 2**40


def _checked_sizes(sizes: ArrayLike) -> np.ndarray:
    check_item_limit(sizes, "sizes", _MOST_SOURCES)
    array = integer_vector(sizes, "sizes")
    if not 1 <= len(array) <= _MOST_SOURCES:
        raise ValueError(f"sizes has shape {array.shape}; pass a list with the sizes of 1 to 2**20 sources.")
    if (bad := (array < 0) | (array > _LARGEST_SIZE)).any():
        raise ValueError("{} is {}; a size must be from 0 to 2**40.".format(*first_of(bad, array, "sizes")))
    if not array.any():
        raise ValueError("Every size is 0; a mixture needs a source that has items.")
    return array.copy()


def _checked_weights(weights: ArrayLike | None, sizes: np.ndarray) -> np.ndarray:
    array = weight_vector(sizes if weights is None else weights).copy()
    if len(array) != len(sizes):
        raise ValueError(f"There are {len(array)} weights for {len(sizes)} sources; pass one for each.")
    if not array.any():
        raise ValueError("Every weight is 0; give at least one source a weight above 0.")
    if (empty := (array > 0) & (sizes == 0)).any():
        raise ValueError(f"Source {empty.argmax()} has no items and a weight above 0; give it the weight 0.")
    return array


def _position(value: Integer, name: str, most: int = LAST_POSITION) -> int:
    number = integer(value, name)
    if not 0 <= number <= most:
        raise describe_index(name, shown(number), "positions", LAST_POSITION + 1)
    return number


def _range_of(span: slice) -> range:
    step = 1 if span.step is None else integer(span.step, "The slice's step")
    if span.stop is None or (span.start is None and step < 0):
        raise ValueError("A mixture has no end, so a slice must say where it stops, as in mixture[:1000].")
    start = 0 if span.start is None else _position(span.start, "The slice's start", LAST_POSITION + 1)
    positions = range(start, _position(span.stop, "The slice's stop", LAST_POSITION + 1), step)
    check_item_limit(positions, "The slice")
    return positions if len(positions) > 1 else range(start, start + len(positions))  # A step may be huge.


def _rounds(bits: np.ndarray) -> np.ndarray:
    """Two items keep their distance through a round once in `2**bits`, so small sources need more rounds."""
    return np.maximum(4, 2 - (-16 // bits))


def _shuffles(sizes: np.ndarray, key: int) -> np.ndarray:
    """Return the kernels' words for each source. The low digit has about half of an index's bits."""
    bits = np.maximum(1, (np.frexp(sizes)[1] - 1) // 2)
    shuffles = np.empty((len(sizes), SOURCE_WORDS), np.uint64)
    shuffles[:, SIZE], shuffles[:, BITS], shuffles[:, ROUNDS] = sizes, bits, _rounds(bits)
    shuffles[:, INVERSE] = np.uint64(ONE) // np.maximum(sizes, 1).astype(np.uint64)
    sources: Any = np.arange(len(sizes), dtype=np.uint64)
    shuffles[:, SOURCE_KEY] = philox(key, sources, sources)[0]
    return shuffles


def _followed_by(periods: list[Period], position: Integer, weights: np.ndarray) -> list[Period]:
    start = whole_number(position, "position", most=LAST_POSITION)
    if len(periods) > 1 and start <= periods[-1].start:
        raise ValueError(
            f"position is {start}, but the weights last changed at {periods[-1].start}; positions of changes "
            "must rise. Reweight an earlier mixture."
        )
    return [*periods, next_period(periods[-1], start, weights)]


class MixtureState:
    """`arrays` is the kernels' `starts`, `trees` and `shuffles`. Nothing here ever changes."""

    __slots__ = ("arrays", "depth", "key", "periods", "sizes")

    def __init__(self, backend: Backend, sizes: np.ndarray, key: int, periods: list[Period]) -> None:
        self.sizes, self.key, self.periods, self.depth = sizes, key, periods, (len(sizes) - 1).bit_length()
        starts, _, trees = zip(*periods, strict=True)
        arrays = np.array(starts, np.int64), np.concatenate(trees), _shuffles(sizes, key).ravel()
        self.arrays = tuple(map(backend.put, arrays))


class Mixture(Stateful):
    """An endless order over several datasets, in which each position names a source and one of its items.

    Each source is read in passes, and a pass has each item once, in a fresh shuffle. In the first n positions
    each source's count is within `1 + log2(sources)` of its share. Nothing moves when a position is read, so
    a run's whole state is its position.

    Args:
        sizes: The number of items in each source, at most 2**40. There are at most 2**20 sources.
        weights: The sources' shares of the positions, with any sum. By default they are the sizes, and every
            `sum(sizes)` positions from 0 on hold each item once.
        seed: A non-negative integer or a `SeedSequence`, which decides the shuffles. The default is 0, so
            that all ranks agree; None takes fresh entropy, once.
        device: Where positions are worked out: "cpu" (the default), "cuda", "cuda:N" or a `torch.device`.
        framework: Whose arrays the results are; by default NumPy's on the CPU and CuPy's on a GPU.

    Raises:
        ValueError: A size or weight is out of range, all are 0, or a source without items has a weight.

    >>> mixture = Mixture([1000, 3], [3, 1])
    >>> sources, indices = mixture[:12]
    >>> sources
    array([0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0])
    >>> sorted(indices[sources == 1].tolist())
    [0, 1, 2]
    """

    __slots__ = ()
    _KIND = "Mixture"
    _state: MixtureState

    def __init__(
        self,
        sizes: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        seed: Seed = 0,
        device: Device = "cpu",
        framework: Framework = None,
    ) -> None:
        sizes, key = _checked_sizes(sizes), int(seed_sequence(seed).generate_state(1, np.uint64)[0])
        first = next_period(None, 0, _checked_weights(weights, sizes))
        self._backend = open_backend(device, framework)
        self._state = MixtureState(self._backend, sizes, key, [first])

    def _snapshot(self) -> State:
        state = self._state
        starts, weights, _ = zip(*state.periods, strict=True)
        changes, key = np.array(starts[1:], np.int64), f"{state.key:016x}"
        return {"sizes": state.sizes, "changes": changes, "weights": np.stack(weights), "key": key}

    @classmethod
    def _restore(cls, state: Mapping[str, Any], backend: Backend) -> MixtureState:
        sizes = _checked_sizes(stored_array(state, "sizes", np.int64)[:])
        changes = stored_array(state, "changes", np.int64)[:]
        first, *later = stored_array(state, "weights", np.float64, (len(changes) + 1, len(sizes)))[:]
        periods = [next_period(None, 0, _checked_weights(first, sizes))]
        for position, weights in zip(changes, later, strict=True):
            periods = _followed_by(periods, position, _checked_weights(weights, sizes))
        return MixtureState(backend, sizes, int.from_bytes(bytes.fromhex(state["key"])[:8], "big"), periods)

    def _size_text(self) -> str:
        return f"{len(self._state.sizes)} sources, {self._state.sizes.sum()} items"

    def __iter__(self) -> NoReturn:
        raise TypeError("A mixture has no end to iterate to. Read a slice of it, as in mixture[:1000].")

    @property
    def sizes(self) -> np.ndarray:
        """The number of items in each source, as a fresh NumPy array."""
        return self._state.sizes.copy()

    def __getitem__(self, positions: ArrayLike | slice) -> tuple[Array, Array]:
        """Return the source at each position, and the index of the item in that source.

        Args:
            positions: Integers from 0 to 2**62 in any shape, or a slice that has a stop.

        Raises:
            IndexError: A position is negative or too large.
            ValueError: A slice is open, or an index does not fit in JAX's 32 bits.
        """
        backend, limit = self._backend, LAST_POSITION + 1
        if isinstance(positions, slice):
            span, listed = _range_of(positions), backend.empty(0, np.int64)
        else:
            check_item_limit(positions, "positions")
            span, listed = range(0), backend.indices(positions, "positions", limit)
        shape = (len(span),) if span else listed.shape
        with backend.lock:
            # The allocator keeps one block for the next call, where it would give two back to the system.
            state, both = self._state, backend.empty((2, *shape), np.int64)
            out = [backend.view(shape, np.int64, both, offset) for offset in (0, both.nbytes // 2)]
            if backend.kernels.read_mixture(state.arrays, state.depth, listed, span.start, span.step, *out):
                raise index_error(listed, "positions", limit)
            sources, indices = backend.export(out[0]), backend.export_data(out[1])
        # Unlike arrays without axes, NumPy's scalars can be keys, and every dataset takes them as indices.
        return (sources[()], indices[()]) if type(sources) is np.ndarray and not shape else (sources, indices)

    def counts(self, position: Integer) -> Array:
        """Return how many items each source has given before a position. Divide by `sizes` for its passes.

        Args:
            position: An integer from 0 to 2**62.

        Raises:
            IndexError: The position is negative or too large.
            ValueError: A count does not fit in JAX's 32 bits.
        """
        position, state, backend = _position(position, "position"), self._state, self._backend
        period = next(period for period in reversed(state.periods) if period.start <= position)
        counts = period.at(position)[1][: len(state.sizes)].astype(np.int64)
        with backend.lock:
            return backend.export_data(backend.put(counts))

    def reweighted(self, position: Integer, weights: ArrayLike | None) -> Mixture:
        """Return a mixture that is the same before `position`, and follows other weights from there.

        Each source goes on in its pass. This mixture stays as it is.

        Args:
            position: The first position under the new weights. It must lie after every earlier change.
            weights: One for each source, or None for the sizes.

        Raises:
            ValueError: The position is out of range or not after the last change, or a weight is bad.
        """
        state, later = self._state, object.__new__(type(self))
        periods = _followed_by(state.periods, position, _checked_weights(weights, state.sizes))
        later._backend = open_backend(self._backend.device, self._backend.framework)
        later._state = MixtureState(later._backend, state.sizes, state.key, periods)
        getattr(later, "__dict__", {}).update(getattr(self, "__dict__", {}))
        return later
