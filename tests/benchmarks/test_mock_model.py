"""The server's counts, which show that every contestant does the same work."""

import asyncio
import json
import socket
import sys

import pytest

from benchmarks import workload
from benchmarks.compare.environments import Failed
from benchmarks.compare.parts import call_over_http
from benchmarks.mock_model import Model, OtherWork, check_work
from benchmarks.samples.loopback import loopback_only

pytestmark = pytest.mark.slow


def counts_of(contestant):
    model = Model()

    async def ask(role, prompt, path="/v1"):
        body = json.dumps([workload.ROLES.get(role), prompt]).encode()
        reply, _ = await model.answer(f"post {path} http/1.1".encode(), body)
        choices = json.loads(reply.partition(b"\r\n\r\n")[2]).get("choices")
        return choices and choices[0]["message"]["content"]

    asyncio.run(contestant(ask))
    return model.take_counts()


def test_the_workload_passes_and_a_warm_up_is_not_counted():
    async def contestant(ask):
        await ask("worker", "Write item 1.", workload.WARM_UP)
        await workload.gather(ask, 20, 4)

    seen = counts_of(contestant)
    assert seen["calls"] == {"plan": 1, "draft": 20, "rejection": 2, "mended": 2, "approval": 20}
    assert seen["most_in_flight"] == 4
    check_work(seen, 20, 4)


async def skips_reviews(ask):
    for task in await workload.plan(ask, workload.goal(20)):
        await ask("worker", task)


async def asks_something_else_too(ask):
    await workload.gather(ask, 20, 4)
    await ask("worker", "Sum it all up.")


async def does_one_task_for_another(ask):
    planned = await workload.plan(ask, workload.goal(20))
    await workload.finish_all(ask, [planned[1], *planned[1:]], 4)


async def takes_more_slots(ask):
    await workload.gather(ask, 20, 5)


@pytest.mark.parametrize(
    ("contestant", "words"),
    [
        (skips_reviews, "counted {'plan': 1, 'draft': 20}, not"),
        (asks_something_else_too, "'unknown': 1"),
        (does_one_task_for_another, "2 calls repeated"),
        (takes_more_slots, "5 calls were in flight"),
    ],
)
def test_other_work_is_refused(contestant, words):
    with pytest.raises(OtherWork, match=words):
        check_work(counts_of(contestant), 20, 4)


@pytest.mark.parametrize("module", ["ours", "httpx_slots"])
def test_we_and_the_floor_do_the_workload_over_http(module):
    taken = call_over_http(sys.executable, module, 10, 2, deltas=3, seconds=0.001)
    # No run can beat the ideal, however fast the machine.
    assert taken["over_ideal"] >= 1
    assert min(taken["cpu_ms"], taken["peak_mb"]) > 0


def test_a_samples_peak_memory_is_its_own_and_not_the_commands():
    ballast = b"x" * 200_000_000
    taken = call_over_http(sys.executable, "httpx_slots", 10, 2)
    assert 10 < taken["peak_mb"] < len(ballast) / 1e6


def test_a_sample_that_left_the_server_idle_fails(monkeypatch):
    monkeypatch.setattr("benchmarks.compare.parts.run_module", lambda *_: {})
    with pytest.raises(Failed, match=r"ours did other work than W\(10, 2\)"):
        call_over_http(sys.executable, "ours", 10, 2)


def test_a_sample_fails_for_another_host_even_if_it_hides_the_error(monkeypatch):
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port: looked_up.append(host))

    def sample():
        with loopback_only():
            socket.getaddrinfo("127.0.0.1", 80)
            with pytest.raises(PermissionError, match="may not reach"):
                socket.getaddrinfo("telemetry.invalid", 443)

    with pytest.raises(PermissionError, match=r"tried to reach \['telemetry\.invalid'\]"):
        sample()
    assert looked_up == ["127.0.0.1"]
