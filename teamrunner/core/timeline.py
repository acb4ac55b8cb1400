"""A run's calls as spans, folded from its events. The live board and the report are drawn from it.

A task's history keeps only what its next attempt needs. Spans also keep interrupted calls, work
from before a redo, and when each call ran. Nothing here bears on scheduling.
"""

from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal

from teamrunner.core import events as ev
from teamrunner.core.questions import Answer, Question
from teamrunner.core.stages import STAGES, Purpose
from teamrunner.core.state import RunState
from teamrunner.core.tasks import TaskStatus, TeamTask
from teamrunner.core.usage import Usage

Kind = Literal["plan", "approval", "work", "tests", "check", "review", "land", "output", "final"]
Outcome = Literal["open", "ok", "rejected", "failed", "cut"]

_STREAMED_CHARS = 500
_STATUSES = {
    TaskStatus.TODO: "to do",
    TaskStatus.IN_PROGRESS: "working",
    TaskStatus.REJECTED: "rejected",
    TaskStatus.DONE: "done",
}
_KINDS: dict[Purpose, Kind] = {
    Purpose.PLAN: "plan",
    Purpose.APPROVE: "approval",
    Purpose.WORK: "work",
    Purpose.BLIND_TESTS: "tests",
    Purpose.CHECK: "check",
    Purpose.REVIEW: "review",
    Purpose.LAND: "land",
    Purpose.FINAL_CHECKS: "final",
}
_BEGINNINGS = {stage.begins: _KINDS[stage.purpose] for stage in STAGES}
# The events that end a call, each with its outcome and the field that holds its text.
_ENDINGS: dict[type, tuple[Outcome, str]] = {
    ev.LeadFailed: ("failed", "reason"),
    ev.PlanProposed: ("ok", ""),
    ev.Planned: ("ok", ""),
    ev.PlanReturned: ("rejected", "feedback"),
    ev.TaskSubmitted: ("ok", "result"),
    ev.TaskFailed: ("failed", "error"),
    ev.ChecksPassed: ("ok", ""),
    ev.BlindTestsWritten: ("ok", "reply"),
    ev.CandidateChecked: ("ok", ""),
    ev.CandidateDropped: ("rejected", "reason"),
    ev.ReviewFailed: ("failed", "reason"),
    ev.ReviewOutdated: ("cut", ""),
    ev.TaskApproved: ("ok", "feedback"),
    ev.TaskRejected: ("rejected", "feedback"),
    ev.TaskLanded: ("ok", "commit"),
    ev.TaskBounced: ("rejected", "reason"),
    ev.OutputWritten: ("ok", "output"),
    ev.FinalChecksEnded: ("ok", ""),
    ev.CallCut: ("cut", ""),
}


def outcome_of(ending: ev.Event) -> tuple[Outcome, str]:
    """Return how this event ends its call, and its text: a result, feedback or an error."""
    outcome, text_field = _ENDINGS.get(type(ending), ("open", ""))
    if checks := getattr(ending, "checks", ()):
        # A failed check's feedback only repeats its output.
        return outcome if all(check.passed for check in checks) else "rejected", ""
    if isinstance(ending, ev.BlindTestsWritten) and ending.error:
        return "failed", ending.error
    return outcome, getattr(ending, text_field, None) or ""


@dataclass(slots=True)
class ToolSpan:
    called: ev.ToolCalled
    returned: ev.ToolReturned | None = None


@dataclass(slots=True)
class QuestionSpan:
    question: Question
    answer: Answer | None = None


@dataclass(slots=True)
class Span:
    """One call. One that is interrupted and made again has two spans with the same id.

    Attributes:
        began: The event that began it, which has the ids of the call, its attempt and its task.
        start: Seconds of running time, as is `end`.
        wasted: It is work whose attempt failed, was rejected or could not land.
        streamed: The end of the text that its model has sent since the last tool call.
        questions: Those that were first asked in this span.
        waiting: It does nothing but wait for an answer, or was interrupted as it did.
    """

    began: ev.Event
    kind: Kind
    member_id: str
    attempt: int
    redo: bool
    start: float
    end: float
    ended: ev.Event | None = None
    outcome: Outcome = "open"
    text: str = ""
    wasted: bool = False
    streamed: str = ""
    waiting: bool = False
    questions: list[QuestionSpan] = field(default_factory=list)
    tools: list[ToolSpan] = field(default_factory=list)
    usages: list[Usage] = field(default_factory=list)


class Timeline:
    """A run's state and its spans. Give `apply` each event, from `started` on.

    Attributes:
        spans: In the order of their beginnings.
        by_task: The same by task id, with the run's own under `None`.
        by_call: The latest span of each call id.
        updated_at: The time of the latest event.
        live: False once `close` has said that no more events will come.
    """

    def __init__(self, started: ev.RunStarted) -> None:
        self.state = RunState(started, deepcopy(started.tasks))
        self.spans: list[Span] = []
        self.by_task: defaultdict[str | None, list[Span]] = defaultdict(list)
        self.by_call: dict[str | None, Span] = {}
        self.updated_at = started.time
        self.live = True
        self._questions: dict[str, QuestionSpan] = {}

    def apply(self, event: ev.Event) -> None:
        self.state.apply(event)
        self.updated_at = event.time
        span = self.by_call.get(event.call)
        match event:
            case _ if type(event) in _BEGINNINGS:
                self._begin(event)
            case ev.UsageReported() if span:
                span.usages.append(event.usage)
            case ev.TextDelta() if span:
                text = "" if event.restart else span.streamed + event.text
                span.streamed = text[-_STREAMED_CHARS:]
            case ev.ToolCalled() if span:
                span.streamed = ""
                span.tools.append(ToolSpan(event))
            case ev.ToolReturned() if span:
                # The id of a tool call is the model's choice, and some use one again.
                for tool in reversed(span.tools):
                    if tool.called.call_id == event.call_id and tool.returned is None:
                        tool.returned = event
                        break
            case ev.QuestionAsked(question=question) if span:
                self._questions[question.id] = asked = QuestionSpan(question)
                span.questions.append(asked)
            case ev.QuestionAnswered() if event.question_id in self._questions:
                self._questions[event.question_id].answer = event.answer
            case ev.CallWaiting() | ev.CallContinued() if span:
                span.waiting = isinstance(event, ev.CallWaiting)
            case ev.RunResumed():
                # Calls that a crash interrupted are recorded as such only now, however much later.
                for each in self.spans:
                    each.end = min(each.end, event.running_seconds)
            case _ if span and span.outcome == "open" and type(event) in _ENDINGS:
                span.ended, span.end = event, self.state.running_seconds
                span.outcome, span.text = outcome_of(event)
                span.waiting = event.task_id in self.state.parked
        if isinstance(event, ev.TaskFailed | ev.TaskRejected | ev.TaskBounced):
            for each in self.by_task[event.task_id]:
                if each.began.attempt_id == event.attempt_id:
                    each.wasted = isinstance(each.began, ev.TaskStarted)

    def close(self) -> None:
        """Note that the run has stopped, so that calls still in flight count as interrupted."""
        self.live = False
        for span in self.spans:
            if span.outcome == "open":
                span.outcome, span.end = "cut", self.state.running_seconds

    def in_flight(self, task_id: str | None) -> list[Span]:
        """Return the open spans of a task, or for `None` those of the run as a whole."""
        return [span for span in self.by_task[task_id] if span.outcome == "open"]

    def is_waiting(self, task_id: str | None) -> bool:
        """Say whether only an answer can move on a task, or for `None` the run's own call."""
        call = self.state.calls.get(task_id)
        waits = task_id in self.state.parked or bool(call and call.waits)
        return waits and not self.state.is_cancelled

    def status(self, task: TeamTask) -> str:
        """Say where a task is, more finely than its own `status` does."""
        if task.replaced_by:
            return "replaced"
        if task.blocked or task.blocked_by:
            return "blocked"
        if self.is_waiting(task.id):
            return "waiting"
        if task.status is not TaskStatus.IN_REVIEW:
            return "redo" if task.id in self.state.board.redos else _STATUSES[task.status]
        if any(
            task.id in self.state.waiting[each] for each in (Purpose.CHECK, Purpose.BLIND_TESTS)
        ):
            return "checking"
        if task.id in self.state.waiting[Purpose.LAND] or task.id in self.state.held:
            return "approved"
        # Not only open spans: a task stays in its stage when the run's process dies.
        kinds = {span.kind for span in self.by_task[task.id] if span.ended is None}
        if kinds & {"check", "tests"}:
            return "checking"
        return "landing" if "land" in kinds else "in review"

    def _begin(self, event: ev.Event) -> None:
        board, now, task_id = self.state.board, self.state.running_seconds, event.task_id
        kind, attempt = _BEGINNINGS[type(event)], board.tasks[task_id].attempts if task_id else 1
        if isinstance(event, ev.LeadAsked):
            kind, attempt = event.purpose, event.attempt
        elif kind == "work" and task_id in board.output_tasks:
            kind = "output"
        member_id = event.member_id or ev.ENGINE
        span = Span(event, kind, member_id, attempt, task_id in board.redos, now, now)
        self.spans.append(span)
        self.by_task[task_id].append(span)
        self.by_call[event.call] = span
