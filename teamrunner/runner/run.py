"""One run on anyio, from opening to result: the driver that makes its calls, and its inbox."""

import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from typing import Any

import anyio
from anyio.abc import TaskStatus
from anyio.lowlevel import checkpoint_if_cancelled

from teamrunner.calls.call import HomeLoop
from teamrunner.calls.executor import Resources
from teamrunner.calls.interception import INTERCEPTORS, RunInterceptor
from teamrunner.calls.log import RunLog, logger
from teamrunner.calls.questions import RunMessenger
from teamrunner.calls.task_group import Bell, plain_task_group
from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.errors import BoardError, InboxError, PlanError, TeamRunnerError, describe
from teamrunner.core.inbox import (
    Message,
    answer_message,
    cancel_message,
    check_before_sending,
    check_follow_up,
    guidance_message,
    held_a_secret,
    without_secrets,
)
from teamrunner.core.limits import TRIES
from teamrunner.core.plans import read_tasks
from teamrunner.core.questions import Question
from teamrunner.core.result import TeamRunResult, result_of
from teamrunner.core.scheduler import Scheduler, Step
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RESUMABLE, RunState
from teamrunner.core.tasks import Verdict
from teamrunner.core.team import TeamTaskBoard, handle_of
from teamrunner.runner.feed import Feed
from teamrunner.runner.opening import OpenRun, open_run, take_run
from teamrunner.runner.perform import Performer
from teamrunner.runner.setup import OnEvent, RunRequest
from teamrunner.store.protocol import InboxMessage, StoreError, post, send

# Runs while only an answer can move the run on, and is cancelled once one has. If it returns
# first, the run stops with `waiting`.
WhileWaiting = Callable[["TeamRun"], Awaitable[object]]
_RUN_HAS_ENDED = "the run has ended, and with no store it cannot be resumed"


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

    @property
    def questions(self) -> list[Question]:
        """The questions that are open now."""
        return self._run.driver.state.open_questions() if self._run.driver else []

    async def answer(self, question_id: str, value: str | Verdict) -> None:
        """Answer a question: an approval with a `Verdict`, and any other with text.

        Raises `InboxError` for an unknown question, a second answer or one of the wrong kind.
        """
        await self._run.send(answer_message(question_id, value))

    async def tell(self, text: str, task_id: str | None = None) -> None:
        """Give guidance to one task, or to all. Raises `InboxError` if nobody would read it."""
        await self._run.send(guidance_message(text, task_id))

    async def cancel(self) -> None:
        """Stop the run with `cancelled`. Its last events can still be read."""
        await self._run.send(cancel_message())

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

    def __init__(
        self,
        request: RunRequest,
        *,
        streamed: bool = False,
        while_waiting: WhileWaiting | None = None,
    ) -> None:
        self.request = request
        self.stream = Feed() if streamed else None
        self.task_board = TeamTaskBoard()
        # There is none for a run whose result was stored.
        self.driver: Driver | None = None
        self.result: TeamRunResult | None = None
        self._failure: BaseException | None = None
        self._callback = Feed() if request.on_event else None
        self.over = anyio.Event()
        self._while_waiting = while_waiting

    async def to_the_end(self) -> TeamRunResult:
        async with self.started() as run:
            await self.over.wait()
        return run.result

    @asynccontextmanager
    async def started(self) -> AsyncIterator[TeamRun]:
        """Run beside the block, and stop the run if it outlasts that."""
        async with plain_task_group() as group:
            try:
                await group.start(self._open_and_drive, name="teamrunner run")
            finally:
                # A run that is cancelled as it starts has events too.
                if self._callback and self.request.on_event and (self.driver or self.result):
                    group.start_soon(self._call_back, self._callback, self.request.on_event)
            if self.stream and self.driver:
                # The block may look the run up in its store. A failure here ends the run anyway.
                with suppress(StoreError):
                    await self.driver.flush()
            yield TeamRun(self)
            if self.driver:
                self.driver.stop("cancelled")
        self.raise_failure()

    async def send(self, message: Message) -> None:
        if self.driver and not self.driver.is_ending:
            await self.driver.inbox.send(message)
        elif store := self.request.setup.store:
            await send(store, self.request.run_id, message)
        elif not isinstance(message, ev.RunStopping):
            raise InboxError(_RUN_HAS_ENDED)

    def raise_failure(self) -> None:
        """Raise, once, what kept the run from getting a plan."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def _open_and_drive(self, *, task_status: TaskStatus[None]) -> None:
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
                if stored and stored.ended and request.only_reads(stored):
                    handle_of(self.task_board).lend(stored.board, None)
                    self._end(stored, None)
                    for feed in feeds:
                        feed.put([stored.ended])
                    task_status.started()
                    return
                if stored and request.message:
                    check_follow_up(stored, request.message)
                opened = await open_run(request, stored, resources, journal)
                self.driver = driver = Driver(opened, feeds, interceptors)
                self.task_board, state = opened.task_board, opened.state
                handle_of(self.task_board).lend(state.board, driver.post)
                try:
                    await driver.drive(task_status.started, self._wait)
                finally:
                    handle_of(self.task_board).take_back(used=state.planned)
                    self._end(state, driver.cause)
        finally:
            # Only now is the run free, for a reader that wants to resume it.
            for feed in feeds:
                feed.close()
            self.over.set()

    async def _wait(self) -> None:
        if self._while_waiting:
            await self._while_waiting(TeamRun(self))
        # With no store, the stream's reader is the only one who can ever answer.
        elif self.stream and not self.request.setup.store:
            await anyio.sleep_forever()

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
        self.journaled = run.journal is not None
        self._run = run
        self._feeds = feeds
        self._interceptors = interceptors
        self._scheduler = Scheduler(run.state)
        self.inbox = Inbox(run, self.receive, self._step)
        self._messenger = RunMessenger(run.state, self._step, self.flush, self.inbox.send)
        self._performer = Performer(
            run, self._step, self._messenger, streams=bool(feeds), interceptors=interceptors
        )
        # How often the run has become idle or moved again, so that it is odd while idle.
        self._idle_changes, self._idle_changed = 0, Bell()
        # Each call's task gets a copy, so that what it sets, such as a span, reaches no other.
        self._variables = copy_context()
        self._log = RunLog(run.request.run_id)
        self._loop = HomeLoop()
        for interceptor in interceptors:
            interceptor.began(self)

    @property
    def in_flight(self) -> Collection[CallRequest]:
        return self._scheduler.in_flight

    @property
    def is_ending(self) -> bool:
        return bool(self.state.stopping or self._scheduler.outcome)

    async def drive(self, started: Callable[[], None], wait: Callable[[], Awaitable[None]]) -> None:
        """Take the run to its end, which it reaches even if this is cancelled."""
        run, state = self._run, self.state
        try:
            async with plain_task_group() as self._calls:
                remarks = [*run.notices, *self._budget_left()]
                if state.seq:
                    unread = [self.inbox.masked(m.message, remarks.append) for m in run.unread]
                    step = self._scheduler.resume(
                        run.infos,
                        run.budget,
                        remarks,
                        time.time(),
                        unread,
                        run.request.message,
                        run.revision,
                    )
                    self._obey(step, run.unread[-1].number if unread else 0)
                else:
                    self._obey(self._scheduler.start(remarks, time.time()))
                started()
                start, in_background = self._calls.start_soon, self._in_background
                start(in_background, self._messenger.stand_by, name="teamrunner questions")
                if run.journal:
                    start(in_background, self.inbox.listen, name="teamrunner inbox")
                limit = state.budget.max_seconds if state.budget else None
                await self._enforce_time_limit(
                    math.inf if limit is None else limit - state.running_seconds, wait
                )
                self.stop("timeout")
        finally:
            with anyio.CancelScope(shield=True):
                await self._finish()

    async def _enforce_time_limit(
        self, seconds: float, wait: Callable[[], Awaitable[None]]
    ) -> None:
        """Return after this many seconds of work. An idle run gets to `wait`, and then stops."""

        async def stop_unless_answered(change: int) -> None:
            try:
                # A reader that answers each question as it hears of it must not be too late.
                await self.caught_up(wait)
            except Exception as error:
                self.fail(error, "waiting for an answer")
            except anyio.get_cancelled_exc_class():
                # As in `_call`, to leave no reference cycle.
                if change == self._idle_changes and not self._calls.cancel_scope.cancel_called:
                    raise
                return
            if change == self._idle_changes:
                self.stop("waiting")

        while seconds > 0:
            deadline = anyio.current_time() + seconds
            with anyio.CancelScope(deadline=deadline) as working:
                while not self._scheduler.idle:
                    await self._idle_changed.wait()
            if working.cancelled_caught:
                return
            seconds, change = deadline - anyio.current_time(), self._idle_changes
            async with plain_task_group() as group:
                group.start_soon(stop_unless_answered, change)
                while change == self._idle_changes:
                    await self._idle_changed.wait()
                group.cancel_scope.cancel()

    async def _in_background(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self.fail(error, "the store")
        except anyio.get_cancelled_exc_class():
            if not self._calls.cancel_scope.cancel_called:
                raise

    async def caught_up(self, then: Callable[[], Awaitable[None]] | None = None) -> None:
        """Wait for each reader to deal with every event, await `then`, and read the inbox."""
        for feed in self._feeds:
            await feed.caught_up()
        if then:
            await then()
        await self.inbox.read()

    def receive(self, message: Message, number: int = 0) -> bool:
        """Give the run a message, with its number in the store; or return False if it is ending."""
        if self.is_ending:
            return False
        self._obey(self._scheduler.receive(message, time.time()), number)
        self._messenger.wake_listeners()
        return True

    async def flush(self) -> None:
        """Return once every event so far is durable. Raises `StoreError`."""
        if self._run.journal:
            await self._run.journal.flush()

    def stop(self, reason: ev.StopReason, error: str | None = None) -> None:
        self._step(ev.RunStopping(reason, error))

    def fail(self, error: BaseException, source: str) -> None:
        if not self.state.ended:
            self._performer.fail(error, source)

    def post(self, entry: dict[str, Any]) -> str:
        """Add a task to the running board, from any thread."""
        return self._loop.run(self._post, entry)

    def _post(self, entry: dict[str, Any]) -> str:
        if self.is_ending:
            raise BoardError("cannot post the task: the run is ending")
        if self.state.proposal is not None:
            raise BoardError("cannot post a task while a plan waits for approval")
        (task,) = read_tasks([entry], self.state.plan_rules)
        self._step(ev.TaskPosted(task, task_id=task.id))
        return task.id

    def _step(self, event: ev.Event, request: CallRequest | None = None) -> None:
        if not self.state.ended:
            self._obey(self._scheduler.step(event, time.time(), request))

    def _obey(self, step: Step, acknowledge: int = 0) -> None:
        events, calls = step
        if self._run.journal:
            self._run.journal.append(events, acknowledge)
        self._publish(events)
        if self.state.questions:
            for event in events:
                if isinstance(event, ev.CallContinued):
                    self._messenger.wake(event.call)
        if self._scheduler.idle != self._idle_changes % 2:
            self._idle_changes += 1
            self._idle_changed.ring()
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
        self._step(ev.RunStopping("cancelled", None, interrupted=True))
        for request in list(scheduler.in_flight):
            self._end_call(request, requests.interrupted(request))
        ended = scheduler.outcome
        assert ended is not None
        cleanup = await self._performer.clean_up(ended)
        late = [] if ended.stop_reason in RESUMABLE else await self.inbox.undelivered()
        events, _ = scheduler.end(cleanup, time.time(), late)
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
        del self._performer, self._messenger, self.inbox
        self._interceptors = ()


class Inbox:
    """A running run's inbox. `deliver` gets each message once, in order, with its stored number.

    `deliver` returns False once the run is ending, and what is stored then waits for its resume.
    With a store, what is sent in this process goes through the store too. Its order there decides
    between two answers, so that whoever is not refused has given the answer that counts.
    """

    def __init__(
        self,
        run: OpenRun,
        deliver: Callable[[Message, int], bool],
        warn: Callable[[ev.Notice], None],
    ) -> None:
        self._state = run.state
        self._run_id, self._journal = run.request.run_id, run.journal
        self._store = run.request.setup.store if run.journal else None
        self._deliver, self._warn, self._mask = deliver, warn, run.mask
        self._delivered = run.unread[-1].number if run.unread else 0

    async def send(self, message: Message) -> None:
        """Return once the run has the message, or its store has. Raises `InboxError`."""
        check_before_sending(self._state, message)
        message = self.masked(message)
        if not (self._store and self._journal):
            if not (self._deliver(message, 0) or isinstance(message, ev.RunStopping)):
                raise InboxError(_RUN_HAS_ENDED)
            return
        await self._journal.flush()
        await post(self._store, self._run_id, message)
        await self.read()

    async def read(self) -> None:
        """Deliver all that has been posted by now."""
        if self._store:
            self._take(await self._store.unread(self._run_id))

    async def undelivered(self) -> list[Message]:
        """Return what came as the run was ending. It stays in the store, for a follow-up."""
        # If the store is down, writing the run's end will say so.
        with suppress(StoreError):
            posted = await self._store.unread(self._run_id) if self._store else ()
            return [self.masked(each.message) for each in posted if each.number > self._delivered]
        return []

    async def listen(self) -> None:
        """Deliver messages as they come, until cancelled. Raises `StoreError`."""
        while self._journal:
            self._take([await self._journal.receive()])

    def _take(self, posted: Iterable[InboxMessage]) -> None:
        for each in posted:
            is_new = each.number > self._delivered
            if is_new and self._deliver(self.masked(each.message), each.number):
                self._delivered = each.number

    def masked(self, message: Message, warn: Callable[[ev.Notice], None] | None = None) -> Message:
        """Mask the run's secrets, with a warning if there were any."""
        if (masked := without_secrets(message, self._mask)) != message:
            (warn or self._warn)(held_a_secret())
        return masked
