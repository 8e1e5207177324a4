"""Calling kernels by name from JAX code. Their annotations say what is read, written and converted."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._buffers.gather import Part
from ..._schema.fields import Field
from ...kernels.cpu import KERNELS
from ...kernels.shared.columns import Column, as_words
from ...kernels.shared.signatures import Parameter, parameters_of
from ._inputs import as_pairs
from ._lanes import run_program
from ._program import Array, Columns, Entries, Group, Memory, Program, Step, Table

_BYTES, _INT64 = np.dtype(np.uint8), np.dtype(np.int64)
_parameters = functools.cache(lambda kernel: parameters_of(KERNELS[kernel].function))


class Call:
    """Notes calls of kernels, which `results` then makes one call of XLA's. A fault stops it there."""

    def __init__(self, platform: str, entries: Entries, leaves: Mapping[str, jax.Array]) -> None:
        self._platform, self._entries, self._leaves = platform, entries, leaves
        self._held: dict[str, Array] = {}
        self._arrays: list[Memory] = []
        self._operands: list[jax.Array | np.ndarray] = []
        self._steps: list[Step] = []

    def _new(self, length: int, dtype: Any, given: bool) -> Array:
        self._arrays.append(Memory(length, np.dtype(dtype), given, not given))
        return Array(len(self._arrays) - 1, np.dtype(dtype))

    def empty(self, length: int, dtype: Any) -> Array:
        """Return an array for a kernel to fill. It may have 64 bits whether or not x64 is on."""
        if jax.dtypes.canonicalize_dtype(dtype) == dtype:
            return self._new(length, dtype, False)
        return self._new(2 * length, np.uint32, False)._replace(dtype=np.dtype(dtype))

    def hold(self, flat: jax.Array | np.ndarray) -> Array:
        """Return an operand as an array that several kernels can share, and `results` can give back."""
        # JAX may read a NumPy array in place, after the caller has gone on to reuse it.
        self._operands.append(flat.copy() if isinstance(flat, np.ndarray) else flat)
        return self._new(flat.size, flat.dtype, True)

    def leaves(self, *names: str) -> list[Any]:
        """`hold` for some of the object's own arrays, by name. One that it lacks is None."""
        for name in names:
            if name in self._leaves and name not in self._held:
                self._held[name] = self.hold(self._leaves[name])
        return list(map(self._held.get, names))

    def wide(self, flat: jax.Array | np.ndarray) -> Array:
        """`hold` for indices or values, which come with 32 bits, with 64, or as pairs of uint32."""
        if flat.dtype not in (np.int32, np.float32):
            return self.hold(flat)
        wide = self.empty(flat.size, f"{flat.dtype.kind}8")
        self.run(f"widen_{flat.dtype}", self.hold(flat), wide)
        return wide

    def run(self, kernel: str, *arguments: Any) -> None:
        """Note a call. A flat array of JAX's or NumPy's is held first, and None is an empty one."""
        pairs = zip(_parameters(kernel), arguments, strict=True)
        step = Step(kernel, tuple(self._argument(*pair) for pair in pairs))
        self._steps.append(step)

    def _argument(self, parameter: Parameter, given: Any) -> Any:
        if parameter.members:
            return Group(tuple(map(self._argument, parameter.members, given)))
        if isinstance(given, (jax.Array, np.ndarray)):
            given = self.hold(given) if parameter.dtype in (given.dtype, "uint8") else self.wide(given)
        if given is None:
            return Array(None, np.dtype(parameter.dtype))
        if not isinstance(given, Array):
            return given if parameter.is_array else np.dtype(parameter.dtype).type(given).item()
        if given.dtype not in (parameter.dtype, np.uint32) and parameter.dtype != "uint8":
            raise TypeError(f"A kernel takes {parameter.name} as {parameter.dtype}, not as {given.dtype}.")
        if parameter.mutable:
            self._arrays[given.number] = self._arrays[given.number]._replace(written=True)
        return given._replace(dtype=np.dtype(parameter.dtype))

    def columns(
        self, fields: Sequence[Field], columns: Sequence[Column], flats: Sequence[Any]
    ) -> tuple[Any, Any]:
        """Return the `source` and `columns` with which a kernel stores new values of some fields."""
        arrays = list(map(self.hold, flats))
        if self._platform == "cuda":
            source = tuple(zip(arrays, (field.size for field in fields), strict=True))
            return source, Columns(tuple(fields), tuple(columns))
        words: list[int | Array] = []
        for column, array in zip(columns, arrays, strict=True):
            words += column._replace(start=array, step=column.size)  # type: ignore[arg-type]
        return None, Table(tuple(words))

    def gather(self, rows: Array, slots: Array, parts: Sequence[Part]) -> list[Array]:
        """Return each part of a ring as an array of its own."""
        outs = [self.empty(math.prod(shape + field.shape), field.dtype) for field, _, shape in parts]
        if self._platform == "cpu":  # In an `out` that begins at 0, a column's start is an address.
            columns = map(Part.column, parts, outs)  # type: ignore[arg-type]
            self.run("gather", rows, slots, Table(tuple(itertools.chain(*columns))), None)
        elif parts:
            words = self.hold(as_pairs(as_words(part.column(0) for part in parts)))._replace(dtype=_INT64)
            self._steps.append(
                Step("gather", (rows._replace(dtype=_BYTES), slots, words, Group(tuple(outs))))
            )
        return outs

    def _narrowed(self, wide: Array) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(wide.dtype)
        if dtype == wide.dtype:
            return wide
        narrow = self.empty(self._arrays[wide.number].length // 2, dtype)
        self.run(f"narrow_{wide.dtype}", wide, narrow)
        return narrow

    def results(self, *arrays: Array, faults: int | None = None) -> list[jax.Array]:
        """Make the calls, and return some arrays as they are afterwards. Without x64 they have 32 bits.

        What is written is changed in place, if nothing needs it as it was.
        """
        numbers = [self._narrowed(array).number for array in arrays]
        program = Program(self._platform, self._entries, tuple(self._arrays), tuple(self._steps), faults)
        found = dict(zip(program.operands(), self._operands, strict=True))
        if math.prod(self._entries.shape):
            found.update(zip(program.results(), run_program(program, self._operands), strict=True))
        return [found[n] if n in found else jnp.zeros(*self._arrays[n][:2]) for n in numbers]

    def changed(self) -> dict[str, jax.Array]:
        """Make the calls, and return the object's arrays that they write."""
        written = {name: array for name, array in self._held.items() if self._arrays[array.number].written}
        faults = None
        if (before := self._leaves.get("faults")) is not None:
            # A GPU drops every change after a refusal, and the last word counts them.
            written["faults"] = self.hold(before.at[-1].add(before.any().astype(before.dtype)))
            faults = written["faults"].number
            self._arrays[faults] = self._arrays[faults]._replace(written=True)
        return dict(zip(written, self.results(*written.values(), faults=faults), strict=True))

    def compute(self, dtype: type, kernel: str, *arguments: Any) -> jax.Array:
        """End with a kernel whose last array has a number for each entry, and return that."""
        out = self.empty(math.prod(self._entries.shape), dtype)
        self.run(kernel, *arguments, out)
        return self.results(out)[0].reshape(self._entries.shape)
