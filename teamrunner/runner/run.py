"""The life of one run, from opening it to its result."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskStatus

from teamrunner.calls.executor import Resources
from teamrunner.calls.interception import INTERCEPTORS
from teamrunner.calls.log import logger
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.errors import PlanError, TeamRunnerError, describe
from teamrunner.core.events import Event
from teamrunner.core.limits import TRIES
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.state import RunState
from teamrunner.core.task_board import TeamTaskBoard
from teamrunner.runner.driver import Driver
from teamrunner.runner.feed import Feed
from teamrunner.runner.opening import open_run, take_run
from teamrunner.runner.request import OnEvent, RunRequest


class TeamRun:
    """A run in progress, which only `TeamRunner.stream` makes. Iterate over it for its events.

    A failure to get a plan is raised after the last event.
    """

    def __init__(self, request: RunRequest, *, streamed: bool) -> None:
        self._request = request
        self._stream = Feed() if streamed else None
        self._callback = Feed() if request.on_event else None
        self._over = anyio.Event()
        self._task_board = TeamTaskBoard()
        self._driver: Driver | None = None
        self._result: TeamRunResult | None = None
        self._failure: BaseException | None = None

    @property
    def run_id(self) -> str:
        """The id that was given, or else a random one."""
        return self._request.run_id

    @property
    def task_board(self) -> TeamTaskBoard:
        """This run's board, to read and to post to."""
        return self._task_board

    @property
    def result(self) -> TeamRunResult:
        """The result. Raises `TeamRunnerError` until the run has ended or the block is left."""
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
            try:
                await group.start(self._live, name="teamrunner run")
            finally:
                # A run that is cancelled as it starts has events too.
                if self._callback and self._request.on_event and (self._driver or self._result):
                    group.start_soon(self._call_back, self._callback, self._request.on_event)
            yield self
            if self._driver:
                self._driver.stop("cancelled")
        self._raise_failure()

    async def _live(self, *, task_status: TaskStatus[None]) -> None:
        request = self._request
        feeds = [feed for feed in (self._stream, self._callback) if feed]
        try:
            async with Resources() as resources:
                interceptors = [
                    resources.enter_context(each.run(request.team.name, self.run_id, request.goal))
                    for each in INTERCEPTORS.get()
                ]
                journal, stored = await take_run(request, resources)
                if stored and stored.ended and not stored.can_go_on:
                    self._task_board._lend(stored.board, None)
                    self._end(stored, None)
                    for feed in feeds:
                        feed.put([stored.ended])
                    task_status.started()
                    return
                opening = await open_run(request, stored, resources)
                driver = Driver(
                    opening, journal, feeds, request.context, resources.secrets, interceptors
                )
                self._driver = driver
                self._task_board = opening.task_board
                self._task_board._lend(driver.state.board, driver.post)
                try:
                    await driver.run(task_status.started)
                finally:
                    self._task_board._take_back(used=driver.state.course.planned)
                    self._end(driver.state, driver.cause)
        finally:
            # Only now is the run free, for a reader that wants to resume it.
            for feed in feeds:
                feed.close()
            self._over.set()

    def _end(self, state: RunState, cause: BaseException | None) -> None:
        self._result = result = result_of(state)
        if result.stop_reason == "error" and not state.course.planned:
            if cause and len(state.course.failures) < TRIES:
                self._failure = cause
            else:
                self._failure = PlanError(result.error)
                self._failure.__cause__ = cause

    def _raise_failure(self) -> None:
        """Raise, once, what kept the run from getting a plan."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def _call_back(self, feed: Feed, on_event: OnEvent) -> None:
        try:
            await feed.deliver(on_event)
        except Exception as error:
            feed.close()
            if self._driver:
                self._driver.fail(error, "on_event")
            if log := logger(logging.ERROR, run_id=self.run_id):
                log.error("on_event_failed", error=describe(error))
