"""The grade that done work gets, and a grade that is required."""

import pytest

from teamrunner import (
    Agent,
    Consensus,
    InPlace,
    Permissions,
    SQLiteStore,
    TeamConfig,
    TeamConfigError,
    TeamRunner,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.teams import Script, plan, task
from tests.support.verified import run, runner_of, says_good

pytestmark = pytest.mark.anyio


def grades(result):
    return [each.assurance for each in result.done_tasks], result.assurance


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (["checked", "unverified"], "unverified")),
        ({"reviewer": Script("APPROVED")}, (["checked", "reviewed"], "reviewed")),
        ({"checks": [says_good]}, (["checked", "checked"], "checked")),
        ({"final_checks": [says_good]}, (["checked", "unverified"], "checked")),
    ],
)
async def test_a_result_has_its_weakest_grade_unless_final_checks_pass(options, expected):
    result, _ = await run(runner_of(Script("good"), **options), task("a", check="true"), task("b"))
    assert grades(result) == expected


async def test_an_output_that_nobody_judged_is_unverified():
    runner = runner_of(Script("good"), lead=Script("All good"), synthesize=True)
    result, _ = await run(runner, task("a", check="true"))
    assert grades(result) == (["checked"], "unverified")


def led(folder, check, require=None, **options):
    """A team whose lead gives the check, and whose worker writes made.txt."""

    def work(request):
        wrote = request.messages[-1].role == "tool"
        return "Made it." if wrote else tool_call("write", path="made.txt", content="x")

    agent = Agent(ScriptedModel(work), permissions=Permissions(allow=["bash"]))
    runner = TeamRunner.create(
        agent, workspace=folder, config=TeamConfig(require=require), **options
    )
    runner.bind_session("lead", Script(plan(task("a", check=check))))
    runner.bind_session("reviewer", Script("REJECTED: again", "APPROVED"))
    return runner


@pytest.mark.parametrize("options", [{}, {"isolation": InPlace()}])
@pytest.mark.parametrize(
    ("check", "grade"), [("test -f made.txt", "checked"), ("true", "reviewed")]
)
async def test_a_leads_check_counts_only_if_it_failed_before(tmp_path, options, check, grade):
    result, events = await run(led(tmp_path, check, **options))
    assert (grades(result), result.rounds) == (([grade], grade), 2)
    (baseline,) = (each for each in events if each.type == "baseline_checked")
    assert baseline.check.passed == (grade == "reviewed")


async def test_a_leads_check_that_passed_before_lets_no_lone_candidate_through(tmp_path):
    consensus = Consensus(2, key=lambda task, workspace: len(task.history[-1].candidates))
    result, _ = await run(led(tmp_path, "true", consensus=consensus))
    assert (result.stop_reason, result.changed_files) == ("max_rounds", [])


async def test_what_a_check_writes_before_the_work_does_not_land(tmp_path):
    result, _ = await run(led(tmp_path, "touch litter.txt && test -f made.txt"))
    assert (result.assurance, result.changed_files) == ("checked", ["made.txt"])


async def test_a_result_below_the_grade_is_done_once_a_final_check_passes(tmp_path):
    (folder := tmp_path / "work").mkdir()
    store = SQLiteStore(tmp_path / "runs.db")
    result, _ = await run(led(folder, "true", "checked", store=store), run_id="r")
    assert (result.success, result.stop_reason) == (False, "low_assurance")
    assert 'the lead\'s check for "a" passed before any work' in result.error

    async def is_made(output, workspace):
        return await says_good("good", workspace)

    again = await led(folder, "true", "checked", store=store, final_checks=[is_made]).resume("r")
    assert (again.success, again.assurance, again.usage) == (True, "checked", result.usage)


async def test_a_check_that_comes_with_a_follow_up_grades_only_the_new_work(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    await run(runner_of(Script("good"), store=store), "a", run_id="r")
    later = runner_of(Script("good"), store=store, checks=[says_good])
    result = await later.resume("r", message="More")
    assert grades(result) == grades(await store.result("r"))
    assert grades(result) == (["unverified", "checked"], "unverified")


@pytest.mark.parametrize(
    ("require", "options", "tasks"),
    [
        ("reviewed", {}, ["a"]),
        ("agreed", {"reviewer": Script("APPROVED")}, ["a"]),
        ("checked", {}, [task("a", check="true"), task("b")]),
        ("checked", {"lead": Script("x"), "synthesize": True}, [task("a", check="true")]),
        ("checked", {"lead": Script("x")}, []),
    ],
)
async def test_a_grade_out_of_reach_is_refused_before_any_call(require, options, tasks):
    worker = Script("good")
    with pytest.raises(TeamConfigError, match=f'require="{require}" cannot be met.*; add '):
        await run(runner_of(worker, require=require, **options), *tasks)
    assert not worker.calls


async def test_an_inner_teams_grade_out_of_reach_is_refused_before_the_outer_plan():
    lead = Script(plan(task("a")))
    with pytest.raises(TeamConfigError, match="cannot be met"):
        await run(runner_of(runner_of(Script("good"), require="checked"), lead=lead))
    assert not lead.calls


def test_a_misspelt_grade_is_named():
    with pytest.raises(TeamConfigError, match='did you mean "checked"'):
        TeamConfig(require="check")
