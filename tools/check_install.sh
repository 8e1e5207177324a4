#!/usr/bin/env bash
# Build the sdist, and the wheel from it. Then install the wheel, and the last commit by git URL, with
# only NumPy and Numba beside them, and run the demo from outside the checkout.
# Usage: tools/check_install.sh PYTHON_THAT_HAS_BUILD
set -euo pipefail
python=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

"$python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
"$python" -m venv env
for source in dist/*.whl "git+file://$checkout"; do
    echo "Installing $source"
    env/bin/pip install --quiet --no-compile --constraint "$checkout/requirements/run.txt" "$source"
    test "$(env/bin/pip freeze | cut -d= -f1 | cut -d' ' -f1 | xargs)" = "arraysample llvmlite numba numpy"
    package=$(env/bin/python -c "import arraysample, arraysample.compat; print(arraysample.__path__[0])")
    diff -r -x __pycache__ -x kernels "$checkout/arraysample" "$package"
    test ! -e "$package/../kernels"
    diff -r -x "*.sha256" "$checkout/kernels/cuda/ptx" "$package/kernels/cuda/ptx"
    env/bin/python -m arraysample
    env/bin/pip uninstall --quiet --yes arraysample
done
