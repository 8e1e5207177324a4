"""The few machine-level operations that Numba has no spelling for."""

from __future__ import annotations

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..shared.layout import FAN

# Work, in draws, from which a kernel lets other threads run. Winning the GIL back from a busy thread
# takes milliseconds, so short calls keep it.
BULK = 32_768

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH = 0x8040  # The bits of its control register that take denormal inputs and results for zero.
_CALLER = types.Tuple((types.voidptr, types.int32))  # The thread state, if released, and that register.

_BYTES = ir.IntType(8).as_pointer()
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)


def _call(builder: Any, name: str, returns: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def pointer(_typing: Any, array: Any) -> Any:
    """The start of a contiguous array. Indexing it has no wrap-around test, as on the GPU."""
    if array.layout != "C":
        return None

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def pointer_at(_typing: Any, _address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_data_type(dtype.dtype).as_pointer())

    return types.CPointer(dtype.dtype)(types.int64, dtype), generate


@intrinsic
def address_of(_typing: Any, start: Any) -> Any:
    return types.int64(start), lambda _context, builder, _signature, a: builder.ptrtoint(a[0], _I64)


@intrinsic
def in_order(_typing: Any) -> Any:
    """Keep the compiler from moving a store across this point."""

    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        builder.fence("seq_cst", "singlethread")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def shifted(_typing: Any, start: Any, _count: Any) -> Any:
    """The pointer `count` elements after `start`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return start(start, types.int64), generate


@intrinsic(prefer_literal=True)
def scratch(_typing: Any, count: Any, dtype: Any) -> Any:
    """A constant number of uninitialised elements on the caller's stack."""

    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        memory = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype.dtype)(count, dtype), generate


@intrinsic
def prefetch(_typing: Any, start: Any, _index: Any) -> Any:
    """Start loading the cache line of `start[index]`. Any address is safe."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), _BYTES)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _I32(0), _I32(3), _I32(1)])
        return context.get_dummy_value()

    return types.void(start, types.int64), generate


@intrinsic
def count_at_most(_typing: Any, start: Any, _first: Any, _bound: Any) -> Any:
    """How many of the FAN floats from `start[first]` are at most `bound`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        # In two halves, since AVX2 is slow to join the results of two comparisons.
        half = FAN // 2
        vector = ir.VectorType(ir.DoubleType(), half)
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), vector.as_pointer())
        bound = builder.insert_element(vector(ir.Undefined), arguments[2], _I32(0))
        bounds = builder.shuffle_vector(bound, bound, ir.VectorType(_I32, half)(None))
        counts = []
        for number in range(2):
            passed = builder.fcmp_ordered(
                "<=", builder.load(builder.gep(address, [_I32(number)]), align=8), bounds
            )
            counts.append(builder.ctpop(builder.zext(builder.bitcast(passed, ir.IntType(half)), _I64)))
        return builder.add(*counts)

    return types.int64(start, types.int64, types.float64), generate


@intrinsic
def copy_bytes(_typing: Any, target: Any, source: Any, _count: Any) -> Any:
    """`memcpy`. A constant count becomes plain loads and stores."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        cgutils.raw_memcpy(builder, *arguments, 1)
        return context.get_dummy_value()

    return types.void(target, source, types.int64), generate


def _set_float_mode(builder: Any, caller: Any, mode: Any) -> None:
    """Load `mode` into x86's control register, if the `caller`'s mode flushes denormals."""
    with builder.if_then(
        builder.icmp_unsigned("!=", builder.and_(caller, _I32(_FLUSH)), _I32(0)), likely=False
    ):
        word = cgutils.alloca_once_value(builder, mode)
        _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [builder.bitcast(word, _BYTES)])


@intrinsic
def begin_work(_typing: Any, _work: Any) -> Any:
    """Let go of the GIL if `work` is bulk, and stop flushing denormals to zero, as JAX's threads do.

    Every path from here must pass the result to `end_work`.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        state, word = (
            cgutils.alloca_once_value(builder, _BYTES(None)),
            cgutils.alloca_once_value(builder, _I32(0)),
        )
        with builder.if_then(builder.icmp_signed(">=", arguments[0], _I64(BULK)), likely=False):
            builder.store(_call(builder, "PyEval_SaveThread", _BYTES, []), state)
        if _X86:
            _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [builder.bitcast(word, _BYTES)])
            mode = builder.load(word)
            _set_float_mode(builder, mode, builder.and_(mode, _I32(~_FLUSH)))
        return context.make_tuple(builder, _CALLER, [builder.load(state), builder.load(word)])

    return _CALLER(types.int64), generate


@intrinsic
def end_work(_typing: Any, _caller: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        state, mode = cgutils.unpack_tuple(builder, arguments[0])
        if _X86:
            _set_float_mode(builder, mode, mode)
        with builder.if_then(cgutils.is_not_null(builder, state), likely=False):
            _call(builder, "PyEval_RestoreThread", ir.VoidType(), [state])
        return context.get_dummy_value()

    return types.void(_CALLER), generate
