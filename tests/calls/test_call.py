import math

import anyio
import pytest

from teamrunner import Usage, current_call
from teamrunner.calls.call import clock_stopped
from tests.support.teams import Script, hang, plan, runner_of

pytestmark = pytest.mark.anyio


def spending(reply, tokens, cost=0.25):
    async def spend(prompt):
        current_call().report_usage(input_tokens=tokens, output_tokens=1, cost_usd=cost)
        return reply

    return spend


async def test_each_call_knows_its_place_and_has_a_key_of_its_own():
    anyone = Script(
        "?", plan("A"), "draft", "?", "REJECTED", "final", "APPROVED", "out", "APPROVED"
    )
    runner, context = runner_of(anyone, lead=anyone, reviewer=anyone, synthesize=True), object()
    await runner.run_until_done("goal", run_id="job-1", context=context)
    calls = anyone.calls
    assert [(c.role, c.task and c.task.id, c.attempt, bool(c.output_schema)) for c in calls] == [
        ("lead", None, 1, True),
        ("lead", None, 2, True),
        ("worker", "task-1", 1, False),
        ("reviewer", "task-1", 1, True),
        ("reviewer", "task-1", 1, True),
        ("worker", "task-1", 2, False),
        ("reviewer", "task-1", 2, True),
        ("lead", "(output)", 1, False),
        ("reviewer", "(output)", 1, True),
    ]
    assert {(c.run_id, c.context, c.workspace) for c in calls} == {("job-1", context, None)}
    assert all(call.member_id == call.role for call in calls)
    assert len({call.key for call in calls}) == len(calls)
    with pytest.raises(LookupError):
        current_call()


async def test_usage_adds_up_by_attempt_member_and_run():
    runner = runner_of(
        Script(spending("", 10), spending("final", 20)),
        lead=spending(plan("A"), 100),
        reviewer=spending("APPROVED", 1_000),
    )
    result = await runner.run_until_done("goal")
    history = result.done_tasks[0].history
    spent = [(attempt.usage.input_tokens, attempt.review_usage.input_tokens) for attempt in history]
    assert spent == [(10, 0), (20, 1_000)]
    assert result.usage_by_member["worker"] == Usage(30, 2, calls=2, cost_usd=0.5)
    assert (result.usage, result.usage.total_tokens) == (Usage(1_130, 4, 0, 4, 1.0), 1_134)


@pytest.mark.parametrize("unpriced", ["ok", spending("ok", 1, cost=None)])
async def test_one_call_of_unknown_cost_makes_the_total_unknown(unpriced):
    runner = runner_of(Script(spending("ok", 1), unpriced))
    result = await runner.run_until_done("goal", tasks=["A", "B"])
    assert (result.usage.cost_usd, result.usage.calls) == (None, 2)


async def test_what_a_cancelled_call_spent_is_kept():
    async def worker(prompt):
        await spending("", 7)(prompt)
        await hang(prompt)

    async with runner_of(worker).stream("goal", tasks=["A"]) as run:
        await anyio.wait_all_tasks_blocked()
    assert (run.result.usage.input_tokens, run.result.usage.calls, run.result.rounds) == (7, 1, 0)


async def test_a_thread_can_find_its_call_and_report_usage():
    def blocking():
        current_call().report_usage(input_tokens=7)
        return current_call().task.id

    runner = runner_of(lambda prompt: anyio.to_thread.run_sync(blocking))
    result = await runner.run_until_done("goal", tasks=["A"])
    assert (result.output, result.usage.input_tokens) == ("task-1", 7)


@pytest.mark.parametrize(
    "amount",
    [
        {"input_tokens": -1},
        {"output_tokens": 1.5},
        {"cost_usd": math.nan},
        {"input_tokens": 10**400},
    ],
)
async def test_an_impossible_amount_is_refused(amount):
    worker = Script(lambda _: current_call().report_usage(**amount))
    result = await runner_of(worker).run_until_done("goal", tasks=["A"])
    assert result.rejected_tasks[0].error.startswith("ValueError")


async def test_the_clock_stops_for_a_wait_and_then_runs_on():
    waited = []

    async def worker(prompt):
        with clock_stopped():
            with clock_stopped():
                await anyio.sleep(0.03)
            await anyio.sleep(0.03)
        waited.append(True)
        await hang(prompt)

    result = await runner_of(worker, call_timeout=0.02, max_rounds=1).run_until_done(
        "goal", tasks=["A"]
    )
    assert waited
    assert "0.02 seconds" in result.rejected_tasks[0].error


async def test_a_wait_in_a_nested_run_stops_the_enclosing_clock_too():
    async def inner(prompt):
        with clock_stopped():
            await anyio.sleep(0.3)
        return "approved at last"

    async def outer(prompt):
        return (await runner_of(inner).run_until_done("goal", tasks=["A"])).output

    runner = runner_of(outer, call_timeout=0.25, max_rounds=1)
    assert (await runner.run_until_done("goal", tasks=["A"])).success
