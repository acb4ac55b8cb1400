"""The stages that work passes through, as a table, and the request for one call of a stage.

Every call of a run is one stage of one task, or of the run as a whole. One event begins it, and
one ends it: an event of its row here, or `CallCut`. `state.py` applies those events,
`scheduler.py` decides which call is next, and `requests.py` says what the call is asked.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from teamrunner.core import events as ev
from teamrunner.core.roster import MemberInfo, TeamRole, Verification
from teamrunner.core.tasks import TeamTask, attempt_id


class Purpose(StrEnum):
    """The name of a stage."""

    WORK = "work"
    BLIND_TESTS = "blind tests"
    CHECK = "check"
    REVIEW = "review"
    LAND = "land"
    PLAN = "plan"
    APPROVE = "approve"
    FINAL_CHECKS = "final checks"


@dataclass(frozen=True, slots=True)
class Stage:
    """Whose calls these are (`None` is the engine), and the events that begin and end one."""

    purpose: Purpose
    role: TeamRole | None
    begins: type[ev.Event]
    passes: tuple[type[ev.Event], ...]
    fails: tuple[type[ev.Event], ...]
    applies: Callable[[Verification, TeamTask], bool] = lambda verification, task: True


# A task that passes one stage waits for the next that applies to it, and is done after the last.
# The lead's output is a task too.
TASK_STAGES = (
    Stage(
        Purpose.WORK,
        TeamRole.WORKER,
        ev.TaskStarted,
        (ev.TaskSubmitted,),
        (ev.TaskFailed, ev.CandidateDropped),
    ),
    Stage(
        Purpose.BLIND_TESTS,
        TeamRole.WORKER,
        ev.BlindTestsAsked,
        (ev.BlindTestsWritten,),
        (),
        # A task comes here only once a check has found that its candidate is code.
        lambda verification, task: False,
    ),
    Stage(
        Purpose.CHECK,
        None,
        ev.ChecksStarted,
        (ev.ChecksPassed,),
        (ev.TaskRejected, ev.CandidateChecked, ev.CandidateDropped),
        # This stage also records what changed in a copy, and what a candidate is like.
        lambda verification, task: bool(
            task.check
            or verification.checks
            or verification.isolated
            or verification.examples
            or verification.quorum
        ),
    ),
    Stage(
        Purpose.REVIEW,
        TeamRole.REVIEWER,
        ev.ReviewStarted,
        (ev.TaskApproved,),
        (ev.TaskRejected, ev.ReviewFailed, ev.ReviewOutdated, ev.CandidateDropped),
    ),
    Stage(
        Purpose.LAND,
        None,
        ev.LandingStarted,
        (ev.TaskLanded,),
        (ev.TaskBounced, ev.TaskRejected),
        lambda verification, task: verification.isolated,
    ),
)
# These are about no one task, and no task starts while one of them is in flight.
RUN_STAGES = (
    Stage(
        Purpose.PLAN,
        TeamRole.LEAD,
        ev.LeadAsked,
        # A migrated run may have the lead write the output in such a call.
        (ev.PlanProposed, ev.Planned, ev.OutputWritten),
        (ev.LeadFailed,),
    ),
    Stage(Purpose.APPROVE, None, ev.ApprovalAsked, (ev.Planned,), (ev.PlanReturned,)),
    Stage(Purpose.FINAL_CHECKS, None, ev.FinalChecksStarted, (ev.FinalChecksEnded,), ()),
)
STAGES = (*TASK_STAGES, *RUN_STAGES)


@dataclass(frozen=True, slots=True)
class GoalContext:
    """What a check needs of the run, to run one task's code.

    Attributes:
        amended: Whether the user has said more since, which may overrule the goal's examples.
        alone: Whether the task is the run's only one.
        to_come: The descriptions of other tasks that are not done yet.
        given: The results that the task was given.
    """

    goal: str
    amended: bool
    alone: bool
    to_come: tuple[str, ...]
    given: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Orders:
    """Where a review may find a requirement: in the task's `own` words, or else in the `goal`.

    A part of the goal that the `others`, the other tasks, ask for is no requirement of this one.
    """

    own: str
    goal: str
    others: tuple[str, ...]


@dataclass(slots=True, eq=False)
class CallRequest:
    """All that is needed to make one call, in this process or another.

    Attributes:
        attempt: The task's attempt, or the lead's try at a plan.
        prompt: What a member is asked, or the commit message of a landing.
        repeat: How many calls of this stage and attempt came before. For work, 1 is a redo.
        steps: What this call saved before it was interrupted.
        cuts: The whole of each text that was cut in the prompt, by the name in its mark.
        guidance_read: How much of the run's guidance there was when the prompt was written.
        needs_baseline: Whether the lead's check is to be run first, on the untouched workspace.
        candidate: Which of the attempt's candidates it is about, or 0.
        orders: Set for a review that must quote its evidence.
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
    guidance_read: int = 0
    needs_baseline: bool = False
    goal_context: GoalContext | None = None
    candidate: int = 0
    orders: Orders | None = None
    task_id: str | None = field(init=False)
    attempt_id: str | None = field(init=False)
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.task_id = self.task.id if self.task else None
        self.attempt_id = attempt_id(self.task.id, self.attempt) if self.task else None
        self.id = call_id(self.purpose, self.attempt_id, self.repeat, self.candidate)


def call_id(purpose: Purpose, attempt_id: str | None, repeat: int, candidate: int = 0) -> str:
    """Name a call by its place in the run, so that it has the same name after a crash.

    Journals and recordings hold these names, so to change them needs a new format of each.
    """
    name = f"{purpose}-{repeat + 1}" if repeat else f"{purpose}"
    if candidate:
        name = f"candidate-{candidate}/{name}"
    return f"{attempt_id}/{name}" if attempt_id else name
