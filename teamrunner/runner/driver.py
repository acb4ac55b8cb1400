"""Carries out the scheduler's commands on anyio. It decides nothing."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import current_token

from teamrunner.calls.call import CURRENT, Call
from teamrunner.calls.interception import RunInterceptor, through
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.budget import Ledger
from teamrunner.core.commands import (
    Answered,
    Bounced,
    CallRequest,
    Checked,
    Cut,
    Ending,
    Failed,
    Posted,
    Purpose,
    Remarked,
    Reported,
    Signal,
    Stop,
)
from teamrunner.core.errors import (
    BoardError,
    BudgetExhausted,
    FatalError,
    PlanRefused,
    UnfinishedError,
    describe,
    leaves,
)
from teamrunner.core.events import (
    ENGINE,
    Activity,
    BudgetLeft,
    Event,
    Notice,
    Remark,
    StopReason,
    UsageReported,
)
from teamrunner.core.limits import MAX_REPLY_CHARS
from teamrunner.core.plans import read_tasks
from teamrunner.core.scheduler import Step
from teamrunner.core.text import clean, cut, quote
from teamrunner.llm.protocol import RefusalError
from teamrunner.runner.feed import Feed
from teamrunner.runner.flight import Flight
from teamrunner.runner.logs import RunLog
from teamrunner.runner.opening import Opening
from teamrunner.runner.slots import Slots
from teamrunner.runner.watchdog import Watchdog
from teamrunner.store.protocol import Journal, StoreError
from teamrunner.tools.redaction import redact

T = TypeVar("T")

_SOURCES = {
    Purpose.CHECK: "checking",
    Purpose.FINAL_CHECKS: "checking",
    Purpose.LAND: "landing",
    Purpose.APPROVE: "approve_plan",
}


def _asyncio_cancellations() -> int:
    """Count this task's cancellations. An earlier call's `asyncio.TaskGroup` may have left one."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return 0
    return task.cancelling() if task else 0


class Driver:
    """One run. Slots step the scheduler themselves, so no central loop stands between them."""

    def __init__(
        self,
        opening: Opening,
        journal: Journal | None,
        feeds: Sequence[Feed],
        context: object,
        secrets: Collection[str],
        interceptors: Sequence[RunInterceptor] = (),
    ) -> None:
        self.state = opening.scheduler.state
        self.ledger = opening.ledger
        self.journal = journal
        self.feeds = feeds
        self.watchdog = Watchdog()
        # The exception behind the run's stop or the lead's last failure, if there was one.
        self.cause: BaseException | None = None
        # The call that this run is inside, if any.
        self.parent = CURRENT.get()
        self._opening = opening
        self._scheduler = opening.scheduler
        self._jobs = opening.jobs
        self._context = context
        self._secrets = secrets
        self._interceptors = interceptors
        self._variables = copy_context()
        self._flights: dict[CallRequest, Flight] = {}
        self._unpriced: set[str] = set()
        self._log = RunLog(self.state.started.run_id)
        self._thread = threading.get_ident()
        self._loop = current_token()
        for interceptor in interceptors:
            interceptor.began(self)

    @property
    def in_flight(self) -> Collection[CallRequest]:
        return self._scheduler.in_flight

    async def run(self, started: Callable[[], None]) -> None:
        """Drive the run to its end, which it reaches even if this is cancelled."""
        try:
            async with plain_task_group() as group:
                self._calls = group.cancel_scope
                self._slots = Slots(group, self._variables, self._call, self._land)
                self._begin()
                started()
                limit = self.state.budget.max_seconds if self.state.budget else None
                seconds = math.inf if limit is None else limit - self.state.running_seconds
                if seconds > 0:
                    with anyio.move_on_after(seconds):
                        await self.watchdog.run()
                self.stop("timeout")
        finally:
            with anyio.CancelScope(shield=True):
                await self._wind_up()

    def _begin(self) -> None:
        opening, now = self._opening, time.time()
        remarks = [*opening.notices, *self._room()]
        if self.state.seq:
            self._obey(self._scheduler.resume(opening.members, opening.budget, remarks, now))
        else:
            self._obey(self._scheduler.start(remarks, now))

    async def _wind_up(self) -> None:
        self.stop("cancelled")
        while in_flight := list(self._scheduler.in_flight):
            for ask in in_flight:
                tidying = ask.purpose is Purpose.TIDY
                self._land(ask, await self._jobs.tidy(ask) if tidying else Cut(ask))
        ended = self.state.ended
        assert ended is not None
        try:
            if self.journal:
                await self.journal.flush()
        except StoreError as error:
            self.cause = self.cause or error
            ended.stop_reason, ended.error = "error", describe(error)
        self._publish([ended])
        # These refer back to us, which would leave all the run's work to the garbage collector.
        del self._slots
        self._interceptors = ()

    def stop(self, reason: StopReason, error: str | None = None) -> None:
        self._step(Stop(reason, error))

    def fail(self, error: BaseException, source: str) -> None:
        """End the run at once, because of an error that no retry can mend."""
        if self.state.stopping is None:
            # The caller may get this raised, and never gets a group.
            self.cause = next(leaves(error))
        # A store's error names its file, and is no fault of the call that met it.
        prefix = "" if isinstance(error, StoreError) else f"{source}: "
        self.stop("error", prefix + describe(error, self._redact))

    def post(self, entry: dict[str, Any]) -> str:
        if self.off_loop():
            return self.on_loop(self.post, entry)
        if self.state.ended or self.state.stopping:
            raise BoardError("cannot post the task: the run is ending")
        if self.state.course.proposal is not None:
            raise BoardError("cannot post a task while a plan waits for approval")
        (task,) = read_tasks([entry], self.state.plan_rules)
        self._step(Posted(task))
        return task.id

    def report(self, ask: CallRequest, activity: Activity) -> None:
        if self.state.ended:
            return
        if self.off_loop():
            self.on_loop(self.report, ask, activity)
            return
        self._step(Reported(ask, activity))
        if isinstance(activity, UsageReported):
            if self.ledger:
                self._charge(self.ledger, ask.member.id, activity)
            if self.parent:
                self.parent._host.report(UsageReported(activity.usage, activity.forfeited))

    def _charge(self, ledger: Ledger, member_id: str, spent: UsageReported) -> None:
        ledger.settle(spent.usage, spent.forfeited)
        unpriced = spent.usage.cost_usd is None and not spent.forfeited
        if unpriced and ledger.caps_cost and member_id not in self._unpriced:
            self._unpriced.add(member_id)
            message = (
                f"{quote(member_id)} reports no cost, so max_cost_usd does not limit it; "
                "have it call current_call().report_usage(cost_usd=...), "
                "or give a framework's executor price="
            )
            self._step(Remarked(Notice(message, member_id=member_id)))

    def _room(self) -> list[Remark]:
        return [BudgetLeft(*self.ledger.room.limits())] if self.ledger else []

    def _step(self, signal: Signal) -> None:
        self._obey(self._scheduler.step(signal, time.time()))

    def _obey(self, step: Step) -> None:
        events, commands = step
        if self.journal:
            self.journal.append(events)
        if self.state.ended:
            self._calls.cancel()
            # Nobody hears of the end before it is durable.
            events = events[:-1]
        self._publish(events)
        for command in commands:
            if isinstance(command, CallRequest) and command.purpose is not Purpose.TIDY:
                self._slots.submit(command)
            else:
                self._calls.cancel()

    def _publish(self, events: list[Event]) -> None:
        self._log.write(events)
        for feed in self.feeds:
            feed.put(events)
        if self._interceptors:
            for interceptor in self._interceptors:
                interceptor.heard(events)

    async def _call(self, ask: CallRequest, scope: anyio.CancelScope) -> Signal | None:
        for feed in self.feeds:
            await feed.room()
        cancellations = _asyncio_cancellations()
        try:
            if self.journal:
                # Whatever this call builds on, and the answer that freed its slot, come first.
                await self.journal.flush()
            if self.state.stopping:
                return Cut(ask)
            workspace = await self._jobs.workspace_for(ask)
            self._flights[ask] = flight = Flight(self, ask, scope)
            call = Call(self.state.started.run_id, ask, workspace, self._context, flight)
            CURRENT.set(call)
            if self._interceptors:
                return await self._intercepted(call)
            return await self._jobs.do(ask, workspace)
        except Exception as error:
            return self._read_error(ask, error, scope)
        except asyncio.CancelledError as error:
            # An executor that awaits a cancelled future raises this though nobody cancelled us.
            if _asyncio_cancellations() > cancellations:
                raise
            return self._read_error(ask, error, scope)

    def _intercepted(self, call: Call) -> Awaitable[Ending | None]:
        return through(
            self._interceptors,
            lambda interceptor, on: interceptor.job(call, on),
            lambda: self._jobs.do(call._ask, call.workspace),
        )

    def _read_error(
        self, ask: CallRequest, error: BaseException, scope: anyio.CancelScope
    ) -> Signal | None:
        causes = list(leaves(error))
        fatal = next((cause for cause in causes if isinstance(cause, FatalError)), None)
        if isinstance(fatal, BudgetExhausted):
            return Cut(ask, out_of_budget=True)
        if fatal is None:
            # An executor may turn its cancellation into an error of its own.
            if scope.cancel_called:
                return None
            if anyio.current_effective_deadline() == -math.inf:
                return Cut(ask)
            if ask.member.id != ENGINE:
                self.cause = error if ask.task is None else self.cause
                return self._failure(ask, error)
        if ask.purpose is Purpose.APPROVE and isinstance(causes[0], PlanRefused):
            self.stop("plan_refused", describe(causes[0], self._redact) if causes[0].args else None)
        else:
            self.fail(fatal or causes[0], _SOURCES.get(ask.purpose) or quote(ask.member.id))
        return Cut(ask)

    def _failure(self, ask: CallRequest, error: BaseException) -> Failed:
        causes = list(leaves(error))
        notes = next((str(c.notes) for c in causes if isinstance(c, UnfinishedError)), "")
        return Failed(
            ask,
            describe(error, self._redact),
            clean(cut(self._redact(notes), MAX_REPLY_CHARS)),
            refused=any(isinstance(cause, RefusalError) for cause in causes),
        )

    def _redact(self, text: str) -> str:
        return redact(text, self._secrets)

    def _land(self, ask: CallRequest, signal: Signal | None) -> None:
        if flight := self._flights.pop(ask, None):
            flight.end()
        # The caller's checks can read secret files, and what they print goes to models.
        if isinstance(signal, Checked) and self._secrets:
            signal.checks = tuple(replace(c, output=self._redact(c.output)) for c in signal.checks)
        elif isinstance(signal, Bounced):
            signal.reason = self._redact(signal.reason)
        # So can any other executor. One with our tools has masked all that was not opened to it.
        elif (
            isinstance(signal, Answered) and isinstance(signal.reply, str) and not ask.member.tools
        ):
            signal.reply = self._redact(signal.reply)
        if self._interceptors:
            for interceptor in self._interceptors:
                interceptor.landed(ask, signal)
        for remark in self._room():
            self._step(Remarked(remark))
        self._step(signal or Failed(ask, f"no answer within {ask.member.timeout:g} seconds"))

    def off_loop(self) -> bool:
        return threading.get_ident() != self._thread

    def on_loop(self, function: Callable[..., T], *args: object) -> T:
        return anyio.from_thread.run_sync(function, *args, token=self._loop)
