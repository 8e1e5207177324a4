"""Run the CPU benchmarks on one thread, and print their tables as Markdown."""

import argparse
import importlib
import logging
import os
import platform
import warnings

SECTIONS = ("trees", "draws", "replay", "batching", "floors", "costs", "sweep")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all"
)
parser.add_argument("--dialogues", help="a JSON Lines file for the packer; default: synthetic dialogues")
arguments = parser.parse_args()

# These are read at import.
os.environ.update(dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_cpu_multi_thread_eigen=false")
# The peers' notices would break up the tables.
warnings.simplefilter("ignore")
logging.disable(logging.INFO)

print(f"Python {platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores")
for section in arguments.sections or SECTIONS:
    module = importlib.import_module(f"benchmarks.{section}")
    if section == "batching":
        module.main(["--dialogues", arguments.dialogues] if arguments.dialogues else [])
    else:
        module.main()
