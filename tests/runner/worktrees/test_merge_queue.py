"""How approved work lands, and what a conflict or a failure after merging leads to."""

import pytest

from teamrunner import (
    AgentDefinition,
    Budget,
    GitWorktrees,
    SQLiteStore,
    Verdict,
    current_call,
)
from tests.support.agent_runs import agent_for
from tests.support.isolated import isolated, subjects
from tests.support.model_server import ModelServer
from tests.support.repositories import (
    branches,
    files_at,
    fingerprint,
    git,
    put,
    worktrees_left,
)
from tests.support.teams import Script, ids, task
from tests.support.verified import own_file, read, run, runner_of, warnings_in, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
both_back_ends = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
both_schedules = pytest.mark.parametrize("schedule", ["rounds", "pipelined"])


async def same_line(prompt):
    """Put the task's id on the one line, and in a redo keep what both sides meant."""
    text = await read("line.txt")
    others = [line for line in text.split() if line.isalpha() and line != "old"]
    return await write({"line.txt": " ".join(sorted({*others, current_call().task.id})) + "\n"})


@both_back_ends
async def test_each_task_lands_as_one_commit_and_the_checkout_is_untouched(repo):
    put(repo, {"line.txt": "stashed\n"})
    git(repo, "stash")
    put(repo, {"line.txt": "not committed\n", ".git/hooks/pre-commit": "#!/bin/sh\nexit 1\n"})
    (repo / ".git/hooks/pre-commit").chmod(0o755)
    git(repo, "config", "commit.gpgsign", "true")
    before = fingerprint(repo)
    tasks = {"id": "a", "description": "Add a file\nand say so"}, task("b", "a")
    result, events = await run(isolated(repo), *tasks, run_id="Job 7")
    assert (result.success, result.branch) == (True, "teamrunner/+job%207")
    assert subjects(repo, result.branch) == ["Add a file", "b"]
    commits = git(repo, "rev-list", "--reverse", f"main..{result.branch}").split()
    assert [(t.branch, t.commit) for t in result.done_tasks] == [
        (result.branch, c) for c in commits
    ]
    assert files_at(repo, result.branch)["line.txt"] == "old"
    assert "uncommitted changes" in warnings_in(events)[0]
    assert (fingerprint(repo), worktrees_left()) == (before, [])
    assert branches(repo) == ["main", result.branch]


@both_schedules
async def test_a_dependent_starts_from_a_head_that_has_what_it_needs(repo, schedule):
    async def worker(prompt):
        await own_file(prompt)
        return f"{await read('a.txt')}"

    runner = isolated(repo, worker, reviewer=Script("APPROVED"), schedule=schedule, concurrency=2)
    result, events = await run(runner, task("a"), task("b", "a"), task("c"))
    assert [task.result for task in result.done_tasks] == ["done\n", "done\n", "None"]
    moves = [(event.type, event.task_id) for event in events]
    assert moves.index(("task_landed", "a")) < moves.index(("task_started", "b"))


@both_schedules
async def test_the_later_of_two_edits_to_one_line_gets_a_free_redo(repo, schedule):
    worker, reviewer = Script(same_line), Script("APPROVED")
    options = {"reviewer": reviewer, "schedule": schedule, "concurrency": 3, "max_rounds": 1}
    result, events = await run(isolated(repo, worker, **options), *map(task, "abc"))
    assert files_at(repo, result.branch)["line.txt"] == "a b c"
    assert (result.success, result.rounds, len(reviewer.prompts)) == (True, 1, 5)
    assert all("conflict in line.txt" in prompt for prompt in worker.prompts[3:])
    assert len({call.key for call in worker.calls + reviewer.calls}) == 10
    # From a bounce on, nothing else lands until that task has.
    queue = [e for e in events if e.type in ("task_bounced", "task_landed")][1:]
    assert [e.type for e in queue] == ["task_bounced", "task_landed"] * 2
    assert [e.task_id for e in queue[::2]] == [e.task_id for e in queue[1::2]]


async def test_a_redos_reply_goes_to_the_reviewer_and_the_result_stays(repo):
    async def worker(prompt):
        await same_line(prompt)
        redo = current_call().task.history[-1].redo
        return "Resolved the conflict." if redo else f"Report on {current_call().task.id}."

    reviewer = Script("APPROVED")
    result, _ = await run(
        isolated(repo, worker, reviewer=reviewer, concurrency=2), *map(task, "ab")
    )
    assert (result.success, result.output) == (True, "Report on a.\n\nReport on b.")
    assert all(text in reviewer.prompts[2] for text in ("Report on", "Resolved the conflict."))


async def test_two_tasks_that_fail_only_together_land_once_the_second_is_fixed(repo):
    async def worker(prompt):
        return (
            await write({"peace.txt": "\n"}) if "fail a check" in prompt else await own_file(prompt)
        )

    async def at_peace(task, workspace):
        assert workspace == current_call().workspace
        both = await read("a.txt") and await read("b.txt")
        return Verdict(not both or bool(await read("peace.txt")), "They clash.")

    runner = isolated(repo, worker, checks=[at_peace], concurrency=2, max_rounds=1)
    result, _ = await run(runner, task("a"), task("b"))
    (redone,) = [task for task in result.done_tasks if task.history[0].redo]
    assert "They clash." in redone.history[0].redo
    assert {"a.txt", "b.txt", "peace.txt"} <= files_at(repo, redone.commit).keys()
    assert len(subjects(repo, result.branch)) == 2


async def test_a_tasks_own_check_runs_again_on_the_merged_files(repo):
    tasks = task("a", check="test ! -f b.txt"), task("b", check="test ! -f a.txt")
    result, _ = await run(isolated(repo, concurrency=2, max_rounds=1), *tasks)
    assert (len(result.done_tasks), len(result.rejected_tasks)) == (1, 1)


async def test_checks_run_once_if_the_head_has_not_moved(repo):
    seen = []

    async def check(task, workspace):
        seen.append(task.id)
        return Verdict(True)

    await run(isolated(repo, checks=[check]), task("a"), task("b", "a"))
    assert seen == ["a", "b"]


@pytest.mark.parametrize("failure", ["I left the markers.", RuntimeError("crashed")])
async def test_a_redo_that_fails_uses_the_attempt_and_the_next_one_is_told_why(repo, failure):
    worker = Script(same_line, same_line, failure, same_line)
    result, _ = await run(isolated(repo, worker, concurrency=2), task("a"), task("b"))
    assert (result.rounds, files_at(repo, result.branch)["line.txt"]) == (2, "a b")
    assert "<<<<<<<" in worker.prompts[3]


async def test_a_redo_with_no_verdict_frees_the_queue_and_its_work_is_kept(repo):
    async def worker(prompt):
        return await (own_file if current_call().task.id == "c" else same_line)(prompt)

    async def reviewer(prompt):
        return "Hmm." if current_call().task.history[-1].redo else "APPROVED"

    result, _ = await run(isolated(repo, worker, reviewer=reviewer), *map(task, "abc"))
    assert (result.stop_reason, ids(result.done_tasks)) == ("error", ["a", "c"])
    assert files_at(repo, result.unfinished_tasks[0].branch)["line.txt"] == "a b"


async def test_a_redo_that_the_budget_holds_back_lets_the_rest_land_and_resumes(repo, tmp_path):
    async def worker(prompt):
        return await (own_file if current_call().task.id == "c" else same_line)(prompt)

    store = SQLiteStore(tmp_path / "runs.db")
    runner = isolated(repo, worker, reviewer=Script("APPROVED"), store=store, max_rounds=1)
    result, _ = await run(runner, *map(task, "abc"), run_id="job", budget=Budget(max_calls=6))
    assert (result.stop_reason, ids(result.done_tasks)) == ("budget", ["a", "c"])
    result = await runner.resume("job", budget=Budget(max_calls=8))
    assert (result.success, files_at(repo, result.branch)["line.txt"]) == (True, "a b")
    assert branches(repo) == ["main", "teamrunner/job"]


async def test_a_landing_whose_judge_the_budget_refuses_is_checked_on_resuming(repo, tmp_path):
    async def judge(task, workspace):
        merged = await read("a.txt") and await read("b.txt")
        return Verdict(not merged or await session.execute("Do they fit?") == "Yes.")

    with ModelServer("Yes.") as server:
        session = agent_for(server).session_for_agent(None, AgentDefinition("judge"))
        runner = isolated(repo, checks=[judge], concurrency=2, store=SQLiteStore(tmp_path / "db"))
        result, _ = await run(runner, *map(task, "ab"), run_id="job", budget=Budget(max_calls=2))
        assert (result.stop_reason, len(subjects(repo, result.branch))) == ("budget", 1)
        result = await runner.resume("job", budget=Budget(max_calls=3))
    assert (result.success, len(server.requests)) == (True, 1)


async def test_a_task_that_changes_nothing_must_pass_its_check_on_the_new_head(repo):
    async def worker(prompt):
        return await own_file(prompt) if current_call().task.id == "a" else "Nothing to do."

    async def check(task, workspace):
        return Verdict(task.id == "a" or not await read("a.txt"))

    runner = isolated(repo, worker, reviewer=Script("APPROVED"), checks=[check], max_rounds=1)
    result, _ = await run(runner, task("a"), task("b"))
    assert (ids(result.done_tasks), ids(result.rejected_tasks)) == (["a"], ["b"])


async def test_a_redo_is_set_up_for_the_work_that_landed_first(repo):
    async def worker(prompt):
        await own_file(prompt)
        return await same_line(prompt)

    async def installed(task, workspace):
        return Verdict(task.id == "a" or await read("a.txt") == await read("deps/a.txt"))

    async def underlining(prompt):
        assert "<<<<<<<" in await read("line.txt")
        return await write({"line.txt": "a\n=======\nb\n"})

    isolation = GitWorktrees(repo, setup="mkdir deps; cp *.txt deps")
    worker = Script(worker, worker, underlining, same_line)
    options = {"reviewer": Script("APPROVED"), "checks": [installed], "max_rounds": 2}
    result, _ = await run(runner_of(worker, isolation=isolation, **options), task("a"), task("b"))
    # The new worktree still knows which file was in conflict.
    assert "conflict markers" in worker.prompts[3]
    assert (result.success, files_at(repo, result.branch)["line.txt"]) == (True, "a b")
