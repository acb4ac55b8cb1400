"""What the scheduler asks of a driver, and what a driver tells it back."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from teamrunner.core.events import Activity, Remark, StopReason
from teamrunner.core.roster import Seat
from teamrunner.core.tasks import PlannedTask, TeamTask


class Purpose(Enum):
    PLAN = "plan"
    WORK = "work"
    REVIEW = "review"
    OUTPUT = "output"


@dataclass(slots=True, eq=False)
class Ask:
    """Call a member's executor, and answer with exactly one `Answered`, `Failed` or `Cut`.

    `repeat` counts the earlier reviews of the same attempt, or the lead's earlier replies.
    """

    purpose: Purpose
    seat: Seat
    task: TeamTask | None
    attempt: int
    prompt: str
    output_schema: dict[str, Any] | None = None
    repeat: int = 0


@dataclass(slots=True)
class Abort:
    """Cancel every call in flight."""


Command = Ask | Abort


@dataclass(slots=True)
class Answered:
    """An executor returned, whether or not with text."""

    ask: Ask
    reply: object


@dataclass(slots=True)
class Failed:
    """An executor raised or ran out of time."""

    ask: Ask
    error: str


@dataclass(slots=True)
class Cut:
    """A call ended early, or never began, because the run is stopping or the budget refused it."""

    ask: Ask
    out_of_budget: bool = False


@dataclass(slots=True)
class Reported:
    """Something happened inside a call."""

    ask: Ask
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


Signal = Answered | Failed | Cut | Reported | Remarked | Posted | Stop
