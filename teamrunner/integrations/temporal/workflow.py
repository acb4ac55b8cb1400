"""Carries out the scheduler's commands as a Temporal workflow. It decides nothing.

Only plain asyncio may be used here: anyio cancels in an order that a replay does not repeat.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import astuple
from datetime import timedelta
from functools import partial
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
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.state import RunState
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.integrations.temporal import messages
from teamrunner.integrations.temporal.messages import (
    Draw,
    Job,
    Opened,
    Order,
    Outcome,
    Refusal,
    Report,
    Tasks,
    chapters_of,
    lines_of,
)

# A call keeps its own time-out, whose clock can stop. Temporal only has to notice a dead worker.
_NO_LIMIT = timedelta(days=3_650)
# A call that takes its worker down with it must not go on to take them all.
_MAX_LOSSES = 5
# The server allows a history 2,000 updates, and the calls in flight go on drawing to their end.
_MAX_DRAWS = 500
# Their payloads are stored one by one, and the server gives a step of the workflow ten seconds.
_MAX_STARTS_IN_A_STEP = 16


# The core is pure, so the sandbox would add nothing but the time to import it for every run.
@workflow.defn(name=messages.WORKFLOW, sandboxed=False)
class RunWorkflow:
    """Opens or takes over a run, and drives it until it ends or its history is long."""

    def __init__(self) -> None:
        self._scheduler: Scheduler | None = None
        self._lines: list[str] = []
        self._inbox: deque[Callable[[], None]] = deque()
        self._stops: list[ev.RunStopping] = []
        self._due: list[CallRequest] = []
        self._running: dict[str, workflow.ActivityHandle[str]] = {}
        self._ids = count(1)
        self._ledger: Ledger | None = None
        # The calls in flight, each with the number of its latest request for credit.
        self._borrowers: dict[str, tuple[CallRequest, int]] = {}
        self._draws = 0
        self._warned: set[str] = set()

    @workflow.run
    async def run(self, order: str, *chapters: str) -> str:
        self._order = Order.model_validate_json(order)
        self._lost = Counter(self._order.lost)
        self._log = RunLog(self._order.run_id)
        # Even a cancelled run must end in good order, and give back its work.
        living = asyncio.create_task(self._live(chapters))
        while not living.done():
            try:
                await asyncio.shield(living)
            except asyncio.CancelledError:
                self._stops.append(ev.RunStopping("cancelled", None))
        refusal, so_far = living.result(), chapters_of(self._lines)
        if not (refusal or self._state.ended):
            self._order.tasks, self._order.lost = None, dict(self._lost)
            workflow.continue_as_new(args=[self._order.model_dump_json(), *so_far])
        return Outcome(chapters=so_far, refusal=refusal).model_dump_json()

    @workflow.query(name=messages.BOARD)
    def board(self) -> bytes:
        """Give the tasks as JSON, or nothing while the run is being opened."""
        if self._scheduler is None:
            return b""
        return Tasks(tasks=list(self._state.board.tasks.values())).model_dump_json().encode()

    @workflow.update(name=messages.DRAW)
    def draw(self, draw: str) -> list[float] | None:
        assert self._ledger is not None
        self._draws += 1
        asked = Draw.model_validate_json(draw)
        id_ = asked.activity_id
        # Its worker was taken for dead, or a later request has overtaken this one.
        if id_ not in self._borrowers or asked.number < self._borrowers[id_][1]:
            return list(astuple(asked.used))
        self._borrowers[id_] = (self._borrowers[id_][0], asked.number)
        kept, borrowers = self._kept(id_), len(self._borrowers)
        credit = self._ledger.lend(id_, asked.used, asked.need, kept, borrowers)
        return list(astuple(credit)) if credit else None

    @draw.validator
    def _refuse_if_waiting(self, draw: str) -> None:
        # An update that is refused here leaves nothing in the history.
        asked = Draw.model_validate_json(draw)
        id_ = asked.activity_id
        if self._ledger is None or (
            not asked.insists
            and id_ in self._borrowers
            and self._ledger.still_waits(id_, asked.used, asked.need, self._kept(id_))
        ):
            raise ApplicationError("the budget has no room yet")

    def _kept(self, activity_id: str) -> Amount:
        return kept_from(self._state, self._borrowers[activity_id][0])

    @property
    def _state(self) -> RunState:
        assert self._scheduler is not None
        return self._scheduler.state

    async def _live(self, chapters: Sequence[str]) -> Refusal | None:
        state = await self._fold(chapters)
        if self._order.heartbeat_timeout is None:
            opened = await self._open(chapters)
            if opened.refusal:
                return opened.refusal
            self._order.heartbeat_timeout = opened.heartbeat_timeout
            self._begin(state, opened)
        else:
            assert state is not None
            self._scheduler = Scheduler(state)
            self._ledger = _ledger_of(state, state.budget)
            self._obey(self._scheduler.unpause(workflow.time()))
        await self._drive()
        return None

    async def _fold(self, chapters: Sequence[str]) -> RunState | None:
        state = None
        for chapter in chapters:
            self._lines += (lines := lines_of(chapter))
            if state is None:
                state = RunState.fold(map(ev.parse_event, lines))
                continue
            # Temporal takes a workflow that computes for two seconds on end to be stuck.
            await workflow.sleep(0.001)
            for line in lines:
                state.apply(ev.parse_event(line))
        return state

    async def _open(self, chapters: Sequence[str]) -> Opened:
        try:
            opened = await workflow.execute_activity(
                messages.OPEN,
                args=[self._order.model_dump_json(), *chapters],
                activity_id="open",
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=timedelta(seconds=messages.HEARTBEAT_TIMEOUT),
                retry_policy=RetryPolicy(maximum_attempts=3),
            )
        except ActivityError as error:
            message = f"no worker could open the run: {describe(error.cause or error)}"
            return Opened(refusal=Refusal(message=message))
        return Opened.model_validate_json(opened)

    def _begin(self, stored: RunState | None, opened: Opened) -> None:
        started = opened.started
        state = RunState(started, deepcopy(started.tasks)) if started else stored
        assert state is not None
        self._scheduler = scheduler = Scheduler(state)
        self._ledger = _ledger_of(state, opened.budget)
        remarks = [*opened.notices, *self._room()]
        if stored:
            self._obey(scheduler.resume(opened.members, opened.budget, remarks, workflow.time()))
        else:
            self._obey(scheduler.start(remarks, workflow.time()))

    async def _drive(self) -> None:
        state, scheduler = self._state, self._scheduler
        assert scheduler is not None
        if state.budget and (limit := state.budget.max_seconds):
            seconds = min(limit - state.running_seconds, _NO_LIMIT.total_seconds())
            if seconds > 0:
                asyncio.get_running_loop().call_later(
                    seconds, self._stops.append, ev.RunStopping("timeout", None)
                )
            else:
                self._stops.append(ev.RunStopping("timeout", None))
        while True:
            while self._stops:
                self._step(self._stops.pop(0))
            while self._inbox:
                self._inbox.popleft()()
            starts = 0
            while self._due and (starts < _MAX_STARTS_IN_A_STEP or not workflow.patched("batches")):
                self._start(self._due.pop(0))
                starts += 1
            if self._due:
                await workflow.sleep(0.001)
            elif scheduler.in_flight:
                await workflow.wait_condition(lambda: bool(self._stops or self._inbox))
            else:
                if scheduler.outcome:
                    self._obey(scheduler.end([], workflow.time()))
                return
            # A new history cannot hear from this one's activities, so they must all end first.
            if workflow.info().is_continue_as_new_suggested() or self._draws >= _MAX_DRAWS:
                scheduler.paused = True

    def _start(self, ask: CallRequest) -> None:
        state = self._state
        if state.stopping:
            self._step(requests.interrupted(ask), ask)
            return
        # A replay compares ids, so one that would give an answer to another call fails instead.
        about = (next(self._ids), ask.purpose.value, ask.member.id, ask.task.id if ask.task else "")
        if ask.task and ask.task.id in state.board.outputs and not workflow.patched("output-task"):
            about = (about[0], Purpose.OUTPUT.value, ask.member.id, "")
        activity_id = " ".join(str(part)[:40] for part in about).strip()
        self._borrowers[activity_id] = (ask, 0)
        job = Job(
            run_id=self._order.run_id,
            config=state.config,
            verification=state.started.verification,
            output_schema=state.started.output_schema,
            ask=ask,
            room=ev.BudgetLeft(*self._ledger.room.limits()) if self._ledger else None,
        )
        self._running[activity_id] = handle = workflow.start_activity(
            messages.CALL,
            args=[job.model_dump_json(), *(() if ask.task else chapters_of(self._lines))],
            activity_id=activity_id,
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=self._order.heartbeat_timeout or 0),
            # The server's own retry would spend the same slice again, so the core repeats calls.
            retry_policy=RetryPolicy(maximum_attempts=1),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        handle.add_done_callback(lambda _: self._inbox.append(partial(self._end, activity_id, ask)))

    def _end(self, activity_id: str, ask: CallRequest) -> None:
        handle = self._running.pop(activity_id)
        del self._borrowers[activity_id]
        held = self._ledger.release(activity_id) if self._ledger else NOTHING
        try:
            events = Report.model_validate_json(handle.result()).events
        except asyncio.CancelledError:
            events = []
        except ActivityError as error:
            events = [written_off(held), *self._lose(ask, error)] if error.started_event_id else []
        end: ev.Event = requests.interrupted(ask)
        for event in events:
            if isinstance(event, ev.Activity):
                self._step(event, ask)
                if self._ledger and isinstance(event, ev.UsageReported):
                    self._ledger.settle(event.usage, event.forfeited)
            elif isinstance(event, ev.Notice):
                if event.message not in self._warned:
                    self._warned.add(event.message)
                    self._step(event)
            elif isinstance(event, ev.RunStopping):
                self._step(event)
            else:
                end = _about_its_task(event, ask)
        for remark in self._room():
            self._step(remark)
        self._step(end, ask)

    def _lose(self, ask: CallRequest, error: ActivityError) -> list[ev.Event]:
        """Say what follows from a call that gave no report: it is repeated, or the run stops."""
        call = f"the {ask.purpose.value} call" + (f" for {quote(ask.task.id)}" if ask.task else "")
        if isinstance(error.cause, ApplicationError) and error.cause.type != "WorkerShutdown":
            return [ev.RunStopping("error", f"a worker failed {call}: {describe(error.cause)}")]
        if not isinstance(error.cause, ActivityTimeout):
            return []
        self._lost[call] += 1
        if self._lost[call] < _MAX_LOSSES:
            return [ev.Notice(f"the worker that had {call} went silent; it is made again")]
        return [ev.RunStopping("error", f"{_MAX_LOSSES} workers went silent during {call}")]

    def _room(self) -> list[ev.Remark]:
        return [ev.BudgetLeft(*self._ledger.room.limits())] if self._ledger else []

    def _step(self, event: ev.Event, request: CallRequest | None = None) -> None:
        assert self._scheduler is not None
        self._obey(self._scheduler.step(event, workflow.time(), request))

    def _obey(self, step: Step) -> None:
        events, calls = step
        self._lines += (event.to_json() for event in events)
        if not workflow.unsafe.is_replaying():
            self._log.write(events)
        self._due += calls
        if any(isinstance(event, ev.RunStopping) for event in events):
            for handle in self._running.values():
                handle.cancel()


def _ledger_of(state: RunState, budget: Budget | None) -> Ledger | None:
    spent = (*state.usage.values(), state.forfeited)
    return Ledger(Amount.allowed_by(budget), spent) if budget else None


def written_off(held: Amount) -> ev.UsageReported:
    """Count a call whose worker died as one call of unknown cost that spent its whole credit."""
    more_calls = max(math.floor(held.calls) - 1, 0)
    forfeited = Usage(math.ceil(held.tokens), calls=more_calls, cost_usd=held.usd)
    return ev.UsageReported(Usage(calls=1, cost_usd=None), forfeited if held != NOTHING else None)


def _about_its_task(event: ev.Event, ask: CallRequest) -> ev.Event:
    """In a history from before the patch "output-task", the lead's output belongs to no task."""
    if ask.task and isinstance(event, ev.LeadFailed):
        return ev.TaskFailed(event.reason, task_id=ask.task.id, member_id=event.member_id)
    if ask.task and isinstance(event, ev.CallCut):
        event.task_id = ask.task.id
    return event
