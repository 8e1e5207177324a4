"""Epochs and state, which the samplers for torch's DataLoader share."""

import copy
import itertools
import pickle
import sys

import pytest

from tests.integrations import stored_samplers
from tests.support.helpers import ROOT
from tests.support.ranks import assert_checks_pass

pytestmark = [pytest.mark.needs("torch"), pytest.mark.filterwarnings("ignore:.*(fork|set_vital)")]

# With 10 indices the last batch of 4 is short, so the loader has already seen the sampler run out.
KINDS = ["10 indices", "12 indices", "batches"]


def sampler(kind, seed=0):
    from arraysample.integrations.torch import TokenBatchSampler, WeightedSampler

    if kind == "batches":
        return TokenBatchSampler([4] * 12, 16, seed=seed)
    return WeightedSampler([1] * 12, int(kind.split()[0]), seed=seed)


def loader(kind, seed=0, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    own = sampler(kind, seed)
    options |= {"batch_sampler": own} if kind == "batches" else {"sampler": own, "batch_size": 4}
    return StatefulDataLoader(range(12), collate_fn=list, **options), own


@pytest.mark.needs("torchdata")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True, "snapshot_every_n_steps": 2}],
    ids=["no workers", "a worker", "a persistent worker"],
)
def test_a_stateful_loader_resumes_at_every_step(kind, options):
    unbroken, _ = loader(kind)
    epochs = [list(unbroken) for _ in range(3)]

    broken, _ = loader(kind, **options)
    batches = iter(broken)
    saved = [(broken.state_dict(), 0, 0)]
    saved += [(copy.deepcopy(broken.state_dict()), 0, step) for step, _ in enumerate(batches, 1)]
    saved.append((broken.state_dict(), 1, 0))
    for state, epoch, step in saved:
        resumed, own = loader(kind, seed=9, **options)
        resumed.load_state_dict(state)
        if step % 2:
            own.set_epoch(epoch)
        assert [list(resumed), list(resumed)] == [epochs[epoch][step:], epochs[epoch + 1]]


@pytest.mark.needs("torchdata")
@pytest.mark.parametrize("kind", KINDS)
def test_a_stateful_loader_resumes_after_an_epoch_that_was_broken_off(kind):
    (broken, _), (resumed, _) = loader(kind), loader(kind)
    next(iter(broken))
    batches = iter(broken)
    resumed.load_state_dict(broken.state_dict())
    assert list(resumed) == list(batches)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("taken", [0, 2, 99])
def test_a_pickle_is_plain_and_equal(kind, taken):
    own = sampler(kind)
    list(itertools.islice(own, taken))
    own.note = "kept"
    stored = pickle.dumps(own)
    assert b"arraysample._" not in stored and b"_epochs" not in stored
    other = pickle.loads(stored)
    assert (other.note, other.state_dict(), list(other)) == ("kept", own.state_dict(), list(own))


@pytest.mark.needs("accelerate", "lightning", "torchdata", "transformers")
def test_inside_their_hosts_on_one_process_and_on_two(tmp_path):
    assert_checks_pass("tests.integrations.hosted", tmp_path)


@pytest.mark.needs("torchdata")
@pytest.mark.parametrize("version", [1, 2])
def test_what_was_stored_goes_on_as_it_did(version):
    path = ROOT / "tests" / "integrations" / "fixtures" / f"torch_samplers_format_{version}.pickle"
    for (kind, ranks, taken), stored in pickle.loads(path.read_bytes()).items():
        opened = pickle.loads(stored["pickle"])
        for own in (pickle.loads(pickle.dumps(opened)), opened):
            assert [list(own), list(own)] == stored["pickle's epochs"]
        resumed = stored_samplers.build(kind, ranks, seed=9)
        resumed.load_state_dict(stored["state"])
        if version == 1 and kind == "batches":
            # Only an epoch that had begun keeps the order without jitter.
            assert (list(resumed) == stored["rest"]) == bool(taken)
            resumed = stored_samplers.build(kind, ranks, seed=9, jitter=0)
            resumed.load_state_dict(stored["state"])
        assert [list(resumed), list(resumed)] == [stored["rest"], stored["next"]]
        settings = {"jitter": 0} if version == 1 and not taken else {}
        loader = stored_samplers.stateful_loader(stored_samplers.build(kind, ranks, seed=9, **settings), kind)
        loader.load_state_dict(stored["loader state"])
        assert list(loader) == stored["loader rest"]


def interrupted(call, line):
    """Run `call`, and raise at the given one of the lines that it runs in our samplers. Say if it did."""
    lines = itertools.count()
    files = [str(ROOT / "arraysample" / "integrations" / name) for name in ("_epochs.py", "torch.py")]

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def advance(own, entries):
    next(entries, None)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(
    ("taken", "change"),
    [
        (1, lambda own, _: own.set_epoch(7)),
        (1, lambda own, _: own.load_state_dict(own.state_dict() | {"seed": 5, "epoch": 3, "yielded": 2})),
        (1, lambda own, _: next(iter(own))),
        (0, advance),
        (1, advance),
        (None, advance),
    ],
)
def test_an_interrupt_leaves_the_old_state_or_the_new(kind, taken, change):
    def outcome(line, change=change):
        own = sampler(kind)
        entries = iter(own)
        list(itertools.islice(entries, len(own) if taken is None else taken))
        return interrupted(lambda: change(own, entries), line), (own.state_dict(), list(own), list(own))

    (_, old), (_, new) = outcome(None, lambda *_: None), outcome(None)
    assert old != new
    for line in itertools.count():
        raised, left = outcome(line)
        assert left in (old, new)
        if not raised:
            break
    assert line > 0
