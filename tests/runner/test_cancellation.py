import asyncio
from contextlib import suppress

import anyio
import anyio.lowlevel
import pytest

from teamrunner import Agent, AgentTeam, TeamRunner, current_call
from teamrunner.runner import feed
from tests.support.model_server import ModelServer, Reply
from tests.support.teams import Script, hang, plan, runner_of


def running():
    return {task.id for task in anyio.get_running_tasks()}


async def by_scope(run, ready):
    async with anyio.create_task_group() as group:
        group.start_soon(run)
        await ready()
        group.cancel_scope.cancel()


async def by_task_cancel(run, ready):
    task = asyncio.create_task(run())
    await ready()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_cancelling_twice(run, ready):
    task = asyncio.create_task(run())
    await ready()
    task.cancel()
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_timeout(run, ready):
    async def expire():
        await ready()
        timeout.reschedule(0)

    timeout, expiry = asyncio.timeout(None), asyncio.create_task(expire())
    with pytest.raises(TimeoutError):
        async with timeout:
            await run()
    await expiry


async def by_wait_for(run, ready):
    task = asyncio.create_task(run())
    await ready()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task, 0.001)


natively = pytest.mark.parametrize(
    "cancel", [by_task_cancel, by_cancelling_twice, by_timeout, by_wait_for]
)


async def cancel_busy_workers(cancel):
    cleaned = []

    async def busy(prompt):
        if current_call().task.description == "A":
            return "kept"
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.001)
            cleaned.append(prompt)

    runner, before = runner_of(busy, concurrency=2), running()
    await cancel(
        lambda: runner.run_until_done("goal", tasks=list("ABCD")), anyio.wait_all_tasks_blocked
    )
    assert (running(), len(cleaned)) == (before, 2)
    assert [(t.status, t.attempts) for t in runner.task_board] == [("done", 1)] + [("todo", 0)] * 3


async def cancel_at_every_step(cancel):
    for steps in range(1, 16):

        async def ready(steps=steps):
            for _ in range(steps):
                await anyio.lowlevel.checkpoint()

        runner = runner_of(lead=Script(plan("A", "B")), reviewer=Script("REJECTED", hang))
        before = running()
        await cancel(lambda r=runner: r.run_until_done("goal", on_event=lambda _: None), ready)
        assert running() == before
        assert not runner.task_board.by_status("in-progress")
        runner.task_board.claim("the board is free again")


async def cancel_model_calls(cancel):
    with ModelServer(Reply("part", stall=True)) as server:
        agent = await anyio.to_thread.run_sync(lambda: Agent("openai/mock", base_url=server.url))
        runner = TeamRunner.with_agent(AgentTeam("team"), agent)
        runner.add_worker("worker")
        runner.add_worker("worker")
        before = running()
        await cancel(
            lambda: runner.run_until_done("goal", tasks=["A", "B"]),
            lambda: server.until(lambda: server.in_flight == 2),
        )
        await server.until(lambda: server.open_connections == 0)
        assert running() == before


async def cancel_with_a_callback(cancel):
    async def slowly(event):
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()
        heard.append(event)

    for steps in range(1, 16):

        async def ready(steps=steps):
            for _ in range(steps):
                await anyio.lowlevel.checkpoint()

        for on_event in (lambda event: heard.append(event), slowly):  # noqa: B023
            heard, runner = [], runner_of(Script("kept", hang))
            options = {"tasks": ["A", "B"], "on_event": on_event}
            await cancel(lambda r=runner, o=options: r.run_until_done("goal", **o), ready)
            if len(runner.task_board):
                assert [event.seq for event in heard] == list(range(1, len(heard) + 1))
                assert heard[-1].stop_reason == "cancelled"
    assert heard


scenarios = pytest.mark.parametrize(
    "scenario",
    [cancel_busy_workers, cancel_at_every_step, cancel_model_calls, cancel_with_a_callback],
)


@pytest.mark.anyio
@scenarios
async def test_a_cancelled_run_leaves_nothing_behind(scenario):
    await scenario(by_scope)


@pytest.mark.asyncio
@natively
@scenarios
async def test_asyncios_own_cancellation_leaves_nothing_behind(scenario, cancel):
    await scenario(cancel)


@pytest.mark.asyncio
async def test_on_event_hears_the_end_when_every_task_is_cancelled_at_a_shutdown():
    heard, before = [], asyncio.all_tasks()
    asyncio.ensure_future(runner_of(hang).run_until_done("g", tasks=["A"], on_event=heard.append))  # noqa: RUF006
    await anyio.wait_all_tasks_blocked()
    for task in (tasks := asyncio.all_tasks() - before):
        task.cancel()
    await asyncio.wait(tasks)
    assert heard[-1].stop_reason == "cancelled"


@pytest.mark.anyio
async def test_a_callback_that_hangs_does_not_hold_up_a_cancellation_for_ever(monkeypatch):
    monkeypatch.setattr(feed, "PATIENCE_SECONDS", 0.01)
    runner, before = runner_of(hang), running()
    await by_scope(
        lambda: runner.run_until_done("goal", tasks=["A"], on_event=hang),
        anyio.wait_all_tasks_blocked,
    )
    assert running() == before


@pytest.mark.asyncio
async def test_asyncios_cancellations_inside_an_executor_fail_that_attempt_only():
    async def times_out(prompt):
        async with asyncio.timeout(0):
            await hang(prompt)

    async def fails_in_a_task_group(prompt):
        async def child():
            raise OSError

        async with asyncio.TaskGroup() as group:
            group.create_task(child())

    async def awaits_a_cancelled_future(prompt):
        (future := asyncio.Future()).cancel()
        await future

    worker = Script(times_out, fails_in_a_task_group, awaits_a_cancelled_future, "ok")
    result = await runner_of(worker, max_rounds=4).run_until_done("goal", tasks=["A"])
    errors = [attempt.error for attempt in result.done_tasks[0].history]
    assert errors == ["TimeoutError", "OSError", "CancelledError", None]


@pytest.mark.asyncio
async def test_a_time_out_after_a_cancellation_that_the_executor_caught_fails_that_attempt_only():
    async def catches_and_hangs(prompt):
        # So do older time-out libraries, and asyncio's own task group in Python 3.11.
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await hang(prompt)
        await hang(prompt)

    runner = runner_of(catches_and_hangs, call_timeout=0.01, max_rounds=1)
    result = await runner.run_until_done("goal", tasks=["A"])
    assert result.stop_reason == "max_rounds"
    assert result.rejected_tasks[0].error == "no answer within 0.01 seconds"


@pytest.mark.anyio
async def test_no_call_begins_once_the_run_is_cancelled():
    async def cancels(prompt):
        prompts.append(prompt)
        scope.cancel()
        return "done"

    # Trio runs tasks in a random order.
    for _ in range(20):
        prompts = []
        with anyio.CancelScope() as scope:
            await runner_of(cancels).run_until_done("goal", tasks=["A", "B"])
        assert len(prompts) == 1


@pytest.mark.anyio
async def test_an_executor_that_turns_cancellation_into_an_error_loses_no_attempt():
    async def worker(prompt):
        try:
            await hang(prompt)
        finally:
            raise OSError("interrupted")

    runner = runner_of(worker)
    await by_scope(lambda: runner.run_until_done("g", tasks=["A"]), anyio.wait_all_tasks_blocked)
    assert [(task.status, task.attempts) for task in runner.task_board] == [("todo", 0)]


@pytest.mark.anyio
async def test_a_users_executor_is_never_opened_or_closed():
    class Managed(Script):
        async def aclose(self, *error):
            touched.append(self)

        __aenter__ = __aexit__ = close = aclose

    touched = []
    result = await runner_of(Managed("ok")).run_until_done("goal", tasks=["A"])
    assert (result.success, touched) == (True, [])
