"""Users' arguments as the flat operands of a call.

What comes from the host keeps its 64 bits, as pairs of uint32. JAX without x64 would round a weight, and
turn the index 2**32 + 5 into 5.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays.frameworks import ArrayLike
from ..._checks.arguments import Size, real_number, shape_of
from ..._checks.inputs import check_integer_dtype, check_real_dtype, host_array, host_floats, host_integers
from ..._samplers.policies import MOST_EXPONENT


class Operand(NamedTuple):
    shape: tuple[int, ...]
    flat: jax.Array | np.ndarray


def as_pairs(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint32)


def from_pairs(array: jax.Array, dtype: type) -> np.ndarray:
    return np.asarray(array).view(dtype)


def in_jax(value: ArrayLike) -> jax.Array | None:
    """Return a JAX array as it is, and a list that holds traced ones as one array. Otherwise return None."""
    if isinstance(value, (list, tuple)) and any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    return value if isinstance(value, jax.Array) else None


def array_of(value: ArrayLike, name: str) -> jax.Array | np.ndarray:
    array = in_jax(value)
    if array is not None and not isinstance(array.dtype, np.dtype):
        raise TypeError(f"{name} has dtype {array.dtype}. Store a key as jax.random.key_data(key).")
    return host_array(value, name) if array is None else array


def indices_of(value: ArrayLike, name: str = "indices") -> Operand:
    array = in_jax(value)
    if array is None:
        host = host_integers(value, name)
        return Operand(host.shape, as_pairs(host))
    check_integer_dtype(array.dtype, name)
    flat = array.ravel()
    if array.dtype == np.uint32:  # As the low halves of pairs, since int32 cannot hold them all.
        return Operand(array.shape, jnp.stack([flat, jnp.zeros_like(flat)], 1).ravel())
    return Operand(array.shape, flat.astype(np.int64 if array.dtype.itemsize == 8 else np.int32))


def floats_of(value: ArrayLike, name: str) -> Operand:
    array = in_jax(value)
    if array is None:
        host = host_floats(value, name)
        return Operand(host.shape, as_pairs(host))
    check_real_dtype(array.dtype, name)
    dtype = np.float32 if array.dtype == np.float32 else jax.dtypes.canonicalize_dtype(np.float64)
    return Operand(array.shape, array.ravel().astype(dtype))


def values_for(value: ArrayLike, shape: tuple[int, ...], name: str) -> jax.Array | np.ndarray:
    """Return one float for each index of an array of `shape`."""
    given, flat = floats_of(value, name)
    if given in (shape, (*shape, 1)):
        return flat
    if given == ():
        return jnp.tile(flat, int(np.prod(shape)))
    raise ValueError(f"{name} has shape {given}; pass one number, or an array of shape {shape}.")


def draws_of(size: Size) -> tuple[tuple[int, ...], int]:
    """Return the shape that `size` asks for, and the draws in one row."""
    if any(isinstance(length, jax.core.Tracer) for length in jax.tree.leaves(size)):
        raise TypeError("size is traced, but it sets the shape of the result. Pass it as a static argument.")
    shape, _, width = shape_of(size)
    return shape, width


def beta_of(beta: ArrayLike) -> jax.Array | np.ndarray:
    if not isinstance(beta, jax.Array):
        return as_pairs(np.array(real_number(beta, "beta", MOST_EXPONENT)))
    if beta.shape:
        raise ValueError(f"beta has shape {beta.shape}; pass one number.")
    return floats_of(beta, "beta").flat


def beta_error(beta: float) -> ValueError:
    return ValueError(f"beta is {beta}; it must be from 0 to {MOST_EXPONENT:g}.")


def key_of(key: jax.Array) -> jax.Array:
    """Return the two halves of the Philox key that a JAX key stands for."""
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == np.uint32 and key.ndim)):
        raise TypeError(f"key is {key!r}; pass a JAX key, such as jax.random.key(0), and then the size.")
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"key holds keys of shape {words.shape[:-1]}; pass one, or map over them with vmap.")
    return words if len(words) == 2 else jax.random.bits(key, (2,), np.uint32)
