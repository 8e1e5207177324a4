"""Per-element logic, compiled for the CPU and for CUDA from this one source.

Arrays arrive as raw pointers. Only operations that IEEE 754 rounds exactly are used, in a fixed
order, so both devices produce the same bits.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# All that compiled code may call, each with the name of its decorator. Numba is told when it is first needed.
DECLARED: list[tuple[Any, str]] = []


def shared(function: Function) -> Function:
    """Compile a small function into each of its callers, on either device."""
    DECLARED.append((function, "shared"))
    return function
