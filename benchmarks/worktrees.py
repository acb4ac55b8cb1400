"""The time that worktrees add to each task, beside the bare git commands.

    python benchmarks/worktrees.py [--files 5000] [--tasks 20] [--repeats 3]

Each task edits one file and adds one. Tasks are started in waves and then land in turn, so in a
wave of more than one the head has moved. Opening and closing the run are part of our time.
CPU time counts child processes, and is the steadier figure on a busy machine.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import anyio

from teamrunner.workspace.git import GitWorktrees, Landed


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


def bare(repo: Path, name: str, waves: list[range]) -> str:
    """Merge in the checkout itself, which spares these commands a worktree for the branch."""
    git(repo, "switch", "-qc", name)
    for wave in waves:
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


async def ours(repo: Path, name: str, waves: list[range]) -> str:
    async def verify(path: Path) -> None:
        return None

    async with GitWorktrees(repo, protect=["tests/**"])._open(name) as run:
        for wave in waves:
            for task in wave:
                edit(await run.workspace(str(task)), task)
                await run.snapshot(str(task))
                await run.workspace(str(task), judging=True)
            for task in wave:
                assert isinstance(await run.land(str(task), f"Task {task}", verify), Landed)
    return run.branch


def clocks() -> tuple[float, float]:
    now = os.times()
    return now.elapsed, sum(now[:4])


def compare(repo: Path, tasks: int, width: int, repeats: int) -> list[list[float]]:
    """Return the median wall and CPU milliseconds for each task: the bare commands', and ours."""
    waves = [range(at, min(at + width, tasks)) for at in range(0, tasks, width)]
    times: list[list[list[float]]] = [[], []]
    for repeat in range(repeats):
        name, trees = f"run-{width}-{repeat}", set()
        for way, taken in zip((bare, lambda *args: anyio.run(ours, *args)), times, strict=True):
            start = clocks()
            branch = way(repo, name, waves)
            taken.append([(b - a) * 1_000 / tasks for a, b in zip(start, clocks(), strict=True)])
            trees.add(git(repo, "rev-parse", branch + "^{tree}"))
            git(repo, "switch", "-q", "main")
        assert len(trees) == 1, "the two ways must end with the same files"
    return [list(map(statistics.median, zip(*taken, strict=True))) for taken in times]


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
        print("| Tasks at once | Wall ms: git | Ours | Ratio | CPU ms: git | Ours | Ratio |")
        print("|---" * 7 + "|")
        for width in sorted({1, min(4, options.tasks), options.tasks}):
            theirs, own = compare(repo, options.tasks, width, options.repeats)
            cells = (f"{a:.0f} | {b:.0f} | {b / a:.2f}" for a, b in zip(theirs, own, strict=True))
            print(f"| {width} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
