"""What a task's private copy costs, beside `git worktree add` on the same repository.

    python -m benchmarks.copies [--files 50000] [--tasks 6]

The tasks form a chain, and each edits one file and adds one while the user edits another. A copy
is the time from a task's start to its worker's call. The rest is recording and landing its change.
"""

import argparse
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import anyio
import anyio.to_thread

from benchmarks.worktrees import edit, git, make_repository
from teamrunner import AgentTeam, PrivateCopies, SQLiteStore, TeamRunner, current_call


async def run(repo: Path, store: SQLiteStore, numbers: range) -> tuple[float, list[float], float]:
    """Return the seconds until the first worker is called, of each later copy, and of a task."""
    called: list[float] = []

    async def worker(prompt: str) -> str:
        called.append(time.time())
        call = current_call()
        await anyio.to_thread.run_sync(edit, call.workspace, int(call.task.id))
        await anyio.Path(repo, "notes.txt").write_text(call.task.id)
        return "Done."

    runner = TeamRunner(AgentTeam("benchmark"), isolation=PrivateCopies(repo), store=store)
    runner.team.add_member("worker", "worker")
    runner.bind_session("worker", worker)
    tasks = [
        {"id": number, "description": "Edit", "depends_on": [number - 1] * (number > numbers[0])}
        for number in numbers
    ]
    began = time.time()
    async with runner.stream("Edit", tasks=tasks) as events:
        started = [event.time async for event in events if event.type == "task_started"]
    assert len(events.result.changed_files) == 2 * len(numbers), events.result.error
    copies = [call - start for start, call in zip(started, called, strict=True)]
    whole = statistics.median(after - before for before, after in pairwise(called))
    return called[0] - began, copies[1:], whole


def worktree_add(repo: Path, number: int) -> float:
    began = time.time()
    git(repo, "worktree", "add", "-q", "--detach", str(repo.parent / f"tree{number}"))
    return time.time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--tasks", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"XDG_DATA_HOME": scratch, "GIT_CONFIG_GLOBAL": os.devnull}
        repo, store = Path(scratch, "repo"), SQLiteStore(Path(scratch, "runs.db"))
        make_repository(repo, options.files)
        theirs = statistics.median(worktree_add(repo, number) for number in range(3))
        first, copies, whole = anyio.run(run, repo, store, range(options.tasks))
        again, *_ = anyio.run(run, repo, store, range(options.tasks, options.tasks + 2))
    rows = {
        "`git worktree add`": theirs,
        "The first copy of a folder's first run": first,
        "The first copy of a later run": again,
        "A copy that an earlier task has used": statistics.median(copies),
        "A whole task in such a copy, with its landing": whole,
    }
    print("| | Seconds | Ratio |\n|---|---|---|")
    for name, seconds in rows.items():
        print(f"| {name} | {seconds:.2f} | {seconds / theirs:.2f} |")


if __name__ == "__main__":
    main()
