"""One run on anyio: its life from opening to result, and the driver that makes its calls."""

import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any

import anyio
from anyio.abc import TaskStatus
from anyio.lowlevel import checkpoint_if_cancelled

from teamrunner.calls.call import HomeLoop
from teamrunner.calls.executor import Resources
from teamrunner.calls.interception import INTERCEPTORS, RunInterceptor
from teamrunner.calls.log import RunLog, logger
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.errors import BoardError, PlanError, TeamRunnerError, describe
from teamrunner.core.limits import TRIES
from teamrunner.core.plans import read_tasks
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.scheduler import Scheduler, Step
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RunState
from teamrunner.core.team import TeamTaskBoard, handle_of
from teamrunner.runner.feed import Feed
from teamrunner.runner.opening import OpenRun, open_run, take_run
from teamrunner.runner.perform import Performer
from teamrunner.runner.setup import OnEvent, RunRequest


class TeamRun:
    """A run in progress, which only `TeamRunner.stream` makes. Iterate over it for its events.

    A failure to get a plan is raised after the last event.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run

    @property
    def run_id(self) -> str:
        """The id that was given, or else a random one."""
        return self._run.request.run_id

    @property
    def task_board(self) -> TeamTaskBoard:
        """This run's board, to read and to post to."""
        return self._run.task_board

    @property
    def result(self) -> TeamRunResult:
        """The result. Raises `TeamRunnerError` until the run has ended or the block is left."""
        if self._run.result is None:
            raise TeamRunnerError("the run has not ended; read all its events or leave the block")
        return self._run.result

    def __aiter__(self) -> "TeamRun":
        return self

    async def __anext__(self) -> ev.Event:
        assert self._run.stream is not None
        if event := await anext(self._run.stream, None):
            return event
        self._run.raise_failure()
        raise StopAsyncIteration

    def __repr__(self) -> str:
        result = self._run.result
        return f"<TeamRun {self.run_id}: {result.stop_reason if result else 'running'}>"


class Run:
    """Opens a run, has a driver take it to its end, and keeps the result."""

    def __init__(self, request: RunRequest, *, streamed: bool = False) -> None:
        self.request = request
        self.stream = Feed() if streamed else None
        self.task_board = TeamTaskBoard()
        # There is none for a run whose result was stored.
        self.driver: Driver | None = None
        self.result: TeamRunResult | None = None
        self._failure: BaseException | None = None
        self._callback = Feed() if request.on_event else None
        self._over = anyio.Event()

    async def to_the_end(self) -> TeamRunResult:
        async with self.started() as run:
            await self._over.wait()
        return run.result

    @asynccontextmanager
    async def started(self) -> AsyncIterator[TeamRun]:
        """Run beside the block, and stop the run if it outlasts that."""
        async with plain_task_group() as group:
            try:
                await group.start(self._live, name="teamrunner run")
            finally:
                # A run that is cancelled as it starts has events too.
                if self._callback and self.request.on_event and (self.driver or self.result):
                    group.start_soon(self._call_back, self._callback, self.request.on_event)
            yield TeamRun(self)
            if self.driver:
                self.driver.stop("cancelled")
        self.raise_failure()

    def raise_failure(self) -> None:
        """Raise, once, what kept the run from getting a plan."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def _live(self, *, task_status: TaskStatus[None]) -> None:
        request = self.request
        feeds = [feed for feed in (self.stream, self._callback) if feed]
        try:
            async with Resources() as resources:
                interceptors = [
                    resources.enter_context(
                        each.run(request.team.name, request.run_id, request.goal)
                    )
                    for each in INTERCEPTORS.get()
                ]
                journal, stored = await take_run(request, resources)
                if stored and stored.ended and not stored.can_resume:
                    handle_of(self.task_board).lend(stored.board, None)
                    self._end(stored, None)
                    for feed in feeds:
                        feed.put([stored.ended])
                    task_status.started()
                    return
                opened = await open_run(request, stored, resources, journal)
                self.driver = driver = Driver(opened, feeds, interceptors)
                self.task_board, state = opened.task_board, opened.state
                handle_of(self.task_board).lend(state.board, driver.post)
                try:
                    await driver.drive(task_status.started)
                finally:
                    handle_of(self.task_board).take_back(used=state.planned)
                    self._end(state, driver.cause)
        finally:
            # Only now is the run free, for a reader that wants to resume it.
            for feed in feeds:
                feed.close()
            self._over.set()

    def _end(self, state: RunState, cause: BaseException | None) -> None:
        self.result = result_of(state)
        if self.result.stop_reason == "error" and not state.planned:
            if cause and len(state.plan_failures) < TRIES:
                self._failure = cause
            else:
                self._failure = PlanError(self.result.error)
                self._failure.__cause__ = cause

    async def _call_back(self, feed: Feed, on_event: OnEvent) -> None:
        try:
            await feed.deliver(on_event)
        except Exception as error:
            feed.close()
            if self.driver:
                self.driver.fail(error, "on_event")
            if log := logger(logging.ERROR, run_id=self.request.run_id):
                mask = self.driver.mask if self.driver else str
                log.error("on_event_failed", error=describe(error, mask))


class Driver:
    """Makes the calls that the scheduler asks for, and publishes its events. It decides nothing.

    Each call has a task of its own, which steps the scheduler itself, so there is no central loop.
    """

    def __init__(
        self, run: OpenRun, feeds: Sequence[Feed], interceptors: Sequence[RunInterceptor]
    ) -> None:
        self.state, self.mask = run.state, run.mask
        # The exception behind the run's stop or the lead's last failure, once the run has ended.
        self.cause: BaseException | None = None
        self._run = run
        self._feeds = feeds
        self._interceptors = interceptors
        self._scheduler = Scheduler(run.state)
        self._performer = Performer(run, self._step, streams=bool(feeds), interceptors=interceptors)
        # Each call's task gets a copy, so that what it sets, such as a span, reaches no other.
        self._variables = copy_context()
        self._log = RunLog(run.request.run_id)
        self._loop = HomeLoop()
        for interceptor in interceptors:
            interceptor.began(self)

    @property
    def in_flight(self) -> Collection[CallRequest]:
        return self._scheduler.in_flight

    async def drive(self, started: Callable[[], None]) -> None:
        """Take the run to its end, which it reaches even if this is cancelled."""
        run, state = self._run, self.state
        try:
            async with plain_task_group() as self._calls:
                remarks = [*run.notices, *self._budget_left()]
                if state.seq:
                    self._obey(self._scheduler.resume(run.infos, run.budget, remarks, time.time()))
                else:
                    self._obey(self._scheduler.start(remarks, time.time()))
                started()
                limit = state.budget.max_seconds if state.budget else None
                if (seconds := math.inf if limit is None else limit - state.running_seconds) > 0:
                    await anyio.sleep(seconds)
                self.stop("timeout")
        finally:
            with anyio.CancelScope(shield=True):
                await self._finish()

    def stop(self, reason: ev.StopReason, error: str | None = None) -> None:
        self._step(ev.RunStopping(reason, error))

    def fail(self, error: BaseException, source: str) -> None:
        if not self.state.ended:
            self._performer.fail(error, source)

    def post(self, entry: dict[str, Any]) -> str:
        """Add a task to the running board, from any thread."""
        return self._loop.run(self._post, entry)

    def _post(self, entry: dict[str, Any]) -> str:
        if self._scheduler.outcome or self.state.stopping:
            raise BoardError("cannot post the task: the run is ending")
        if self.state.proposal is not None:
            raise BoardError("cannot post a task while a plan waits for approval")
        (task,) = read_tasks([entry], self.state.plan_rules)
        self._step(ev.TaskPosted(task, task_id=task.id))
        return task.id

    def _step(self, event: ev.Event, request: CallRequest | None = None) -> None:
        if not self.state.ended:
            self._obey(self._scheduler.step(event, time.time(), request))

    def _obey(self, step: Step) -> None:
        events, calls = step
        if self._run.journal:
            self._run.journal.append(events)
        self._publish(events)
        if self.state.stopping or self._scheduler.outcome:
            self._calls.cancel_scope.cancel()
        for request in calls:
            call = self._call(request)
            self._calls.create_task(call, name="teamrunner call", context=self._variables)

    def _publish(self, events: list[ev.Event]) -> None:
        self._log.write(events)
        for feed in self._feeds:
            feed.put(events)
        for interceptor in self._interceptors:
            interceptor.heard(events)

    async def _call(self, request: CallRequest) -> None:
        try:
            for feed in self._feeds:
                await feed.room()
            # Whatever this call builds on, and the answer that made room for it, come first.
            try:
                if self._run.journal:
                    await self._run.journal.flush()
            except Exception as error:
                self._performer.fail(error, "the store")
            await checkpoint_if_cancelled()
            skipped = None
            for interceptor in self._interceptors:
                skipped = skipped or interceptor.skip(request)
            self._end_call(request, skipped or await self._performer.perform(request))
        except anyio.get_cancelled_exc_class():
            # A task that ends cancelled leaves its frames, and so the run, in a reference cycle.
            if not self._calls.cancel_scope.cancel_called:
                raise

    def _end_call(self, request: CallRequest, event: ev.Event) -> None:
        for interceptor in self._interceptors:
            interceptor.ended(request, event)
        for remark in self._budget_left():
            self._step(remark)
        self._step(event, request)

    def _budget_left(self) -> list[ev.Remark]:
        ledger = self._run.ledger
        return [ev.BudgetLeft(*ledger.room.limits())] if ledger else []

    async def _finish(self) -> None:
        scheduler, journal = self._scheduler, self._run.journal
        self.stop("cancelled")
        for request in list(scheduler.in_flight):
            self._end_call(request, requests.interrupted(request))
        ended = scheduler.outcome
        assert ended is not None
        events, _ = scheduler.end(await self._performer.clean_up(ended), time.time())
        self._publish(events[:-1])
        self.cause = self._performer.cause
        # Nobody hears of the end before it is durable.
        try:
            if journal:
                journal.append(events)
                await journal.flush()
        except Exception as error:
            self.cause = self.cause or error
            ended.stop_reason, ended.error = "error", describe(error, self.mask)
        self._publish([ended])
        # These refer back to us, which would leave all the run's work to the garbage collector.
        del self._performer
        self._interceptors = ()
