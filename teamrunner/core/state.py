"""A run's state: the fold of its events, and nothing else."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, ClassVar

from teamrunner.core import events as ev
from teamrunner.core.allowance import Allowance
from teamrunner.core.board import Board, named_worker
from teamrunner.core.budget import Amount
from teamrunner.core.limits import TRIES
from teamrunner.core.plans import PlanRules
from teamrunner.core.queue import Crew, Takers, TaskQueue
from teamrunner.core.roster import TeamRole
from teamrunner.core.tasks import TaskStatus, TeamTask, Verdict
from teamrunner.core.usage import NO_USAGE, Usage


class RunState:
    """What has happened so far. Only `apply` changes it.

    `tasks` are the tasks of `started` as objects that the run may change.
    """

    def __init__(self, started: ev.RunStarted, tasks: Iterable[TeamTask]) -> None:
        self.started = started
        self.config = started.config
        self.seq = 0
        seats = started.members
        self.lead = next((seat for seat in seats if seat.role is TeamRole.LEAD), None)
        self.workers = Crew(seat for seat in seats if seat.role is TeamRole.WORKER)
        self.reviewers = Crew(seat for seat in seats if seat.role is TeamRole.REVIEWER)
        self.usage: dict[str, Usage] = {seat.id: NO_USAGE for seat in seats}

        self.lead_busy = False
        self.lead_replies = 0
        self.lead_failures: list[ev.LeadFailed] = []
        self.planned = False
        self.output: str | None = None

        self.board = Board(self._workers_for)
        self.board.adopt(tasks)
        self.unreviewed = TaskQueue()
        self.review_failures: dict[str, list[ev.ReviewFailed]] = {}
        # Whether the latest call to start was a review: the phase, under the rounds schedule.
        self.reviewing = False
        for task in self.board.tasks.values():
            if task.status is TaskStatus.IN_PROGRESS:
                self.board.release(task)
            elif task.status is TaskStatus.IN_REVIEW:
                self._await_review(task.id)

        # There is one from the meter's first report on.
        self.allowance: Allowance | None = None
        self.out_of_budget = False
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
        if change := self._CHANGES.get(type(event)):
            change(self, event)

    @property
    def plan_rules(self) -> PlanRules:
        return PlanRules(self.board.tasks, self.workers.seats, self.config.max_tasks)

    @property
    def lead_failure(self) -> ev.LeadFailed | None:
        return self.lead_failures[-1] if self.lead_failures else None

    @property
    def lacks_output(self) -> bool:
        wanted = self.config.synthesize or self.started.output_schema is not None
        return wanted and self.output is None

    def _workers_for(self, task: TeamTask) -> Takers:
        if task.attempts >= self.config.max_rounds:
            return ()
        if task.assignee is not None or not task.history:
            return named_worker(task)
        last = task.history[-1]
        seat = self.workers.seats.get(last.member_id)
        if seat and seat.own_workspace:
            return (seat.id,)
        if last.error is None:
            return None
        return self.workers.other_than(a.member_id for a in task.history if a.error is not None)

    def _await_review(self, task_id: str) -> None:
        takers: Takers = None
        if failures := self.review_failures.get(task_id):
            others = self.reviewers.other_than(failure.member_id for failure in failures)
            takers = others if len(failures) < TRIES else ()
        self.unreviewed.put(task_id, self.board.positions[task_id], takers)

    def _lead_asked(self, event: ev.LeadAsked) -> None:
        self.lead_busy = True

    def _lead_failed(self, event: ev.LeadFailed) -> None:
        self.lead_busy = False
        self.lead_replies += 1
        self.lead_failures.append(event)

    def _lead_succeeded(self) -> None:
        self.lead_busy = False
        self.lead_replies += 1
        self.lead_failures = []

    def _planned(self, event: ev.Planned) -> None:
        self._lead_succeeded()
        self.planned = True
        self.board.add(event.tasks)

    def _output_written(self, event: ev.OutputWritten) -> None:
        self._lead_succeeded()
        # A task that was posted while the lead wrote is not in this output.
        self.output = event.output if self.board.all_done else None

    def _task_posted(self, event: ev.TaskPosted) -> None:
        self.board.add([event.task])

    def _task_started(self, event: ev.TaskStarted) -> None:
        self.reviewing = False
        self.workers.take(event.member_id)
        self.board.claim(self.board.tasks[event.task_id], event.member_id)

    def _task_submitted(self, event: ev.TaskSubmitted) -> None:
        self.workers.release(event.member_id)
        task = self.board.tasks[event.task_id]
        self.board.complete(task, event.result)
        if self.allowance:
            self.allowance.saw_work(task.history[-1].usage, event.result)
        self._await_review(event.task_id)

    def _task_failed(self, event: ev.TaskFailed) -> None:
        self.workers.release(event.member_id)
        self.board.fail(self.board.tasks[event.task_id], event.error)

    def _review_started(self, event: ev.ReviewStarted) -> None:
        self.reviewing = True
        self.reviewers.take(event.member_id)
        self.unreviewed.discard(event.task_id)

    def _review_failed(self, event: ev.ReviewFailed) -> None:
        self.reviewers.release(event.member_id)
        failures = self.review_failures.setdefault(event.task_id, [])
        failures.append(event)
        if len(failures) == TRIES:
            self.board.tasks[event.task_id].error = f"no verdict in {TRIES} reviews: {event.reason}"
        self._await_review(event.task_id)

    def _task_judged(self, event: ev.TaskApproved | ev.TaskRejected) -> None:
        task = self.board.tasks[event.task_id]
        if event.member_id is None:
            self.unreviewed.discard(event.task_id)
        else:
            self.reviewers.release(event.member_id)
            if self.allowance:
                self.allowance.saw_review(task.history[-1].review_usage)
        self.review_failures.pop(event.task_id, None)
        verdict = Verdict(isinstance(event, ev.TaskApproved), event.feedback)
        self.board.judge(task, verdict, event.member_id)

    def _call_cut(self, event: ev.CallCut) -> None:
        self.out_of_budget |= event.out_of_budget
        if event.task_id is None:
            self.lead_busy = False
        elif event.member_id in self.workers.seats:
            self.workers.release(event.member_id)
            self.board.release(self.board.tasks[event.task_id])
        else:
            self.reviewers.release(event.member_id)
            if not event.out_of_budget:
                self._await_review(event.task_id)

    def _usage_reported(self, event: ev.UsageReported) -> None:
        self.usage[event.member_id] += event.usage
        if event.task_id is not None:
            attempt = self.board.tasks[event.task_id].history[-1]
            if event.member_id in self.workers.seats:
                attempt.usage += event.usage
            else:
                attempt.review_usage += event.usage

    def _room_reported(self, event: ev.RoomReported) -> None:
        if self.allowance is None:
            crews = self.workers, self.reviewers
            self.allowance = Allowance(self.started.goal, *crews, self.unreviewed)
        self.allowance.room = Amount.up_to(event.tokens, event.cost_usd, event.calls)

    def _run_stopping(self, event: ev.RunStopping) -> None:
        self.stopping = event

    def _run_ended(self, event: ev.RunEnded) -> None:
        self.ended = event

    _CHANGES: ClassVar[dict[type, Callable[["RunState", Any], None]]] = {
        ev.LeadAsked: _lead_asked,
        ev.LeadFailed: _lead_failed,
        ev.Planned: _planned,
        ev.OutputWritten: _output_written,
        ev.TaskPosted: _task_posted,
        ev.TaskStarted: _task_started,
        ev.TaskSubmitted: _task_submitted,
        ev.TaskFailed: _task_failed,
        ev.ReviewStarted: _review_started,
        ev.ReviewFailed: _review_failed,
        ev.TaskApproved: _task_judged,
        ev.TaskRejected: _task_judged,
        ev.CallCut: _call_cut,
        ev.UsageReported: _usage_reported,
        ev.RoomReported: _room_reported,
        ev.RunStopping: _run_stopping,
        ev.RunEnded: _run_ended,
    }
