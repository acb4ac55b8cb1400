"""Every decision of a run: what is started, when, and when the run is over."""

from collections.abc import Sequence

from teamrunner.core import asks
from teamrunner.core import events as ev
from teamrunner.core.answers import Reader, event_of, unreviewed
from teamrunner.core.budget import Budget
from teamrunner.core.commands import (
    Abort,
    CallRequest,
    Command,
    Posted,
    Read,
    Remarked,
    Reported,
    Signal,
    Stop,
    Tidied,
)
from teamrunner.core.errors import listed
from teamrunner.core.limits import MAX_PLANS_RETURNED, TRIES
from teamrunner.core.outcome import outcome
from teamrunner.core.roster import MemberInfo
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus
from teamrunner.core.text import quote

Step = tuple[list[ev.Event], list[Command]]


class Scheduler:
    """Takes what happened and the time, and gives back events to publish and commands to obey."""

    def __init__(self, state: RunState, reader: Reader | None = None) -> None:
        self.state = state
        # In order of asking; the values are unused.
        self.in_flight: dict[CallRequest, None] = {}
        # While a driver sets this, no call starts and only a stop ends the run.
        self.paused = False
        self._reader = reader or Reader()
        self._untidy = state.started.verification.isolated
        self._now = 0.0
        self._events: list[ev.Event] = []
        self._commands: list[Command] = []

    def start(self, remarks: Sequence[ev.Remark], now: float) -> Step:
        """Begin a new run."""
        return self._open([self.state.started, *remarks], now)

    def resume(
        self,
        members: tuple[MemberInfo, ...],
        budget: Budget | None,
        remarks: Sequence[ev.Remark],
        now: float,
    ) -> Step:
        """Go on with a run whose state was folded from its journal."""
        state = self.state
        resumed = ev.RunResumed(members, budget, state.running_seconds)
        cuts = [
            ev.CallCut(
                task_id=begun.task_id,
                member_id=begun.member_id or ev.ENGINE,
                attempt_id=begun.attempt_id,
                call=begun.call,
            )
            for begun in state.calls.values()
        ]
        return self._open([*cuts, resumed, *remarks], now)

    def carry_on(self, now: float) -> Step:
        """Go on with a run that was paused until no call was in flight. Its tries still count."""
        return self._open([], now)

    def step(self, signal: Signal, now: float) -> Step:
        """Take one signal. After the run's end, signals change nothing."""
        if self.state.ended:
            return [], []
        self._now = now
        if isinstance(signal, Reported):
            self._note(signal.ask, signal.activity)
            return self._flush()
        if isinstance(signal, Remarked):
            self._record(signal.remark)
            return self._flush()
        if isinstance(signal, Posted):
            self._record(ev.TaskPosted(signal.task, task_id=signal.task.id))
        elif isinstance(signal, Stop):
            if self.state.stopping is None:
                self._record(ev.RunStopping(signal.reason, signal.error))
                self._commands.append(Abort())
        else:
            del self.in_flight[signal.ask]
            if isinstance(signal, Tidied):
                for event in signal.events:
                    self._record(event, signal.ask)
            elif isinstance(signal, Read):
                self._record(signal.event, signal.ask)
            else:
                self._record(event_of(signal, self.state, self._reader), signal.ask)
        self._decide()
        return self._flush()

    def _open(self, events: Sequence[ev.Event], now: float) -> Step:
        self._now = now
        for event in events:
            self._record(event)
        self._decide()
        return self._flush()

    def _decide(self) -> None:
        state, course, pipeline = self.state, self.state.course, self.state.pipeline
        if course.proposal is not None and not state.started.verification.approves_plans:
            self._record(ev.Planned(course.proposal))
        if not pipeline.reviewers.seats:
            for task_id in list(pipeline.unreviewed.tickets):
                self._record(unreviewed(state, task_id))
        if (task := state.board.output) and task.status is TaskStatus.DONE and state.lacks_output:
            self._record(ev.OutputWritten(task.result or "", member_id=task.assignee or ""))
        if self.paused and state.stopping is None:
            return
        if state.stopping is None and course.active is None:
            if course.planned and course.proposal is None:
                self._start_tasks()
            if not self.in_flight:
                self._steer()
        if not self.in_flight:
            self._end()

    def _start_tasks(self) -> None:
        pipeline = self.state.pipeline
        if pipeline.unchecked:
            self._start_checks()
        if pipeline.unlanded or pipeline.board.redos:
            self._start_merging()
        if self.state.config.schedule == "pipelined":
            self._start_reviews()
            self._start_work()
        else:
            judging = pipeline.reviewers.busy or pipeline.unreviewed.tickets or pipeline.merging
            if not (pipeline.reviewing and judging):
                self._start_work()
            if not (pipeline.workers.busy or pipeline.checking):
                self._start_reviews()
        # A redo that the budget holds back must not keep approved work from landing.
        if pipeline.unlanded and not self.in_flight:
            self._ask(*asks.land(self.state, next(iter(pipeline.unlanded))))

    def _start_work(self) -> None:
        pipeline = self.state.pipeline
        while (match := pipeline.workers.match(pipeline.board.ready)) and self._may_work(match[0]):
            self._ask(*asks.work(self.state, *match))

    def _start_checks(self) -> None:
        pipeline = self.state.pipeline
        while pipeline.unchecked and len(pipeline.checking) < pipeline.workers.capacity:
            self._ask(*asks.check(self.state, next(iter(pipeline.unchecked))))

    def _start_reviews(self) -> None:
        pipeline = self.state.pipeline
        while (match := pipeline.reviewers.match(pipeline.unreviewed)) and self._may_review(
            match[0]
        ):
            self._ask(*asks.review(self.state, *match))

    def _start_merging(self) -> None:
        """Move on the one task that holds the merge queue, ahead of all others and in any phase."""
        state, pipeline = self.state, self.state.pipeline
        task_id = pipeline.merging or next(
            iter(pipeline.board.waiting_redos() or pipeline.unlanded), None
        )
        if task_id is None or task_id in pipeline.active:
            return
        if task_id in pipeline.unlanded:
            self._ask(*asks.land(state, task_id))
        elif task_id in pipeline.unreviewed.tickets:
            seat = pipeline.reviewers.first_free(pipeline.reviewers_for(task_id))
            if seat and self._may_review(seat):
                self._ask(*asks.review(state, seat, task_id))
        elif task_id in pipeline.board.waiting_redos():
            seat = pipeline.redoer_for(task_id)
            if seat and self._may_work(seat):
                self._ask(*asks.work(state, seat, task_id))

    def _steer(self) -> None:
        """With no task under way, take the next step for the run as a whole, if there is one."""
        state, course = self.state, self.state.course
        if course.proposal is not None:
            if not state.out_of_budget:
                self._ask(*asks.approval(state))
        elif course.returned and (len(course.returned) == MAX_PLANS_RETURNED or not state.lead):
            self._record(ev.RunStopping("plan_refused", course.returned[-1][1] or None))
        elif not course.planned or (state.may_replan and not state.pipeline.has_work_waiting):
            if lead := self._free_lead():
                self._ask(*asks.plan(state, lead))
        elif state.board.all_done and state.lacks_output:
            if state.pipeline.output_is_open and (lead := self._free_lead()):
                if state.board.output is None:
                    self._record(asks.output_task(state, lead))
                assert state.board.output is not None
                self._ask(*asks.work(state, lead, state.board.output.id))
        elif state.board.all_done and state.lacks_final_checks and not state.out_of_budget:
            self._ask(*asks.final_checks(state))

    def _end(self) -> None:
        stop_reason, error = outcome(self.state)
        if not self._untidy:
            self._record(ev.RunEnded(stop_reason, error))
            return
        self._untidy = False
        if self.state.stopping is None:
            self._record(ev.RunStopping(stop_reason, error))
        self._ask(None, asks.tidy())

    def _may_work(self, seat: MemberInfo) -> bool:
        allowance = self.state.allowance
        return not self.state.out_of_budget and (allowance is None or allowance.lets_work(seat))

    def _may_review(self, seat: MemberInfo) -> bool:
        return self.state.allowance is None or self.state.allowance.lets_review(seat)

    def _free_lead(self) -> MemberInfo | None:
        """Return the lead, if it has tries left and the budget has room for its call."""
        state = self.state
        if state.out_of_budget or len(state.course.failures) == TRIES:
            return None
        return state.lead if state.allowance is None or state.allowance.lets_lead() else None

    def _ask(self, event: ev.Event | None, ask: CallRequest) -> None:
        if event:
            self._record(event, ask)
        if ask.cuts and not ask.member.reads_cuts:
            self._record(_unread_cuts(ask), ask)
        self.in_flight[ask] = None
        self._commands.append(ask)

    def _note(self, ask: CallRequest, activity: ev.Activity) -> None:
        activity.member_id, activity.call = ask.member.id, ask.id
        if ask in self.in_flight:
            activity.task_id = ask.task.id if ask.task else None
            activity.attempt_id = ask.attempt_id
        # Usage that comes after a call's end counts for the member, as its attempt may be gone.
        elif not isinstance(activity, ev.UsageReported):
            return
        self._record(activity)

    def _record(self, event: ev.Event, ask: CallRequest | None = None) -> None:
        state = self.state
        if ask:
            event.attempt_id, event.call = ask.attempt_id, ask.id
        event.run_id, event.seq, event.time = state.started.run_id, state.seq + 1, self._now
        state.apply(event)
        self._events.append(event)

    def _flush(self) -> Step:
        step = self._events, self._commands
        self._events, self._commands = [], []
        return step


def _unread_cuts(ask: CallRequest) -> ev.Notice:
    about = f" on {quote(ask.task.id)}" if ask.task else ""
    message = (
        f"the prompt for {quote(ask.member.id)}{about} did not fit its context, and it cannot read "
        f"what was cut from {listed(ask.cuts)}; give it a model with a larger context or tools, "
        "or make the tasks smaller"
    )
    return ev.Notice(message, task_id=ask.task.id if ask.task else None, member_id=ask.member.id)
