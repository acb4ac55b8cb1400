import anyio
import pytest

from teamrunner import (
    AgentTeam,
    Budget,
    TaskStatus,
    TeamConfig,
    TeamConfigError,
    TeamRunner,
    current_call,
)

pytestmark = pytest.mark.anyio

TASKS = [f"part {n}" for n in range(8)]


async def work(prompt):
    return "the result"


async def approve(prompt):
    return "APPROVED"


def runner_of(worker=work, reviewer=None, *, concurrency=8, schedule="rounds", **options):
    team = AgentTeam("team", TeamConfig(schedule=schedule))
    runner = TeamRunner(team, **options)
    for role, executor in ("worker", worker), ("reviewer", reviewer):
        if executor:
            team.add_member(role, role, concurrency=concurrency)
            runner.bind_session(role, executor)
    return runner


@pytest.mark.parametrize("schedule", ["rounds", "pipelined"])
@pytest.mark.parametrize("calls", [1, 2, 3, 7, 15])
async def test_a_cap_on_calls_buys_only_finished_tasks(schedule, calls):
    runner = runner_of(reviewer=approve, schedule=schedule)
    result = await runner.run_until_done("goal", tasks=TASKS, budget=Budget(max_calls=calls))
    assert result.stop_reason == "budget"
    assert len(result.done_tasks) == calls // 2
    assert result.usage.calls == calls // 2 * 2
    assert {(t.status, t.attempts) for t in result.unfinished_tasks} == {(TaskStatus.TODO, 0)}


async def test_a_budget_that_just_fits_finishes_the_run():
    runner = runner_of(reviewer=approve, budget=Budget(max_calls=16))
    assert (await runner.run_until_done("goal", tasks=TASKS)).success


async def test_each_run_gets_the_runners_budget_unless_given_its_own():
    runner = runner_of(budget=Budget(max_calls=3))
    for budget, done in (None, 3), (Budget(max_calls=5), 5), (None, 3):
        result = await runner.run_until_done("goal", tasks=TASKS, budget=budget)
        assert len(result.done_tasks) == done


@pytest.mark.parametrize("budget", [Budget(max_total_tokens=350), Budget(max_cost_usd=0.875)])
async def test_what_an_executor_reports_stops_the_run_before_the_cap(budget):
    async def spend(prompt):
        current_call().report_usage(input_tokens=60, output_tokens=40, cost_usd=0.25)
        return "the result"

    result = await runner_of(spend, concurrency=1).run_until_done(
        "goal", tasks=TASKS, budget=budget
    )
    assert (result.stop_reason, len(result.done_tasks)) == ("budget", 3)


async def test_an_executor_that_reports_no_cost_gets_one_warning_under_a_cost_cap():
    events = []
    budget = Budget(max_cost_usd=1)
    await runner_of().run_until_done("goal", tasks=TASKS, budget=budget, on_event=events.append)
    (warning,) = [event for event in events if event.type == "warning"]
    assert warning.member_id == "worker"
    assert "report_usage" in warning.message


async def test_max_seconds_ends_the_run_with_the_work_so_far():
    async def hang_on_the_second(prompt):
        if current_call().task.id == "task-2":
            await anyio.sleep_forever()
        return "the result"

    runner = runner_of(hang_on_the_second)
    result = await runner.run_until_done("goal", tasks=TASKS[:2], budget=Budget(max_seconds=0.5))
    assert (result.stop_reason, result.output) == ("timeout", "the result")
    assert result.unfinished_tasks[0].attempts == 0


async def test_a_run_inside_a_call_draws_on_the_budget_around_it():
    inner_results = []

    async def delegate(prompt):
        inner_results.append(await runner_of().run_until_done("inner", tasks=TASKS))
        return "delegated"

    runner = runner_of(delegate, concurrency=1)
    result = await runner.run_until_done("goal", tasks=TASKS, budget=Budget(max_calls=5))
    assert [(r.stop_reason, len(r.done_tasks)) for r in inner_results] == [("budget", 5)]
    assert (result.stop_reason, result.usage.calls) == ("budget", 5)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_calls": 0},
        {"max_total_tokens": 1.5},
        {"max_cost_usd": float("nan")},
        {"max_cost_usd": "5"},
        {"max_seconds": -1},
        {"max_seconds": 10**400},
        {"max_total_tokens": 10**400},
        {"max_cost_usd": 10**400},
    ],
)
def test_a_limit_that_cannot_be_is_refused_by_name(limits):
    with pytest.raises(TeamConfigError, match=next(iter(limits))):
        Budget(**limits)
