"""Work that does not land is kept, however the run ends."""

import asyncio

import anyio
import anyio.to_thread
import pytest

from teamrunner import (
    GitWorktrees,
    TaskStatus,
    Verdict,
)
from tests.support.isolated import isolated, subjects
from tests.support.repositories import (
    branches,
    files_at,
    fingerprint,
    git,
    put,
    worktrees_left,
)
from tests.support.teams import Script, ids, plan, task
from tests.support.verified import own_file, read, run, runner_of, warnings_in

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
both_back_ends = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


async def test_cancelling_the_asyncio_task_during_a_merged_check_keeps_the_work(repo):
    merging = anyio.Event()

    async def check(task, workspace):
        if await read("a.txt") and await read("b.txt"):
            merging.set()
            await anyio.sleep_forever()
        return Verdict(True)

    runner = isolated(repo, checks=[check], concurrency=2)
    running = asyncio.create_task(run(runner, task("a"), task("b"), run_id="job"))
    await merging.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    (waiting,) = runner.task_board.by_status(TaskStatus.IN_REVIEW)
    assert git(repo, "diff", "--name-only", "main", waiting.branch) == f"{waiting.id}.txt"
    assert (len(subjects(repo, "teamrunner/job")), worktrees_left()) == (1, [])


async def test_rejected_and_replaced_work_is_kept_on_a_branch_that_the_task_names(repo):
    options = {"lead": Script(plan(task("b"))), "max_rounds": 1, "max_replans": 1}
    runner = isolated(repo, reviewer=Script("REJECTED: no"), **options)
    result, _ = await run(runner, task("a"), run_id="job")
    for kept in (*result.replaced_tasks, *result.rejected_tasks):
        assert (kept.branch, kept.commit) == (f"teamrunner-work/job/{kept.id}", None)
        assert git(repo, "diff", "--name-only", "main", kept.branch) == f"{kept.id}.txt"
    assert (len(branches(repo)), subjects(repo, result.branch), worktrees_left()) == (4, [], [])


@both_back_ends
async def test_leaving_a_stream_keeps_what_a_worker_had_written(repo):
    written = anyio.Event()

    async def worker(prompt):
        await own_file(prompt)
        written.set()
        await anyio.sleep_forever()

    async with isolated(repo, worker).stream("The goal", tasks=[task("a")]) as stream:
        await written.wait()
    (cut,) = stream.result.unfinished_tasks
    assert (cut.status, files_at(repo, cut.branch)["a.txt"]) == (TaskStatus.TODO, "done")
    assert worktrees_left() == []


async def test_a_merge_that_fails_ends_the_run_with_the_work_on_its_branch(repo):
    async def reviewer(prompt):
        await anyio.to_thread.run_sync(git, repo, "switch", "teamrunner/job")
        return "APPROVED"

    result, _ = await run(isolated(repo, reviewer=reviewer), task("a"), run_id="job")
    assert (result.stop_reason, subjects(repo, result.branch)) == ("error", [])
    assert "git switch --detach" in result.error
    assert files_at(repo, result.unfinished_tasks[0].branch)["a.txt"] == "done"


async def test_work_that_cannot_be_committed_stays_in_a_worktree_that_is_named(repo):
    put(repo, {".git/info/attributes": "/a.txt filter=broken\n"})
    git(repo, "config", "filter.broken.clean", "cat >/dev/null; false")
    git(repo, "config", "filter.broken.smudge", "cat")
    git(repo, "config", "filter.broken.required", "true")
    result, events = await run(isolated(repo), task("a"))
    assert result.stop_reason == "error"
    assert await read("a.txt", warnings_in(events)[-1].partition(" is in ")[2]) == "done\n"


async def test_a_worktree_that_cannot_be_made_ends_the_run_with_no_fallback(repo):
    worker, before = Script(own_file), fingerprint(repo)
    runner = runner_of(worker, isolation=GitWorktrees(repo, setup="test ! -f a.txt"))
    result, _ = await run(runner, task("a"), task("b", "a"))
    assert (result.stop_reason, ids(result.done_tasks), len(worker.calls)) == ("error", ["a"], 1)
    assert "setup" in result.error
    assert result.unfinished_tasks[0].attempts == 0
    assert (fingerprint(repo), worktrees_left()) == (before, [])
