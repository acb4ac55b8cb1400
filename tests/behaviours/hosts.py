"""The places where a run can live, behind one interface. Each test has one run."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import anyio

import teamrunner
from teamrunner import RunBusyError
from tests.support.verified import runner_of


@dataclass
class Host:
    """`runs` starts and resumes runs, and `inbox` is how another process reaches them."""

    run_id: str
    inbox: object
    runs: object = None
    store: object = None

    async def serve(self, worker, *, agent=None, **options):
        """Set up the team of `runner_of`. With an `agent`, that is its built-in worker."""
        runner = runner_of(worker, store=self.store, **options)
        if agent:
            runner.team.add_member("worker", "worker")
            runner.bind_agent("worker", agent, None, "worker")
        await self._serve(runner)

    async def _serve(self, runner):
        self.runs = runner

    async def run(self, *tasks, **options):
        options |= {"tasks": list(tasks) or None, "run_id": self.run_id}
        return await self.runs.run_until_done("The goal", **options)

    async def resume(self, **options):
        return await self.runs.resume(self.run_id, **options)

    async def take_over(self):
        """Resume the run of a process that has died, once its lease is over."""
        while True:
            with suppress(RunBusyError):
                return await self.resume()
            await anyio.sleep(0.1)

    def __getattr__(self, name):
        """`questions`, `answer`, `tell`, `cancel` and `follow`, for the test's run."""
        return partial(getattr(self.inbox, name), self.run_id)

    async def events(self, after=0):
        return [event async for event in self.follow(after)]


async def sqlite(stack, path, folder, run_id):
    return Host(run_id, teamrunner.SQLiteStore(path), store=teamrunner.SQLiteStore(path))


async def postgres(stack, dsn, folder, run_id):
    store = teamrunner.PostgresStore(dsn, lease_seconds=3)
    return Host(run_id, teamrunner.PostgresStore(dsn), store=store)


async def temporal(stack, address, folder, run_id):
    from temporalio.client import Client

    from teamrunner.integrations.temporal import TeamClient, team_worker

    connection, payloads = await Client.connect(address), Path(folder, "payloads")
    options = {"heartbeat_timeout": 5, "graceful_shutdown_timeout": timedelta()}

    class Workers(Host):
        async def _serve(self, runner):
            worker = team_worker(runner, connection, run_id, payloads=payloads, **options)
            await stack.enter_async_context(worker)

    client = TeamClient(connection, run_id, payloads=payloads)
    return Workers(run_id, client, client)


HOSTS = {"sqlite": sqlite, "postgres": postgres, "temporal": temporal}
