"""The C functions that are derived from a kernel's annotations, as LLVM IR.

`run` takes the arguments as 64-bit words, of which an array has two: its address and its length. It turns
off the flushing of denormals, which JAX's threads turn on, and returns the result as a word.

`entry` is Python's: a METH_FASTCALL function that checks its arguments, and lets go of the GIL for bulk work.

`callback` is for C code to call, and passes its one argument to `run`. Only a kernel of one word has it.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core.cgutils import alloca_once, alloca_once_value, for_range

from ..shared.layout import RAISED
from ..shared.signatures import Parameter, flattened

# Work, in draws, from which a kernel lets other threads run. Winning the GIL back from a busy thread
# takes milliseconds, so short calls keep it.
BULK = 32_768

_I8, _I32, _I64, _DOUBLE, _VOID = (
    ir.IntType(8),
    ir.IntType(32),
    ir.IntType(64),
    ir.DoubleType(),
    ir.VoidType(),
)
_OBJECT = _I8.as_pointer()

# Byte offsets in NumPy's structs, which its binary interface fixes, and the bits of an array's flags.
_HEADER = object.__basicsize__
_TYPE = _HEADER - 8
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (_HEADER + offset for offset in (0, 8, 16, 40, 48))
_BYTE_ORDER, _TYPE_NUMBER = _HEADER + 10, _HEADER + 12
_LAID_OUT, _WRITEABLE = 0x101, 0x400  # The first is C-contiguous and aligned.
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")

_RETURNED_NONE = -2  # The status of a function of Numba's. It is 0 for one that returned a value.


class Compiled(NamedTuple):
    """A function in Numba's calling convention: it returns a status, and its result through a pointer."""

    name: str
    parameters: Sequence[Parameter]
    returns: str
    text: str


class _Builder(ir.IRBuilder):
    def __init__(self, module: ir.Module, name: str, returns: Any, parameters: Sequence[Any]) -> None:
        super().__init__(ir.Function(module, ir.FunctionType(returns, parameters), name).append_basic_block())

    def call_named(self, name: str, returns: Any, *arguments: Any, **options: Any) -> Any:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.call(function, arguments, **options)

    def field(self, start: Any, offset: int, kind: Any) -> Any:
        return self.load(self.bitcast(self.gep(start, [_I64(offset)]), kind.as_pointer()))

    def python(self, name: str) -> Any:
        """Return one of the objects that the loader has a symbol for."""
        name = f"arraysample_{name}"
        return self.module.globals.get(name) or ir.GlobalVariable(self.module, _I8, name)

    def places_from(self, start: Any) -> Iterator[Any]:
        return (self.gep(start, [_I64(number)]) for number in itertools.count())

    def call_compiled(self, function: Compiled, places: Iterator[Any]) -> Any:
        """Call a function with the words in `places`. Return its result as a word, or RAISED."""
        arguments, words = [], map(self.load, places)
        for parameter in flattened(function.parameters):
            size = np.dtype(parameter.dtype).itemsize
            element = {"float32": ir.FloatType(), "float64": _DOUBLE}.get(
                parameter.dtype, ir.IntType(8 * size)
            )
            if parameter.is_array:
                arguments += [self.inttoptr(next(words), element.as_pointer()), next(words)]
            else:
                arguments.append(self.bitcast(next(words), element))
        result, exception = alloca_once(self, _I64), alloca_once(self, _OBJECT)
        # Were it inlined, LLVM could move arithmetic across a change of the floating-point mode.
        status = self.call_named(function.name, _I32, result, exception, *arguments, attrs=["noinline"])
        returned = self.or_(*(self.icmp_signed("==", status, _I32(code)) for code in (0, _RETURNED_NONE)))
        return self.select(returned, self.load(result), _I64(RAISED))


class _Run(_Builder):
    def __init__(self, module: ir.Module, kernel: Compiled) -> None:
        super().__init__(module, "run", _I64, [_I64.as_pointer()])
        self._x86, self._word = module.triple.startswith("x86"), self.alloca(_I32)
        words = self.places_from(self.function.args[0])
        # The bits of the control register that take denormal inputs and results for zero.
        flush = _I32(0x8040) if self._x86 else _I64(1 << 24)
        if not self._x86 and not module.triple.startswith(("aarch64", "arm64")):
            self.ret(self.call_compiled(kernel, words))
            return
        mode = self._mode()
        flushes = self.icmp_unsigned("!=", self.and_(mode, flush), flush.type(0))
        with self.if_then(flushes, likely=False):
            self._set_mode(self.and_(mode, self.not_(flush)))
        result = self.call_compiled(kernel, words)
        with self.if_then(flushes, likely=False):
            self._set_mode(mode)
        self.ret(result)

    def _mode(self) -> Any:
        if not self._x86:
            return self.call_named("llvm.aarch64.get.fpcr", _I64)
        self.call_named("llvm.x86.sse.stmxcsr", _VOID, self.bitcast(self._word, _OBJECT))
        return self.load(self._word)

    def _set_mode(self, mode: Any) -> None:
        if self._x86:
            self.store(mode, self._word)
            self.call_named("llvm.x86.sse.ldmxcsr", _VOID, self.bitcast(self._word, _OBJECT))
        else:
            self.call_named("llvm.aarch64.set.fpcr", _VOID, mode)


class _Entry(_Builder):
    def __init__(self, module: ir.Module, name: str, kernel: Compiled, work: str | Compiled | None) -> None:
        super().__init__(module, "entry", _OBJECT, [_OBJECT, _OBJECT.as_pointer(), _I64])
        self.function.attributes.add("optsize")  # Or LLVM would vectorise the product of each shape.
        self._name, (_, objects, count) = name, self.function.args
        memory = self.alloca(_I64, sum(1 + parameter.is_array for parameter in flattened(kernel.parameters)))
        state, self._places = self.alloca(_OBJECT), self.places_from(memory)
        wanted = len(kernel.parameters)
        self._require(self.icmp_signed("==", count, _I64(wanted)), f"takes {wanted} arguments")
        places = {
            parameter.name: self._unbox(parameter, self.load(given))
            for parameter, given in zip(kernel.parameters, self.places_from(objects), strict=False)
        }
        if isinstance(work, Compiled):
            draws = self.call_compiled(work, (place for own in work.parameters for place in places[own.name]))
        else:
            draws = self.load(places[work][1]) if work else _I64(0)
        bulk = self.icmp_signed(">=", draws, _I64(BULK))
        with self.if_then(bulk, likely=False):
            self.store(self.call_named("PyEval_SaveThread", _OBJECT), state)
        result = self.call_named("run", _I64, memory)
        with self.if_then(bulk, likely=False):
            self.call_named("PyEval_RestoreThread", _VOID, self.load(state))
        self._require(self.icmp_signed("!=", result, _I64(RAISED)), "raised an exception", "SystemError")
        self.ret(self._box(result, kernel.returns))

    def _require(self, condition: Any, complaint: str, error: str = "TypeError") -> None:
        text = bytearray(f"The kernel {self._name} {complaint}.\0".encode())
        kind = ir.ArrayType(_I8, len(text))
        message = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("message"))
        message.initializer, message.global_constant = kind(text), True
        with self.if_then(self.not_(condition), likely=False):
            self.call_named("PyErr_SetString", _VOID, self.python(error), self.bitcast(message, _OBJECT))
            self.ret(_OBJECT(None))

    def _unbox(self, parameter: Parameter, given: Any) -> list[Any]:
        """Store an argument in the next words, and return their places."""
        if parameter.members:
            size, wanted = self.call_named("PyTuple_Size", _I64, given), len(parameter.members)
            complaint = f"takes {parameter.name} as a tuple of {wanted}"
            self._require(self.icmp_signed("==", size, _I64(wanted)), complaint)
            items = (self.call_named("PyTuple_GetItem", _OBJECT, given, _I64(at)) for at in range(wanted))
            return [place for places in map(self._unbox, parameter.members, items) for place in places]
        places = [next(self._places) for _ in range(1 + parameter.is_array)]
        if not parameter.is_array:
            self._number(parameter, given, *places)
        elif parameter.dtype != "uint8" or parameter.mutable:
            self._array(parameter, given, *places)
        else:
            is_bytes = self.icmp_unsigned("==", self.field(given, _TYPE, _OBJECT), self.python("bytes"))
            with self.if_else(is_bytes) as (as_bytes, as_array):
                with as_bytes:
                    self.store(self.call_named("PyBytes_AsString", _I64, given), places[0])
                    self.store(self.call_named("PyBytes_Size", _I64, given), places[1])
                with as_array:
                    self._array(parameter, given, *places)
        return places

    def _number(self, parameter: Parameter, given: Any, place: Any) -> None:
        if parameter.dtype == "int64":
            number = self.call_named("PyLong_AsLongLong", _I64, given)
        else:
            number = self.call_named("PyFloat_AsDouble", _DOUBLE, given)
        word, failure = self.bitcast(number, _I64), self.bitcast(number.type(-1), _I64)
        with self.if_then(self.icmp_signed("==", word, failure), likely=False):
            fits = self.icmp_unsigned("==", self.call_named("PyErr_Occurred", _OBJECT), _OBJECT(None))
            self._require(fits, f"takes {parameter.name} as a number that fits in {parameter.dtype}")
        self.store(word, place)

    def _array(self, parameter: Parameter, given: Any, start: Any, length: Any) -> None:
        wanted = "a writeable, aligned" if parameter.mutable else "an aligned"
        complaint = f"takes {parameter.name} as {wanted}, C-contiguous array of native {parameter.dtype}"
        cls, ndarray = self.field(given, _TYPE, _OBJECT), self.python("ndarray")
        with self.if_then(self.icmp_unsigned("!=", cls, ndarray), likely=False):
            derived = self.call_named("PyType_IsSubtype", _I32, cls, ndarray)
            self._require(self.icmp_signed("!=", derived, _I32(0)), complaint)

        dtype, flags = self.field(given, _DTYPE, _OBJECT), _LAID_OUT | _WRITEABLE * parameter.mutable
        # Two of C's types may have the same size, and so one dtype two numbers.
        numbers = [np.dtype(code).num for code in np.typecodes["All"] if np.dtype(code) == parameter.dtype]
        number = self.field(dtype, _TYPE_NUMBER, _I32)
        conditions = (
            functools.reduce(self.or_, [self.icmp_signed("==", number, _I32(own)) for own in numbers]),
            self.icmp_signed("!=", self.field(dtype, _BYTE_ORDER, _I8), _I8(_SWAPPED)),
            self.icmp_signed("==", self.and_(self.field(given, _FLAGS, _I32), _I32(flags)), _I32(flags)),
        )
        self._require(functools.reduce(self.and_, conditions), complaint)

        self.store(self.field(given, _DATA, _I64), start)
        self.store(_I64(1), length)
        shape = self.field(given, _SHAPE, _I64.as_pointer())
        with for_range(self, self.field(given, _RANK, _I32)) as loop:
            self.store(self.mul(self.load(length), self.load(self.gep(shape, [loop.index]))), length)

    def _box(self, result: Any, returns: str) -> Any:
        if returns == "int":
            return self.call_named("PyLong_FromLongLong", _OBJECT, result)
        if returns == "float":
            return self.call_named("PyFloat_FromDouble", _OBJECT, self.bitcast(result, _DOUBLE))
        self.call_named("Py_IncRef", _VOID, self.python("None"))
        return self.python("None")


def entries_of(name: str, kernel: Compiled, work: str | Compiled | None, triple: str) -> str:
    module = ir.Module()
    module.triple = triple
    _Run(module, kernel)
    _Entry(module, name, kernel, work)
    if [each.is_array for each in flattened(kernel.parameters)] == [False]:
        callback = _Builder(module, "callback", _I64, [_I64])
        word = alloca_once_value(callback, callback.function.args[0])
        callback.ret(callback.call_named("run", _I64, word))
    return str(module)
