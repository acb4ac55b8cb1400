"""A task, its attempts, and the moves that it can make."""

from dataclasses import dataclass, field
from enum import StrEnum

from teamrunner.core.usage import NO_USAGE, Usage


class TaskStatus(StrEnum):
    """Where a task is on the board."""

    TODO = "todo"
    IN_PROGRESS = "in-progress"
    IN_REVIEW = "in-review"
    DONE = "done"
    REJECTED = "rejected"


# Every move that a task can make: the statuses that it leaves, and the one that it enters.
# The diagram in docs/architecture.md is tested against this table.
MOVES: dict[str, tuple[tuple[TaskStatus, ...], TaskStatus]] = {
    "claim": ((TaskStatus.TODO, TaskStatus.REJECTED), TaskStatus.IN_PROGRESS),
    "complete": ((TaskStatus.IN_PROGRESS,), TaskStatus.IN_REVIEW),
    "fail": ((TaskStatus.IN_PROGRESS,), TaskStatus.REJECTED),
    "release": ((TaskStatus.IN_PROGRESS,), TaskStatus.TODO),
    "approve": ((TaskStatus.IN_REVIEW,), TaskStatus.DONE),
    "reject": ((TaskStatus.IN_REVIEW,), TaskStatus.REJECTED),
}


@dataclass(frozen=True, slots=True)
class Verdict:
    """A judgement of a result. `feedback` goes to whoever tries again."""

    approved: bool
    feedback: str = ""


@dataclass(slots=True)
class Attempt:
    """One worker's go at a task: a `result` or an `error`, and the `verdict` on a result.

    `usage` is what the worker spent, and `review_usage` what judging the result did.
    """

    number: int
    member_id: str
    result: str | None = None
    error: str | None = None
    verdict: Verdict | None = None
    reviewer_id: str | None = None
    usage: Usage = NO_USAGE
    review_usage: Usage = NO_USAGE


@dataclass(slots=True)
class PlannedTask:
    """A task as a plan states it. `assignee` is the only worker who may do it, if any."""

    id: str
    description: str
    depends_on: tuple[str, ...] = ()
    assignee: str | None = None
    acceptance: str | None = None


@dataclass(slots=True)
class TeamTask:
    """A task on a board. Read it freely; only the board changes it.

    Attributes:
        assignee: The worker that the plan named, if any.
        assigned_to: The worker that has the task or had it last, else the assignee.
        result: The latest result, whatever its verdict.
        feedback: The feedback of the latest verdict.
        error: Why the latest attempt failed, or why it could not be reviewed.
        attempts: The length of `history`, which includes an attempt in progress.
    """

    id: str
    description: str
    depends_on: list[str] = field(default_factory=list)
    assignee: str | None = None
    acceptance: str | None = None
    status: TaskStatus = TaskStatus.TODO
    assigned_to: str | None = None
    result: str | None = None
    feedback: str | None = None
    error: str | None = None
    attempts: int = 0
    history: list[Attempt] = field(default_factory=list)
