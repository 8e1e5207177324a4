"""What every kernel uses: loops over the grid, atomics and rejecting a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda
from numba.cuda.extending import intrinsic

from ...shared import shared
from ..protocol import CODE, LIMIT, POSITION, REJECTED, TICKET, VALUE

KERNELS: list[Callable[..., None]] = []


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Mark a function to be built into a PTX file of its name."""
    KERNELS.append(function)
    return function


@intrinsic
def shifted(_typing: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, count), lambda _context, builder, _signature, a: builder.gep(a[0], [a[1]])


def _atomic(operation: str) -> Any:
    """Numba's own atomics take arrays, and these kernels have only pointers."""

    @intrinsic
    def atomic(_typing: Any, pointer: Any, index: Any, value: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, a: Any) -> Any:
            return builder.atomic_rmw(operation, builder.gep(a[0], [a[1]]), a[2], "monotonic")

        return pointer.dtype(pointer, index, pointer.dtype), generate

    return atomic


atomic_add, atomic_max, atomic_min = _atomic("add"), _atomic("max"), _atomic("min")


@shared
def thread() -> int:
    return cuda.grid(1)


@shared
def threads() -> int:
    return cuda.gridsize(1)


@shared
def reject(call: tuple, code: int, position: int, value: int, limit: int) -> None:
    """Hold back the writes of this call and of later ones. The first thread to do so tells the host."""
    status, report, ticket = call
    if atomic_max(status, REJECTED, ticket) == 0 and report[TICKET] == 0:
        report[CODE] = code
        report[POSITION] = position
        report[VALUE] = value
        report[LIMIT] = limit
        report[TICKET] = ticket
