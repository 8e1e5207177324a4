import numba
import numpy as np
import pytest

from arraysample import SumTree
from arraysample.kernels.compiler.routines import register
from arraysample.kernels.shared.philox import philox
from arraysample.kernels.shared.power import power
from arraysample.kernels.shared.priority import LAST_SERIAL, serial_after
from tests.support.helpers import fits, host

register()


@numba.njit
def compiled_philox(key, counter, attempt):
    return philox(key, counter, attempt)


@numba.njit
def powers(bases, exponent):
    return np.array([power(base, exponent) for base in bases])


def signed(text):
    low, high = (int(word, 16) for word in text)
    return int(np.uint64(high << 32 | low).astype(np.int64))


@pytest.mark.parametrize(
    ("counter", "key", "output"),
    [
        ("00000000 " * 4, "00000000 " * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_known_answers(counter, key, output):
    counter = counter.split()
    halves = compiled_philox(signed(key.split()), signed(counter[:2]), signed(counter[2:]))
    assert [f"{word:08x}" for half in halves for word in (half & 0xFFFFFFFF, half >> 32)] == output.split()


def test_a_tree_draws_from_the_known_stream(device):
    tree = SumTree.from_weights(np.ones(2**16), device=device)
    tree.load_state_dict({**tree.state_dict(), "key": "0" * 16, "counter": 0})
    assert host(tree.sample(1)).tolist() == [0xE169]


@pytest.mark.parametrize("exponent", [1e-9, 0.1, 0.4, 0.5, 0.6, 0.9, 1.7, 3.0])
def test_power_is_within_a_few_units_in_the_last_place(exponent):
    rng = np.random.default_rng(0)
    reach = 300 / max(exponent, 1)
    bases = np.concatenate([10 ** rng.uniform(-reach, reach, 20_000), rng.uniform(0.5, 2, 20_000)])
    np.testing.assert_allclose(powers(bases, exponent), bases**exponent, rtol=1.2e-15)


def test_power_at_its_edges():
    bases = np.array([0.0, 5e-324, 1e-310, 0.3, 1.0, 1.7e308])
    assert powers(bases, 0.0).tolist() == [1] * 6
    assert powers(bases, 1.0).tolist() == bases.tolist()
    np.testing.assert_allclose(powers(bases, 0.6), bases**0.6, rtol=1e-15)
    assert powers(bases[:5], 1000.0).tolist() == [0, 0, 0, 0, 1]


def test_serial_numbers_never_come_to_zero():
    assert serial_after(LAST_SERIAL, 1) == serial_after(0, 1) == serial_after(5, LAST_SERIAL - 4) == 1


def test_the_statistical_test_rejects_a_slightly_wrong_law():
    weights = np.arange(1.0, 11)
    draws = np.random.default_rng(0).choice(10, 100_000, p=weights / weights.sum())
    assert fits(draws, weights)
    assert not fits(draws, weights * ([1] * 9 + [1.07]))
    assert not fits([0], [0, 1])
