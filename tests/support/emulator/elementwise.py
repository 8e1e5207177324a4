"""Run the body of a `cupy.ElementwiseKernel` on the host."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from tests.support.emulator.compiler import KernelError, header, load

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}
# For each argument: its dtype, and whether it is a scalar.
Types = tuple[tuple[np.dtype, bool], ...]


def prepare(
    kernel: cupy.ElementwiseKernel, arguments: Sequence[Any], size: int | None
) -> tuple[Types, list[np.ndarray], int]:
    """Check a call as CuPy does. Return its types, its arguments as arrays, and its element count."""
    dtypes = tuple(a.dtype if isinstance(a, np.ndarray) else None for a in arguments)
    inputs, outputs, _ = kernel._decide_params_type(dtypes[: kernel.nin], dtypes[kernel.nin :])
    arrays = [np.asarray(a, dtype) for a, dtype in zip(arguments, inputs + outputs, strict=True)]
    looped = {
        array.shape
        for array, dtype, parameter in zip(arrays, dtypes, kernel.params, strict=False)
        if dtype is not None and not parameter.raw
    }
    if len(looped) != (size is None) or not all(array.flags.c_contiguous for array in arrays):
        raise KernelError(f"{kernel.name} needs contiguous arrays, and either one looped shape or a size")
    types = tuple((array.dtype, dtype is None) for array, dtype in zip(arrays, dtypes, strict=True))
    return types, arrays, int(np.prod(looped.pop())) if size is None else size


def run(kernel: cupy.ElementwiseKernel, types: Types, arrays: list[np.ndarray], size: int, seed: int) -> None:
    buffers = b"".join(struct.pack("Qq", array.ctypes.data, array.size) for array in arrays)
    problem = size and _compile(kernel, types)(buffers, ctypes.c_int64(size), ctypes.c_int64(seed))
    if problem:
        raise KernelError(f"{kernel.name}: {problem.decode()}")


@functools.cache
def _compile(kernel: cupy.ElementwiseKernel, types: Types) -> Callable[..., bytes | None]:
    typedefs, before, inside = {}, [], []
    for k, (parameter, (dtype, scalar)) in enumerate(zip(kernel.params, types, strict=False)):
        if parameter.dtype is None:
            typedefs[parameter.ctype] = f"typedef {C_TYPES[dtype.name]} {parameter.ctype};"
        element = "const " * parameter.is_const + C_TYPES[dtype.name]
        array = f"Checked<{element}>{{_buffers[{k}]}}"
        if scalar:
            before.append(f"{element} {parameter.name} = {array}[0];")
        elif parameter.raw:
            before.append(f"auto {parameter.name} = {array};")
        else:
            inside.append(f"{element}& {parameter.name} = {array}[i];")
    function = load(
        f"""{header("elementwise.hpp")}
        {" ".join(typedefs.values())}
        {kernel.preamble}
        extern "C" const char* launch(const Buffer* _buffers, ptrdiff_t _size, ptrdiff_t _seed) try {{
            {" ".join(before)}
            FOR_EACH_ELEMENT(i, _size, _seed) {{
                {" ".join(inside)}
                {kernel.operation};
            }}
            return nullptr;
        }} catch (const char* message) {{
            return message;
        }}"""
    ).launch
    function.restype = ctypes.c_char_p
    return function
