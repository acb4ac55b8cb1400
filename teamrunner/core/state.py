"""A run's state: the fold of its events, and nothing else."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from teamrunner.core import events as ev
from teamrunner.core.allowance import Allowance
from teamrunner.core.budget import Amount
from teamrunner.core.course import Course
from teamrunner.core.pipeline import Pipeline
from teamrunner.core.plans import PlanRules
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.usage import NO_USAGE, Usage

# The events that end a member's call for good, so that its saved steps are of no more use.
_ANSWERS = (
    *(ev.LeadFailed, ev.PlanProposed, ev.Planned, ev.OutputWritten),
    *(ev.TaskSubmitted, ev.TaskFailed, ev.ReviewFailed, ev.TaskApproved, ev.TaskRejected),
)


class RunState:
    """What has happened so far. Only `apply` changes it.

    `tasks` are the tasks of `started` as objects that the run may change.
    """

    def __init__(self, started: ev.RunStarted, tasks: Iterable[TeamTask]) -> None:
        self.started = started
        self.config = started.config
        self.seq = 0
        self.pipeline = Pipeline(started, tasks)
        self.board = self.pipeline.board
        self.course = Course(started, self.board)
        self.usage: dict[str, Usage] = {}
        self._seat(started.members)
        # The saved steps of the unfinished call on each task, or on None for the lead.
        self.steps: dict[str | None, list[ev.StepSaved]] = {}

        # The event that began the call that each task is in, or on None the run as a whole.
        self.calls: dict[str | None, ev.Event] = {}

        self.budget = started.budget
        self.forfeited = NO_USAGE
        # There is one from the meter's first report on.
        self.allowance: Allowance | None = None
        self.out_of_budget = False
        self.running_seconds = 0.0
        self._time: float | None = None
        self.stopping: ev.RunStopping | None = None
        self.ended: ev.RunEnded | None = None

    @classmethod
    def fold(cls, events: Iterable[ev.Event]) -> "RunState":
        """Rebuild the state of a run from its events."""
        started, *rest = events
        assert isinstance(started, ev.RunStarted)
        state = cls(started, deepcopy(started.tasks))
        for event in (started, *rest):
            state.apply(event)
        return state

    def apply(self, event: ev.Event) -> None:
        self.seq = event.seq
        if self._time is not None and event.time > self._time:
            self.running_seconds += event.time - self._time
        self._time = event.time
        if change := _CHANGES.get(type(event)):
            change(self, event)
        active = self.pipeline.active.get(event.task_id) if event.task_id else self.course.active
        if active:
            self.calls.setdefault(event.task_id, event)
        else:
            self.calls.pop(event.task_id, None)
        if self.steps and isinstance(event, _ANSWERS):
            self.steps.pop(event.task_id, None)

    @property
    def plan_rules(self) -> PlanRules:
        room = self.config.max_tasks + self.board.replaced
        return PlanRules(self.board.work, self.pipeline.workers.seats, room)

    @property
    def lacks_output(self) -> bool:
        wanted = self.config.synthesize or self.started.output_schema is not None
        return wanted and self.course.output is None

    @property
    def lacks_final_checks(self) -> bool:
        return bool(self.started.verification.final_checks) and self.course.final_checks is None

    @property
    def finished(self) -> bool:
        """Whether all that the run was to do is done and has passed."""
        if not (self.course.planned and self.board.all_done):
            return False
        return not (self.lacks_output or self.lacks_final_checks or self.course.failed_checks)

    @property
    def may_replan(self) -> bool:
        """Whether something has failed for good, and the lead may still be asked about it."""
        course = self.course
        if course.given_up or course.replans >= self.config.max_replans:
            return False
        return bool(course.failed_checks or self.pipeline.exhausted())

    @property
    def can_go_on(self) -> bool:
        """Whether resuming could change anything."""
        stops = ("budget", "timeout", "cancelled", "error")
        return self.ended is None or self.ended.stop_reason in stops

    def tasks(self) -> list[TeamTask]:
        """Return the tasks that a result lists. The lead's is among them only until it is done."""
        output = self.board.output
        unwritten = [output] if output and output.status is not TaskStatus.DONE else []
        return [*self.board.work.values(), *unwritten]

    def done_tasks(self) -> list[TeamTask]:
        return [task for task in self.board.work.values() if task.status is TaskStatus.DONE]

    def output(self) -> str:
        return self.course.output or "\n\n".join(task.result or "" for task in self.board.parts())

    def _seat(self, seats: tuple[MemberInfo, ...]) -> None:
        self.members = seats
        self.lead = next((seat for seat in seats if seat.role is TeamRole.LEAD), None)
        self.usage = {seat.id: NO_USAGE for seat in seats} | self.usage

    def _resumed(self, event: ev.RunResumed) -> None:
        self.running_seconds = event.running_seconds
        self._seat(event.members)
        self.pipeline.resumed(event)
        self.course.resumed(event)
        self.budget, self.out_of_budget, self.ended = event.budget, False, None
        if self.allowance:
            self.allowance.room = Amount.up_to(None, None, None)
        if self.stopping and self.stopping.reason != "plan_refused":
            self.stopping = None

    def _task_posted(self, event: ev.TaskPosted) -> None:
        self.course.task_posted(event)
        # A stored run may have been cut short in an output that was no task yet.
        if event.member_id == ev.ENGINE and (steps := self.steps.pop(None, None)):
            self.steps[event.task_id] = steps

    def _output_written(self, event: ev.OutputWritten) -> None:
        self.pipeline.output_written(event)
        self.course.output_written(event)

    def _task_submitted(self, event: ev.TaskSubmitted) -> None:
        self.pipeline.task_submitted(event)
        if self.allowance:
            self.allowance.saw_work(self.board.tasks[event.task_id].history[-1], event.result)

    def _task_judged(self, event: ev.TaskApproved | ev.TaskRejected) -> None:
        if self.allowance and event.member_id:
            self.allowance.saw_review(self.board.tasks[event.task_id].history[-1].review_usage)
        if isinstance(event, ev.TaskApproved):
            self.pipeline.task_approved(event)
        else:
            self.pipeline.task_rejected(event)

    def _call_cut(self, event: ev.CallCut) -> None:
        self.out_of_budget |= event.out_of_budget
        (self.course if event.task_id is None else self.pipeline).call_cut(event)

    def _step_saved(self, event: ev.StepSaved) -> None:
        steps = self.steps.setdefault(event.task_id, [])
        if steps and steps[0].member_id != event.member_id:
            steps.clear()
        steps.append(event)

    def _usage_reported(self, event: ev.UsageReported) -> None:
        self.usage[event.member_id] = self.usage.get(event.member_id, NO_USAGE) + event.usage
        if event.forfeited:
            self.forfeited += event.forfeited
        if event.task_id is not None:
            attempt = self.board.tasks[event.task_id].history[-1]
            if self.pipeline.does_work(event.member_id):
                attempt.usage += event.usage
            else:
                attempt.review_usage += event.usage

    def _budget_left(self, event: ev.BudgetLeft) -> None:
        self.allowance = self.allowance or Allowance(self.started.goal, self.pipeline)
        self.allowance.room = Amount.up_to(event.tokens, event.cost_usd, event.calls)

    def _run_stopping(self, event: ev.RunStopping) -> None:
        self.stopping = event

    def _run_ended(self, event: ev.RunEnded) -> None:
        self.ended = event


_Change = Callable[[RunState, Any], None]


def _of_a_task(change: Callable[[Pipeline, Any], None]) -> _Change:
    return lambda state, event: change(state.pipeline, event)


def _of_the_run(change: Callable[[Course, Any], None]) -> _Change:
    return lambda state, event: change(state.course, event)


_CHANGES: dict[type, _Change] = {
    ev.LeadAsked: _of_the_run(Course.call_started),
    ev.LeadFailed: _of_the_run(Course.lead_failed),
    ev.PlanProposed: _of_the_run(Course.plan_proposed),
    ev.ApprovalAsked: _of_the_run(Course.call_started),
    ev.PlanReturned: _of_the_run(Course.plan_returned),
    ev.Planned: _of_the_run(Course.plan_accepted),
    ev.TaskPosted: RunState._task_posted,
    ev.OutputWritten: RunState._output_written,
    ev.FinalChecksStarted: _of_the_run(Course.call_started),
    ev.FinalChecksEnded: _of_the_run(Course.final_checks_ended),
    ev.TaskStarted: _of_a_task(Pipeline.task_started),
    ev.ToolCalled: _of_a_task(Pipeline.tool_called),
    ev.ToolReturned: _of_a_task(Pipeline.tool_returned),
    ev.TaskSubmitted: RunState._task_submitted,
    ev.TaskFailed: _of_a_task(Pipeline.task_failed),
    ev.ChecksStarted: _of_a_task(Pipeline.checks_started),
    ev.ChecksPassed: _of_a_task(Pipeline.checks_passed),
    ev.ReviewStarted: _of_a_task(Pipeline.review_started),
    ev.ReviewFailed: _of_a_task(Pipeline.review_failed),
    ev.TaskApproved: RunState._task_judged,
    ev.TaskRejected: RunState._task_judged,
    ev.LandingStarted: _of_a_task(Pipeline.landing_started),
    ev.TaskLanded: _of_a_task(Pipeline.task_landed),
    ev.TaskBounced: _of_a_task(Pipeline.task_bounced),
    ev.WorkKept: _of_a_task(Pipeline.work_kept),
    ev.CallCut: RunState._call_cut,
    ev.StepSaved: RunState._step_saved,
    ev.UsageReported: RunState._usage_reported,
    ev.BudgetLeft: RunState._budget_left,
    ev.RunResumed: RunState._resumed,
    ev.RunStopping: RunState._run_stopping,
    ev.RunEnded: RunState._run_ended,
}
