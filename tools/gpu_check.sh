#!/usr/bin/env bash
# Everything that needs a real GPU: the CUDA tests, the other tests, compute-sanitizer, then the benchmarks.
# It runs from a bare clone and installs nothing. $PYTHON needs NumPy, Numba, CuPy, torch, pytest and
# hypothesis; tests of anything else that is missing are left out.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
failed=()

# Every stage runs even if an earlier one fails. Their time limits add up to less than eight minutes.
stage() {
    local name=$1 limit=$2 start=$SECONDS
    shift 2
    printf '\n== %s\n' "$name"
    # On SIGINT pytest reports the failures so far. SIGTERM would lose them.
    timeout --signal=INT --kill-after=8 "$limit" "$@" || failed+=("$name (status $?)")
    printf '== %s took %d s\n' "$name" $((SECONDS - start))
}

"$python" -c 'import arraysample; print(arraysample.SumTree(1, device="cuda"))' || exit

workers=()
if "$python" -c 'import xdist' 2>/dev/null; then workers=(-n 4); fi
pytest=("$python" -m pytest --gpu -q --tb=short)
stage "CUDA tests" 120 "${pytest[@]}" "${workers[@]}" tests/devices
stage "other tests" 160 "${pytest[@]}" "${workers[@]}" --ignore tests/devices

# The plugin turns off CuPy's pool, inside whose blocks an overrun would go unseen. API errors are not
# reported because libraries probe the driver with calls that are meant to fail.
stage compute-sanitizer 110 compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no \
    "${pytest[@]}" -p tests.support.cuda_unpooled tests/devices/test_cuda_equality.py tests/devices/test_cuda_errors.py

stage benchmarks 50 "$python" -m benchmarks.gpu

if ((${#failed[@]})); then
    printf 'Failed: %s\n' "${failed[@]}"
    exit 1
fi
echo "All stages passed."
