"""Loading the PTX kernels, and packing their arguments. CuPy's own launch makes an object of each."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...kernels import cuda
from .tensors import TorchArray

_FOLDER = Path(cuda.__file__).parent / "ptx"


class Packed:
    """Room for one launch's arguments. CUDA takes `pointers`, the address of a list of their addresses."""

    __slots__ = ("_addresses", "pointers", "words")

    def __init__(self, count: int) -> None:
        self.words = (ctypes.c_int64 * count)()
        first = ctypes.addressof(self.words)
        self._addresses = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        self.pointers = ctypes.addressof(self._addresses)


class Kernel:
    """`start` is `cuLaunchKernel` for this kernel. When it returns, its `Packed` can go back to `spare`."""

    def __init__(self, name: str, launch: Callable[..., None]) -> None:
        path = _FOLDER / f"{name}.ptx"
        kinds = [
            each.split()[0] for each in re.findall(r"// Signature: (.*)", path.read_text())[0].split(", ")
        ]
        self._arrays = [place for place, kind in enumerate(kinds) if kind.endswith("*")]
        self._pack_into = struct.Struct(
            "".join("d" if kind == "float64" else "q" for kind in kinds)
        ).pack_into
        self._function = sys.modules["cupy"].RawModule(path=str(path)).get_function(name).kernel
        self.start = functools.partial(launch, self._function.ptr)
        self.spare: list[Packed] = []

    def pack(self, arguments: tuple[Any, ...]) -> Packed:
        words = list(arguments)
        for place in self._arrays:
            array = words[place]
            words[place] = (
                0 if array is None else array.address if type(array) is TorchArray else array.data.ptr
            )
        try:
            packed = self.spare.pop()
        except IndexError:
            packed = Packed(len(words))
        self._pack_into(packed.words, 0, *words)
        return packed


class Kernels(dict[str, Kernel]):
    """One GPU's kernels by name. Each is loaded on its first use, for which that GPU must be selected."""

    def __init__(self, launch: Callable[..., None]) -> None:
        self._launch = launch

    def __missing__(self, name: str) -> Kernel:
        return self.setdefault(name, Kernel(name, self._launch))


@functools.cache
def kernels_on(_ordinal: int, launch: Callable[..., None]) -> Kernels:
    return Kernels(launch)
