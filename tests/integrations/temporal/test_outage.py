"""The server is out of reach for longer than Temporal's client goes on trying."""

from contextlib import suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from temporalio.client import Client
from temporalio.service import RetryConfig

from teamrunner.integrations.temporal import TeamClient, activities, client, outages, team_worker
from tests.integrations.temporal.test_runs import QUICK_THEN_SLOW, Gate
from tests.support.teams import runner_of

pytestmark = pytest.mark.anyio


class Line:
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
    """Return events for the module's first patient request, and for its first that fails."""
    began, failed = anyio.Event(), anyio.Event()

    async def watched(request):
        async def once():
            began.set()
            try:
                return await request()
            except Exception:
                failed.set()
                raise

        return await outages.patiently(once)

    monkeypatch.setattr(module, "patiently", watched)
    return began, failed


async def test_an_answer_and_a_waiting_client_sit_out_an_outage(site, monkeypatch):
    gate, line, results = Gate(), Line(site.address), []
    (waits, client_failed), (_, worker_failed) = (
        watch(monkeypatch, m) for m in (client, activities)
    )

    async def run():
        team = TeamClient(temporal, site.queue, payloads=site.payloads)
        results.append(await team.run_until_done("The goal", tasks=QUICK_THEN_SLOW))

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as serving:
        serving.start_soon(listener.serve, line.carry)
        address = f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        temporal = await Client.connect(address, retry_config=RetryConfig(max_retries=1))
        options = {"payloads": site.payloads, "heartbeat_timeout": 120}
        worker = team_worker(runner_of(gate), temporal, site.queue, **options)
        async with worker, anyio.create_task_group() as running:
            running.start_soon(run)
            await gate.reached.wait()
            await waits.wait()
            line.cut()
            gate.open.set()
            with anyio.fail_after(100):
                await worker_failed.wait()
                await client_failed.wait()
            line.is_down = False
        serving.cancel_scope.cancel()
    assert (results[0].success, results[0].usage.calls, gate.asked) == (True, 2, ["quick", "slow"])
