"""The emulator can fail: it catches bugs planted in the kernels that ship, and each kind of bad access."""

from __future__ import annotations

import re

import numpy as np
import pytest

from arraysample import PrioritizedSampler, SumTree
from arraysample.kernels.cuda.launcher import ONE_BLOCK
from tests.support.cuda import assert_same_on_both, on_gpu
from tests.support.emulator import KernelError, emulated_gpu
from tests.support.emulator.ptx import PtxKernel
from tests.support.helpers import ROOT

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.emulator]


def planted(kernel, pattern, replacement, occurrence=None):
    """Return an edit of one kernel's PTX, at every match or at one."""

    def edit(ptx):
        if f".entry {kernel}(" not in ptx:
            return ptx
        matches = list(re.finditer(pattern, ptx))
        if not matches:
            pytest.fail(f"{kernel} has no {pattern} to plant a bug in")
        for match in reversed(matches) if occurrence is None else [matches[occurrence]]:
            ptx = ptx[: match.start()] + match.expand(replacement) + ptx[match.end() :]
        return ptx

    return edit


def writes(batch, duplicates):
    def script(device, put):
        rng = np.random.default_rng(0)
        tree = SumTree(5000, device=device)
        tree[put(rng.choice(5000, batch, replace=duplicates))] = put(rng.random(batch))
        yield tree.total, tree[:]

    return script


def importance_weights(device, put):
    sampler = PrioritizedSampler(5000, device=device, seed=0)
    sampler.add(put(np.arange(5000)), put(np.random.default_rng(0).random(5000)))
    yield sampler.sample(256)


NO_BARRIER = r"bar\.sync\s+0;", ""
# The owner word is compared with itself, so every entry believes that it is the last.
NO_LAST_WRITE_CHECK = (
    r"(?s)(ld\.global\.s32\s+(%rd\d+),.{0,200}?setp\.ne\.s64\s+%p\d+), %rd\d+, \2;",
    r"\1, \2, \2;",
)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("edit", "script"),
    [
        pytest.param(planted("write", *NO_BARRIER), writes(256, False), id="write without its barrier"),
        pytest.param(planted("draw_slots", *NO_BARRIER, -1), importance_weights, id="weights without theirs"),
        pytest.param(planted("write", *NO_LAST_WRITE_CHECK), writes(1000, True), id="any write wins"),
        pytest.param(
            planted("write", *NO_LAST_WRITE_CHECK), writes(2 * ONE_BLOCK, True), id="in many blocks"
        ),
    ],
)
def test_a_planted_bug_is_caught(edit, script, seed):
    with emulated_gpu(seed=seed):
        assert_same_on_both(script)
    with emulated_gpu(seed=seed, edit=edit), pytest.raises(AssertionError) as caught:
        assert_same_on_both(script)
    assert not isinstance(caught.value, KernelError)


def test_without_the_last_write_check_only_duplicates_go_wrong():
    with emulated_gpu(edit=planted("write", *NO_LAST_WRITE_CHECK)):
        assert_same_on_both(writes(1000, False))


def run_read(values, size, out):
    kernel = PtxKernel((ROOT / "kernels/cuda/ptx/read.ptx").read_text())
    status, report = np.zeros(2, np.int64), np.zeros(5, np.int64)
    kernel.run(1, 32, [values, 4, size, -1, np.arange(4), 4, out, 4, status, report, 1], seed=0)
    return out


def test_a_kernel_may_touch_only_its_arguments():
    values = np.arange(4.0)
    assert run_read(values, 4, np.empty(4)).tolist() == [0, 1, 2, 3]
    with pytest.raises(KernelError, match="out-of-bounds"):
        run_read(values[:3], 4, np.empty(4))
    with pytest.raises(KernelError, match="out-of-bounds"):
        run_read(values, 4, np.empty(4)[:3])
    with pytest.raises(KernelError, match="out-of-bounds"):
        run_read(None, 4, np.empty(4))
    with pytest.raises(KernelError, match="misaligned"):
        run_read(np.zeros(40, np.uint8)[4:36].view(np.float64), 4, np.empty(4))


@pytest.mark.parametrize(
    ("values", "size"),
    [(np.ones(4, np.float32), 4), (np.ones(8)[::2], 4), (np.ones(4), 4.0), (np.ones(4), True)],
)
def test_an_argument_of_the_wrong_type_is_caught(values, size):
    with pytest.raises(KernelError, match="was given"):
        run_read(values, size, np.empty(4))


def test_a_barrier_that_some_threads_miss_is_caught():
    skip = """{
        .reg .b32 me;
        .reg .pred first;
        mov.u32 me, %tid.x;
        setp.eq.u32 first, me, 0;
        @first bar.sync 0;
    }"""
    with (
        emulated_gpu(edit=planted("write", NO_BARRIER[0], skip)),
        pytest.raises(KernelError, match="divergent"),
    ):
        SumTree.from_weights(np.ones(100), device="cuda")


@pytest.mark.parametrize(
    "line", ["sqrt.approx.f32 %f1, %f1;", "ld.shared.u32 %r1, [%rd1];", "add.f64 %fd1, %fd1, %fd1;"]
)
def test_an_instruction_that_is_not_modelled_is_refused(line):
    with emulated_gpu(edit=planted("write", "ret;", line)), pytest.raises(NotImplementedError):
        SumTree.from_weights(np.ones(100), device="cuda")


def test_an_elementwise_kernel_is_bounds_checked():
    import cupy

    shift = cupy.ElementwiseKernel("raw float64 x, int64 by", "float64 y", "y = x[i + by]", "shift")
    with emulated_gpu():
        values = on_gpu(np.arange(9.0))
        assert shift(values, 2, cupy.empty(7)).tolist() == [2, 3, 4, 5, 6, 7, 8]
        for by in (-1, 3):
            with pytest.raises(KernelError, match="out-of-bounds"):
                shift(values, by, cupy.empty(7))


def test_fresh_memory_is_poisoned():
    import cupy

    with emulated_gpu():
        assert np.isnan(cupy.empty(3).get()).all() and np.isnan(cupy.empty(3, np.float32).get()).all()
        assert cupy.empty(3, np.int64).get().min() > 2**62


def test_a_race_between_streams_is_caught():
    import cupy

    with emulated_gpu():
        values, side = on_gpu(np.ones(3)), cupy.cuda.Stream()
        with side, pytest.raises(KernelError, match="two streams"):
            values.fill(2)
        side.wait_event(cupy.cuda.get_current_stream().record())
        with side:
            assert values.tolist() == [1, 1, 1]
