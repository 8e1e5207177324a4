"""The one handler through which XLA runs kernels, and the structs of XLA's foreign function interface.

Its first operand is a script of int64: a header, the steps, the links, and then words. A step is a kernel's
number and the first of the words that its `run` takes. A link adds the address of a buffer to a word. The
words are linked in the first result.

Under `vmap` every buffer has the same number of leading axes, and the script runs once for each lane: each
position along them. An operand that all lanes share has length 1 there.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from llvmlite import ir

from ..shared import shared
from ..shared.tree import Pointer
from .intrinsics import I64, Builder, address_of, copy_bytes, place, pointer_at, scratch, shifted
from .jit import intrinsic, kernel

NAME, STEPS, LINKS, WORDS, HEADER = range(5)  # A script's name, and how many it has of each.
# Python's table, which is linked by name so that the handler can be cached. It has the address of each
# kernel's `run` by its number, and first that of `hook`, which answers a `Query` or makes an error for XLA.
TABLE = "arraysample_xla_table"
METADATA = 1  # The type of a `Query`.


def _struct(**fields: type) -> type[ctypes.Structure]:
    """Every struct in jaxlib's include/xla/ffi/api/c_api.h begins with its size and a list of extensions."""
    members = {"size": c_size_t, "extension": c_void_p, **fields}
    return type("Struct", (ctypes.Structure,), {"_fields_": list(members.items())})


# A later XLA may make any of these longer, which moves what follows it within another.
Version = _struct(major=c_int, minor=c_int)
Api = _struct(version=Version)  # Then a pointer of XLA's own, and the function that makes an error.
Buffer = _struct(dtype=c_int, data=c_void_p, rank=c_int64, dims=c_void_p)
Buffers = _struct(count=c_int64, types=c_void_p, buffers=c_void_p)
Frame = _struct(api=c_void_p, context=c_void_p, stage=c_int, operands=Buffers)  # Then the results.
NewError = _struct(message=c_char_p, code=c_int)


class Query(ctypes.Structure):
    """The extension with which XLA asks a handler for its version, in place of running it."""

    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", c_void_p))


_EXTENSION, _OPERANDS, _TYPE = Frame.extension.offset, Frame.operands.offset, Query.type.offset
_BUFFERS, _DATA, _RANK, _DIMS = (
    Buffers.buffers.offset,
    Buffer.data.offset,
    Buffer.rank.offset,
    Buffer.dims.offset,
)


@intrinsic
def _call(builder: Builder, number: int, words: Pointer) -> int:
    """Call a function of the table."""
    start = place(builder, words)
    function = ir.FunctionType(I64, [start.type]).as_pointer()
    table = builder.module.globals.get(TABLE) or ir.GlobalVariable(builder.module, I64, TABLE)
    return builder.call(builder.inttoptr(builder.load(builder.gep(table, [number])), function), [start])


@shared
def _word(address: int) -> int:
    return pointer_at(address, np.int64)[0]


@shared
def _buffer(frame: int, number: int) -> int:
    """Return the address of an operand's `Buffer`, or for `~number` that of a result's."""
    side = frame + _OPERANDS
    if number < 0:
        side, number = side + ((_word(side) + 7) & -8), ~number
    return _word(_word(side + _BUFFERS) + 8 * number)


@shared
def _part(buffer: int, lanes: Pointer, lane: int, size: int) -> int:
    """Return the address of a lane's part of a buffer. That part has one axis, and `size` bytes."""
    address, dims = _word(buffer + _DATA), pointer_at(_word(buffer + _DIMS), np.int64)
    for axis in range(_word(buffer + _RANK) - 2, -1, -1):
        if dims[axis] > 1:
            address += lane % lanes[axis] * size
        size *= dims[axis]
        lane //= lanes[axis]
    return address


@shared
def _hook(frame: int, name: int, step: int, fault: int, words: int) -> int:
    told = scratch(5, np.int64)
    told[0], told[1], told[2], told[3], told[4] = frame, name, step, fault, words
    return _call(0, told)


@kernel()
def xla_handler(frame: int) -> int:
    """Run the script up to the first fault. Return 0, or the address of XLA's error."""
    extension = _word(frame + _EXTENSION)
    if extension and pointer_at(extension + _TYPE, np.int32)[0] == METADATA:
        return _hook(frame, 0, 0, 0, 0)
    script, linked = pointer_at(_word(_buffer(frame, 0) + _DATA), np.int64), _buffer(frame, ~0)
    steps = shifted(script, HEADER)
    links = shifted(steps, 2 * script[STEPS])
    lanes, count = pointer_at(_word(linked + _DIMS), np.int64), 1
    for axis in range(_word(linked + _RANK) - 1):
        count *= lanes[axis]
    for lane in range(count):
        words = pointer_at(_part(linked, lanes, lane, 8 * script[WORDS]), np.int64)
        copy_bytes(words, shifted(links, 3 * script[LINKS]), 8 * script[WORDS])
        for at in range(0, 3 * script[LINKS], 3):
            words[links[at]] += _part(_buffer(frame, links[at + 1]), lanes, lane, links[at + 2])
        for step in range(script[STEPS]):
            arguments = shifted(words, steps[2 * step + 1])
            fault = _call(steps[2 * step], arguments)
            if fault:
                return _hook(frame, script[NAME], step, fault, address_of(arguments))
    return 0
