"""Run the CPU benchmarks on one thread, and print their tables as Markdown."""

import argparse
import importlib
import logging
import os
import warnings

from benchmarks.publish import processor, publish

SECTIONS = (
    "trees", "draws", "replay", "buffers", "compressed", "integrations", "training", "folders", "jitted",
    "in_numba", "graphs", "subgraphs", "mixtures", "batching", "packing", "handoff", "costs",
)  # fmt: skip

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "sections",
    nargs="*",
    metavar="SECTION",
    help=f"by default {', '.join(SECTIONS)}; also sharded, which needs Ray",
)
parser.add_argument("--dialogues", help="a JSON Lines file of dialogues; default: synthetic ones")
parser.add_argument("--publish", action="store_true", help="rewrite the rows of docs/performance.md")
parser.add_argument(
    "--against",
    metavar="COMMIT",
    help="compare with any earlier commit instead, in the sections starting and steps; it publishes nothing",
)
parser.add_argument("--rounds", type=int, default=3, help="of starting, with --against; default: 3")
arguments = parser.parse_args()
if arguments.against and (arguments.publish or set(arguments.sections) - {"starting", "steps"}):
    parser.error("--against publishes nothing, and has only the sections starting and steps")

# These are read at import.
os.environ.update(dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_cpu_multi_thread_eigen=false")
os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # For sharded lanes.
if arguments.dialogues:
    os.environ["DIALOGUES"] = arguments.dialogues
# The peers' notices would break up the tables.
warnings.simplefilter("ignore")
logging.disable(logging.INFO)

print(processor())
for section in arguments.sections or (("starting", "steps") if arguments.against else SECTIONS):
    if arguments.against and section == "starting":
        importlib.import_module("benchmarks.beside").starting(arguments.against, arguments.rounds)
    elif arguments.against:
        importlib.import_module("benchmarks.beside").steps(arguments.against)
    elif arguments.publish:
        publish(section)
    else:
        importlib.import_module(f"benchmarks.{section}").main()
