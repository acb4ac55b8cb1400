"""A worker's way out of a task that cannot be done honestly."""

import pytest

from teamrunner import Agent, CommandCheck, Permissions, TaskBlocked, TeamRunner, current_call
from teamrunner.testing import ScriptedModel, tool_call
from tests.support.agent_runs import run_tasks, runner_for
from tests.support.teams import Script, ids, plan, task
from tests.support.verified import run, runner_of

pytestmark = pytest.mark.anyio
WHY = "The test wants 5 from add(2, 2)."


async def stuck(prompt):
    if current_call().task.id.startswith("stuck"):
        raise TaskBlocked(WHY)
    return "fine"


def in_turn(*replies):
    return ScriptedModel(lambda request: replies[sum(m.role == "tool" for m in request.messages)])


async def test_tests_that_contradict_the_task_block_it_in_one_attempt(tmp_path):
    (tmp_path / "test.sh").write_text('test "$(sh add.sh 2 2)" = 5\n')
    model = in_turn(
        tool_call("write", path="add.sh", content="echo $(($1 + $2))"),
        tool_call("report_blocked", reason=" "),
        tool_call("report_blocked", reason=WHY),
    )
    runner = TeamRunner.create(
        Agent(model), workspace=tmp_path, checks=[CommandCheck("sh test.sh")]
    )
    runner.bind_session("lead", Script(plan()))
    result, _ = await run(runner, "Write add.sh, which prints the sum of two numbers")
    assert (result.stop_reason, result.error, result.rounds) == ("blocked", WHY, 1)
    assert "its tests contradict it" in model.requests[0].messages[0].text
    assert [use.succeeded for use in result.rejected_tasks[0].history[0].tool_calls] == [1, 0, 1]
    assert not (tmp_path / "add.sh").exists()


async def test_other_tasks_go_on_and_dependents_name_what_blocks_them():
    tasks = task("stuck"), task("free"), task("next", "stuck", "free"), task("last", "next")
    result, _ = await run(runner_of(stuck), *tasks)
    assert (result.stop_reason, ids(result.done_tasks)) == ("blocked", ["free"])
    assert [(t.blocked, t.attempts, t.error) for t in result.rejected_tasks] == [(True, 1, WHY)]
    assert [t.blocked_by for t in result.unfinished_tasks] == [("stuck",)] * 2


async def test_the_lead_reads_the_reason_and_may_replan():
    lead = Script(plan(task("other", replaces=["stuck"])))
    runner = runner_of(stuck, lead=lead, max_replans=1)
    result, _ = await run(runner, task("stuck"), task("next", "stuck"))
    assert WHY in lead.prompts[0]
    assert (result.success, [t.blocked_by for t in result.done_tasks]) == (True, [(), ()])


async def test_only_a_worker_can_be_blocked():
    reviewer = Script(TaskBlocked("No."), "APPROVED")
    assert (await run(runner_of(stuck, reviewer=reviewer), "a"))[0].success
    lead = Script(TaskBlocked("No."), "It is fine")
    assert (await run(runner_of(stuck, lead=lead, synthesize=True), "a"))[0].success


async def test_an_inner_team_that_is_blocked_blocks_its_task():
    inner = runner_of(Script(TaskBlocked(WHY)))
    result, _ = await run(runner_of(inner), "a")
    assert (result.stop_reason, result.error, result.rounds) == ("blocked", WHY, 1)
    assert f"<error>\n{WHY}\n</error>" in await inner.as_tool()("Add")


async def look_up() -> str:
    """Look it up."""
    raise TaskBlocked(WHY)


@pytest.mark.parametrize(
    "options", [{}, {"tools": [look_up], "permissions": Permissions(deny=["report_blocked"])}]
)
async def test_a_worker_with_no_tools_or_a_deny_rule_is_not_offered_the_way_out(options):
    model = in_turn("Done")
    await run_tasks(runner_for(Agent(model, **options)))
    assert "report_blocked" not in repr(model.requests)
