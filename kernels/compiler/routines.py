"""Telling Numba of the functions that kernels call, and of the type of their arrays."""

from __future__ import annotations

import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.extending import lower_builtin, models, overload, register_model, type_callable

from ..shared import DECLARED

# `fastmath` would otherwise be inherited from a user's function, and reorder the sums.
_PLAIN = {"error_model": "numpy", "fastmath": False, "debug": False}
_SCALARS = {"int": types.int64, "float": types.float64, "bool": types.boolean, "None": types.void}
_lock = threading.RLock()


class Span(types.CPointer):
    """A kernel's array: a pointer with a `len`. Indexing it has no wrap-around test, as on the GPU."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"span({dtype})"


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: Span) -> None:
        super().__init__(manager, span, [("start", types.CPointer(span.dtype)), ("length", types.int64)])


@type_callable(len)
def _type_len(_context: Any) -> Callable[..., Any]:
    return lambda span: types.int64 if isinstance(span, Span) else None


@lower_builtin(len, Span)
def _len(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


@lower_builtin(operator.getitem, Span, types.Integer)
def _getitem(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    span, index = arguments
    return builder.load(builder.gep(builder.extract_value(span, 0), [index]))


@lower_builtin(operator.setitem, Span, types.Integer, types.Any)
def _setitem(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
    span, index, value = arguments
    builder.store(value, builder.gep(builder.extract_value(span, 0), [index]))


def _register_intrinsic(write: Callable[..., Any]) -> None:
    signature = inspect.signature(write)
    parameters = list(signature.parameters.values())[1:]

    def typer(*given: Any) -> Any:
        kinds = []
        for parameter, kind in zip(parameters, given, strict=True):
            if parameter.annotation == "Constant" and not isinstance(kind, types.IntegerLiteral):
                return None  # Numba then asks again, with the values of constants.
            kinds.append(_SCALARS.get(parameter.annotation, kind))
        if signature.return_annotation != "Pointer":
            return _SCALARS[signature.return_annotation](*kinds)
        return Span(kinds[-1 if "dtype" in signature.parameters else 0].dtype)(*kinds)

    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        arguments = list(values)
        for number, kind in enumerate(called.args):
            if isinstance(kind, types.IntegerLiteral):
                arguments[number] = kind.literal_value
            elif isinstance(kind, types.NumberClass):
                arguments[number] = context.get_data_type(kind.dtype)
        result = write(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    typer.pysig = inspect.Signature(parameters)  # type: ignore[attr-defined]
    type_callable(write)(lambda _context: typer)
    lower_builtin(write, types.VarArg(types.Any))(lower)


def _register_routine(function: Callable[..., Any], options: dict[str, Any], inline: bool) -> None:
    options = {**options, "forceinline": inline, "no_cfunc_wrapper": True}
    overload(function, jit_options=options, strict=False, target="cpu")(lambda *_args, **_named: function)


def _options() -> dict[str, Any]:
    """Return the options of `shortcuts` if this Numba can compile with them."""

    def inner(number: int) -> int:
        return number

    try:
        from .shortcuts import OPTIONS

        _register_routine(inner, _PLAIN | OPTIONS, True)
        numba.cfunc("int64(int64)", **_PLAIN, **OPTIONS)(lambda number: inner(number))
    except Exception:
        return _PLAIN
    return _PLAIN | OPTIONS


_chosen: dict[str, Any] = {}


def register() -> dict[str, Any]:
    """Let compiled code call all that has been declared, and return the options to compile kernels with."""
    options = _chosen or _options()  # It takes Numba's lock, which a thread that waits for ours may hold.
    with _lock:
        _chosen.update(options)
        while DECLARED:
            function, decorator = DECLARED[-1]
            if decorator == "intrinsic":
                _register_intrinsic(function)
            else:
                _register_routine(function, options, decorator == "shared")
            DECLARED.pop()
    return options
