"""Make one array from many numbers, lists or arrays, or say which of them does not fit."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from .._arrays import native as _native
from .._arrays.dtypes import is_numeric
from .._arrays.frameworks import Array, framework_of
from .._arrays.host import to_numpy
from .._arrays.shared_memory import host_result, write_through_file
from .._nesting.containers import check_depth

_PYTHON_NUMBERS = {bool, int, float, complex}
_dtype_of = attrgetter("dtype")


class Origin(NamedTuple):
    """Where a list of values came from, for messages."""

    name: Callable[[int], str]
    shape_remedy: str = "Give them one shape."
    type_remedy: str = "Pass numbers or numeric arrays."

    def inside(self, lengths: Sequence[int] | np.ndarray) -> Origin:
        """Return the origin of the values' members, given how many each value has."""

        def name(index: int) -> str:
            ends = np.cumsum(lengths)
            owner = int(np.searchsorted(ends, index, side="right"))
            return f"{self.name(owner)}[{index - ends[owner] + lengths[owner]}]"

        return self._replace(name=name)


def is_leaf(value: Any) -> bool:
    """Whether `value` is a number or an array."""
    return isinstance(value, (int, float, complex, np.generic)) or framework_of(value) is not None


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def rows_of(value: Any) -> Sequence[Any]:
    """Return a list as it is, and an array as a sequence of its rows, which stay arrays."""
    if isinstance(value, (list, tuple, range)):
        return value
    if framework_of(value) == "dlpack" or (isinstance(value, np.ndarray) and value.dtype != object):
        # Iteration would give scalars in NumPy, and is no part of the array API standard.
        return [value[row, ...] for row in range(value.shape[0])]
    return list(value)


def chain(values: Iterable[Any]) -> list[Any]:
    # Twice as fast as `itertools.chain`, because `extend` copies a list in one go.
    flat: list[Any] = []
    for value in values:
        flat.extend(value)
    return flat


def as_array(value: Any, name: str) -> Any:
    """Return an array as it is, and make one of a list."""
    if isinstance(value, (list, tuple, range)):
        return stack(value, Origin(lambda index: f"{name}[{index}]"))
    if not is_leaf(value) or isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is of type {type(value).__name__}. Pass an array or a list.")
    return np.asarray(value) if framework_of(value) in (None, "numpy") else value


def stack(values: Sequence[Any], origin: Origin) -> Any:
    """Stack numbers, strings, arrays or evenly nested lists of them along a new first axis."""
    if not values:
        return np.empty(0, np.int64)
    types = set(map(type, values))
    if all(issubclass(cls, str) for cls in types):
        return np.array(values)
    if not any(issubclass(cls, (list, tuple)) for cls in types):
        return stack_leaves(values, types, origin)
    _check_nesting(values, origin)
    if all(issubclass(cls, (list, tuple)) for cls in types):
        lengths = list(map(len, values))
        check_same(lengths, "length", origin)
        rows = stack(chain(values), origin.inside(lengths))
        return _native.reshape(rows, (len(values), lengths[0], *rows.shape[1:]))
    arrays = [_stack_list(value, origin, index) for index, value in enumerate(values)]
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
) -> Any:
    """Stack numbers and arrays, whose set of `types` is given, in the arrays' own framework.

    With `shared`, host arrays may come back as a torch tensor in shared memory.
    """
    if types <= _PYTHON_NUMBERS:
        return _numbers(values, types, origin)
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


def _numbers(values: Sequence[Any], types: set[type], origin: Origin) -> np.ndarray:
    if int not in types or not types <= {bool, int}:
        dtype = complex if complex in types else float if float in types else bool
        return np.fromiter(values, dtype, len(values))
    # `struct` is faster than `np.array`, which would also round 2**63 to a float beside a smaller int.
    for code, integer in (("q", np.int64), ("Q", np.uint64)):
        result = np.empty(len(values), integer)
        try:
            struct.Struct(f"{len(values)}{code}").pack_into(result.data, 0, *values)
        except struct.error:
            continue
        return result
    index = next(index for index, value in enumerate(values) if not -(2**63) <= value < 2**63)
    raise ValueError(f"{origin.name(index)} is {values[index]}, which int64 cannot hold. Make it a float.")


def concatenate(values: Sequence[Any], origin: Origin, lengths: np.ndarray) -> Any:
    """Return the rows of lists and arrays, whose `lengths_of` are given, as one array."""
    if all(issubclass(cls, (list, tuple, range)) for cls in set(map(type, values))):
        return stack(chain(values), origin.inside(lengths))
    # None and an empty list have neither dtype nor row shape, so they have no say in the result's.
    arrays = {
        index: _stack_list(value, origin, index)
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
    return (
        _native.adopt(rows, _framework_example(*_among(arrays, origin)))
        if len(filled) < len(arrays)
        else rows
    )


def _among(chosen: dict[int, Array], origin: Origin) -> tuple[list[Array], Origin]:
    return list(chosen.values()), origin._replace(name=lambda index: origin.name(list(chosen)[index]))


def _stack_list(value: Any, origin: Origin, index: int) -> Any:
    if not isinstance(value, (list, tuple, range)):
        return value
    return stack(value, origin._replace(name=lambda row: f"{origin.name(index)}[{row}]"))


def lengths_of(
    values: Sequence[Any], types: set[type], origin: Origin, allow_none: bool = False
) -> np.ndarray:
    """Return the length of each list, or of each array's first axis."""
    if types <= {list, tuple}:
        return np.fromiter(map(len, values), np.int64, len(values))
    lengths = []
    for index, value in enumerate(values):
        if isinstance(value, (list, tuple, range)):
            lengths.append(len(value))
        elif value is None and allow_none:
            lengths.append(0)
        elif framework_of(value) is not None and len(value.shape):
            lengths.append(value.shape[0])
        else:
            found = "a single number" if is_leaf(value) else f"of type {type(value).__name__}"
            found = "a string" if isinstance(value, str) else found
            raise TypeError(f"{origin.name(index)} is {found}, where a list or an array of rows is needed.")
    return np.array(lengths, np.int64)


def _join(values: Sequence[Any], origin: Origin, axis: int | None, shared: bool) -> Any:
    like, types = _framework_example(values, origin), set(map(type, values))
    if framework_of(like) in (None, "numpy", "dlpack"):
        result = _join_on_host(values, types, origin, axis, shared and framework_of(like) != "dlpack")
        return _native.place(result, like)
    arrays = values
    if len(types) > 1:
        arrays = [_adopt(value, like, origin, index) for index, value in enumerate(values)]
    if len(set(map(_dtype_of, arrays))) > 1:
        dtype = np.result_type(*set(map(_native.promotion_dtype, arrays)))
        promoted = [_native.cast(array, dtype) for array in arrays]
        if dtype.kind in "iu" and _native.promotion_dtype(promoted[0]) != dtype:
            # Only JAX narrows a cast, and it would wrap the values around.
            check_same([str(array.dtype) for array in arrays], "dtype", Origin(origin.name, "Enable x64."))
        arrays = promoted
    # `torch.stack` compares shapes itself, much faster than they can be read here.
    if framework_of(like) != "torch" or axis is None:
        _check_shapes(arrays, origin, axis)
    try:
        return _native.join(arrays, axis, shared)
    except (IndexError, RuntimeError):
        _check_shapes(arrays, origin, axis)
        devices = [str(getattr(array, "device", None)) for array in arrays]
        check_same(devices, "device", Origin(origin.name, "Move them to one device."))
        raise


def _framework_example(values: Sequence[Any], origin: Origin) -> Any:
    """Return the value whose framework the result takes: NumPy's and Python's give way to any other."""
    examples = {type(values[0]): 0}
    if len(set(map(type, values))) > 1:
        for index, value in enumerate(values):
            examples.setdefault(type(value), index)
    chosen = None
    for index in examples.values():
        value = values[index]
        if not is_leaf(value) or isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{origin.name(index)} is of type {type(value).__name__}. {origin.type_remedy}")
        if framework_of(value) in (None, "numpy"):
            continue
        if chosen is None:
            chosen = index
        elif framework_of(value) != framework_of(values[chosen]):
            raise TypeError(
                f"{origin.name(index)} is a {framework_of(value)} array but {origin.name(chosen)} is a "
                f"{framework_of(values[chosen])} array. Convert them to one framework."
            )
    return values[chosen or 0]


def _adopt(value: Any, like: Any, origin: Origin, index: int) -> Any:
    if framework_of(value) in (None, "numpy"):
        value = _on_host(value, origin, index)
    return _native.adopt(value, like)


def _on_host(value: Any, origin: Origin, index: int) -> np.ndarray:
    array = np.asarray(value) if framework_of(value) in (None, "numpy") else to_numpy(value)
    if not is_numeric(array.dtype):
        raise TypeError(f"{origin.name(index)} has dtype {array.dtype}. {origin.type_remedy}")
    return array


def _join_on_host(
    values: Sequence[Any], types: set[type], origin: Origin, axis: int | None, shared: bool
) -> Any:
    arrays = values
    if types != {np.ndarray} or not all(map(is_numeric, set(map(_dtype_of, values)))):
        arrays = [_on_host(value, origin, index) for index, value in enumerate(values)]
    _check_shapes(arrays, origin, axis)
    examples = dict(zip(map(_dtype_of, arrays), arrays, strict=True))
    first = arrays[0]
    dtype = first.dtype
    if len(examples) > 1:
        dtype = np.result_type(*map(_native.promotion_dtype, examples.values()))
    if axis is None:
        result, out = host_result((sum(map(len, arrays)), *first.shape[1:]), dtype, shared)
        np.concatenate(arrays, out=out)
        return result
    result, out = host_result((*first.shape[:axis], len(arrays), *first.shape[axis:]), dtype, shared)
    same_bytes = axis == 0 and list(examples) == [out.dtype]
    if not (result is not out and same_bytes and write_through_file(result, arrays)):
        np.stack(arrays, axis, out=out)
    return result


def _check_shapes(arrays: Sequence[Any], origin: Origin, axis: int | None) -> None:
    if axis is None:
        remedy = "Only the first axis may differ."
        check_same([tuple(array.shape)[1:] for array in arrays], "rows of shape", Origin(origin.name, remedy))
    else:
        check_same([tuple(array.shape) for array in arrays], "shape", origin)


def check_same(traits: list[Any], noun: str, origin: Origin) -> None:
    if traits.count(traits[0]) != len(traits):
        index = next(index for index, trait in enumerate(traits) if trait != traits[0])
        raise ValueError(
            f"{origin.name(index)} has {noun} {traits[index]} but {origin.name(0)} has {traits[0]}. "
            f"{origin.shape_remedy}"
        ) from None
