"""One budget for the calls on all workers."""

from datetime import timedelta

import anyio
import pytest

from teamrunner import Budget, Usage
from teamrunner.core.budget import Amount
from teamrunner.integrations.temporal.messages import CREDIT_UPDATE, CreditRequest
from tests.integrations.temporal.site import Gate, Model, agents_on
from tests.support.teams import runner_of, task

pytestmark = pytest.mark.anyio


TASKS = [f"part {n}" for n in range(6)]


class Bills(list):
    async def note(self, usage):
        self.append(usage)

    @property
    def spent(self):
        return sum(self, Usage())


@pytest.mark.parametrize(
    "budget", [Budget(max_total_tokens=45_000), Budget(max_cost_usd=0.5), Budget(max_calls=13)]
)
async def test_a_tight_budget_is_never_passed_and_buys_finished_work(site, budget):
    bills = Bills()
    # Fewer slots than calls: one that waits for room must not wait for one that waits for a slot.
    async with site.worker(agents_on(Model(bills.note)), max_concurrent_activities=2):
        result = await site.client.run_until_done("The goal", tasks=TASKS, budget=budget)
    assert (result.stop_reason, result.usage.total_tokens) == ("budget", bills.spent.total_tokens)
    assert bills.spent.total_tokens <= (budget.max_total_tokens or 1e9)
    assert bills.spent.cost_usd <= (budget.max_cost_usd or 1e9)
    assert bills.spent.calls <= (budget.max_calls or 1e9)
    assert len(result.done_tasks) >= 2


async def test_a_larger_budget_finishes_the_run_and_counts_its_whole_life(site):
    bills = Bills()
    options = {"tasks": TASKS[:2], "run_id": site.queue}
    runner = agents_on(Model(bills.note, steps=0))
    assert (await site.run(runner, budget=Budget(max_calls=2), **options)).stop_reason == "budget"
    assert (await site.run(runner, budget=Budget(max_calls=3), **options)).stop_reason == "budget"
    result = await site.run(runner, budget=Budget(max_calls=4), **options)
    assert (result.success, result.usage.calls, len(bills)) == (True, 4, 4)


async def test_a_long_call_gets_all_that_it_needs_in_a_few_updates(site):
    bills = Bills()
    runner = agents_on(Model(bills.note, steps=15))
    result = await site.run(runner, tasks=["a"], budget=Budget(max_cost_usd=50))
    assert (result.success, len(bills)) == (True, 17)
    assert 2 <= (await site.updates(result.run_id)).count(CREDIT_UPDATE) <= 8


async def test_more_calls_ask_for_credit_at_once_than_the_server_takes_updates(site):
    bills = Bills()
    runner = agents_on(Model(bills.note, steps=0), workers=14)
    result = await site.run(runner, tasks=list("abcdefghijklmn"), budget=Budget(max_calls=28))
    assert (result.success, len(bills)) == (True, 28)


async def test_a_run_that_is_replayed_at_every_step_keeps_the_same_account(site):
    bills = Bills()
    async with site.worker(agents_on(Model(bills.note, steps=1)), max_cached_workflows=0):
        result = await site.client.run_until_done("Go", tasks=TASKS, budget=Budget(30_000))
    assert result.stop_reason == "budget"
    assert 15_000 < bills.spent.total_tokens == result.usage.total_tokens <= 30_000


@pytest.mark.parametrize("threaded", [False, True])
async def test_a_run_inside_a_call_draws_on_the_budget(site, threaded):
    bills = Bills()

    async def inner():
        return await agents_on(Model(bills.note)).run_until_done("Inner", tasks=TASKS)

    async def work(prompt):
        result = await (anyio.to_thread.run_sync(anyio.run, inner) if threaded else inner())
        return f"{result.stop_reason} {len(result.done_tasks)}"

    result = await site.run(runner_of(work), tasks=["a"], budget=Budget(max_calls=10))
    assert (result.output, result.usage.calls) == ("budget 2", len(bills))
    assert len(bills) <= 10


async def test_a_call_that_is_over_gets_no_credit_though_its_id_is_in_flight_again(site):
    gate = Gate()
    async with site.worker(runner_of(gate), graceful_shutdown_timeout=timedelta()):
        run_id = await site.client.start("Go", tasks=[task("slow")], budget=Budget(1_000))
        await gate.reached.wait()
    gate = Gate()
    async with site.worker(runner_of(gate)):
        await gate.reached.wait()
        run = site.temporal.get_workflow_handle(f"teamrunner/{run_id}")

        async def ask(serial, number, need):
            asked = CreditRequest(serial=serial, number=number, used=Amount(), need=Amount(need))
            return (await run.execute_update(CREDIT_UPDATE, asked.model_dump_json()))[0]

        assert [await ask(1, 1, 700), await ask(2, 2, 700)] == [0, 700]
        # Nor does a request that a later one has overtaken.
        assert await ask(2, 1, 100) == 0
        gate.open.set()
        assert (await site.client.result(run_id)).success


async def test_a_team_is_a_member_within_the_workflows_budget(site):
    inner = runner_of().as_tool(tasks=["x", "y"])
    result = await site.run(runner_of(inner), tasks=["a", "b"], budget=Budget(max_calls=3))
    assert (result.output, result.stop_reason) == ("did x\n\ndid y", "budget")
    assert result.usage.calls <= 3


async def test_a_run_out_of_time_stops_its_calls(site):
    result = await site.run(runner_of(Gate()), tasks=[task("slow")], budget=Budget(max_seconds=0.3))
    assert (result.stop_reason, result.rounds) == ("timeout", 0)
