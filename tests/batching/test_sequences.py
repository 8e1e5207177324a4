import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from arraysample import Packed, Padded, Sequences
from tests.support.batching import JAX, TORCH

some_lengths = st.lists(st.integers(0, 5), max_size=8)
quick = settings(max_examples=60, deadline=None, derandomize=True)


def split(rows, lengths):
    ends = list(itertools.accumulate(lengths))
    return [rows[end - length : end] for end, length in zip(ends, lengths, strict=True)]


@quick
@given(some_lengths)
def test_attributes_match_python_loops(lengths):
    s = Sequences(lengths)
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    expected = {
        "lengths": lengths,
        "offsets": [0, *itertools.accumulate(lengths)],
        "owners": [i for i, n in enumerate(lengths) for _ in range(n)],
        "positions": [p for n in lengths for p in range(n)],
        "sorted_indices": order,
        "unsorted_indices": [order.index(i) for i in range(len(lengths))],
    }
    for name, values in expected.items():
        assert getattr(s, name).tolist() == values
        assert getattr(s, name).dtype == np.int64
    assert len(s) == len(lengths)


@quick
@given(some_lengths, st.integers(1, 4))
def test_every_move_matches_a_python_loop_and_has_its_inverse(lengths, multiple):
    s = Sequences(lengths)
    rows, entries = list(range(10, 10 + sum(lengths))), list(range(50, 50 + len(lengths)))
    parts = split(rows, lengths)
    by_length = sorted(parts, key=lambda part: -len(part))

    packed = s.pack(rows)
    assert isinstance(packed, Packed)
    assert packed.data.tolist() == [part[t] for t in range(5) for part in by_length if t < len(part)]
    assert packed.batch_sizes.tolist() == [
        sum(n > t for n in lengths) for t in range(max(lengths, default=0))
    ]
    kept = [part for part in parts if part]
    assert [kept[i] for i in packed.sorted_indices] == [part for part in by_length if part]
    assert packed.sorted_indices[packed.unsorted_indices].tolist() == list(range(len(kept)))
    assert s.unpack(packed).tolist() == s.unpack(packed.data).tolist() == rows

    padded = s.pad(rows, value=-1, multiple=multiple)
    width = padded.data.shape[1]
    assert width % multiple == 0
    assert 0 <= width - max(lengths, default=0) < multiple
    assert padded.data.tolist() == [part + [-1] * (width - len(part)) for part in parts]
    assert_array_equal(padded.mask, padded.data != -1, strict=True)
    assert s.unpad(padded).tolist() == s.unpad(padded.data).tolist() == rows

    pairs = list(zip(entries, lengths, strict=True))
    assert s.expand(entries).tolist() == [entry for entry, n in pairs for _ in range(n)]
    assert s.sort(entries).tolist() == [entry for entry, _ in sorted(pairs, key=lambda pair: -pair[1])]
    assert s.unsort(s.sort(entries)).tolist() == entries
    assert s.drop_empty(entries).tolist() == [entry for entry, n in pairs if n]
    assert s.fill_empty(s.drop_empty(entries), -1).tolist() == [entry if n else -1 for entry, n in pairs]


@pytest.mark.needs("torch")
@quick
@given(some_lengths.filter(any))
def test_pack_and_pad_match_torch(lengths):
    import torch
    from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence, pad_sequence

    s, rows = Sequences(lengths), torch.arange(2.0 * sum(lengths)).reshape(-1, 2)
    parts = split(rows, lengths)
    kept = [part for part in parts if len(part)]
    ours, theirs = s.pack(rows), pack_sequence(kept, enforce_sorted=False)
    assert type(ours) is PackedSequence
    torch.testing.assert_close(pad_packed_sequence(ours), pad_packed_sequence(theirs))
    torch.testing.assert_close(ours[:2], pack_sequence(sorted(kept, key=lambda part: -len(part)))[:2])
    assert torch.equal(s.unpack(theirs), rows)
    assert torch.equal(s.pad(rows, -1).data, pad_sequence(parts, batch_first=True, padding_value=-1))


@pytest.mark.needs("torch")
def test_unpack_follows_another_order_of_ties():
    import torch
    from torch.nn.utils.rnn import PackedSequence

    packed = PackedSequence(torch.tensor([3, 0, 2, 4, 1]), torch.tensor([3, 2]), torch.tensor([2, 0, 1]))
    assert Sequences([2, 0, 1, 2]).unpack(packed).tolist() == [0, 1, 2, 3, 4]


def test_lengths_past_sixteen_bits_sort_stably():
    lengths = [3, 65536 + 3, 65536, 2 * 65536 + 1, 3, 0, 65536]
    assert Sequences(lengths).sorted_indices.tolist() == [3, 1, 2, 6, 0, 4, 5]


def every_move(s, rows):
    """Return each method's result, for `s` with lengths [2, 0, 3] and five rows."""
    entries = rows[:3, ...]
    return [
        s.expand(entries),
        s.unsort(s.sort(entries)),
        s.pack(rows).data,
        s.pack(rows).sorted_indices,
        s.unpack(s.pack(rows)),
        *s.pad(rows, 7, multiple=2),
        s.unpad(s.pad(rows)),
        s.fill_empty(s.drop_empty(entries), 7),
        s.reduce(rows, "last", 7),
        s.bins(4).pack(rows, 7),
        s.bins(4).unpack(s.bins(4).pack(rows)),
    ]


def check_moves_stay_in_framework(rows, host):
    s = Sequences([2, 0, 3])
    for result, expected in zip(every_move(s, rows), every_move(s, host(rows)), strict=True):
        assert type(result) is type(rows)
        assert_array_equal(host(result), expected)


@pytest.mark.parametrize("make", [TORCH, JAX])
@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "uint16", "int32", "complex64"])
@pytest.mark.parametrize("shape", [(5,), (5, 2)])
def test_results_stay_in_their_framework(make, dtype, shape):
    check_moves_stay_in_framework(make(np.arange(np.prod(shape)).reshape(shape).astype(dtype)), np.asarray)


@pytest.mark.needs("tensorflow")
def test_tensorflow_keeps_its_tensors_and_gradients():
    import tensorflow as tf

    s, rows = Sequences([2, 0, 3]), tf.range(5.0)
    check_moves_stay_in_framework(rows, np.asarray)
    with tf.GradientTape() as tape:
        tape.watch(rows)
        loss = tf.reduce_sum(s.pad(s.unpack(s.pack(rows)), 9).data ** 2)
    assert_array_equal(tf.convert_to_tensor(tape.gradient(loss, rows)), 2 * np.arange(5))


@pytest.mark.needs("torch")
def test_gradients_flow_in_torch():
    import torch

    s, rows = Sequences([2, 0, 3]), torch.rand(5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: [y for y in every_move(s, x) if y.is_floating_point()], rows)


@pytest.mark.needs("jax")
def test_gradients_flow_under_jax_jit():
    import jax
    import jax.numpy as jnp

    s = Sequences([2, 0, 3])

    def loss(rows):
        return (s.unpad(s.pad(s.unpack(s.pack(rows)), 9)) * s.expand(rows[:3])).sum()

    assert jax.jit(jax.grad(loss))(jnp.arange(5.0)).tolist() == [1, 0, 11, 2, 2]


@pytest.mark.needs("torch")
def test_indices_follow_a_tensor_to_its_device():
    import torch

    s, rows = Sequences([2, 0, 3]), torch.empty(5, 2, device="meta")
    packed = s.pack(rows)
    assert [field.device.type for field in packed] == ["meta", "cpu", "meta", "meta"]
    assert [field.device.type for field in s.pad(rows)] == ["meta", "meta"]


@pytest.mark.parametrize(
    "rows",
    [
        np.arange(10)[::-2],
        np.arange(5, dtype=">i4"),
        np.asfortranarray(np.arange(15).reshape(5, 3)),
        np.broadcast_to(np.arange(3), (5, 3)),
    ],
)
def test_any_layout_gives_the_result_of_a_clean_array(rows):
    s = Sequences([2, 0, 3])
    for result, expected in zip(every_move(s, rows), every_move(s, np.array(rows.tolist())), strict=True):
        assert_array_equal(result, expected)


@pytest.mark.parametrize("make", [list, tuple, np.uint8, np.uint64, TORCH, JAX])
def test_lengths_of_any_kind(make):
    assert Sequences(make([2, 0, 255])).offsets.tolist() == [0, 2, 2, 257]


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([1, -2], ValueError, r"lengths\[1\] is -2"),
        ([1.0], TypeError, "must be integers"),
        ([True], TypeError, "must be integers"),
        ([[1]], ValueError, "pass a 1-D array"),
        (3, ValueError, "pass a 1-D array"),
        ("12", TypeError, "must be integers"),
        ([2**30, 2**30], ValueError, "more than 2147483647"),
        ([2**62] * 4, ValueError, "more than 2147483647"),
        (np.broadcast_to(np.int8(0), 2**31), ValueError, "at most"),
    ],
)
def test_bad_lengths(lengths, error, message):
    with pytest.raises(error, match=message):
        Sequences(lengths)


@pytest.mark.parametrize(
    "method", ["expand", "sort", "unsort", "pack", "unpack", "pad", "unpad", "drop_empty", "fill_empty"]
)
@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
@pytest.mark.parametrize("shape", [(), (1, 3), (6, 3)])
def test_a_wrong_number_of_rows(method, make, shape):
    with pytest.raises(ValueError, match=r"but needs \d rows"):
        getattr(Sequences([2, 0, 3]), method)(make(np.zeros(shape)))


def test_results_of_other_sequences_are_refused():
    s = Sequences([1, 2])
    with pytest.raises(ValueError, match="batch_sizes do not fit"):
        s.unpack(Sequences([3]).pack([1, 2, 3]))
    with pytest.raises(ValueError, match="sorted_indices do not fit"):
        s.unpack(Sequences([2, 1]).pack([1, 2, 3]))
    with pytest.raises(ValueError, match="mask does not fit"):
        s.unpad(Sequences([2, 1]).pad([1, 2, 3]))
    with pytest.raises(ValueError, match="longest sequence has 2 rows"):
        s.unpad(np.zeros((2, 1)))


@pytest.mark.parametrize("make", [np.asarray, TORCH, JAX])
def test_a_fill_value_must_fit_the_dtype(make):
    s = Sequences([1, 0])
    bad = [("uint8", -1), ("uint8", 256), ("int32", 0.5), ("int32", np.nan), ("bool", 2), ("float16", 1e9)]
    for dtype, value in [*bad, ("float32", 1j), ("float32", "1")]:
        for method in (s.pad, s.fill_empty):
            with pytest.raises(ValueError, match="cannot hold"):
                method(make(np.ones(1, dtype)), value)
    good = [("uint8", 255.0), ("bool", 1), ("float16", 0.1), ("float32", -np.inf), ("float32", np.nan)]
    for dtype, value in good:
        assert_array_equal(s.fill_empty(make(np.ones(1, dtype)), value), np.array([1, value], dtype))
    with pytest.raises(TypeError, match="one number"):
        s.pad(make(np.ones(1)), None)


@pytest.mark.needs("jax", "torch")
def test_bfloat16_is_padded():
    import jax.numpy as jnp
    import torch

    for rows in (torch.ones(1, dtype=torch.bfloat16), jnp.ones(1, jnp.bfloat16)):
        padded = Sequences([1, 0]).pad(rows, -2.5)
        assert (padded.data.dtype, padded.data.tolist()) == (rows.dtype, [[1], [-2.5]])


@pytest.mark.parametrize(("multiple", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_a_bad_multiple(multiple, error):
    with pytest.raises(error, match="multiple is"):
        Sequences([1]).pad([1], multiple=multiple)


def test_a_list_that_contains_itself_is_refused():
    rows = []
    rows += [rows, rows]
    with pytest.raises(ValueError, match="contains itself"):
        Sequences([2]).pack(rows)


@pytest.mark.needs("torch")
def test_nothing_that_is_handed_in_or_out_can_change_the_indices():
    import torch

    lengths = np.array([1, 2])
    s = Sequences(lengths)
    for array in (lengths, s.lengths, s.owners, s.sorted_indices, *s.pack([7, 8, 9]), *s.pack(torch.ones(3))):
        array[...] = 0
    for copy in (s, pickle.loads(pickle.dumps(s))):
        assert [field.tolist() for field in copy.pack([7, 8, 9])] == [[8, 7, 9], [2, 1], [1, 0], [1, 0]]
        assert copy.expand([4, 5]).tolist() == [4, 5, 5]
        assert isinstance(copy.pad([7, 8, 9]), Padded)


def test_packing_never_builds_the_padded_array():
    lengths = [20_000] + [1] * 20_000
    rows = np.zeros(sum(lengths), np.uint8)
    tracemalloc.start()
    s = Sequences(lengths)
    s.unpack(s.pack(rows))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(rows)


@pytest.mark.parametrize("make", [list, np.uint8, np.uint64, TORCH, JAX])
def test_from_offsets(make):
    assert Sequences.from_offsets(make([0, 2, 2, 255])).lengths.tolist() == [2, 0, 253]
    assert len(Sequences.from_offsets(make([0]))) == 0


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([], ValueError, "offsets is empty"),
        ([3, 5], ValueError, r"offsets\[0\] is 3.*offsets - offsets\[0\]"),
        ([0, 5, 4], ValueError, r"offsets\[2\] is 4, less than the one before"),
        (np.uint8([0, 5, 4]), ValueError, r"offsets\[2\] is 4, less than the one before"),
        ([0, 1.0], TypeError, "offsets must be integers"),
        ([[0, 1]], ValueError, r"offsets has shape \(1, 2\)"),
        ([0, 2**63], ValueError, "too large for int64"),
    ],
)
def test_bad_offsets(offsets, error, message):
    with pytest.raises(error, match=message):
        Sequences.from_offsets(offsets)


def test_an_empty_list_does_not_decide_the_type():
    assert Sequences([0]).fill_empty([], 0.5).tolist() == [0.5]
    assert Sequences([0]).pad([], -np.inf).data.shape == (1, 0)
    assert Sequences([0]).fill_empty([]).dtype == np.int64


@pytest.mark.needs("torch")
def test_torchs_default_device_does_not_leak_in():
    import torch

    s, rows = Sequences([2, 0, 3]), torch.arange(5.0)
    expected = every_move(s, rows)
    with torch.device("meta"):
        results = every_move(Sequences([2, 0, 3]), rows)
    torch.testing.assert_close(results, expected)


def test_a_pickle_holds_the_lengths_and_no_indices():
    s = Sequences([2000, 0, 3])
    s.note, _ = "kept", (s.owners, s.pack(np.zeros(2003)))
    stored = pickle.dumps(s)
    assert len(stored) < 400 and b"arraysample." not in stored
    assert (pickle.loads(stored).lengths.tolist(), pickle.loads(stored).note) == ([2000, 0, 3], "kept")
