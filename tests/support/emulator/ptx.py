"""Run a PTX kernel on the host, with the arguments of a launch."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Sequence

import numpy as np

from tests.support.emulator.compiler import KernelError, load
from tests.support.emulator.translate import to_cpp

Argument = np.ndarray | np.generic | int | float | None


class PtxKernel:
    def __init__(self, ptx: str) -> None:
        self.name = re.findall(r"\.entry (\w+)", ptx)[0]
        # PTX has no pointer types, so the build records them in a comment.
        self.signature = re.findall(r"// Signature: (.*)", ptx)[0].split(", ")
        self.function = load(to_cpp(ptx)).launch
        self.function.restype = ctypes.c_char_p

    def run(self, blocks: int, threads: int, arguments: Sequence[Argument], seed: int) -> None:
        """Run the kernel. It may touch the bytes of the arrays in `arguments`, and no others."""
        if len(arguments) != len(self.signature):
            raise KernelError(f"{self.name} takes {len(self.signature)} arguments, not {len(arguments)}")
        words = b"".join(map(self._word, self.signature, arguments))
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        extents = b"".join(struct.pack("2Q", a.ctypes.data, a.ctypes.data + a.nbytes) for a in arrays)
        problem = self.function(blocks, threads, words, extents, len(arrays), ctypes.c_uint64(seed))
        if problem:
            raise KernelError(f"{self.name}: {problem.decode()}")

    def check_packed(self, arguments: Sequence[Argument], words: bytes) -> None:
        for number, (parameter, value) in enumerate(zip(self.signature, arguments, strict=True)):
            empty = isinstance(value, np.ndarray) and not value.size
            if self._word(parameter, value) != words[8 * number : 8 * number + 8] and not empty:
                raise KernelError(f"{self.name}: `{parameter}` was packed wrongly")

    def _word(self, parameter: str, value: Argument) -> bytes:
        """Return the eight bytes of a parameter. An array goes as a bare address, so types must match."""
        kind = parameter.split()[0]
        if kind.endswith("*"):
            if value is None:
                return bytes(8)
            if (
                isinstance(value, np.ndarray)
                and kind[:-1] in (value.dtype, "uint8")
                and value.flags.c_contiguous
            ):
                return struct.pack("Q", value.ctypes.data)
        elif kind == "float64":
            if type(value) in (float, np.float64):
                return struct.pack("d", value)
        elif type(value) in (int, np.int64, np.uint64):
            return struct.pack("q" if kind == "int64" else "Q", value)
        raise KernelError(f"{self.name}: `{parameter}` was given {value!r}")


@functools.cache
def kernel_from(ptx: str) -> PtxKernel:
    return PtxKernel(ptx)
