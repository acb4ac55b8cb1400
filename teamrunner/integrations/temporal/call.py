"""One call in an activity: what it reports to the workflow, and the credit that it gets there."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any, cast

import anyio
from anyio.lowlevel import checkpoint
from temporalio import activity
from temporalio.api.workflow.v1 import PendingWorkflowTaskInfo
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError

from teamrunner.calls.call import ActiveCall, clock_stopped
from teamrunner.calls.questions import RunMessenger
from teamrunner.calls.reservations import borrowing_ledger
from teamrunner.calls.task_group import Bell, plain_task_group
from teamrunner.core import events as ev
from teamrunner.core.budget import Amount, Ledger
from teamrunner.core.errors import FatalError, InboxError, describe
from teamrunner.core.inbox import without_secrets
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TeamTask
from teamrunner.integrations.temporal import messages
from teamrunner.integrations.temporal.client import (
    OUTAGE_CODES,
    NotNow,
    execute_update,
    retry_in_outage,
)
from teamrunner.integrations.temporal.messages import (
    CallInput,
    CallOutput,
    CreditRequest,
    News,
    Report,
)
from teamrunner.integrations.temporal.payloads import PayloadBlobs, RunBlobs
from teamrunner.runner.opening import OpenRun
from teamrunner.runner.perform import Performer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# How often a call that stays at work looks for answers and guidance, if it waits for any.
_POLL_SECONDS = 0.5
_POLL_TIMEOUT = timedelta(seconds=5)


async def make_call(run: OpenRun, call: CallInput, blobs: PayloadBlobs) -> CallOutput:
    reporter, ending = _Reporter(call, run, blobs), None

    async def perform() -> None:
        nonlocal ending
        performer = Performer(run, reporter.emit, reporter.messenger, steps=reporter)
        ending = await performer.perform(call.request)
        group.cancel_scope.cancel()

    # A cancelled call still reports what it spent. The group makes Temporal's cancellation one of
    # anyio's, which respects the shields around an executor's clean-up.
    with suppress(asyncio.CancelledError), reporter.scope:
        async with plain_task_group() as group:
            group.start_soon(perform, name="teamrunner call")
            group.start_soon(reporter.messenger.stand_by, name="teamrunner questions")
            await reporter.report_and_poll()
    # Nobody would hear what a thread that outlives the call reports.
    run.state.ended = ev.RunEnded("done", None)
    return reporter.output(ending)


class _Reporter(RunBlobs):
    """A call's journal. Events wait here until one must be durable, or else until the call ends.

    So a call that saves no step and asks nothing adds nothing to the history. News from the
    workflow brings the call's questions and the run's guidance in `state` up to date.
    """

    def __init__(self, call: CallInput, run: OpenRun, blobs: PayloadBlobs) -> None:
        super().__init__(blobs, activity.client())
        state, self._mask = run.state, run.mask
        self.messenger = _Messenger(state, self, call.other_tasks)
        # Cancelled to end the call, which the workflow starts again when it is time.
        self.scope = anyio.CancelScope()
        self._serial, self._id = call.serial, call.request.id
        self._state = state
        self._run = _workflow()
        self._sent = 0
        self._unsent: list[ev.Event] = []
        self._lock = anyio.Lock(fast_acquire=True)
        self._changed = Bell()
        # The questions that it waits for, each with how often its answer had been taken before.
        self._awaited: dict[str, int] = {}
        # How many tool calls of a session's last saved reply have no saved result.
        self._results_due: int | None = None
        self._has_fresh_news = False
        self._history: str | None = None
        # The step that the workflow had yet to take: when last seen, and after a session's step.
        self._pending: PendingWorkflowTaskInfo | None = None
        self._pending_at_step: PendingWorkflowTaskInfo | None = None
        state.answered.update(call.answered)
        state.guidance.clear()
        self._take(call.news)

    def emit(self, event: ev.Event, request: CallRequest | None) -> None:
        # What being stopped makes of a call is no part of it. It starts again from where it was.
        if self.scope.cancel_called and not isinstance(event, ev.UsageReported):
            return
        # The messenger takes its own end for the run's, but a run outlives any one worker.
        if isinstance(event, ev.RunStopping) and event.interrupted:
            return
        self._unsent.append(event)
        match event:
            case ev.StepSaved(step={"kind": "reply", "calls": calls}):
                self._results_due = len(calls)
            case ev.StepSaved(step={"kind": "result"}) if self._results_due:
                self._results_due -= 1
            case ev.QuestionAsked(question=question):
                earlier = self._state.questions.get(question.id)
                self._awaited[question.id] = earlier.taken if earlier else 0
            case ev.CallContinued():
                self._awaited.pop(event.question_id, None)
                self._changed.ring()
            case ev.CallWaiting():
                self._changed.ring()

    def output(self, ending: ev.Event | None) -> CallOutput:
        ending = None if self.scope.cancel_called else ending
        return CallOutput(start=self._sent, events=self._unsent, ending=ending)

    async def flush(self) -> None:
        await self.send(None)
        if self._results_due != 0:
            return
        # A session has ended a step. It must not get far ahead of the workflow, which has only
        # two seconds for all the signals that have piled up.
        earlier, pauses = self._pending_at_step, _pauses()
        await self._poll()
        with clock_stopped():
            while (now := self._pending) and (now.attempt > 1 or _is_same(now, earlier)):
                await anyio.sleep(next(pauses))
                await self._poll()
        self._pending_at_step = self._pending
        if self._history == "full" and self._results_due == 0 and not self._awaited:
            self.scope.cancel()
            await checkpoint()

    async def send(self, message: ev.QuestionAnswered | ev.GuidanceGiven | None) -> None:
        """Return once all events and the message are in the history, and the call may go on."""
        if isinstance(message, ev.QuestionAnswered):
            # An approver's words must not take the worker's secrets into the history.
            message = cast(ev.QuestionAnswered, without_secrets(message, self._mask))
        await self._report(message)
        if self.scope.cancel_called:
            await checkpoint()
            raise FatalError("the call has been stopped")

    async def catch_up(self) -> None:
        """Fetch the guidance, unless that has been done since this was last called."""
        if not self._has_fresh_news:
            # A session may have its answer in hand, which a stop must not take away.
            with anyio.CancelScope(shield=True):
                await self._poll()
        self._has_fresh_news = False

    async def report_and_poll(self) -> None:
        """Report what the call does not wait to have reported, and fetch the inbox's answers."""
        while not self.scope.cancel_called:
            if any(isinstance(event, ev.Asking) for event in self._unsent):
                await self._report(None)
                continue
            oldest = self._unsent[0] if self._unsent else None
            with anyio.move_on_after(_POLL_SECONDS) as pause:
                await self._changed.wait()
            if not pause.cancelled_caught:
                continue
            # A session's slow tool is shown while it runs, and is on record if its worker is lost.
            in_a_tool = self._results_due and oldest and self._unsent[:1] == [oldest]
            if in_a_tool and self._history is None:
                await self._report(None)
            elif self._awaited or self.messenger.listeners:
                await self._poll()

    async def _report(self, message: ev.QuestionAnswered | ev.GuidanceGiven | None) -> None:
        async with self._lock:
            if self.scope.cancel_called or not (self._unsent or message):
                return
            report = self._request_for_news()
            report.start, report.events, report.message = self._sent, self._unsent[:], message
            try:
                news = await retry_in_outage(lambda: self._deliver(report))
            except InboxError:
                raise
            except Exception as error:
                reason = f"cannot report to the workflow: {describe(error)}"
                self._unsent.append(ev.RunStopping("error", reason))
                self.scope.cancel()
                return
            self._sent += len(report.events)
            del self._unsent[: len(report.events)]
            if news:
                self._take(News.model_validate_json(news))

    async def _deliver(self, report: Report) -> Any:
        if report.message or any(isinstance(event, ev.Asking) for event in report.events):
            return await execute_update(self._run, messages.REPORT_UPDATE, report.model_dump_json())
        # A signal is durable with no worker's help, and any number may be in flight.
        report.sent = time.time()
        return await self._run.signal(messages.STEPS_SIGNAL, report.model_dump_json())

    async def _poll(self) -> None:
        """Fetch any news. With the server or the workflow out of reach, the call does without."""
        async with self._lock:
            with suppress(RPCError):
                described = await self._run.describe(rpc_timeout=_POLL_TIMEOUT)
                self._history = await described.memo_value(messages.HISTORY_MEMO, None)
                raw, self._has_fresh_news = described.raw_description, True
                is_pending = raw.HasField("pending_workflow_task")
                self._pending = raw.pending_workflow_task if is_pending else None
                if await described.memo_value(messages.NEWS_MEMO, 0) > self._news.seq:
                    text = self._request_for_news().model_dump_json()
                    news = await self._run.query(
                        messages.NEWS_QUERY, text, rpc_timeout=_POLL_TIMEOUT
                    )
                    self._take(News.model_validate_json(news))

    def _request_for_news(self) -> Report:
        read = len(self._state.guidance)
        standing = [each.question.id for each in self._state.asked_in[self._id] if each.stands]
        return Report(
            serial=self._serial, question_ids=[*self._awaited, *standing], guidance_read=read
        )

    def _take(self, news: News) -> None:
        state, self._news, self._has_fresh_news = self._state, news, True
        if news.guidance:
            state.guidance += news.guidance
            self.messenger.wake_listeners()
        for asked in news.questions:
            state.questions[id_ := asked.question.id] = asked
            if asked.taken > self._awaited.get(id_, asked.taken):
                del self._awaited[id_]
                self.messenger.wake(self._id)
        state.asked_in[self._id] = [q for q in state.questions.values() if q.call == self._id]
        # A call that has given up on its question meanwhile hears again after its next report.
        if news.leave and not any(isinstance(each, ev.CallContinued) for each in self._unsent):
            self.scope.cancel()


class _Messenger(RunMessenger):
    """Gets from the workflow what a run in one process finds in its state."""

    def __init__(self, state: RunState, reporter: _Reporter, others: dict[str, str]) -> None:
        super().__init__(state, reporter.emit, lambda: reporter.send(None), reporter.send)
        self._reporter, self._others = reporter, others
        # How many wait for guidance, as a team that is a member does.
        self.listeners = 0

    async def guidance(self, call: ActiveCall, start: int) -> tuple[list[ev.GuidanceGiven], int]:
        await self._loop.wait_for(self._reporter.catch_up)
        return await super().guidance(call, start)

    async def wait_for_guidance(self, start: int) -> None:
        self.listeners += 1
        try:
            await super().wait_for_guidance(start)
        finally:
            self.listeners -= 1

    def other_tasks(self, call: ActiveCall) -> list[TeamTask]:
        return [TeamTask(id_, description) for id_, description in self._others.items()]

    async def _record_note(self, call: ActiveCall, note: ev.GuidanceGiven) -> None:
        await self._reporter.send(note)


def ledger_for(serial: int, room: ev.BudgetLeft) -> Ledger:
    """Make a call's ledger, which spends only the credit that the workflow's ledger lends it."""
    run, numbers = _workflow(), count(1)

    async def borrow(used: Amount, need: Amount) -> Amount:
        asked = CreditRequest(serial=serial, number=next(numbers), used=used, need=need)
        pauses = _pauses()
        while True:
            if credit := await _ask_for_credit(run, asked):
                return credit
            # The server lets only ten updates wait at once, so calls do their waiting here.
            await anyio.sleep(next(pauses))

    return borrowing_ledger(Amount.up_to(room.tokens, room.cost_usd, room.calls), borrow)


async def _ask_for_credit(run: WorkflowHandle[Any, Any], asked: CreditRequest) -> Amount | None:
    try:
        credit = await execute_update(run, messages.CREDIT_UPDATE, asked.model_dump_json())
    except NotNow:
        return None
    except RPCError as error:
        if error.status in OUTAGE_CODES:
            return None
        raise FatalError(f"cannot draw on the run's budget: {error.message}") from None
    return Amount(*credit) if credit else None


def _pauses() -> Iterator[float]:
    return (min(_FIRST_PAUSE * tries, _LONGEST_PAUSE) for tries in count(1))


def _is_same(task: PendingWorkflowTaskInfo, other: PendingWorkflowTaskInfo | None) -> bool:
    return other is not None and task.original_scheduled_time == other.original_scheduled_time


def _workflow() -> WorkflowHandle[Any, Any]:
    info = activity.info()
    return activity.client().get_workflow_handle(
        info.workflow_id or "", run_id=info.workflow_run_id
    )
