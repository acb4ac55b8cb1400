"""A task, its attempts, and the verdicts on them."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Literal, get_args

from teamrunner.core.usage import NO_USAGE, Usage

# The kinds of evidence that work is right, from the weakest.
Assurance = Literal["unverified", "reviewed", "agreed", "checked"]
GRADES: tuple[Assurance, ...] = get_args(Assurance)


class TaskStatus(StrEnum):
    """Where a task is on the board."""

    TODO = "todo"
    IN_PROGRESS = "in-progress"
    IN_REVIEW = "in-review"
    DONE = "done"
    REJECTED = "rejected"


@dataclass(frozen=True, slots=True)
class Verdict:
    """A judgement of a result. `feedback` goes to whoever tries again.

    Raises `TypeError` unless `approved` is `True` or `False`, and `feedback` is text.
    """

    approved: bool
    feedback: str = ""

    def __post_init__(self) -> None:
        # A text such as "no" is true in Python, and must not pass for approval.
        if not (isinstance(self.approved, bool) and isinstance(self.feedback, str)):
            given = f"{type(self.approved).__name__} and {type(self.feedback).__name__}"
            raise TypeError(f"a Verdict takes True or False, and text, not {given}")


@dataclass(frozen=True, slots=True)
class CheckResult:
    """How one check went. `output` says so in a line, and then gives its feedback or output.

    Attributes:
        kind: `given` by the caller or the lead, or one of the free checks, which raise no grade.
        skipped: It could not run, and `output` says why. It counts as `passed`.
    """

    name: str
    passed: bool
    output: str = ""
    kind: Literal["given", "syntax", "examples"] = "given"
    skipped: bool = False


def feedback_of(checks: Iterable[CheckResult]) -> str:
    return "\n\n".join(check.output for check in checks if not check.passed)


@dataclass(slots=True)
class ToolUse:
    """A tool call that a worker really made. Without a return, the last two are `None`."""

    call_id: str
    tool: str
    arguments: str
    succeeded: bool | None = None
    output: str | None = None


@dataclass(frozen=True, slots=True)
class Likeness:
    """What a candidate is compared by.

    Attributes:
        kind: An `answer` has a `value`, and `code` has `outcomes`; it is `untested` until there
            are blind tests. `prose` is all that cannot be compared, and `void` what should have
            been, such as code that loops. For those two, `why` gives the reason.
        detail: What an answer may leave unsaid, such as its unit.
        functions: The signatures of the functions that the code is tried by.
        outcomes: By call, the value that came of it, or `None` for an error.
        tests: How many there are for its functions: the goal's examples, and any blind ones.
        missed: How many of those the code does not meet.
        as_asked: Whether the task or the goal names these functions, and none that is missing.
    """

    kind: Literal["answer", "code", "untested", "prose", "void"]
    _: KW_ONLY
    value: str = ""
    detail: str = ""
    functions: tuple[str, ...] = ()
    outcomes: dict[str, str | None] = field(default_factory=dict)
    tests: int = 0
    missed: int = 0
    as_asked: bool = False
    why: str = ""


@dataclass(slots=True)
class Candidate:
    """One of the independent results that an attempt is made of, under a `Consensus`.

    Attributes:
        error: Why it has dropped out: its worker's error, a check's output or a review's feedback.
        blob: Where the run's store has its change.
    """

    number: int
    member_id: str
    _: KW_ONLY
    result: str | None = None
    error: str | None = None
    usage: Usage = NO_USAGE
    tool_calls: tuple[ToolUse, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    diff: str | None = None
    likeness: Likeness | None = None
    blob: str | None = None


@dataclass(slots=True)
class Attempt:
    """One worker's try at a task: a `result` or an `error`, and the `verdict` on a result.

    Attributes:
        id: What its events have as `attempt_id`.
        usage: What the worker spent.
        review_usage: What judging the result cost.
        diff: The change, unless it was made in place.
        redo: Why approved work could not land, if it was done again.
        redo_reply: What the worker said then.
        notes: After an `error`, what the worker left for the next attempt.
        refused: Whether the `error` is that the model would not take the request.
        blocked: Whether the `error` is the worker's reason why the task cannot be done.
        candidates: All that were drawn. The `result` is that of the one numbered `candidate`.
        blind_tests: What workers replied when asked for tests of code that they had not seen.
        agreed: Once a candidate has been chosen, whether an independent witness agrees with it.
        comparison: What comparing the candidates showed, in words.
    """

    number: int
    member_id: str
    _: KW_ONLY
    id: str = ""
    result: str | None = None
    error: str | None = None
    verdict: Verdict | None = None
    reviewer_id: str | None = None
    usage: Usage = NO_USAGE
    review_usage: Usage = NO_USAGE
    tool_calls: tuple[ToolUse, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    diff: str | None = None
    redo: str | None = None
    redo_reply: str | None = None
    notes: str = ""
    refused: bool = False
    blocked: bool = False
    candidates: tuple[Candidate, ...] = ()
    candidate: int = 0
    blind_tests: tuple[str, ...] = ()
    agreed: bool | None = None
    comparison: str = ""


def functions_of(attempt: Attempt) -> tuple[str, ...]:
    """Return the signatures that its candidates are compared by: the longest list, or the first."""
    likenesses = (each.likeness for each in attempt.candidates)
    return max((each.functions for each in likenesses if each), key=len, default=())


def attempt_id(task_id: str, number: int) -> str:
    return f"{task_id}#{number}"


@dataclass(slots=True)
class PlannedTask:
    """A task as a plan states it.

    `assignee` is the only worker who may do it, `check` a command that its result must pass, and
    `replaces` the failed tasks that it stands in for. With `combines`, its result stands in the
    output for those of its dependencies. With `changes_tests`, it may change existing tests and
    what runs them; otherwise the tests as they were before the run judge it too. `title` is the
    subject of its commit, if its work lands on a branch.
    """

    id: str
    description: str
    _: KW_ONLY
    depends_on: tuple[str, ...] = ()
    assignee: str | None = None
    acceptance: str | None = None
    check: str | None = None
    replaces: tuple[str, ...] = ()
    combines: bool = False
    changes_tests: bool = False
    title: str | None = None


@dataclass(slots=True)
class TeamTask:
    """A task on a board. Read it freely; only the board changes it.

    Attributes:
        assignee: The worker that the plan named, if any.
        combines: Whether its result stands in the output for those of its dependencies.
        changes_tests: Whether it may change existing tests and what runs them.
        title: The subject for its commit, if the plan gave one.
        assigned_to: The worker that has the task or had it last, else the assignee.
        result: The latest result, whatever its verdict.
        feedback: The feedback of the latest verdict.
        error: Why the latest attempt failed, or why it could not be reviewed.
        attempts: The length of `history`, which includes an attempt in progress.
        replaced_by: The tasks that a replan put in its place.
        branch: With worktrees, the run's branch once it has landed, else where its work is kept.
        commit: The commit that landed it, unless it changed nothing.
        lead_wrote_check: Whether `check` is a model's command, and so sees no secret files.
        baseline: How that command went before any work.
        assurance: Once it is done, the evidence for that: `unverified`, `reviewed`, `agreed` or
            `checked`.
        blocked: Whether its worker said that it cannot be done. `error` is the reason.
        blocked_by: The blocked tasks that it depends on, at any remove.
    """

    id: str
    description: str
    _: KW_ONLY
    depends_on: list[str] = field(default_factory=list)
    assignee: str | None = None
    acceptance: str | None = None
    check: str | None = None
    combines: bool = False
    changes_tests: bool = False
    title: str | None = None
    status: TaskStatus = TaskStatus.TODO
    assigned_to: str | None = None
    result: str | None = None
    feedback: str | None = None
    error: str | None = None
    attempts: int = 0
    history: list[Attempt] = field(default_factory=list)
    replaced_by: tuple[str, ...] = ()
    branch: str | None = None
    commit: str | None = None
    lead_wrote_check: bool = False
    baseline: CheckResult | None = None
    assurance: Assurance = "unverified"
    blocked: bool = False
    blocked_by: tuple[str, ...] = ()
