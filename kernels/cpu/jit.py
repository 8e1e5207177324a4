"""How every CPU kernel is compiled and cached."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock

from ..shared.compiler import OPTIONS, Function, part

# A fork waits for a compilation in another thread, or the child would inherit the compiler's lock held. A
# call takes its object's lock first, and so must a fork. Hooks run last registered first, so this module
# has to be imported before the one that registers the objects' locks.
if hasattr(os, "register_at_fork"):
    _release = global_compiler_lock.release
    os.register_at_fork(
        before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release
    )


def _digest_sources() -> str:
    kernels = Path(__file__).resolve().parent.parent
    sources = sorted([*kernels.glob("shared/*.py"), *kernels.glob("cpu/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


DIGEST = _digest_sources()


class _Checksummed(caching.CompileResultCacheImpl):
    """Damaged machine code would crash the process, so each entry carries its digest."""

    def reduce(self, result: CompileResult) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(result))
        return hashlib.sha256(data).digest(), data

    def rebuild(self, context: Any, payload: tuple[bytes, bytes]) -> CompileResult:
        digest, data = payload
        if hashlib.sha256(data).digest() != digest:
            raise ValueError("A cached kernel is damaged.")
        return super().rebuild(context, pickle.loads(data))


class _Cache(caching.FunctionCache):
    """A cache that cannot fail a call: what cannot be read is compiled afresh, and saved if possible."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise almost anything.
            with contextlib.suppress(OSError):
                self.flush()  # Saving reads the index, so that must be whole again.
            return None

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point on its first call, and keep the result on disk if there is a place."""
    # Numba's cache watches only the function's own file; the name makes it watch all it may call.
    function.__qualname__ += f"_{DIGEST}"
    entry = numba.njit(**OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No writable cache folder.
        entry._cache = _Cache(function)
    return entry


def without_dispatch(**entries: Any) -> SimpleNamespace:
    """Return these entries as plain compiled functions, each for the argument types of its first call.

    That skips Numba's look at the arguments, which is half the time of a small call. Nothing checks them
    afterwards, so every caller must pass the same types, and arrays that are contiguous and aligned.
    """

    def first_call(name: str, *arguments: Any) -> Any:
        function = entries[name].compile(tuple(map(numba.typeof, arguments)))
        setattr(functions, name, function)
        return function(*arguments)

    functions = SimpleNamespace(**{name: partial(first_call, name) for name in entries})
    return functions


def routine(function: Function) -> Function:
    """Compile a function on pointers that entries, other routines and foreign compiled code can call."""
    return part(function, inline=False)
