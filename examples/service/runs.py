"""Runs in the background, where they outlive the requests that start them."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from team import TENANTS, Tenant, agent, runner, store

from teamrunner import PlannedTask, Verdict
from teamrunner.events import ApprovalAsked

log = logging.getLogger("service")


@dataclass
class Run:
    id: str
    tenant: Tenant
    goal: str
    stop_reason: str | None = None
    opened: bool = False  # whether the journal has ever had it
    task: asyncio.Task[None] | None = None  # while it runs
    plan: list[PlannedTask] | None = None  # while it waits for a verdict
    _verdicts: asyncio.Queue[Verdict] = field(default_factory=asyncio.Queue)
    _begun: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def cancel_mark(self) -> Path:
        # To the journal, a run is "cancelled" whether its tenant or a shutdown stopped it.
        return store.path.with_name(f"{self.id}.cancelled")

    @property
    def can_start(self) -> bool:
        unfinished = self.stop_reason in (None, "cancelled", "error")
        return unfinished and not self.task and not self.cancel_mark.exists()

    def start(self) -> None:
        self._verdicts, self._begun = asyncio.Queue(), asyncio.Event()
        self.task = asyncio.create_task(self._drive())

    async def begun(self) -> None:
        """Until then the journal does not know that the run is going on."""
        if self.task:
            await self._begun.wait()

    def answer(self, verdict: Verdict) -> None:
        self.plan = None
        self._verdicts.put_nowait(verdict)

    async def stop(self) -> None:
        await self.begun()
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])

    async def _drive(self) -> None:
        try:
            # Given the id of a stored run, this goes on with that run.
            async with runner.stream(
                self.goal,
                run_id=self.id,
                context=self.tenant,
                metadata={"tenant": self.tenant.name},  # stored, which the context is not
                approve_plan=lambda tasks: self._verdicts.get(),
            ) as events:
                self.opened = True
                self._begun.set()
                async for event in events:
                    if isinstance(event, ApprovalAsked):
                        self.plan = list(event.tasks)
            self.stop_reason = events.result.stop_reason
        except Exception:
            log.exception("run %s failed", self.id)
        finally:
            if not self.opened:
                del runs[self.id]  # It could not start, so its key is free again.
            self.task = self.plan = None
            self._begun.set()


runs: dict[str, Run] = {}


@asynccontextmanager
async def lifespan(app: object) -> AsyncIterator[None]:
    async with agent:  # keeps connections to the model open between runs
        for stored in await store.runs():
            if tenant := TENANTS.get(stored.metadata.get("tenant", "")):
                run = Run(stored.run_id, tenant, stored.goal, stored.stop_reason, opened=True)
                runs[run.id] = run
                if run.can_start and run.stop_reason != "error":
                    run.start()
        yield
        await asyncio.gather(*(run.stop() for run in runs.values() if run.task))
