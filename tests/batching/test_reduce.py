import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from arraysample import Sequences, convert
from tests.support.batching import JAX, TORCH, maker

LOOPS = {
    "sum": lambda part: part.sum(0),
    "mean": lambda part: part.mean(0),
    "max": lambda part: part.max(0),
    "min": lambda part: part.min(0),
    "first": lambda part: part[0],
    "last": lambda part: part[-1],
}
LENGTHS = [0, 2, 0, 3, 1, 0]
ROWS = np.array([[3, -1], [5, -2], [-4, 9], [-6, 7], [-5, 8], [2, 0]])
every_way = pytest.mark.parametrize("how", LOOPS)
every_framework = pytest.mark.parametrize("make", [np.array, TORCH, JAX, maker("tensorflow", "constant")])


def looped(lengths, rows, how, value):
    parts = np.split(rows, np.cumsum(lengths))[: len(lengths)]
    results = [LOOPS[how](part) if len(part) else np.full(rows.shape[1:], value) for part in parts]
    return np.reshape(results, (len(lengths), *rows.shape[1:]))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 4), max_size=6), st.sampled_from(list(LOOPS)), st.sampled_from([(), (2,), (2, 3)])
)
def test_any_lengths_match_a_python_loop(lengths, how, shape):
    rows = np.random.default_rng(0).normal(size=(sum(lengths), *shape))
    result = Sequences(lengths).reduce(rows[::-1], how, -7)
    assert result.shape == (len(lengths), *shape)
    assert_allclose(result, looped(lengths, rows[::-1], how, -7))


@every_way
@every_framework
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_results_stay_in_their_framework(how, make, dtype):
    rows = make(ROWS.astype(dtype))
    for lengths in (LENGTHS, [4, 2]):
        result = Sequences(lengths).reduce(rows, how, 11)
        assert type(result) is type(rows)
        assert result.dtype == rows.dtype or (dtype == "int32" and how in ("sum", "mean"))
        assert_allclose(np.asarray(result), looped(lengths, ROWS, how, 11), rtol=1e-6)


@every_way
@every_framework
def test_no_rows_at_all(how, make):
    rows = make(np.empty((0, 2), np.float32))
    assert np.asarray(Sequences([0]).reduce(rows, how, -np.inf)).tolist() == [[-np.inf] * 2]
    assert tuple(Sequences([]).reduce(rows, how).shape) == (0, 2)


@every_way
def test_an_empty_list_does_not_decide_the_type(how):
    assert Sequences([0]).reduce([], how, -np.inf).tolist() == [-np.inf]


@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
def test_small_types_do_not_overflow_or_stall(make):
    s = Sequences([5000])
    for dtype in ("bool", "uint8", "float16"):
        assert s.reduce(make(np.ones(5000, dtype)), "sum").tolist() == [5000]
        assert s.reduce(make(np.ones(5000, dtype)), "mean").tolist() == [1]


@pytest.mark.parametrize("how", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("make", [np.array, TORCH, JAX])
def test_a_nan_or_an_infinity_stays_in_its_sequence(how, make):
    rows = np.array([1, np.nan, np.inf, np.inf, 2, 4], np.float32)
    assert_array_equal(Sequences([2, 2, 2]).reduce(make(rows), how), looped([2, 2, 2], rows, how, 0))


@pytest.mark.needs("torch", "jax")
@every_way
def test_gradients_in_torch_and_jax(how):
    import jax
    import torch

    s, weights = Sequences(LENGTHS), np.arange(1, 13, dtype=np.float32).reshape(6, 2)
    # Every way is linear this close to ROWS, so a difference of the plain loop is the exact gradient.
    steps = np.eye(ROWS.size).reshape(-1, *ROWS.shape) / 8
    losses = np.array([(looped(LENGTHS, ROWS + step, how, 5) * weights).sum() for step in [0, *steps]])
    expected = 8 * (losses[1:] - losses[0]).reshape(ROWS.shape)

    rows = torch.tensor(ROWS, dtype=torch.float32, requires_grad=True)
    s.reduce(rows, how, 5).backward(torch.from_numpy(weights))
    assert_allclose(rows.grad, expected, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda rows: (s.reduce(rows, how, 5) * weights).sum()))
    assert_allclose(gradient(ROWS.astype(np.float32)), expected, atol=1e-5)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("how", ["max", "min"])
def test_an_extreme_of_zero_gets_its_whole_gradient(how):
    import torch

    rows = torch.tensor([0.0, -1 if how == "max" else 1], requires_grad=True)
    Sequences([2]).reduce(rows, how).sum().backward()
    assert rows.grad.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], "median"), "how is 'median'"),
        (([1, 2, 3], "sum"), "needs 2 rows"),
        (([1, 2], "max", -np.inf), "int64 cannot hold"),
        (([1, 2], "first", 0.5), "int64 cannot hold"),
    ],
)
@pytest.mark.parametrize("lengths", [[2], [2, 0]])
def test_bad_arguments(lengths, arguments, message):
    with pytest.raises(ValueError, match=message):
        Sequences(lengths).reduce(*arguments)


@pytest.mark.needs("jax", "torch", "tensorflow")
def test_a_sum_that_would_wrap_is_refused():
    import jax
    import torch

    sequences = Sequences([1, 3])
    for framework in ("numpy", "torch", "tensorflow", "jax"):
        bits = 32 if framework == "jax" else 64
        for dtype, top in ((f"int{bits}", 2 ** (bits - 1) - 1), (f"int{bits}", -(2 ** (bits - 1)))):
            step = 1 if top > 0 else -1
            fitting, wrapping = (
                convert(np.array([0, top, step, last], dtype), framework) for last in (-step, 0)
            )
            assert np.asarray(sequences.reduce(fitting, "sum")).tolist() == [0, top]
            with pytest.raises(ValueError, match=f"Sequence 1 adds up to .* {dtype} cannot hold"):
                sequences.reduce(wrapping, "sum")
    for rows in (np.uint64([0, 2**63, 2**63, 0]), jax.numpy.full(2**17, 2**15 - 1, "int16")):
        with pytest.raises(ValueError, match="cannot hold"):
            Sequences([len(rows)]).reduce(rows, "sum")

    def total(rows):
        return Sequences([2]).reduce(rows, "sum")

    assert jax.jit(total)(jax.numpy.array([2**30, 2**30])).tolist() == [-(2**31)]
    assert total(torch.ones(2, dtype=torch.int64, device="meta")).shape == (1,)
    assert torch.func.grad(lambda x: x * total(torch.ones(2).long()).sum())(torch.tensor(1.0)) == 2
