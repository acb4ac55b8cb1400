"""What clients, the workflow and its activities tell each other.

Histories keep these names and fields, so a later version must go on reading them. Each message
travels as JSON text, which every data converter can carry.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from teamrunner.core.budget import Amount, Budget
from teamrunner.core.commands import CallRequest
from teamrunner.core.events import BudgetLeft, Event, Notice, RunStarted, parse_event
from teamrunner.core.roster import MemberInfo, TeamConfig, Verification
from teamrunner.core.state import RunState
from teamrunner.core.tasks import PlannedTask, TeamTask

VERSION = 1
WORKFLOW = "teamrunner.run"
OPEN = "teamrunner.open"
CALL = "teamrunner.call"
BOARD = "board"
DRAW = "draw"

HEARTBEAT_TIMEOUT = 30.0
_EVENTS_IN_A_CHAPTER = 2_000


class Order(BaseModel):
    """The workflow's input, which the chapters of the run so far follow.

    `heartbeat_timeout` and `lost` are set only by the run itself, when it continues as new.
    `version` is that of all these messages, so a worker can refuse a later client's run.
    """

    version: int = 1
    run_id: str
    goal: str
    tasks: tuple[PlannedTask, ...] | None = None
    budget: Budget | None = None
    output_schema: dict[str, Any] | None = None
    metadata: dict[str, Any] = {}
    heartbeat_timeout: float | None = None
    lost: dict[str, int] = {}


class Refusal(BaseModel):
    """Why a run could not be opened."""

    message: str
    of_the_plan: bool = False


class Opened(BaseModel):
    """What a worker's set-up brings to a run. `started` is for a new run only."""

    refusal: Refusal | None = None
    started: RunStarted | None = None
    members: tuple[MemberInfo, ...] = ()
    budget: Budget | None = None
    notices: list[Notice] = []
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT


class Job(BaseModel):
    """One call. The run's chapters follow it if it is about the whole run."""

    run_id: str
    config: TeamConfig
    verification: Verification
    output_schema: dict[str, Any] | None
    ask: CallRequest
    room: BudgetLeft | None


class Report(BaseModel):
    """What happened in a call, in order. The last event is its end."""

    events: list[Event]


class Draw(BaseModel):
    """A call that has `used` this much of its slice has `need` of this much beyond it."""

    activity_id: str
    number: int
    used: Amount
    need: Amount
    insists: bool = False


class Tasks(BaseModel):
    tasks: list[TeamTask]


class Outcome(BaseModel):
    """The workflow's result. A run that was refused keeps the chapters that it came with."""

    chapters: list[str]
    refusal: Refusal | None = None


def chapters_of(lines: Sequence[str]) -> list[str]:
    """Part a run's events into texts. A full one never changes, so it is stored only once."""
    size = _EVENTS_IN_A_CHAPTER
    return ["\n".join(lines[start : start + size]) for start in range(0, len(lines), size)]


def lines_of(chapter: str) -> list[str]:
    # Not splitlines, which also splits at characters that JSON leaves as they are.
    return chapter.split("\n")


def state_of(chapters: Iterable[str]) -> RunState | None:
    events = [parse_event(line) for chapter in chapters for line in lines_of(chapter)]
    return RunState.fold(events) if events else None
