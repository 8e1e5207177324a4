import itertools
import json

import numpy as np
import pytest

from tests.support.helpers import fits, run_python

pytestmark = [pytest.mark.needs("torch"), pytest.mark.filterwarnings("ignore:.*fork")]

WEIGHTS = np.arange(50) % 5


def sampler(*arguments, **options):
    from arraysample.integrations.torch import WeightedSampler

    return WeightedSampler(WEIGHTS, *arguments, **options)


def test_an_epoch_follows_the_weights():
    drawn = list(sampler(50_000))
    assert type(drawn[0]) is int
    assert fits(drawn, WEIGHTS)
    assert sorted(sampler(40, replacement=False)) == np.flatnonzero(WEIGHTS).tolist()


@pytest.mark.parametrize("replacement", [True, False])
def test_ranks_split_one_draw(replacement):
    whole = list(sampler(32, replacement))
    for rank in range(3):
        part = sampler(32, replacement, rank=rank, world_size=3)
        assert (len(part), list(part)) == (10, whole[rank:30:3])


def test_epochs_advance_at_their_first_index():
    first, second = sampler(20), sampler(20)
    iter(first)
    epochs = [list(first) for _ in range(3)]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert next(iter(second)) == epochs[0][0]
    assert list(second) == epochs[1]
    second.set_epoch(0)
    assert list(second) == epochs[0] != list(sampler(20, seed=1))


@pytest.mark.parametrize("taken", [0, 7, 20, 21])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_state_resumes_where_it_was_taken(taken, sets_epoch):
    unbroken, broken, resumed = sampler(20), sampler(20), sampler(20, seed=9)
    expected = [*unbroken, *unbroken, *unbroken]
    seen = [*broken, *itertools.islice(broken, taken)]
    state = broken.state_dict()
    assert all(type(value) is int for value in state.values())
    resumed.load_state_dict(json.loads(json.dumps(state)))
    if sets_epoch:
        resumed.set_epoch(state["epoch"])
    assert [*seen, *resumed, *resumed][:60] == expected


def test_a_state_of_format_1_loads():
    resumed, unbroken = sampler(20, seed=9), sampler(20)
    resumed.load_state_dict(
        {
            "format": 1,
            "seed": -2653508690321835842,
            "epoch": 2,
            "yielded": 5,
            "num_samples": 20,
            "world_size": 1,
        }
    )
    with pytest.raises(ValueError, match="world_size=1"):
        sampler(20, rank=0, world_size=2).load_state_dict(resumed.state_dict())
    unbroken.set_epoch(2)
    assert list(resumed) == list(unbroken)[5:]


def test_in_a_data_loader_with_workers():
    import torch

    loader = torch.utils.data.DataLoader(range(50), 8, sampler=sampler(30), num_workers=2)
    alone = sampler(30)
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == list(alone)


def test_in_two_distributed_processes(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import pathlib, sys
import numpy as np, torch.distributed as dist, torch.multiprocessing
from arraysample.integrations.torch import WeightedSampler

def run(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    parts = [None, None]
    dist.all_gather_object(parts, list(WeightedSampler(np.arange(50) % 5, 21, replacement=False)))
    if rank == 0:
        print(parts)
    dist.destroy_process_group()

if __name__ == "__main__":
    store = pathlib.Path(sys.argv[1], "store").as_uri()
    torch.multiprocessing.start_processes(run, (store,), nprocs=2, start_method="fork")
""")
    output = run_python(script, tmp_path, GLOO_SOCKET_IFNAME="lo")
    whole = list(sampler(21, replacement=False))
    assert f"{[whole[0:20:2], whole[1:20:2]]}" in output


@pytest.mark.parametrize(
    ("arguments", "options"),
    [((41, False), {}), ((-1,), {}), ((9,), {"rank": 2, "world_size": 2}), ((9,), {"world_size": 2})],
)
def test_bad_arguments(arguments, options):
    with pytest.raises(ValueError, match=r"num_samples|rank"):
        sampler(*arguments, **options)
