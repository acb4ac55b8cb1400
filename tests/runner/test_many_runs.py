import gc
import weakref
from contextvars import ContextVar

import anyio
import pytest

from teamrunner import SQLiteStore, TeamRunner, TeamTask, current_call
from teamrunner.core.state import RunState
from tests.support.teams import Script, echo, runner_of

pytestmark = pytest.mark.anyio
TENANT = ContextVar("tenant", default=None)


async def test_runs_at_once_share_nothing_and_concurrency_counts_per_run():
    arrived, everyone, results = [], anyio.Event(), {}

    async def worker(prompt):
        arrived.append(call := current_call())
        if len(arrived) == 50:
            everyone.set()
        await everyone.wait()
        call.report_usage(input_tokens=call.context)
        return f"{call.context} {TENANT.get()}"

    async def run(n):
        TENANT.set(n)
        results[n] = await runner.run_until_done("goal", tasks=["A"], context=n)

    runner = runner_of(worker)
    async with anyio.create_task_group() as group:
        for n in range(50):
            group.start_soon(run, n)
    assert all((r.output, r.usage.input_tokens) == (f"{n} {n}", n) for n, r in results.items())
    assert len({result.run_id for result in results.values()}) == 50
    assert len(runner.task_board) == 1


async def test_only_the_first_run_uses_the_teams_board():
    runner = runner_of()
    for name, uses_it in [("A", True), ("B", False)]:
        async with runner.stream("goal", tasks=[name]) as run:
            assert (run.task_board is runner.task_board) is uses_it
            async for _ in run:
                pass
        assert run.result.output == f"did {name}"
    assert runner.task_board is runner.team.task_board
    assert [task.result for task in runner.task_board] == ["did A"]


async def test_the_next_run_warns_once_of_tasks_that_were_posted_too_late():
    runner, events = runner_of(), []
    runner.task_board.post("in time")
    await runner.run_until_done("goal", on_event=events.append)
    late = runner.task_board.post("late")
    for _ in range(2):
        result = await runner.run_until_done("goal", tasks=["B"], on_event=events.append)
        assert result.output == "did B"
    (warning,) = [event.message for event in events if event.type == "warning"]
    assert "(1 in all)" in warning
    assert runner.task_board.get(late).status == "todo"


@pytest.mark.parametrize("options", [{}, {"on_event": lambda event: None}])
async def test_a_finished_run_is_freed_without_the_garbage_collector(options):
    async def worker(prompt):
        return "the work"

    def tasks_alive():
        return sum(type(each) is TeamTask for each in gc.get_objects())

    runner = runner_of(worker)
    await runner.run_until_done("The team's board keeps the first run", tasks=["A"])
    gc.disable()
    try:
        before = tasks_alive()
        kept = weakref.ref(context := Script())
        await runner.run_until_done("goal", tasks=["A", "B"], context=context, **options)
        del context
        await anyio.lowlevel.checkpoint()
        assert (kept(), tasks_alive()) == (None, before)
    finally:
        gc.enable()


@pytest.mark.parametrize("how", ["waiting", "cancelled", "answered", "followed up"])
async def test_a_run_that_has_asked_is_freed_without_the_garbage_collector(how, tmp_path):
    async def worker(prompt):
        return await current_call().ask("Which?")

    def states_alive():
        return sum(type(each) is RunState for each in gc.get_objects())

    async def use(runner):
        async with runner.stream("goal", tasks=["A", "B"], run_id="job") as run:
            async for event in run:
                if event.type == "call_waiting" and how == "cancelled":
                    await run.cancel()
                elif event.type == "call_waiting" and how == "answered":
                    await run.answer(event.question_ids[0], "This")
        if how == "followed up":
            await runner.resume("job", message="More")

    runner = TeamRunner(runner_of().team, store=SQLiteStore(tmp_path / "runs.db"))
    runner.bind_session("worker", worker)
    gc.collect()
    gc.disable()
    try:
        before = states_alive()
        await use(runner)
        await anyio.wait_all_tasks_blocked()
        assert states_alive() == before
    finally:
        gc.enable()


async def test_a_run_keeps_the_roster_that_it_started_with():
    runner = runner_of(Script(lambda _: runner.team.remove_member("worker").id, echo))
    assert (await runner.run_until_done("goal", tasks=["A", "B"])).output == "worker\n\ndid B"


async def test_a_run_inside_a_call_counts_towards_the_outer_run():
    async def worker(prompt):
        call = current_call()
        if call.task.description == "inner":
            call.report_usage(input_tokens=5, cost_usd=0.25)
            return "leaf"
        inner = await runner.run_until_done("goal", tasks=["inner", "inner"])
        assert current_call() is call
        return inner.output

    runner = runner_of(worker)
    result = await runner.run_until_done("goal", tasks=["outer"])
    assert result.output == "leaf\n\nleaf"
    assert (result.usage.input_tokens, result.usage.cost_usd, result.usage.calls) == (10, 0.5, 2)


async def test_a_context_variable_set_in_one_call_is_not_seen_by_the_next():
    async def worker(prompt):
        seen = TENANT.get()
        TENANT.set(current_call().task.id)
        return seen

    TENANT.set("caller")
    result = await runner_of(worker).run_until_done("goal", tasks=["A", "B"])
    assert result.output == "caller\n\ncaller"
