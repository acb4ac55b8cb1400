"""What clients, the workflow and its activities send each other.

Histories keep these names and fields, so a later version must still read them. Each message
travels as JSON text, which every data converter can carry. A run's events travel beside them as
pages, which are texts with one event on each line.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from teamrunner.core.budget import Amount, Budget
from teamrunner.core.content import StoredFile
from teamrunner.core.events import (
    BudgetLeft,
    Event,
    GuidanceGiven,
    Notice,
    QuestionAnswered,
    RunStarted,
    parse_event,
)
from teamrunner.core.inbox import Message
from teamrunner.core.questions import AskedQuestion, Question
from teamrunner.core.roster import MemberInfo, Revision, TeamConfig, Verification
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TeamTask

VERSION = 2
# With the version in their names, no worker can take a run or a call that it would misread.
WORKFLOW = "teamrunner.run.v2"
CALL_ACTIVITY = "teamrunner.call.v2"
# This one is the same in all versions: it compares them, and refuses the run with the reason.
OPEN_ACTIVITY = "teamrunner.open"
# For clients.
BOARD_QUERY = "board"
QUESTIONS_QUERY = "questions"
EVENTS_QUERY = "events"
INBOX_UPDATE = "inbox"
RESUME_UPDATE = "resume"
# For calls.
CREDIT_UPDATE = "credit"
REPORT_UPDATE = "report"
STEPS_SIGNAL = "steps"
NEWS_QUERY = "news"
# The type of a validator's error that means "send it again in a moment".
NOT_NOW = "NotNow"
# In the memo while the workflow is open and its run is stopped: the stop reason.
STOPPED_MEMO = "stopped"
# In the memo: the `seq` at which there was last news for a call. To read it takes no worker.
NEWS_MEMO = "news"
# In the memo: `long` once calls are to report no more than they must, and `full` once a session
# is to end after its step, and go on in the next history.
HISTORY_MEMO = "history"

HEARTBEAT_TIMEOUT = 30.0
_EVENTS_IN_A_PAGE = 2_000


class CallOptions(BaseModel):
    """What a client has given for all of a run's calls. `context` is JSON text."""

    context: str | None = None
    asks_about_plans: bool = False


class RunInput(BaseModel):
    """The workflow's input. The pages of the run so far follow it.

    Attributes:
        message: The follow-up to resume with.
        unread: What was sent to the run while it was stopped.
        stopped: Whether the workflow is only to keep the run and its inbox, until it is resumed.
        heartbeat_timeout: Set once the run is open, so that a new history does not open it again.
        losses: How many workers went silent, by call id.
    """

    version: int
    run_id: str
    goal: str
    tasks: tuple[PlannedTask, ...] | None = None
    budget: Budget | None = None
    output_schema: dict[str, Any] | None = None
    metadata: dict[str, Any] = {}
    options: CallOptions = CallOptions()
    message: str | None = None
    unread: list[Message] = []
    stopped: bool = False
    heartbeat_timeout: float | None = None
    losses: dict[str, int] = {}
    attachments: tuple[StoredFile, ...] = ()


class Refusal(BaseModel):
    """Why a run could not be opened: because of its plan, or else its set-up."""

    message: str
    of_the_plan: bool = False


class RunOutput(BaseModel):
    """The workflow's result. A run that was refused keeps the pages that it came with."""

    pages: list[str]
    refusal: Refusal | None = None
    options: CallOptions = CallOptions()
    unread: list[Message] = []


class OpenOutput(BaseModel):
    """What a worker's set-up brings to a run. `started` is for a new run only."""

    refusal: Refusal | None = None
    started: RunStarted | None = None
    members: tuple[MemberInfo, ...] = ()
    budget: Budget | None = None
    notices: list[Notice] = []
    revision: Revision | None = None
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT


class News(BaseModel):
    """What the workflow tells a call.

    Attributes:
        seq: That of the run's latest event.
        questions: Questions of the call, as they now stand.
        guidance: The run's guidance, from where the call has read to.
        leave: Whether it is to end now: it only waits for the inbox, or was taken for lost.
    """

    seq: int = 0
    questions: list[AskedQuestion] = []
    guidance: list[GuidanceGiven] = []
    leave: bool = False


class CallInput(BaseModel):
    """One call, and the rules of its run. If it is about no one task, the pages follow it.

    `serial` tells it from a lost call with the same id, whose worker may still be spending.
    `other_tasks` are those that it may leave notes for, each with the start of its description.
    `answered` are the ids that a new question must not take.
    """

    serial: int
    request: CallRequest
    run_id: str
    config: TeamConfig
    verification: Verification
    output_schema: dict[str, Any] | None
    room: BudgetLeft | None
    began: float
    was_interrupted: bool
    options: CallOptions
    news: News
    other_tasks: dict[str, str]
    answered: list[str]
    attachments: tuple[StoredFile, ...] = ()


class Report(BaseModel):
    """What has happened in a call, after the first `start` of its events.

    Attributes:
        message: An approver's answer or a member's note, which the workflow may refuse.
        question_ids: The questions that it wants news of.
        guidance_read: How much of the run's guidance it has.
        sent: When it was sent as a signal, by the worker's clock.
    """

    serial: int
    sent: float | None = None
    start: int = 0
    events: list[Event] = []
    message: QuestionAnswered | GuidanceGiven | None = None
    question_ids: list[str] = []
    guidance_read: int = 0


class CallOutput(BaseModel):
    """A call's last events, as in `Report`, and the one that ends it unless it was interrupted."""

    start: int = 0
    events: list[Event] = []
    ending: Event | None = None


class CreditRequest(BaseModel):
    """A call has `used` this much of its credit, and has `need` of this much beyond that.

    `number` counts the call's requests. To repeat one that has to wait adds nothing to the history.
    """

    serial: int
    number: int
    used: Amount
    need: Amount


class BoardOutput(BaseModel):
    tasks: list[TeamTask]


class QuestionsOutput(BaseModel):
    questions: list[Question]


def pages_of(lines: Sequence[str]) -> list[str]:
    """Join events into pages. A full page never changes, so it is stored only once."""
    size = _EVENTS_IN_A_PAGE
    return ["\n".join(lines[start : start + size]) for start in range(0, len(lines), size)]


def lines_of(pages: Iterable[str]) -> list[str]:
    # Not splitlines, which also splits at characters that JSON leaves as they are.
    return [line for page in pages for line in page.split("\n")]


def place_after(lines: Sequence[str], seq: int) -> int:
    """Return the index of the first event whose `seq` is above this one."""
    return bisect_right(lines, seq, key=lambda line: parse_event(line).seq)


def state_of(pages: Sequence[str]) -> RunState | None:
    return RunState.fold(map(parse_event, lines_of(pages))) if pages else None
