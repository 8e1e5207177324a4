"""`SumTree` and `AliasSampler` as arguments of users' `numba.njit` functions.

Compiled code gets pointers into the object's own arrays, and a reference that keeps those arrays alive even
if `load_state_dict` replaces them. Numba never drops the references of a function that raises. So the
end of a call lets go of the object, unless the call stored it, as in a generator or a jitclass.
"""

from __future__ import annotations

import hashlib
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    box,
    make_attribute_wrapper,
    models,
    overload,
    overload_attribute,
    overload_method,
    register_jitable,
    register_model,
    unbox,
)

from .._checks.inputs import LARGEST, PREFIX_SUMS, Bounds, describe_index, describe_value, no_mass_error
from ..kernels.compiler.routines import Span, register
from ..kernels.cpu.cache import SOURCES
from ..kernels.cpu.intrinsics import place
from ..kernels.cpu.single import find_leaf, sample_one, sample_one_alias, set_leaf
from ..kernels.shared.tree import bad_index, bad_value, root

register()

Implementation = Callable[..., Any] | None

# A type's name is in the key of a user's cache, so code that was compiled for other sources is not found.
_VERSION = hashlib.sha256(SOURCES + Path(__file__).read_bytes()).hexdigest()[:12]

# These two options would otherwise be inherited. Without the runtime, a call counts no references.
_METHOD = {"jit_options": {"fastmath": False, "_nrt": False, "forceinline": True}, "strict": False}
_raises = register_jitable(_nrt=True, forceinline=False)  # An exception's arguments are allocated.


class _Handle(types.Type):
    def __init__(self, name: str, **own: types.Type) -> None:
        super().__init__(f"arraysample.{name}<{_VERSION}>")
        self.arrays = {**own, "stream": types.int64, "stored": types.int64}  # In the order of `_parts`.


class _TreeHandle(_Handle):
    """Numba finds methods by the class of a type."""


class _AliasHandle(_Handle):
    pass


_TREE = _TreeHandle("SumTree", nodes=types.float64, meta=types.int64)
_ALIAS = _AliasHandle("AliasSampler", table=types.uint64)


class _Model(models.StructModel):
    def __init__(self, manager: Any, handle: _Handle) -> None:
        members = [("owner", types.MemInfoPointer(types.voidptr)), ("sampler", types.pyobject)]
        pointers = [(name, Span(dtype)) for name, dtype in handle.arrays.items()]
        super().__init__(manager, handle, [*members, ("length", types.int64), *pointers])

    def as_data(self, builder: Any, value: Any) -> Any:
        """Numba calls this to put a value in memory that outlives a function."""
        builder.store(cgutils.intp_t(1), place(builder, self.get(builder, value, "stored")))
        return super().as_data(builder, value)


for _handle in (_TREE, _ALIAS):
    register_model(type(_handle))(_Model)
    for _name in ("length", *_handle.arrays):
        make_attribute_wrapper(type(_handle), _name, f"_{_name}")


def type_of(sampler: Any) -> _Handle:
    """Serve the classes' `_numba_type_`, which Numba asks for as it meets an object that it does not know."""
    name, device = type(sampler).__name__, sampler._backend.device
    if device != "cpu":
        raise TypeError(f'This {name} is on {device}, and numba.njit runs on the CPU. Pass its to("cpu").')
    return _TREE if sampler._KIND == "SumTree" else _ALIAS


@lower_constant(_Handle)
def _refuse_global(_context: Any, _builder: Any, _handle: _Handle, sampler: Any) -> None:
    raise TypingError(f"Numba would freeze a global {sampler._KIND} into the code. Pass it as an argument.")


def _parts(sampler: Any) -> tuple[Any, ...]:
    """Return a list of the object and its arrays, `stored`, the length, and where each array lies."""
    state = sampler._state
    if sampler._KIND == "SumTree":
        length, arrays = state.nodes.capacity, [state.nodes.values, state.nodes.meta]
    else:
        length, arrays = state.size, [state.table]
    # A structref stores a value without saying so.
    stored = np.array(["numba.experimental.structref" in sys.modules], np.int64)
    arrays += state.stream.for_draw(), stored
    places = [word for array in arrays for word in (array.ctypes.data, array.size)]
    return [sampler, arrays], stored, length, *places


@unbox(_Handle)
def _unbox(handle: _Handle, sampler: Any, c: Any) -> NativeValue:
    api, builder = c.pyapi, c.builder
    native = cgutils.create_struct_proxy(handle)(c.context, builder)
    function = api.unserialize(api.serialize_object(_parts))
    parts = api.call_function_objargs(function, [sampler])
    api.decref(function)
    with builder.if_then(cgutils.is_not_null(builder, parts), likely=True):
        native.sampler = sampler
        native.owner = api.nrt_meminfo_new_from_pyobject(cgutils.get_null_value(cgutils.voidptr_t), parts)
        native.length = api.long_as_longlong(api.tuple_getitem(parts, 2))
        for number, (name, dtype) in enumerate(handle.arrays.items()):
            span = cgutils.create_struct_proxy(Span(dtype))(c.context, builder)
            address, span.length = (
                api.long_as_longlong(api.tuple_getitem(parts, 2 * number + k)) for k in (3, 4)
            )
            span.start = builder.inttoptr(address, span.start.type)
            setattr(native, name, span._getvalue())
        api.decref(parts)

    def let_go() -> None:
        with builder.if_then(cgutils.is_null(builder, builder.load(place(builder, native.stored)))):
            owned = api.tuple_getitem(parts, 0)
            api.list_setslice(owned, api.py_ssize_t(0), api.list_size(owned), None)

    return NativeValue(native._getvalue(), is_error=cgutils.is_null(builder, parts), cleanup=let_go)


@box(_Handle)
def _box(handle: _Handle, value: Any, c: Any) -> Any:
    sampler = cgutils.create_struct_proxy(handle)(c.context, c.builder, value).sampler
    c.pyapi.incref(sampler)
    c.context.nrt.decref(c.builder, handle, value)
    return sampler


class _Refusal(Exception):
    """Compiled code can raise only a class and its arguments. Those give the plain exception."""

    describe: ClassVar[Callable[..., Exception]]

    def __new__(cls, *arguments: Any) -> Any:
        # While another exception is being handled, Python calls the class once more, with its own result.
        return arguments[0] if len(arguments) == 1 else cls.describe(*arguments)


class _BadIndex(_Refusal, IndexError):
    @staticmethod
    def describe(index: int, capacity: int) -> Exception:
        return describe_index("indices", index, "indices", capacity)


class _BadValue(_Refusal, ValueError):
    @staticmethod
    def describe(value: float, high: float, is_weight: bool) -> Exception:
        bounds = Bounds("values", 0.0, high) if is_weight else PREFIX_SUMS._replace(high=high)
        return describe_value(bounds.name, value, bounds)


_NO_MASS = str(no_mass_error())


@_raises
def _refuse_index(index: int, capacity: int) -> None:
    raise _BadIndex(index, capacity)


@_raises
def _refuse_value(value: float, high: float, is_weight: bool) -> None:
    raise _BadValue(value, high, is_weight)


def _check_index(index: types.Type) -> None:
    if not isinstance(index, types.Integer):
        raise TypingError(f"indices is {index}; in compiled code, pass one integer.")


def _check_number(value: types.Type, name: str) -> None:
    if not isinstance(value, (types.Integer, types.Float, types.Boolean)):
        raise TypingError(f"{name} is {value}; in compiled code, pass one real number.")


@overload(len, **_METHOD)
def _len(sampler: types.Type) -> Implementation:
    return (lambda sampler: sampler._length) if isinstance(sampler, _Handle) else None


@overload_method(_AliasHandle, "sample", **_METHOD)
def _sample_alias(_handle: _Handle) -> Implementation:
    return lambda table: sample_one_alias(table._table, table._stream)


@overload_attribute(_TreeHandle, "total", **_METHOD)
def _total(_handle: _Handle) -> Implementation:
    return lambda tree: tree._nodes[root(tree._meta)]


@overload_method(_TreeHandle, "sample", **_METHOD)
def _sample_tree(_handle: _Handle) -> Implementation:
    def sample(tree: Any) -> int:
        leaf = sample_one(tree._nodes, tree._meta, tree._stream)
        if leaf < 0:
            raise ValueError(_NO_MASS)
        return leaf

    return sample


@overload_method(_TreeHandle, "search", **_METHOD)
def _search(_handle: _Handle, prefix_sums: types.Type) -> Implementation:
    _check_number(prefix_sums, "prefix_sums")

    def search(tree: Any, prefix_sums: float) -> int:
        target, total = np.float64(prefix_sums), tree._nodes[root(tree._meta)]
        if total == 0.0:
            raise ValueError(_NO_MASS)
        if bad_value(target, 0.0, total):
            _refuse_value(target, total, False)
        return find_leaf(tree._nodes, tree._meta, target)

    return search


@overload(operator.getitem, **_METHOD)
def _getitem(tree: types.Type, index: types.Type) -> Implementation:
    if not isinstance(tree, _TreeHandle):
        return None
    _check_index(index)

    def getitem(tree: Any, index: int) -> float:
        leaf: Any = np.int64(index)
        if bad_index(leaf, tree._length):
            _refuse_index(index, tree._length)
        return tree._nodes[leaf]

    return getitem


@overload(operator.setitem, **_METHOD)
def _setitem(tree: types.Type, index: types.Type, value: types.Type) -> Implementation:
    if not isinstance(tree, _TreeHandle):
        return None
    _check_index(index)
    _check_number(value, "values")

    def setitem(tree: Any, index: int, value: float) -> None:
        leaf: Any = np.int64(index)
        weight, high = np.float64(value), LARGEST / (2.0 * tree._length)
        if bad_index(leaf, tree._length):
            _refuse_index(index, tree._length)
        if bad_value(weight, 0.0, high):
            _refuse_value(weight, high, True)
        set_leaf(tree._nodes, tree._meta, leaf, weight)

    return setitem
