"""`Mixture` keeps the rules for every class, and gives the same results on both devices.

`python -m tests.contracts.test_mixture_state FOLDER` writes the fixtures of a new format version.
Run it with the oldest NumPy, whose pickles every later one reads.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import arraysample
from arraysample import Mixture
from arraysample._arrays.frameworks import framework_of
from tests.support.cuda import assert_same_on_both, uneven_weights
from tests.support.helpers import ROOT, assert_same, host

FIXTURES = ROOT / "tests" / "fixtures" / "mixture_format_1"
POSITIONS = [0, 1, 2, 99, 100, 10**6, 10**9]


def build(seed=1, **options):
    first = Mixture([5, 0, 1000, 10**9], [2, 0, 1, 3], seed=seed, **options)
    return first.reweighted(100, [0, 0, 1, 1]).reweighted(10**6, [5, 0, 1e-3, 2])


def future(mixture):
    return [
        *mixture[POSITIONS],
        *mixture[90:120],
        mixture.counts(10**7),
        *mixture.reweighted(10**8, None)[[10**9]],
    ]


def test_a_copy_has_the_same_future(device, tmp_path):
    mixture, loaded = build(None, device=device), Mixture([1], device=device)
    loaded.load_state_dict(mixture.state_dict())
    arraysample.save(mixture, tmp_path / "saved.npz")
    saved, pickled = arraysample.load(tmp_path / "saved.npz"), pickle.loads(pickle.dumps(mixture))
    for other in (loaded, saved, pickled, copy.deepcopy(mixture), mixture.to("cpu").to(device)):
        assert repr(other) == repr(mixture)
        assert_same(future(other), future(mixture))
    assert build(None).state_dict()["key"] != mixture.state_dict()["key"]


def test_stored_objects_open_whole():
    pickled, state = pickle.loads((FIXTURES / "object_and_state.pickle").read_bytes())
    loaded = Mixture([1])
    loaded.load_state_dict(state)
    for mixture in (pickled, loaded, arraysample.load(FIXTURES / "mixture.npz")):
        assert_same(mixture.state_dict(), build().state_dict())
        assert_same(future(mixture), future(build()))
    assert b"arraysample._" not in pickle.dumps(pickled)


def test_a_bad_state_is_refused_whole():
    mixture = build()
    good = mixture.state_dict()
    bad = [{name: value for name, value in good.items() if name != key} for key in set(good) - {"class"}]
    for key in ("sizes", "changes", "weights"):
        bad += [{**good, key: value} for value in (good[key][:1], -good[key], good[key].astype("f4"))]
    for state in (*bad, {**good, "changes": good["changes"][::-1]}, {**good, "key": "x"}):
        with pytest.raises(ValueError, match="damaged"):
            mixture.load_state_dict(state)
    assert_same(mixture.state_dict(), good)


def test_the_order_is_pinned(device):
    """A change here alters the order of users' resumed runs: make it only on purpose."""
    sources, indices = build(np.random.SeedSequence(1), device=device)[[*POSITIONS, 2**62]]
    assert host(sources).tolist() == [3, 0, 2, 3, 3, 0, 3, 0]
    assert host(indices).tolist() == [639808340, 4, 425, 927563535, 609762441, 0, 418687125, 0]


@pytest.mark.needs("cupy")
@pytest.mark.parametrize("count", [1, 2, 37])
def test_the_same_on_both_devices(cuda, count):
    def script(device, put):
        rng = np.random.default_rng(count)
        sizes = (2 ** rng.uniform(0, 40, count)).astype(np.int64)
        mixture = Mixture(put(sizes), device=device)
        for position in (50, 10**6, 2**61):
            mixture = mixture.reweighted(position, put(uneven_weights(rng, count) + np.eye(count)[0]))
            yield mixture[put((2 ** rng.uniform(0, 62, (200, 3))).astype(np.int64))]
            yield mixture[position - 50 : position + 900 : 3], mixture.counts(2**62)
        yield mixture.state_dict()

    assert_same_on_both(script)


@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "jax")]
)
def test_frameworks(device, framework):
    mixture = build(device=device, framework=framework)
    for got, expected in zip([*future(mixture), *mixture[5]], [*future(build()), *build()[5]], strict=True):
        assert framework_of(got) == framework and host(got).tolist() == expected.tolist()
    strided = arraysample.convert(np.int32([0, 9, 3, 9]), framework)[::2]
    assert host(mixture[strided][1]).tolist() == build()[[0, 3]][1].tolist()


@pytest.mark.needs("jax")
def test_what_jax_cannot_hold_is_refused(device):
    mixture = Mixture([2**40], device=device, framework="jax")
    for call in (lambda: mixture[:9], lambda: mixture.counts(2**31)):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            call()


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", [0, None])
def test_loader_workers_read_the_same_order(seed):
    import torch

    mixture = build(seed)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=lambda _: mixture[:50][1].tolist(), multiprocessing_context="fork"
    )
    assert list(loader) == [mixture[:50][1].tolist()] * 2


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    arraysample.save(build(), folder / "mixture.npz")
    (folder / "object_and_state.pickle").write_bytes(
        pickle.dumps((build(), build().state_dict()), protocol=4)
    )
