"""Numba's compiler, less the work that it would repeat.

By default Numba optimises every function and generates its machine code, and then does both again in each
caller. Here a function stays unoptimised LLVM IR. This overrides private steps of Numba's, so `routines`
tries it first, and does without it if it fails.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from llvmlite import ir
from llvmlite.binding import Linkage, ModuleRef
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_machinery import PassManager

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


class _Library(JITCodeLibrary):
    _shared_module: ModuleRef  # What a caller links.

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

    def _optimize_functions(self, _module: ModuleRef) -> None:
        """The optimisation of the whole kernel covers this."""

    def _optimize_final_module(self) -> None:
        if self._shared_module is None:
            self._shared_module = self._final_module.clone()
        for function in _defined(self._shared_module):
            function.linkage = Linkage.linkonce_odr
        for function in _defined(self._final_module):
            function.linkage = Linkage.available_externally  # LLVM generates no code for these.


class _Compiler(Compiler):
    _results: ClassVar[dict[tuple[Any, ...], CompileResult]] = {}

    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes[:] = [step for step in pipeline.passes if step[0].name() not in _IDLE_PASSES]
            pipeline.finalize()
        return pipelines

    def compile_extra(self, function: Callable[..., Any]) -> CompileResult:
        """Numba asks again for each set of a caller's options, although a routine inherits none of them."""
        key = function, self.state.return_type, *self.state.args
        if key not in self._results:
            self._results[key] = super().compile_extra(function)
        return self._results[key]._replace(metadata={})


# Kernels allocate nothing, and so need no runtime.
OPTIONS = {"_nrt": False, "pipeline_class": _Compiler}
