import asyncio
from contextlib import AsyncExitStack

import pytest_asyncio
from fastapi import FastAPI

from teamrunner import SQLiteStore, current_call
from teamrunner.integrations import web
from tests.store.recording import stored_runner
from tests.support.teams import plan, task
from tests.support.web import by_token, client_of, served


class Service:
    """A team of one task, whose worker asks, hangs or fails if its prompt has that word."""

    def __init__(self, store, stack):
        self.store, self._stack = store, stack
        self.calls, self.free = [], asyncio.Event()

    async def lead(self, prompt):
        return plan(task(f"t{len(self.calls)}"))

    async def worker(self, prompt):
        self.calls.append(call := current_call())
        self.prompt = prompt
        if "HANG" in prompt:
            await self.free.wait()
        if "FAIL" in prompt:
            raise OSError("no disk")
        answers = [await call.ask("Which colour?") for _ in range(prompt.count("ASK"))]
        call.report_usage(input_tokens=7)
        return " ".join(["done", *answers, *(each.data.decode() for each in call.attachments)])

    def app(self, **options):
        runner = stored_runner(self.store, self.worker, lead=self.lead)
        return web.app(runner, **{"authenticate": by_token} | options)

    async def serve(self, **options):
        """Mount it in a service, and return its address."""
        team = self.app(**options)
        (outer := FastAPI(lifespan=team.lifespan)).mount("/team", team)
        self.url = await self._stack.enter_async_context(served(outer)) + "/team"
        return await self.client()

    async def client(self, tenant="north"):
        return await self._stack.enter_async_context(client_of(self.url, tenant))


@pytest_asyncio.fixture
async def service(tmp_path):
    async with AsyncExitStack() as stack:
        yield Service(SQLiteStore(tmp_path / "runs.db"), stack)
