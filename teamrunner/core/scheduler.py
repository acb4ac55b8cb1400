"""Every decision of a run: who is asked what, when, and when it is over."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from teamrunner.core import answers, prompts, schemas
from teamrunner.core import events as ev
from teamrunner.core.commands import (
    Abort,
    Answered,
    Ask,
    Command,
    Cut,
    Failed,
    Posted,
    Purpose,
    Remarked,
    Reported,
    Signal,
    Stop,
)
from teamrunner.core.errors import listed
from teamrunner.core.limits import TRIES
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TeamTask

Step = tuple[list[ev.Event], list[Command]]


class Scheduler:
    """Takes what happened and the time, and gives back events to publish and commands to obey."""

    def __init__(self, state: RunState, output_type: type[BaseModel] | None = None) -> None:
        self.state = state
        # In order of asking; the values are unused.
        self.in_flight: dict[Ask, None] = {}
        self._output_type = output_type
        self._now = 0.0
        self._events: list[ev.Event] = []
        self._commands: list[Command] = []

    def start(
        self, plan: Sequence[PlannedTask] | None, remarks: Sequence[ev.Remark], now: float
    ) -> Step:
        """Begin the run, on a ready plan or by asking the lead for one."""
        self._now = now
        for event in (self.state.started, *remarks):
            self._record(event)
        if plan is not None:
            self._record(ev.Planned(tuple(plan)))
        self._decide()
        return self._flush()

    def step(self, signal: Signal, now: float) -> Step:
        """Take one signal. After the run's end, signals change nothing."""
        if self.state.ended:
            return [], []
        self._now = now
        match signal:
            case Reported():
                self._note(signal.ask, signal.activity)
                return self._flush()
            case Answered():
                event = answers.answered(signal.ask, signal.reply, self.state, self._output_type)
                self._settle(signal.ask, event)
            case Failed():
                self._settle(signal.ask, answers.failed(signal.ask, signal.error))
            case Remarked():
                self._record(signal.remark)
                return self._flush()
            case Cut(ask, out_of_budget):
                task_id = ask.task.id if ask.task else None
                self._settle(ask, ev.CallCut(out_of_budget, task_id=task_id, member_id=ask.seat.id))
            case Posted(task):
                self._record(ev.TaskPosted(task, task_id=task.id))
            case Stop(reason, error):
                if self.state.stopping is None:
                    self._record(ev.RunStopping(reason, error))
                    self._commands.append(Abort())
        self._decide()
        return self._flush()

    def _decide(self) -> None:
        state = self.state
        if not state.reviewers.seats:
            for task_id in list(state.unreviewed.tickets):
                self._record(ev.TaskApproved("", task_id=task_id))
        if state.stopping is None and not state.lead_busy:
            if not state.planned:
                self._ask_for_plan()
            elif not state.board.all_done:
                self._start_tasks()
            elif state.lacks_output:
                self._ask_for_output()
        if not self.in_flight:
            self._record(ev.RunEnded(*self._outcome()))

    def _start_tasks(self) -> None:
        state = self.state
        if state.config.schedule == "pipelined":
            self._start_reviews()
            self._start_work()
            return
        if not (state.reviewing and (state.reviewers.busy or state.unreviewed.tickets)):
            self._start_work()
        if not state.workers.busy:
            self._start_reviews()

    def _start_work(self) -> None:
        state = self.state
        while match := state.workers.match(state.board.ready):
            seat, task = match[0], state.board.tasks[match[1]]
            if state.out_of_budget or (state.allowance and not state.allowance.lets_work(seat)):
                return
            self._record(ev.TaskStarted(task.attempts + 1, task_id=task.id, member_id=seat.id))
            prompt = prompts.work(state.started.goal, task, self._needed_by(task))
            self._ask(Ask(Purpose.WORK, seat, task, task.attempts, prompt))

    def _start_reviews(self) -> None:
        state = self.state
        while match := state.reviewers.match(state.unreviewed):
            seat, task = match[0], state.board.tasks[match[1]]
            if state.allowance and not state.allowance.lets_review(seat):
                return
            self._record(ev.ReviewStarted(task_id=task.id, member_id=seat.id))
            failures = state.review_failures.get(task.id, ())
            reason = failures[-1].reason if failures else None
            prompt = prompts.review(state.started.goal, task, self._needed_by(task), reason)
            schema, repeat = schemas.VERDICT, len(failures)
            self._ask(Ask(Purpose.REVIEW, seat, task, task.attempts, prompt, schema, repeat))

    def _ask_for_plan(self) -> None:
        state = self.state
        workers, posted = state.workers.seats.values(), state.board.tasks.values()
        room = state.config.max_tasks - len(posted)
        prompt = prompts.plan(state.started.goal, workers, posted, room, state.lead_failure)
        self._ask_lead(Purpose.PLAN, prompt, schemas.plan(workers, room))

    def _ask_for_output(self) -> None:
        state = self.state
        done, schema = list(state.board.tasks.values()), state.started.output_schema
        prompt = prompts.output(state.started.goal, done, schema, state.lead_failure)
        self._ask_lead(Purpose.OUTPUT, prompt, schema)

    def _ask_lead(
        self,
        purpose: Literal[Purpose.PLAN, Purpose.OUTPUT],
        prompt: str,
        schema: dict[str, Any] | None,
    ) -> None:
        state = self.state
        assert state.lead is not None
        attempt = len(state.lead_failures) + 1
        if state.out_of_budget or (state.allowance and not state.allowance.lets_lead()):
            return
        if attempt <= TRIES:
            self._record(ev.LeadAsked(purpose.value, attempt, member_id=state.lead.id))
            self._ask(Ask(purpose, state.lead, None, attempt, prompt, schema, state.lead_replies))

    def _outcome(self) -> tuple[ev.StopReason, str | None]:
        state = self.state
        stopping = state.stopping
        finished = state.planned and state.board.all_done and not state.lacks_output
        if stopping and (stopping.reason == "error" or not finished):
            return stopping.reason, stopping.error
        if finished:
            return "done", None
        if (failure := state.lead_failure) and len(state.lead_failures) == TRIES:
            wanted = "output" if state.planned else "plan"
            return "error", f"the lead gave no usable {wanted} in {TRIES} tries: {failure.reason}"
        # With no call in flight, only the budget can be what holds back one that is due.
        lead_is_due = not state.planned or state.board.all_done
        if (
            state.out_of_budget
            or lead_is_due
            or state.board.ready.tickets
            or state.unreviewed.tickets
        ):
            return "budget", None
        if stuck := state.review_failures:
            reason = next(iter(stuck.values()))[-1].reason
            return "error", f"no verdict on {listed(stuck)} in {TRIES} reviews: {reason}"
        return "max_rounds", None

    def _needed_by(self, task: TeamTask) -> list[TeamTask]:
        return [self.state.board.tasks[id_] for id_ in task.depends_on] if task.depends_on else []

    def _ask(self, ask: Ask) -> None:
        self.in_flight[ask] = None
        self._commands.append(ask)

    def _settle(self, ask: Ask, event: ev.Event) -> None:
        del self.in_flight[ask]
        self._record(event)

    def _note(self, ask: Ask, activity: ev.Activity) -> None:
        activity.member_id = ask.seat.id
        # What a call reports after its end counts for the member, as its attempt may be gone.
        if ask.task and ask in self.in_flight:
            activity.task_id = ask.task.id
        self._record(activity)

    def _record(self, event: ev.Event) -> None:
        state = self.state
        event.run_id, event.seq, event.time = state.started.run_id, state.seq + 1, self._now
        state.apply(event)
        self._events.append(event)

    def _flush(self) -> Step:
        step = self._events, self._commands
        self._events, self._commands = [], []
        return step
