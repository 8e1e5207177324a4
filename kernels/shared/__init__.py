"""Per-element logic, compiled for the CPU and for CUDA from this one source.

Arrays arrive as raw pointers. Only operations that IEEE 754 rounds exactly are used, in a fixed
order, so both devices produce the same bits.
"""

from numba.extending import register_jitable

from .compiler import Function, part


def shared(function: Function) -> Function:
    """Compile a small function into each of its callers, on either device."""
    return part(register_jitable(forceinline=True, error_model="numpy")(function), inline=True)
