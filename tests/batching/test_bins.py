import copy
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from arraysample import Bins, Sequences
from tests.support.batching import JAX, TORCH
from tests.support.helpers import ROOT

quick = settings(max_examples=100, deadline=None, derandomize=True)


def best_fit_decreasing(lengths, width):
    """Return each bin as a list of (row, owner, position), by trying every bin for every piece."""
    rows, pieces, bins = itertools.count(), [], []
    for owner, length in enumerate(lengths):
        for start in range(0, length, width):
            pieces.append([(next(rows), owner, place) for place in range(min(width, length - start))])
    for piece in sorted(pieces, key=lambda piece: -len(piece)):
        with_room = [held for held in bins if len(held) + len(piece) <= width]
        if with_room:
            max(with_room, key=len).extend(piece)
        else:
            bins.append(piece)
    return [held + [(-7, -1, 0)] * (width - len(held)) for held in bins]


def check(bins, expected, width, total):
    expected = np.array(expected, np.int64).reshape(len(expected), width, 3)
    assert len(bins) == len(expected)
    for column, result in enumerate([bins.pack(np.arange(total), -7), bins.owners, bins.positions]):
        assert_array_equal(result, expected[..., column], strict=True)


@quick
@given(st.lists(st.integers(0, 30), max_size=40), st.integers(1, 40), st.data())
def test_a_plan_and_its_parts_match_a_python_loop(lengths, width, data):
    bins = Sequences(lengths).bins(width, split=max(lengths, default=0) > width)
    expected, rows = best_fit_decreasing(lengths, width), np.arange(sum(lengths))
    check(bins, expected, width, len(rows))
    assert_array_equal(bins.unpack(bins.pack(rows)), rows, strict=True)
    assert bins.unpack(bins.pack(rows.tolist()).tolist()).tolist() == rows.tolist()

    part = data.draw(st.slices(len(bins)))
    check(bins[part], expected[part], width, len(rows))
    chosen = data.draw(st.lists(st.integers(0, len(bins) - 1), max_size=5)) if expected else []
    check(bins[chosen][::-1], [expected[index] for index in chosen[::-1]], width, len(rows))


def test_many_open_bins_match_a_python_loop():
    lengths = np.random.default_rng(0).integers(1, 200, 600).tolist()
    check(Bins(lengths, 200), best_fit_decreasing(lengths, 200), 200, sum(lengths))


def test_lengths_past_sixteen_bits_sort_stably():
    lengths = [3, 65536 + 3, 65536, 2 * 65536 + 1, 3, 0, 65536]
    bins = Bins(lengths, sum(lengths))
    assert bins.owners[bins.positions == 0].tolist() == [3, 1, 2, 6, 0, 4]


def test_a_huge_width_needs_no_table_of_that_size():
    assert (
        repr(Bins([2**30, 2**29, 2**29 - 1], 2**30 + 1)) == "<Bins: 2147483647 rows in 2 bins of 1073741825>"
    )
    assert len(Bins([2**30, 2**30 - 1], 2**31 - 1)) == 1


@pytest.mark.parametrize(
    "rows",
    [
        np.arange(12)[::-2],
        np.arange(6, dtype=">i4"),
        np.arange(18, dtype=np.float16).reshape(6, 3),
        np.asfortranarray(np.arange(18).reshape(6, 3)),
        np.broadcast_to(np.arange(3), (6, 3)),
        np.frombuffer(bytes(range(25)), np.int32, offset=1),
        np.arange(6) % 2 == 0,
        np.arange(6).astype(object),
        np.empty((6, 0)),
    ],
)
def test_rows_of_any_dtype_and_layout(rows):
    bins = Bins([2, 3, 1], 4)
    expected = rows[[[2, 3, 4, 5], [0, 1, 0, 0]], ...]
    expected[1, 2:] = 1
    binned = bins.pack(rows, 1)
    assert_array_equal(binned, expected, strict=True)
    assert_array_equal(bins.unpack(np.asfortranarray(binned)), rows, strict=True)


@pytest.mark.parametrize("make", [TORCH, JAX])
def test_rows_stay_in_their_framework(make):
    bins, rows = Bins(make([2, 3, 1]), np.int32(4)), make([1.0, 2, 3, 4, 5, 6])
    results = bins.pack(rows, -1), bins[make([1])].pack(rows), bins.unpack(bins.pack(rows))
    assert [(type(result), result.dtype) for result in results] == [(type(rows), rows.dtype)] * 3
    assert [result.tolist() for result in results] == [
        [[3, 4, 5, 6], [1, 2, -1, -1]],
        [[1, 2, 0, 0]],
        [1, 2, 3, 4, 5, 6],
    ]


@pytest.mark.needs("torch", "jax")
def test_gradients_flow():
    import jax
    import torch

    bins = Bins([2, 3, 1], 4)

    def loss(rows):
        return (bins.unpack(bins.pack(rows, 9)) ** 2).sum() + bins[1].pack(rows).sum()

    assert torch.func.grad(loss)(torch.arange(6.0)).tolist() == [1, 3, 4, 6, 8, 10]
    assert jax.jit(jax.grad(loss))(np.arange(6.0)).tolist() == [1, 3, 4, 6, 8, 10]


@pytest.mark.parametrize("step", [1, 2])
def test_a_file_of_tokens_is_packed_batch_by_batch(tmp_path, step):
    lengths = np.random.default_rng(0).integers(20_000, 60_000, 500)
    np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=int(lengths.sum()) * step)[: 3 * step : step] = 7
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "r")[::step]
    Bins([3], 3).pack(tokens[:3])  # Compiling takes memory too.

    tracemalloc.start()
    bins = Sequences(lengths).bins(8192, split=True)
    part = bins[[0, 5]]
    batch, owners = part.pack(tokens), part.owners
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (type(batch), batch[0, :4].tolist(), owners[0, 0]) == (np.ndarray, [7, 7, 7, 0], 0)
    assert peak < len(tokens) / 20


def test_only_a_plan_with_every_bin_once_unpacks():
    bins, rows = Bins([2, 3, 1], 4), [1, 2, 3, 4, 5, 6]
    assert bins[[1, 0]].unpack(bins[[1, 0]].pack(rows)).tolist() == rows
    for part in (bins[0], bins[[0, 0]], bins[[0, 1, 1]], bins[:1][:]):
        with pytest.raises(ValueError, match="Only the whole"):
            part.unpack(part.pack(rows))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: Sequences([2, 5]).bins(4), ValueError, "Sequence 1 has 5 rows but width is 4.*split=True"),
        (lambda _: Sequences([2]).bins(0), ValueError, "width is 0"),
        (lambda _: Sequences([2]).bins(4.0), TypeError, "width is 4.0"),
        (lambda bins: bins[2], IndexError, "indices is 2"),
        (lambda bins: bins[[0, -1]], IndexError, r"indices\[1\] is -1"),
        (lambda bins: bins[[True, False]], TypeError, "must be integers"),
        (lambda bins: bins[0].pack([1, 2, 3, 4]), ValueError, "needs 6 rows"),
        (lambda bins: bins.pack(np.ones(6, np.uint16), -100), ValueError, "-100, which uint16 cannot hold"),
        (lambda bins: bins.unpack(np.ones((3, 4))), ValueError, "needs 2 rows"),
        (lambda bins: bins.unpack(np.ones((2, 5))), ValueError, "the bins have width 4"),
        (lambda bins: bins.unpack(np.ones(2)), ValueError, "the bins have width 4"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(Bins([2, 3, 1], 4))


def test_results_are_fresh_and_copies_are_equal():
    bins = Bins([2, 3, 1], 4)
    bins.owners[...] = bins.positions[...] = 9
    assert b"arraysample." not in pickle.dumps(bins)
    for other in (bins, copy.deepcopy(bins), pickle.loads(pickle.dumps(bins))):
        check(other, best_fit_decreasing([2, 3, 1], 4), 4, 6)


def test_a_stored_plan_opens():
    bins = pickle.loads((ROOT / "tests" / "fixtures" / "bins_format_1.pickle").read_bytes())
    check(bins, best_fit_decreasing([2, 3, 1], 4), 4, 6)
