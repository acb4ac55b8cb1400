"""Everything that happens in a run. Its state is the fold of these, in order of `seq`."""

from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from teamrunner.core.budget import Budget
from teamrunner.core.content import StoredFile
from teamrunner.core.questions import Answer, Question
from teamrunner.core.roster import MemberInfo, Revision, TeamConfig, Verification
from teamrunner.core.tasks import CheckResult, Likeness, PlannedTask, TeamTask
from teamrunner.core.usage import Usage

StopReason = Literal[
    "done",
    "waiting",
    "max_rounds",
    "blocked",
    "checks_failed",
    "low_assurance",
    "plan_refused",
    "budget",
    "timeout",
    "cancelled",
    "error",
]
Next = Literal["draw", "test", "agreed", "chosen"]

# The tool under which a model's own searches of the web are reported.
WEB_SEARCH = "web_search"
# The `member_id` of what happens inside checks and the engine's other jobs.
ENGINE = "(engine)"


@dataclass(slots=True, kw_only=True)
class BaseEvent:
    """What every event has.

    Attributes:
        time: Seconds since the epoch.
        attempt_id: The `id` of the task's attempt that this is about, if any.
        call: The id of the call that this begins, ends or happens in, as `current_call().id` has
            it. A call that is interrupted and made again keeps its id.
    """

    run_id: str = ""
    seq: int = 0
    time: float = 0.0
    task_id: str | None = None
    member_id: str | None = None
    attempt_id: str | None = None
    call: str | None = None

    def to_json(self) -> str:
        """Return one line of JSON, which `parse_event` reads back."""
        return _adapter().dump_json(self).decode()


@dataclass(slots=True, kw_only=True)
class TaskEvent(BaseEvent):
    task_id: str = field()


@dataclass(slots=True, kw_only=True)
class MemberEvent(BaseEvent):
    # An executor leaves this out of what it reports, and the scheduler fills it in.
    member_id: str = ""


@dataclass(slots=True, kw_only=True)
class MemberTaskEvent(TaskEvent):
    member_id: str = field()


@dataclass(slots=True)
class RunStarted(BaseEvent):
    """The first event. `tasks` were on the board before the run, and `plan` is a ready one.

    `account` and `workspace` are those that were given to this run, if any.
    """

    goal: str
    team: str
    config: TeamConfig
    members: tuple[MemberInfo, ...]
    tasks: tuple[TeamTask, ...]
    output_schema: dict[str, Any] | None
    metadata: dict[str, Any]
    budget: Budget | None = None
    plan: tuple[PlannedTask, ...] | None = None
    verification: Verification = field(default_factory=Verification)
    account: str | None = None
    workspace: str | None = None
    attachments: tuple[StoredFile, ...] = ()
    type: Literal["run_started"] = "run_started"


@dataclass(slots=True)
class RunResumed(BaseEvent):
    """A stored run was resumed, with these members and this budget for its whole life."""

    members: tuple[MemberInfo, ...]
    budget: Budget | None
    running_seconds: float
    revision: Revision | None = None
    type: Literal["run_resumed"] = "run_resumed"


@dataclass(slots=True)
class FollowedUp(BaseEvent):
    """The run was resumed with a message, which asks for more than its goal did."""

    message: str
    type: Literal["followed_up"] = "followed_up"


@dataclass(slots=True)
class LeadAsked(MemberEvent):
    """The lead began to write a plan. Only a stored run can have the `purpose` "output"."""

    purpose: Literal["plan", "output"]
    attempt: int
    type: Literal["lead_asked"] = "lead_asked"


@dataclass(slots=True)
class LeadFailed(MemberEvent):
    """The lead raised, or its reply was of no use. `reply` is cut if it was long."""

    reason: str
    reply: str | None
    type: Literal["lead_failed"] = "lead_failed"


@dataclass(slots=True)
class PlanProposed(BaseEvent):
    """The lead wrote a plan, which needs approval."""

    tasks: tuple[PlannedTask, ...]
    type: Literal["plan_proposed"] = "plan_proposed"


@dataclass(slots=True)
class ApprovalAsked(BaseEvent):
    """The plan went to approval. The `question_asked` that follows has the id to answer by."""

    tasks: tuple[PlannedTask, ...]
    type: Literal["approval_asked"] = "approval_asked"


@dataclass(slots=True)
class PlanReturned(BaseEvent):
    """The plan was sent back to the lead."""

    feedback: str
    type: Literal["plan_returned"] = "plan_returned"


@dataclass(slots=True)
class Planned(BaseEvent):
    """The plan's tasks went onto the board."""

    tasks: tuple[PlannedTask, ...]
    type: Literal["planned"] = "planned"


@dataclass(slots=True)
class TaskPosted(TaskEvent):
    """A task was posted while the run owned the board: the lead's output, if the engine did so."""

    task: PlannedTask
    type: Literal["task_posted"] = "task_posted"


@dataclass(slots=True)
class TaskStarted(MemberTaskEvent):
    """A worker began an attempt or, if `candidate` is not 0, that candidate of it."""

    attempt: int
    candidate: int = 0
    type: Literal["task_started"] = "task_started"


@dataclass(slots=True)
class BaselineChecked(TaskEvent):
    """The lead's check was run before any work. Only one that fails here can vouch for the work."""

    check: CheckResult
    type: Literal["baseline_checked"] = "baseline_checked"


@dataclass(slots=True)
class TaskSubmitted(MemberTaskEvent):
    """A worker answered, and the task is in review."""

    result: str
    type: Literal["task_submitted"] = "task_submitted"


@dataclass(slots=True)
class TaskFailed(MemberTaskEvent):
    """A worker raised, ran out of time or gave no answer, which used the attempt.

    `notes` are what it left for the next one. `refused`: the model would not take the request.
    `blocked`: the `error` is why the task cannot be done, and there is no next attempt.
    """

    error: str
    notes: str = ""
    refused: bool = False
    blocked: bool = False
    type: Literal["task_failed"] = "task_failed"


@dataclass(slots=True)
class ChecksStarted(TaskEvent):
    """The engine began to check a result."""

    type: Literal["checks_started"] = "checks_started"


@dataclass(slots=True)
class ChecksPassed(TaskEvent):
    """A result passed every check. `diff` is its change, unless that was made in place."""

    checks: tuple[CheckResult, ...]
    diff: str | None
    type: Literal["checks_passed"] = "checks_passed"


@dataclass(slots=True)
class CandidateChecked(TaskEvent):
    """A candidate's checks ran. It has a `likeness` unless one failed, and then it is out."""

    candidate: int
    checks: tuple[CheckResult, ...]
    diff: str | None
    likeness: Likeness | None
    type: Literal["candidate_checked"] = "candidate_checked"


@dataclass(slots=True)
class CandidateDropped(TaskEvent):
    """A candidate's worker failed, or it was rejected while others are left. The attempt stays."""

    candidate: int
    reason: str
    type: Literal["candidate_dropped"] = "candidate_dropped"


@dataclass(slots=True)
class CandidatesCompared(TaskEvent):
    """What is next for a `candidate`: to `draw` it, to `test` it, or its review.

    It goes to review as `agreed`, or as `chosen` with no agreement.
    """

    outcome: Next
    candidate: int
    summary: str = ""
    type: Literal["candidates_compared"] = "candidates_compared"


@dataclass(slots=True)
class BlindTestsAsked(MemberTaskEvent):
    """A worker began to write tests for a task's code, none of which it is shown."""

    type: Literal["blind_tests_asked"] = "blind_tests_asked"


@dataclass(slots=True)
class BlindTestsWritten(MemberTaskEvent):
    """The worker's `reply`, cut if it was long, or else its `error`."""

    reply: str
    error: str | None = None
    type: Literal["blind_tests_written"] = "blind_tests_written"


@dataclass(slots=True)
class ReviewStarted(MemberTaskEvent):
    """A reviewer began to judge a result."""

    type: Literal["review_started"] = "review_started"


@dataclass(slots=True)
class ReviewFailed(MemberTaskEvent):
    """A reviewer raised or gave no clear verdict. The task is still in review."""

    reason: str
    type: Literal["review_failed"] = "review_failed"


@dataclass(slots=True)
class ReviewOutdated(MemberTaskEvent):
    """A reviewer gave a verdict without the user's latest guidance, so the review is made again."""

    type: Literal["review_outdated"] = "review_outdated"


@dataclass(slots=True)
class TaskApproved(TaskEvent):
    """The task is done or, if it is isolated, may land. `member_id` is the reviewer, if any."""

    feedback: str
    type: Literal["task_approved"] = "task_approved"


@dataclass(slots=True)
class TaskRejected(TaskEvent):
    """A reviewer or, with no `member_id`, a check turned the result down, using the attempt."""

    feedback: str
    checks: tuple[CheckResult, ...] = ()
    diff: str | None = None
    type: Literal["task_rejected"] = "task_rejected"


@dataclass(slots=True)
class LandingStarted(TaskEvent):
    """Approved work began to be merged into the workspace or the run's branch."""

    type: Literal["landing_started"] = "landing_started"


@dataclass(slots=True)
class TaskLanded(TaskEvent):
    """The task is done. `files` are those that it changed; with none, `commit` is `None`."""

    commit: str | None
    files: tuple[str, ...] = ()
    type: Literal["task_landed"] = "task_landed"


@dataclass(slots=True)
class TaskBounced(TaskEvent):
    """Approved work could not land, and goes back to `todo` for a redo that uses no attempt."""

    reason: str
    type: Literal["task_bounced"] = "task_bounced"


@dataclass(slots=True)
class WorkKept(TaskEvent):
    """The run is ending, and work that has not landed is kept: on `branch`, if it has one."""

    branch: str | None
    type: Literal["work_kept"] = "work_kept"


@dataclass(slots=True)
class WorkSaved(TaskEvent):
    """The task's change to its copy is in this blob, from which another machine can restore it."""

    blob: str
    type: Literal["work_saved"] = "work_saved"


@dataclass(slots=True)
class CallCut(MemberEvent):
    """A call was interrupted, which uses no attempt. A task in progress went back to `todo`."""

    out_of_budget: bool = False
    type: Literal["call_cut"] = "call_cut"


@dataclass(slots=True)
class OutputWritten(MemberEvent):
    """The lead's output is the run's, now that its task is done."""

    output: str
    type: Literal["output_written"] = "output_written"


@dataclass(slots=True)
class FinalChecksStarted(BaseEvent):
    """Every task is done, and the engine began to check the whole."""

    type: Literal["final_checks_started"] = "final_checks_started"


@dataclass(slots=True)
class FinalChecksEnded(BaseEvent):
    """The final checks ran, up to the first that failed."""

    checks: tuple[CheckResult, ...]
    type: Literal["final_checks_ended"] = "final_checks_ended"


@dataclass(slots=True)
class UsageReported(MemberEvent):
    """A call spent this much more. `forfeited` is a reservation that nobody could settle."""

    usage: Usage
    forfeited: Usage | None = None
    type: Literal["usage"] = "usage"


@dataclass(slots=True)
class TextDelta(MemberEvent):
    """A piece of a reply. With `restart`, the pieces of that reply so far are void."""

    text: str
    restart: bool = False
    type: Literal["text_delta"] = "text_delta"


@dataclass(slots=True)
class ToolCalled(MemberEvent):
    """A model asked for a tool. `arguments` is its JSON text, cut if it was long."""

    call_id: str
    tool: str
    arguments: str
    type: Literal["tool_called"] = "tool_called"


@dataclass(slots=True)
class ToolReturned(MemberEvent):
    """A tool call ended, or was refused. `output` is whole, up to 1,000,000 characters."""

    call_id: str
    tool: str
    output: str
    is_error: bool
    type: Literal["tool_returned"] = "tool_returned"


@dataclass(slots=True)
class StepSaved(MemberEvent):
    """In a journaled run, a session saved what it needs to resume from here. `step` is its own."""

    step: Any
    type: Literal["step_saved"] = "step_saved"


@dataclass(slots=True)
class QuestionAsked(MemberEvent):
    """A call needs a person's answer. `tool_keys` are the tool calls that it was asked inside."""

    question: Question
    tool_keys: tuple[str, ...] = ()
    type: Literal["question_asked"] = "question_asked"


@dataclass(slots=True)
class QuestionAnswered(BaseEvent):
    """A question got its one answer, from an approver or through the inbox."""

    question_id: str
    answer: Answer
    type: Literal["question_answered"] = "question_answered"


@dataclass(slots=True)
class CallWaiting(MemberEvent):
    """A call does nothing but wait for answers, and gave up its slot.

    `attended`: an approver is deciding one of them. If none is, only the inbox can answer.
    """

    question_ids: tuple[str, ...]
    attended: bool
    type: Literal["call_waiting"] = "call_waiting"


@dataclass(slots=True)
class CallContinued(MemberEvent):
    """A call has a slot, and went on with an answer or, unless `answered`, gave up on one."""

    question_id: str
    answered: bool = True
    type: Literal["call_continued"] = "call_continued"


@dataclass(slots=True)
class GuidanceGiven(BaseEvent):
    """The user's guidance or, with a `member_id`, that member's note: for one task, or for all."""

    text: str
    for_task: str | None = None
    type: Literal["guidance_given"] = "guidance_given"


@dataclass(slots=True)
class GuidanceRead(MemberEvent):
    """In mid-call, a session read what is for it among the run's first `count` pieces."""

    count: int
    type: Literal["guidance_read"] = "guidance_read"


@dataclass(slots=True)
class BudgetLeft(BaseEvent):
    """What the run may still spend. `None` is no limit, and below 0 a limit that was passed."""

    tokens: float | None
    cost_usd: float | None
    calls: float | None
    type: Literal["budget_left"] = "budget_left"


@dataclass(slots=True)
class Notice(BaseEvent):
    """Something that does not stop the run, but that its owner should know."""

    message: str
    type: Literal["warning"] = "warning"


@dataclass(slots=True)
class RunStopping(BaseEvent):
    """No more calls will start. `interrupted`: the run's host stopped, and nobody meant it to."""

    reason: StopReason
    error: str | None
    interrupted: bool = False
    type: Literal["run_stopping"] = "run_stopping"


@dataclass(slots=True)
class RunEnded(BaseEvent):
    """The last event, until the run is resumed. `interrupted` is as in `run_stopping`."""

    stop_reason: StopReason
    error: str | None
    interrupted: bool = False
    type: Literal["run_ended"] = "run_ended"


# What an executor reports from inside a call.
Activity = UsageReported | TextDelta | ToolCalled | ToolReturned | StepSaved | GuidanceRead
# What a call that asks a person, or leaves a note, reports.
Asking = QuestionAsked | CallWaiting | CallContinued | GuidanceGiven
# What a driver reports about the run as a whole.
Remark = BudgetLeft | Notice | WorkSaved | BaselineChecked

_Planning = LeadAsked | LeadFailed | PlanProposed | ApprovalAsked | PlanReturned | Planned
_Working = TaskPosted | TaskStarted | TaskSubmitted | TaskFailed
_Checking = ChecksStarted | ChecksPassed | BlindTestsAsked | BlindTestsWritten
_Comparing = CandidateChecked | CandidateDropped | CandidatesCompared
_Judging = ReviewStarted | ReviewFailed | ReviewOutdated | TaskApproved | TaskRejected
_Landing = LandingStarted | TaskLanded | TaskBounced | WorkKept
_Finishing = OutputWritten | FinalChecksStarted | FinalChecksEnded
_Lifetime = RunStarted | RunResumed | FollowedUp | CallCut | RunStopping | RunEnded

_Stages = _Planning | _Working | _Checking | _Comparing | _Judging | _Landing | _Finishing

Event = _Lifetime | _Stages | Activity | Asking | QuestionAnswered | Remark


@cache
def _adapter() -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[Event, Field(discriminator="type")])


def parse_event(text: str | bytes) -> Event:
    """Read what `to_json` wrote. Raises `ValueError` for anything else."""
    event: Event = _adapter().validate_json(text)
    return event
