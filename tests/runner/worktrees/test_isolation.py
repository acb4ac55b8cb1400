"""Setting a run up in worktrees, and keeping its members inside them."""

import anyio
import anyio.to_thread
import pytest

from teamrunner import (
    AgentDefinition,
    CommandCheck,
    CommandExecutor,
    GitWorktrees,
    PlanError,
    PrivateCopies,
    TeamConfigError,
    TeamMemberOptions,
    current_call,
)
from tests.support.agent_runs import agent_for, calling
from tests.support.isolated import isolated, staffed, subjects
from tests.support.model_server import ModelServer
from tests.support.repositories import (
    branches,
    files_at,
    fingerprint,
    git,
    put,
    worktrees_left,
)
from tests.support.teams import Script, plan, task
from tests.support.verified import own_file, run, runner_of, warnings_in, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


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


@pytest.mark.parametrize("aide", ["session", "team"])
async def test_an_agent_that_a_worker_calls_on_stays_in_the_worktree(repo, aide):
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


async def test_private_copies_never_block_the_event_loop(repo):
    checks = [CommandCheck("ls tests/t.txt")]

    async def worker(prompt):
        await write({"tests/t.txt": "new\n"})
        return await own_file(prompt)

    runner = runner_of(worker, isolation=PrivateCopies(repo), checks=checks, concurrency=2)
    result, _ = await run(runner, "a", "b")
    assert result.changed_files == ["task-1.txt", "task-2.txt", "tests/t.txt"]
