"""A recording, and its file. A change that an older version would misread needs a new `FORMAT`."""

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from teamrunner.core.errors import TeamRunnerError
from teamrunner.core.events import ToolCalled, ToolReturned, UsageReported
from teamrunner.core.usage import Usage
from teamrunner.llm.protocol import Stop as ReplyStop
from teamrunner.llm.protocol import ToolCall
from teamrunner.workspace.saving import draft_beside, replace_file

FORMAT = 1
MAX_BYTES = 100_000_000
# Of all prompts together, counting again what a step keeps of the one before.
MAX_PARTS = 10_000_000
_MAX_RESTARTS = 1_000
_MARK = "teamrunner_recording"
_HEAD_BYTES = 1_000

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0)]
# A piece of what was asked: what it is, its text and, unless that is all theirs, the user's share.
Part = tuple[str, str] | tuple[str, str, str]
Kind = Literal["model", "executor", "tool"]
Report = UsageReported | ToolCalled | ToolReturned


class RecordingError(TeamRunnerError):
    """A recording cannot be read or written."""


@dataclass(slots=True)
class Reply:
    text: str
    tool_calls: Many[ToolCall] = field(default_factory=list)
    stop: ReplyStop = "end"
    usage: Usage | None = None
    is_error: bool = False


@dataclass(slots=True)
class Failure:
    kind: Literal[
        "budget", "fatal_llm", "overflow", "refusal", "bad_request", "llm", "fatal", "error"
    ]
    message: str
    billed: bool = True
    notes: str = ""


@dataclass(slots=True, kw_only=True)
class Step:
    """One call. With neither a `reply` nor a `failure`, it was cancelled.

    It was asked the first `kept` parts of what the step before was, and then `asked`. `at` is its
    place among all that happened in the run.
    """

    kind: Kind
    at: Count
    kept: Count = 0
    asked: Many[Part]
    restarts: Annotated[int, Field(ge=0, le=_MAX_RESTARTS)] = 0
    reports: Many[Report] = field(default_factory=list)
    reply: Reply | None = None
    failure: Failure | None = None
    # It was cancelled with no request on its way, so it cost nothing.
    unsent: bool = False


@dataclass(slots=True, kw_only=True)
class Calls:
    """The calls that were made, and the runs that were started, in one place."""

    steps: Many[Step] = field(default_factory=list)
    runs: Many["Run"] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Job(Calls):
    """One thing that the scheduler asked for."""

    member: str
    purpose: str
    task: str | None = None
    attempt: int
    repeat: int = 0
    at: Count
    ending: Literal["ended", "timeout", "cut"] = "ended"


@dataclass(slots=True)
class Stop:
    """Where a run was stopped before its work ended."""

    at: Count
    reason: Literal["timeout", "cancelled", "error"]


@dataclass(slots=True)
class Run:
    team: str
    run_id: str
    goal: str | None
    stop: Stop | None = None
    jobs: Many[Job] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Recording(Calls):
    """`made_by` is the fingerprint of the teamrunner that worded its prompts."""

    made_by: str = ""
    live_members: Many[str] = field(default_factory=list)
    recorded_tools: Many[str] = field(default_factory=list)


def load(path: Path) -> Recording:
    """Read a recording, or raise `RecordingError`."""
    try:
        if not path.is_file():
            raise RecordingError(f"there is no recording at {path}; make one with record()")
        if path.stat().st_size > MAX_BYTES:
            raise RecordingError(f"{path} has over {MAX_BYTES:,} bytes; record a shorter run")
        data = from_json(path.read_bytes().removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise _damaged(path, f"it is not valid JSON: {error}") from None
    version = data.get(_MARK) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise RecordingError(f"{path} is not a recording; make one with record()")
    if version > FORMAT:
        raise RecordingError(
            f"{path} has format {version}, and this teamrunner reads up to {FORMAT}; "
            "upgrade it, or record again"
        )
    try:
        recording = _adapter().validate_python(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise _damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if problem := _problem(recording):
        raise _damaged(path, problem)
    return recording


def make_room(path: Path) -> None:
    """Raise `RecordingError` now, before any call is paid for, if saving here would fail."""
    try:
        if path.exists() and not (path.is_file() and _may_be_replaced(path)):
            raise RecordingError(f"{path} is there and is not a recording; choose another path")
        path.parent.mkdir(parents=True, exist_ok=True)
        (probe := draft_beside(path)).touch()
        probe.unlink()
    except OSError as error:
        raise RecordingError(f"cannot write {path}: {error.strerror}") from None


def save(recording: Recording, path: Path, scrub: Callable[[str], str]) -> None:
    """Replace the file all at once. Every text in it goes through `scrub`."""
    plain = _adapter().dump_python(recording, exclude_defaults=True, warnings=False)
    whole = {_MARK: FORMAT, **_scrubbed(plain, scrub)}
    data = json.dumps(whole, ensure_ascii=False, indent=1).encode() + b"\n"
    problem = f"it has over {MAX_BYTES:,} bytes" if len(data) > MAX_BYTES else _problem(recording)
    if problem:
        raise RecordingError(f"cannot write {path}: {problem}; record a shorter run")
    try:
        replace_file(path, data)
    except OSError as error:
        raise RecordingError(f"cannot write {path}: {error.strerror}") from None


def places(calls: Calls) -> Iterator[Calls]:
    """Yield this place, and each job at any depth inside it."""
    yield calls
    for run in calls.runs:
        for job in run.jobs:
            yield from places(job)


@cache
def _adapter() -> TypeAdapter[Recording]:
    return TypeAdapter(Recording)


def _problem(recording: Recording) -> str | None:
    total = 0
    for place in places(recording):
        parts = 0
        for step in place.steps:
            if step.kept > parts:
                return "a step goes on from a prompt that is not there"
            parts = step.kept + len(step.asked)
            total += parts
    return f"its prompts have over {MAX_PARTS:,} parts" if total > MAX_PARTS else None


def _damaged(path: Path, problem: str) -> RecordingError:
    return RecordingError(f"{path} is damaged ({problem:.300}); restore it, or record again")


def _may_be_replaced(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head.strip() or f'"{_MARK}"'.encode() in head


def _scrubbed(value: Any, scrub: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        # What is long comes last, so that a person sees first whose it is.
        names = sorted(value, key=lambda name: name in ("steps", "runs"))
        return {name: _scrubbed(value[name], scrub) for name in names}
    if isinstance(value, list | tuple):
        return [_scrubbed(each, scrub) for each in value]
    return scrub(value) if isinstance(value, str) else value
