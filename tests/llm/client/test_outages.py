"""An outage uses no attempt, and an error that one request provokes does. Time is virtual."""

import errno
import json
import logging
import subprocess
import sys

import anyio
import httpx
import pytest

from teamrunner import (
    Agent,
    AgentTeam,
    Budget,
    FatalLLMError,
    SQLiteStore,
    TeamConfig,
    TeamRunner,
    llm_client,
)
from tests.support.agent_runs import run_tasks, runner_for
from tests.support.model_calls import KEY, PRICE, Recorder, ask
from tests.support.model_server import ModelServer, Raw

FOREVER = float("inf")


def status(code, **headers):
    async def respond():
        return httpx.Response(code, json={"error": {"message": "down"}}, headers=headers)

    return respond


def raising(error):
    async def respond():
        raise error("no luck")

    return respond


async def overloaded_inside_a_200():
    error = {"error": {"type": "overloaded_error", "message": "Overloaded"}}
    return httpx.Response(200, content=f"data: {json.dumps(error)}\n\n".encode())


FAULTS = {
    **{str(code): status(code) for code in (429, 500, 502, 503, 504, 529)},
    "503, retry in a second": status(503, **{"retry-after": "1"}),
    "overloaded inside a 200": overloaded_inside_a_200,
    "refused": raising(httpx.ConnectError),
    "reset": raising(httpx.ReadError),
    "silence": anyio.sleep_forever,
}


class Provider(Recorder):
    """Answers the first request. Then fails those that hold `word`, for so many seconds."""

    def __init__(self, fault, seconds, word=""):
        super().__init__()
        self.fault, self.seconds, self.word, self.failed = FAULTS[fault], seconds, word, 0

    async def handle_async_request(self, request):
        poisoned = self.word.encode() in await request.aread()
        if self.requests and poisoned and anyio.current_time() < self.seconds:
            self.failed += 1
            return await self.fault()
        return await super().handle_async_request(request)


def client_on(transport, **options):
    options = {"base_url": "http://127.0.0.1/v1", "api_key": KEY, "price": PRICE, **options}
    return llm_client("openai/mock", transport=transport, **options)


def run_through(provider, *tasks, budget=None, **config):
    async def main():
        client = client_on(provider)
        await client.complete(ask())
        result, _ = await run_tasks(runner_for(Agent(client), **config), *tasks, budget=budget)
        return result

    return main


@pytest.mark.parametrize("fault", FAULTS)
def test_an_outage_of_two_minutes_is_waited_out_in_one_attempt(virtually, fault):
    limit = 1_800 if fault == "silence" else 10
    result, seconds = virtually(run_through(Provider(fault, 120), call_timeout=limit))
    assert (result.stop_reason, result.rounds) == ("done", 1)
    assert seconds >= 120


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_long_outage_ends_the_run_with_no_attempt_used(virtually, fault):
    result, seconds = virtually(run_through(Provider(fault, FOREVER)))
    assert (result.stop_reason, result.rounds) == ("error", 0)
    assert "openai/mock" in result.error
    assert 120 < seconds < 1_500


def test_a_long_wait_is_logged_once_as_a_warning(virtually, caplog):
    with caplog.at_level(logging.WARNING, "teamrunner"):
        virtually(run_through(Provider("503", 120)))
    assert caplog.text.count("model call retried") == 1


@pytest.mark.parametrize("fault", ["503", "429", "overloaded inside a 200", "refused"])
def test_an_outage_takes_nothing_from_the_budget(virtually, fault):
    result, _ = virtually(run_through(Provider(fault, 120), budget=Budget(max_calls=1)))
    assert (result.stop_reason, result.usage.calls) == ("done", 1)


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_run_that_an_outage_ended_is_resumed(tmp_path):
    down = Raw(b"{}", 503, {"retry-after": "0"})
    team, store = AgentTeam("team", TeamConfig(max_rounds=1)), SQLiteStore(tmp_path / "runs.db")
    with ModelServer(down) as server:
        runner = TeamRunner.with_agent(team, Agent("openai/mock", base_url=server.url), store=store)
        runner.add_worker("worker")
        stopped, _ = await run_tasks(runner, run_id="job")
        server.answer = "done"
        resumed = await runner.resume("job")
    assert (stopped.stop_reason, resumed.stop_reason, resumed.rounds) == ("error", "done", 1)


@pytest.mark.parametrize("fault", [name for name in FAULTS if name != "refused"])
@pytest.mark.slow
def test_an_error_that_one_request_provokes_fails_only_its_task(virtually, fault):
    provider = Provider(fault, FOREVER, "poison")
    result, _ = virtually(run_through(provider, "poison", "sound", max_rounds=2))
    assert result.stop_reason == "max_rounds"
    assert [task.id for task in result.done_tasks] == ["task-2"]


def test_a_server_error_that_one_request_provokes_is_found_out_early(virtually):
    provider = Provider("500", FOREVER, "poison")
    _, seconds = virtually(run_through(provider, "poison", max_rounds=1))
    assert (provider.failed, seconds < 40) == (7, True)
    assert provider.requests[-1].cap == 16


def test_the_probe_is_not_sent_beyond_the_budget(virtually):
    provider = Provider("reset", FOREVER, "poison")
    result, _ = virtually(run_through(provider, "poison", budget=Budget(max_calls=6)))
    assert (result.stop_reason, provider.failed, len(provider.requests)) == ("budget", 6, 1)


@pytest.mark.parametrize("fault", ["refused", "reset"])
def test_an_address_that_has_never_answered_fails_within_seconds(virtually, fault):
    async def main():
        transport = httpx.MockTransport(lambda request: FAULTS[fault]())
        return (await run_tasks(runner_for(Agent(client_on(transport)))))[0]

    result, seconds = virtually(main)
    assert (result.stop_reason, result.rounds, seconds < 5) == ("error", 0, True)
    assert "check the address" in result.error


@pytest.mark.anyio
async def test_a_proxys_own_error_for_a_wrong_address_is_not_waited_out(monkeypatch):
    with ModelServer(Raw(b"Unknown host", 503, {"retry-after": "0"})) as proxy:
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.port}")
        with pytest.raises(FatalLLMError, match="check the address"):
            await llm_client("ollama/m", base_url="http://model.invalid").complete(ask())
    assert len(proxy.requests) == 4


def test_an_outage_that_is_announced_for_an_hour_is_not_waited_for(virtually, monkeypatch):
    monkeypatch.setitem(FAULTS, "maintenance", status(503, **{"retry-after": "3600"}))
    result, seconds = virtually(run_through(Provider("maintenance", FOREVER)))
    assert (result.stop_reason, result.rounds, seconds) == ("error", 0, 0)
    assert "unavailable" in result.error


OUT_OF_FILES = """
import os, resource, sys, anyio
from teamrunner import LLMError, LLMRequest, Message, llm_client
import teamrunner.llm.client
teamrunner.llm.client.backoff = lambda failures: 0

async def main():
    client, request = llm_client("ollama/m", base_url=sys.argv[1]), LLMRequest(messages=[])
    await client.complete(request)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    try:
        await client.complete(request)
    except LLMError as error:
        print(error)

anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on open files")
@pytest.mark.parametrize(("backend", "host"), [("asyncio", "localhost"), ("trio", "127.0.0.1")])
@pytest.mark.slow
def test_a_process_that_is_out_of_files_is_told_so(backend, host):
    with ModelServer() as server:
        command = [sys.executable, "-c", OUT_OF_FILES, f"http://{host}:{server.port}", backend]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Too many open files" in said
    assert "ulimit -n" in said
    assert "check the address" not in said


def test_a_brief_lack_of_files_is_waited_out(virtually):
    class OutOfFiles(Recorder):
        async def handle_async_request(self, request):
            if anyio.current_time() < 2:
                raise httpx.ConnectError("failed") from OSError(errno.EMFILE, "Too many open files")
            return await super().handle_async_request(request)

    response, _ = virtually(lambda: client_on(OutOfFiles()).complete(ask()))
    assert response.message.text == "ok"
