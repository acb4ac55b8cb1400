"""Starting, watching and stopping runs."""

import asyncio
from contextlib import suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from pydantic import BaseModel
from temporalio.client import Client
from temporalio.service import RetryConfig

from teamrunner import FatalError, TeamConfigError, TeamRunnerError, UnknownRunError
from teamrunner.integrations.temporal import TeamClient, client, team_worker, worker
from teamrunner.integrations.temporal.client import retry_in_outage
from tests.integrations.temporal.site import QUICK_THEN_SLOW, Gate
from tests.support.teams import Script, runner_of

pytestmark = pytest.mark.anyio


async def test_one_run_id_is_one_run(site):
    gate = Gate()
    options = {"tasks": QUICK_THEN_SLOW, "run_id": site.queue}
    async with site.worker(runner_of(gate)):
        await asyncio.gather(*(site.client.start("The goal", **options) for _ in range(3)))
        await gate.reached.wait()
        with pytest.raises(TeamConfigError, match='has another goal, "The goal"'):
            await site.client.start("Another", **options)
        with pytest.raises(TeamConfigError, match="did not begin with these tasks"):
            await site.client.start("The goal", tasks=["other"], run_id=site.queue)
        gate.open.set()
        first = await site.client.run_until_done("The goal", **options)
    assert await site.client.run_until_done("The goal", **options) == first
    assert (first.success, gate.asked) == (True, ["quick", "slow"])
    with pytest.raises(TeamConfigError, match="has another goal"):
        await site.client.start("Another", **options)
    with pytest.raises(TeamConfigError, match="belongs to the task queue"):
        await TeamClient(site.temporal, "other", payloads=site.payloads).start("Hi", **options)


async def test_the_board_can_be_read_while_the_run_works_and_after(site):
    gate, client = Gate(), site.client
    async with site.worker(runner_of(gate), max_cached_workflows=0):
        run_id = await client.start("The goal", tasks=QUICK_THEN_SLOW)
        await gate.reached.wait()
        board = await client.task_board(run_id)
        assert [(t.status, t.result) for t in board] == [
            ("done", "did quick"),
            ("in-progress", None),
        ]
        await client.cancel(run_id)
        result = await client.result(run_id)
    assert gate.cancelled.is_set()
    assert (await client.task_board(run_id)).stats()["done"] == 1
    assert await client.resume(run_id, reopen=False) == result
    with pytest.raises(TeamConfigError, match="did not begin with these tasks"):
        await client.start("The goal", tasks=QUICK_THEN_SLOW[:1], run_id=run_id)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"account": "tenant"}, "account= cannot be used here: .* give the run a budget="),
        ({"workspace": "."}, "workspace= cannot be used here: .* a task queue of its own"),
        ({"approve_plan": print}, "a function cannot be sent to workers"),
        ({"context": object()}, "must be JSON data"),
        ({"context": {1: (2,)}}, "must be JSON data"),
        ({"context": "x" * 100_000}, "shorten it to 100,000"),
        ({"on_event": 1}, "on_event must be a function"),
    ],
    ids=range(7),
)
async def test_an_option_that_cannot_work_here_is_refused(site, options, said):
    for method in (site.client.run_until_done, site.client.resume):
        with pytest.raises(TeamConfigError, match=said):
            await method("any", **options)


async def test_a_run_that_is_cancelled_before_any_worker_is_there_makes_no_call(site):
    worker = Script("done")
    run_id = await site.client.start("The goal", tasks=["a"])
    await site.client.cancel(run_id)
    async with site.worker(runner_of(worker)):
        result = await site.client.result(run_id)
    assert (result.stop_reason, worker.calls) == ("cancelled", [])


async def test_a_refused_run_can_be_started_again(site):
    class Answer(BaseModel):
        text: str

    lead = Script(FatalError("bad key"), '{"tasks": ["a"]}', '{"text": "hi"}')
    runner, options = runner_of(lead=lead), {"run_id": site.queue, "output_type": Answer}
    with pytest.raises(TeamConfigError, match='no output type like "Answer"; pass the same'):
        await site.run(runner, **options)
    async with site.worker(runner, output_types=[Answer], context="a database"):
        with pytest.raises(FatalError, match="bad key"):
            await site.client.run_until_done("The goal", **options)
        result = await site.client.run_until_done("The goal", **options)
    assert (result.parsed(Answer).text, lead.calls[0].context) == ("hi", "a database")


async def test_a_run_that_is_unknown_or_terminated_is_named(site):
    for method in (
        site.client.result,
        site.client.task_board,
        site.client.cancel,
        site.client.resume,
    ):
        with pytest.raises(UnknownRunError, match='no run "nope"'):
            await method("nope")
    run_id = await site.client.start("The goal")
    await site.temporal.get_workflow_handle(f"teamrunner/{run_id}").terminate()
    with pytest.raises(TeamRunnerError, match="with no result"):
        await site.client.result(run_id)


class Proxy:
    """Carries connections to the test's server, unless it is down."""

    def __init__(self, address):
        self._host, port = address.split(":")
        self._port, self._scopes, self.is_down = int(port), [], False

    def cut(self):
        self.is_down = True
        for scope in self._scopes:
            scope.cancel()

    async def carry(self, near):
        async def pump(source, sink):
            with suppress(anyio.BrokenResourceError):
                async for data in source:
                    await sink.send(data)
            group.cancel_scope.cancel()

        far = await anyio.connect_tcp(self._host, self._port)
        async with near, far, anyio.create_task_group() as group:
            self._scopes.append(group.cancel_scope)
            if not self.is_down:
                group.start_soon(pump, near, far)
                group.start_soon(pump, far, near)


def watch(monkeypatch, module):
    """Return events for the module's first use of `retry_in_outage`, and its first failure."""
    began, failed = anyio.Event(), anyio.Event()

    async def watched(request):
        async def once():
            began.set()
            try:
                return await request()
            except Exception:
                failed.set()
                raise

        return await retry_in_outage(once)

    monkeypatch.setattr(module, "retry_in_outage", watched)
    return began, failed


async def test_an_answer_and_a_waiting_client_outlast_an_outage(site, monkeypatch):
    gate, proxy, results = Gate(), Proxy(site.address), []
    (waits, client_failed), (_, worker_failed) = (watch(monkeypatch, m) for m in (client, worker))

    async def run():
        team = TeamClient(temporal, site.queue, payloads=site.payloads)
        results.append(await team.run_until_done("The goal", tasks=QUICK_THEN_SLOW))

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as serving:
        serving.start_soon(listener.serve, proxy.carry)
        address = f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        temporal = await Client.connect(address, retry_config=RetryConfig(max_retries=1))
        options = {"payloads": site.payloads, "heartbeat_timeout": 120}
        serving_team = team_worker(runner_of(gate), temporal, site.queue, **options)
        async with serving_team, anyio.create_task_group() as running:
            running.start_soon(run)
            await gate.reached.wait()
            await waits.wait()
            proxy.cut()
            gate.open.set()
            with anyio.fail_after(100):
                await worker_failed.wait()
                await client_failed.wait()
            proxy.is_down = False
        serving.cancel_scope.cancel()
    assert (results[0].success, results[0].usage.calls, gate.asked) == (True, 2, ["quick", "slow"])
