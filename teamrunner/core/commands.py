"""What the scheduler asks of a driver, and what a driver tells it back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from teamrunner.core.events import Activity, Event, Notice, Remark, StopReason, WorkKept
from teamrunner.core.roster import MemberInfo
from teamrunner.core.tasks import CheckResult, PlannedTask, TeamTask, Verdict, attempt_id


class Purpose(Enum):
    PLAN = "plan"
    WORK = "work"
    REVIEW = "review"
    # Only in older recordings and Temporal histories: the lead's output, which stands unjudged.
    OUTPUT = "output"
    # The engine's own jobs, each with the signal that answers it.
    CHECK = "check"  # Checked
    FINAL_CHECKS = "final checks"  # Checked
    LAND = "land"  # Landed or Bounced
    APPROVE = "approve"  # PlanJudged
    TIDY = "tidy"  # Tidied; it comes last, and must be done even under cancellation


@dataclass(slots=True, eq=False)
class CallRequest:
    """Make one call, and answer with one signal: for a member `Answered`, `Failed` or `Cut`.

    `repeat` tells apart the calls of one purpose on one attempt; for work it is 1 in a redo.
    `steps` are what this call saved before it was cut short. To land, `prompt` is the message.
    `cuts` has the whole of each text that was cut in the prompt, by the name in its mark.
    """

    purpose: Purpose
    member: MemberInfo
    task: TeamTask | None
    attempt: int
    prompt: str
    output_schema: dict[str, Any] | None = None
    repeat: int = 0
    steps: tuple[Any, ...] = ()
    cuts: Mapping[str, str] = field(default_factory=dict)
    attempt_id: str | None = field(init=False)
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.attempt_id = attempt_id(self.task.id, self.attempt) if self.task else None
        self.id = call_id(self.purpose, self.attempt_id, self.repeat)


def call_id(purpose: Purpose, attempt_id: str | None, repeat: int) -> str:
    """Name a call by its place in the run, so that it has the same name after a crash."""
    name = f"{purpose.value}-{repeat + 1}" if repeat else purpose.value
    return f"{attempt_id}/{name}" if attempt_id else name


@dataclass(slots=True)
class Abort:
    """Cancel every call in flight."""


Command = CallRequest | Abort


@dataclass(slots=True)
class Answered:
    """An executor returned, whether or not with text."""

    ask: CallRequest
    reply: object


@dataclass(slots=True)
class Failed:
    """An executor raised or ran out of time."""

    ask: CallRequest
    error: str
    notes: str = ""
    refused: bool = False


@dataclass(slots=True)
class Cut:
    """A call ended early, or never began, because the run is stopping or the budget refused it."""

    ask: CallRequest
    out_of_budget: bool = False


@dataclass(slots=True)
class Checked:
    """The checks ran, up to the first that failed."""

    ask: CallRequest
    checks: tuple[CheckResult, ...]
    diff: str | None = None


@dataclass(slots=True)
class Landed:
    ask: CallRequest
    commit: str | None
    files: tuple[str, ...] = ()


@dataclass(slots=True)
class Bounced:
    """Approved work conflicts with the run's head, or fails a check once it is merged."""

    ask: CallRequest
    reason: str


@dataclass(slots=True)
class PlanJudged:
    ask: CallRequest
    verdict: Verdict


@dataclass(slots=True)
class Read:
    """A call ended in another process, which has already turned its end into an event."""

    ask: CallRequest
    event: Event


@dataclass(slots=True)
class Tidied:
    """Unlanded work was put somewhere safe."""

    ask: CallRequest
    events: Sequence[WorkKept | Notice]


@dataclass(slots=True)
class Reported:
    """Something happened inside a call."""

    ask: CallRequest
    activity: Activity


@dataclass(slots=True)
class Remarked:
    """The driver has something to put on record."""

    remark: Remark


@dataclass(slots=True)
class Posted:
    """Somebody put a task on the run's board."""

    task: PlannedTask


@dataclass(slots=True)
class Stop:
    """The run must end before its work does."""

    reason: StopReason
    error: str | None = None


Ending = Answered | Failed | Cut | Checked | Landed | Bounced | PlanJudged
Signal = Ending | Read | Tidied | Reported | Remarked | Posted | Stop
