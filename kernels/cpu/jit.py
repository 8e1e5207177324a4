"""The decorators that declare CPU code, and the entries through which Python calls it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..shared import DECLARED, Function
from ..shared.signatures import parameters_of
from . import loader, pool

KERNELS: dict[str, Kernel] = {}


def routine(function: Function) -> Function:
    """Declare a function that is compiled once, rather than into each of its callers."""
    DECLARED.append((function, "routine"))
    return function


def intrinsic(function: Callable[..., Any]) -> Any:
    """Declare an operation as a function that writes its LLVM IR. Callers leave out the `builder`.

    Its annotations are the operation's types. A `Pointer` that it returns has the elements of its `dtype`,
    or else of its first argument.
    """
    DECLARED.append((function, "intrinsic"))
    return function


class Kernel:
    """A routine whose annotations say how to call it from Python or XLA. `kernel` explains the rest."""

    def __init__(
        self,
        function: Callable[..., Any],
        work: str | Callable[..., int] | None,
        scratch: Callable[..., Sequence[int]] | None,
        parts: Sequence[str],
    ) -> None:
        self.function, self.work, self.scratch, self.parts = routine(function), work, scratch, parts
        self.name, self.names = function.__name__, list(inspect.signature(function).parameters)

    def code(self) -> loader.Code:
        """Return its machine code, which the first call loads or compiles."""
        return loader.load(self.function, self.work)

    def entry(self) -> Callable[..., Any]:
        """Return what Python calls. That is a C function, unless the kernel has `scratch` or `parts`."""
        entry = self.code().entry
        if self.scratch:
            entry = self._with_scratch(entry, self.scratch)
        if self.parts:
            entry = pool.in_parts(entry, self.names.index("stream"), list(map(self.names.index, self.parts)))
        return entry

    def of_arguments(self, function: Callable[..., Any]) -> Callable[[Sequence[Any]], Any]:
        """Turn a function of the parameters that it names into one of a call's arguments."""
        positions = list(map(self.names.index, inspect.signature(function).parameters))
        return lambda arguments: function(*[arguments[position] for position in positions])

    def _with_scratch(self, entry: Callable[..., Any], scratch: Callable[..., Any]) -> Callable[..., Any]:
        lengths_of, dtypes = self.of_arguments(scratch), [each.dtype for each in parameters_of(self.function)]
        return lambda *arguments: entry(
            *arguments, *map(np.empty, lengths_of(arguments), dtypes[len(arguments) :])
        )


def kernel(
    work: str | Callable[..., int] | None = None,
    *,
    scratch: Callable[..., Sequence[int]] | None = None,
    parts: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Declare a routine that Python calls as `entries.<its name>`. Compiled code calls it as any other.

    Args:
        work: How long a call takes, in draws, so that a long one lets go of the GIL: the name of an array
            that is as long, or a function, to be compiled, of the parameters that it names.
        scratch: A Python function of the parameters that it names. It gives the lengths of the kernel's last
            arrays, which callers leave out.
        parts: The arrays that are cut to share a large draw among threads. The last has an entry a draw.
    """

    def declare(function: Function) -> Function:
        if function.__name__ in KERNELS:
            raise ValueError(f"Two kernels are named {function.__name__}.")
        KERNELS[function.__name__] = Kernel(function, work, scratch, parts)
        return function

    return declare


class Entries:
    """Has each kernel's entry as an attribute. Looking one up loads it."""

    def __getattr__(self, name: str) -> Any:
        if name not in KERNELS:
            raise AttributeError(f"No kernel is named {name}.")
        return vars(self).setdefault(name, KERNELS[name].entry())

    def load(self, *names: str) -> None:
        """Load some kernels now, so that no later call has to."""
        for name in names:
            getattr(self, name)


entries = Entries()
