import re
import statistics

import pytest

from arraysample._cliffwalk import transitions, updates_to_solve
from tests.support.helpers import run_python


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_prioritized_replay_solves_the_cliffwalk_with_a_quarter_of_the_updates():
    assert len(transitions(10)) == 2**11 - 2
    uniform, prioritized = (
        statistics.median(updates_to_solve(10, alpha, seed) for seed in range(10)) for alpha in (0, 0.6)
    )
    assert uniform >= 4 * prioritized


def test_the_cliffwalk_is_the_same_on_every_device(device):
    assert updates_to_solve(3, 0.6, 0, device) == updates_to_solve(3, 0.6, 0)


def test_demo():
    output = run_python("-m", "arraysample")
    assert float(re.search(r"([\d.]+) times fewer", output)[1]) > 4
    assert len(re.findall(r"\d million a second", output)) == 2


@pytest.mark.needs("torch")
def test_word2vec(tmp_path):
    path = tmp_path / "counts.txt"
    path.write_text("".join(f"word{rank} {10**11 // rank}\n" for rank in range(1, 200)))
    output = run_python("examples/word2vec_negatives.py", path, "--steps", 30)
    expected, drawn = map(float, re.search(r"word1 +expected ([\d.]+) +drawn ([\d.]+)", output).groups())
    assert expected == pytest.approx(1 / sum(rank**-0.75 for rank in range(1, 200)), abs=1e-5)
    assert drawn == pytest.approx(expected, rel=0.01)
    assert losses(output)[-1] < 0.8 * losses(output)[0]


@pytest.mark.needs("jax")
def test_jax_loop():
    output = run_python("examples/jax_prioritized.py")
    assert float(re.search(r"-> ([\d.]+)", output)[1]) < 1e-3
    assert int(re.search(r"priorities (\d+)", output)[1]) > 1000
