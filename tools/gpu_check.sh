#!/usr/bin/env bash
# Everything that needs a real GPU: the benchmarks, the tests that use it, then compute-sanitizer.
# It runs from a bare clone and installs nothing. $PYTHON needs NumPy, Numba, CuPy, torch, JAX, SciPy, pytest
# and hypothesis; tests of anything else that is missing are left out. $JOBS processes share the tests.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
jobs=${JOBS:-$(nproc)}
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
failed=()

# On SIGINT pytest reports the failures so far. SIGTERM would lose them.
within() { timeout --signal=INT --kill-after=5 "$@"; }

in_parts() {
    local part status=0 started=()
    for ((part = 0; part < jobs; part++)); do
        OMP_NUM_THREADS=1 within "$@" --part "$part/$jobs" >"$logs/$part" 2>&1 &
        started+=($!)
    done
    for ((part = 0; part < jobs; part++)); do
        wait "${started[part]}" || status=$?
        cat "$logs/$part"
    done
    return "$status"
}

# Every stage runs even if an earlier one fails. Their time limits add up to less than ten minutes.
stage() {
    local name=$1 start=$SECONDS
    shift
    printf '\n== %s\n' "$name"
    "$@" || failed+=("$name (status $?)")
    printf '== %s took %d s\n' "$name" $((SECONDS - start))
}

within 30 "$python" -c 'import arraysample; print(arraysample.SumTree(1, device="cuda"))' || exit

stage "GPU time" within 70 "$python" -m benchmarks.gpu
stage "host time" within 30 "$python" -m benchmarks.gpu_host

pytest=("$python" -m pytest --gpu -q --tb=short -p no:cacheprovider)
stage tests in_parts 270 "${pytest[@]}"

# API errors are not reported because libraries probe the driver with calls that are meant to fail.
sanitizer=(compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no)
verdict="All stages passed."
if within 25 "${sanitizer[@]}" "$python" -c 'import cupy; cupy.zeros(1).get()'; then
    # The plugin turns off CuPy's pool, inside whose blocks an overrun would go unseen.
    stage compute-sanitizer in_parts 130 "${sanitizer[@]}" "${pytest[@]}" -p tests.support.cuda_unpooled \
        tests/devices/test_cuda_equality.py tests/devices/test_cuda_errors.py
else
    echo "compute-sanitizer cannot start on this machine, even without arraysample."
    verdict="The benchmarks and tests passed. compute-sanitizer did not run."
fi

if ((${#failed[@]})); then
    printf 'Failed: %s\n' "${failed[@]}"
    exit 1
fi
echo "$verdict"
