"""An emulated GPU, on which the CUDA backend runs the kernels that ship.

It checks bounds, alignment, argument types, barriers and the order between streams, and interleaves
threads at random. It models neither weak memory ordering nor speed. It needs CuPy and g++, but no driver.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tests.support.emulator.compiler import KernelError

if TYPE_CHECKING:
    from tests.support.emulator.gpu import Gpu

__all__ = ["KernelError", "emulated_gpu"]


@contextlib.contextmanager
def emulated_gpu(devices: int = 1, seed: int = 0, edit: Callable[[str], str] | None = None) -> Iterator[Gpu]:
    """Make CuPy, and so `device="cuda"`, use an emulated GPU. `seed` decides the order of its threads."""
    # Imported late, so that tests of the CPU run without CuPy.
    from tests.support.emulator.cupy_double import installed
    from tests.support.emulator.gpu import Gpu

    gpu = Gpu(devices, seed, edit)
    with installed(gpu):
        yield gpu
        gpu.drain()
