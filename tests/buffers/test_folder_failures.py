"""A buffer in a folder among killed processes, interrupts, full disks and damage."""

import collections
import copy
import errno
import json
import os
import resource
import shutil
import signal
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import ReplayBuffer, TrajectoryBuffer, attach, load, save
from arraysample.kernels.cpu import journal
from tests.support.folders import (
    KINDS,
    PARTS,
    Child,
    assert_same_buffers,
    assert_sums_agree,
    build,
    calls,
    contents,
    filled,
    fork,
    is_locked,
    numbered,
    store,
)
from tests.support.helpers import run_python
from tests.support.interrupts import interrupted


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "buffer"


@pytest.mark.needs("lz4")
def test_hundreds_of_killed_writers_lose_only_their_call_in_progress(tmp_path):
    tally = json.loads(run_python("-m", "tests.support.kills", tmp_path))
    assert tally["kills"] >= 240 and tally["locked"] >= tally["journal"] + tally["pending"] >= 10
    assert tally["without the journal"] == "a call is torn"


@given(st.data())
def test_the_journal_never_outgrows_its_size(data):
    offsets = data.draw(st.lists(st.integers(-4, 4), min_size=1, max_size=3))
    envs, n_step, width = (data.draw(st.integers(1, most)) for most in (3, 4, 9))
    final_rows, rng = data.draw(st.booleans()), np.random.default_rng(width)
    options = {"next_fields": ["a"], "fill": "zero"} if final_rows else {"autoreset": "same_step"}
    steps, replay = (
        TrajectoryBuffer(14 * envs, envs, {"a": offsets}, n_step=n_step, **options),
        ReplayBuffer(5),
    )
    item = {"a": np.zeros((60, envs, width), np.uint8), "b": np.zeros((60, envs), bool)}
    done = rng.random((60, 1)).repeat(envs, 1) < data.draw(st.sampled_from([0.1, 0.5, 1]))

    def write_steps():
        steps.extend(item, done, final=item if final_rows else None, priorities=2)
        steps.extend(item, done & False, final=item if final_rows else None)
        steps.end_episodes()

    for buffer, write in ((steps, write_steps), (replay, lambda: replay.extend(item))):
        write()
        own = buffer._state
        size = own.journal_size(own.schema)
        own.hold(journal=(log := np.full(size, -1)))
        log[journal.LENGTH], log[journal.IS_KEPT] = 0, 1
        write()
        buffer.write(
            [0], {name: value[:1, 0] if buffer is steps else value[:1] for name, value in item.items()}
        )
        assert journal.RECORDS < np.flatnonzero(log != -1)[-1] < size // 8


def test_a_forked_child_does_not_share_its_parents_lock(folder):
    """With one `flock` descriptor between them, both would hold it, and it would outlive its holder."""
    filled("replay", folder=folder)
    (report, announce), (linger, release) = os.pipe(), os.pipe()

    def hold():
        buffer = attach(folder)
        if not fork():
            os.close(release)
            os.write(announce, b"!")
            os.read(linger, 1)
            os._exit(0)
        with buffer._backend.lock:
            os.write(announce, b"!")
            signal.pause()

    holder = Child(hold)
    try:
        assert os.read(report, 1) == os.read(report, 1) == b"!"
        assert is_locked(folder)
        os.kill(holder.pid, signal.SIGKILL)
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        assert not is_locked(folder)
    finally:
        for descriptor in (report, announce, linger, release):
            os.close(descriptor)
        holder.kill()


def test_closing_other_descriptors_keeps_the_lock(folder):
    """That would drop a POSIX record lock."""
    buffer, other = filled("replay", folder=folder), attach(folder)
    with buffer._backend.lock:
        del other
        for path in folder.iterdir():
            path.read_bytes()
        assert Child(lambda: is_locked(folder)).result()
    assert not is_locked(folder)


def test_forking_while_a_thread_repairs_does_not_deadlock(folder):
    def run():
        buffer, inside = filled("replay", folder=folder), threading.Event()

        def clear():
            with buffer._backend.lock:
                inside.set()
                time.sleep(0.05)  # Lets the fork begin to take the locks. It may not pass without them.
                buffer.clear()

        threading.Thread(target=clear).start()
        inside.wait()
        return Child(lambda: len(buffer)).result()

    assert Child(run).result() == 0


def is_free(buffer, folder, pool):
    """Whether other threads and other processes can go on."""
    lock = buffer._backend.lock._threads
    return not is_locked(folder) and pool.submit(lambda: lock.acquire(False) and not lock.release()).result()


LOCK = "_buffers/homes/file_lock.py"
MODULES = ("buffer", "store", "step_store", "heap", "homes/folder", "homes/files", "homes/recovery")
FILES = (LOCK, *(f"_buffers/{name}.py" for name in MODULES))  # Those that treat a folder differently.


def in_the_lock(frame):
    return frame.f_code.co_filename.endswith(LOCK)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("replay", name) for name in ("first", "add", "update", "write", "alpha", "remove")),
        pytest.param("compressed replay", "add", marks=pytest.mark.needs("lz4")),
        *(("uniform trajectory", name) for name in ("final", "end_episodes", "clear")),
    ],
)
def test_an_exception_at_any_line_leaves_the_old_buffer_or_the_new_and_blocks_nobody(
    kind, name, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, folder = np.random.default_rng(0), tmp_path / "buffer"
    buffer, outcomes = filled(kind, folder=folder), collections.Counter()
    other = attach(folder)
    call, parts = calls(kind, rng)["add" if name == "first" else name]
    call(buffer, parts)  # The first call of each kind takes a longer way.
    with ThreadPoolExecutor(1) as pool:
        for line in range(10_000):
            every = calls(kind, rng)
            if name == "first":
                folder = tmp_path / str(line)
                other = buffer = build(kind, folder=folder)
            else:
                every["extend"][0](buffer, PARTS)
            call, parts = every.get(name, every["add"])
            twin = copy.deepcopy(buffer)
            old = contents(twin)
            call(twin, parts)
            error = interrupted(partial(call, buffer, parts), line, FILES, in_the_lock)
            assert is_free(buffer, folder, pool), "while the exception is still being handled"
            found = contents(other if line % 2 else buffer)
            assert found in (old, contents(twin))
            outcomes[found == old] += 1
            if name == "first":
                call(buffer, parts)
            assert_sums_agree(buffer)
            if error is None:
                break
    assert error is None and outcomes[True] > 10 and outcomes[False] > 5


def test_real_signals_never_leave_the_lock_held_and_their_handlers_may_use_the_buffer(folder):
    def run():
        buffer, rng, handled = filled("replay", folder=folder), np.random.default_rng(0), []

        def handler(*_):
            if turn % 3:
                with buffer._backend.lock:
                    assert is_locked(folder)
            if turn % 2:
                raise KeyboardInterrupt
            handled.append(turn)

        signal.signal(signal.SIGALRM, handler)
        with ThreadPoolExecutor(1) as pool:
            for turn in range(1200):
                with suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, 6e-5))
                    while handled[-1:] != [turn]:
                        len(buffer)
                assert is_free(buffer, folder, pool)
                len(buffer)  # This repairs, so that the next signal falls in an ordinary call.

    Child(run).result()


def test_a_full_disk_is_an_error_that_changes_nothing(tmp_path, folder):
    """A limit on the size of files stands in for it."""
    buffer, wide = ReplayBuffer(100, folder=folder, seed=0), numbered([1], 1000)
    source, big = ReplayBuffer(100), filled("replay", capacity=8000, folder=tmp_path / "big")
    source.extend(wide)
    save(source, tmp_path / "file")
    before = sorted(tmp_path.rglob("*")), contents(buffer), contents(big)

    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        for call, message in [
            (lambda: buffer.extend(wide), r"needs 1,616,808 bytes.*rows"),
            (lambda: ReplayBuffer(10**5, folder=tmp_path / "new"), "needs 400,000 bytes"),
            (lambda: load(tmp_path / "file", folder=tmp_path / "new"), "needs 1,616,808 bytes"),
            (big.clear, None),
        ]:
            with pytest.raises(OSError, match=message) as caught:
                call()
            assert caught.value.errno == errno.EFBIG

    Child(run).result()
    assert (sorted(tmp_path.rglob("*")), contents(buffer), contents(big)) == before
    buffer.add(1.5)
    assert attach(folder)[0] == 1.5


def test_all_space_is_reserved_with_the_first_item_and_again_in_a_copy_with_holes(folder):
    def assert_reserved():
        assert (folder / "rows").stat().st_size > 10**6
        assert all(path.stat().st_blocks * 512 >= path.stat().st_size for path in folder.glob("[rsnj]*s"))

    ReplayBuffer(10_000, folder=folder).add(np.ones(20))
    assert_reserved()
    size = (folder / "rows").stat().st_size
    os.truncate(folder / "rows", 4096)
    os.truncate(folder / "rows", size)
    assert attach(folder)[0].all()
    assert_reserved()


def test_a_read_only_folder_is_a_permission_error():
    def run(root):
        if os.getuid() == 0:  # Modes do not bind root.
            os.setuid(65534)
        filled("replay", folder=root / "full")
        empty, before = build("replay", folder=root / "empty"), contents(attach(root / "full"))
        handle = attach(root / "full")
        (root / "none").mkdir()
        for path in root.rglob("*"):
            path.chmod(0o555 if path.is_dir() else 0o444 if path.parent.name == "full" else 0o644)
        for call in (
            lambda: attach(root / "full"),
            lambda: build("replay", folder=root / "none"),
            lambda: build("replay", folder=root / "none" / "new"),
            lambda: store(empty, [1]),
        ):
            with pytest.raises(PermissionError, match=str(root)):
                call()
        assert (len(empty), contents(handle)) == (0, before)

    with tempfile.TemporaryDirectory() as name:  # Unlike pytest's, any user can reach it.
        os.chmod(name, 0o777)
        contents(filled("replay", folder=Path(name, "warm")))  # Another user may be unable to read modules.
        shutil.rmtree(Path(name, "warm"))
        Child(lambda: run(Path(name))).result()


def rewrite(path, edit):
    index = json.loads(path.read_text())
    del index["checksum"]
    edit(index)
    path.write_text(json.dumps({**index, "checksum": zlib.crc32(json.dumps(index, sort_keys=True).encode())}))


def poke(path, word, value):
    np.memmap(path, np.int64)[word] = value


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: [path.unlink() for path in f.iterdir()], "foreign"),
        (lambda f: (f / "buffer.json").write_text('{"name": "mine"}'), "foreign"),
        (lambda f: (f / "buffer.json").unlink(), "damaged or unfinished"),
        (lambda f: ((f / "buffer.json").unlink(), os.mkfifo(f / "buffer.json")), "not a file"),
        (lambda f: ((f / "rows").unlink(), os.mkfifo(f / "rows")), "rows is cut short"),
        (lambda f: ((f / "marks").unlink(), (f / "marks").mkdir()), "damaged"),
        (lambda f: rewrite(f / "buffer.json", lambda index: index.update(format=3)), "Upgrade"),
        (lambda f: rewrite(f / "fields.json", lambda index: index.update(format=3)), "Upgrade"),
        (lambda f: rewrite(f / "buffer.json", lambda index: index["buffer"].update(format=9)), "Upgrade"),
        (
            lambda f: rewrite(f / "buffer.json", lambda index: index["buffer"].update(capacity=98)),
            "cut short",
        ),
        (lambda f: rewrite(f / "fields.json", lambda index: index["places"].reverse()), "not where"),
        (lambda f: poke(f / "written", 1, 12), "cursor"),
        (lambda f: poke(f / "marks", 0, -5), "positions"),
        (lambda f: poke(f / "nodes", 0, -1), "damaged"),
        (lambda f: poke(f / "stream", 1, -1), "counter"),
        (lambda f: poke(f / "journal", 0, -3), "journal is scrambled"),
        (lambda f: poke(f / "journal", 0, 2**40), "journal is scrambled"),
        (lambda f: (f / "pending").write_bytes(b"abc"), "wrong size"),
    ],
)
def test_a_foreign_newer_or_damaged_folder_is_refused(folder, spoil, message):
    filled("trajectory", folder=folder)
    spoil(folder)
    with pytest.raises(ValueError, match=message):
        attach(folder)


@pytest.mark.parametrize("kind", ["uniform replay", "trajectory"])
def test_a_missing_or_cut_file_is_refused_unless_the_rest_can_be_rebuilt(kind, folder):
    filled(kind, folder=folder)
    needed = {"meta": 32, "nodes": 8 * 12, "journal": 16}
    for path in list(folder.iterdir()):
        good = path.read_bytes()
        least = needed.get(path.name, len(good.rstrip(b"\n") if path.suffix else good))
        for length in (None, 0, least - 1):
            path.unlink(missing_ok=True)
            if length is not None:
                path.write_bytes(good[:length])
            with pytest.raises(ValueError, match="damaged"):
                attach(folder)
        path.write_bytes(good[:least])
        assert contents(attach(folder)) == contents(filled(kind))
    assert_same_buffers(attach(folder), filled(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_a_scrambled_folder_is_refused_or_harmless(kind, folder):
    rng = np.random.default_rng(0)
    every = calls(kind, rng)
    for call, parts in every.values():
        call(filled(kind), parts)  # The child should not have to load kernels.
    filled(kind, folder=folder).sample(1)
    good = {path: path.read_bytes() for path in sorted(folder.iterdir())}

    def run():
        opened = collections.Counter()
        for turn in range(10 * len(good)):
            for number, (path, data) in enumerate(good.items()):
                words = np.frombuffer(data[: len(data) & ~7], np.int64).copy()
                if number == turn % len(good):
                    values = [0, 1, 2, 3, 5, 11, -1, 2**31, 2**62, rng.integers(-(2**63), 2**63)]
                    where = rng.integers(len(words), size=rng.choice([1, 3, len(words)]))
                    words[where] = rng.choice(values, len(where) if turn % 2 else 1)
                with path.open("r+b") as file:  # Cutting it first would make the system flush it.
                    file.write(words.tobytes())
            try:
                buffer = attach(folder)
            except ValueError as error:
                assert "damaged" in str(error) or "foreign" in str(error)
                opened[False] += 1
                continue
            opened[True] += 1
            for name in [*every.keys() - {"clear"}, "extend"]:
                with suppress(ValueError, IndexError):
                    indices = buffer.sample(40).indices
                    assert 0 <= indices.min() <= indices.max() < buffer.capacity
                with suppress(ValueError, IndexError):
                    every[name][0](buffer, every[name][1])
        return opened

    assert min(Child(run).result()[outcome] for outcome in (True, False)) > 15
