"""The kernels that only JAX calls. Its key and beta are arrays, and its numbers may have 32 bits."""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_CAST, BAD_RANGE, COUNTER, DEPTH, KEY, NO_MASS, OK
from ..shared.signatures import Bytes, Floats, Floats32, Ints, Ints32, Mutable, Words
from ..shared.tree import Pointer, bad_value, root
from .alias import sample_alias
from .gather import find_windows
from .intrinsics import scratch
from .jit import kernel
from .priority import draw_slots, draw_uniform
from .tree import sample


@shared
def _start(stream: Pointer, key: Pointer) -> Pointer:
    stream[KEY], stream[COUNTER] = key[0], 0
    return stream


@kernel()
def keyed_sample(nodes: Floats, meta: Ints, key: Ints, strata: int, out: Mutable[Ints]) -> int:
    return sample(nodes, meta, _start(scratch(2, np.int64), key), strata, out)


@kernel()
def keyed_alias(table: Words, key: Ints, out: Mutable[Ints]) -> None:
    sample_alias(table, _start(scratch(2, np.int64), key), out)


@kernel()
def keyed_draw_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    key: Ints,
    strata: int,
    beta: Floats,
    most_beta: float,
    indices: Mutable[Ints],
    weights: Mutable[Floats32],
    drawn: Mutable[Ints32],
) -> int:
    """Draw from either kind of policy. With nothing to draw, the indices, weights and stamps are zeros."""
    if bad_value(beta[0], 0.0, most_beta):
        return BAD_RANGE
    stream = _start(scratch(2, np.int64), key)
    if meta[DEPTH]:
        fault = draw_slots(nodes, meta, stamps, stream, strata, beta[0], indices, weights, drawn)
    else:
        fault = draw_uniform(meta, stamps, stream, indices, weights, drawn)
    for j in range(len(indices) if fault == NO_MASS else 0):
        indices[j], weights[j], drawn[j] = 0, 0.0, 0
    return OK


@kernel()
def keyed_windows(
    marks: Ints,
    written: Ints,
    rules: Ints,
    probes: Ints,
    key: Ints,
    indices: Ints,
    masks: Mutable[Bytes],
    steps: Mutable[Ints],
    slots: Mutable[Ints],
) -> None:
    find_windows(marks, written, rules, probes, key[0], 0, indices, slots, masks, steps)


@kernel()
def expect(word: Ints32, wanted: int, value: Floats, reason: int) -> int:
    """Stop a program unless a word that JAX has worked out is as wanted. The rest is for the message."""
    return OK if word[0] == wanted else BAD_CAST


@kernel()
def unround_total(nodes: Floats, meta: Ints, targets: Mutable[Floats]) -> None:
    """Bring back to the total each prefix sum that is the total rounded up to float32."""
    total = nodes[root(meta)]
    for j in range(len(targets)):
        if targets[j] == np.float32(total):
            targets[j] = min(targets[j], total)


@shared
def _cast(values: Pointer, out: Pointer) -> None:
    for j in range(len(out)):
        out[j] = values[j]


@kernel()
def widen_int32(values: Ints32, out: Mutable[Ints]) -> None:
    _cast(values, out)


@kernel()
def widen_float32(values: Floats32, out: Mutable[Floats]) -> None:
    _cast(values, out)


@kernel()
def narrow_int64(values: Ints, out: Mutable[Ints32]) -> None:
    _cast(values, out)


@kernel()
def narrow_float64(values: Floats, out: Mutable[Floats32]) -> None:
    _cast(values, out)
