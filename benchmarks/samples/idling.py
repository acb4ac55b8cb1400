"""The workload with agents that only yield to the event loop, so that the engine is all that costs.

    python -m benchmarks.samples.idling ENGINE SHAPE TASKS SLOTS

CPU time is the whole process's, all threads included. Each engine imports its own library, since an
environment has only one.
"""

import asyncio
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.samples.loopback import loopback_only
from benchmarks.workload import ROLES, calls_in, finish, goal, plan

LAYER = 64
SHAPES: dict[str, Callable[[int], Iterable[int]]] = {
    "flat": lambda n: (),
    "chained": lambda n: (n - 1,) if n else (),
    # Each task needs two from the layer before.
    "layered": lambda n: {n - LAYER, n // LAYER * LAYER - 1 - n % LAYER} if n >= LAYER else (),
}


class Agents:
    def __init__(self, tasks: int, shape: str) -> None:
        self.tasks = tasks
        self.calls = 0
        planned: list[Any] = [
            f"Write part {n}" + (", which is hard" if n % 10 == 9 else "") for n in range(tasks)
        ]
        if shape != "flat":
            planned = [
                {"id": f"t{n}", "description": text, "depends_on": [f"t{m}" for m in needs]}
                for n, text in enumerate(planned)
                for needs in [SHAPES[shape](n)]
            ]
        self._plan = json.dumps({"tasks": planned})

    async def ask(self, role: str, prompt: str) -> str:
        self.calls += 1
        await asyncio.sleep(0)
        if role == "lead":
            return self._plan
        if role == "worker":
            # A result that a task builds on follows its description too, so look at the end.
            hard = "hard" in prompt.rpartition("Write part")[2]
            return "a draft" if hard and "too rough" not in prompt else "the part"
        if "a draft" in prompt:
            return '{"feedback": "too rough", "approved": false}'
        return '{"feedback": "good", "approved": true}'


async def floor(agents: Agents, slots: int, path: Path) -> int:
    """Long-lived anyio workers, with no board, dependencies, events, usage or time-outs."""
    import anyio

    async def serve() -> None:
        for task in waiting:
            results.append(await finish(agents.ask, task))

    waiting, results = iter(await plan(agents.ask, goal(agents.tasks))), []
    async with anyio.create_task_group() as group:
        for _ in range(slots):
            group.start_soon(serve)
    return len(results)


def runner_for(agents: Agents, slots: int, store: Any) -> Any:
    """`store` may also be the path of a `SQLiteStore`, or `None`."""
    from teamrunner import AgentTeam, SQLiteStore, TeamConfig, TeamRunner

    team = AgentTeam("benchmark", TeamConfig(max_tasks=agents.tasks))
    runner = TeamRunner(team, store=SQLiteStore(store) if isinstance(store, Path) else store)
    for role in ROLES:
        team.add_member(role, role, concurrency=1 if role == "lead" else slots)
        runner.bind_session(role, partial(agents.ask, role))
    return runner


async def journal(agents: Agents, slots: int, path: Path | None) -> int:
    result = await runner_for(agents, slots, path).run_until_done(goal(agents.tasks))
    return len(result.done_tasks)


async def ours(agents: Agents, slots: int, path: Path) -> int:
    return await journal(agents, slots, None)


async def langgraph(agents: Agents, slots: int, path: Path) -> int:
    from benchmarks.contestants.graph import run_graph

    return len(await run_graph(agents.ask, agents.tasks, slots))


async def looping(agents: Agents, slots: int, path: Path) -> int:
    from benchmarks.contestants.graph import run_looping_graph

    return len(await run_looping_graph(agents.ask, agents.tasks, slots))


async def checkpointer(agents: Agents, slots: int, path: Path) -> int:
    """LangGraph's default durability holds, which does not wait for a commit."""
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    from benchmarks.contestants.graph import run_graph

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        return len(await run_graph(agents.ask, agents.tasks, slots, saver))


ENGINES = {run.__name__: run for run in (floor, ours, journal, langgraph, looping, checkpointer)}


async def seconds_to_resume(agents: Agents, slots: int, path: Path) -> float:
    """Stop a journaled run at its last call, and time the rest of it."""
    from teamrunner import FatalError

    async def fail_last(prompt: str) -> str:
        if agents.calls == calls_in(agents.tasks) - 1:
            raise FatalError("this review is left for later")
        return await agents.ask("reviewer", prompt)

    runner = runner_for(agents, slots, path)
    runner.bind_session("reviewer", fail_last)
    run_id = (await runner.run_until_done(goal(agents.tasks))).run_id
    runner = runner_for(agents, slots, path)
    gc.collect()
    start = time.perf_counter()
    result = await runner.resume(run_id)
    spent = time.perf_counter() - start
    if not result.success:
        raise RuntimeError(f"the resumed run ended with {result.stop_reason}: {result.error}")
    return spent


def bytes_in(database: Path) -> int:
    return database.stat().st_size if database.exists() else 0


async def sample(engine: str, shape: str, tasks: int, slots: int, folder: Path) -> dict[str, float]:
    agents, path = Agents(tasks, shape), folder / "runs.db"
    if engine == "resume":
        return {"seconds": await seconds_to_resume(agents, slots, path)}
    await ENGINES[engine](Agents(100, shape), slots, folder / "warm-up.db")
    gc.collect()
    start = time.process_time()
    done = await ENGINES[engine](agents, slots, path)
    spent = time.process_time() - start
    if (done, agents.calls) != (tasks, calls_in(tasks)):
        raise RuntimeError(f"{engine} finished {done} tasks of {tasks} in {agents.calls} calls")
    return {"cpu_us": spent / tasks * 1e6, "bytes": bytes_in(path) / tasks}


if __name__ == "__main__":
    engine, shape, tasks, slots = sys.argv[1:]
    with loopback_only(), tempfile.TemporaryDirectory() as folder:
        taken = asyncio.run(sample(engine, shape, int(tasks), int(slots), Path(folder)))
    print(json.dumps(taken))
