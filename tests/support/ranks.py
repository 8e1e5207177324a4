"""Checks that run on two real processes, joined by gloo on loopback through a file store.

A module of checks is imported once, and then forks, so that all of them share one start. To run only the
checks whose names match a pattern, run `python -m MODULE EMPTY_FOLDER PATTERN`.
"""

import gc
import json
import os
import re
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

from tests.support.helpers import run_python


def assert_checks_pass(module, folder):
    """Run `python -m module`, which calls `run_checks`, and show the traceback of each check that failed."""
    run_python("-m", module, folder, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    for process in ("rank 0", "rank 1", "alone"):
        failures = json.loads((folder / f"{process}.json").read_text())
        assert failures
        assert not any(failures.values()), "".join(f"{process}, {n}: {f}" for n, f in failures.items() if f)


def run_checks(on_two, on_one):
    """Call the first checks on both ranks, and the second in this process. Each gets a folder of its own."""
    import torch.multiprocessing

    gc.freeze()  # The hosts collect often, and would walk all that was imported each time.
    folder = Path(sys.argv[1])
    ranks = torch.multiprocessing.start_processes(_join, (on_two, folder), 2, False, start_method="fork")
    _run(on_one, folder / "one", folder / "alone.json")
    while not ranks.join():
        pass


def everyones(value):
    """Return the values of all ranks, so that they pass or fail an assertion together."""
    import torch.distributed

    if not torch.distributed.is_initialized():
        return [value]
    values = [None, None]
    torch.distributed.all_gather_object(values, value)
    return values


def _join(rank, checks, folder):
    import torch.distributed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="true")
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    _run(checks, folder / "two", folder / f"rank {rank}.json")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _run(checks, folder, report):
    checks = {name: check for name, check in checks.items() if re.search("".join(sys.argv[2:]), name)}
    failures = dict.fromkeys(checks, "")
    for number, (name, check) in enumerate(checks.items()):
        start = time.perf_counter()
        try:
            check(folder / str(number))
        except BaseException:  # pytest's own failures are no `Exception`.
            failures[name] = traceback.format_exc()
        print(f"{report.stem}: {name}: {time.perf_counter() - start:.1f} s {failures[name]}", file=sys.stderr)
    report.write_text(json.dumps(failures))
