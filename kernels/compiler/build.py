"""From a kernel's Python to its object file. Numba gives the LLVM IR, and llvmlite does the rest."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from ..shared.signatures import Parameter, parameters_of
from .entries import Compiled, entries_of
from .routines import Span, register


def _type_of(parameter: Parameter) -> types.Type:
    if parameter.members:
        return types.Tuple(list(map(_type_of, parameter.members)))
    dtype = getattr(types, parameter.dtype)
    return Span(dtype) if parameter.is_array else dtype


def _compile(function: Callable[..., Any], parameters: Sequence[Parameter], returns: str) -> Compiled:
    result = {"int": types.int64, "float": types.float64, "None": types.void}[returns]
    # NUMBA_DISABLE_JIT is for users' own code: ours cannot run as Python.
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        compiled = numba.cfunc(result(*map(_type_of, parameters)), **register())(function)
    finally:
        numba.config.DISABLE_JIT = disabled
    # Numba's C wrapper needs Numba's runtime, so the entries call the function that it wraps.
    return Compiled(compiled.native_name.removeprefix("cfunc."), parameters, returns, compiled.inspect_llvm())


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    if hasattr(llvm, "PassManagerBuilder"):  # Until llvmlite 0.45.
        passes, builder = llvm.ModulePassManager(), llvm.PassManagerBuilder()
        builder.opt_level, builder.inlining_threshold, builder.loop_vectorize = 3, 275, True
        machine.add_analysis_passes(passes)
        builder.populate(passes)
        passes.run(module)
    else:
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
        builder.getModulePassManager().run(module, builder)


def build(
    function: Callable[..., Any], work: str | Callable[..., int] | None, machine: llvm.TargetMachine
) -> tuple[list[str], bytes]:
    """Return the symbols that a kernel needs from the process, and its object file."""
    parameters = {parameter.name: parameter for parameter in parameters_of(function)}
    kernel = _compile(function, list(parameters.values()), function.__annotations__["return"])
    measure: str | Compiled | None = None if callable(work) else work
    if callable(work):
        measure = _compile(work, [parameters[name] for name in inspect.signature(work).parameters], "int")

    module = llvm.parse_assembly(entries_of(function.__name__, kernel, measure, machine.triple))
    module.data_layout = str(machine.target_data)
    for compiled in (kernel, measure):
        if isinstance(compiled, Compiled):
            module.link_in(llvm.parse_assembly(compiled.text))
    for value in (*module.functions, *module.global_variables):
        if value.name.startswith("numba.dynamic"):
            raise TypeError(f"{function.__name__} uses an object's address, which cannot be cached.")
        if not value.is_declaration and value.name not in ("entry", "run", "callback"):
            value.linkage = llvm.Linkage.internal
    _optimise(module, machine)
    needed = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    return [name for name in needed if not name.startswith("llvm.")], machine.emit_object(module)
