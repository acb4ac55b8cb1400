"""What a store costs: `python -m benchmarks.samples.storing SAMPLE ADDRESS [ARGUMENTS]`.

The address is that of an empty Postgres database on this machine, or the path for a SQLite file.
Agents only yield to the event loop, and a sample raises unless all its work was done. Each imports
its own library, since an environment has only one. It needs Linux.
"""

import asyncio
import gc
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks import soak_gauges as gauges
from benchmarks.samples.idling import Agents, runner_for
from benchmarks.samples.loopback import loopback_only
from benchmarks.workload import calls_in, goal

Figures = dict[str, float]
# Does one run, and returns how many tasks it finished.
OneRun = Callable[[], Awaitable[int]]
PAGE = 50
TENANTS = 100


def store_at(address: str) -> Any:
    import teamrunner

    return (teamrunner.PostgresStore if "://" in address else teamrunner.SQLiteStore)(address)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"{what}: {found}, not {wanted}")


async def each_of(numbers: Iterable[int], at_once: int, work: Callable[[int], Awaitable]) -> None:
    async def serve() -> None:
        for number in left:
            await work(number)

    left = iter(numbers)
    await asyncio.gather(*(serve() for _ in range(at_once)))


def asking_runner(store: Any) -> Any:
    """Each of its runs has one task, whose worker asks a person."""
    from teamrunner import current_call

    async def ask(prompt: str) -> str:
        return await current_call().ask("Which colour?")

    runner = runner_for(Agents(1, "flat"), 1, store)
    runner.bind_session("worker", ask)
    return runner


async def waiting(address: str, runs: int) -> Figures:
    """Read the gauges once a tenth of the runs wait for an answer, and once all do."""

    async def start(number: int) -> None:
        result = await runner.run_until_done(goal(1), run_id=f"run-{number}")
        expect("a run stopped with", result.stop_reason, "waiting")

    runner, figures = asking_runner(store := store_at(address)), {}
    for when, numbers in (("early", range(runs // 10)), ("late", range(runs // 10, runs))):
        await each_of(numbers, 20, start)
        figures |= {f"{name}_{when}": value for name, value in asdict(gauges.read()).items()}
    (question,) = await store.questions("run-0")
    await store.answer("run-0", question.id, "Green")
    expect("the first run's output", (await runner.resume("run-0")).output, "Green")
    return figures


async def connections(address: str, runs: int) -> Figures:
    """Ask the server who is connected, while two processes each hold half of the runs."""
    import psycopg

    here = "WHERE datname = current_database()"
    others = f"SELECT count(*) FROM pg_stat_activity {here} AND backend_type = 'client backend'"
    context, most = multiprocessing.get_context("spawn"), 0
    arguments = (address, runs // 2, context.Barrier(2))
    replicas = [context.Process(target=_replica, args=arguments, daemon=True) for _ in range(2)]
    async with await psycopg.AsyncConnection.connect(address, autocommit=True) as own:

        async def ask(query: str) -> int:
            return (await (await own.execute(query)).fetchone())[0]

        for replica in replicas:
            replica.start()
        while any(replica.is_alive() for replica in replicas):
            most = max(most, await ask(others) - 1)
            await asyncio.sleep(0.02)
        expect("exit statuses", [replica.exitcode for replica in replicas], [0, 0])
        # This also counts a connection that came and went between two looks.
        await own.execute("SELECT pg_stat_force_next_flush()")
        return {
            "most": most,
            "ever": await ask(f"SELECT sessions FROM pg_stat_database {here}") - 1,
        }


def _replica(address: str, runs: int, barrier: Any) -> None:
    from teamrunner import current_call

    async def main() -> None:
        async def lead(prompt: str) -> str:
            followed.append(asyncio.create_task(_count(store.follow(current_call().run_id))))
            if len(followed) == runs:
                await asyncio.to_thread(barrier.wait, 300)
                all_running.set()
            await all_running.wait()
            return await agents.ask("lead", prompt)

        agents, followed, all_running = Agents(10, "flat"), [], asyncio.Event()
        runner = runner_for(agents, 4, store := store_at(address))
        runner.bind_session("lead", lead)
        results = await asyncio.gather(*(runner.run_until_done(goal(10)) for _ in range(runs)))
        expect("runs done", sum(result.success for result in results), runs)
        expect("calls", agents.calls, runs * calls_in(10))
        expect("followers that heard", sum(map(bool, await asyncio.gather(*followed))), runs)

    asyncio.run(main())


async def _count(events: AsyncIterator[Any]) -> int:
    heard = 0
    async for _ in events:
        heard += 1
    return heard


@asynccontextmanager
async def _ours(address: str, agents: Agents, slots: int) -> AsyncIterator[OneRun]:
    async def run() -> int:
        return len((await runner.run_until_done(goal(agents.tasks))).done_tasks)

    runner = runner_for(agents, slots, store_at(address))
    yield run


@asynccontextmanager
async def _langgraph(address: str, agents: Agents, slots: int, pool: bool) -> AsyncIterator[OneRun]:
    """One graph serves all runs, at the default durability, which does not wait for a commit."""
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg import AsyncConnection
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    from benchmarks.contestants.graph import graph_of, invoke

    async def run() -> int:
        return len(await invoke(graph, agents.tasks, slots, f"run-{next(numbers)}"))

    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    if pool:
        source = AsyncConnectionPool(address, max_size=10, kwargs=options, open=False, timeout=600)
    else:
        source = await AsyncConnection.connect(address, **options)
    async with source:
        await (saver := AsyncPostgresSaver(source)).setup()
        graph, numbers = graph_of(agents.ask, saver), count()
        yield run


ENGINES = {
    "ours": _ours,
    "connection": lambda *given: _langgraph(*given, pool=False),
    "pool": lambda *given: _langgraph(*given, pool=True),
}


async def cpu(
    address: str, engine: str, runs: int, at_once: int, tasks: int, slots: int
) -> Figures:
    """CPU time for each task: this process's with all its threads, and the server's."""

    async def one(_: int) -> None:
        expect("tasks done", await run(), tasks)

    agents, server = Agents(tasks, "flat"), _server_pid(address)
    async with ENGINES[engine](address, agents, slots) as run:
        await each_of(range(min(runs, 10)), at_once, one)
        gc.collect()
        agents.calls, before = 0, (time.process_time(), _cpu_seconds(server))
        await each_of(range(runs), at_once, one)
        spent = time.process_time() - before[0], _cpu_seconds(server) - before[1]
    expect("calls", agents.calls, runs * calls_in(tasks))
    client, database = (seconds / (runs * tasks) * 1e6 for seconds in spent)
    return {"client_us": client, "server_us": database, "both_us": client + database}


def _stat(pid: object) -> list[str]:
    """The fields of /proc/PID/stat, from the third on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _server_pid(address: str) -> int:
    import psycopg

    with psycopg.connect(address) as connection:
        return int(_stat(connection.info.backend_pid)[1])


def _cpu_seconds(server: int) -> float:
    """Of the server and all its processes, living or not."""
    ticks = sum(map(int, _stat(server)[11:15]))
    for child in Path(f"/proc/{server}/task/{server}/children").read_text().split():
        with suppress(FileNotFoundError, ProcessLookupError):
            ticks += sum(map(int, _stat(child)[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


async def listing(address: str, runs: int) -> Figures:
    """Time pages once a tenth of the runs are stored, and once all are.

    Runs are copies of a real one. The ten oldest are interrupted, and every tenth other one waits.
    """

    async def add(number: int) -> None:
        first, *rest = asked[:1] if number < 10 else done if number % 10 else asked
        metadata = {"tenant": f"tenant-{number % TENANTS}", "order": number}
        async with store.take(f"run-{number}") as journal:
            journal.append([replace(first, time=time.time(), metadata=metadata), *rest])

    async def milliseconds(found: int, **query: object) -> float:
        start = time.perf_counter()
        page = await store.runs(limit=PAGE, **query)
        spent = time.perf_counter() - start
        expect(f"runs found by {query}", len(page), min(found, PAGE))
        return spent * 1e3

    store, figures = store_at(address), {}
    await runner_for(Agents(1, "flat"), 1, store).run_until_done(goal(1), run_id="done")
    await asking_runner(store).run_until_done(goal(1), run_id="asked")
    done, asked = await store.events("done"), await store.events("asked")
    for when, numbers in (("early", range(runs // 10)), ("late", range(runs // 10, runs))):
        await each_of(numbers, 50, add)
        stored, a_tenants = numbers.stop, len(range(20, numbers.stop, TENANTS))
        # Each is how many runs there are to find, and how to ask for them.
        queries = {
            "first": (stored, {}),
            "deep": (PAGE, {"after": (await store.info(f"run-{2 * PAGE}")).cursor}),
            "waiting": (stored // 10, {"status": "waiting"}),
            "interrupted": (10, {"status": "interrupted"}),
            "tenant": (a_tenants, {"metadata": {"tenant": "tenant-20"}}),
            "order": (1, {"metadata": {"order": 11}}),
            "both": (0, {"status": "waiting", "metadata": {"tenant": "tenant-21"}}),
        }
        for name, (found, query) in queries.items():
            times = [await milliseconds(found, **query) for _ in range(21)]
            figures[f"{name}_{when}"] = statistics.median(times)
    return figures


async def following(address: str, followers: int, tasks: int, seconds: int) -> Figures:
    """Follow a run that idles for `seconds` and then works, through a second store object."""

    async def lead(prompt: str) -> str:
        planning.set()
        await may_plan.wait()
        return await agents.ask("lead", prompt)

    async def follow() -> int:
        await anext(events := reader.follow("job"))
        await attached.wait()
        return 1 + await _count(events)

    agents, planning, may_plan = Agents(tasks, "flat"), asyncio.Event(), asyncio.Event()
    store, reader, attached = store_at(address), store_at(address), asyncio.Barrier(followers + 1)
    await runner_for(Agents(10, "flat"), 64, store).run_until_done(goal(10), run_id="warm-up")
    await reader.events("warm-up")
    runner = runner_for(agents, 64, store)
    runner.bind_session("lead", lead)
    async with asyncio.TaskGroup() as group:
        run = group.create_task(runner.run_until_done(goal(tasks), run_id="job"))
        await planning.wait()
        heard = [group.create_task(follow()) for _ in range(followers)]
        await attached.wait()
        gc.collect()
        start = time.process_time()
        await asyncio.sleep(seconds)
        idle, start = time.process_time() - start, time.process_time()
        may_plan.set()
    busy = time.process_time() - start
    expect("tasks done", len(run.result().done_tasks), tasks)
    stored = len(await store.events("job"))
    expect("events heard", [each.result() for each in heard], [stored] * followers)
    return {"idle_ms": idle / seconds * 1e3, "busy_us": busy / tasks * 1e6}


SAMPLES = {each.__name__: each for each in (waiting, connections, cpu, listing, following)}

if __name__ == "__main__":
    name, address, *words = sys.argv[1:]
    with loopback_only():
        taken = asyncio.run(SAMPLES[name](address, *(int(w) if w.isdigit() else w for w in words)))
    print(json.dumps(taken))
