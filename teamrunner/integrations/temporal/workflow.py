"""The workflow: it starts an activity for each call that the scheduler asks for.

Only plain asyncio may be used here: anyio cancels in an order that a replay does not repeat.
"""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import astuple, dataclass
from datetime import timedelta
from itertools import count

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from teamrunner.calls.log import RunLog
from teamrunner.core import events as ev
from teamrunner.core import requests
from teamrunner.core.budget import NOTHING, Amount, Budget, Ledger
from teamrunner.core.errors import describe
from teamrunner.core.forecast import kept_from
from teamrunner.core.scheduler import Scheduler, Step
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.integrations.temporal import messages
from teamrunner.integrations.temporal.messages import (
    BoardOutput,
    CallInput,
    CallOutput,
    CreditRequest,
    OpenOutput,
    Refusal,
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
# Their payloads are stored one by one, and the server gives a step of the workflow ten seconds.
_MAX_STARTS_IN_A_STEP = 16


# The core is pure, so the sandbox would add nothing but the time to import it for every run.
@workflow.defn(name=messages.WORKFLOW, sandboxed=False)
class RunWorkflow:
    """Opens or takes over a run, and drives it until it ends or its history is long."""

    def __init__(self) -> None:
        self._driver: _Driver | None = None
        self._stops: deque[ev.RunStopping] = deque()

    @workflow.run
    async def run(self, text: str, *pages: str) -> str:
        # Even a cancelled run must end in good order, and give back its work.
        running = asyncio.create_task(self._run(RunInput.model_validate_json(text), pages))
        while not running.done():
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:
                self._stops.append(ev.RunStopping("cancelled", None))
        if isinstance(output := running.result(), list):
            workflow.continue_as_new(args=output)
        return output.model_dump_json()

    @workflow.query(name=messages.BOARD_QUERY)
    def board(self) -> bytes:
        """Give the tasks as JSON, or nothing while the run is being opened."""
        if self._driver is None:
            return b""
        tasks = list(self._driver.state.board.tasks.values())
        return BoardOutput(tasks=tasks).model_dump_json().encode()

    @workflow.update(name=messages.CREDIT_UPDATE)
    def credit(self, text: str) -> list[float] | None:
        """Give a call's whole credit from now on, or `None` if it is to ask again later."""
        assert self._driver is not None
        credit = self._driver.lend(CreditRequest.model_validate_json(text))
        return list(astuple(credit)) if credit else None

    @credit.validator
    def _refuse_while_waiting(self, text: str) -> None:
        # An update that is refused here leaves nothing in the history.
        asked = CreditRequest.model_validate_json(text)
        if self._driver is None or (not asked.recorded and self._driver.still_waits(asked)):
            raise ApplicationError("the budget has no room yet")

    async def _run(self, run: RunInput, pages: Sequence[str]) -> RunOutput | list[str]:
        """Return the workflow's result, or else the arguments to continue as new with."""
        state, opened = await _fold(pages), None
        if run.heartbeat_timeout is None:
            opened = await _open(run, pages)
            if opened.refusal:
                return RunOutput(pages=list(pages), refusal=opened.refusal)
            run.tasks, run.heartbeat_timeout = None, opened.heartbeat_timeout
            if started := opened.started:
                state = RunState(started, deepcopy(started.tasks))
        assert state is not None
        budget = opened.budget if opened else state.budget
        self._driver = driver = _Driver(run, state, budget, lines_of(pages), self._stops)
        await driver.drive(opened)
        if state.ended:
            return RunOutput(pages=pages_of(driver.lines))
        return [run.model_dump_json(), *pages_of(driver.lines)]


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


async def _next_step() -> None:
    await workflow.sleep(0.001)


@dataclass(slots=True)
class _Call:
    """A call in flight. `credit_number` is that of its latest request for credit."""

    request: CallRequest
    activity: "workflow.ActivityHandle[str]"
    credit_number: int = 0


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
        # All the run's events, as JSON.
        self.lines = lines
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
        self._updates = 0
        self._warnings: set[str] = set()

    async def drive(self, opened: OpenOutput | None) -> None:
        """Take the run to its end or, once the history is long, to where no call is in flight."""
        scheduler = self._scheduler
        self._obey(self._first_step(opened))
        self._set_deadline()
        while True:
            while self._stops:
                self._step(self._stops.popleft())
            while self._finished:
                self._finish(self._finished.popleft())
            for _ in range(min(len(self._due), _MAX_STARTS_IN_A_STEP)):
                self._start(self._due.popleft())
            if self._due:
                await _next_step()
            elif scheduler.in_flight:
                await workflow.wait_condition(lambda: bool(self._stops or self._finished))
            else:
                break
            # A new history cannot hear from this one's activities, so they must all end first.
            if workflow.info().is_continue_as_new_suggested() or self._updates >= _MAX_UPDATES:
                scheduler.paused = True
        if scheduler.outcome:
            self._obey(scheduler.end((), workflow.time()))

    def _first_step(self, opened: OpenOutput | None) -> Step:
        if opened is None:
            return self._scheduler.unpause(workflow.time())
        remarks: list[ev.Remark] = [*opened.notices, *filter(None, [self._room()])]
        if opened.started:
            return self._scheduler.start(remarks, workflow.time())
        return self._scheduler.resume(opened.members, opened.budget, remarks, workflow.time())

    def _set_deadline(self) -> None:
        if self.state.budget and (limit := self.state.budget.max_seconds):
            seconds = min(limit - self.state.running_seconds, _NO_LIMIT.total_seconds())
            stop = ev.RunStopping("timeout", None)
            if seconds > 0:
                asyncio.get_running_loop().call_later(seconds, self._stops.append, stop)
            else:
                self._stops.append(stop)

    def _step(self, event: ev.Event, request: CallRequest | None = None) -> None:
        was_stopping = self.state.stopping
        self._obey(self._scheduler.step(event, workflow.time(), request))
        if self.state.stopping and not was_stopping:
            for call in self._calls.values():
                call.activity.cancel()

    def _obey(self, step: Step) -> None:
        events, calls = step
        self.lines += (event.to_json() for event in events)
        if not workflow.unsafe.is_replaying():
            self._log.write(events)
        self._due += calls

    # Calls

    def _start(self, request: CallRequest) -> None:
        state, serial = self.state, next(self._serials)
        if state.stopping:
            self._step(requests.interrupted(request), request)
            return
        call = CallInput(
            serial=serial,
            request=request,
            run_id=self._run.run_id,
            config=state.config,
            verification=state.started.verification,
            output_schema=state.started.output_schema,
            room=self._room(),
        )
        activity = workflow.start_activity(
            messages.CALL_ACTIVITY,
            args=[call.model_dump_json(), *(() if request.task else pages_of(self.lines))],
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
            output = CallOutput(events=self._after_loss(call.request, credit, error))
        for event in output.events:
            if isinstance(event, ev.Notice):
                # Each call would repeat a warning about its member.
                if event.message in self._warnings:
                    continue
                self._warnings.add(event.message)
            elif ledger and isinstance(event, ev.UsageReported):
                ledger.settle(event.usage, event.forfeited)
            self._step(event, call.request)
        if room := self._room():
            self._step(room)
        self._step(output.ending or requests.interrupted(call.request), call.request)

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

    # The budget. A call gets no credit until it asks, or others would wait for one with no worker.

    def lend(self, asked: CreditRequest) -> Amount | None:
        self._updates += 1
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
