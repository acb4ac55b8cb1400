"""What the SQLite journal costs a task, and how long a large run takes to resume.

    python -m benchmarks.journal [--sizes 1000 10000] [--repeats 3] [--langgraph PYTHON]

The workload is the flat plan of engine.py. LangGraph with its SQLite checkpointer runs it too, if
it can be imported here or by PYTHON. CPU time is the whole process's, all threads included. Bytes
are those of the closed database. The resumed run lacks only its last review.
"""

import argparse
import gc
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import anyio

from benchmarks.engine import SLOTS, Agents, plan_of
from teamrunner import AgentTeam, SQLiteStore, TeamConfig, TeamRole, TeamRunner


def runner_for(agents: Agents, size: int, slots: int, path: Path | None) -> TeamRunner:
    team = AgentTeam("bench", TeamConfig(max_tasks=size))
    team.add_member("lead", TeamRole.LEAD)
    team.add_member("worker", TeamRole.WORKER, concurrency=slots)
    team.add_member("reviewer", TeamRole.REVIEWER, concurrency=slots)
    runner = TeamRunner(team, store=SQLiteStore(path) if path else None)
    for member in team.members:
        runner.bind_session(member, getattr(agents, member))
    return runner


def calls_for(size: int) -> int:
    return 1 + 2 * (size + len(range(0, size, 10)))


def ours(size: int, slots: int, path: Path | None) -> float:
    """Return the CPU seconds of one run, which must make every call of the workload."""
    agents = Agents(plan_of(size, "flat"))
    runner = runner_for(agents, size, slots, path)
    gc.collect()
    start = time.process_time()
    result = anyio.run(lambda: runner.run_until_done("Write the book", run_id="job"))
    spent = time.process_time() - start
    assert (len(result.done_tasks), agents.calls) == (size, calls_for(size))
    return spent


def langgraph(python: str, size: int, path: Path) -> float:
    finished = subprocess.run(
        [python, Path(__file__).with_name("journal_langgraph.py"), path, str(SLOTS)],
        input=plan_of(size, "flat"),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        env=os.environ | {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"},
    )
    spent, done, calls = json.loads(finished.stdout)
    assert (done, calls) == (size, calls_for(size))
    return spent


async def seconds_to_resume(size: int, whole: Path, cut: Path) -> float:
    events = await SQLiteStore(whole).events("job")
    last = max(n for n, event in enumerate(events) if event.type == "task_approved")
    async with SQLiteStore(cut)._own("job") as journal:
        for event in events[:last]:
            journal.append([event])
    del events, journal
    agents = Agents("")
    runner = runner_for(agents, size, SLOTS, cut)
    gc.collect()
    start = time.perf_counter()
    result = await runner.resume("job")
    spent = time.perf_counter() - start
    assert (len(result.done_tasks), agents.calls) == (size, 1)
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--repeats", type=int, default=3)
    here = sys.executable if _importable("langgraph.checkpoint.sqlite") else None
    parser.add_argument("--langgraph", metavar="PYTHON", default=here)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    args = parser.parse_args()

    journaled, peer = f"Journal, {SLOTS} slots", f"LangGraph's checkpointer, {SLOTS} slots"
    sides = {
        f"No journal, {SLOTS} slots": lambda size, path: ours(size, SLOTS, None),
        journaled: lambda size, path: ours(size, SLOTS, path),
        "Journal, 4 slots": lambda size, path: ours(size, 4, path),
    }
    if args.langgraph:
        sides[peer] = lambda size, path: langgraph(args.langgraph, size, path)
    cpu, stored, resumes = defaultdict(list), defaultdict(list), []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        ours(100, SLOTS, Path(folder, "warm.db"))
    # Interleaved, so that a busy moment on the machine falls on every side alike.
    for size in args.sizes * args.repeats:
        for name, run in sides.items():
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                path = Path(folder, "runs.db")
                cpu[name, size].append(run(size, path) / size * 1e6)
                stored[name, size].append(path.stat().st_size / size if path.exists() else 0)
                if (name, size) == (journaled, max(args.sizes)):
                    resumes.append(anyio.run(seconds_to_resume, size, path, Path(folder, "cut.db")))

    median = statistics.median
    heads = [f"{what}, {size:,} tasks" for what in ("CPU µs", "Bytes") for size in args.sizes]
    print(f"| For each task | {' | '.join(heads)} |\n{'|---' * (len(heads) + 1)}|")
    for name in sides:
        cells = [f"{median(of[name, size]):,.0f}" for of in (cpu, stored) for size in args.sizes]
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nResuming {max(args.sizes):,} tasks: {median(resumes):.2f} s")
    for size in args.sizes if args.langgraph else ():
        ratio = median(cpu[peer, size]) / median(cpu[journaled, size])
        print(f"LangGraph takes {ratio:.1f} times the CPU at {size:,} tasks")


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


if __name__ == "__main__":
    main()
