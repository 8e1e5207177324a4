"""`NegativeSampler` and `GraphSampler` keep the rules for every class, and draw the same on both devices.

`python -m tests.contracts.test_sparse_samplers FOLDER` writes the fixtures of a new format version.
Run it with the oldest NumPy, whose pickles every later one reads.
"""

import copy
import hashlib
import json
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import arraysample
from arraysample import GraphSampler, NegativeSampler
from arraysample._arrays.frameworks import framework_of
from tests.support.cuda import assert_same_on_both, on_gpu, uneven_weights
from tests.support.helpers import ROOT, assert_same, host
from tests.support.sparse import csr, from_dense

FIXTURES = ROOT / "tests" / "fixtures" / "sparse_format_1"
MATRIX = [0, 3, 5, 5, 9, 10], [1, 3, 4, 0, 3, 0, 1, 2, 3, 0], [1, 2, 3, 0.5, 4, 1, 1e-3, 2, 7, 1]
KINDS = ["negatives", "weighted", "unweighted"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, seed=1, **options):
    if kind == "negatives":
        return NegativeSampler([5, 1e9, 0, 2, 1, 3, 0.5], MATRIX, seed=seed, **options)
    return GraphSampler(MATRIX if kind == "weighted" else MATRIX[:2], seed=seed, **options)


def draw(obj, size=20):
    return obj.sample([0, 3], size) if isinstance(obj, NegativeSampler) else obj.walk([0, 3], size, 0.5, 3)


def future(obj):
    """Use every part of the object's state, and return what came out."""
    if isinstance(obj, NegativeSampler):
        return [draw(obj), obj.sample(range(5), 3, replace=False), obj.probabilities(1, range(7))]
    return [draw(obj), obj.walk(range(5), 4), obj.neighbours([0, 3], 5), obj.neighbours([0, 3], 5, False)]


def through_state_dict(obj, device, _):
    other = GraphSampler(([0], []), device=device)
    other = NegativeSampler([1], ([0], []), device=device) if isinstance(obj, NegativeSampler) else other
    other.load_state_dict(obj.state_dict())
    return other


def through_a_file(obj, _, folder):
    arraysample.save(obj, folder / "saved.npz")
    return arraysample.load(folder / "saved.npz")


COPIES = {
    "state dict": through_state_dict,
    "file": through_a_file,
    "pickle": lambda obj, *_: pickle.loads(pickle.dumps(obj)),
    "deepcopy": lambda obj, *_: copy.deepcopy(obj),
    "to the CPU and back": lambda obj, device, _: obj.to("cpu").to(device),
}


@each_kind
@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
def test_a_copy_has_the_same_future(device, kind, make_copy, tmp_path):
    obj = build(kind, device=device)
    draw(obj)
    other = make_copy(obj, device, tmp_path)
    assert repr(other) == repr(obj)
    assert_same(future(other), future(obj))


@each_kind
def test_stored_objects_open_whole(kind):
    pickled, state = pickle.loads((FIXTURES / "objects_and_states.pickle").read_bytes())[kind]
    loaded = build(kind, seed=99)
    loaded.load_state_dict(state)
    for obj in (pickled, loaded, arraysample.load(FIXTURES / f"{kind}.npz")):
        assert_same(obj.state_dict(), build(kind).state_dict())
        assert_same(future(obj), future(build(kind)))
    assert b"arraysample._" not in pickle.dumps(pickled)


@each_kind
def test_a_bad_state_is_refused_whole(kind):
    obj = build(kind)
    good = obj.state_dict()
    plain = {key: value for key, value in good.items() if type(value) is not np.ndarray}
    assert json.loads(json.dumps(plain)) == plain
    bad = [{name: value for name, value in good.items() if name != key} for key in set(good) - {"class"}]
    for key in set(good) - set(plain):
        bad += [
            {**good, key: good[key][:1]},
            {**good, key: -good[key]},
            {**good, key: good[key].astype("f4")},
        ]
    for state in bad:
        with pytest.raises(ValueError, match="damaged"):
            obj.load_state_dict(state)
    assert_same(obj.state_dict(), good)


STREAMS = {"negatives": "f0dc6eef01f2", "weighted": "0a6233ad7209", "unweighted": "4fe800129b81"}


@each_kind
def test_seeds_and_pinned_streams(device, kind):
    obj = build(kind, seed=None, device=device)
    assert not np.array_equal(host(draw(obj, 200)), host(draw(obj, 200)))
    obj.reseed(np.random.SeedSequence(1))
    text = repr([result.tolist() for result in future(obj)])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == STREAMS[kind]


@each_kind
@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "jax")]
)
def test_frameworks(kind, framework):
    obj, plain = build(kind, framework=framework), build(kind)
    for got, expected in zip(future(obj), future(plain), strict=True):
        assert framework_of(got) == framework
        np.testing.assert_allclose(host(got), expected, rtol=1e-6)
    call = NegativeSampler.sample if kind == "negatives" else GraphSampler.neighbours
    strided = arraysample.convert(np.int32([0, 9, 3, 9]), framework)[::2]
    assert call(obj, strided, 9).tolist() == call(plain, [0, 3], 9).tolist()


@each_kind
def test_calls_from_several_threads_share_one_stream(kind):
    obj, alone = build(kind), build(kind)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: draw(obj, 40_000).tolist(), range(4)))
    assert sorted(results) == sorted(draw(alone, 40_000).tolist() for _ in range(4))


@each_kind
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_continues_the_stream(kind):
    obj, expected = build(kind), future(build(kind))
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same(future(obj), expected))
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_never_repeat_each_other():
    import torch

    objects = [build(kind) for kind in KINDS]
    for obj in objects:
        draw(obj)

    def collate(_):
        return [f"{kind} {draw(obj, 99).tolist()}" for kind, obj in zip(KINDS, objects, strict=True)]

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    assert len({text for batch in loader for text in batch}) == 6


@pytest.mark.needs("cupy")
def test_the_same_negatives_on_both_devices(cuda):
    def script(device, put):
        rng = np.random.default_rng(0)
        weights = uneven_weights(rng, 900)
        by_weight = np.argsort(-weights)
        lists = [[], *(by_weight[:count] for count in (1, 30, 100, 600)), rng.integers(900, size=700)]
        sampler = NegativeSampler(put(weights), tuple(map(put, csr(lists))), device=device, seed=0)
        rows = put(rng.integers(6, size=(30, 2)))
        for size, replace in ((1, True), (37, True), ((2, 5), False), (90, False)):
            drawn = sampler.sample(rows, size, replace)
            yield drawn, sampler.probabilities(rows, drawn)
        yield sampler.state_dict()

    assert_same_on_both(script)


@pytest.mark.needs("cupy")
@pytest.mark.parametrize("weighted", [True, False])
def test_the_same_neighbours_and_walks_on_both_devices(cuda, weighted):
    def script(device, put):
        rng = np.random.default_rng(0)
        dense = uneven_weights(rng, (80, 80)) * (rng.random((80, 80)) < rng.random((80, 1)) ** 2)
        graph = GraphSampler(tuple(map(put, from_dense(dense)[: 2 + weighted])), device=device, seed=0)
        nodes = put(rng.integers(-1, 80, (150, 2)))
        yield graph.neighbours(nodes, 3), graph.neighbours(nodes, (2, 9), replace=False)
        for p, q in ((1, 1), (0.25, 4), (3, 0.01), (1e-4, 1), (1e300, 1e9), (5e-324, 2)):
            yield graph.walk(nodes, 6, p, q)
        yield graph.state_dict()

    assert_same_on_both(script)


@pytest.mark.needs("cupy")
@pytest.mark.parametrize(
    ("kind", "call", "error", "message"),
    [
        ("negatives", lambda s, bad: s.sample(bad, 2, False), IndexError, r"sample\(\).*rows\[1\] is 7"),
        (
            "negatives",
            lambda s, bad: s.sample(bad[:1], 4, False),
            ValueError,
            r"rows\[0\] .* needs 4, and has 3",
        ),
        ("negatives", lambda s, bad: s.probabilities(bad, [0, 0]), IndexError, r"rows\[1\] is 7"),
        (
            "negatives",
            lambda s, bad: s.probabilities(0, bad),
            IndexError,
            r"probabilities\(\).*items\[1\] is 7",
        ),
        ("weighted", lambda g, bad: g.neighbours(bad, 2), IndexError, r"nodes\[1\] is 7; .* from -1 to 4"),
        ("unweighted", lambda g, bad: g.neighbours(bad, 2, False), IndexError, r"neighbours\(\).*nodes\[1\]"),
        ("weighted", lambda g, bad: g.walk(bad, 3, 2), IndexError, r"walk\(\).*starts\[1\] is 7; .* -1 to 4"),
    ],
)
def test_the_gpu_rejects_bad_input_later(cuda, kind, call, error, message):
    obj = build(kind, device=cuda)
    result = host(call(obj, on_gpu(np.array([0, 7]))))
    assert ((result >= -1) & (result < 7)).all()
    with pytest.raises(error, match=message):
        obj.check()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    for kind in KINDS:
        arraysample.save(build(kind), folder / f"{kind}.npz")
    stored = {kind: (build(kind), build(kind).state_dict()) for kind in KINDS}
    (folder / "objects_and_states.pickle").write_bytes(pickle.dumps(stored, protocol=4))
