"""What every kernel uses: loops over the grid, atomics and rejecting a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import cuda, types
from numba.cuda.extending import intrinsic

from ...shared import shared
from ...shared.layout import BAD_INDEX
from ...shared.signatures import Bytes, Ints
from ...shared.tree import bad_index
from ..protocol import ARRAYS, CODE, LIMIT, POSITION, REJECTED, TICKET, VALUE

Call = tuple[Ints, Ints, int]  # `status`, `report` and the ticket, with which a kernel can reject a call.
Draws = tuple[int, int]  # A stream's key and counter.
Arrays: Any = tuple[(Bytes,) * ARRAYS]  # type: ignore[misc]

KERNELS: dict[Callable[..., None], bool] = {}  # Whether each is a twin.


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Mark a function to be built into a PTX file of its name. Its arrays are bare pointers."""
    KERNELS[function] = False
    return function


def twin(function: Callable[..., None]) -> Callable[..., None]:
    """`kernel` for one that `kernels.cuda.twins` launches. Its arrays have a `len`."""
    KERNELS[function] = True
    return function


@intrinsic
def shifted(_typing: Any, array: Any, count: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, a: Any) -> Any:
        if not isinstance(a[0].type, ir.LiteralStructType):
            return builder.gep(a[0], [a[1]])
        return builder.insert_value(a[0], builder.gep(builder.extract_value(a[0], 0), [a[1]]), 0)

    return array(array, count), generate


@intrinsic
def address_of(_typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _context, builder, _types, a: builder.ptrtoint(a[0], ir.IntType(64))


def _copier(bits: int) -> Any:
    @intrinsic
    def copy(_typing: Any, target: Any, origin: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, a: Any) -> None:
            word = ir.IntType(bits).as_pointer()
            builder.store(builder.load(builder.bitcast(a[1], word)), builder.bitcast(a[0], word))

        return types.void(target, origin), generate

    return copy


copy_four, copy_eight = _copier(32), _copier(64)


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
def reject(call: Call, code: int, position: int, value: int, limit: int) -> None:
    """Hold back the writes of this call and of later ones. The first thread to do so tells the host."""
    status, report, ticket = call
    if atomic_max(status, REJECTED, ticket) == 0 and report[TICKET] == 0:
        report[CODE] = code
        report[POSITION] = position
        report[VALUE] = value
        report[LIMIT] = limit
        report[TICKET] = ticket


@shared
def own(scratch: Any) -> Any:
    """Return this thread's part of a twin's scratch."""
    return shifted(scratch, thread() * len(scratch))


@shared
def check_indices(indices: Ints, limit: int, call: Call) -> None:
    for j in range(thread(), len(indices), threads()):
        if bad_index(indices[j], limit):
            reject(call, BAD_INDEX, j, indices[j], limit)
