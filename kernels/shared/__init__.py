"""Per-element logic, compiled for the CPU and for CUDA from this one source.

Arrays arrive as raw pointers. Only operations that IEEE 754 rounds exactly are used, in a fixed
order, so both devices produce the same bits.
"""

from numba.extending import register_jitable

shared = register_jitable(forceinline=True, error_model="numpy")
