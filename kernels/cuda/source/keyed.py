"""Draws for XLA, whose key and beta are on the device. Reading them on the host would mean a wait."""

from __future__ import annotations

import numpy as np

from ...shared import shared
from ...shared.alias import resolve, slot_and_coin
from ...shared.layout import BAD_CAST, BAD_RANGE, DEPTH
from ...shared.power import bits_of
from ...shared.signatures import Bytes, Floats, Floats32, Ints, Ints32, Words
from ...shared.trajectory import PROBE_WORDS
from ...shared.tree import bad_value, root
from .common import Call, kernel, reject, thread, threads, twin
from .priority import draw_slots, draw_uniform
from .ring import find_windows
from .tree import sample

for _kernel in (draw_slots, draw_uniform, find_windows, sample):
    shared(_kernel)


@twin
def keyed_sample(nodes: Floats, meta: Ints, key: Ints, strata: int, out: Ints, call: Call) -> None:
    sample(nodes, meta, (key[0], 0), strata, out, call)


@twin
def keyed_alias(table: Words, key: Ints, out: Ints) -> None:
    for j in range(thread(), len(out), threads()):
        slot, coin = slot_and_coin(len(table), key[0], j, 0)
        out[j] = resolve(table[slot], slot, coin)


@kernel
def keyed_draw_slots(
    nodes: Floats,
    meta: Ints,
    stamps: Ints32,
    key: Ints,
    strata: int,
    beta: Floats,
    most_beta: float,
    count: int,
    indices: Ints,
    weights: Floats32,
    drawn: Ints32,
    unread: Ints,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """One block runs this. Having nothing to draw is no fault here, so that report goes to `unread`."""
    if bad_value(beta[0], 0.0, most_beta):
        reject((status, report, ticket), BAD_RANGE, 0, bits_of(beta[0]), 0)
        for j in range(thread(), count, threads()):
            indices[j], weights[j], drawn[j] = 0, 0.0, 0
    elif meta[DEPTH]:
        draw_slots(
            nodes, meta, stamps, key[0], 0, strata, 0, beta[0], count, indices, weights, drawn, status,
            unread, ticket,
        )  # fmt: skip
    else:
        draw_uniform(meta, stamps, key[0], 0, count, indices, weights, drawn, status, unread, ticket)


@twin
def keyed_windows(
    marks: Ints,
    written: Ints,
    rules: Ints,
    probes: Ints,
    key: Ints,
    indices: Ints,
    masks: Bytes,
    steps: Ints,
    slots: Ints,
) -> None:
    count = len(probes) // PROBE_WORDS
    find_windows(marks, written, rules, probes, count, key[0], 0, indices, len(indices), slots, masks, steps)


@twin
def expect(word: Ints32, wanted: int, value: Floats, reason: int, call: Call) -> None:
    if word[0] != wanted:
        reject(call, BAD_CAST, word[0], bits_of(value[0]) if len(value) else 0, reason)


@twin
def unround_total(nodes: Floats, meta: Ints, targets: Floats) -> None:
    total = nodes[root(meta)]
    for j in range(thread(), len(targets), threads()):
        if targets[j] == np.float32(total):
            targets[j] = min(targets[j], total)


@twin
def narrow_float64(values: Floats, out: Floats32) -> None:
    """CuPy's own cast would turn a result that is denormal in float32 into 0, unlike the CPU."""
    for j in range(thread(), len(out), threads()):
        out[j] = values[j]
