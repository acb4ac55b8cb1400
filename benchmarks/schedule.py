"""Real time with sleeping agents beside the simulated schedule: `python -m benchmarks.schedule`.

Tasks take lognormal times, a review takes 0.3 as long as its work, and 20% of results are rejected.
The simulation steps the scheduler with a clock of its own, on which nothing else takes any time.
The real run sleeps for the same durations through `TeamRunner`. The output is one JSON object.
"""

import argparse
import asyncio
import heapq
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any

from teamrunner import AgentTeam, TeamConfig, TeamRole, TeamRunner, current_call
from teamrunner.core.events import RunStarted
from teamrunner.core.requests import ReplyRules, answered
from teamrunner.core.roster import MemberInfo
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.stages import CallRequest
from teamrunner.core.start import first_plan
from teamrunner.core.state import RunState

SIGMA = 0.8
REVIEW_SHARE = 0.3
REJECTED = 0.2
# The default of `max_rounds`. The last attempt is always approved, so that every run finishes.
MOST_ATTEMPTS = 3
SCHEDULES = ("rounds", "pipelined")
SHAPES = {"": False, "dependent_": True}


@dataclass(frozen=True, slots=True)
class Work:
    """For each task, in an order that its dependencies allow, the seconds of each attempt."""

    attempts: dict[str, list[float]]
    needs: dict[str, list[str]]

    @property
    def plan(self) -> list[dict[str, Any]]:
        return [{"id": id_, "description": id_, "depends_on": on} for id_, on in self.needs.items()]

    def answer(self, role: TeamRole, task_id: str, attempt: int) -> tuple[float, str]:
        """Return how long a call takes, and its reply."""
        attempts = self.attempts[task_id]
        if role is TeamRole.WORKER:
            return attempts[attempt - 1], "the work"
        verdict = "APPROVED" if attempt == len(attempts) else "REJECTED: again"
        return attempts[attempt - 1] * REVIEW_SHARE, verdict

    def lower_bound(self, workers: int) -> float:
        """No schedule beats the work shared out evenly, or the longest chain with its reviews."""
        ends: dict[str, float] = {}
        for id_, needs in self.needs.items():
            start = max((ends[need] for need in needs), default=0)
            ends[id_] = start + sum(self.attempts[id_]) * (1 + REVIEW_SHARE)
        return max(sum(map(sum, self.attempts.values())) / workers, *ends.values())


def draw(seed: int, tasks: int, dependent: bool, median: float = 1) -> Work:
    """With dependencies, each task needs up to two earlier ones. The times are the same."""
    dice, ids = Random(seed), [f"t{n}" for n in range(tasks)]
    attempts = {}
    for id_ in ids:
        tries = 1
        while tries < MOST_ATTEMPTS and dice.random() < REJECTED:
            tries += 1
        attempts[id_] = [median * dice.lognormvariate(0, SIGMA) for _ in range(tries)]
    needs = {
        id_: dice.sample(ids[:n], min(n, dice.randint(0, 2))) if dependent else []
        for n, id_ in enumerate(ids)
    }
    return Work(attempts, needs)


def simulated(work: Work, schedule: str, workers: int, reviewers: int) -> float:
    config = TeamConfig(schedule=schedule, max_tasks=len(work.needs))
    members = (
        MemberInfo("worker", TeamRole.WORKER, workers),
        MemberInfo("reviewer", TeamRole.REVIEWER, reviewers),
    )
    started = RunStarted("goal", "schedule", config, members, (), None, {}, run_id="simulated")
    started.plan = first_plan(started, work.plan)
    scheduler = Scheduler(RunState(started, ()))
    due: list[tuple[float, int, CallRequest, str]] = []
    now, order = 0.0, count()
    _, calls = scheduler.start([], now)
    while calls or due:
        for call in calls:
            seconds, reply = work.answer(call.member.role, call.task.id, call.attempt)
            heapq.heappush(due, (now + seconds, next(order), call, reply))
        now, _, call, reply = heapq.heappop(due)
        _, calls = scheduler.step(answered(call, reply, scheduler.state, ReplyRules()), now, call)
    if not scheduler.state.board.all_done:
        raise RuntimeError(f"the simulated run ended with {scheduler.outcome}")
    return now


async def real(work: Work, schedule: str, workers: int) -> float:
    async def sleeper(prompt: str) -> str:
        call = current_call()
        seconds, reply = work.answer(call.role, call.task.id, call.attempt)
        await asyncio.sleep(seconds)
        return reply

    team = AgentTeam("schedule", TeamConfig(schedule=schedule, max_tasks=len(work.needs)))
    runner = TeamRunner(team)
    for role in ("worker", "reviewer"):
        team.add_member(role, role, concurrency=workers)
        runner.bind_session(role, sleeper)
    clock = asyncio.get_running_loop().time
    start = clock()
    result = await runner.run_until_done("goal", tasks=work.plan)
    if not result.success:
        raise RuntimeError(f"the real run ended with {result.stop_reason}: {result.error}")
    return clock() - start


async def both_ways(seed: int, tasks: int, workers: int, median: float) -> dict[str, float]:
    # The first run of a process imports and builds what later ones only use.
    await real(draw(seed, 2, True, median=0), "rounds", workers)
    figures, runs = {}, {}
    for prefix, dependent in SHAPES.items():
        work = draw(seed, tasks, dependent, median)
        for schedule in SCHEDULES:
            figures[f"{prefix}{schedule}_simulated"] = simulated(work, schedule, workers, workers)
            runs[f"{prefix}{schedule}_real"] = real(work, schedule, workers)
    # They only sleep, so they can share the wait. Whatever one costs another counts against us.
    return figures | dict(zip(runs, await asyncio.gather(*runs.values()), strict=True))


def against_the_bound(seeds: int, tasks: int, workers: int) -> dict[str, float]:
    """Return the mean of simulated time over the lower bound, for each way of working."""
    ways = {"one_review": ("rounds", 1)} | {name: (name, workers) for name in SCHEDULES}
    figures = {}
    for prefix, dependent in SHAPES.items():
        works = [draw(seed, tasks, dependent) for seed in range(seeds)]
        for name, (schedule, reviewers) in ways.items():
            figures[f"{prefix}{name}_to_bound"] = statistics.fmean(
                simulated(work, schedule, workers, reviewers) / work.lower_bound(workers)
                for work in works
            )
    return figures


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=40)
    parser.add_argument("--workers", type=int, default=8, help="and as many reviews at a time")
    parser.add_argument("--median", type=float, default=0.4, help="seconds for an attempt")
    parser.add_argument("--seed", type=int, default=0, help="of the durations that are slept")
    parser.add_argument("--seeds", type=int, default=100, help="to compare with the lower bound")
    parser.add_argument("--quick", action="store_true", help="short sleeps and few seeds")
    options = parser.parse_args(argv)
    if options.quick:
        options.median, options.seeds = 0.03, 3
    figures = asyncio.run(both_ways(options.seed, options.tasks, options.workers, options.median))
    print(json.dumps(figures | against_the_bound(options.seeds, options.tasks, options.workers)))


if __name__ == "__main__":
    main()
