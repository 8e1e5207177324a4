"""The PTX is current, and NVIDIA's own compilers accept every kernel for an H100."""

from __future__ import annotations

import importlib.util
import subprocess
from pathlib import Path

import numpy as np
import pytest

from arraysample import AliasSampler, ReplayBuffer
from arraysample.kernels.cuda import elementwise
from arraysample.kernels.cuda.launcher import ONE_BLOCK
from tests.support.emulator import emulated_gpu
from tests.support.helpers import run_python
from tools.build_ptx import DIGEST_FILE, OUTPUT, digest_inputs

ARCHITECTURE = "sm_90"


def test_the_ptx_was_built_from_these_sources():
    assert (OUTPUT / DIGEST_FILE).read_text() == digest_inputs(), "Run `make ptx` and commit the result."


@pytest.mark.emulator
@pytest.mark.needs("cupy")
def test_the_backend_runs_without_numba_cuda():
    script = """
import sys, arraysample
from tests.support.emulator import emulated_gpu
with emulated_gpu():
    print(arraysample.SumTree.from_weights([0, 1], device="cuda").sample(2))
print([name for name in sys.modules if name.startswith(("numba.cuda", "arraysample.kernels.cuda.source"))])
"""
    assert run_python("-c", script).splitlines() == ["[1 1]", "[]"]


def run_ptxas(path, output):
    """Use the assembler of the nvidia-cuda-nvcc-cu12 package."""
    folder = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
    command = [
        Path(folder, "bin", "ptxas"),
        f"-arch={ARCHITECTURE}",
        "--warning-as-error",
        path,
        "-o",
        output,
    ]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.emulator
@pytest.mark.needs("nvidia")
@pytest.mark.parametrize("name", sorted(path.stem for path in OUTPUT.glob("*.ptx")))
def test_ptx_assembles(name, tmp_path):
    result = run_ptxas(OUTPUT / f"{name}.ptx", tmp_path / "kernel.cubin")
    assert result.returncode == 0, result.stderr
    assert name.encode() in (tmp_path / "kernel.cubin").read_bytes()


def cuda_source(kernel, types, small):
    """Return the source that CuPy would compile for a call. It has no public way to do so without a GPU."""
    import cupy
    from cupy._core import _carray, _kernel, _scalar

    dtypes = tuple(None if scalar else dtype for dtype, scalar in types)
    type_map = kernel._decide_params_type(dtypes[: kernel.nin], dtypes[kernel.nin :])[2]
    array, indexer, number = 1, 2, 3  # CuPy's kinds of argument.
    arguments = [
        _kernel._ArgInfo(number, _scalar.CScalar, dtype, 0, True, True)
        if scalar
        else _kernel._ArgInfo(array, cupy.ndarray, dtype, 1 + (parameter.name == "rows"), True, small)
        for parameter, (dtype, scalar) in zip(kernel.params, types, strict=False)
    ]
    arguments.append(_kernel._ArgInfo(indexer, _carray.Indexer, None, 1, True, small))
    code = _kernel._get_elementwise_kernel_code(
        tuple(arguments),
        type_map,
        kernel.params,
        kernel.operation,
        kernel.name,
        kernel.preamble,
        **kernel.kwargs,
    )
    return f"#include <cupy/complex.cuh>\n#include <cupy/carray.cuh>\n{code}"


def run_nvrtc(source, options):
    """Return whether `source` compiles, and the compiler's messages."""
    import cupy
    from cuda.bindings import nvrtc

    headers = Path(cupy.__file__).parent / "_core" / "include"
    runtime = importlib.util.find_spec("nvidia.cuda_runtime").submodule_search_locations[0]
    folders = [
        headers,
        headers / "cupy" / "_cccl" / "libcudacxx",
        headers / "cupy" / "_cccl" / "thrust",
        Path(runtime, "include"),
    ]
    options = [
        *options,
        f"-arch={ARCHITECTURE}",
        "--std=c++17",
        "-default-device",
        *(f"-I{f}" for f in folders),
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode().strip("\0")


@pytest.mark.emulator
@pytest.mark.needs("cupy", "nvidia")
def test_every_elementwise_kernel_compiles():
    with emulated_gpu() as gpu:
        AliasSampler([1], device="cuda").sample(1)
        buffer = ReplayBuffer(4, device="cuda")
        buffer.add(np.ones(3))
        buffer.sample(ONE_BLOCK + 1)
    shipped = {
        value.kernel for value in vars(elementwise).values() if isinstance(value, elementwise.Elementwise)
    }
    assert {kernel for kernel, _ in gpu.elementwise_calls} == shipped
    for kernel, types in gpu.elementwise_calls:
        for small in (True, False):  # Arrays above 2 GiB get a kernel with 64-bit indices.
            source = cuda_source(kernel, types, small)
            assert run_nvrtc(source, kernel.kwargs["options"]) == (True, "")
    assert not run_nvrtc(source.replace("_ind.set(i);", "_ind.set(j);"), ())[0]
