"""The cast rule, the way from lists to arrays, and what a message blames."""

import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import AliasSampler, PrioritizedSampler, ReplayBuffer, Sequences, SumTree, choice, collate
from arraysample._arrays.casts import changed, surviving_range
from arraysample._checks.inputs import host_array
from tests.support.helpers import host, run_python

EDGES = [
    sign * 2**bits + step
    for sign in (1, -1)
    for bits in (0, 7, 8, 16, 31, 32, 53, 63, 64)
    for step in (-1, 0, 1)
]
NUMBERS = st.one_of(
    st.sampled_from(EDGES), st.sampled_from([*map(float, EDGES), 65519.0, 65520.0]), st.floats()
)


def survives(number, dtype):
    """The rule, in Python's exact numbers."""
    if dtype.kind == "f":
        limit = {2: 65520, 4: 2**128 - 2**103, 8: math.inf}[dtype.itemsize]
        return not math.isfinite(number) or abs(number) < limit
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= number <= high and number == int(number)


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8"])))
@given(numbers=st.lists(NUMBERS, min_size=1, max_size=4))
def test_both_forms_of_the_cast_rule_equal_exact_arithmetic(dtype, numbers):
    assert changed(host_array(numbers, "x"), dtype).tolist() == [not survives(n, dtype) for n in numbers]
    low, stop, whole = surviving_range(np.dtype(np.float64), dtype) or (-math.inf, math.inf, 0)
    for number in map(float, numbers):
        within = low <= number < stop
        by_bounds = within and number % 1 == 0 if whole else within or not math.isfinite(number)
        assert by_bounds == survives(number, dtype)


TAKERS = [SumTree.from_weights, AliasSampler, lambda weights: choice(weights, 1)]


@pytest.mark.parametrize("take", TAKERS)
@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([1.0, None], TypeError, r"weights\[1\] is None.*Put a number"),
        ([np.ones(()), {1: 2}], TypeError, r"weights\[1\] is of type dict"),
        ((n for n in (1, 2)), TypeError, r"weights is of type generator.*list\(weights\)"),
        ({1, 2}, TypeError, r"type set.*list\(weights\)"),
        (collections.Counter([0, 1]), TypeError, r"type Counter.*weights.values\(\)"),
        (collections.UserDict({0: 5.0, 1: 1.0}), TypeError, r"type UserDict.*weights.values\(\)"),
        ([1.0, 10**400], ValueError, r"weights\[1\] is 1.00e\+400.*Scale"),
        ([1, 10**5000], ValueError, r"weights\[1\] is 1.00e\+5000.*Scale"),
        (range(10**50), ValueError, r"weights has 1.00e\+50 items"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bad_weights_are_named(take, weights, error, message):
    with pytest.raises(error, match=message):
        take(weights)


@pytest.mark.needs("scipy")
@pytest.mark.parametrize("take", TAKERS)
@pytest.mark.parametrize("kind", ["csr_matrix", "dok_matrix", "coo_array"])
def test_sparse_weights_are_named(take, kind):
    import scipy.sparse

    with pytest.raises(TypeError, match=rf"type {kind}.*toarray"):
        take(getattr(scipy.sparse, kind)(np.ones((1, 3))))


def test_bad_indices_and_arguments_are_named(device):
    tree = SumTree(4, device=device)
    for call, error, message in (
        (lambda: tree[[1, None]], TypeError, r"indices\[1\] is None"),
        (lambda: tree[iter([1])], TypeError, r"list\(indices\)"),
        (lambda: tree[10**5000], IndexError, r"1.00e\+5000"),
        (lambda: SumTree(10**5000), ValueError, r"capacity is 1.00e\+5000"),
        (lambda: PrioritizedSampler(4, alpha=10**400), ValueError, r"alpha is 1.00e\+400"),
    ):
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(("bad", "shown"), [(None, "None"), (10**400, r"1.00e\+400")], ids=["None", "huge"])
def test_a_buffer_blames_the_member_that_is_wrong(device, bad, shown):
    buffer = ReplayBuffer(4, device=device)
    buffer.add({"x": [1.0, 2.0]})
    with pytest.raises((TypeError, ValueError), match=rf"1\] is {shown}"):
        buffer.add({"x": [1.0, bad]})
    assert len(buffer) == 1


def test_a_first_item_blames_the_member_that_is_wrong():
    with pytest.raises(TypeError, match=r'item\["x"\]\[1\] is None'):
        ReplayBuffer(4).add({"x": [1.0, None]})


@pytest.mark.needs("pandas")
def test_pandas_never_rounds_an_integer():
    import pandas as pd

    big = 2**53 + 1
    for table in (pd.DataFrame({"id": [big], "x": [0.5]}), pd.Series([big, 0.5], dtype=object)):
        with pytest.raises(ValueError, match=rf"{big}.*round"):
            host_array(table, "items")
    assert host_array(pd.DataFrame({"id": [3], "x": [1e300]}), "items").tolist() == [[3, 1e300]]
    assert host_array(pd.Series([np.arange(2), np.arange(2)]), "items").tolist() == [[0, 1], [0, 1]]
    assert SumTree.from_weights(pd.Series([1, 3], index=[9, 4]))[:].tolist() == [1, 3]


@pytest.mark.needs("torch")
def test_torchs_default_device_moves_nothing():
    import torch

    rows, halves = torch.arange(3.0), torch.ones(3, dtype=torch.bfloat16)
    with torch.device("meta"):
        sequences, buffer = Sequences([2, 0, 1]), ReplayBuffer(4, framework="torch")
        buffer.extend({"x": rows})
        padded = collate([rows[:2], rows[2:]], pad=True, pad_value=-1)
        results = [*padded, *sequences.pad(halves), *sequences.pack(rows), buffer.sample(2).data["x"]]
        results.append(choice(rows, 2))
    assert all(result.is_cpu for result in results)
    assert padded.data.tolist() == [[0, 1], [2, -1]]


@pytest.mark.needs("torch")
def test_bfloat16_is_padded_and_weighed_without_ml_dtypes():
    script = """
import sys
sys.modules["ml_dtypes"] = None
import torch, arraysample
rows, sequences = torch.ones(1, dtype=torch.bfloat16), arraysample.Sequences([1, 0])
print(sequences.pad(rows, -2).data.tolist(), arraysample.SumTree.from_weights(rows).total)
try:
    sequences.pad(rows, torch.finfo(torch.float32).min)
except ValueError as error:
    print(error)
"""
    printed = run_python("-c", script)
    assert "[[1.0], [-2.0]] 1.0" in printed and "torch.bfloat16 cannot hold" in printed


def test_padding_keeps_the_sign_of_zero():
    signs = [np.signbit(Sequences([1, 0]).pad([1.0], zero).data[1, 0]) for zero in (0.0, -0.0)]
    assert signs == [False, True]


@pytest.mark.needs("jax")
def test_cpu_results_leave_a_jax_step_on_the_default_device():
    script = """
import jax, numpy as np, arraysample
jax.config.update("jax_default_device", jax.devices()[1])
buffer = arraysample.ReplayBuffer(4, framework="jax")
buffer.extend({"narrow": np.ones(4, np.float32), "wide": np.arange(4)})
results = jax.tree.leaves(buffer.sample(2)) + [arraysample.choice(jax.numpy.ones(3), 2)]
print({(result.committed, result.device.id, jax.jit(abs)(result).device.id) for result in results})
print(arraysample.convert(np.ones(3, np.float32), "jax").committed)
"""
    printed = run_python(
        "-c", script, XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu"
    )
    assert printed.split("\n")[:2] == ["{(False, 0, 1)}", "True"]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("dtype", "lLqQdD")
def test_every_wide_dtype_goes_to_torch(device, dtype):
    buffer = ReplayBuffer(2, device=device, framework="torch")
    buffer.extend(np.array([1, 2**40], dtype))
    result = host(buffer[:])
    assert result.dtype == dtype and result.tolist() == [1, 2**40]
