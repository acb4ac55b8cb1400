"""The course of a run as a whole: its plans, its output and its final checks."""

from teamrunner.core import events as ev
from teamrunner.core.board import Board
from teamrunner.core.tasks import CheckResult, PlannedTask, TeamTask


class Course:
    """The part of a run's state that is about no one task. Each public method folds one event."""

    def __init__(self, started: ev.RunStarted, board: Board) -> None:
        self._board = board
        # The lead or the engine, while it is in a call about the whole run. No task starts then.
        self.active: str | None = None
        self.replies = 0
        self.failures: list[ev.LeadFailed] = []
        # A plan that is not on the board yet, and those that a person has sent back.
        self.proposal: tuple[PlannedTask, ...] | None = started.plan
        self.returned: list[tuple[tuple[PlannedTask, ...], str]] = []
        given: list[PlannedTask | TeamTask] = [*(started.plan or ()), *started.tasks]
        self._callers_checks = {None, *(task.check for task in given)}
        self.planned = False
        self.replans = 0
        self.given_up = False
        self.output: str | None = None
        self.final_checks: tuple[CheckResult, ...] | None = None

    @property
    def failure(self) -> ev.LeadFailed | None:
        return self.failures[-1] if self.failures else None

    @property
    def failed_checks(self) -> list[CheckResult]:
        return [result for result in self.final_checks or () if not result.passed]

    def resumed(self, event: ev.RunResumed) -> None:
        self.failures = []

    def call_started(self, event: ev.LeadAsked | ev.ApprovalAsked | ev.FinalChecksStarted) -> None:
        self.active = event.member_id or ev.ENGINE

    def call_cut(self, event: ev.CallCut) -> None:
        self.active = None

    def lead_failed(self, event: ev.LeadFailed) -> None:
        self.active = None
        self.replies += 1
        self.failures.append(event)

    def plan_proposed(self, event: ev.PlanProposed) -> None:
        self._succeeded()
        self.proposal = event.tasks

    def plan_returned(self, event: ev.PlanReturned) -> None:
        self.returned.append((self.proposal or (), event.feedback))
        self.active = self.proposal = None

    def plan_accepted(self, event: ev.Planned) -> None:
        self._succeeded()
        if self.planned:
            self.replans += 1
            self.given_up = not event.tasks
        self.planned, self.proposal, self.returned = True, None, []
        self._add(event.tasks)

    def task_posted(self, event: ev.TaskPosted) -> None:
        if event.member_id == ev.ENGINE:
            self._board.add_output(event.task)
        else:
            self._callers_checks.add(event.task.check)
            self._add((event.task,))

    def output_written(self, event: ev.OutputWritten) -> None:
        if self.active:
            self._succeeded()
        # A task that was posted meanwhile is not in this output, nor under these checks.
        self.output = event.output if self._board.all_done else None

    def final_checks_ended(self, event: ev.FinalChecksEnded) -> None:
        self.active = None
        self.final_checks = event.checks if self._board.all_done else None

    def _succeeded(self) -> None:
        self.active = None
        self.replies += 1
        self.failures = []

    def _add(self, tasks: tuple[PlannedTask, ...]) -> None:
        if tasks:
            self.output = self.final_checks = None
            self._board.add(tasks)
        for task in tasks:
            self._board.tasks[task.id].lead_wrote_check = task.check not in self._callers_checks
