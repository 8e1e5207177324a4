"""How XLA calls a kernel: the structs of its foreign function interface, and finding one lane's arrays.

Under `vmap` every array has the same number of leading axes, and a lane is one position along them. An
operand that all lanes share has length 1 there. 64-bit numbers may come as pairs of uint32, since JAX has no
wider type without x64.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from llvmlite import ir

from ..shared import shared
from ..shared.layout import COUNTER, KEY, OK
from ..shared.tree import Pointer
from .intrinsics import I64, Builder, address_of, pointer_at, shifted
from .jit import intrinsic, kernel, routine


def _struct(**fields: type) -> type[ctypes.Structure]:
    """Every struct in jaxlib's include/xla/ffi/api/c_api.h begins with its size and a list of extensions."""
    members = {"size": c_size_t, "extension": c_void_p, **fields}
    return type("Struct", (ctypes.Structure,), {"_fields_": list(members.items())})


Version = _struct(major=c_int, minor=c_int)
Api = _struct(version=Version, internal=c_void_p, create_error=ctypes.CFUNCTYPE(c_void_p, c_void_p))
Buffer = _struct(dtype=c_int, data=c_void_p, rank=c_int64, dims=c_void_p)
Buffers = _struct(count=c_int64, types=c_void_p, buffers=c_void_p)
Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, values=c_void_p)
Frame = _struct(
    api=c_void_p, context=c_void_p, stage=c_int, operands=Buffers, results=Buffers, attributes=Attributes
)
NewError = _struct(message=c_char_p, code=c_int)


class Metadata(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("version", Version), ("traits", ctypes.c_uint32))


class Query(ctypes.Structure):
    """The extension with which XLA asks a handler for its `Metadata`, in place of running it."""

    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", c_void_p))


S32, S64, U32, F32, F64 = 4, 5, 8, 11, 12  # XLA's numbers for dtypes.

# The same structs in 64-bit words.
_EXTENSION = Frame.extension.offset // 8
_OPERANDS, _RESULTS = Frame.operands.offset // 8, Frame.results.offset // 8
_COUNT, _BUFFERS = Buffers.count.offset // 8, Buffers.buffers.offset // 8
_DTYPE, _DATA, _RANK, _DIMS = (
    getattr(Buffer, name).offset // 8 for name in ("dtype", "data", "rank", "dims")
)

# The first operand, `settings`, has these int64. SHAPE is the entries' rank, and their shape follows.
# OPTION means what each handler says. LIMIT bounds the indices, and BOUND is the bits of the largest value.
# COLUMNS is the number of a buffer's fields that the call copies.
ENTRIES, OPTION, LIMIT, BOUND, NAME, COLUMNS, SHAPE = 0, 1, 2, 3, 4, 5, 6

# Python's part: `hook(frame, fault, settings, scratch)` answers a `Query`, or returns an error for XLA. It is
# linked by name, since an address would keep Numba from caching the handlers.
HOOK = "arraysample_xla_hook"


@intrinsic
def _hook(builder: Builder, frame: int, fault: int, settings: int, scratch: int) -> int:
    function = builder.module.globals.get(HOOK) or ir.Function(
        builder.module, ir.FunctionType(I64, [I64] * 4), HOOK
    )
    return builder.call(function, [frame, fault, settings, scratch])


Lane = tuple[int, int]  # The address of a `Frame`, and the number of a lane.


@shared
def _word(address: int, number: int) -> int:
    return pointer_at(address, np.int64)[number]


@shared
def _buffer(frame: int, side: int, number: int) -> int:
    return _word(_word(frame, side + _BUFFERS), number)


@shared
def _dtype(buffer: int) -> int:
    return pointer_at(buffer + 8 * _DTYPE, np.int32)[0]


@routine
def _part(lane: Lane, buffer: int, size: int) -> int:
    """Return the address of a lane's part of a buffer. That part has one axis, and `size` bytes."""
    frame, rest = lane
    lanes, dims = _word(_buffer(frame, _RESULTS, 0), _DIMS), _word(buffer, _DIMS)
    address = _word(buffer, _DATA)
    for axis in range(_word(buffer, _RANK) - 2, -1, -1):
        if _word(dims, axis) > 1:
            address += rest % _word(lanes, axis) * size
        size *= _word(dims, axis)
        rest //= _word(lanes, axis)
    return address


@routine
def _data(lane: Lane, buffer: int) -> int:
    """`_part` for a buffer of 32-bit or 64-bit numbers."""
    length = _word(_word(buffer, _DIMS), _word(buffer, _RANK) - 1)
    return _part(lane, buffer, length * (8 if _dtype(buffer) == S64 or _dtype(buffer) == F64 else 4))


@shared
def field_in(lane: Lane, number: int, size: int) -> int:
    """Return the address of an operand of any dtype, which has `size` bytes in each lane."""
    return _part(lane, _buffer(lane[0], _OPERANDS, number), size)


@shared
def field_out(lane: Lane, number: int, size: int) -> int:
    return _part(lane, _buffer(lane[0], _RESULTS, number), size)


@shared
def operand(lane: Lane, number: int, dtype: type) -> Pointer:
    return pointer_at(_data(lane, _buffer(lane[0], _OPERANDS, number)), dtype)


@shared
def result(lane: Lane, number: int, dtype: type) -> Pointer:
    return pointer_at(_data(lane, _buffer(lane[0], _RESULTS, number)), dtype)


@routine
def scratch_of(lane: Lane) -> tuple[Pointer, Pointer]:
    """Return the last result: room for ENTRIES int64, then ENTRIES + 1 float64, and then a plan of COLUMNS.

    After a fault it holds the indices and values that were refused, and then the largest value allowed.
    """
    indices = result(lane, _word(lane[0], _RESULTS + _COUNT) - 1, np.int64)
    return indices, pointer_at(address_of(shifted(indices, operand(lane, 0, np.int64)[ENTRIES])), np.float64)


@shared
def _widen(lane: Lane, number: int, count: int, out: Pointer, narrow: type, wide: type) -> None:
    buffer = _buffer(lane[0], _OPERANDS, number)
    is_narrow, address = _dtype(buffer) == S32 or _dtype(buffer) == F32, _data(lane, buffer)
    for j in range(count):
        out[j] = pointer_at(address, narrow)[j] if is_narrow else pointer_at(address, wide)[j]


@shared
def take_indices(lane: Lane, number: int, count: int, out: Pointer) -> None:
    _widen(lane, number, count, out, np.int32, np.int64)


@shared
def take_values(lane: Lane, number: int, count: int, out: Pointer) -> None:
    _widen(lane, number, count, out, np.float32, np.float64)


@shared
def take_key(lane: Lane, number: int, stream: Pointer) -> None:
    stream[KEY], stream[COUNTER] = operand(lane, number, np.int64)[0], 0


@routine
def give(lane: Lane, numbers: Pointer, count: int) -> None:
    """Copy int64 or float64 to the first result, which has 32 bits without x64."""
    buffer = _buffer(lane[0], _RESULTS, 0)
    dtype, address = _dtype(buffer), _data(lane, buffer)
    integers, reals = pointer_at(address_of(numbers), np.int64), pointer_at(address_of(numbers), np.float64)
    for j in range(count):
        if dtype == S32:
            pointer_at(address, np.int32)[j] = integers[j]
        elif dtype == F32:
            pointer_at(address, np.float32)[j] = reals[j]
        else:
            pointer_at(address, np.int64)[j] = integers[j]


def handler_of(body: Callable[[Lane, Pointer], int]) -> None:
    """Declare the kernel `xla_<name>`, which runs `body(lane, settings)` on each lane, up to a fault."""
    shared(body)

    def handler(frame: int) -> int:
        if _word(frame, _EXTENSION):
            return _hook(frame, OK, 0, 0)
        first, lanes = _buffer(frame, _RESULTS, 0), 1
        for axis in range(_word(first, _RANK) - 1):
            lanes *= _word(_word(first, _DIMS), axis)
        error = 0
        for number in range(lanes):
            lane = frame, number
            settings = operand(lane, 0, np.int64)
            fault = body(lane, settings)
            if fault:
                error = _hook(frame, fault, address_of(settings), address_of(scratch_of(lane)[0]))
                break
        return error

    handler.__name__ = handler.__qualname__ = f"xla_{body.__name__}"
    kernel()(handler)
