"""Many runs on one runner, with agents that only yield: `python -m benchmarks.many_runs`.

CPU time for each task is taken three ways, with the same number of tasks in all: runs that are each
alone, the same runs at once, and one large run. Memory is read over runs in turn, before those.
The output is one JSON object. It needs Linux.
"""

import argparse
import asyncio
import gc
import json
import time
from collections.abc import Awaitable, Callable, Sequence

from benchmarks import soak_gauges as gauges
from benchmarks.samples.idling import Agents, runner_for
from benchmarks.workload import calls_in, goal

SLOTS = 4
TASKS_IN_TURN = 2


class Runs:
    """One runner, whose every run has `tasks` tasks and must finish them."""

    def __init__(self, tasks: int) -> None:
        self._tasks = tasks
        self._runner = runner_for(Agents(tasks, "flat"), SLOTS, None)

    async def one(self) -> None:
        result = await self._runner.run_until_done(goal(self._tasks))
        done, calls = len(result.done_tasks), result.usage.calls
        if (done, calls) != (self._tasks, calls_in(self._tasks)):
            raise RuntimeError(f"a run finished {done} tasks of {self._tasks} in {calls} calls")

    async def in_turn(self, runs: int) -> None:
        for _ in range(runs):
            await self.one()

    async def at_once(self, runs: int) -> None:
        await asyncio.gather(*(self.one() for _ in range(runs)))


async def memory(runs: int) -> dict[str, float]:
    runner = Runs(TASKS_IN_TURN)
    await runner.in_turn(runs // 10)
    early = gauges.read()
    await runner.in_turn(runs - runs // 10)
    late = gauges.read()
    return {
        "runs_in_turn": runs,
        "mb_early": early.mb,
        "mb_late": late.mb,
        "objects_early": early.objects,
        "objects_late": late.objects,
    }


async def cpu(runs: int, tasks: int) -> dict[str, float]:
    async def microseconds(work: Callable[[int], Awaitable[None]], runs_: int) -> float:
        gc.collect()
        start = time.process_time()
        await work(runs_)
        return (time.process_time() - start) / (runs * tasks) * 1e6

    runner = Runs(tasks)
    await runner.one()
    return {
        "runs_at_once": runs,
        "cpu_us_alone": await microseconds(runner.in_turn, runs),
        "cpu_us_at_once": await microseconds(runner.at_once, runs),
        "cpu_us_one_large_run": await microseconds(Runs(runs * tasks).in_turn, 1),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--at-once", type=int, default=1_000, help="runs, for CPU time")
    parser.add_argument("--tasks", type=int, default=10, help="in each of those runs")
    parser.add_argument("--in-turn", type=int, default=10_000, help="runs, for memory")
    parser.add_argument("--quick", action="store_true", help="50 runs at once and 200 in turn")
    options = parser.parse_args(argv)
    if options.quick:
        options.at_once, options.in_turn = 50, 200
    # Memory first: a leak could hide in the room that the runs at once leave behind.
    figures = asyncio.run(memory(options.in_turn))
    print(json.dumps(figures | asyncio.run(cpu(options.at_once, options.tasks))))


if __name__ == "__main__":
    main()
