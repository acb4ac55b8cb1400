"""The soak: 10,000 runs in turn and then 1,000 at once, on one runner, against a failing server.

    python -m benchmarks.soak [--in-turn N] [--at-once N] [--journal | --postgres] [--backend trio]

The built-in lead, worker and reviewer call the mock model over HTTP, and it fails 5% of requests.
The client has its default retries and really waits between them. Some runs wait for their plan's
approval, and some draw candidates. The last line of the output is JSON. The exit status is 1 if a
run was lost, usage differs from the server's, or anything grew. It needs Linux.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count, islice
from typing import Any

import anyio

from benchmarks import soak_gauges as gauges
from benchmarks.mock_model import counts, serving
from benchmarks.samples.loopback import loopback_only
from benchmarks.soak_gauges import Reading
from benchmarks.soak_ledger import Ledger, asks, draws_candidates, goal_of
from benchmarks.workload import KEY, MODEL
from teamrunner import (
    Agent,
    AgentTeam,
    Consensus,
    PostgresStore,
    SQLiteStore,
    Store,
    TeamMemberOptions,
    TeamRunner,
    TeamRunResult,
    Verdict,
    ask_later,
    llm_client,
)
from tests.support import postgres

WORKERS = 2
# The client's default, and so the most connections that it may keep.
CONNECTIONS = 256
# A `PostgresStore` keeps up to so many for as long as it lives.
POSTGRES_CONNECTIONS = 6
# Idle threads that the pools of anyio (40) and asyncio (32) may keep, once runs have met.
POOLED_THREADS = 72
# A run that takes longer counts as lost. In a burst it waits its turn behind all the others.
RUN_SECONDS = 1_800
SOAK_SECONDS = 3 * 3_600
READINGS_IN_TURN = 50
READINGS_IN_A_BURST = 4


class Soak:
    def __init__(self, url: str, backend: str, retries: int | None, store: Store | None) -> None:
        options = {} if retries is None else {"max_retries": retries}
        self.agent = Agent(llm_client(f"openai/{MODEL}", base_url=url, api_key=KEY, **options))
        self._store = store
        self._plain = self._runner_with(None)
        self._agreeing = self._runner_with(Consensus(3, key=lambda task, _: task.result))
        self._url = url
        self._backend = backend
        self._orders = count()
        self._ledger = Ledger()
        self._questions = 0
        self._idle = gauges.read()
        self._other_sockets = self._idle.sockets
        if isinstance(store, PostgresStore):
            self._other_sockets += POSTGRES_CONNECTIONS

    def _runner_with(self, consensus: Consensus | None) -> TeamRunner:
        team = AgentTeam("soak")
        runner = TeamRunner.with_agent(team, self.agent, store=self._store, consensus=consensus)
        runner.add_lead("lead")
        for _ in range(WORKERS):
            runner.add_worker("worker", TeamMemberOptions(concurrency=1))
        runner.add_reviewer("reviewer")
        return runner

    async def in_turn(self, runs: int) -> dict[str, Any]:
        """The first tenth fills caches, and each later reading is held to the one after it."""
        await self._run_each(islice(self._orders, runs // 10))
        readings, left = [gauges.read()], runs - runs // 10
        step = -(-left // READINGS_IN_TURN)
        for done in range(0, left, step or 1):
            await self._run_each(islice(self._orders, min(step, left - done)))
            readings.append(gauges.read())
        first, *later = readings
        sockets, threads = self._other_sockets + WORKERS, first.threads + WORKERS
        grown = gauges.growth(first, later, self._backend, sockets=sockets, threads=threads)
        return self._close_books(runs, grown, first, readings[-1], readings)

    async def at_once(self, runs: int, bursts: int) -> dict[str, Any]:
        """A burst needs memory of its own, so the reading after each is held to the first one's."""
        during: list[Reading] = []
        after: list[Reading] = []

        async def run(order: int) -> None:
            await self._run_each([order])
            if self._ledger.runs.total() % max(runs // READINGS_IN_A_BURST, 1) == 0:
                during.append(gauges.read())

        for _ in range(bursts):
            async with anyio.create_task_group() as group:
                for order in islice(self._orders, runs):
                    group.start_soon(run, order)
            after.append(gauges.read())
        sockets, threads = self._other_sockets + CONNECTIONS, self._idle.threads + POOLED_THREADS
        grown = gauges.growth(after[0], after, self._backend, sockets=sockets, threads=threads)
        if (most := gauges.highest(during).sockets) > sockets:
            grown.append(f"{most} sockets were open during a burst, past {sockets}")
        return self._close_books(runs * bursts, grown, after[0], after[-1], during + after)

    def closed(self) -> dict[str, Any]:
        now, problems = gauges.read(), []
        if now.sockets > self._other_sockets or now.files != self._idle.files:
            problems.append(f"descriptors stayed open: {self._idle} became {now}")
        return {"before": asdict(self._idle), "after": asdict(now), "problems": problems}

    async def _run_each(self, orders: Iterable[int]) -> None:
        for order in orders:
            try:
                with anyio.fail_after(RUN_SECONDS):
                    result = await self._run(order)
            except Exception as error:
                self._ledger.enter_error(order, error)
            else:
                self._ledger.enter(order, result)

    async def _run(self, order: int) -> TeamRunResult:
        runner = self._agreeing if draws_candidates(order) else self._plain
        approve_plan = ask_later if asks(order) else None
        # With no store, only a stream can take an answer.
        if order % 3 and (self._store or not approve_plan):
            result = await runner.run_until_done(goal_of(order), approve_plan=approve_plan)
        else:
            async with runner.stream(goal_of(order), approve_plan=approve_plan) as run:
                async for event in run:
                    if event.type == "question_asked" and not self._store:
                        self._questions += 1
                        await run.answer(event.question.id, Verdict(True))
            result = run.result
        if result.stop_reason != "waiting":
            return result
        self._questions += 1
        await self._store.answer(result.run_id, result.questions[0].id, Verdict(True))
        return await runner.resume(result.run_id, approve_plan=approve_plan)

    def _close_books(
        self, runs: int, grown: list[str], first: Reading, last: Reading, all_: list[Reading]
    ) -> dict[str, Any]:
        ledger, self._ledger, seen = self._ledger, Ledger(), counts(self._url)
        questions, self._questions = self._questions, 0
        return {
            "runs": runs,
            **{ending: ledger.runs[ending] for ending in ("right", "gave_up", "lost")},
            "questions": questions,
            "agreed": ledger.agreed,
            "answered": sum(seen["calls"].values()),
            "faults": seen["faults"],
            "calls": ledger.usage.calls,
            "tokens": ledger.usage.total_tokens,
            "first": asdict(first),
            "last": asdict(last),
            "highest": asdict(gauges.highest(all_)),
            "problems": ledger.problems(runs, seen) + grown,
        }


@contextmanager
def new_store(options: argparse.Namespace) -> Iterator[Store | None]:
    if options.postgres:
        with postgres.Server() as server:
            yield PostgresStore(server.new_database())
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield SQLiteStore(f"{folder}/runs.db") if options.journal else None


async def soak(url: str, options: argparse.Namespace, store: Store | None) -> dict[str, Any]:
    site = Soak(url, options.backend, options.retries, store)
    with anyio.fail_after(SOAK_SECONDS):
        # As a service does, which keeps connections from one run to the next.
        async with site.agent:
            in_turn = await site.in_turn(options.in_turn)
            at_once = await site.at_once(options.at_once, options.bursts)
    return {"in_turn": in_turn, "at_once": at_once, "closed": site.closed()}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--in-turn", type=int, default=10_000, help="runs, one after another")
    parser.add_argument("--at-once", type=int, default=1_000, help="runs in each burst")
    parser.add_argument("--bursts", type=int, default=3)
    parser.add_argument("--faults", type=float, default=0.05, help="the share of requests to fail")
    parser.add_argument("--retries", type=int, help="the client's max_retries")
    stores = parser.add_mutually_exclusive_group()
    stores.add_argument("--journal", action="store_true", help="keep the runs in a SQLiteStore")
    stores.add_argument(
        "--postgres", action="store_true", help="start a server, and keep them there"
    )
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    options = parser.parse_args(argv)
    if min(options.in_turn, options.at_once, options.bursts) < 1:
        parser.error("--in-turn, --at-once and --bursts must be at least 1")

    with (
        loopback_only(),
        serving(deltas=4, faults=options.faults) as url,
        new_store(options) as store,
    ):
        report = anyio.run(soak, url, options, store, backend=options.backend)
    problems = [f"{name}: {text}" for name, part in report.items() for text in part["problems"]]
    for problem in problems:
        print(problem, file=sys.stderr)
    print(json.dumps(report))
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
