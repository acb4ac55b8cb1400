"""The life of one run, from opening its executors to its result."""

import inspect
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from copy import deepcopy

import anyio
from anyio.abc import TaskStatus

from teamrunner.calls.call import CURRENT
from teamrunner.calls.executor import Resources
from teamrunner.calls.log import logger
from teamrunner.calls.meter import Meter
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.errors import PlanError, TeamRunnerError, describe
from teamrunner.core.events import Event, RunStarted
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.scheduler import Scheduler
from teamrunner.core.start import first_plan
from teamrunner.core.state import RunState
from teamrunner.core.task_board import TeamTaskBoard
from teamrunner.core.tasks import PlannedTask
from teamrunner.runner.bindings import OpenBinding, open_binding
from teamrunner.runner.driver import Driver
from teamrunner.runner.feed import Feed
from teamrunner.runner.request import OnEvent, RunRequest


class TeamRun:
    """A run in progress, as `TeamRunner.stream` gives it. Iterate over it for its events."""

    def __init__(self, request: RunRequest, *, streamed: bool) -> None:
        self._request = request
        self._stream = Feed() if streamed else None
        self._callback = Feed() if request.on_event else None
        self._over = anyio.Event()
        self._result: TeamRunResult | None = None
        self._failure: BaseException | None = None

    @property
    def run_id(self) -> str:
        return self._request.run_id

    @property
    def task_board(self) -> TeamTaskBoard:
        """This run's board, to read and to post to."""
        return self._task_board

    @property
    def result(self) -> TeamRunResult:
        """The result, once the events have ended or the block is left; before that it raises."""
        if self._result is None:
            raise TeamRunnerError("the run has not ended; read all its events or leave the block")
        return self._result

    def __aiter__(self) -> "TeamRun":
        return self

    async def __anext__(self) -> Event:
        assert self._stream is not None
        try:
            return await anext(self._stream)
        except StopAsyncIteration:
            pass
        self._raise_failure()
        raise StopAsyncIteration

    def __repr__(self) -> str:
        return f"<TeamRun {self.run_id}: {self._result.stop_reason if self._result else 'running'}>"

    @asynccontextmanager
    async def _open(self) -> AsyncIterator["TeamRun"]:
        async with plain_task_group() as group:
            await group.start(self._live, name="teamrunner run")
            if self._callback and self._request.on_event:
                group.start_soon(self._call_back, self._callback, self._request.on_event)
            yield self
            self._driver.stop("cancelled")
        self._raise_failure()

    async def _live(self, *, task_status: TaskStatus[None]) -> None:
        request = self._request
        feeds = [feed for feed in (self._stream, self._callback) if feed]
        around = call._host.meter if (call := CURRENT.get()) else None
        meter = Meter(request.budget, around) if request.budget or around else None
        caps_cost = meter is not None and meter.caps_cost
        async with Resources() as resources:
            bindings = {
                member.id: await open_binding(member, binding, resources, caps_cost=caps_cost)
                for member, binding in request.members
            }
            # No await from here to the run's start, so that two runs never take one board.
            board = request.team.task_board
            self._task_board = TeamTaskBoard() if board._spent else board
            state, plan = self._begin(bindings)
            scheduler = Scheduler(state, request.output_type)
            self._driver = driver = Driver(scheduler, bindings, feeds, request.context, meter)
            self._task_board._lend(state.board, driver.post)
            try:
                await driver.run(plan, task_status.started)
            finally:
                self._task_board._take_back(used=state.planned)
                self._end(state, driver.cause)
                for feed in feeds:
                    feed.close()

    def _begin(
        self, bindings: Mapping[str, OpenBinding]
    ) -> tuple[RunState, tuple[PlannedTask, ...] | None]:
        request, posted = self._request, tuple(self._task_board)
        started = RunStarted(
            request.goal,
            request.team.name,
            request.team.config,
            tuple(binding.seat for binding in bindings.values()),
            deepcopy(posted),
            request.output_schema,
            request.metadata,
            request.budget,
            run_id=request.run_id,
        )
        plan = first_plan(started, request.tasks)
        return RunState(started, posted), plan

    def _end(self, state: RunState, cause: BaseException | None) -> None:
        self._result = result = result_of(state)
        if result.stop_reason == "error" and not state.planned:
            if state.stopping and cause:
                self._failure = cause
            else:
                self._failure = PlanError(result.error)
                self._failure.__cause__ = cause
        self._over.set()

    def _raise_failure(self) -> None:
        """Raise, once, what kept the run from getting a plan."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def _call_back(self, feed: Feed, on_event: OnEvent) -> None:
        try:
            async for event in feed:
                if inspect.isawaitable(returned := on_event(event)):
                    await returned
        except Exception as error:
            feed.close()
            self._driver.fail(error, "on_event")
            if log := logger(logging.ERROR, run_id=self.run_id):
                log.error("on_event_failed", error=describe(error))
