"""What a recording holds, and reading and writing its file.

A recording has runs, a run has calls by id, and a call has steps and the runs inside it. A step is
one request to a model, an executor or a tool. A change that an older version would misread needs a
new `FORMAT`.
"""

import base64
import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from teamrunner.core.content import Attachment
from teamrunner.core.errors import (
    BudgetExhausted,
    FatalError,
    LLMError,
    TaskBlocked,
    TeamConfigError,
    TeamRunnerError,
    UnfinishedError,
    describe,
    leaves,
    without_credentials,
)
from teamrunner.core.events import GuidanceGiven, ToolCalled, ToolReturned, UsageReported
from teamrunner.core.questions import Answer, Question
from teamrunner.core.usage import Usage
from teamrunner.llm.protocol import (
    BadRequestError,
    ContextOverflowError,
    FatalLLMError,
    OutageError,
    RefusalError,
    ToolCall,
    WebSearch,
    mark_billed,
    may_be_billed,
)
from teamrunner.llm.protocol import Stop as ReplyStop
from teamrunner.testing.migration import migrate
from teamrunner.tools.toolbox import explain
from teamrunner.workspace.saving import draft_beside, replace_file

FORMAT = 2
MAX_BYTES = 100_000_000
# Of all prompts together, counting again what a step keeps of the one before.
MAX_PARTS = 10_000_000
_MAX_RESTARTS = 1_000
_MARK = "teamrunner_recording"
_HEAD_BYTES = 1_000
# An exception is stored as the first of these that it is. No other class is made from a file.
_ERRORS: dict[Any, type[Exception]] = {
    "budget": BudgetExhausted,
    "outage": OutageError,
    "fatal_llm": FatalLLMError,
    "overflow": ContextOverflowError,
    "refusal": RefusalError,
    "bad_request": BadRequestError,
    "fatal": FatalError,
    "llm": LLMError,
    "blocked": TaskBlocked,
}

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0)]
# A part of a prompt: its label, its text and, unless the user wrote it all, the user's share.
Part = tuple[str, str] | tuple[str, str, str]
Kind = Literal["model", "executor", "tool"]
Report = UsageReported | ToolCalled | ToolReturned


class RecordingError(TeamRunnerError):
    """A recording cannot be read or written."""


@dataclass(slots=True)
class File:
    """An attachment. Text is kept as text, so that keys are taken out of it like any other."""

    media_type: str
    name: str = ""
    text: str = ""
    base64: str = ""

    @classmethod
    def of(cls, attachment: Attachment) -> Self:
        data, about = attachment.data, (attachment.media_type, attachment.name)
        try:
            return cls(*about, text=data.decode())
        except UnicodeDecodeError:
            return cls(*about, base64=base64.b64encode(data).decode())

    def attachment(self) -> Attachment:
        data = base64.b64decode(self.base64, validate=True) or self.text.encode()
        return Attachment(data, self.media_type, self.name)


@dataclass(slots=True)
class Reply:
    """What a model, an executor or a tool answered."""

    text: str
    tool_calls: Many[ToolCall] = field(default_factory=list)
    stop: ReplyStop = "end"
    usage: Usage | None = None
    is_error: bool = False
    attachments: Many[File] = field(default_factory=list)
    search: WebSearch | None = None


@dataclass(slots=True)
class Failure:
    """An exception, with all that a run would look at."""

    kind: Literal[
        "budget",
        "outage",
        "fatal_llm",
        "overflow",
        "refusal",
        "bad_request",
        "llm",
        "fatal",
        "blocked",
        "error",
    ]
    message: str
    billed: bool = True
    notes: str = ""

    @classmethod
    def of(cls, error: Exception) -> Self:
        errors = list(leaves(error))
        ours = (e for type_ in (FatalError, TaskBlocked) for e in errors if isinstance(e, type_))
        cause = next(ours, error)
        kinds = (name for name, type_ in _ERRORS.items() if isinstance(cause, type_))
        kind: Any = next(kinds, "error")
        try:
            # Uncut, so that a key is found whole, and the engine cuts it only once.
            message = "; ".join(map(explain, leaves(cause)))
        except Exception:  # Its own __str__ is broken.
            message = describe(cause)
        notes = next((each.notes for each in errors if isinstance(each, UnfinishedError)), "")
        return cls(kind, without_credentials(message), may_be_billed(error), notes)

    def exception(self) -> Exception:
        error = _ERRORS.get(self.kind, TeamRunnerError)(self.message)
        if self.notes:
            error = UnfinishedError(self.message, self.notes)
        mark_billed(error, self.billed)
        return error


@dataclass(slots=True, kw_only=True)
class Exchange:
    """One of three things, at the moment `at`: a question, a note, or a session's reading.

    Attributes:
        question: It has no id. Without an `answer`, it was still open when its call ended.
        by_approver: Whether the answer came from an approver, and not through the inbox.
        waited: Whether the call gave up its slot for it.
        read: The guidance that a session found, when the run had `count` pieces.
    """

    at: Count
    question: Question | None = None
    answer: Answer | None = None
    by_approver: bool = False
    waited: bool = False
    note: GuidanceGiven | None = None
    read: Many[GuidanceGiven] = field(default_factory=list)
    count: Count = 0

    @property
    def is_open(self) -> bool:
        return self.question is not None and self.answer is None


@dataclass(slots=True, kw_only=True)
class Step:
    """One request. With neither a `reply` nor a `failure`, it was cancelled.

    It was asked the first `kept` parts of what the step before was, and then `asked`. `at` is its
    moment: a count of all that had happened before in the recording.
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
    exchanges: Many[Exchange] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class ScopeRecord:
    """The steps that were taken and the runs that were started in one call, or outside any."""

    steps: Many[Step] = field(default_factory=list)
    runs: Many["RunRecord"] = field(default_factory=list)
    exchanges: Many[Exchange] = field(default_factory=list)

    def all_exchanges(self) -> list[Exchange]:
        return [*self.exchanges, *(each for step in self.steps for each in step.exchanges)]

    def steps_in_full(self) -> Iterator[tuple[Step, list[Part]]]:
        """Yield each step with all that it was asked."""
        parts: list[Part] = []
        for step in self.steps:
            parts = parts[: step.kept] + step.asked
            yield step, parts

    def scopes(self) -> Iterator["ScopeRecord"]:
        """Yield this, and each call at any depth inside it."""
        yield self
        for run in self.runs:
            for call in run.calls:
                yield from call.scopes()


@dataclass(slots=True, kw_only=True)
class CallRecord(ScopeRecord):
    """A call of a run, with the `id` that its events have. `at` is the moment of its end.

    Work that is `unjudged` was accepted with no check or review, so a replay makes none. A call
    that was `resumed` went on from saved steps.
    """

    id: str
    member: str
    at: Count
    ending: Literal["ended", "timeout", "cut"] = "ended"
    unjudged: bool = False
    resumed: bool = False
    # Set by `after` alone: it read the latest guidance in a prompt that is not played.
    read_late: bool = False

    def after(self, earlier: "CallRecord") -> "CallRecord":
        """Return this call, which had stopped to wait, as if it had waited with no stop."""
        old, new = (
            [replace(step, kept=0, asked=parts) for step, parts in each.steps_in_full()]
            for each in (earlier, self)
        )
        before = earlier.all_exchanges()
        for each in self.all_exchanges():
            said = (each.question, each.note, each.read)
            if same := next((e for e in before if (e.question, e.note, e.read) == said), None):
                before.remove(same)
                each.waited |= same.waited
                each.at = each.at if same.is_open else same.at
        again = {run.run_id for run in self.runs}
        runs = [
            run for run in earlier.runs if run.run_id in again or (self.resumed and not run.waited)
        ]
        joined = replace(self, steps=new, runs=runs + self.runs, resumed=earlier.resumed)
        if self.resumed:
            joined.steps = [step for step in old if step.reply or step.failure] + new
            done = [each for each in before if each in earlier.exchanges and not each.is_open]
            joined.exchanges = done + self.exchanges
        elif old and new and old[0].kind == new[0].kind == "executor":
            # It started again with a prompt that had the answers.
            new[0].asked, joined.read_late = old[0].asked, True
        return joined


@dataclass(slots=True)
class Stop:
    """When a run was stopped before its work ended."""

    at: Count
    reason: Literal["timeout", "cancelled", "error"]


@dataclass(slots=True)
class RunRecord:
    """A run, with its calls in the order of their ends. A resumed one has no `goal`.

    It `waited` if it stopped for an answer. `guidance` is the user's, each piece with its moment.
    """

    team: str
    run_id: str
    goal: str | None
    stop: Stop | None = None
    calls: Many[CallRecord] = field(default_factory=list)
    waited: bool = False
    guidance: Many[tuple[Count, GuidanceGiven]] = field(default_factory=list)

    def join(self, later: "RunRecord") -> None:
        """Add what the run did once it was resumed, as if it had never stopped."""
        cut = {call.id: call for call in self.calls if call.ending == "cut"}
        for call in later.calls:
            if earlier := cut.pop(call.id, None):
                self.calls.remove(earlier)
            self.calls.append(call.after(earlier) if earlier else call)
        self.stop, self.waited = later.stop, later.waited
        self.guidance += later.guidance


@dataclass(slots=True, kw_only=True)
class Recording(ScopeRecord):
    """A whole file. `made_by` is the fingerprint of the teamrunner that worded its prompts."""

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
        recording = _adapter().validate_python(migrate(data) if version == 1 else data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise _damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if problem := _problem(recording):
        raise _damaged(path, problem)
    return recording


def check_writable(path: Path) -> None:
    """Raise `RecordingError` now, before any call is paid for, if saving here would fail."""
    try:
        if path.exists() and not (path.is_file() and _is_replaceable(path)):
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


@cache
def _adapter() -> TypeAdapter[Recording]:
    return TypeAdapter(Recording)


def _problem(recording: Recording) -> str | None:
    total = 0
    for scope in recording.scopes():
        parts = 0
        for step in scope.steps:
            if step.kept > parts:
                return "a step continues a prompt that is not there"
            parts = step.kept + len(step.asked)
            total += parts
            try:
                for file in step.reply.attachments if step.reply else ():
                    file.attachment()
            except (TeamConfigError, ValueError) as error:
                return f"an attachment cannot be read: {error}"
    return f"its prompts have over {MAX_PARTS:,} parts" if total > MAX_PARTS else None


def _damaged(path: Path, problem: str) -> RecordingError:
    return RecordingError(f"{path} is damaged ({problem:.300}); restore it, or record again")


def _is_replaceable(path: Path) -> bool:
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
