"""Run a section, and update docs/performance.md. The page chooses its rows, by their first cells."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys

import llvmlite.binding

from benchmarks.released import ROOT

PAGE = ROOT / "docs" / "performance.md"

_ROW = re.compile(r"^\| (.+?) \|.*\d.*$", re.MULTILINE)  # A heading has no figure after its first cell.


def processor() -> str:
    features = llvmlite.binding.get_host_cpu_features()
    vectors = "AVX-512" if features.get("avx512f") else "AVX2" if features.get("avx2") else "no AVX2"
    name = llvmlite.binding.get_host_cpu_name()
    machine = f"{name} ({platform.machine()}, {vectors})"
    return f"{machine}, {os.cpu_count()} cores, Python {platform.python_version()}"


def publish(section: str) -> None:
    output = subprocess.check_output([sys.executable, "-m", "benchmarks", section], cwd=ROOT, text=True)
    print(output.partition("\n")[2], end="", flush=True)
    measured = {row[1]: row[0] for row in _ROW.finditer(output)}
    page = _ROW.sub(lambda row: measured.get(row[1], row[0]), PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(re.sub("(?<=<!-- processor -->)[^<]*", processor(), page), encoding="utf-8")
