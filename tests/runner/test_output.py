"""How results become the output: in code, by a task that combines them, or by the lead's task."""

import anyio
import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    PlanError,
    SQLiteStore,
    TeamConfig,
    TeamRunner,
    Verdict,
)
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.teams import Script, echo, ids, plan, task
from tests.support.verified import run, runner_of, says_good

pytestmark = pytest.mark.anyio

FINDINGS = (
    "The bridge was finished in 1932, and it carries eight lanes of traffic over the harbour. "
    "The results of the survey show that the team from Sydney have kept it in good repair."
)


class Count(BaseModel):
    n: int


@pytest.mark.parametrize(
    ("tasks", "output"),
    [
        ([task("a"), task("b"), task("c", "a", "b")], "abc"),
        ([task("a"), task("b"), task("c", "a", combines=True)], "bc"),
        ([task("a"), task("b", "a"), task("c", "b", combines=True)], "ac"),
        ([task("a"), task("b", "a", combines=True), task("c", "b", combines=True)], "c"),
    ],
)
async def test_a_task_that_combines_stands_for_its_own_dependencies_alone(tasks, output):
    result, _ = await run(runner_of(echo, lead=Script(plan(*tasks))))
    assert result.output == "\n\n".join(f"did {id_}" for id_ in output)
    assert ids(result.done_tasks) == ["a", "b", "c"]


async def test_results_stay_in_the_output_until_the_task_that_combines_them_is_done():
    runner = runner_of(Script("one", "two", OSError()))
    result, _ = await run(runner, task("a"), task("b"), task("c", "a", "b", combines=True))
    assert (result.success, result.output) == (False, "one\n\ntwo")


async def test_the_replacement_of_a_task_that_combines_does_so_too():
    lead, worker = Script(plan(task("d"))), Script("one", OSError(), "all")
    runner = runner_of(worker, lead=lead, max_rounds=1, max_replans=1)
    result, _ = await run(runner, task("a"), task("c", "a", combines=True))
    assert (result.success, result.output) == (True, "all")


async def test_the_leads_output_is_checked_and_reviewed_and_is_no_done_task():
    lead = Script("bad", "good, but short", "good and whole")
    reviewer = Script("APPROVED", "REJECTED: too short", "APPROVED")
    options = {"lead": lead, "reviewer": reviewer, "checks": [says_good], "synthesize": True}
    result, events = await run(runner_of(Script("good part"), **options), "a")
    assert (result.success, result.output) == (True, "good and whole")
    assert (ids(result.done_tasks), result.rounds) == (["task-1"], 1)
    assert ("Say good." in lead.prompts[1], "too short" in lead.prompts[2]) == (True, True)
    assert all(text in reviewer.prompts[1] for text in ("good part", "good, but short"))
    assert [e.output for e in events if e.type == "output_written"] == ["good and whole"]


async def test_an_output_that_is_rejected_for_good_leaves_the_paid_results():
    lead, reviewer = Script("All done."), Script("APPROVED", "REJECTED: empty")
    runner = runner_of(echo, lead=lead, reviewer=reviewer, synthesize=True, max_replans=1)
    result, _ = await run(runner, "a")
    assert (result.stop_reason, result.output, len(lead.calls)) == ("max_rounds", "did a", 3)
    assert [(t.id, t.feedback) for t in result.rejected_tasks] == [("(output)", "empty")]


@pytest.mark.parametrize(
    "closing", ["I have the results from the team.", "Alles erledigt!", "我已经收到了团队的结果。"]
)
@pytest.mark.parametrize("by_lead", [True, False])
async def test_with_no_reviewer_a_closing_remark_is_no_output(closing, by_lead):
    runner = runner_of(Script(FINDINGS, closing), lead=Script(closing), synthesize=by_lead)
    result, _ = await run(runner, task("a"), *([] if by_lead else [task("b", "a", combines=True)]))
    assert (result.success, result.output) == (False, FINDINGS)
    assert "holds nothing" in result.rejected_tasks[0].feedback


@pytest.mark.parametrize(
    "answer",
    ["1932", "It opened in 1932.", "That is in Sydney.", "It carries eight lanes.", "Eight"],
)
async def test_a_short_answer_from_the_results_is_an_output(answer):
    result, _ = await run(runner_of(Script(FINDINGS), lead=Script(answer), synthesize=True), "a")
    assert (result.success, result.output) == (True, answer)


@pytest.mark.parametrize("answer", ["94", "$1,250.50", "94 years", "Yes."])
async def test_so_is_a_figure_worked_out_from_them_or_a_choice_that_the_goal_offers(answer):
    runner = runner_of(Script(FINDINGS), lead=Script(answer), synthesize=True)
    result = await runner.run_until_done("Is it old, yes or no? Or give a sum.", tasks=["a"])
    assert (result.success, result.output) == (True, answer)


async def test_unusable_replies_have_three_tries_and_three_more_on_resuming(tmp_path):
    lead, store = Script("{}", "{}", "{}", '{"n": 1}'), SQLiteStore(tmp_path / "runs.db")
    runner = runner_of(Script(FINDINGS), lead=lead, store=store, max_rounds=1)
    result, _ = await run(runner, "a", output_type=Count)
    assert (result.stop_reason, result.output, len(lead.calls)) == ("error", FINDINGS, 3)
    result = await runner.resume(result.run_id, output_type=Count)
    assert (result.success, result.parsed(Count).n, result.rejected_tasks) == (True, 1, [])


async def test_an_output_that_the_budget_left_unreviewed_is_not_paid_for_again(tmp_path):
    lead, store = Script("summary"), SQLiteStore(tmp_path / "runs.db")
    runner = runner_of(echo, lead=lead, reviewer=Script("APPROVED"), store=store, synthesize=True)
    result, _ = await run(runner, "a", budget=Budget(max_calls=3))
    assert (result.stop_reason, result.output) == ("budget", "did a")
    assert result.unfinished_tasks[0].result == "summary"
    result = await runner.resume(result.run_id, budget=Budget(max_calls=4))
    assert (result.output, len(lead.calls)) == ("summary", 1)


async def test_after_a_replan_the_output_is_written_anew_from_the_results():
    lead = Script("stale", plan(task("b")), "good")
    options = {"final_checks": [says_good], "max_replans": 1, "max_tasks": 2, "synthesize": True}
    result, _ = await run(runner_of(echo, lead=lead, **options), task("a"))
    assert (result.output, ids(result.done_tasks)) == ("good", ["a", "b"])
    assert "(output)" not in lead.prompts[1]
    assert [text in lead.prompts[2] for text in ("did a", "did b", "stale")] == [True, True, False]


async def test_no_plan_can_take_the_id_of_the_output():
    with pytest.raises(PlanError, match="kept for the lead's output"):
        await run(runner_of(echo), task("(output)"))


async def test_the_output_is_checked_on_the_files_that_have_landed(tmp_path):
    async def has_notes(task, workspace):
        return Verdict(await anyio.Path(workspace, "notes.txt").exists())

    model = ScriptedModel(
        tool_call("write", path="notes.txt", content="x"), "Wrote it.", lead="Ok."
    )
    team = AgentTeam("team", TeamConfig(synthesize=True))
    runner = TeamRunner.with_agent(team, Agent(model), tmp_path, checks=[has_notes])
    runner.add_worker("worker"), runner.add_lead("lead")
    result, _ = await run(runner, "a")
    assert (result.success, result.output, result.changed_files) == (True, "Ok.", ["notes.txt"])


def offered(lead):
    fields = lead.calls[-1].output_schema["properties"]["tasks"]["items"]["properties"]
    flags = [name for name in ("combines", "changes_tests") if name in fields]
    assert flags == [name for name in ("combines", "changes_tests") if name in lead.prompts[-1]]
    return flags


def with_files(folder, lead, *replies, **options):
    config = TeamConfig(max_rounds=1, max_replans=1)
    agent = Agent(model := ScriptedModel(*replies or ["done"]))
    runner = TeamRunner.with_agent(AgentTeam("team", config), agent, folder, **options)
    runner.add_worker("worker")
    runner.team.add_member("lead", "lead")
    runner.bind_session("lead", lead)
    return runner, model


async def passes(task, workspace):
    return Verdict(task.id != "hard")


async def test_changes_tests_is_offered_only_with_checks_and_files(tmp_path):
    lead = Script(plan(task("a"), task("b", changes_tests=True)))
    await run(runner_of(echo, lead=lead, checks=[passes]))
    assert offered(lead) == ["combines"]
    runner, model = with_files(tmp_path, lead, checks=[passes])
    await run(runner)
    assert offered(lead) == ["combines", "changes_tests"]
    told = ["existing tests judge" in request.messages[0].text for request in model.requests]
    assert told == [True, False]


@pytest.mark.parametrize(
    ("given", "by_caller", "allowed"),
    [(False, True, [False, False]), (True, True, [True, False]), (False, False, [False, False])],
)
async def test_a_replan_cannot_free_the_tests_that_the_first_plan_held(
    tmp_path, given, by_caller, allowed
):
    first = task("hard", changes_tests=given)
    again = plan(task("easy", replaces=["hard"], changes_tests=True), task("x", changes_tests=True))
    runner, _ = with_files(
        tmp_path, Script(*[plan(first)] * (not by_caller), again), checks=[passes]
    )
    result, _ = await run(runner, *[first] * by_caller)
    assert [task.changes_tests for task in result.done_tasks] == allowed
