"""Turning a kernel into machine code in this process. Numba is imported only if the cache lacks it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any, NamedTuple

import numpy as np

from ..._process import COMPILING
from . import cache

_METH_FASTCALL = 0x80
_OBJECTS = {
    "None": None,
    "ndarray": np.ndarray,
    "bytes": bytes,
    "TypeError": TypeError,
    "SystemError": SystemError,
}
# What the code may name besides the functions of Python and of the C library, by address.
SYMBOLS = {f"arraysample_{name}": id(value) for name, value in _OBJECTS.items()}


class _Method(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


class Code(NamedTuple):
    """`kernels.compiler.entries` describes these. The last two are addresses."""

    entry: Callable[..., Any]
    run: int
    callback: int


_loaded: dict[Callable[..., Any], Code] = {}


class _Target:
    """The processor that code is compiled for: this one, unless Numba's variables name another."""

    def __init__(self) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.llvm, self.triple = llvm, llvm.get_process_triple()
        self.cpu = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
        features = ""
        if self.cpu.lower() != "generic":
            with contextlib.suppress(RuntimeError):  # LLVM cannot ask every system.
                features = llvm.get_host_cpu_features().flatten()
        self.features = os.environ.get("NUMBA_CPU_FEATURES", features)
        self.key = cache.key_for((llvm.llvm_version_info, self.triple, self.cpu, self.features))

    def machine(self) -> Any:
        """Return LLVM's description of it, with the relocations that Numba's own code has."""
        target = self.llvm.Target.from_triple(self.triple)
        relocations = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
        return target.create_target_machine(self.cpu, self.features, 3, relocations, "jitdefault", jit=True)


_target = functools.cache(_Target)


def machine_code(function: Callable[..., Any], work: Any) -> tuple[bytes, bool]:
    """Return a line of the symbols that a kernel needs, then its object file; and if that is cached."""
    with COMPILING:
        target = _target()
        if code := cache.read(function.__name__, target.key):
            return code, True
        from ..compiler.build import build

        needed, compiled = build(function, work, target.machine())
        code = " ".join(needed).encode() + b"\n" + compiled
        return code, cache.write(function.__name__, target.key, code)


def _link(name: str, code: bytes) -> Code:
    llvm = _target().llvm
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target().machine())
    needed, _, compiled = code.partition(b"\n")
    for symbol in needed.decode().split():
        if symbol.startswith("Py"):  # The process may keep these to itself.
            SYMBOLS[symbol] = ctypes.cast(ctypes.pythonapi[symbol], c_void_p).value or 0
        if symbol in SYMBOLS:
            llvm.add_symbol(symbol, SYMBOLS[symbol])
        elif not llvm.address_of_symbol(symbol):  # LLVM would abort the process.
            raise RuntimeError(f"The kernel {name} needs {symbol}, which this process lacks.")
    engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
    engine.finalize_object()
    method = _Method(name.encode(), engine.get_function_address("entry"), _METH_FASTCALL, None)
    # Python reads a function's definition even as it frees the function, so that must outlive the module.
    ctypes.PYFUNCTYPE(None, py_object)(("Py_IncRef", ctypes.pythonapi))((engine, method))
    new_function = ctypes.PYFUNCTYPE(py_object, *[c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    entry = new_function(ctypes.addressof(method), None, None)
    return Code(entry, *map(engine.get_function_address, ("run", "callback")))


def load(function: Callable[..., Any], work: Any) -> Code:
    with COMPILING:
        if function not in _loaded:
            _loaded[function] = _link(function.__name__, machine_code(function, work)[0])
        return _loaded[function]
