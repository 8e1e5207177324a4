import pytest

from arraysample import attach
from tests.support.helpers import assert_same
from tests.support.ray import ray_instance  # noqa: F401

pytestmark = pytest.mark.needs("torch", "gymnasium")


@pytest.fixture(autouse=True)
def keep_torch_threads():
    import torch

    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_a_resumed_dqn_run_equals_an_unbroken_one(tmp_path, capsys):
    from examples import dqn_cartpole

    checkpoint = ["--checkpoint", str(tmp_path / "run.pt")]
    unbroken = dqn_cartpole.main(["--steps", "2000"])
    dqn_cartpole.main(["--steps", "1500", *checkpoint])
    resumed = dqn_cartpole.main(["--steps", "2000", "--seed", "9", *checkpoint])
    printed = capsys.readouterr()
    assert "Resumed at step 1504" in printed.out
    assert "2000/2000 steps" in printed.err
    assert resumed.episodes == unbroken.episodes
    assert_same(resumed.online.state_dict(), unbroken.online.state_dict())
    assert_same(resumed.buffer.sample(32), unbroken.buffer.sample(32))


@pytest.mark.needs("matplotlib")
def test_dqn_learns_and_plots_its_curve(tmp_path):
    from examples import dqn_cartpole

    trainer = dqn_cartpole.main(["--steps", "10000", "--plot", str(tmp_path / "curve.svg")])
    assert dqn_cartpole.mean_return(trainer.episodes[-10:]) > 70  # Random play scores about 22.
    assert "Environment steps" in (tmp_path / "curve.svg").read_text()


@pytest.mark.parametrize("form", ["folder", pytest.param("ray", marks=pytest.mark.needs("ray"))])
def test_apex_trains_and_resumes(form, request, tmp_path, capsys):
    from examples import apex_cartpole

    options = ["--actors", "1", "--checkpoint", str(tmp_path / "run")]
    if form == "ray":
        request.getfixturevalue("ray")
    options += ["--shards", "1"] if form == "ray" else ["--folder", str(tmp_path / "buffer")]
    first = apex_cartpole.train(apex_cartpole.parse(["--updates", "20", *options]))
    resumed = apex_cartpole.train(apex_cartpole.parse(["--updates", "30", *options]))
    assert "Resumed at update 20 with" in capsys.readouterr().out
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {30}
    assert_same(resumed.target.state_dict(), first.target.state_dict())
    assert len(resumed.buffer) > apex_cartpole.WARM_UP
    discounts = resumed.buffer.sample(2000).data["discount"].unique().tolist()
    assert discounts == pytest.approx([0, 0.99**3])
    if form == "folder":  # As on another machine, where only the checkpoint is left.
        moved = apex_cartpole.Learner(apex_cartpole.parse([*options, "--folder", str(tmp_path / "other")]))
        assert moved.updates == 30 and len(attach(tmp_path / "other")) > apex_cartpole.WARM_UP
