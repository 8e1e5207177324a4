#!/usr/bin/env bash
# Everything that needs a real GPU: the suite, compute-sanitizer, then the benchmarks.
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
    timeout --kill-after=5 "$limit" "$@" || failed+=("$name (status $?)")
    printf '== %s took %d s\n' "$name" $((SECONDS - start))
}

"$python" -c 'import arraysample; print(arraysample.SumTree(1, device="cuda"))' || exit

workers=()
if "$python" -c 'import xdist' 2>/dev/null; then workers=(-n 4); fi
stage suite 280 "$python" -m pytest --gpu -q "${workers[@]}"

# The plugin turns off CuPy's pool, inside whose blocks an overrun would go unseen. API errors are not
# reported because libraries probe the driver with calls that are meant to fail.
stage compute-sanitizer 110 compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no \
    "$python" -m pytest --gpu -q -p tests.support.cuda_unpooled tests/devices/test_cuda_equality.py tests/devices/test_cuda_errors.py

stage benchmarks 50 "$python" -m benchmarks.gpu

if ((${#failed[@]})); then
    printf 'Failed: %s\n' "${failed[@]}"
    exit 1
fi
echo "All stages passed."
