"""Work whose elements are independent, as `cupy.ElementwiseKernel`s. NVRTC compiles each on first use."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from .protocol import LEAST


@dataclasses.dataclass
class Elementwise:
    name: str
    inputs: str
    outputs: str
    body: str

    @functools.cached_property
    def kernel(self) -> Any:
        import cupy  # Late, since the PTX is built without CuPy.

        return cupy.ElementwiseKernel(
            self.inputs, self.outputs, self.body, self.name, options=("--fmad=false",)
        )


# `slot_and_coin` and `resolve` of kernels/shared/alias.py, on `philox` with attempt 0.
ALIAS_DRAW = Elementwise(
    "arraysample_alias_draw",
    "raw uint64 table, int64 key, int64 counter",
    "int64 item",
    """
    const unsigned long long draw = counter + i;
    unsigned int c0 = draw, c1 = draw >> 32, c2 = 0, c3 = 0;
    unsigned int k0 = key, k1 = (unsigned long long)key >> 32;
    #pragma unroll
    for (int step = 0; step < 10; ++step) {
        const unsigned long long p0 = 0xD2511F53ull * c0, p1 = 0xCD9E8D57ull * c2;
        c0 = (p1 >> 32) ^ c1 ^ k0;
        c1 = p1;
        c2 = (p0 >> 32) ^ c3 ^ k1;
        c3 = p0;
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    const unsigned int size = table.size();
    const long long slot = ((unsigned long long)c1 * size + __umulhi(c0, size)) >> 32;
    const unsigned long long entry = table[slot];
    item = c2 < (entry >> 32) ? slot : (int)entry;
    """,
)

IMPORTANCE_WEIGHTS = Elementwise(
    "arraysample_importance_weights",
    "int64 slot, raw float64 masses, raw int64 status, float64 beta",
    "float32 weight",
    f"""
    const double mass = masses[slot];  // 0 only after a rejected draw.
    weight = mass > 0 ? pow(__longlong_as_double(status[{LEAST}]) / mass, beta) : 0;
    """,
)
