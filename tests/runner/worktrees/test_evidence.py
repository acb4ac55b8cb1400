"""What checks, reviewers and the lead see of the work, and what may not land."""

import os
import subprocess
import sys
import sysconfig
import venv

import pytest

from teamrunner import (
    CommandCheck,
    GitWorktrees,
)
from tests.support.agent_runs import APPROVAL, calling
from tests.support.isolated import isolated, staffed, subjects
from tests.support.model_server import ModelServer, Reply
from tests.support.repositories import (
    commit,
    files_at,
    git,
    put,
)
from tests.support.teams import Script, plan, task
from tests.support.verified import read, run, runner_of, warnings_in, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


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


async def test_the_lead_and_final_checks_see_the_head_and_a_new_plan_fixes_it(repo):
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


async def test_a_worker_hears_that_its_ignored_file_was_gone_when_a_check_failed(repo):
    worker = Script(lambda _: write({"deps/new.txt": "new\n"}))
    checks = [CommandCheck("test -f deps/new.txt")]
    result, _ = await run(isolated(repo, worker, checks=checks, max_rounds=1), "a")
    assert 'ignored by git or empty: "deps"' in result.rejected_tasks[0].feedback


async def test_work_that_is_nothing_but_ignored_files_gets_a_warning(repo):
    _, events = await run(isolated(repo, Script(lambda _: write({"deps/new.txt": "new\n"}))), "a")
    (warning,) = warnings_in(events)
    assert '"task-1" left only' in warning
    assert '"deps"' in warning
