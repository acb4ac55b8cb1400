"""The time that a whole run in worktrees takes for each task, beside the bare git commands.

    python benchmarks/worktrees.py [--files 5000] [--tasks 20] [--repeats 3]

Each task edits one file and adds one. Ours is all of `run_until_done`, with a protected path, and a
worker, a check and a reviewer that take no time. CPU time counts child processes; it is the fairer
figure, as the bare commands run one at a time. The stall is the event loop's longest delay.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import anyio
import anyio.to_thread

from teamrunner import AgentTeam, GitWorktrees, TeamConfig, TeamRunner, Verdict, current_call

CASES = [("pipelined", 1), ("pipelined", 4), ("rounds", 4)]
TICK = 0.02


def git(folder: Path, *args: str) -> str:
    return subprocess.check_output(["git", *args], cwd=folder, text=True)


def source(top: Path, number: int) -> Path:
    return top / f"package{number % 100}" / f"module{number}.py"


def make_repository(repo: Path, files: int) -> None:
    for number in range(files):
        source(repo, number).parent.mkdir(parents=True, exist_ok=True)
        source(repo, number).write_text(f"value_{number} = {number}\n" * 100)
    git(repo, "init", "-q", "-b", "main")
    git(repo, "config", "user.name", "Benchmark")
    git(repo, "config", "user.email", "benchmark@example.invalid")
    git(repo, "config", "gc.auto", "0")
    git(repo, "add", "-A")
    git(repo, "commit", "-qm", "Start")
    git(repo, "gc", "-q")


def edit(top: Path, task: int) -> None:
    source(top, task).write_text("edited = True\n")
    (top / f"new{task}.py").write_text("new = True\n")


def bare(repo: Path, name: str, tasks: int, workers: int) -> str:
    """Merge in the checkout itself, which spares these commands a worktree for the branch."""
    git(repo, "switch", "-qc", name)
    for first in range(0, tasks, workers):
        wave = range(first, min(first + workers, tasks))
        trees = {task: repo.parent / f"tree{task}" for task in wave}
        for task, tree in trees.items():
            git(repo, "worktree", "add", "-q", "-b", f"{name}-{task}", str(tree), name)
            edit(tree, task)
            git(tree, "add", "-A")
            git(tree, "commit", "-qm", f"Task {task}")
        for task, tree in trees.items():
            git(repo, "merge", "-q", "--no-edit", f"{name}-{task}")
            git(repo, "worktree", "remove", str(tree))
    return name


async def worker(prompt: str) -> str:
    call = current_call()
    await anyio.to_thread.run_sync(edit, call.workspace, int(call.task.description))
    return "Done."


async def reviewer(prompt: str) -> str:
    return "APPROVED"


async def check(task: object, workspace: Path) -> Verdict:
    return Verdict(True)


def make_runner(repo: Path, tasks: int, schedule: str, workers: int) -> TeamRunner:
    team = AgentTeam("benchmark", TeamConfig(schedule=schedule, max_tasks=tasks))
    runner = TeamRunner(team, isolation=GitWorktrees(repo, protect=["tests/**"]), checks=[check])
    for executor in (worker, reviewer):
        team.add_member(executor.__name__, executor.__name__, concurrency=workers)
        runner.bind_session(executor.__name__, executor)
    return runner


async def ours(runner: TeamRunner, tasks: int, stalls: list[float]) -> str:
    async def watch() -> None:
        while True:
            before = time.perf_counter()
            await anyio.sleep(TICK)
            stalls.append((time.perf_counter() - before - TICK) * 1_000)

    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        result = await runner.run_until_done("Edit", tasks=list(map(str, range(tasks))))
        group.cancel_scope.cancel()
    assert result.success, result.error
    return result.branch


def clocks(tasks: int) -> list[float]:
    now = os.times()
    return [seconds * 1_000 / tasks for seconds in (now.elapsed, sum(now[:4]))]


def compare(repo: Path, tasks: int, repeats: int, schedule: str, workers: int) -> str:
    """Return a row of the table, with the median milliseconds for each task."""
    taken, stalls = [], []
    for repeat in range(repeats):
        runner = make_runner(repo, tasks, schedule, workers)
        start = clocks(tasks)
        own = anyio.run(ours, runner, tasks, stalls)
        middle = clocks(tasks)
        theirs = bare(repo, f"{schedule}-{workers}-{repeat}", tasks, workers)
        end = clocks(tasks)
        taken.append(
            [t for a, b, c in zip(start, middle, end, strict=True) for t in (c - b, b - a)]
        )
        assert not git(repo, "diff", own, theirs), "the two ways must end with the same files"
        git(repo, "switch", "-q", "main")
    medians = [statistics.median(column) for column in zip(*taken, strict=True)]
    cells = (f"{a:.0f} | {b:.0f} | {b / a:.2f}" for a, b in (medians[:2], medians[2:]))
    return f"| `{schedule}` | {workers} | {' | '.join(cells)} | {max(stalls):.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5_000)
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"XDG_DATA_HOME": scratch, "GIT_CONFIG_GLOBAL": os.devnull}
        repo = Path(scratch, "repo")
        make_repository(repo, options.files)
        print("| Schedule | Workers | Wall: git | Ours | Ratio | CPU: git | Ours | Ratio | Stall |")
        print("|---" * 9 + "|")
        for case in CASES:
            print(compare(repo, options.tasks, options.repeats, *case), flush=True)


if __name__ == "__main__":
    main()
