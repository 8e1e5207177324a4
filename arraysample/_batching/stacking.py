"""Make one array from many numbers, lists or arrays, or say which of them does not fit."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np

from .._arrays.arrow import is_arrow, read, unwrapped, without_arrow
from .._arrays.dtypes import is_numeric
from .._arrays.frameworks import Array, ArrayLike, find_ops, ops_of
from .._arrays.host import PYTHON_NUMBERS, from_numbers, to_numpy
from .._arrays.native import adopt, cast, promotion_dtype, reshape
from .._arrays.ops import DLPACK, NUMPY, TORCH
from .._arrays.shared_memory import host_result, write_through_file
from .._checks.arguments import shown
from .._checks.inputs import check_item_limit, check_rows
from .._nesting.containers import check_depth, same_attributes
from .._nesting.origins import Origin, check_same

_LISTS = (list, tuple, range)
_dtype_of = attrgetter("dtype")


def is_leaf(value: object) -> bool:
    """Whether `value` is a number or an array."""
    return isinstance(value, (int, float, complex, np.generic)) or find_ops(value) is not None


def leaf_shape(leaf: ArrayLike) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def rows_of(value: ArrayLike) -> Sequence[ArrayLike]:
    """Return a list as it is, and an array as a sequence of its rows, which stay arrays."""
    if isinstance(value, (list, tuple)):
        return value
    check_rows(value, "An array")
    return ops.rows(value) if (ops := find_ops(value)) else list(value)


def chain(values: Iterable[Any]) -> list[Any]:
    # Twice as fast as `itertools.chain`, because `extend` copies a list in one go.
    flat: list[Any] = []
    for value in values:
        flat.extend(value)
    return flat


def as_array(value: ArrayLike, name: str) -> Array:
    """Return an array as it is, and make one of a list."""
    if isinstance(value, _LISTS):
        check_item_limit(value, name)
        return stack(value, Origin.of(name))
    if not is_leaf(value) or isinstance(value, np.ma.MaskedArray):
        if is_arrow(value):
            return read(value, name)
        if (column := unwrapped(value)) is not value:
            return as_array(column, name)
        raise TypeError(f"{name} is of type {type(value).__name__}. Pass an array or a list.")
    return np.asarray(value) if ops_of(value) is NUMPY else value


def stack(values: Sequence[ArrayLike], origin: Origin) -> Array:
    """Stack numbers, strings, arrays or evenly nested lists of them along a new first axis."""
    if not values:
        return np.empty(0, np.int64)
    types = set(map(type, values))
    if types <= PYTHON_NUMBERS or not any(issubclass(cls, (list, tuple)) for cls in types):
        text = isinstance(values[0], str) and all(issubclass(cls, str) for cls in types)
        return np.array(values) if text else stack_leaves(values, types, origin)
    _check_nesting(values, origin)
    if all(issubclass(cls, (list, tuple)) for cls in types):
        lengths = list(map(len, values))
        check_same(lengths, "length", origin)
        rows = stack(chain(values), origin.inside(lengths))
        return reshape(rows, (len(values), lengths[0], *rows.shape[1:]))
    arrays = [stack_list(value, origin, index) for index, value in enumerate(values)]
    return stack_leaves(arrays, set(map(type, arrays)), origin)


def _check_nesting(values: Sequence[Any], origin: Origin) -> None:
    """Refuse a list that contains itself, which would otherwise be unrolled until memory runs out."""
    depth = 0
    while any(issubclass(cls, (list, tuple)) for cls in set(map(type, values))):
        depth += 1
        check_depth(depth, origin.name(0))
        distinct = {id(value): value for value in values if isinstance(value, (list, tuple))}
        values = chain(distinct.values())


def stack_leaves(
    values: Sequence[Any], types: set[type], origin: Origin, axis: int = 0, shared: bool = False
) -> Array:
    """Stack numbers and arrays, whose set of `types` is given, in the arrays' own framework.

    With `shared`, host arrays may come back as a torch tensor in shared memory.
    """
    if types <= PYTHON_NUMBERS:
        result = from_numbers(values, types)
        return _refuse_large(values, origin) if result.dtype.hasobject else result
    plain = all(cls is np.ndarray or issubclass(cls, np.generic) for cls in types)
    if plain and axis == 0 and not shared:
        # NumPy compares shapes and promotes dtypes in C. What it refuses is explained below.
        try:
            result = np.array(values)
        except (TypeError, ValueError):
            pass
        else:
            if result.dtype.kind in "biufc" and result.dtype.isnative:
                return result
    return _join(values, origin, axis, shared)


def _refuse_large(values: Sequence[ArrayLike], origin: Origin) -> NoReturn:
    """Raise for the integer that kept `values` from becoming an array of numbers."""
    wide = {index: n for index, n in enumerate(values) if isinstance(n, int) and not -(2**63) <= n < 2**63}
    index = max(wide, key=lambda index: abs(wide[index]))
    dtype, remedy = (
        ("float64", "Scale it down")
        if abs(wide[index]) > sys.float_info.max
        else ("int64", "Make it a float")
    )
    raise ValueError(f"{origin.name(index)} is {shown(wide[index])}, which {dtype} cannot hold. {remedy}.")


def concatenate(values: Sequence[Any], origin: Origin, lengths: np.ndarray) -> Array:
    """Return the rows of lists and arrays, whose `lengths_of` are given, as one array."""
    if all(issubclass(cls, _LISTS) for cls in set(map(type, values))):
        return stack(chain(values), origin.inside(lengths))
    # None and an empty list have neither dtype nor row shape, so they have no say in the result's.
    arrays = {
        index: stack_list(value, origin, index)
        for index, value in enumerate(values)
        if lengths[index] or is_leaf(value)
    }
    if not arrays:
        return stack((), origin)
    # Nor has an empty array's dtype, or the shape (0,): `torch.tensor([])` has them only by default.
    shaped = {index: array for index, array in arrays.items() if tuple(array.shape) != (0,)} or arrays
    filled = {index: array for index, array in shaped.items() if lengths[index]} or shaped
    if len(filled) < len(shaped):
        _check_shapes(*_among(shaped, origin), None)
    rows = _join(*_among(filled, origin), None, False)
    return adopt(rows, _framework_example(*_among(arrays, origin))) if len(filled) < len(arrays) else rows


def _among(chosen: dict[int, Array], origin: Origin) -> tuple[list[Array], Origin]:
    return list(chosen.values()), origin._replace(name=lambda index: origin.name(list(chosen)[index]))


def stack_list(value: ArrayLike, origin: Origin, index: int) -> Array:
    if not isinstance(value, _LISTS):
        return value
    check_item_limit(value, origin.name(index))
    return stack(value, origin._replace(name=lambda row: f"{origin.name(index)}[{row}]"))


def lengths_of(values: Sequence[Any], origin: Origin, allow_none: bool = False) -> np.ndarray:
    """Return the length of each list, or of each array's first axis."""
    if set(map(type, values)) <= {list, tuple}:
        return np.fromiter(map(len, values), np.int64, len(values))
    lengths = []
    for index, value in enumerate(values):
        if isinstance(value, _LISTS):
            lengths.append(len(value))
        elif value is None and allow_none:
            lengths.append(0)
        elif leaf_shape(value) and is_leaf(value):
            lengths.append(value.shape[0])
        else:
            found = "a single number" if is_leaf(value) else f"of type {type(value).__name__}"
            found = "a string" if isinstance(value, str) else found
            raise TypeError(f"{origin.name(index)} is {found}, where a list or an array of rows is needed.")
    return np.array(lengths, np.int64)


def _join(values: Sequence[ArrayLike], origin: Origin, axis: int | None, shared: bool) -> Array:
    if len(types := set(map(type, values))) > 1 or not is_leaf(values[0]):
        values = without_arrow(values, origin)
        types = set(map(type, values))
    like = _framework_example(values, origin)
    ops, arrays = ops_of(like), values
    if ops.joins_on_host:
        if types != {np.ndarray} or not all(map(is_numeric, set(map(_dtype_of, values)))):
            arrays = [_on_host(values, index, origin) for index in range(len(values))]
        return ops.place(_join_on_host(arrays, origin, axis, shared and ops is not DLPACK), like)
    if len(types) > 1:
        arrays = [
            value if ops_of(value) is ops else adopt(_on_host(values, index, origin), like)
            for index, value in enumerate(values)
        ]
    if len(set(map(_dtype_of, arrays))) > 1:
        dtype = np.result_type(*set(map(promotion_dtype, arrays)))
        if dtype.kind in "iu" and ops.narrows(dtype.name):  # The cast would wrap the values around.
            check_same([str(array.dtype) for array in arrays], "dtype", Origin(origin.name, "Enable x64."))
        arrays = [cast(array, dtype) for array in arrays]
    if ops is not TORCH or axis is None:  # `torch.stack` compares shapes faster than Python can read them.
        _check_shapes(arrays, origin, axis)
    try:
        joined = ops.join(arrays, axis, shared)
    except (IndexError, RuntimeError):
        _check_shapes(arrays, origin, axis)
        devices = [str(getattr(array, "device", None)) for array in arrays]
        check_same(devices, "device", Origin(origin.name, "Move them to one device."))
        raise
    # torch gives a subclass's result the attributes of the first input.
    unlike = ops is TORCH and TORCH.is_decorated(joined)
    if unlike and not (len(types) == 1 and all(same_attributes(array, like) for array in arrays)):
        return joined.as_subclass(TORCH.module.Tensor)
    return joined


def _framework_example(values: Sequence[ArrayLike], origin: Origin) -> ArrayLike:
    """Return the value whose framework the result takes: NumPy's and Python's give way to any other."""
    types, chosen = list(map(type, values)), 0
    for index in sorted(map(types.index, set(types))):
        value = values[index]
        if not is_leaf(value) or isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{origin.name(index)} is of type {type(value).__name__}. {origin.type_remedy}")
        ops, other = ops_of(value), ops_of(values[chosen])
        if other is NUMPY:
            chosen = index
        elif ops is not NUMPY and ops is not other:
            raise TypeError(
                f"{origin.name(index)} is a {ops.name} array but {origin.name(chosen)} is a "
                f"{other.name} array. Convert them to one framework."
            )
    return values[chosen]


def _on_host(values: Sequence[ArrayLike], index: int, origin: Origin) -> np.ndarray:
    array = to_numpy(values[index])
    if is_numeric(array.dtype):
        return array
    if isinstance(values[index], int):
        _refuse_large(values, origin)
    raise TypeError(f"{origin.name(index)} has dtype {array.dtype}. {origin.type_remedy}")


def _join_on_host(arrays: Sequence[np.ndarray], origin: Origin, axis: int | None, shared: bool) -> Array:
    _check_shapes(arrays, origin, axis)
    examples = dict(zip(map(_dtype_of, arrays), arrays, strict=True))
    first = arrays[0]
    dtype = first.dtype
    if len(examples) > 1:
        dtype = np.result_type(*map(promotion_dtype, examples.values()))
    if axis is None:
        result, out = host_result((sum(map(len, arrays)), *first.shape[1:]), dtype, shared)
        np.concatenate(arrays, out=out)
        return result
    result, out = host_result((*first.shape[:axis], len(arrays), *first.shape[axis:]), dtype, shared)
    same_bytes = axis == 0 and list(examples) == [out.dtype]
    if not (result is not out and same_bytes and write_through_file(result, arrays)):
        np.stack(arrays, axis, out=out)
    return result


def _check_shapes(arrays: Sequence[Array], origin: Origin, axis: int | None) -> None:
    if axis is None:
        check_same([tuple(array.shape)[1:] for array in arrays], "rows of shape", origin)
    else:
        check_same([tuple(array.shape) for array in arrays], "shape", origin)
