"""The annotations of a kernel's parameters, from which every way to call it is derived.

A parameter is an array, an `int`, `bool` or `float` of 64 bits, or a `tuple[...]` of those.
"""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

Floats = Annotated[Any, "float64"]
Floats32 = Annotated[Any, "float32"]
Ints = Annotated[Any, "int64"]
Ints32 = Annotated[Any, "int32"]
Words = Annotated[Any, "uint64"]
Bytes = Annotated[Any, "uint8"]

_Array = TypeVar("_Array")
Mutable = Annotated[_Array, "mutable"]  # An array that a CPU kernel writes, as in `Mutable[Floats]`.


class Parameter(NamedTuple):
    name: str
    dtype: str = ""  # A tuple has `members` instead.
    is_array: bool = False
    mutable: bool = False
    members: tuple[Parameter, ...] = ()


def _parameter(name: str, hint: Any) -> Parameter:
    if typing.get_origin(hint) is tuple:
        members = (_parameter(f"{name}[{at}]", member) for at, member in enumerate(typing.get_args(hint)))
        return Parameter(name, members=tuple(members))
    if hint in (int, bool, float):
        return Parameter(name, "float64" if hint is float else "int64")
    return Parameter(name, hint.__metadata__[0], True, "mutable" in hint.__metadata__)


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    hints = typing.get_type_hints(function, include_extras=True)
    return [_parameter(name, hint) for name, hint in hints.items() if name != "return"]


def flattened(parameters: Iterable[Parameter]) -> Iterator[Parameter]:
    for parameter in parameters:
        yield from flattened(parameter.members) if parameter.members else [parameter]
