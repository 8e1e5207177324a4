"""What is far too large is refused before any work that follows its size."""

import numpy as np
import pytest

from arraysample import (
    AliasSampler,
    Bins,
    GraphSampler,
    NegativeSampler,
    Packer,
    PrioritizedSampler,
    RowSampler,
    Sequences,
    SumTree,
    choice,
    collate,
    collate_timesteps,
    decollate,
)

ONE = Sequences([1])
CALLS = [
    Sequences,
    Sequences.from_offsets,
    lambda huge: Bins(huge, 4),
    lambda huge: Bins([1], 4)[huge],
    lambda huge: Bins([1], 4).pack(huge),
    ONE.pad,
    ONE.expand,
    Packer,
    lambda huge: Packer([huge]),
    lambda huge: Packer.from_lengths([huge], ("a", "b")),
    lambda huge: Packer([[[1]]]).flatten([[huge]], "word"),
    collate,
    lambda huge: collate([huge, [1]], pad=True),
    lambda huge: collate_timesteps(huge),
    AliasSampler,
    SumTree.from_weights,
    lambda huge: choice(huge, 1),
    lambda huge: SumTree(2)[huge],
    lambda huge: SumTree(2).search(huge),
    lambda huge: PrioritizedSampler(2).add(huge),
    lambda huge: AliasSampler([1]).sample(1, exclude=huge),
    lambda huge: RowSampler([0, 1], [1]).sample(huge, 1),
    lambda huge: NegativeSampler([1], ([0, 0], [])).sample(huge, 1),
    lambda huge: GraphSampler(([0, 1], [0], huge)),
    lambda huge: GraphSampler(([0, 0], [])).walk(huge, 1),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "huge", [range(10**12), np.broadcast_to(np.uint64(0), 10**12)], ids=["range", "array"]
)
def test_a_trillion_entries(call, huge):
    with pytest.raises(ValueError, match=r"2147483647|1000000000000"):
        call(huge)


@pytest.mark.parametrize(
    "call",
    [
        lambda: decollate(np.broadcast_to(0, 10**12)),
        lambda: collate_timesteps([{"x": np.broadcast_to(0, 10**12)}], keep="x"),
        lambda: collate([[1]] * 500, pad=True, pad_length=2**31 - 1),
        lambda: collate([[1]] * 500, pad=True, pad_multiple=2**31 - 1),
        lambda: Sequences([1] * 500).pad([1] * 500, multiple=2**31 - 1),
        lambda: Bins([1], 2**31 - 1)[[0] * 500].owners,
        lambda: ONE.unpad(np.broadcast_to(0, (1, 10**12))),
    ],
)
def test_a_trillion_rows_or_places(call):
    with pytest.raises(ValueError, match="2147483647"):
        call()
