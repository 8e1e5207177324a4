"""Running a program under JAX's transformations, so that each device works on its own lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from . import _cpu, _cuda
from ._program import Program

Arrays = Sequence[jax.Array]


def check_platform(built: str, platforms: Sequence[str]) -> None:
    """A GPU's kernels do not keep up the running sums that the CPU's read, so a state cannot just move."""
    for platform in platforms:
        if platform != built:
            raise ValueError(
                f'This object was built for "{built}", but the computation runs on "{platform}". Move it '
                'with from_state_dict(obj.state_dict(), device=...), which takes "cpu" and "cuda".'
            )


def _lower_check(context: mlir.LoweringRuleContext, value: object, *, platform: str) -> list[object]:
    check_platform(platform, context.module_context.platforms)
    return [value]


# It returns its operand. Only a primitive gets to hear which platform a program is compiled for.
_check = Primitive("arraysample_platform")
_check.def_impl(lambda value, *, platform: value)
_check.def_abstract_eval(lambda value, *, platform: value)
mlir.register_lowering(_check, _lower_check)


def _lanes_of(arrays: Arrays) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(array.shape[:-1] for array in arrays))


def _call(program: Program, *operands: jax.Array) -> Arrays:
    """Make XLA's call. The first operand and the first result are the CPU's script and its scratch."""
    given, written = program.operands(), program.results()
    results = [(operands[0].shape[-1], operands[0].dtype), *(program.arrays[n][:2] for n in written)]
    shapes = [jax.ShapeDtypeStruct((*_lanes_of(operands), length), dtype) for length, dtype in results]
    aliases = {given.index(number) + 1: at for at, number in enumerate(written, 1) if number in given}
    if program.platform == "cpu":
        return jax.ffi.ffi_call(_cpu.target(), shapes, input_output_aliases=aliases)(*operands)
    launch = functools.partial(_cuda.launch, program)
    return buffer_callback(launch, shapes, input_output_aliases=aliases)(*operands)


def _split(arrays: Sequence[Any]) -> list[Any]:
    """Return the mesh's axes that split each axis of lanes. The largest array, which is a state, decides."""
    split: list[Any] = [None] * (len(arrays[0].shape) - 1)
    for array in sorted(arrays, key=lambda array: array.size):
        spec = (*getattr(array.sharding, "spec", ()), *[None] * len(split))[: len(split)]
        split = list(spec) if any(spec) else split
    return split


def _partitioned(program: Program, *operands: jax.Array) -> Arrays:
    """`_call`, with a rule that keeps XLA from gathering all lanes on every device."""

    def call(*operands: jax.Array) -> Arrays:
        return _call(program, *operands)

    def partition(mesh: Any, given: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        split = _split(given)

        def sharding(array: Any) -> NamedSharding:
            own = (axes if length > 1 else None for axes, length in zip(split, array.shape, strict=False))
            return NamedSharding(mesh, PartitionSpec(*own))

        return mesh, call, list(map(sharding, results)), tuple(map(sharding, given))

    def infer(*arguments: Any) -> Any:
        return partition(*arguments)[2]

    def factors(name: str, shape: Sequence[int]) -> str:
        own = [f"lane{at}" if length > 1 else f"{name}_{at}" for at, length in enumerate(shape[:-1])]
        return " ".join([*own, name])

    lanes = (*_lanes_of(operands), 0)
    rule = (
        ", ".join(factors(f"operand{number}", operand.shape) for number, operand in enumerate(operands)),
        ", ".join(factors(f"result{number}", lanes) for number in range(len(program.results()) + 1)),
    )
    function = custom_partitioning(call)
    function.def_partition(partition, infer, sharding_rule=" -> ".join(rule))
    return function(*operands)


def _on_lanes(program: Program, *operands: jax.Array) -> Arrays:
    # XLA's partitioner would lose a GPU's callback.
    whole = operands[0].ndim == 1 or program.platform == "cuda"
    run = functools.partial(_call if whole else _partitioned, program)
    kinds = list(map(jax.typeof, operands))
    if not any(any(kind.sharding.spec) for kind in kinds):
        return run(*operands)
    # The mesh has explicit axes, so the results' types must say how they are split.
    mesh = next(kind.sharding.mesh for kind in kinds if any(kind.sharding.spec))
    return jax.sharding.auto_axes(run, out_sharding=NamedSharding(mesh, PartitionSpec(*_split(kinds))))(
        *operands
    )


def _mappable(program: Program) -> Callable[..., Arrays]:
    function = custom_vmap(lambda *operands: list(_on_lanes(program, *operands)))
    written = [False, *(program.arrays[number].written for number in program.operands())]

    @function.def_vmap
    def mapped(size: int, batched: Sequence[bool], *operands: jax.Array) -> tuple[Arrays, list[bool]]:
        # What is only read can be shared among the lanes; what is written cannot.
        results = function(
            *(
                operand if has_lanes else jnp.broadcast_to(operand, (size if changes else 1, *operand.shape))
                for operand, has_lanes, changes in zip(operands, batched, written, strict=True)
            )
        )
        return results, [True] * len(results)

    return function


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    kind = jax.typeof(array)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def _varying(array: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Tell `shard_map` that an array differs along these axes. It would leave sums out of a gradient."""
    missing = tuple(axes - _varying_axes(array))
    if not missing:
        return array
    return (
        jax.lax.pcast(array, missing, to="varying")
        if hasattr(jax.lax, "pcast")
        else jax.lax.pvary(array, missing)
    )


@functools.partial(jax.jit, static_argnums=0)
def _run(program: Program, operands: Arrays) -> Arrays:
    script = _cpu.script(program) if program.platform == "cpu" else np.zeros(1, np.uint32)
    script = _check.bind(jnp.asarray(script), platform=program.platform)
    operands = [script, *map(jax.lax.stop_gradient, operands)]
    axes = frozenset().union(*map(_varying_axes, operands))
    results = _mappable(program)(*(_varying(operand, axes) for operand in operands))
    return [_varying(result, axes) for result in results[1:]]


def run_program(program: Program, operands: Sequence[Any]) -> Arrays:
    """Return the arrays that a program writes."""
    try:
        return _run(program, operands)
    except ValueError as error:  # Once JAX has cached a short program, it raises a handler's error as this.
        if str(error).startswith("INVALID_ARGUMENT"):
            raise jax.errors.JaxRuntimeError(str(error)) from None
        raise
