"""Concurrency, rates and the pause after a 429 are shared by all calls on a client."""

import threading
import time
from contextlib import contextmanager
from contextvars import ContextVar
from email.utils import formatdate
from types import SimpleNamespace

import anyio
import httpx
import pytest
import trio.testing

from teamrunner.calls.call import CURRENT
from teamrunner.core.errors import LLMError
from teamrunner.llm.client import llm_client
from teamrunner.llm.wire.errors import read_error
from tests.support.model_calls import Recorder, ask, client_for
from tests.support.model_server import ModelServer, Reply


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("limit", "calls", "at_once"),
    [pytest.param(None, 256, 256, marks=pytest.mark.slow), (3, 10, 3)],
)
async def test_as_many_calls_are_in_flight_as_the_limit_allows(limit, calls, at_once):
    go = threading.Event()
    with ModelServer(Reply("ok", hold=go)) as server:
        client = client_for(server, max_concurrency=limit)
        async with anyio.create_task_group() as group:
            for _ in range(calls):
                group.start_soon(client.complete, ask())
            await server.until(lambda: server.in_flight == at_once)
            go.set()
    assert server.most_in_flight == server.connections == at_once
    assert len(server.requests) == calls


class Timed(Recorder):
    """Notes when each request comes, takes a second over it, and first plays its `faults`."""

    def __init__(self, faults=(), reply=None):
        super().__init__(reply)
        self.faults, self.times = list(faults), []

    async def handle_async_request(self, request):
        self.times.append(anyio.current_time())
        if self.faults:
            return self.faults.pop(0)
        await anyio.sleep(1)
        return await super().handle_async_request(request)


class Stopwatch:
    """Stands in for a call's clock, and adds up how long it was stopped."""

    seconds = depth = 0

    @contextmanager
    def stopped(self):
        began, self.depth = anyio.current_time(), self.depth + 1
        try:
            yield
        finally:
            self.depth -= 1
            self.seconds += 0 if self.depth else anyio.current_time() - began


WATCH = ContextVar("watch")


@pytest.fixture
def simulate(monkeypatch):
    """Start calls at the given seconds of virtual time, and return how long their clocks stood."""
    monkeypatch.setattr("teamrunner.llm.rate_limits.monotonic", anyio.current_time)
    for module in ("client", "rate_limits"):
        monkeypatch.setattr(
            f"teamrunner.llm.{module}.clock_stopped", lambda: WATCH.get(Stopwatch()).stopped()
        )

    def run(transport, starts, prompt="hi", **options):
        client, watches = llm_client("ollama/m", transport=transport, **options), []
        clock = trio.testing.MockClock()

        async def call(start):
            await anyio.sleep(start)
            watches.append(watch := Stopwatch())
            WATCH.set(watch)
            CURRENT.set(SimpleNamespace(run_id="r", member_id="m", task=None))
            await client.complete(ask(prompt))

        async def main():
            async with client, anyio.create_task_group() as group:
                clock.autojump_threshold = 0
                for start in starts:
                    group.start_soon(call, start)

        trio.run(main, clock=clock)
        return sum(watch.seconds for watch in watches)

    return run


def test_one_429_holds_back_ten_workers_who_restart_at_different_moments(simulate):
    server = Timed([httpx.Response(429, headers={"retry-after": "20"})])
    stopped = simulate(server, [0, *[1] * 9], max_concurrency=10)
    first, *rest = server.times
    assert first == 0
    assert len(set(rest)) == 10
    assert all(20 <= moment <= 25 for moment in rest)
    assert stopped == pytest.approx(sum(rest) - 9 + 1)  # with the second that the retry took


def test_a_server_error_holds_back_only_its_own_call(simulate):
    server = Timed([httpx.Response(500, headers={"retry-after-ms": "20000", "retry-after": "99"})])
    simulate(server, [0, 1])
    assert server.times == [0, 1, 20]


def test_retries_back_off_and_then_give_up(simulate):
    server = Timed(httpx.Response(503) for _ in range(99))
    with pytest.RaisesGroup(pytest.RaisesExc(LLMError, match="after 12 tries: HTTP 503")):
        simulate(server, [0])
    for n, longest in enumerate([0.5, 1, 2, 4, 8, 16, 30, 30]):
        assert 0.75 * longest <= server.times[n + 1] - server.times[n] <= longest


def test_a_wait_for_a_slot_does_not_count_towards_the_calls_timeout(simulate):
    assert simulate(Timed(), [0, 0, 0], max_concurrency=1) == 1 + 2


def test_no_minute_holds_more_requests_than_the_rate(simulate):
    server = Timed()
    stopped = simulate(server, [0, 30, 30, 30, 30], requests_per_minute=2)
    assert server.times == [0, 30, 60, 90, 120]
    assert stopped == 30 + 60 + 90


def test_the_token_rate_counts_prompts_at_once_and_replies_when_known(simulate):
    server = Timed()
    simulate(server, [0, 0, 0], prompt="x" * 1600, tokens_per_minute=1000)
    assert server.times == [0, 0, 60]
    server = Timed(reply=Reply("ok", output_tokens=5000))
    simulate(server, [0, 2], tokens_per_minute=1000)
    assert server.times == [0, 61]


def test_a_prompt_larger_than_the_token_rate_goes_alone(simulate):
    server = Timed()
    simulate(server, [0, 0], prompt="x" * 9000, tokens_per_minute=1000)
    assert server.times == [0, 60]


def test_retry_after_may_be_a_date_and_nonsense_is_ignored():
    def wait(text):
        return read_error({}, 429, {"retry-after": text}).retry_after

    assert wait(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=10)
    assert wait("1.5") == 1.5
    assert [wait(text) for text in ("soon", "-1", "nan", "inf", "")] == [None] * 5
