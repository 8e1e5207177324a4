"""Numba's CPU compiler, less the work that it would repeat.

By default Numba optimises every function and generates its machine code, and then does both again in each
caller. Here a part stays unoptimised LLVM IR until an entry links it. This overrides private steps of
Numba's. Where a later Numba renames one, that step runs as usual and compiling takes longer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from llvmlite import ir
from llvmlite.binding import Linkage, ModuleRef
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_machinery import PassManager
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])

# Passes for what kernels lack: `with`, closures, array expressions and reference counts. Each walks the
# whole function, most of them to work out which variables are live.
_IDLE_PASSES = {
    "annotate_types",
    "inline_closure_likes",
    "ir_legalization",
    "nopython_rewrites",
    "nopython_supported_feature_validation",
    "with_lifting",
}


def _defined(module: ModuleRef) -> list[Any]:
    return [function for function in module.functions if not function.is_declaration]


class _EntryLibrary(JITCodeLibrary):
    def _optimize_functions(self, _module: ModuleRef) -> None:
        """The optimisation of the whole module covers this."""


class _PartLibrary(_EntryLibrary):
    def add_ir_module(self, module: ir.Module) -> None:
        """Unroll only loops of a known length. For some processors LLVM would multiply the code of each."""
        option = module.add_metadata(["llvm.loop.unroll.runtime.disable"])
        options = module.add_metadata([option, option])
        options.operands = options, option  # LLVM wants a loop's options to begin with themselves.
        for function in module.functions:
            for block in function.blocks:
                if block.terminator.opname == "br":
                    block.terminator.set_metadata("llvm.loop", options)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()  # What a caller links.
        for function in _defined(self._shared_module):
            function.linkage = Linkage.linkonce_odr
        for function in _defined(self._final_module):
            function.linkage = Linkage.available_externally  # LLVM generates no code for these.


class _EntryCompiler(Compiler):
    _LIBRARY = _EntryLibrary

    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        state.library = self._LIBRARY(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes[:] = [step for step in pipeline.passes if step[0].name() not in _IDLE_PASSES]
            pipeline.finalize()
        return pipelines


class _PartCompiler(_EntryCompiler):
    _LIBRARY = _PartLibrary
    _results: ClassVar[dict[tuple[Any, ...], CompileResult]] = {}

    def compile_extra(self, function: Callable[..., Any]) -> CompileResult:
        """Numba asks again for each set of a caller's options, although a part inherits none of them."""
        key = function, *self.state.args
        if key not in self._results:
            self._results[key] = super().compile_extra(function)
        return self._results[key]._replace(metadata={})


# Kernels allocate nothing, and without Numba's runtime an array argument costs no reference counting.
# `fastmath` would otherwise be inherited from a user's function, and reorder the sums.
OPTIONS = {
    "error_model": "numpy",
    "fastmath": False,
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "pipeline_class": _EntryCompiler,
}


def part(function: Function, inline: bool) -> Function:
    """Let compiled code on the CPU call `function`."""
    options = {**OPTIONS, "forceinline": inline, "pipeline_class": _PartCompiler}
    overload(function, jit_options=options, strict=False, target="cpu")(lambda *_args, **_named: function)
    return function
