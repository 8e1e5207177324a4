"""Run a section for the native processor and for AVX2 alone, and write both into docs/performance.md."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "performance.md"

_AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""}
_RACE = ["Work", "Ours", "Peers", "Ratio", "Target"]


def processor() -> str:
    features = llvmlite.binding.get_host_cpu_features()
    vectors = "AVX-512" if features.get("avx512f") else "AVX2" if features.get("avx2") else "no AVX2"
    name = llvmlite.binding.get_host_cpu_name()
    machine = f"{name} ({platform.machine()}, {vectors})"
    return f"{machine}, {os.cpu_count()} cores, Python {platform.python_version()}"


def _run(section: str, environment: dict[str, str]) -> list[str]:
    command = [sys.executable, "-m", "benchmarks", section]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)
    return output.partition("\n")[2].strip().splitlines()


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def merged(native: list[str], avx2: list[str]) -> str:
    """A race gains a column. In any other table, a cell that differs becomes "native / AVX2"."""
    lines, in_race = [], False
    for line, other in zip(native, avx2, strict=True):
        own, theirs = _cells(line), _cells(other)
        in_race = own == _RACE or (in_race and bool(own))
        if own == _RACE:
            own[3:4] = "Native", "AVX2"
        elif in_race:
            own[4:] = theirs[3], max(own[4], theirs[4], key=len)  # Missed if either run misses it.
        else:
            own = [a if a == b else f"{a} / {b}" for a, b in zip(own, theirs, strict=True)]
        lines.append(f"| {' | '.join(own)} |" if own else line)
    return "\n".join(lines)


def publish(section: str) -> None:
    """Replace what stands between the section's two comments, and the processor's name."""
    page = PAGE.read_text(encoding="utf-8")
    if f"<!-- {section} -->" not in page:
        raise SystemExit(f"{PAGE} has no place for the section {section}.")
    tables = merged(_run(section, {}), _run(section, _AVX2))
    print(f"\n{tables}", flush=True)
    page = PAGE.read_text(encoding="utf-8")
    for name, text in ((section, f"\n{tables}\n"), ("processor", processor())):
        page = re.sub(
            f"(?<=<!-- {name} -->).*?(?=<!-- end -->)", lambda _, text=text: text, page, count=1, flags=re.S
        )
    PAGE.write_text(page, encoding="utf-8")
