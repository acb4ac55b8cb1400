"""What a model call costs through TeamRunner, Agent and HTTP, beside the same work done by hand.

    python benchmarks/model_calls.py [--repeats 5] [--scale 1]

W(N, C) is one call that plans N tasks, then a worker's and a reviewer's call for each, with every
tenth task rejected once and at most C calls at a time. The server is another process, so CPU time
is the client's alone. Contenders take turns, and a ratio is the median of those within each turn.
"""

import argparse
import asyncio
import gc
import json
import ssl
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from teamrunner import (
    Agent,
    AgentDefinition,
    AgentRegistry,
    AgentTeam,
    Price,
    TeamConfig,
    TeamMemberOptions,
    TeamRunner,
    llm_client,
)

GOAL = "Write every item."
# The server tells the roles apart by these.
PROMPTS = {"lead": "You lead.", "worker": "You work.", "reviewer": "You review."}
Contender = Callable[[str, int, int], Awaitable[None]]


class Sample(NamedTuple):
    cpu_per_call: float
    wall: float
    most_in_flight: int


async def whole_stack(url: str, tasks: int, slots: int, schedule: str = "rounds") -> None:
    client = llm_client(
        "openai/instant",
        base_url=url,
        api_key="not-a-real-key",
        max_concurrency=slots,
        price=Price(1, 5),
    )
    team = AgentTeam("benchmark", TeamConfig(max_tasks=tasks, schedule=schedule))
    registry = AgentRegistry()
    for name, prompt in PROMPTS.items():
        registry.register(AgentDefinition(name, prompt=prompt))
    runner = TeamRunner.with_agent(team, Agent(client), None, registry)
    runner.add_lead("lead")
    runner.add_worker("worker", TeamMemberOptions(concurrency=slots))
    runner.add_reviewer("reviewer")
    result = await runner.run_until_done(GOAL)
    assert len(result.done_tasks) == tasks, result.error


async def floor(url: str, tasks: int, slots: int) -> None:
    """One bare httpx transport for each slot: no time-outs, retries, usage, events or board."""
    endpoint = httpx.URL(f"{url}/chat/completions")
    headers = {"authorization": "Bearer not-a-real-key"}

    async def call(transport: httpx.AsyncHTTPTransport, system: str, prompt: str) -> str:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        body = {"model": "instant", "messages": messages, "stream": True}
        request = httpx.Request("POST", endpoint, headers=headers, json=body)
        response = await transport.handle_async_request(request)
        pieces, rest = [], b""
        async for chunk in response.stream:
            *events, rest = (rest + chunk).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]" and (choices := json.loads(event[6:])["choices"]):
                    pieces.append(choices[0]["delta"].get("content", ""))
        await response.aclose()
        return "".join(pieces)

    async def work(transport: httpx.AsyncHTTPTransport, plan: Iterator[str]) -> None:
        for task in plan:
            prompt = f"{GOAL}\n{task}"
            while True:
                result = await call(transport, PROMPTS["worker"], prompt)
                verdict = json.loads(
                    await call(transport, PROMPTS["reviewer"], f"{task}\n{result}")
                )
                if verdict["approved"]:
                    break
                prompt += f"\n{result}\n{verdict['feedback']}"

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    async with AsyncExitStack() as stack:
        transports = [
            await stack.enter_async_context(httpx.AsyncHTTPTransport(verify=tls))
            for _ in range(slots)
        ]
        plan = iter(json.loads(await call(transports[0], PROMPTS["lead"], GOAL))["tasks"])
        await asyncio.gather(*(work(transport, plan) for transport in transports))


def calls_in(tasks: int) -> int:
    return 1 + 2 * (tasks + tasks // 10)


@contextmanager
def model_server(tasks: int, deltas: int, seconds: float) -> Iterator[str]:
    script = Path(__file__).with_name("instant_model.py")
    argv = [sys.executable, script, *map(str, (tasks, deltas, seconds))]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.terminate()


def sample(contender: Contender, url: str, tasks: int, slots: int) -> Sample:
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    asyncio.run(contender(url, tasks, slots))
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    calls, most_in_flight = httpx.get(url, trust_env=False).json()
    assert calls == calls_in(tasks), f"the server counted {calls} calls"
    return Sample(cpu / calls, wall, most_in_flight)


def take_turns(
    contenders: dict[str, Contender], url: str, tasks: int, slots: int, repeats: int
) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for turn in range(repeats):
        for name in reversed(contenders) if turn % 2 else contenders:
            samples[name].append(sample(contenders[name], url, tasks, slots))
    return samples


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def report_cpu(tasks: int, slots: int, repeats: int) -> None:
    print(f"CPU ms a call, W({tasks}, {slots}); median (range) of {repeats}")
    for deltas in (1, 100):
        with model_server(tasks, deltas, 0) as url:
            samples = take_turns({"floor": floor, "ours": whole_stack}, url, tasks, slots, repeats)
        least, ours = ([each.cpu_per_call * 1e3 for each in samples[name]] for name in samples)
        ratios = [mine / theirs for mine, theirs in zip(ours, least, strict=True)]
        print(
            f"  {deltas:3} deltas: floor {spread(least)}, teamrunner {spread(ours)}, "
            f"ratio {spread(ratios)}"
        )


def report_wall(tasks: int, slots: int, repeats: int, seconds: float = 0.2) -> None:
    # The plan comes first and alone; after it every slot is always busy.
    ideal = seconds * (1 + (calls_in(tasks) - 1) / slots)
    print(f"Wall time over the ideal {ideal:.2f} s, W({tasks}, {slots}) at {seconds} s a call")
    contenders: dict[str, Contender] = {"floor": floor} | {
        f"teamrunner, {schedule}": partial(whole_stack, schedule=schedule)
        for schedule in ("rounds", "pipelined")
    }
    with model_server(tasks, 1, seconds) as url:
        for name, samples in take_turns(contenders, url, tasks, slots, repeats).items():
            most = [each.most_in_flight for each in samples]
            ratios = [each.wall / ideal for each in samples]
            print(f"  {name}: {spread(ratios)}; the server saw {min(most)} to {max(most)} at once")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of tasks")
    options = parser.parse_args()
    # Imports and first-use caches are paid for once in a program, so not in a sample.
    with model_server(20, 1, 0) as url:
        take_turns({"floor": floor, "ours": whole_stack}, url, 20, 4, 1)
    report_cpu(max(round(2000 * options.scale), 1), 64, options.repeats)
    report_wall(max(round(1000 * options.scale), 1), 256, options.repeats)


if __name__ == "__main__":
    main()
