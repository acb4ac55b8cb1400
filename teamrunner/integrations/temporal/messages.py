"""What clients, the workflow and its activities send each other.

Histories keep these names and fields, so a later version must still read them. Each message
travels as JSON text, which every data converter can carry. A run's events travel beside them as
pages, which are texts with one event on each line.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from teamrunner.core.budget import Amount, Budget
from teamrunner.core.events import BudgetLeft, Event, Notice, RunStarted, parse_event
from teamrunner.core.roster import MemberInfo, TeamConfig, Verification
from teamrunner.core.stages import CallRequest
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TeamTask

VERSION = 2
# With the version in their names, no worker can take a run or a call that it would misread.
WORKFLOW = "teamrunner.run.v2"
CALL_ACTIVITY = "teamrunner.call.v2"
# This one is the same in all versions: it compares them, and refuses the run with the reason.
OPEN_ACTIVITY = "teamrunner.open"
BOARD_QUERY = "board"
CREDIT_UPDATE = "credit"

HEARTBEAT_TIMEOUT = 30.0
_EVENTS_IN_A_PAGE = 2_000


class RunInput(BaseModel):
    """The workflow's input. The pages of the run so far follow it.

    The last two fields are set only by the workflow, when it continues as new. `losses` counts
    the workers that went silent, by call id.
    """

    version: int
    run_id: str
    goal: str
    tasks: tuple[PlannedTask, ...] | None = None
    budget: Budget | None = None
    output_schema: dict[str, Any] | None = None
    metadata: dict[str, Any] = {}
    heartbeat_timeout: float | None = None
    losses: dict[str, int] = {}


class Refusal(BaseModel):
    """Why a run could not be opened: because of its plan, or else its set-up."""

    message: str
    of_the_plan: bool = False


class RunOutput(BaseModel):
    """The workflow's result. A run that was refused keeps the pages that it came with."""

    pages: list[str]
    refusal: Refusal | None = None


class OpenOutput(BaseModel):
    """What a worker's set-up brings to a run. `started` is for a new run only."""

    refusal: Refusal | None = None
    started: RunStarted | None = None
    members: tuple[MemberInfo, ...] = ()
    budget: Budget | None = None
    notices: list[Notice] = []
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT


class CallInput(BaseModel):
    """One call, and the rules of its run. If it is about no one task, the pages follow it.

    `serial` tells it from a lost call with the same id, whose worker may still be spending.
    """

    serial: int
    request: CallRequest
    run_id: str
    config: TeamConfig
    verification: Verification
    output_schema: dict[str, Any] | None
    room: BudgetLeft | None


class CallOutput(BaseModel):
    """What happened in a call, in order, and the event that ends it unless it was interrupted."""

    events: list[Event] = []
    ending: Event | None = None


class CreditRequest(BaseModel):
    """A call has `used` this much of its credit, and has `need` of this much beyond that.

    `number` counts the call's requests. A request that has to wait leaves nothing in the history,
    unless it is `recorded`.
    """

    serial: int
    number: int
    used: Amount
    need: Amount
    recorded: bool = False


class BoardOutput(BaseModel):
    tasks: list[TeamTask]


def pages_of(lines: Sequence[str]) -> list[str]:
    """Join events into pages. A full page never changes, so it is stored only once."""
    size = _EVENTS_IN_A_PAGE
    return ["\n".join(lines[start : start + size]) for start in range(0, len(lines), size)]


def lines_of(pages: Iterable[str]) -> list[str]:
    # Not splitlines, which also splits at characters that JSON leaves as they are.
    return [line for page in pages for line in page.split("\n")]


def state_of(pages: Sequence[str]) -> RunState | None:
    return RunState.fold(map(parse_event, lines_of(pages))) if pages else None
