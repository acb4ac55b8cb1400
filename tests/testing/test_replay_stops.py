"""Replaying calls and runs that were interrupted."""

import anyio
import httpx
import pytest
from anyio.lowlevel import checkpoint
from trio.testing import MockClock

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    FatalError,
    TeamMemberOptions,
    TeamRunner,
    Verdict,
    llm_client,
)
from teamrunner.testing import ScriptedExecutor, record, replay
from tests.support.agent_runs import run_tasks, runner_for
from tests.support.model_calls import KEY, PRICE, client_for
from tests.support.model_server import ModelServer, Reply
from tests.support.teams import hang, runner_of
from tests.testing.both_ways import both_ways, unreachable

pytestmark = pytest.mark.anyio


async def test_a_time_out_is_played_without_waiting_for_it(tape):
    with record(tape):
        await run_tasks(runner_of(hang, call_timeout=0.01, max_rounds=1))
    with replay(tape):
        result, _ = await run_tasks(runner_of(unreachable, call_timeout=9_999, max_rounds=1))
    assert result.rejected_tasks[0].error == "no answer within 9999 seconds"


async def test_a_run_out_of_time_stops_without_waiting_for_it(tape):
    with record(tape):
        await run_tasks(runner_of(hang, concurrency=2), "a", "b", budget=Budget(max_seconds=0.05))
    with replay(tape):
        runner = runner_of(unreachable, concurrency=2)
        result, _ = await run_tasks(runner, "a", "b", budget=Budget(max_seconds=9_999))
    assert (result.stop_reason, len(result.unfinished_tasks)) == ("timeout", 2)


async def test_a_stream_that_was_left_is_played_up_to_there(tape):
    async def leave_early(worker):
        async with runner_of(worker, concurrency=2).stream("Goal", tasks=["a", "b"]) as run:
            async for event in run:
                if event.type == "task_approved":
                    break
        return run.result.stop_reason, run.result.output

    with record(tape):
        first = await leave_early(ScriptedExecutor("Quick", tasks={"task-2": hang}))
    with replay(tape):
        assert await leave_early(unreachable) == first == ("cancelled", "Quick")


async def test_a_model_call_that_was_cancelled_unsent_is_played_as_free(tape):
    async def leave_early(server):
        agent = Agent(client_for(server, max_concurrency=1))
        runner = runner_for(agent, member=TeamMemberOptions(concurrency=3))
        async with runner.stream("Goal", tasks=["a", "b", "c"]) as run:
            async for event in run:
                if event.type == "task_approved":
                    await server.until(lambda: len(server.requests) == 2)
                    break
        return run.result.usage.calls

    with ModelServer(["Quick", Reply(stall=True)]) as server:
        with record(tape):
            assert await leave_early(server) == 2
        with replay(tape):
            assert await leave_early(server) == 2


async def test_a_model_call_that_failed_unsent_is_played_as_free(tape):
    class Broken(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            raise RuntimeError("no token for the gateway")

    agent = Agent(llm_client("openai/mock", api_key=KEY, price=PRICE, transport=Broken()))
    with record(tape):
        first, _ = await run_tasks(runner_for(agent, max_rounds=1))
    with replay(tape):
        second, _ = await run_tasks(runner_for(agent, max_rounds=1))
    assert first.usage.calls == second.usage.calls == 0


async def test_a_fatal_error_interrupts_the_other_calls_again(tape):
    worker = ScriptedExecutor(hang, tasks={"task-2": "Fine", "task-3": FatalError("no credit")})
    runners = [runner_of(each, concurrency=2) for each in (worker, unreachable)]
    result = await both_ways(tape, *runners, "a", "b", "c")
    assert (result.error, result.output) == ('"worker": no credit', "Fine")


@pytest.mark.parametrize("anyio_backend", [("trio", {"clock": MockClock(autojump_threshold=0)})])
async def test_a_call_that_is_held_back_does_not_time_out(tape):
    async def check(task, workspace):
        if task.id == "task-1":
            await pause()
            checked.set()
        return Verdict(True)

    async def second(prompt):
        await checked.wait()
        return "B"

    def runner(worker, timeout):
        runner = TeamRunner(AgentTeam("team"), checks=[check])
        runner.team.add_member("worker", "worker", concurrency=2, timeout=timeout)
        runner.bind_session("worker", worker)
        return runner

    checked, pause = anyio.Event(), checkpoint
    with record(tape):
        await run_tasks(runner(ScriptedExecutor("A", tasks={"task-2": second}), None), "a", "b")
    pause = lambda: anyio.sleep(30)  # noqa: E731
    with replay(tape):
        result, _ = await run_tasks(runner(unreachable, 20), "a", "b")
    assert (result.output, result.rounds) == ("A\n\nB", 1)


async def test_an_answer_that_slipped_in_after_a_stop_does_so_again(tape):
    async def late(prompt):
        asked.set()
        with anyio.CancelScope(shield=True):
            await failed.wait()
        return "Just in"

    async def fatal(prompt):
        await asked.wait()
        failed.set()
        raise FatalError("no credit")

    asked, failed = anyio.Event(), anyio.Event()
    worker = ScriptedExecutor(late, tasks={"task-2": fatal})
    runners = [runner_of(each, concurrency=2) for each in (worker, unreachable)]
    result = await both_ways(tape, *runners, "a", "b")
    assert (result.stop_reason, result.output) == ("error", "Just in")
