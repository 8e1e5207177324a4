"""`SubgraphSampler` keeps the rules for every class, and draws the same on both devices.

`python -m tests.contracts.test_subgraph_state FOLDER` writes the fixtures of a new format version.
Run it with the oldest NumPy, whose pickles every later one reads.
"""

import hashlib
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import arraysample
from arraysample import SubgraphSampler
from arraysample._arrays.frameworks import framework_of
from tests.contracts.test_sparse_samplers import COPIES
from tests.support.cuda import assert_same_on_both, uneven_weights
from tests.support.helpers import ROOT, assert_same, host

FIXTURES = ROOT / "tests" / "fixtures" / "subgraph_format_1"
STREAMS = {"weighted": "677fe77635e8", "unweighted": "bc72e7471559"}
each_kind = pytest.mark.parametrize("kind", STREAMS)


def build(kind, seed=1, **options):
    ids = np.arange(400)
    edges, weights = [ids * 7 % 23, ids**2 % 31 // 3], ids % 5 if kind == "weighted" else None
    return SubgraphSampler(edges, 25, weights, seed=seed, **options)


def future(sampler):
    return [sampler.sample([3, 0], [3, 2]), sampler.sample([1], [5, -1], True), sampler.sample([0], [66])]


def as_lists(sampler):
    return [[host(array).tolist() for array in sub[:3]] for sub in future(sampler)]


@each_kind
@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_the_same_future(device, kind, way, tmp_path):
    sampler, other = build(kind, device=device), SubgraphSampler([[], []], device=device)
    future(sampler)
    other.load_state_dict(sampler.state_dict())
    other = other if way == "state dict" else COPIES[way](sampler, device, tmp_path)
    assert repr(other) == repr(sampler)
    assert_same(future(other), future(sampler))


@each_kind
def test_stored_objects_open_whole(kind):
    pickled, state = pickle.loads((FIXTURES / "objects_and_states.pickle").read_bytes())[kind]
    loaded = SubgraphSampler([[], []])
    loaded.load_state_dict(state)
    for sampler in (pickled, loaded, arraysample.load(FIXTURES / f"{kind}.npz")):
        assert_same(sampler.state_dict(), build(kind).state_dict())
        assert_same(future(sampler), future(build(kind)))
    assert b"arraysample._" not in pickle.dumps([pickled, future(pickled)])


def test_a_bad_state_is_refused_whole():
    sampler = build("weighted")
    good = sampler.state_dict()
    bad = [{name: value for name, value in good.items() if name != key} for key in set(good) - {"class"}]
    for key in ("offsets", "pairs", "weights"):
        values = good[key][:0], good[key][:1], -good[key], good[key].astype("f4")
        bad += [{**good, key: value} for value in values]
    for state in (
        *bad,
        {**good, "pairs": good["pairs"] + (9 << 32)},
        {**good, "weights": good["weights"] - 1},
    ):
        with pytest.raises(ValueError, match="damaged"):
            sampler.load_state_dict(state)
    assert_same(sampler.state_dict(), good)


@each_kind
def test_seeds_and_pinned_streams(device, kind):
    sampler = build(kind, seed=None, device=device)
    assert as_lists(sampler) != as_lists(sampler)
    sampler.reseed(np.random.SeedSequence(1))
    assert hashlib.sha256(repr(as_lists(sampler)).encode()).hexdigest()[:12] == STREAMS[kind]


@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "jax")]
)
def test_frameworks(device, framework):
    sampler = build("weighted", device=device, framework=framework)
    assert as_lists(sampler) == as_lists(build("weighted"))
    for seeds in ([], sampler.sample([3], [2]).nodes):
        sub = sampler.sample(seeds, [0])
        assert {framework_of(array) for array in sub[:3]} == {framework} and sub.edge_index.shape == (2, 0)


def test_calls_from_several_threads_share_one_stream():
    shared, alone = build("unweighted"), build("unweighted")

    def draw(sampler):
        return sampler.sample([0], [40_000], True).edge_index.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(draw, [shared] * 4)) == sorted(map(draw, [alone] * 4))


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_never_repeat_each_other():
    import torch

    sampler = build("unweighted")
    future(sampler)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=lambda _: repr(as_lists(sampler)), multiprocessing_context="fork"
    )
    assert len({*loader, repr(as_lists(sampler))}) == 3


@pytest.mark.needs("cupy")
@pytest.mark.parametrize("weighted", [True, False])
def test_the_same_subgraphs_on_both_devices(cuda, weighted):
    def script(device, put):
        rng = np.random.default_rng(0)
        edges = (rng.random((2, 9000)) ** [[1], [3]] * 900).astype(np.int32)
        weights = put(uneven_weights(rng, 9000)) if weighted else None
        sampler = SubgraphSampler(put(edges), weights=weights, device=device, seed=0)
        for count, fanouts in ((1, [100, 3]), (33, [5, 4, 3]), (600, [3, -1])):
            for replace in (False, True):
                yield sampler.sample(put(rng.permutation(count)), fanouts, replace)
        yield sampler.state_dict()

    assert_same_on_both(script)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    for kind in STREAMS:
        arraysample.save(build(kind), folder / f"{kind}.npz")
    stored = {kind: (build(kind), build(kind).state_dict()) for kind in STREAMS}
    (folder / "objects_and_states.pickle").write_bytes(pickle.dumps(stored, protocol=4))
