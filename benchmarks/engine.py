"""CPU time for each task in the engine alone, beside a floor written by hand.

    python benchmarks/engine.py [--sizes 1000 10000 100000] [--repeats 5]

Both sides do the same work with agents that only yield to the event loop: one lead call that gives
the plan as JSON, then a worker call and a review for each task, every tenth task rejected once, at
most 64 calls at a time. The floor is 64 long-lived anyio workers on a queue. It has no board,
dependencies, events, usage, fences or time-outs, so every shape is compared with its flat run.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import anyio
from anyio.lowlevel import checkpoint

from teamrunner import AgentTeam, TeamConfig, TeamRole, TeamRunner

SLOTS = 64
SHAPES: dict[str, Callable[[int], Iterable[int]]] = {
    "flat": lambda n: (),
    "chained": lambda n: (n - 1,) if n else (),
    # Layers of 64 tasks, each of which needs two from the layer before.
    "layered": lambda n: (n - SLOTS, n // SLOTS * SLOTS - 1 - n % SLOTS) if n >= SLOTS else (),
}


def plan_of(size: int, shape: str) -> str:
    tasks = [
        {
            "id": f"t{n}",
            "description": f"Write part {n}" + ("" if n % 10 else ", which is hard"),
            "depends_on": [f"t{needed}" for needed in SHAPES[shape](n)],
        }
        for n in range(size)
    ]
    return json.dumps({"tasks": tasks})


class Agents:
    def __init__(self, plan: str) -> None:
        self.plan = plan
        self.calls = 0

    async def lead(self, prompt: str) -> str:
        return await self._answer(self.plan)

    async def worker(self, prompt: str) -> str:
        # A result that a task builds on follows its description too, so look at the end.
        hard = "hard" in prompt.rpartition("Write part")[2]
        return await self._answer("a draft" if hard and "too rough" not in prompt else "the part")

    async def reviewer(self, prompt: str) -> str:
        if "a draft" in prompt:
            return await self._answer('{"feedback": "too rough", "approved": false}')
        return await self._answer('{"feedback": "good", "approved": true}')

    async def _answer(self, reply: str) -> str:
        self.calls += 1
        await checkpoint()
        return reply


async def floor(agents: Agents, size: int) -> None:
    send, receive = anyio.create_memory_object_stream[str](size)
    results = []

    async def serve() -> None:
        async for task in receive:
            prompt = task
            while True:
                result = await agents.worker(prompt)
                verdict = json.loads(await agents.reviewer(f"{task}\n{result}"))
                if verdict["approved"]:
                    break
                prompt = f"{task}\n{verdict['feedback']}"
            results.append(result)

    with send:
        for task in json.loads(await agents.lead("Write the book"))["tasks"]:
            send.send_nowait(task["description"])
    with receive:
        async with anyio.create_task_group() as group:
            for _ in range(SLOTS):
                group.start_soon(serve)
    assert len(results) == size


async def engine(agents: Agents, size: int, **options: object) -> None:
    team = AgentTeam("bench", TeamConfig(max_tasks=size))
    team.add_member("lead", TeamRole.LEAD)
    team.add_member("worker", TeamRole.WORKER, concurrency=SLOTS)
    team.add_member("reviewer", TeamRole.REVIEWER, concurrency=SLOTS)
    runner = TeamRunner(team, **options)
    for member in team.members:
        runner.bind_session(member, getattr(agents, member))
    result = await runner.run_until_done("Write the book")
    assert len(result.done_tasks) == size


def microseconds(run: Callable[[Agents, int], Awaitable[None]], plan: str, size: int) -> float:
    """Time one run, and check that it made every call of the workload."""
    agents = Agents(plan)
    gc.collect()
    start = time.process_time()
    anyio.run(partial(run, agents, size))
    spent = time.process_time() - start
    assert agents.calls == 1 + 2 * (size + len(range(0, size, 10)))
    return spent / size * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    sides = {"floor": (floor, "flat")} | {shape: (engine, shape) for shape in SHAPES}
    microseconds(engine, plan_of(100, "flat"), 100)
    times: dict[tuple[str, int], list[float]] = {}
    # Interleaved, so that a busy moment on the machine falls on every side alike.
    for _ in range(args.repeats):
        for size in args.sizes:
            for name, (run, shape) in sides.items():
                spent = microseconds(run, plan_of(size, shape), size)
                times.setdefault((name, size), []).append(spent)

    median = {key: statistics.median(values) for key, values in times.items()}
    print("CPU µs a task (times the floor)")
    print(f"| Plan | {' | '.join(f'{size:,} tasks' for size in args.sizes)} | Growth |")
    print("|---" * (len(args.sizes) + 2) + "|")
    for name in sides:
        row = [median[name, size] for size in args.sizes]
        cells = [
            f"{spent:.1f} ({spent / median['floor', size]:.1f})"
            for spent, size in zip(row, args.sizes, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} | {row[-1] / row[0]:.2f} |")


if __name__ == "__main__":
    main()
