"""The workflow: it starts an activity for each call that the scheduler asks for.

A run that waits for a person stops, as it does on a store. Its workflow continues as new with the
run as its input, and stays open for the inbox. Clients read that input with no worker, and there
is no history of calls for a later version to replay.

Only plain asyncio may be used here: anyio cancels in an order that a replay does not repeat.
"""

import asyncio
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import astuple, dataclass, field
from datetime import timedelta
from itertools import count, islice
from typing import cast

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from teamrunner.calls.log import RunLog
from teamrunner.calls.questions import other_tasks
from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.budget import NOTHING, Amount, Budget, Ledger
from teamrunner.core.errors import InboxError, describe
from teamrunner.core.forecast import kept_from
from teamrunner.core.inbox import (
    Message,
    apply_unread,
    cancel_message,
    check_before_sending,
    check_message,
)
from teamrunner.core.scheduler import Scheduler, Step
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.integrations.temporal import messages
from teamrunner.integrations.temporal.messages import (
    BoardOutput,
    CallInput,
    CallOutput,
    CreditRequest,
    News,
    OpenOutput,
    QuestionsOutput,
    Refusal,
    Report,
    RunInput,
    RunOutput,
    lines_of,
    pages_of,
)

# A call keeps its own time-out, whose clock can stop. Temporal only has to notice a dead worker.
_NO_LIMIT = timedelta(days=3_650)
# A call that takes its worker down with it must not take them all.
_MAX_LOSSES = 5
# The server allows a history 2,000 updates, and the calls in flight need some more to end.
_MAX_UPDATES = 500
# Past either, sessions end at their next step, whatever else is in flight. 10,000 signals fit.
_FULL_UPDATES, _FULL_EVENTS = 800, 7_000
# How long a run that is over stays open for a message. Only while it is open can Temporal keep
# two clients from each starting it with their own.
_INBOX_SECONDS = 60
_EVENT_CHARS_IN_A_QUERY = 300_000
# More than a worker is shown of another task.
_DESCRIPTION_CHARS = 100
# Their payloads are stored one by one, and the server gives a step of the workflow ten seconds.
_MAX_STARTS_IN_A_STEP = 16


# The core is pure, so the sandbox would add nothing but the time to import it for every run.
@workflow.defn(name=messages.WORKFLOW, sandboxed=False)
class RunWorkflow:
    """Opens or takes over a run, and drives it until it ends or its history is long."""

    @workflow.init
    def __init__(self, text: str, *pages: str) -> None:
        self._input = RunInput.model_validate_json(text)
        # All the run's events, as JSON.
        self._lines = lines_of(pages)
        self._driver: _Driver | None = None
        # While the run is stopped: its state, as it will be with what is unread.
        self._stopped: RunState | None = None
        self._stops: deque[ev.RunStopping] = deque()
        self._cancelled = False

    @workflow.run
    async def run(self, text: str, *pages: str) -> str:
        while True:
            # Even a cancelled run must end in good order, and give back its work.
            running = asyncio.create_task(self._run())
            while not running.done():
                try:
                    await asyncio.shield(running)
                except asyncio.CancelledError:
                    self._cancelled = True
                    self._stops.append(cancel_message())
            if output := running.result():
                return output.model_dump_json()
            # A new history would not hear of the cancel.
            if not self._cancelled:
                memo = {**workflow.memo(), messages.HISTORY_MEMO: None}
                memo[messages.STOPPED_MEMO] = "waiting" if self._input.stopped else None
                workflow.continue_as_new(
                    args=[self._input.model_dump_json(), *pages_of(self._lines)], memo=memo
                )

    async def _run(self) -> RunOutput | None:
        """Return the workflow's result, unless it is to continue as new."""
        pages, self._driver = pages_of(self._lines), None
        if self._input.stopped and not await self._keep_inbox(pages):
            return self._output()
        run, state, opened = self._input, await _fold(pages), None
        if state and not (state.can_resume or run.message):
            return self._output()
        if run.heartbeat_timeout is None:
            opened = await _open(run, pages)
            if opened.refusal:
                return self._output(opened.refusal)
            run.tasks, run.heartbeat_timeout = None, opened.heartbeat_timeout
            if started := opened.started:
                state = RunState(started, deepcopy(started.tasks))
        assert state is not None
        budget = opened.budget if opened else state.budget
        self._driver = _Driver(run, state, budget, self._lines, self._stops)
        await self._driver.drive(opened)
        if state.ended and state.ended.stop_reason != "waiting":
            return self._output()
        if state.ended:
            run.stopped, run.budget, run.heartbeat_timeout, run.losses = True, None, None, {}
            run.output_schema = state.started.output_schema
        return None

    def _output(self, refusal: Refusal | None = None) -> RunOutput:
        run, pages = self._input, pages_of(self._lines)
        return RunOutput(pages=pages, refusal=refusal, options=run.options, unread=run.unread)

    async def _keep_inbox(self, pages: Sequence[str]) -> bool:
        """Take messages for a stopped run. Return whether it is to be resumed."""
        state = await _fold(pages)
        assert state is not None
        apply_unread(state, self._input.unread)
        self._stopped, waits = state, _waits(state)
        _mark_step()
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: self._cancelled or not self._input.stopped,
                timeout=None if waits else _INBOX_SECONDS,
            )
        if waits and self._cancelled:
            self._input.unread.append(cancel_message())
            self._wake()
        self._stopped = None
        return not self._input.stopped

    def _wake(self) -> None:
        self._input.stopped = False
        workflow.upsert_memo({messages.STOPPED_MEMO: None})

    @property
    def _state(self) -> RunState | None:
        return self._driver.state if self._driver else self._stopped

    # For clients. The first two queries give nothing while the run is being opened.

    @workflow.query(name=messages.BOARD_QUERY)
    def board(self) -> bytes:
        if self._state is None:
            return b""
        return BoardOutput(tasks=list(self._state.board.tasks.values())).model_dump_json().encode()

    @workflow.query(name=messages.QUESTIONS_QUERY)
    def questions(self) -> bytes:
        if self._state is None:
            return b""
        return QuestionsOutput(questions=self._state.open_questions()).model_dump_json().encode()

    @workflow.query(name=messages.EVENTS_QUERY)
    def events(self, after: int) -> bytes:
        """Give a page of the next events, or nothing if there are none."""
        lines, size = [], 0
        for line in islice(self._lines, messages.place_after(self._lines, after), None):
            lines.append(line)
            if (size := size + len(line)) > _EVENT_CHARS_IN_A_QUERY:
                break
        return "\n".join(lines).encode()

    @workflow.update(name=messages.INBOX_UPDATE)
    def inbox(self, text: str) -> None:
        """Take an answer or guidance, as its event's JSON."""
        message = cast(Message, ev.parse_event(text))
        if self._driver:
            self._driver.receive(message)
        elif self._stopped:
            self._input.unread.append(message)
            apply_unread(self._stopped, [message])
            if _waits(self._stopped) and isinstance(message, ev.QuestionAnswered):
                self._wake()

    # An update that a validator refuses leaves nothing in the history.
    @inbox.validator
    def _check_message(self, text: str) -> None:
        message = ev.parse_event(text)
        assert isinstance(message, ev.QuestionAnswered | ev.GuidanceGiven)
        if self._state:
            with _as_refusal():
                check_before_sending(self._state, message)
        if not (self._driver.is_ready_for(message) if self._driver else self._stopped):
            raise ApplicationError("the run is starting or stopping", type=messages.NOT_NOW)

    @workflow.update(name=messages.RESUME_UPDATE)
    def resume(self, text: str) -> None:
        """Resume a stopped run with this input."""
        unread, self._input = self._input.unread, RunInput.model_validate_json(text)
        self._input.unread = unread
        self._wake()

    @resume.validator
    def _check_stopped(self, text: str) -> None:
        RunInput.model_validate_json(text)
        if not (self._stopped and self._input.stopped):
            raise ApplicationError("the run is not stopped", type=messages.NOT_NOW)

    # For calls

    @workflow.update(name=messages.CREDIT_UPDATE)
    def credit(self, text: str) -> list[float] | None:
        """Give a call's whole credit from now on, or `None` if it is to ask again later."""
        assert self._driver is not None
        credit = self._driver.lend(CreditRequest.model_validate_json(text))
        return list(astuple(credit)) if credit else None

    @credit.validator
    def _check_room(self, text: str) -> None:
        asked = CreditRequest.model_validate_json(text)
        if self._driver is None or self._driver.still_waits(asked):
            raise ApplicationError("the budget has no room yet", type=messages.NOT_NOW)

    @workflow.signal(name=messages.STEPS_SIGNAL)
    def steps(self, text: str) -> None:
        """Record what has happened in a call that needs no reply."""
        if self._driver:
            self._driver.take(Report.model_validate_json(text))

    @workflow.update(name=messages.REPORT_UPDATE)
    def report(self, text: str) -> str:
        """Record what has happened in a call, and give it its news."""
        report = Report.model_validate_json(text)
        if self._driver:
            self._driver.updates += 1
            self._driver.take(report)
        return self._news(report)

    @report.validator
    def _check_report(self, text: str) -> None:
        if (message := Report.model_validate_json(text).message) and self._driver:
            with _as_refusal():
                check_message(self._driver.state, message)

    @workflow.query(name=messages.NEWS_QUERY)
    def news(self, text: str) -> bytes:
        return self._news(Report.model_validate_json(text)).encode()

    def _news(self, report: Report) -> str:
        return (self._driver.news(report) if self._driver else News(leave=True)).model_dump_json()


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except InboxError as error:
        raise ApplicationError(str(error), type=InboxError.__name__) from None


def _waits(state: RunState) -> bool:
    return state.ended is not None and state.ended.stop_reason == "waiting"


async def _fold(pages: Sequence[str]) -> RunState | None:
    state = messages.state_of(pages[:1])
    for page in pages[1:]:
        assert state is not None
        # Temporal takes a workflow that computes for two seconds on end to be stuck.
        await _next_step()
        for line in lines_of([page]):
            state.apply(ev.parse_event(line))
    return state


async def _open(run: RunInput, pages: Sequence[str]) -> OpenOutput:
    try:
        opened = await workflow.execute_activity(
            messages.OPEN_ACTIVITY,
            args=[run.model_dump_json(), *pages],
            activity_id="open",
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=messages.HEARTBEAT_TIMEOUT),
            retry_policy=RetryPolicy(maximum_attempts=3),
        )
    except ActivityError as error:
        message = f"no worker could open the run: {describe(error.cause or error)}"
        return OpenOutput(refusal=Refusal(message=message))
    return OpenOutput.model_validate_json(opened)


def _mark_step() -> None:
    """Give this step a command, which changes nothing.

    A worker that replays a step with none joins it to the next, and so hears that one's update too
    early: a validator would see the run as it was before, however often it is asked.
    """
    workflow.upsert_memo({messages.HISTORY_MEMO: workflow.memo_value(messages.HISTORY_MEMO, None)})


async def _next_step() -> None:
    await workflow.sleep(0.001)


@dataclass(slots=True)
class _Call:
    """A call in flight.

    Attributes:
        credit_number: That of its latest request for credit.
        heard: How many of its events have been recorded.
        spent: What it has reported. Until it ends, the ledger holds its credit in place of that.
    """

    request: CallRequest
    activity: "workflow.ActivityHandle[str]"
    credit_number: int = 0
    heard: int = 0
    spent: list[ev.UsageReported] = field(default_factory=list)


class _Driver:
    """Steps the scheduler and keeps the ledger, for the length of one history."""

    def __init__(
        self,
        run: RunInput,
        state: RunState,
        budget: Budget | None,
        lines: list[str],
        stops: deque[ev.RunStopping],
    ) -> None:
        self.state = state
        self._lines = lines
        self._run = run
        self._stops = stops
        self._scheduler = Scheduler(state)
        self._ledger = Ledger(Amount.allowed_by(budget), state.spent) if budget else None
        self._log = RunLog(run.run_id)
        # A call is due, then in flight under a serial number, and then finished.
        self._due: deque[CallRequest] = deque()
        self._calls: dict[int, _Call] = {}
        self._finished: deque[int] = deque()
        self._serials = count(1)
        self.updates = 0
        self._history: str | None = None
        self._warnings: set[str] = set()

    async def drive(self, opened: OpenOutput | None) -> None:
        """Take the run to its end or, once the history is long, to where no call is in flight."""
        scheduler = self._scheduler
        self._obey(self._first_step(opened))
        self._set_deadline()
        while True:
            while self._stops:
                self._step(self._stops.popleft())
            any_finished = bool(self._finished)
            while self._finished:
                self._finish(self._finished.popleft())
            if any_finished and scheduler.in_flight and not self._due:
                _mark_step()
            for _ in range(min(len(self._due), _MAX_STARTS_IN_A_STEP)):
                self._start(self._due.popleft())
            if scheduler.paused:
                self._pause_if_long()
            if self._due:
                await _next_step()
            elif scheduler.in_flight:
                await workflow.wait_condition(
                    lambda: bool(self._stops or self._finished or self._due)
                )
            elif scheduler.idle:
                self._step(ev.RunStopping("waiting", None))
            else:
                break
            self._pause_if_long()
        if scheduler.outcome:
            self._obey(scheduler.end((), workflow.time()))

    def _pause_if_long(self) -> None:
        info, calls = workflow.info(), self._calls.values()
        if not (info.is_continue_as_new_suggested() or self.updates >= _MAX_UPDATES):
            return
        # A new history cannot hear from this one's activities, so they must all end first.
        self._scheduler.paused = True
        full = self.updates >= _FULL_UPDATES or info.get_current_history_length() >= _FULL_EVENTS
        # Until then, sessions may as well work on while it waits for a call that saves no steps.
        saving = [call.request.id in self.state.steps for call in calls]
        history = "full" if full or all(saving) else "long"
        if any(saving) and self._history not in (history, "full"):
            self._history = history
            workflow.upsert_memo({messages.HISTORY_MEMO: history})

    def _first_step(self, opened: OpenOutput | None) -> Step:
        run, now = self._run, workflow.time()
        if opened is None:
            return self._scheduler.unpause(now)
        remarks: list[ev.Remark] = [*opened.notices, *filter(None, [self._room()])]
        if opened.started:
            return self._scheduler.start(remarks, now)
        unread, message, run.unread, run.message = run.unread, run.message, [], None
        return self._scheduler.resume(
            opened.members, opened.budget, remarks, now, unread, message, opened.revision
        )

    def _set_deadline(self) -> None:
        if self.state.budget and (limit := self.state.budget.max_seconds):
            seconds = min(limit - self.state.running_seconds, _NO_LIMIT.total_seconds())
            stop = ev.RunStopping("timeout", None)
            if seconds > 0:
                asyncio.get_running_loop().call_later(seconds, self._stops.append, stop)
            else:
                self._stops.append(stop)

    def _step(
        self, event: ev.Event, request: CallRequest | None = None, sent: float | None = None
    ) -> None:
        was_stopping, now = self.state.stopping, workflow.time()
        # A signal's step has no command, so a replay may join it to the next, with its time.
        now = min(max(sent, self.state.time or 0), now) if sent else now
        self._obey(self._scheduler.step(event, now, request))
        if self.state.stopping and not was_stopping:
            for call in self._calls.values():
                call.activity.cancel()

    def _obey(self, step: Step) -> None:
        events, calls = step
        self._lines.extend(event.to_json() for event in events)
        if not workflow.unsafe.is_replaying():
            self._log.write(events)
        self._due += calls
        if self._calls and any(isinstance(e, ev.GuidanceGiven | ev.CallContinued) for e in events):
            workflow.upsert_memo({messages.NEWS_MEMO: self.state.seq})

    # Calls

    def _start(self, request: CallRequest) -> None:
        state, serial = self.state, next(self._serials)
        if state.stopping:
            self._step(requests.interrupted(request), request)
            return
        others = other_tasks(state, request.task_id) if request.purpose is Purpose.WORK else ()
        call = CallInput(
            serial=serial,
            request=request,
            run_id=self._run.run_id,
            config=state.config,
            verification=state.started.verification,
            output_schema=state.started.output_schema,
            room=self._room(),
            began=state.started.time,
            was_interrupted=request.id in state.interrupted_calls,
            options=self._run.options,
            answered=sorted(state.answered),
            attachments=state.started.attachments,
            other_tasks={task.id: task.description[:_DESCRIPTION_CHARS] for task in others},
            news=News(
                seq=state.seq, questions=state.asked_in.get(request.id, []), guidance=state.guidance
            ),
        )
        activity = workflow.start_activity(
            messages.CALL_ACTIVITY,
            args=[call.model_dump_json(), *(() if request.task else pages_of(self._lines))],
            # A replay compares ids, so one that would give an answer to another call fails instead.
            activity_id=f"{request.id} by {request.member.id[:40]}",
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=self._run.heartbeat_timeout or 0),
            # The server's own retry would spend the same credit again, so the core repeats calls.
            retry_policy=RetryPolicy(maximum_attempts=1),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        self._calls[serial] = _Call(request, activity)
        activity.add_done_callback(lambda _: self._finished.append(serial))

    def _finish(self, serial: int) -> None:
        call, ledger = self._calls.pop(serial), self._ledger
        credit = ledger.release(serial) if ledger else NOTHING
        try:
            output = CallOutput.model_validate_json(call.activity.result())
        except asyncio.CancelledError:
            output = CallOutput()
        except ActivityError as error:
            for each in call.spent:
                credit = (credit - Amount.of(each.usage)) | NOTHING
            lost = self._after_loss(call.request, credit, error)
            output = CallOutput(start=call.heard, events=lost)
        # A call that has ended must not be handed an approval, which would be used up.
        last = output.events[call.heard - output.start :]
        self._hear(call, [event for event in last if not isinstance(event, ev.Asking)])
        if ledger:
            for each in call.spent:
                ledger.settle(each.usage, each.forfeited)
        if room := self._room():
            self._step(room)
        self._step(output.ending or requests.interrupted(call.request), call.request)

    def _hear(self, call: _Call, events: Sequence[ev.Event], sent: float | None = None) -> None:
        for event in events:
            call.heard += 1
            if isinstance(event, ev.Notice):
                # Each call would repeat a warning about its member.
                if event.message in self._warnings:
                    continue
                self._warnings.add(event.message)
            elif isinstance(event, ev.UsageReported):
                call.spent.append(event)
            self._step(event, call.request, sent)

    def _after_loss(
        self, request: CallRequest, credit: Amount, error: ActivityError
    ) -> list[ev.Event]:
        """Say what a call that gave no output has cost. It is repeated unless the run stops."""
        cause, losses = error.cause, self._run.losses
        call = f"the {request.purpose.value} call"
        call += f" for {quote(request.task_id)}" if request.task_id else ""
        if not error.started_event_id:
            return []
        if isinstance(cause, ApplicationError) and _is_unknown_activity(cause):
            message = f"the worker that got {call} has another teamrunner; upgrade all workers"
            return [ev.RunStopping("error", message)]
        cost = _forfeit(credit)
        if isinstance(cause, ApplicationError) and cause.type != "WorkerShutdown":
            return [cost, ev.RunStopping("error", f"a worker failed {call}: {describe(cause)}")]
        if not isinstance(cause, ActivityTimeout):
            return [cost]
        losses[request.id] = losses.get(request.id, 0) + 1
        if losses[request.id] < _MAX_LOSSES:
            return [cost, ev.Notice(f"the worker that had {call} went silent; it is made again")]
        return [cost, ev.RunStopping("error", f"{_MAX_LOSSES} workers went silent during {call}")]

    # Reports and the inbox

    def take(self, report: Report) -> None:
        if (call := self._calls.get(report.serial)) is None:
            return
        # It sends again what it has had no reply to.
        self._hear(call, report.events[call.heard - report.start :], report.sent)
        if isinstance(message := report.message, ev.GuidanceGiven):
            self._step(message, call.request)
        elif message and self.is_ready_for(message):
            self._obey(self._scheduler.receive(message, workflow.time()))
        self._pause_if_long()

    def news(self, report: Report) -> News:
        state = self.state
        if (call := self._calls.get(report.serial)) is None:
            return News(leave=True)
        return News(
            seq=state.seq,
            questions=[
                state.questions[id_] for id_ in report.question_ids if id_ in state.questions
            ],
            guidance=state.guidance[report.guidance_read :],
            leave=self._is_leaving(call.request.task_id),
        )

    def _is_leaving(self, task_id: str | None) -> bool:
        """Say whether a call is in flight that only waits for the inbox, and so is to end."""
        waits = call.waits if (call := self.state.calls.get(task_id)) else None
        if waits is None or waits.attended:
            return False
        return all(self.state.questions[id_].answer is None for id_ in waits.question_ids)

    def is_ready_for(self, message: Message) -> bool:
        if self.state.stopping or self._scheduler.outcome:
            return False
        # An approval that was handed to a call as it leaves would be used up.
        if isinstance(message, ev.QuestionAnswered):
            return not self._is_leaving(self.state.questions[message.question_id].task_id)
        return True

    def receive(self, message: Message) -> None:
        self.updates += 1
        self._obey(self._scheduler.receive(message, workflow.time()))

    # The budget. A call gets no credit until it asks, or others would wait for one with no worker.

    def lend(self, asked: CreditRequest) -> Amount | None:
        self.updates += 1
        call = self._calls.get(asked.serial)
        # Its worker was taken for dead, or a later request has overtaken this one.
        if not (call and self._ledger) or asked.number < call.credit_number:
            return asked.used
        call.credit_number, kept = asked.number, kept_from(self.state, call.request)
        return self._ledger.lend(asked.serial, asked.used, asked.need, kept, len(self._calls))

    def still_waits(self, asked: CreditRequest) -> bool:
        if not ((call := self._calls.get(asked.serial)) and self._ledger):
            return False
        kept = kept_from(self.state, call.request)
        return self._ledger.still_waits(asked.serial, asked.used, asked.need, kept)

    def _room(self) -> ev.BudgetLeft | None:
        return ev.BudgetLeft(*self._ledger.room.limits()) if self._ledger else None


def _is_unknown_activity(error: ApplicationError) -> bool:
    return error.type == "NotFoundError" and messages.CALL_ACTIVITY in error.message


def _forfeit(credit: Amount) -> ev.UsageReported:
    """Count a lost call as one call of unknown cost that spent its whole credit."""
    more_calls = max(math.floor(credit.calls) - 1, 0)
    forfeited = Usage(math.ceil(credit.tokens), calls=more_calls, cost_usd=credit.usd)
    return ev.UsageReported(Usage(calls=1, cost_usd=None), forfeited if credit != NOTHING else None)
