"""One call of a kernel from a JAX program, on the platform that the object was built for."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ..._buffers.gather import round_up
from ..._devices.fields import Field
from ...kernels.cpu.xla import PLAN_WORDS
from ...kernels.cuda.xla import Settings
from . import _cpu, _cuda
from ._inputs import KINDS, as_pairs

Kind = tuple[tuple[int, ...], np.dtype]  # The shape and dtype that a result has for each entry.


class Call(NamedTuple):
    """What is known of a call while it is traced. `kernels.cpu.xla` has the functions, by `name`."""

    platform: str
    name: str
    shape: tuple[int, ...]  # Of its entries: the indices, the values or the draws.
    option: int = 0
    limit: int = 0
    bound: float = 0.0
    values_name: str = "values"
    fields: tuple[Field, ...] = ()  # A buffer's, if it copies them.
    width: int = 0  # That of their packed row.

    def starts(self) -> tuple[int, ...]:
        """Return where a gather into one allocation puts each field, and then where that ends."""
        sizes = (round_up(math.prod(self.shape) * field.size) for field in self.fields)
        return tuple(itertools.accumulate(sizes, initial=0))

    def plan(self) -> np.ndarray:
        """Return the plan of that gather."""
        columns = [
            (field.at, field.size, 0, math.prod(self.shape), start, field.stride)
            for field, start in zip(self.fields, self.starts(), strict=False)
        ]
        return as_pairs(np.array(columns, np.int64))

    def words(self) -> np.ndarray:
        bound, name = (
            np.float64(self.bound).view(np.int64),
            [kind.name for kind in KINDS].index(self.values_name),
        )
        words = math.prod(self.shape), self.option, self.limit, bound, name, len(self.fields)
        return as_pairs(np.array([*words, len(self.shape), *self.shape], np.int64))


def check_platform(built: str, platforms: Sequence[str]) -> None:
    """A GPU's kernels do not keep up the running sums that the CPU's read, so a state cannot just move."""
    for platform in platforms:
        if platform != built:
            raise ValueError(
                f'This object was built for "{built}", but the computation runs on "{platform}". Move it '
                'with from_state_dict(obj.state_dict(), device=...), which takes "cpu" and "cuda".'
            )


def _lower_settings(context: mlir.LoweringRuleContext, *, call: Call) -> list[object]:
    check_platform(call.platform, context.module_context.platforms)
    return [mlir.ir_constant(call.words())]


# The settings are a constant, but only a primitive gets to hear which platform a program is compiled for.
_settings = Primitive("arraysample_settings")
_settings.def_impl(lambda *, call: jnp.asarray(call.words()))
_settings.def_abstract_eval(lambda *, call: jax.core.ShapedArray(call.words().shape, np.uint32))
mlir.register_lowering(_settings, _lower_settings)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(call: Call, changed: int, kinds: tuple[Kind, ...], *operands: jax.Array) -> list[jax.Array]:
    count = math.prod(call.shape)
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands[:changed]]
    results += [jax.ShapeDtypeStruct((count * math.prod(shape),), dtype) for shape, dtype in kinds]
    options = {
        # What is only read can be shared among the lanes of a `vmap`; what is written cannot.
        "vmap_method": "broadcast_all" if changed else "expand_dims",
        "input_output_aliases": {number + 1: number for number in range(changed)},
    }
    if call.platform == "cpu":
        scratch = jax.ShapeDtypeStruct((2 * (2 * count + 1 + PLAN_WORDS * len(call.fields)),), np.uint32)
        function = jax.ffi.ffi_call(_cpu.target(call.name), [*results, scratch], **options)
    else:
        stager = functools.partial(_cuda.stager, call.fields, call.width)
        settings = Settings(count, call.option, call.limit, call.bound, call.starts(), stager)
        function = buffer_callback(functools.partial(_cuda.launch, call.name, settings), results, **options)
    return function(_settings.bind(call=call), *map(jax.lax.stop_gradient, operands))[: len(results)]


def _raising_alike(*arguments: object) -> list[jax.Array]:
    """`_run`. Once JAX has cached a short program, it raises a handler's error as a ValueError instead."""
    try:
        # JAX may read a NumPy array in place, after the caller has gone on to reuse it.
        return _run(*(each.copy() if isinstance(each, np.ndarray) else each for each in arguments))
    except ValueError as error:
        if str(error).startswith("INVALID_ARGUMENT"):
            raise jax.errors.JaxRuntimeError(str(error)) from None
        raise


def change(call: Call, state: Sequence[jax.Array], *operands: jax.Array) -> Sequence[jax.Array]:
    """Return `state` after a call that writes it. XLA does that in place if nothing needs the old one."""
    return _raising_alike(call, len(state), (), *state, *operands) if math.prod(call.shape) else state


def compute(call: Call, dtypes: Sequence[type], *operands: jax.Array) -> list[jax.Array]:
    """Return the results of a call that only reads: one of each dtype, and then the call's fields.

    Without x64 they have 32 bits.
    """
    kinds: list[Kind] = [((), jax.dtypes.canonicalize_dtype(dtype)) for dtype in dtypes]
    kinds += [(field.shape, field.dtype) for field in call.fields]
    if not math.prod(call.shape):
        return [jnp.zeros(call.shape + shape, dtype) for shape, dtype in kinds]
    results = _raising_alike(call, 0, tuple(kinds), *operands)
    return [result.reshape(call.shape + shape) for result, (shape, _) in zip(results, kinds, strict=True)]
