"""Sixteen workers and sixty tasks that get in each other's way, on a real repository.

TEAMRUNNER_STRESS_SEEDS=N runs N seeds of each test. A seed fixes the tasks, their faults and the
moment of cancellation; how the calls interleave is left to the machine.
"""

import os
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio
import anyio.to_thread
import pytest

from teamrunner import CommandCheck, GitWorktrees, Verdict, current_call
from tests.support.repositories import (
    branches,
    fingerprint,
    git,
    isolate,
    make_repository,
    put,
    worktrees_left,
)
from tests.support.teams import ids, task
from tests.support.verified import runner_of

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
SEEDS = int(os.environ.get("TEAMRUNNER_STRESS_SEEDS") or 0)
WORKERS, TASKS, LISTS = 16, 60, 12
MARKERS = ("<<<<<<<", "=======", ">>>>>>>")
FAULTS = ("check", "review", "error", "protected", "markers")


def problem_in(files):
    """The check. Two tasks that take one ticket merge cleanly, and fail it only together."""
    tickets = [text for name, text in files.items() if name.startswith("tickets/")]
    if len(set(tickets)) < len(tickets):
        return "Two tasks have one ticket."
    return "It is broken." if any("BROKEN" in text for text in files.values()) else None


def files_in(folder):
    paths = (path for name in ("lists", "tickets") for path in (folder / name).iterdir())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def files_by_commit(repo, branch):
    commits = git(repo, "rev-list", "--reverse", branch).split()
    found = {commit: {} for commit in commits}
    for line in git(repo, "grep", "", *commits).splitlines():
        commit, name, text = line.split(":", 2)
        found[commit][name] = found[commit].get(name, "") + text + "\n"
    return found


class Crowd:
    """Each task adds its id to the end of a shared list, and some also take a free ticket."""

    def __init__(self, seed):
        dice = random.Random(seed)
        self.tasks, self.lists, self.faults, self.ticketed = [], {}, {}, set()
        for number in range(TASKS):
            id_ = f"t{number}"
            needs = [f"t{dice.randrange(number)}"] if number and dice.random() < 0.4 else []
            self.tasks.append(task(id_, *needs))
            self.lists[id_] = f"lists/{dice.randrange(LISTS)}"
            self.faults[id_] = FAULTS[number // 3 % 5] if number % 3 == 0 else None
            self.ticketed |= {id_} if dice.random() < 0.2 else set()
        self.written = set()

    def _fault(self, call):
        return self.faults[call.task.id] if call.attempt == 1 else None

    async def work(self, prompt):
        call = current_call()
        await anyio.to_thread.run_sync(self._edit, call)
        if self._fault(call) == "error":
            raise RuntimeError("the worker fell over")
        return "Done."

    def _edit(self, call):
        id_, files, fault = call.task.id, files_in(call.workspace), self._fault(call)
        assert all(needed in files[self.lists[needed]].split() for needed in call.task.depends_on)
        lines = files[self.lists[id_]].splitlines()
        if fault != "markers":
            lines = [line for line in lines if not line.startswith((*MARKERS, "BROKEN", "SLOPPY"))]
        extra = {"check": ["BROKEN"], "review": ["SLOPPY"], "markers": ["<<<<<<< mine"]}
        lines = dict.fromkeys([*lines, id_, *extra.get(fault, ())])
        edits = {self.lists[id_]: "\n".join(lines) + "\n"}
        edits["rules"] = "lax\n" if fault == "protected" else "strict\n"
        if id_ in self.ticketed:
            taken = {text for name, text in files.items() if name != f"tickets/{id_}"}
            edits[f"tickets/{id_}"] = next(f"{n}\n" for n in range(99) if f"{n}\n" not in taken)
        put(call.workspace, edits)
        self.written.add(id_)

    async def check(self, task, workspace):
        problem = problem_in(await anyio.to_thread.run_sync(files_in, workspace))
        return Verdict(not problem, problem or "")

    async def review(self, prompt):
        return "REJECTED: it is sloppy" if "\n+SLOPPY" in prompt else "APPROVED"

    def runner(self, repo, seed, *checks):
        return runner_of(
            self.work,
            reviewer=self.review,
            concurrency=WORKERS,
            isolation=GitWorktrees(repo, protect=["rules"]),
            checks=[self.check, *checks],
            schedule=("pipelined", "rounds")[seed % 2],
            max_tasks=TASKS,
            max_rounds=2,
        )

    def verify(self, repo, board):
        """Assert all that must hold for what has landed, and for what has not."""
        done = {task.commit: task.id for task in board if task.status == "done"}
        (_, before), *history = files_by_commit(repo, "teamrunner/job").items()
        assert sorted(commit for commit, _ in history) == sorted(done)
        landed = []
        for commit, files in history:
            landed.append(done[commit])
            assert problem_in(files) is None
            assert files["rules"] == before["rules"]
            for name in (name for name in before if name.startswith("lists/")):
                # No more and no less, so no marker and nothing that a reviewer turned down.
                wanted = ["start", *(id_ for id_ in landed if self.lists[id_] == name)]
                assert sorted(files[name].splitlines()) == sorted(wanted)
            assert all(f"tickets/{id_}" in files for id_ in self.ticketed.intersection(landed))
        kept = [task for task in board if task.id in self.written and task.id not in landed]
        for each in kept:
            assert each.id in git(repo, "show", f"{each.branch}:{self.lists[each.id]}").split()
        assert set(branches(repo)) == {"main", "teamrunner/job", *(each.branch for each in kept)}
        assert worktrees_left() == []


@pytest.fixture
def repo(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    files = {f"lists/{number}": "start\n" for number in range(LISTS)}
    repo = make_repository(tmp_path / "repo", files | {"rules": "strict\n", "tickets/first": "0\n"})
    put(repo, {"lists/0": "mine, and not committed\n", "notes.txt": "untracked\n"})
    before = fingerprint(repo)
    yield repo
    assert fingerprint(repo) == before


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("seed", range(SEEDS or 1))
async def test_every_task_lands_and_every_commit_is_sound(repo, seed):
    crowd = Crowd(seed)
    result = await crowd.runner(repo, seed).run_until_done("All", tasks=crowd.tasks, run_id="job")
    assert ids(result.done_tasks) == list(crowd.lists), result.error or result.rejected_tasks
    crowd.verify(repo, result.done_tasks)
    # Only a task's own fault cost it an attempt, and every kind of trouble came up.
    assert all(task.attempts == 1 + bool(crowd.faults[task.id]) for task in result.done_tasks)
    redos = (attempt.redo for task in result.done_tasks for attempt in task.history)
    reasons = Counter("conflict" if "CONFLICT" in why else "check" for why in redos if why)
    assert reasons.keys() == {"conflict", "check"}


def processes_with(word):
    """Return each process that has the word in its command or its folder. It sees Linux's only."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found.append(
                os.fsdecode((process / "cmdline").read_bytes()) + os.readlink(process / "cwd")
            )
    return [line for line in found if word in line]


@pytest.mark.parametrize(
    ("seed", "anyio_backend"), [(n, ("asyncio", "trio")[n // 2 % 2]) for n in range(SEEDS or 3)]
)
async def test_cancellation_at_any_moment_leaves_sound_commits_and_nothing_else(repo, seed):
    crowd, dice = Crowd(seed), random.Random(seed)
    # Counted from a landing, or the first seeds would all stop before there is any.
    landings = (0, 1, 3)[seed] if seed < 3 else dice.randrange(1, min(3 * seed, 45))
    events = dice.randrange(15 if landings else 100)
    runner = crowd.runner(repo, seed, CommandCheck(f"sleep 0.02; : {repo.parent}"))

    def count(event):
        nonlocal landings, events
        if landings:
            landings -= event.type == "task_landed"
        elif (events := events - 1) == -1:
            scope.deadline = anyio.current_time() + dice.uniform(0, 0.05)

    with anyio.CancelScope() as scope:
        await runner.run_until_done("All", tasks=crowd.tasks, run_id="job", on_event=count)
    assert scope.cancelled_caught
    assert processes_with(str(repo.parent)) == []
    crowd.verify(repo, list(runner.task_board))
