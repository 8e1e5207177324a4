"""The few machine-level operations that Numba has no spelling for.

In compiled code an array is a pair: a pointer, and the length that `len` gives.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ..shared.layout import FAN
from ..shared.tree import Pointer
from .jit import intrinsic

Builder = Any  # An `ir.IRBuilder`.
Constant = Any  # An int that is known when the code is compiled.

I32, I64 = ir.IntType(32), ir.IntType(64)


def place(builder: Builder, array: Pointer, index: Any = 0, kind: Any = None) -> Any:
    """Return a pointer to `array[index]`, or to a `kind` of value that begins there."""
    element = builder.gep(builder.extract_value(array, 0), [I64(index) if type(index) is int else index])
    return builder.bitcast(element, kind.as_pointer()) if kind else element


def broadcast(builder: Builder, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def _array(builder: Builder, start: Any, length: Any) -> Any:
    pair = ir.LiteralStructType([start.type, I64])(ir.Undefined)
    return builder.insert_value(builder.insert_value(pair, start, 0), length, 1)


@intrinsic
def pointer_at(builder: Builder, address: int, dtype: Any) -> Pointer:
    """An array whose length is unknown, and given as 0."""
    return _array(builder, builder.inttoptr(address, dtype.as_pointer()), I64(0))


@intrinsic
def address_of(builder: Builder, array: Pointer) -> int:
    return builder.ptrtoint(place(builder, array), I64)


@intrinsic
def shifted(builder: Builder, array: Pointer, count: int) -> Pointer:
    """`array[count:]`."""
    return _array(builder, place(builder, array, count), builder.sub(builder.extract_value(array, 1), count))


@intrinsic
def first(builder: Builder, array: Pointer, count: int) -> Pointer:
    """`array[:count]`."""
    return builder.insert_value(array, count, 1)


@intrinsic
def scratch(builder: Builder, count: Constant, dtype: Any) -> Pointer:
    """Uninitialised elements on the caller's stack."""
    with builder.goto_entry_block():
        memory = builder.alloca(dtype, count)
    memory.align = 64
    return _array(builder, memory, I64(count))


@intrinsic
def in_order(builder: Builder) -> None:
    """Keep the compiler from moving a store across this point."""
    builder.fence("seq_cst", "singlethread")


@intrinsic
def prefetch(builder: Builder, array: Pointer, index: int) -> None:
    """Start loading the cache line of `array[index]`. Any address is safe."""
    address = place(builder, array, index, ir.IntType(8))
    kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
    builder.call(function, [address, I32(0), I32(3), I32(1)])


@intrinsic
def count_at_most(builder: Builder, array: Pointer, first: int, bound: float) -> int:
    """How many of the FAN floats from `array[first]` are at most `bound`."""
    # In two halves, since AVX2 is slow to join the results of two comparisons.
    half = FAN // 2
    bounds = broadcast(builder, bound, half)
    counts, halves = [], place(builder, array, first, bounds.type)
    for number in range(2):
        passed = builder.fcmp_ordered("<=", builder.load(builder.gep(halves, [I32(number)]), align=8), bounds)
        counts.append(builder.ctpop(builder.zext(builder.bitcast(passed, ir.IntType(half)), I64)))
    return builder.add(*counts)


@intrinsic
def copy_bytes(builder: Builder, target: Pointer, source: Pointer, count: int) -> None:
    """`memcpy`. A constant count becomes plain loads and stores."""
    ends = [place(builder, array, 0, ir.IntType(8)) for array in (target, source)]
    function = builder.module.declare_intrinsic("llvm.memcpy", [ends[0].type, ends[1].type, I64])
    builder.call(function, [*ends, count, ir.IntType(1)(0)])
