"""A run on Temporal comes to the same end as in one process, however its history is divided."""

from functools import partial

import pytest
from pydantic import BaseModel

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    FatalError,
    InPlace,
    Permissions,
    PlanError,
    PlanRefused,
    TeamConfigError,
    TeamRunner,
    Verdict,
    current_call,
)
from teamrunner.integrations.temporal import messages, workflow
from teamrunner.testing import ScriptedModel
from tests.support.teams import Script, echo, hang, ids, plan, runner_of, task

pytestmark = pytest.mark.anyio


DIAMOND = [task("a"), task("b", "a"), task("c", "a"), task("d", "b", "c")]


class Total(BaseModel):
    sum: int


async def second_time_lucky(prompt):
    call = current_call()
    return "REJECTED: more" if (call.task.id, call.attempt) == ("b", 1) else "APPROVED"


async def quoting(prompt):
    current_call().report_usage(input_tokens=len(prompt), cost_usd=0.25)
    return f"{current_call().key} \u2028 \ud800 {prompt}"


def failing_on(id_, error):
    async def work(prompt):
        if current_call().task.id == id_:
            raise error
        return await echo(prompt)

    return work


def checked(**checks):
    plain = runner_of(lead=Script(plan("a")))
    runner = TeamRunner(plain.team, **checks)
    runner.bind_session("lead", Script(plan("a")))
    runner.bind_session("worker", echo)
    return runner


async def on_a_retry(task, workspace):
    return Verdict(task.attempts > 1, f"saw {task.result}")


async def never(output, workspace):
    return Verdict(False, f"saw {output}")


async def wants_two(tasks):
    return Verdict(len(tasks) == 2, "make it two")


async def refuses(tasks):
    raise PlanRefused("not today")


def reviewed(schedule):
    lead = Script(plan(*DIAMOND))
    return runner_of(
        quoting, lead=lead, reviewer=second_time_lucky, concurrency=2, schedule=schedule
    )


# The stop reason, what makes the runner, and the run's options.
CASES = {
    "rounds": ("done", partial(reviewed, "rounds"), {"metadata": {"tenant": [1, None]}}),
    "pipelined": ("done", partial(reviewed, "pipelined"), {}),
    "a task that always fails": (
        "max_rounds",
        lambda: runner_of(failing_on("b", ValueError("no")), concurrency=2),
        {"tasks": DIAMOND},
    ),
    "a retry goes to another worker": (
        "done",
        lambda: runner_of({"bad": Script("", None), "good": echo}),
        {"tasks": ["a"]},
    ),
    "a call that times out": (
        "max_rounds",
        lambda: runner_of(hang, call_timeout=0.05, max_rounds=2),
        {"tasks": ["a"]},
    ),
    "unclear verdicts": ("error", lambda: runner_of(reviewer=Script("Hm")), {"tasks": ["a"]}),
    "a fatal error": (
        "error",
        lambda: runner_of(failing_on("b", FatalError("no credit"))),
        {"tasks": DIAMOND},
    ),
    "a limit on calls": (
        "budget",
        lambda: runner_of(reviewer=Script("APPROVED")),
        {"tasks": DIAMOND, "budget": Budget(max_calls=5)},
    ),
    "a limit on reported cost": (
        "budget",
        lambda: runner_of(quoting),
        {"tasks": DIAMOND, "budget": Budget(max_cost_usd=0.6)},
    ),
    "a replan": (
        "done",
        lambda: runner_of(
            failing_on("a", ValueError("no")),
            lead=Script(plan(task("a"), task("b", "a")), plan(task("c", replaces=["a"]))),
            max_rounds=1,
            max_replans=1,
        ),
        {},
    ),
    "a typed output after a bad plan and a bad output": (
        "done",
        lambda: runner_of(lead=Script("no plan", plan("a"), '{"sum": "x"}', '{"sum": 3}')),
        {"output_type": Total},
    ),
    "checks": ("checks_failed", lambda: checked(checks=[on_a_retry], final_checks=[never]), {}),
    "a plan sent back": (
        "done",
        lambda: runner_of(lead=Script(plan("a"), plan("a", "b"))),
        {"approve_plan": wants_two},
    ),
    "a plan refused": (
        "plan_refused",
        lambda: runner_of(lead=Script(plan("a"))),
        {"approve_plan": refuses},
    ),
}


async def on_temporal(site, runner, *, approve_plan=None, **options):
    async with site.worker(runner, output_types=[Total], approve_plan=approve_plan):
        return await site.client.run_until_done("The goal", run_id=site.queue, **options)


@pytest.mark.parametrize("name", CASES)
async def test_the_result_is_that_of_one_process(site, name):
    stop_reason, make, options = CASES[name]
    expected = await make().run_until_done("The goal", run_id=site.queue, **options)
    assert expected.stop_reason == stop_reason
    assert (await on_temporal(site, make(), **options)).model_dump() == expected.model_dump()


@pytest.mark.parametrize(
    "name",
    ["unclear verdicts", "a limit on calls"],
)
async def test_continue_as_new_after_every_call_changes_nothing(site, name, monkeypatch):
    monkeypatch.setattr(workflow, "_MAX_UPDATES", 0)
    monkeypatch.setattr(messages, "_EVENTS_IN_A_PAGE", 10)
    _, make, options = CASES[name]
    expected = await make().run_until_done("The goal", run_id=site.queue, **options)
    assert await on_temporal(site, make(), **options) == expected
    assert len(await site.histories(site.queue)) > expected.usage.calls
    with pytest.raises(TeamConfigError, match="has another goal"):
        await site.client.start("Another", run_id=site.queue)


MISTAKES = {
    "no plan": (PlanError, lambda: runner_of(lead=Script("I cannot")), {}),
    "a lead's fatal error": (FatalError, lambda: runner_of(lead=Script(FatalError("bad key"))), {}),
    "no lead": (TeamConfigError, runner_of, {}),
    "no lead to write": (TeamConfigError, runner_of, {"tasks": ["a"], "output_type": Total}),
    "no worker": (TeamConfigError, lambda: runner_of(None), {"tasks": ["a"]}),
    "an unknown worker": (PlanError, runner_of, {"tasks": [task("a", assignee="woker")]}),
    "a cycle": (PlanError, runner_of, {"tasks": [task("a", "b"), task("b", "a")]}),
    "no budget": (TeamConfigError, runner_of, {"tasks": ["a"], "budget": 5}),
}


@pytest.mark.parametrize("name", MISTAKES)
async def test_the_error_is_that_of_one_process(site, name):
    kind, make, options = MISTAKES[name]
    with pytest.raises(kind) as expected:
        await make().run_until_done("The goal", **options)
    with pytest.raises(kind) as raised:
        await on_temporal(site, make(), **options)
    assert str(raised.value).endswith(str(expected.value))


async def test_a_leads_check_that_cannot_start_goes_back_to_it(site, tmp_path):
    (folder := tmp_path / "project").mkdir()
    lead = Script(plan(task("a", check="no-such-program")), plan(task("a", check="true")))
    agent = Agent(ScriptedModel("did it"), permissions=Permissions(allow=["bash"]))
    runner = TeamRunner.with_agent(AgentTeam("team"), agent, folder, isolation=InPlace())
    runner.add_worker("worker")
    runner.team.add_member("lead", "lead")
    runner.bind_session("lead", lead)
    result = await site.run(runner)
    assert (result.success, result.done_tasks[0].check) == (True, "true")
    assert "no-such-program" in lead.prompts[1].rpartition("<reason>")[2]


async def test_the_leads_output_is_reviewed_and_an_error_keeps_no_password(site):
    lead = Script(OSError("postgresql://app:hunter2@db/x"), "draft", "final")
    reviewer = Script("APPROVED", "REJECTED: too short", "APPROVED")
    result = await site.run(runner_of(lead=lead, reviewer=reviewer, synthesize=True), tasks=["a"])
    assert (result.success, result.output, ids(result.done_tasks)) == (True, "final", ["task-1"])
    assert ("app:[redacted]@db" in lead.prompts[1], "too short" in lead.prompts[2]) == (True, True)


async def test_a_step_starts_few_enough_calls_to_store_their_payloads_in_time(site):
    result = await site.run(runner_of(concurrency=20), tasks=["a"] * 20)
    assert (result.success, await site.calls_by_step(result.run_id)) == (True, [[16, 4]])


async def test_a_full_history_takes_no_more_calls_while_earlier_ones_are_still_starting(
    site, monkeypatch
):
    monkeypatch.setattr(workflow, "_MAX_UPDATES", 0)
    monkeypatch.setattr(workflow, "_MAX_STARTS_IN_A_STEP", 1)
    # The first calls end, and make room for the last two tasks, before the eighth has started.
    result = await site.run(runner_of(concurrency=8), tasks=["a"] * 10)
    first, second, *_ = await site.calls_by_step(result.run_id)
    assert (result.success, first, second) == (True, [1] * 8, [1] * 2)
