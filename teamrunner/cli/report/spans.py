"""A run's events as spans: every call, with when it ran, how it ended and what it spent.

A task's history keeps only what the next attempt needs. Spans also keep calls that were cut short,
work from before a redo, and what tools returned.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal

from teamrunner.core import events as ev
from teamrunner.core.state import RunState
from teamrunner.core.tasks import CheckResult, PlannedTask
from teamrunner.core.usage import Usage
from teamrunner.store.protocol import RunStatus

Kind = Literal["plan", "approval", "work", "check", "review", "land", "output", "final"]
Outcome = Literal["open", "ok", "rejected", "failed", "cut"]

_BEGINNINGS: dict[type, Kind] = {
    ev.ApprovalAsked: "approval",
    ev.TaskStarted: "work",
    ev.ChecksStarted: "check",
    ev.ReviewStarted: "review",
    ev.LandingStarted: "land",
    ev.FinalChecksStarted: "final",
}
# How each event ends a call, and which of its fields holds the words.
_ENDINGS: dict[type, tuple[Outcome, str]] = {
    ev.LeadFailed: ("failed", "reason"),
    ev.PlanProposed: ("ok", ""),
    ev.Planned: ("ok", ""),
    ev.PlanReturned: ("rejected", "feedback"),
    ev.TaskSubmitted: ("ok", "result"),
    ev.TaskFailed: ("failed", "error"),
    ev.ChecksPassed: ("ok", ""),
    ev.ReviewFailed: ("failed", "reason"),
    ev.TaskApproved: ("ok", "feedback"),
    ev.TaskRejected: ("rejected", "feedback"),
    ev.TaskLanded: ("ok", "commit"),
    ev.TaskBounced: ("rejected", "reason"),
    ev.OutputWritten: ("ok", "output"),
    ev.FinalChecksEnded: ("ok", ""),
    ev.CallCut: ("cut", ""),
}


@dataclass(slots=True)
class Spend:
    """Like `Usage`, but one call of unknown price does not hide what the others cost."""

    usd: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    calls: int = 0
    unpriced: bool = False

    def add(self, usage: Usage) -> None:
        self.usd += usage.cost_usd or 0
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        self.cached_tokens += usage.cached_tokens
        self.calls += usage.calls
        self.unpriced |= usage.cost_usd is None


@dataclass(slots=True)
class ToolSpan:
    called: ev.ToolCalled
    returned: ev.ToolReturned | None = None


@dataclass(slots=True)
class Span:
    """One call. Times are seconds of running time. `wasted` work was later turned down."""

    kind: Kind
    member_id: str
    task_id: str | None
    attempt: int
    redo: bool
    start: float
    end: float
    outcome: Outcome = "open"
    wasted: bool = False
    text: str = ""
    reply: str | None = None
    plan: tuple[PlannedTask, ...] | None = None
    checks: tuple[CheckResult, ...] = ()
    diff: str | None = None
    tools: list[ToolSpan] = field(default_factory=list)
    usages: list[Usage] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Pause:
    """The run stood still for `seconds` at this point of its running time, and then went on."""

    at: float
    seconds: float
    reason: ev.StopReason | Literal["interrupted"]


class History:
    """All that a journal says of a run. `now` is where the open calls of a running one end."""

    def __init__(self, events: Sequence[ev.Event], status: RunStatus, now: float) -> None:
        started = events[0]
        assert isinstance(started, ev.RunStarted)
        self.state = RunState(started, deepcopy(started.tasks))
        self.spans: list[Span] = []
        self.pauses: list[Pause] = []
        self.warnings: list[str] = []
        self.seats = {seat.id: seat for seat in started.members}
        self.usages: list[ev.UsageReported] = []
        # Usage that came after its call had ended.
        self.late: list[Usage] = []
        self._open: dict[str | None, Span] = {}
        self._unjudged: defaultdict[str | None, list[Span]] = defaultdict(list)
        # When the run would have begun, had it never stood still.
        self._origin = started.time
        for event in events:
            self._apply(event)

        self.status: RunStatus = "ended" if self.state.ended else status
        self.seconds = self.state.running_seconds
        if self.status == "running":
            self.seconds += max(now - events[-1].time, 0)
        for span in self._open.values():
            span.end = self.seconds
            span.outcome = "open" if self.status == "running" else "cut"

    def _apply(self, event: ev.Event) -> None:
        ended = self.state.ended
        self.state.apply(event)
        span = self._open.get(event.task_id)
        match event:
            case ev.LeadAsked():
                self._begin(event, event.purpose, event.attempt)
            case ev.UsageReported():
                self.usages.append(event)
                ours = span and span.member_id == event.member_id
                (span.usages if span and ours else self.late).append(event.usage)
            case ev.ToolCalled() if span:
                span.tools.append(ToolSpan(event))
            case ev.ToolReturned() if span:
                for tool in reversed(span.tools):
                    if tool.called.call_id == event.call_id and tool.returned is None:
                        tool.returned = event
                        break
            case ev.Notice():
                self.warnings.append(event.message)
            case ev.RunResumed():
                self._resume(event, ended)
            case _ if kind := _BEGINNINGS.get(type(event)):
                tasks = self.state.board.tasks
                self._begin(event, kind, tasks[event.task_id].attempts if event.task_id else 1)
            case _ if span and type(event) in _ENDINGS:
                self._end(span, event)

    def _begin(self, event: ev.Event, kind: Kind, attempt: int) -> None:
        at, redo = self.state.running_seconds, event.task_id in self.state.board.redos
        if kind == "work" and event.task_id in self.state.board.outputs:
            kind = "output"
        span = Span(kind, event.member_id or ev.ENGINE, event.task_id, attempt, redo, at, at)
        self.spans.append(span)
        self._open[event.task_id] = span
        if isinstance(event, ev.TaskStarted):
            self._unjudged[event.task_id].append(span)

    def _end(self, span: Span, event: ev.Event) -> None:
        del self._open[event.task_id]
        span.end = self.state.running_seconds
        span.outcome, words = _ENDINGS[type(event)]
        span.checks, span.diff = getattr(event, "checks", ()), getattr(event, "diff", None)
        # A failed check's feedback only repeats its output.
        span.text = "" if span.checks else getattr(event, words, None) or ""
        span.reply = getattr(event, "reply", None)
        if span.kind == "plan":
            span.plan = getattr(event, "tasks", None)
        if not all(check.passed for check in span.checks):
            span.outcome = "rejected"
        if isinstance(event, ev.TaskFailed | ev.TaskRejected | ev.TaskBounced):
            for work in self._unjudged.pop(event.task_id, ()):
                work.wasted = True

    def _resume(self, event: ev.RunResumed, ended: ev.RunEnded | None) -> None:
        at = event.running_seconds
        # Calls that a crash cut short are recorded as such only now, however much later that is.
        for span in self.spans:
            span.end = min(span.end, at)
        reason = ended.stop_reason if ended else "interrupted"
        self.pauses.append(Pause(at, max(event.time - at - self._origin, 0), reason))
        self._origin = event.time - at
        self.seats |= {seat.id: seat for seat in event.members}
