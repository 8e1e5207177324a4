"""`convert`: handing arrays to a framework, sharing memory wherever that is safe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._nesting.containers import map_leaves
from . import arrow
from .casts import check_narrowing, overflow_refused
from .dtypes import as_dtype, is_small_float, name_of, same_size_integer
from .frameworks import Array, ArrayLike, Framework, find_ops, ops_for, ops_of, resolve_framework
from .host import aligned_empty, check_holds, check_unmasked
from .ops import CUPY, NUMPY, Ops


def convert(x: Any, framework: Framework, *, copy: bool | None = None) -> Any:
    """Hand an array, or every array in a nested structure, to `framework`. Results carry no gradient.

    Args:
        x: An array of any framework, or mappings, lists, tuples, NamedTuples and dataclasses that hold
            arrays. What is not an array passes through.
        framework: "numpy", "cupy", "torch", "jax", "tensorflow", or any module with `from_dlpack`.
        copy: The default, None, shares memory where that is safe and copies otherwise. True always
            copies, and False never does.

    Raises:
        ValueError: `copy` is False and an array cannot be shared, or JAX without x64 cannot hold a value.

    >>> convert({"x": np.arange(3)[::-1], "name": "a"}, "torch")
    {'x': tensor([2, 1, 0]), 'name': 'a'}
    """
    target = resolve_framework(framework)
    if target is None:
        raise TypeError('framework is None; name the one to convert to, such as "numpy" or "torch".')
    if copy not in (None, True, False):
        raise TypeError(f"copy is {copy!r}; pass None, True or False.")
    return map_leaves(lambda leaf: hand_over(leaf, target, copy), x, "x")


def hand_over(value: ArrayLike, target: Framework, copy: bool | None = None) -> Array:
    """`convert` for one leaf and a resolved framework."""
    source, ops = find_ops(value), ops_for(target)
    if source is None and not arrow.is_column(value):
        return value

    def needs_copy(reason: str | None) -> bool:
        if reason and copy is not None and not copy:
            raise ValueError(f"{ops.name} cannot share this array: {reason}. Pass copy=None.")
        return bool(reason)

    if source is None:
        source, column, value = NUMPY, value, arrow.read(value, "An Arrow array")
        if copy is False and value.size and not np.may_share_memory(value, arrow.read(column, "")):
            needs_copy("Arrow does not hold it as one block of numbers")
    must_copy = needs_copy(source.own_obstacle(value, ops))
    value = source.detach(value)
    if must_copy or (copy and source is ops):
        value = source.copy(value)
    if source is ops:
        return value
    check_unmasked(value, "An array")
    if source.gpu_of(value) is not None and ops.holds_gpu_memory():
        return _hand_over_on_gpu(value, source, ops, bool(copy), needs_copy)
    needs_copy(None if source.is_on_host(value) else "it is not in host memory")
    array = source.to_numpy(value)
    check_holds(array.dtype, target)
    narrow = ops.narrows(name_of(array.dtype))
    reason = ops.obstacle(array) or (narrow and f"JAX has no {array.dtype.name} without x64")
    needs_copy(reason if array.size else None)
    if not (reason or copy):
        return ops.share(array)
    if narrow:
        check_narrowing(array, narrow)
    clean = aligned_empty(array.shape, narrow or as_dtype(array.dtype))
    with overflow_refused(name_of(clean.dtype)):
        np.copyto(clean, array, casting="unsafe")
    return ops.share(clean)


def _hand_over_on_gpu(
    value: ArrayLike, source: Ops, target: Ops, copy: bool, needs_copy: Callable[[str | None], bool]
) -> Array:
    blocked = needs_copy(source.gpu_obstacle(value, target))
    if blocked and source.immutable:
        # The target copies, and we wait: the source's allocator knows no other streams.
        result = target.copy(share_gpu_memory(value, target))
        target.synchronize(result)
        return result
    if blocked or copy:
        value = source.copy(value)
        source = ops_of(value)
    name = source.dtype_name(value)
    if _crosses_as_bits(name, source, target) and target.immutable:
        needs_copy(f"CuPy cannot export {name}")
    if narrow := target.narrows(name):
        needs_copy(f"JAX has no {name} without x64")
        check_narrowing(source.to_numpy(value) if source.immutable else value, narrow)
    with source.on_device(value):  # torch and CuPy export only from the current device's stream.
        result = share_gpu_memory(value, target)
        target.wait_for(source.stream(source.gpu_of(value) or 0))
        return result


def _crosses_as_bits(name: str, source: Ops, target: Ops) -> bool:
    """CuPy's DLPack lacks the 8-bit floats. bfloat16 goes the same way where a view costs nothing."""
    if not is_small_float(name) or CUPY not in (source, target):
        return False
    return name.startswith("float") or not (source.immutable or target.immutable)


def share_gpu_memory(value: ArrayLike, target: Ops, share: Callable[[Any], Array] | None = None) -> Array:
    """Wrap a GPU array that `target` can share, through `share` or else its `share_gpu`."""
    source = ops_of(value)
    name = source.dtype_name(value)
    if source is not target and _crosses_as_bits(name, source, target):
        bits = source.view(source.detach(value), same_size_integer(value.dtype))
        return target.view(share_gpu_memory(bits, target, share), name)
    return share(value) if share else target.share_gpu(value, source)
