"""Taking a part's samples, from wherever an earlier run stopped."""

import hashlib
import os
import platform
import re
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

from benchmarks.compare.environments import ROOT
from benchmarks.compare.parts import Case
from benchmarks.compare.results import Results

_MEASURED = (
    *("teamrunner/**/*.py", "benchmarks/contestants/*.py", "benchmarks/samples/*.py"),
    *(f"benchmarks/{name}.py" for name in ("workload", "mock_model", "schedule", "many_runs")),
    *(f"benchmarks/compare/{name}.py" for name in ("entrants", "environments", "parts")),
    *("benchmarks/soak_gauges.py", "benchmarks/team_*.py"),
)


def measure(
    results: Results,
    name: str,
    cases: list[Case],
    setting: dict[str, str],
    repeats: int,
    patience: float,
) -> None:
    """Give each case `repeats` samples, or fewer once they have taken `patience` seconds."""
    if name not in results.parts or results.parts[name]["setting"]["stamp"] != setting["stamp"]:
        # A ratio means nothing across a change of code or machine.
        results.parts[name] = {"setting": setting, "samples": [], "done": False}
    part = results.parts[name]

    def is_due(case: Case, turn: int) -> bool:
        took = results.values(name, "took", **case.label)
        return len(took) <= turn and sum(took) < patience

    for case in cases:
        if is_due(case, repeats - 1):
            case.prepare()
    # In turns and back again, so that a slow spell of the machine falls on all alike.
    for turn in range(repeats):
        for case in reversed(cases) if turn % 2 else cases:
            if is_due(case, turn):
                start = time.perf_counter()
                figures = case.take()
                took = time.perf_counter() - start
                part["samples"].append(case.label | figures | {"took": took})
                results.save()
                size = f", {case.tasks:,} tasks" if case.tasks else ""
                print(f"{name}, turn {turn + 1}: {case.row}{size} ({took:.0f} s)", file=sys.stderr)
    part["done"] = True
    results.save()


def current_setting() -> dict[str, str]:
    """Describe the machine and the code. The `stamp` changes when either does."""
    python = f"{platform.python_implementation()} {platform.python_version()}"
    machine = f"{os.cpu_count()} processors ({_processor()}), {platform.system()} and {python}"
    stamp = hashlib.sha256(machine.encode())
    for path in sorted(path for pattern in _MEASURED for path in ROOT.glob(pattern)):
        stamp.update(path.read_bytes())
    return {
        "date": date.today().isoformat(),
        "machine": machine,
        "commit": _commit(),
        "stamp": stamp.hexdigest()[:16],
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return named[1] if named else platform.machine()


def _commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout

    changed = git("--no-optional-locks", "status", "--porcelain", "teamrunner", "benchmarks")
    commit = git("rev-parse", "--short", "HEAD").strip() or "unknown"
    return f"{commit} with changes" if changed else commit
