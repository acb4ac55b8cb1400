"""Checks on each task and on the whole goal, with no worktrees."""

import json
import os

import anyio
import pytest

from teamrunner import (
    AgentDefinition,
    AgentTeam,
    Budget,
    CommandCheck,
    FatalError,
    InPlace,
    Permissions,
    SQLiteStore,
    TaskStatus,
    TeamConfig,
    TeamConfigError,
    TeamMemberOptions,
    TeamRunner,
    Verdict,
    current_call,
)
from teamrunner.workspace.sandbox import find_sandbox
from tests.support.agent_runs import agent_for, calling
from tests.support.model_server import ModelServer
from tests.support.teams import Script, echo, ids, plan, task
from tests.support.verified import run, runner_of, says_good, warnings_in

pytestmark = pytest.mark.anyio
one_back_end = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def with_session(server, folder, *, lead=None, reviewer=None, permissions=None, **options):
    """A runner whose worker is the built-in agent."""
    agent = agent_for(server, permissions=permissions)
    runner = TeamRunner.with_agent(
        AgentTeam("t", TeamConfig(max_rounds=1)), agent, folder, **options
    )
    runner.add_worker("worker")
    for role, executor in {"lead": lead, "reviewer": reviewer}.items():
        if executor:
            runner.team.add_member(role, role)
            runner.bind_session(role, executor)
    return runner


async def test_a_failed_check_rejects_the_attempt_at_no_review_cost():
    worker, reviewer = Script("bad", "good"), Script("APPROVED")
    result, _ = await run(runner_of(worker, reviewer=reviewer, checks=[says_good]), "a")
    first, second = result.done_tasks[0].history
    assert first.verdict == Verdict(False, "`says_good` failed\nSay good.")
    assert (first.reviewer_id, first.checks[0].passed) == (None, False)
    assert (second.reviewer_id, second.checks[0].passed) == ("reviewer", True)
    assert "<checks>\nsays_good\n" in worker.prompts[0]
    assert "Say good." in worker.prompts[1]
    assert len(reviewer.prompts) == 1
    assert "`says_good` passed" in reviewer.prompts[0]
    assert result.usage.calls == 3


async def test_with_no_reviewer_the_checks_alone_decide_and_stop_at_the_first_failure():
    seen = []

    async def later(task, workspace):
        seen.append(task.id)
        return Verdict(True)

    result, _ = await run(runner_of(echo, checks=[says_good, later]), task("good"), task("bad"))
    assert (ids(result.done_tasks), ids(result.rejected_tasks)) == (["good"], ["bad"])
    assert (result.stop_reason, result.rounds, seen) == ("max_rounds", 3, ["good"])


async def test_a_function_check_gets_the_runs_context_and_can_report_usage():
    seen, tenant = [], object()

    async def check(subject, workspace):
        call = current_call()
        seen.append((getattr(subject, "id", subject), call.task and call.task.id, call.context))
        call.report_usage(input_tokens=7)
        return Verdict(True)

    runner = runner_of(echo, checks=[check], final_checks=[check])
    result, _ = await run(runner, task("a"), context=tenant)
    assert seen == [("a", "a", tenant), ("did a", None, tenant)]
    assert result.usage.input_tokens == 14


async def raises(task, workspace):
    raise AssertionError("no heading")


async def hangs(task, workspace):
    await anyio.sleep_forever()


@pytest.mark.parametrize(("check", "said"), [(raises, "no heading"), (hangs, "did not end")])
async def test_a_function_check_that_raises_or_hangs_has_not_passed(check, said):
    result, _ = await run(runner_of(echo, checks=[check], call_timeout=0.05, max_rounds=1), "a")
    assert said in result.rejected_tasks[0].feedback


async def returns_true(task, workspace):
    return True


async def is_fatal(task, workspace):
    raise FatalError("the database is gone")


@pytest.mark.parametrize(
    ("check", "said"),
    [
        (returns_true, "must return Verdict"),
        (is_fatal, "the database is gone"),
        (lambda task, workspace: Verdict(True), "must be async"),
    ],
)
async def test_a_broken_check_ends_the_run_and_is_not_the_workers_failure(check, said):
    result, _ = await run(runner_of(echo, checks=[check]), "a")
    (waiting,) = result.unfinished_tasks
    assert (result.stop_reason, waiting.status) == ("error", TaskStatus.IN_REVIEW)
    assert (waiting.result, waiting.attempts) == ("did a", 1)
    assert said in result.error


def not_async(task, workspace):
    return Verdict(True)


@pytest.mark.parametrize("option", ["checks", "final_checks"])
@pytest.mark.parametrize("given", ["pytest", ["pytest"], [not_async], [echo], [None], says_good])
def test_what_is_no_check_is_refused(option, given):
    with pytest.raises(TeamConfigError, match="check"):
        runner_of(echo, **{option: given})


@one_back_end
async def test_a_command_gets_the_result_on_stdin_and_its_end_is_the_feedback():
    worker = Script("bad", "good")
    check = CommandCheck("seq 20000; grep good || { echo Say good.; exit 4; }")
    result, _ = await run(runner_of(worker, checks=[check]), "a")
    feedback = result.done_tasks[0].history[0].verdict.feedback
    assert "failed with exit status 4" in feedback
    assert feedback.endswith("20000\nSay good.")
    assert "\n10000\n" in feedback


@one_back_end
async def test_only_a_command_in_checks_that_fails_before_any_work_gets_a_warning():
    checks = [CommandCheck("true"), CommandCheck("grep good"), says_good]
    runner = runner_of(echo, checks=checks, final_checks=[CommandCheck("grep did")])
    result, events = await run(runner, task("good", check="grep go"))
    (warning,) = warnings_in(events)
    assert '"grep good" fails before any work' in warning
    assert [event.type for event in events[:2]] == ["run_started", "warning"]
    assert result.success


@one_back_end
@pytest.mark.parametrize("place", ["checks", "final_checks", "task"])
async def test_a_command_that_cannot_start_is_refused_before_any_call(place):
    worker, line = Script("done"), "no-such-program -q"
    runner = runner_of(worker, **({} if place == "task" else {place: [CommandCheck(line)]}))
    with pytest.raises(TeamConfigError, match='there is no program "no-such-program"'):
        await run(runner, task("a", check=line if place == "task" else None))
    assert not worker.prompts


@one_back_end
async def test_a_check_in_a_ready_plan_is_the_callers_own_and_binds_only_its_task():
    tasks = task("a", check="grep 'did a'"), task("b", check="grep 'did a'"), task("c")
    result, _ = await run(runner_of(echo, max_rounds=1), *tasks)
    assert (ids(result.done_tasks), ids(result.rejected_tasks)) == (["a", "c"], ["b"])


async def test_a_failed_final_check_keeps_the_work_and_denies_success():
    result, _ = await run(runner_of(echo, final_checks=[says_good]), task("a"))
    assert (result.success, result.stop_reason) == (False, "checks_failed")
    assert (result.output, result.error) == ("did a", "`says_good` failed\nSay good.")


async def test_a_final_check_judges_what_the_lead_wrote():
    runner = runner_of(echo, lead=Script("All good."), synthesize=True, final_checks=[says_good])
    assert (await run(runner, task("a")))[0].success


async def test_final_checks_wait_until_every_task_is_done():
    runner = runner_of(echo, checks=[says_good], final_checks=[is_fatal])
    assert (await run(runner, task("good"), task("bad")))[0].stop_reason == "max_rounds"


def offers_check(lead):
    fields = lead.calls[0].output_schema["properties"]["tasks"]["items"]["properties"]
    assert ('"check"' in lead.prompts[0]) == ("check" in fields)
    return "check" in fields


async def test_a_leads_check_goes_back_if_the_worker_has_no_permissions(tmp_path):
    lead = Script(plan(task("a", check=f"touch {tmp_path}/ran")), plan(task("a")))
    result, events = await run(runner_of(echo, lead=lead))
    assert not offers_check(lead)
    assert "is not allowed to run the check" in lead.prompts[1]
    assert result.success
    assert "checks_started" not in [event.type for event in events]


@one_back_end
@pytest.mark.parametrize(
    ("refused", "said"),
    [
        ("test -f a && rm a", "is not allowed to run the check"),
        ("no-such-program a", 'there is no program "no-such-program"'),
    ],
)
async def test_a_leads_check_must_be_allowed_and_able_to_start(tmp_path, refused, said):
    lead = Script(*(plan(task("a", check=line)) for line in (refused, "test -f a")))
    allowed = Permissions(allow=["bash(test *)", "bash(no-such-program *)"])
    with ModelServer(calling(("write", {"path": "a", "content": "a"}))) as server:
        result, _ = await run(with_session(server, tmp_path, lead=lead, permissions=allowed))
    assert offers_check(lead)
    assert said in lead.prompts[1]
    assert [(c.name, c.passed) for c in result.done_tasks[0].history[0].checks] == [
        ("test -f a", True)
    ]


@one_back_end
@pytest.mark.parametrize("rules", [{"deny": ["bash"]}, {"ask": ["bash"]}])
async def test_the_lead_is_not_offered_a_check_that_would_never_be_allowed(tmp_path, rules):
    lead = Script(plan("a"))
    with ModelServer("Done.") as server:
        await run(with_session(server, tmp_path, lead=lead, permissions=Permissions(**rules)))
    assert not offers_check(lead)


@one_back_end
async def test_the_reviewer_sees_the_tools_that_were_really_called(tmp_path):
    reviewer = Script("APPROVED")
    calls = ("write", {"path": "out.txt", "content": "hi"}), ("read", {"path": "missing"})
    with ModelServer(calling(*calls)) as server:
        check = CommandCheck("cat out.txt")
        await run(with_session(server, tmp_path, reviewer=reviewer, checks=[check]), "a")
    assert f"write {json.dumps(calls[0][1])} -> ok" in reviewer.prompts[0]
    assert 'read {"path": "missing"} -> failed' in reviewer.prompts[0]
    assert "`cat out.txt` passed\nhi" in reviewer.prompts[0]


@one_back_end
async def test_checks_and_reviewer_use_the_folder_of_the_worker_that_did_the_task(tmp_path):
    reviewer, seen = Script("APPROVED"), []

    async def check(task, workspace):
        seen.append(workspace)
        return Verdict(True)

    (own := tmp_path / "own").mkdir()
    with ModelServer("Done.") as server:
        runner = with_session(server, tmp_path, reviewer=reviewer, checks=[check])
        member = runner.add_worker("worker", TeamMemberOptions(workspace=own))
        await run(runner, task("a", assignee=member))
    assert seen == [own] == [call.workspace for call in reviewer.calls]


@one_back_end
async def test_a_command_runs_in_the_sandbox(tmp_path, require):
    require(await find_sandbox(), "bubblewrap")
    (inside := tmp_path / "inside").mkdir()
    with ModelServer("Done.") as server:
        check = CommandCheck("touch here ../outside; true")
        await run(with_session(server, inside, final_checks=[check], isolation=InPlace()), "a")
    assert (inside / "here").exists()
    assert not (tmp_path / "outside").exists()


@pytest.fixture
def venv_here(monkeypatch, tmp_path):
    for name in ("bin", "lib"):
        (tmp_path / ".venv" / name).mkdir(parents=True)
    (tmp_path / ".venv/lib64").symlink_to("lib")
    monkeypatch.setenv("PATH", str(tmp_path / ".venv/bin"), prepend=os.pathsep)


@one_back_end
async def test_with_no_workspace_a_command_runs_here_beside_an_active_venv(venv_here):
    result, _ = await run(runner_of(echo, checks=[CommandCheck("test -d .venv/lib64")]), "a")
    assert result.success


@one_back_end
@pytest.mark.parametrize("place", ["checks", "final_checks", "approve_plan"])
async def test_a_judge_that_the_budget_refuses_stops_the_run_until_it_gets_more(tmp_path, place):
    asked = []

    async def judge(*_):
        asked.append(place)
        if len(asked) > 5:
            raise FatalError("asked again and again")
        return Verdict(await session.execute("Is it right?") == "Yes.")

    with ModelServer("Yes.") as server:
        agent = agent_for(server)
        session = agent.session_for_agent(None, AgentDefinition("judge", prompt="Judge. " * 2_000))
        options = {"approve_plan": judge} if place == "approve_plan" else {}
        checks = {} if options else {place: [judge]}
        runner = runner_of(echo, store=SQLiteStore(tmp_path / "runs.db"), **checks)
        budget = Budget(max_total_tokens=10_000)
        result, _ = await run(runner, "a", run_id="job", budget=budget, **options)
        assert (result.stop_reason, len(asked), len(server.requests)) == ("budget", 1, 0)
        result = await runner.resume("job", budget=Budget(max_total_tokens=100_000), **options)
    assert (result.success, result.rounds, len(asked)) == (True, 1, 2)
