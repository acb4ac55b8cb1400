"""Connections and a local model's server live as long as the client has users."""

import asyncio
import gc
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import httpx
import pytest

from teamrunner.core.content import Attachment
from teamrunner.core.errors import TeamConfigError
from teamrunner.llm.client import llm_client
from teamrunner.llm.protocol import BadRequestError, Message
from tests.support.model_calls import VERDICT, Recorder, ask, client_for
from tests.support.model_server import ModelServer, Raw, Reply

pytestmark = pytest.mark.anyio


async def test_an_open_client_reuses_its_connection_and_the_last_user_closes_it(wire):
    with ModelServer() as server:
        async with client_for(server, wire) as client:
            async with client:
                await client.complete(ask())
            await client.complete(ask())
            assert (server.connections, server.open_connections) == (1, 1)
        await server.until(lambda: server.open_connections == 0)


def test_one_client_serves_one_event_loop_after_another():
    async def three_calls():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(client.complete, ask())
        await server.until(lambda: server.open_connections == 0)

    with ModelServer() as server:
        client = client_for(server, max_concurrency=1, requests_per_minute=100)
        for backend in ("asyncio", "trio", "asyncio"):
            anyio.run(three_calls, backend=backend)
    assert len(server.requests) == 9


@pytest.mark.parametrize("reply", [Reply(delay=3600), Reply("part", stall=True)])
async def test_cancelled_calls_leave_no_connection(wire, reply):
    with ModelServer(reply) as server:
        client = client_for(server, wire, max_concurrency=3)
        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(client.complete, ask())
            await server.until(lambda: server.in_flight == 3)
            group.cancel_scope.cancel()
        await server.until(lambda: server.open_connections == 0)


async def cancel_by_scope(call, steps):
    async with anyio.create_task_group() as group:
        group.start_soon(call)
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        group.cancel_scope.cancel()


async def cancel_by_asyncio(call, steps):
    task = asyncio.create_task(call())
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() or task.result()


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    ("anyio_backend", "cancel"),
    [("asyncio", cancel_by_scope), ("trio", cancel_by_scope), ("asyncio", cancel_by_asyncio)],
)
@pytest.mark.slow
async def test_a_call_cancelled_at_any_step_leaks_nothing(anyio_backend, cancel, held):
    with ModelServer() as server:
        client = client_for(server, max_concurrency=1, max_retries=0)
        await client.complete(ask())
        gc.disable()  # a leaked socket must not be closed by the collector
        try:
            for steps in range(70):
                async with client if held else anyio.create_task_group():
                    if held:
                        await client.complete(ask())
                    await cancel(lambda: client.complete(ask()), steps)
                    assert (await client.complete(ask())).message.text == "ok"
                await server.until(lambda: server.open_connections == 0)
        finally:
            gc.enable()
    gc.collect()


async def test_a_connection_that_the_server_dropped_is_replaced_at_no_cost():
    async def restart():
        raise AssertionError("nothing was billed")

    with ModelServer(["first", Raw(status=None), "second"]) as server:
        async with client_for(server, max_retries=0) as client:
            await client.complete(ask())
            assert (await client.complete(ask(on_restart=restart))).message.text == "second"


async def test_a_test_that_mocks_httpx_does_not_reach_the_server(monkeypatch):
    async def mocked(transport, request):
        return httpx.Response(
            200, json={"choices": [{"message": {"content": "mocked"}, "finish_reason": "stop"}]}
        )

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", mocked)
    with ModelServer("real") as server:
        async with client_for(server) as client:
            assert (await client.complete(ask())).message.text == "mocked"
    assert server.connections == 0


async def test_a_connection_that_the_server_said_it_would_close_is_not_used_again():
    reply = b'{"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}'
    headers = {"connection": "close", "content-type": "application/json"}
    with ModelServer(Raw(reply, 200, headers)) as server:
        async with client_for(server, max_retries=0) as client:
            texts = [(await client.complete(ask())).message.text for _ in range(2)]
    assert (texts, server.connections) == (["ok", "ok"], 2)


async def test_the_connections_of_a_burst_are_closed_once_they_have_long_been_idle(monkeypatch):
    together, now = asyncio.Barrier(4), 0

    async def answer(request):
        if request.number <= 4:
            await together.wait()
        return "ok"

    monkeypatch.setattr("teamrunner.llm.client.monotonic", lambda: now)
    with ModelServer(answer) as server:
        async with client_for(server) as client:
            async with anyio.create_task_group() as group:
                for _ in range(4):
                    group.start_soon(client.complete, ask())
            for _ in range(2):
                now += 20
                await client.complete(ask())
            await server.until(lambda: server.open_connections == 1)
            assert server.connections == 4


async def test_replacing_a_dropped_connection_leaves_no_more_than_max_concurrency():
    with ModelServer(["first", Raw(status=None), "ok"]) as server:
        async with client_for(server, max_concurrency=1, max_retries=0) as client:
            await client.complete(ask())
            # One call opens a connection while the other, whose own was dropped, waits its turn.
            async with anyio.create_task_group() as group:
                for _ in range(2):
                    group.start_soon(client.complete, ask())
            await server.until(lambda: server.open_connections == 1)


async def test_a_callers_transport_is_used_and_left_open():
    transport = Recorder()
    await llm_client("ollama/m", transport=transport).complete(ask())
    assert (len(transport.requests), transport.closed) == (1, False)


@pytest.fixture
def local(monkeypatch):
    """A mock server in the place of the embedded model."""
    with ModelServer(Reply("ok", delay=0.01)) as server:
        server.log, server.broken = [], False

        @asynccontextmanager
        async def serve():
            if server.broken:
                raise TeamConfigError("no such file")
            server.log.append("up")
            try:
                yield SimpleNamespace(base_url=server.url, api_key="one-time")
            finally:
                await anyio.sleep(0.02)
                server.log.append("down")

        def escape(data):
            return json.loads(json.dumps(data).replace("<|", "< |"))

        model = SimpleNamespace(serve=serve, context_tokens=None, escape=escape)
        monkeypatch.setattr("teamrunner.llm.local.model.LocalModel", lambda name: model)
        yield server


async def test_a_local_model_is_served_once_for_all_users_one_call_at_a_time(local):
    client = llm_client("local/any", max_concurrency=4)
    assert local.log == []
    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(client.complete, ask())
    assert (local.log, local.most_in_flight) == (["up", "down"], 1)


async def test_a_local_model_gets_escaped_text_and_the_whole_schema_for_free(local):
    request = ask(
        "<|a|>", Message("tool", "<|b|>", tool_call_id="1"), system="<|c|>", output_schema=VERDICT
    )
    response = await llm_client("local/any").complete(request)
    [sent] = local.requests
    assert [text for _, text in sent.turns] == ["< |c|>", "< |a|>", "< |b|>"]
    assert (sent.schema, sent.headers["authorization"]) == (VERDICT, "Bearer one-time")
    assert response.usage.cost_usd == 0


async def test_a_new_user_waits_for_a_local_model_that_is_shutting_down(local):
    client = llm_client("local/any")
    await client.__aenter__()
    async with anyio.create_task_group() as group:
        group.start_soon(client.__aexit__)
        await anyio.sleep(0.005)
        await client.complete(ask())
    assert local.log == ["up", "down", "up", "down"]


async def test_a_local_model_stops_under_cancellation_and_starts_after_a_failure(local):
    client, local.broken = llm_client("local/any"), True
    with pytest.raises(TeamConfigError, match="no such file"):
        await client.complete(ask())
    local.broken = False
    with anyio.CancelScope() as scope:
        async with client:
            scope.cancel()
    assert local.log == ["up", "down"]


async def test_a_local_model_is_sent_no_image(local):
    image = Attachment(b"GIF89a", "image/gif")
    with pytest.raises(BadRequestError, match="local/any: it reads only text"):
        await llm_client("local/any").complete(ask(Message("user", "", attachments=(image,))))
    assert local.requests == []
