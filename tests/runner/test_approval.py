"""A person who accepts each plan, sends it back or refuses it."""

import anyio
import pytest

from teamrunner import (
    Budget,
    PlanRefused,
    SQLiteStore,
    TeamConfigError,
    TeamRunnerError,
    Verdict,
    current_call,
)
from tests.support.teams import Script, echo, ids, plan, task
from tests.support.verified import run, runner_of, says_good

pytestmark = pytest.mark.anyio
YES = Verdict(True)


def person(*answers):
    """Return an `approve_plan`, and the list that gets the ids of each plan that it saw."""
    script, seen = Script(*answers), []

    async def approve(tasks):
        seen.append(ids(tasks))
        return await script.execute("")

    return approve, seen


async def test_no_work_starts_until_a_plan_is_accepted_and_the_lead_hears_all_feedback():
    lead, worker = Script(*(plan(task(id_)) for id_ in "abc")), Script("done")
    approve, seen = person(Verdict(False, "Shorter."), Verdict(False, "In French."), YES)
    result, _ = await run(runner_of(worker, lead=lead), approve_plan=approve)
    assert seen == [["a"], ["b"], ["c"]]
    assert all(text in lead.prompts[2] for text in ("Shorter.", "In French.", '"id": "b"'))
    assert ids(result.done_tasks) == ["c"] == [call.task.id for call in worker.calls]


async def test_five_returns_refuse_the_plan():
    lead, (approve, seen) = Script(plan("a")), person(Verdict(False, "No."))
    result, _ = await run(runner_of(echo, lead=lead), approve_plan=approve)
    assert (result.success, result.stop_reason, result.error) == (False, "plan_refused", "No.")
    assert (len(seen), len(lead.prompts), result.rounds) == (5, 5, 0)


@pytest.mark.parametrize("why", [(), ("too dear",)])
async def test_plan_refused_ends_the_run_at_once(why):
    lead, (approve, _) = Script(plan("a")), person(PlanRefused(*why))
    result, _ = await run(runner_of(echo, lead=lead), approve_plan=approve)
    assert (result.stop_reason, len(lead.prompts), result.rounds) == ("plan_refused", 1, 0)
    assert result.error == (why[0] if why else None)


@pytest.mark.parametrize(("lead", "reason"), [(None, "plan_refused"), (plan("b"), "done")])
async def test_a_ready_plan_needs_approval_too_and_only_a_lead_can_fix_it(lead, reason):
    approve, seen = person(Verdict(False, "No."), YES)
    result, _ = await run(
        runner_of(echo, lead=lead and Script(lead)), task("a"), approve_plan=approve
    )
    assert (seen[0], result.stop_reason) == (["a"], reason)


async def test_a_new_plan_needs_approval_and_refusing_it_keeps_the_done_work():
    runner = runner_of(echo, lead=Script(plan(task("b"))), final_checks=[says_good], max_replans=1)
    approve, seen = person(YES, PlanRefused())
    result, _ = await run(runner, task("a"), approve_plan=approve)
    assert (seen, result.stop_reason, result.output) == ([["a"], ["b"]], "plan_refused", "did a")


async def test_what_is_no_verdict_starts_no_work():
    worker = Script("done")
    with pytest.raises(TeamRunnerError, match="approve_plan must return Verdict"):
        await run(runner_of(worker), "a", approve_plan=person(True)[0])
    assert not worker.prompts


async def test_approve_plan_must_be_async():
    def approve(tasks):
        return YES

    with pytest.raises(TeamConfigError, match="approve_plan must be an async function"):
        await run(runner_of(echo), "a", approve_plan=approve)


async def test_the_person_gets_a_copy_the_context_and_no_time_out():
    async def approve(tasks):
        tasks[0].description = "changed"
        await anyio.sleep(0.1)
        return Verdict(current_call().context == "tenant")

    runner = runner_of(echo, call_timeout=0.05)
    result, _ = await run(runner, task("a"), approve_plan=approve, context="tenant")
    assert (result.success, result.output) == (True, "did a")


async def test_an_answer_is_journaled_and_an_open_question_is_asked_again(tmp_path):
    lead, store = Script(plan("a", "b")), SQLiteStore(tmp_path / "runs.db")
    runner, asked = runner_of(echo, lead=lead, store=store), anyio.Event()

    async def away(tasks):
        asked.set()
        await anyio.sleep_forever()

    async with runner.stream("The goal", run_id="job", approve_plan=away):
        await asked.wait()
    approve, seen = person(YES)
    result = await runner.resume("job", approve_plan=approve, budget=Budget(max_calls=2))
    assert result.stop_reason == "budget"
    result = await runner.resume("job", approve_plan=approve, budget=Budget(max_calls=9))
    assert (result.success, len(lead.prompts), len(seen)) == (True, 1, 1)
