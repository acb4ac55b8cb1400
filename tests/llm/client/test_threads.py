"""One runner, one agent and one client serve any number of event loops."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import anyio
import pytest

from teamrunner import Agent, llm_client
from tests.support.agent_runs import agent_for, run_tasks, runner_for
from tests.support.model_calls import ask, client_for
from tests.support.model_server import ModelServer, Reply

PAIRS = [("asyncio", "asyncio"), ("asyncio", "trio"), ("trio", "trio")]


def in_threads(main, backends):
    """Run `main(number)` on a loop of each backend, all at once."""
    with ThreadPoolExecutor(len(backends)) as pool:
        runs = [pool.submit(anyio.run, main, n, backend=name) for n, name in enumerate(backends)]
        return [run.result() for run in runs]


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("backends", PAIRS)
def test_a_run_continues_after_one_on_another_thread_has_ended(backends, held):
    both_called, first_ended = asyncio.Barrier(2), threading.Event()

    async def answer(request):
        if request.number <= 2:
            await both_called.wait()
        return Reply("ok", hold=first_ended if "slow" in request.prompt else None)

    async def main(number):
        tasks = ["slow", "next", "last"] if number else ["quick"]
        async with agent if held else nullcontext():
            result, _ = await run_tasks(runner, *tasks)
        first_ended.set()
        return result.stop_reason, result.rounds

    with ModelServer(answer) as server:
        runner = runner_for(agent := agent_for(server))
        assert in_threads(main, backends) == [("done", 1)] * 2
        anyio.run(server.until, lambda: server.open_connections == 0)
    assert len(server.requests) == 4


def test_an_agent_that_is_held_on_one_loop_serves_other_loops_in_turn():
    async def run(_):
        return (await run_tasks(runner))[0].stop_reason

    async def main():
        async with agent:
            reasons = [await run(0)]
            for backend in ("asyncio", "trio", "asyncio"):
                reasons += await anyio.to_thread.run_sync(in_threads, run, [backend])
            return [*reasons, await run(0)]

    with ModelServer() as server:
        runner = runner_for(agent := agent_for(server))
        assert anyio.run(main) == ["done"] * 5
        anyio.run(server.until, lambda: server.open_connections == 0)
    assert (len(server.requests), server.connections) == (5, 4)


@pytest.mark.slow
@pytest.mark.parametrize("backends", PAIRS)
def test_loops_share_the_limit_on_calls_at_once_though_calls_are_cancelled(backends):
    async def call(patience):
        with anyio.move_on_after(patience):
            await client.complete(ask())

    async def main(_):
        async with client, anyio.create_task_group() as group:
            for _ in range(10):
                group.start_soon(call, None)
                group.start_soon(call, 0)

    async def answer(request):
        if request.number <= 2:
            await two_at_once.wait()
        return Reply("ok", delay=0.005)

    two_at_once = asyncio.Barrier(2)
    with ModelServer(answer) as server:
        client = client_for(server, max_concurrency=2, requests_per_minute=1_000)
        in_threads(main, backends)
    assert (len(server.requests), server.most_in_flight) == (20, 2)


@pytest.mark.parametrize("backends", PAIRS)
def test_a_local_model_is_loaded_once_and_outlives_the_loop_that_loaded_it(
    backends, monkeypatch, tmp_path
):
    pytest.importorskip("xllamacpp")
    log, loaded, joined, first_ended = [], *(threading.Event() for _ in range(3))

    class Llama:
        def __init__(self, path, context):
            log.append("up")
            self.address = SimpleNamespace(base_url=server.url, api_key="one-time")

        def stop(self):
            log.append("down")

    async def first():
        async with agent:
            loaded.set()
            await anyio.to_thread.run_sync(joined.wait)
            await client.complete(ask())

    async def second():
        await anyio.to_thread.run_sync(loaded.wait)
        async with agent:
            joined.set()
            await anyio.to_thread.run_sync(first_ended.wait)
            log.append((await client.complete(ask())).message.text)

    monkeypatch.setattr("teamrunner.llm.local.model._Server", Llama)
    monkeypatch.setattr("teamrunner.llm.local.model._read_header", lambda path: (4_096, []))
    (tmp_path / "model.gguf").touch()
    agent = Agent(client := llm_client(f"local/{tmp_path}/model.gguf"))
    with ModelServer() as server, ThreadPoolExecutor(1) as pool:
        later = pool.submit(anyio.run, second, backend=backends[1])
        try:
            anyio.run(first, backend=backends[0])
        finally:
            loaded.set()
            first_ended.set()
        later.result()
    assert (log, client.context_tokens) == (["up", "ok", "down"], 4_096)
