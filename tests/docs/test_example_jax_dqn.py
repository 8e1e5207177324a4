import statistics

import pytest

from tests.support.helpers import run_python


@pytest.mark.needs("jax")
def test_every_seed_learns_to_balance_the_pole():
    lines = run_python("examples/jax_dqn.py", "--seeds", 3, "--steps", 3000).splitlines()
    curves = [tuple(map(float, line.split("length")[1].split())) for line in lines]
    assert len(set(curves)) == 3
    assert all(curve[0] < 50 and max(curve) > 100 for curve in curves)
    assert statistics.median(curve[-1] for curve in curves) > 120
