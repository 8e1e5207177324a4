"""`choice`: one weighted draw, with nothing kept."""

from __future__ import annotations

import numpy as np

from .._arrays.frameworks import Array, ArrayLike, Framework, framework_of, ops_of
from .._arrays.native import without_small_floats
from .._checks.arguments import Size, shape_of
from .._checks.inputs import check_item_limit, host_array, weight_bounds
from .._devices.backend import Backend, Device, Raw, open_backend
from .._state.stream import Seed, Stream
from ..kernels.cpu import entries
from ..kernels.shared.layout import BAD_VALUE
from .alias import FINITE_WEIGHTS, AliasSampler, summable
from .nodes import Nodes


def choice(
    weights: ArrayLike,
    size: Size,
    replace: bool = True,
    *,
    seed: Seed = None,
    device: Device | None = None,
    framework: Framework = None,
) -> Array:
    """Draw items in proportion to `weights`, which need not be normalised.

    Args:
        weights: Finite and non-negative. `[n]` gives a result of shape `size`, and `[rows, n]` one of
            `[rows, size]`.
        size: How many to draw, or a shape.
        replace: With False, each row along the last axis holds distinct items, in the order drawn.
        seed: A non-negative integer or a `SeedSequence`; None takes fresh entropy.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`; by default where `weights` is.
        framework: Whose array the result is; by default the framework of `weights`.

    Raises:
        ValueError: Too few weights are above 0.

    >>> choice([[0, 5, 0], [2, 0, 0]], 2)
    array([[1, 1],
           [0, 0]])
    """
    shape, count, width = shape_of(size)
    check_item_limit(weights, "weights")
    stream = Stream.from_seed(seed).for_draw()
    if device is None:
        gpu = ops_of(weights).gpu_of(weights)
        device = "cpu" if gpu is None else f"cuda:{gpu}"
    backend = open_backend(device, _own_framework(weights) if framework is None else framework)
    if backend.device == "cpu" and count:
        weights = host_array(without_small_floats(weights), "weights")
        if weights.ndim == 2 and weights.size:
            return backend.export(_from_host_rows(backend, weights, shape, bool(replace), stream))
    leaves = backend.floats(weights, FINITE_WEIGHTS)
    if leaves.ndim not in (1, 2):
        raise ValueError(f"weights has shape {leaves.shape}; pass [n] or [rows, n].")
    if leaves.ndim == 1 and replace and count >= leaves.size > 0:  # Enough draws to pay for an alias table.
        sampler = AliasSampler(backend.get(leaves), device=device, framework=backend.framework, seed=seed)
        return sampler.sample(shape)

    tree = _tree_of(backend, leaves)
    with backend.lock:
        out = backend.empty(leaves.shape[:-1] + shape, np.int64)
        kernels, flat = backend.kernels, out.ravel()
        if out.size == 0:
            return backend.export(out)
        if leaves.ndim == 2:
            rows, items = leaves.shape
            width = count if replace else width
            offsets = backend.put(np.arange(rows + 1, dtype=np.int64) * items)
            drawn_rows = backend.put(np.arange(rows, dtype=np.int64).repeat(count // width))
            ranges = tree.values, tree.meta, tree.capacity, offsets, drawn_rows
            fault = kernels.sample_ranges(*ranges, bool(replace), True, stream, width, flat)
        elif replace:
            fault = kernels.sample(tree.values, tree.meta, stream, 0, flat)
        else:
            fault = kernels.sample_distinct(tree.values, tree.meta, stream, width, flat)
        try:
            backend.check()
        except ValueError:  # The GPU's way to report the same fault.
            fault = True
        if fault:
            raise _too_few(backend.get(leaves), 1 if replace else width)
        return backend.export(out)


def _from_host_rows(
    backend: Backend, weights: np.ndarray, shape: tuple[int, ...], replace: bool, stream: np.ndarray
) -> np.ndarray:
    """Draw what one tree over all the rows would give, without the memory for it."""
    single = weights.dtype == np.float32
    weights = np.require(weights, None, ["C", "A"]) if single else backend.floats(weights, FINITE_WEIGHTS)
    out = backend.empty((len(weights), *shape), np.int64)
    width = out.size // len(out) if replace or not shape else shape[-1]
    pair = (weights, np.empty(0)) if single else (np.empty(0, np.float32), weights)
    high = weight_bounds("weights", weights.size).high
    fault = entries.choose_in_rows(*pair, weights.shape[1], high, replace, stream, width, out)
    if fault:
        # A bad value in a later row comes before too few in an earlier one.
        scaled = summable(weights.astype(np.float64))
        if fault == BAD_VALUE:
            return _from_host_rows(backend, scaled, shape, replace, stream)
        raise _too_few(weights, 1 if replace else width)
    return out


def _own_framework(weights: ArrayLike) -> Framework:
    source = framework_of(weights)
    if source == "dlpack":
        return weights.__array_namespace__() if hasattr(weights, "__array_namespace__") else None
    return source


def _tree_of(backend: Backend, leaves: Raw) -> Nodes:
    capacity = max(leaves.size, 1)
    bounds = weight_bounds("weights", capacity)
    try:
        return Nodes(backend, capacity, bounds, leaves)
    except ValueError:
        pass  # Either they are bad, and `summable` says how, or they are only very large.
    return Nodes(backend, capacity, bounds, backend.put(summable(backend.get(leaves))))


def _too_few(weights: np.ndarray, needed: int) -> ValueError:
    counts = np.atleast_1d(np.count_nonzero(weights, axis=-1))
    row = int(np.argmax(counts < needed))
    label = f"weights[{row}]" if weights.ndim == 2 else "weights"
    remedy = " Draw fewer, or pass replace=True." if counts[row] else ""
    return ValueError(f"{label} has {counts[row]} weights above 0, but the draw needs {needed}.{remedy}")
