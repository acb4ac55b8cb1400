"""Whole runs in worktrees of real repositories."""

import asyncio
import os
import subprocess
import sys
import sysconfig
import venv

import anyio
import anyio.to_thread
import pytest

from teamrunner import (
    AgentDefinition,
    AgentTeam,
    Budget,
    CommandCheck,
    CommandExecutor,
    GitWorktrees,
    PlanError,
    SQLiteStore,
    TaskStatus,
    TeamConfig,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    Verdict,
    current_call,
)
from tests.support.agent_runs import APPROVAL, agent_for, calling
from tests.support.model_server import ModelServer, Reply
from tests.support.repositories import (
    branches,
    commit,
    files_at,
    fingerprint,
    git,
    isolate,
    make_repository,
    put,
    worktrees_left,
)
from tests.support.teams import Script, ids, plan, task
from tests.support.verified import own_file, read, run, runner_of, warnings_in, write

pytestmark = pytest.mark.anyio
both_back_ends = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
both_schedules = pytest.mark.parametrize("schedule", ["rounds", "pipelined"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def repo(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    files = {"line.txt": "old\n", "src/a.txt": "a\n", "tests/t.txt": "t\n", ".gitignore": "deps/\n"}
    return make_repository(tmp_path / "my project", files)


def isolated(repo, worker=own_file, *, protect=(), **options):
    return runner_of(worker, isolation=GitWorktrees(repo, protect=protect), **options)


def staffed(server, repo, *, workspace=True, **options):
    team, folder = AgentTeam("team", TeamConfig(max_rounds=1)), repo if workspace else None
    isolation = GitWorktrees(repo)
    runner = TeamRunner.with_agent(team, agent_for(server), folder, isolation=isolation, **options)
    runner.add_worker("worker")
    return runner


def subjects(repo, branch):
    return git(repo, "log", "--reverse", "--format=%s", f"main..{branch}").splitlines()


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


async def test_two_tasks_that_fail_only_together_land_once_the_second_is_mended(repo):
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


async def test_a_worker_who_only_claims_that_the_tests_pass_fails_the_check(repo):
    with ModelServer("I wrote out.txt and the tests pass.") as server:
        result, _ = await run(staffed(server, repo, checks=[CommandCheck("cat out.txt")]), "a")
    assert "No such file" in result.rejected_tasks[0].feedback
    assert (result.success, subjects(repo, result.branch)) == (False, [])


async def test_the_reviewer_of_a_mere_claim_sees_no_change_and_no_tool_call(repo):
    with ModelServer(["I wrote out.txt and the tests pass.", APPROVAL]) as server:
        runner = staffed(server, repo)
        runner.add_reviewer("reviewer")
        result, _ = await run(runner, "a")
    assert "<diff>\nNo file was changed.\n</diff>" in server.requests[1].prompt
    assert "<tool-calls>\nNo tool was called.\n</tool-calls>" in server.requests[1].prompt
    assert result.done_tasks[0].commit is None


async def test_a_built_in_reviewer_reads_the_attempts_worktree_and_sees_its_diff(repo):
    def model(request):
        if "write" in request.tools:
            return calling(("write", {"path": "line.txt", "content": "new\n"}))(request)
        if not request.tool_results:
            return Reply(tool_calls=[("read", {"path": "line.txt"})])
        return APPROVAL

    with ModelServer(model) as server:
        runner = staffed(server, repo)
        runner.add_reviewer("reviewer")
        result, _ = await run(runner, "a")
    assert "-old\n+new" in server.requests[2].prompt
    assert "new" in server.requests[-1].tool_results[0]
    assert (result.success, (repo / "line.txt").read_text()) == (True, "old\n")


@pytest.mark.parametrize("aide", ["session", "team"])
async def test_an_aide_that_a_worker_calls_on_stays_in_the_worktree(repo, aide):
    async def worker(prompt):
        if aide == "session":
            return await session.execute("Write it.")
        return (await inner.run_until_done("Help", tasks=["Write it."])).output

    before = fingerprint(repo)
    with ModelServer(calling(("write", {"path": "new.txt", "content": "new"}))) as server:
        session = agent_for(server).session_for_agent(repo / "src", AgentDefinition("aide"))
        inner = runner_of(session)
        result, _ = await run(isolated(repo, worker), "a")
    assert fingerprint(repo) == before
    assert "src/new.txt" in files_at(repo, result.branch)


async def test_what_checks_and_reviewers_write_does_not_land(repo):
    async def reviewer(prompt):
        assert await read("report.txt") is None
        await write({"a.txt": "meddled\n"})
        return "APPROVED"

    checks = [CommandCheck("touch report.txt")]
    result, _ = await run(isolated(repo, reviewer=reviewer, checks=checks), task("a"))
    assert git(repo, "diff", "--name-only", "main", result.branch) == "a.txt"
    assert files_at(repo, result.branch)["a.txt"] == "done"


async def test_a_change_to_a_protected_path_rejects_the_attempt_before_its_review(repo):
    worker = Script(
        lambda _: write({"tests/t.txt": "easier\n", "a.txt": "a\n"}),
        lambda _: write({"tests/t.txt": "t\n"}),
    )
    reviewer = Script("APPROVED")
    result, _ = await run(isolated(repo, worker, reviewer=reviewer, protect=["tests/**"]), "a")
    assert 'protected paths: "tests/t.txt"' in worker.prompts[1]
    assert (result.rounds, len(reviewer.prompts)) == (2, 1)
    assert git(repo, "diff", "--name-only", "main", result.branch) == "a.txt"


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


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no repository", "not in a git checkout"),
        ("no commits", "has no commits"),
        ("base", "is not a commit"),
        ("setup", "failed with status 3"),
        ("check", "cannot start"),
    ],
)
async def test_a_wrong_set_up_is_refused_before_any_call_with_nothing_changed(repo, fault, said):
    (folder := repo.parent / "other").mkdir()
    if fault == "no commits":
        git(folder, "init", "-q")
    options = {"base": {"base": "mian"}, "setup": {"setup": "exit 3"}}.get(fault, {})
    isolation = GitWorktrees(folder if fault.startswith("no ") else repo, **options)
    lead, before = Script(plan("a")), (fingerprint(repo), fingerprint(folder))
    checks = [CommandCheck("no-such-program")] if fault == "check" else []
    with pytest.raises(TeamConfigError, match=said):
        await run(runner_of(own_file, lead=lead, isolation=isolation, checks=checks))
    assert (fingerprint(repo), fingerprint(folder)) == before
    assert (lead.prompts, branches(repo), worktrees_left()) == ([], ["main"], [])


async def test_a_run_that_gets_no_plan_leaves_no_branch(repo):
    with pytest.raises(PlanError):
        await run(isolated(repo, lead=Script("Gladly.")))
    assert (branches(repo), worktrees_left()) == (["main"], [])


async def test_a_member_with_a_workspace_of_its_own_is_refused(repo, tmp_path):
    with ModelServer("Done.") as server:
        runner = staffed(server, repo)
        runner.add_worker("worker", TeamMemberOptions(workspace=tmp_path))
        with pytest.raises(TeamConfigError, match="has a workspace of its own"):
            await run(runner, "a")
    assert (server.requests, branches(repo)) == ([], ["main"])


async def test_a_team_that_can_change_no_file_gets_a_warning(repo):
    with ModelServer("Done.") as server:
        _, events = await run(staffed(server, repo, workspace=False), "a")
    assert "no worker has a tool" in warnings_in(events)[0]


async def test_the_lead_and_final_checks_see_the_head_and_a_new_plan_mends_it(repo):
    seen = []

    async def lead(prompt):
        seen.append(await read("a.txt"))
        return plan(task("ab"[len(seen) - 1]))

    final_checks = [CommandCheck("cat a.txt b.txt")]
    result, _ = await run(isolated(repo, lead=lead, final_checks=final_checks, max_replans=1))
    assert (seen, result.success) == ([None, "done\n"], True)
    assert subjects(repo, result.branch) == ["a", "b"]


async def test_the_warning_about_a_failing_check_is_about_the_base_not_the_checkout(repo):
    put(repo, {"a.txt": "only here\n"})
    result, events = await run(isolated(repo, checks=[CommandCheck("cat a.txt")]), task("a"))
    assert ("fails before any work" in warnings_in(events)[1], result.success) == (True, True)


async def test_a_command_line_agent_works_in_its_worktree_and_may_commit(repo):
    before = fingerprint(repo)
    line = "cat > prompt.txt; git add -A; git commit -qm Mine; git branch mine; echo Done."
    result, _ = await run(isolated(repo, CommandExecutor(["sh", "-c", line])), "Save the prompt")
    assert "<task>\nSave the prompt" in files_at(repo, result.branch)["prompt.txt"]
    assert subjects(repo, result.branch) == ["Save the prompt"]
    assert fingerprint(repo) == before


async def test_a_subfolder_gets_its_setup_and_shared_folders_and_neither_lands(repo):
    put(repo, {"src/deps/lib.txt": "lib\n"})
    options = {"setup": "echo $WORD > made.txt", "env": {"WORD": "hi"}, "share": ["deps"]}
    checks = [CommandCheck("grep hi made.txt && cat deps/lib.txt")]
    runner = runner_of(own_file, isolation=GitWorktrees(repo / "src", **options), checks=checks)
    result, _ = await run(runner, task("b"), task("c"))
    assert git(repo, "diff", "--name-only", "main", result.branch) == "src/b.txt\nsrc/c.txt"


async def test_two_runs_at_once_on_one_repository_each_get_a_branch(repo):
    results, arrived, all_here = {}, [], anyio.Event()

    async def worker(prompt):
        arrived.append(current_call().workspace)
        if len(arrived) == 4:
            all_here.set()
        await all_here.wait()
        return await write({f"{current_call().run_id}-{current_call().task.id}": "\n"})

    async def one(run_id):
        results[run_id], _ = await run(runner, task("a"), task("b"), run_id=run_id)

    runner = isolated(repo, worker, concurrency=2)
    async with anyio.create_task_group() as group:
        group.start_soon(one, "x")
        group.start_soon(one, "y")
    for run_id in "xy":
        changed = git(repo, "diff", "--name-only", "main", results[run_id].branch)
        assert changed.split() == [f"{run_id}-a", f"{run_id}-b"]
    assert (len(set(arrived)), worktrees_left()) == (4, [])


@pytest.fixture
def editable_python(repo):
    """A venv in the checkout, where the checkout's `src` is installed editable."""
    commit(repo, {"src/answer.py": "VALUE = 42\n", ".gitignore": ".venv/\n"})
    venv.create(repo / ".venv", symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": repo / ".venv"})
    put(repo, {os.path.join(packages, "answer.pth"): f"{repo / 'src'}\n"})
    python = repo / ".venv" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    subprocess.run([python, "-Bc", "import answer"], check=True)
    return python


async def test_checks_import_the_worktrees_code_not_an_editable_install(repo, editable_python):
    check = CommandCheck([editable_python, "-c", "import answer; assert answer.VALUE == 42"])
    worker = Script(lambda _: write({"src/answer.py": "VALUE = 41\n"}))
    isolation = GitWorktrees(repo, share=[".venv"])
    runner = runner_of(worker, isolation=isolation, checks=[check], max_rounds=1)
    result, events = await run(runner, "Break it")
    assert warnings_in(events) == []
    assert "AssertionError" in result.rejected_tasks[0].feedback
