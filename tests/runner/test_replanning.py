"""Asking the lead again, when a task has used up its attempts or a final check fails."""

import pytest

from teamrunner import TaskStatus, TeamConfigError, Verdict
from tests.support.teams import Script, echo, ids, plan, task
from tests.support.verified import run, runner_of, says_good

pytestmark = pytest.mark.anyio


async def not_bad(task, workspace):
    return Verdict("bad" not in task.id, "That way is closed.")


def replanning(lead, worker=echo, **options):
    defaults = {"checks": [not_bad], "max_rounds": 1, "max_replans": 1}
    return runner_of(worker, lead=lead, **defaults | options)


async def test_by_default_the_lead_is_not_asked_again():
    lead = Script(plan(task("bad")))
    result, _ = await run(runner_of(echo, lead=lead, checks=[not_bad]))
    assert (result.stop_reason, len(lead.prompts)) == ("max_rounds", 1)


async def test_replanning_needs_a_lead():
    with pytest.raises(TeamConfigError, match="max_replans needs a lead"):
        await run(replanning(None), "a")


@pytest.mark.parametrize("schedule", ["rounds", "pipelined"])
async def test_done_work_is_kept_and_dependents_wait_for_all_replacements(schedule):
    lead = Script(plan(task("x", replaces=["bad"]), task("y", replaces=["bad"])))
    worker = Script(echo)
    tasks = task("first"), task("bad", "first"), task("last", "bad")
    result, _ = await run(replanning(lead, worker, schedule=schedule), *tasks)
    assert [call.task.id for call in worker.calls] == ["first", "bad", "x", "y", "last"]
    assert "That way is closed." in lead.prompts[0]
    assert "did first" in worker.prompts[2]
    assert "did x" in worker.prompts[4]
    assert "did y" in worker.prompts[4]
    assert (result.success, result.rejected_tasks) == (True, [])
    assert [(t.id, t.replaced_by) for t in result.replaced_tasks] == [("bad", ("x", "y"))]
    assert "did bad" not in result.output


async def test_replans_count_for_the_whole_run_and_afresh_in_the_next():
    lead = Script(*[plan(task("bad-2")), plan(task("bad-3"))] * 2)
    runner = replanning(lead, max_replans=2)
    for asked in (2, 4):
        result, _ = await run(runner, task("bad"), task("after", "bad"))
        assert (result.stop_reason, len(lead.prompts)) == ("max_rounds", asked)
        assert ids(result.replaced_tasks) == ["bad", "bad-2"]
        assert ids(result.rejected_tasks) == ["bad-3"]
        assert result.unfinished_tasks[0].status is TaskStatus.TODO


async def test_a_failed_task_that_nothing_replaces_still_counts_against_success():
    lead = Script(plan(task("x", replaces=["bad-1"])))
    result, _ = await run(replanning(lead), task("bad-1"), task("bad-2"))
    assert (result.stop_reason, ids(result.rejected_tasks)) == ("max_rounds", ["bad-2"])


async def test_a_lead_that_gives_up_is_not_asked_again():
    lead = Script(plan())
    result, _ = await run(replanning(lead, max_replans=5), task("bad"))
    assert (result.stop_reason, len(lead.prompts)) == ("max_rounds", 1)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (task("x", replaces=["fine"]), "cannot replace that"),
        (task("bad"), "two tasks have the id"),
        (task("x", "after", replaces=["bad"]), "cycle"),
    ],
)
async def test_a_new_plan_that_does_not_fit_goes_back_and_uses_no_replan(wrong, said):
    lead = Script(plan(wrong), plan(task("x")))
    result, _ = await run(replanning(lead), task("fine"), task("bad"), task("after", "bad"))
    assert said in lead.prompts[1]
    assert result.success


async def test_a_lead_that_gives_no_new_plan_loses_no_work():
    result, _ = await run(replanning(Script("I am not sure.")), task("fine"), task("bad"))
    assert (result.stop_reason, result.output) == ("error", "did fine")


async def test_a_replaced_task_makes_room_under_max_tasks():
    result, _ = await run(replanning(Script(plan(task("x"))), max_tasks=1), task("bad"))
    assert result.success


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_replacement_cannot_dodge_the_terms_of_the_old_task():
    old = task("old", check="grep good", acceptance="It is good.")
    result, _ = await run(replanning(Script(plan(task("x")))), old)
    (heir,) = result.rejected_tasks
    assert (heir.id, heir.check, heir.acceptance) == ("x", "grep good", "It is good.")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_one_replacement_for_two_tasks_cannot_drop_the_check_of_either():
    apart = plan(task("x", replaces=["a"]), task("y", replaces=["b"]))
    lead = Script(plan(task("x", replaces=["a", "b"])), apart)
    tasks = task("a", check="false"), task("b", check="grep -e x -e y")
    result, _ = await run(replanning(lead), *tasks)
    assert (result.success, ids(result.rejected_tasks)) == (False, ["x"])
    assert "a replacement of its own" in lead.prompts[1]


@pytest.mark.parametrize(("added", "reason"), [("good", "done"), ("other", "checks_failed")])
async def test_a_failed_final_check_goes_to_the_lead_and_runs_again(added, reason):
    lead = Script(plan(task(added)))
    result, events = await run(replanning(lead, final_checks=[says_good]), task("a"))
    assert "Say good." in lead.prompts[0]
    assert (result.stop_reason, result.output) == (reason, f"did a\n\ndid {added}")
    assert [event.type for event in events].count("final_checks_ended") == 2


async def test_the_output_is_written_again_after_a_new_plan():
    lead = Script("Poor.", plan(task("b")), "All good.")
    result, _ = await run(replanning(lead, final_checks=[says_good], synthesize=True), task("a"))
    assert (result.success, result.output) == (True, "All good.")
    assert "did b" in lead.prompts[2]
