"""The call that the running executor or tool is serving."""

import hashlib
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import anyio
from anyio.lowlevel import current_token

from teamrunner.core.budget import NOTHING, Amount, Ledger
from teamrunner.core.content import Attachment
from teamrunner.core.errors import FatalError, InboxError
from teamrunner.core.events import Activity, GuidanceGiven, Notice, StepSaved, UsageReported
from teamrunner.core.inbox import guidance_message
from teamrunner.core.limits import MAX_NUMBER, MAX_QUESTION_CHARS, checked_text
from teamrunner.core.project import Project
from teamrunner.core.questions import Answer, AskedQuestion, Question
from teamrunner.core.roster import TeamRole
from teamrunner.core.stages import CallRequest
from teamrunner.core.tasks import TeamTask, Verdict
from teamrunner.core.usage import Usage

T = TypeVar("T")
Report = Callable[[Activity | Notice], None]
# Answers a question in this process.
Decide = Callable[[], Awaitable[Answer]]


class Call:
    """One call of one member's executor, as `current_call()` gives it. Only a run makes one.

    Attributes:
        run_id: The run that made the call.
        workspace: The folder to work in, if any. For a review or a check it is the attempt's.
        context: The object that the run was given as `context`.
        attachments: The images and files that came with the goal.
    """

    attachments: tuple[Attachment, ...] = ()

    def __init__(
        self,
        run_id: str,
        request: CallRequest,
        workspace: Path | None,
        context: Any,
        report: Report,
    ) -> None:
        self.run_id = run_id
        self.workspace = workspace
        self.context = context
        self._request = request
        self._report = report
        self._tool_key: str | None = None

    @property
    def id(self) -> str:
        """What this call's events have as `call`. It is the same after a crash."""
        return self._request.id

    @property
    def member_id(self) -> str:
        """The member that is called; `"(engine)"` in a check or in `approve_plan`."""
        return self._request.member.id

    @property
    def role(self) -> TeamRole:
        """The member's role; `REVIEWER` for the engine."""
        return self._request.member.role

    @property
    def task(self) -> TeamTask | None:
        """The task to do or to review, which must not be changed; `None` while the lead plans."""
        return self._request.task

    @property
    def attempt(self) -> int:
        """The task's attempt, from 1; for a plan, the lead's try at it."""
        return self._request.attempt

    @property
    def candidate(self) -> int:
        """Under a `Consensus`, which of the attempt's candidates this is about, from 1; else 0."""
        return self._request.candidate

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the answer should fit, or `None` if text is wanted."""
        return self._request.output_schema

    @property
    def key(self) -> str:
        """An idempotency key for side effects: 32 hex digits that are the same after a crash.

        In a tool they name that one tool call, and elsewhere this call of this run.
        """
        request = self._request
        # The lead's tries start afresh after a crash, and `repeat` alone tells its calls apart.
        attempt = request.attempt if request.task else None
        place = (self.run_id, request.purpose.value, request.task_id, attempt, request.repeat)
        return self._tool_key or _digest(
            (*place, request.candidate) if request.candidate else place
        )

    def report_usage(
        self,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cost_usd: float | None = None,
    ) -> None:
        """Add to what this call has spent. Raises `ValueError` for an amount that cannot be."""
        tokens = (input_tokens, output_tokens, cached_tokens)
        if not all(isinstance(count, int) and 0 <= count <= MAX_NUMBER for count in tokens):
            raise ValueError(f"token counts must be whole numbers from 0 up, not {tokens}")
        if cost_usd is not None and not 0 <= cost_usd <= MAX_NUMBER:
            raise ValueError(f"cost_usd must be an amount from 0 up, or None, not {cost_usd}")
        cost = None if cost_usd is None else float(cost_usd)
        self._report(UsageReported(Usage(*tokens, calls=0, cost_usd=cost)))

    async def ask(self, text: str) -> str:
        """Ask a person, and return the answer. Meanwhile the call holds no slot and no clock.

        If the run stops to wait, the executor or tool that asks starts again once there is an
        answer, and the same question then returns it. So ask before any side effect.

        Raises `InboxError` for a text that is empty, or has over 100,000 characters.
        """
        assert isinstance(self, ActiveCall)
        text = self.mask(checked_text("the question", text, MAX_QUESTION_CHARS, InboxError))
        return str(await self.put(Question(id="", kind="text", text=text)))

    async def tell(self, text: str, task_id: str | None = None) -> None:
        """Leave a note for one task, or for all. Its readers are told that it is this member's.

        Raises `InboxError` for a task that is unknown or done, or past a limit.
        """
        assert isinstance(self, ActiveCall)
        note = guidance_message(text, task_id)
        note.text, note.member_id = self.mask(note.text), self.member_id
        if self.messenger is None:
            raise InboxError("this call has no run to take a note")
        await self.messenger.tell(self, note)

    def __repr__(self) -> str:
        return (
            f"<Call of {self.member_id!r}, task {self._request.task_id!r}, attempt {self.attempt}>"
        )


class Blobs(Protocol):
    """Where a run keeps its files."""

    async def put_blob(self, data: bytes) -> str: ...

    async def get_blob(self, key: str) -> bytes: ...


class StepJournal(Blobs, Protocol):
    """What a call needs of its run's journal, to save steps that outlive the process."""

    async def flush(self) -> None: ...


class Messenger(Protocol):
    """What a call needs of its run, to talk with people and other calls. Any thread may use it."""

    async def named(
        self, call: "ActiveCall", question: Question, keys: tuple[str, ...]
    ) -> Question:
        """Give a question the id that it has whenever its call starts again."""

    async def ask(
        self, call: "ActiveCall", question: Question, keys: tuple[str, ...], decide: Decide | None
    ) -> Answer: ...

    def asked_in(self, call_id: str) -> Sequence[AskedQuestion]:
        """Return a call's questions, also those from before it was interrupted."""

    def tool_began(self, call_id: str, keys: tuple[str, ...]) -> None: ...

    def tool_ended(self, call_id: str, keys: tuple[str, ...]) -> None: ...

    async def tell(self, call: "ActiveCall", note: GuidanceGiven) -> None: ...

    async def guidance(self, call: "ActiveCall", start: int) -> tuple[list[GuidanceGiven], int]:
        """Return what the call is to read from this place in the run's guidance, and the next."""

    async def wait_for_guidance(self, start: int) -> None: ...

    def other_tasks(self, call: "ActiveCall") -> list[TeamTask]:
        """Return tasks besides the call's own that could still read a note, in plan order."""


class ActiveCall(Call):
    """A call as our own executors and tools see it. The defaults are for a call with no run."""

    # None if no budget applies.
    ledger: Ledger | None = None
    # Gives the part of the budget that this call must leave for others.
    kept: Callable[[], Amount] = staticmethod(lambda: NOTHING)
    # Takes the run's secrets out of a text.
    mask: Callable[[str], str] = staticmethod(lambda text: text)
    clock: "CallClock | None" = None
    journal: StepJournal | None = None
    messenger: Messenger | None = None
    project: Project | None = None
    # Whether anybody reads text deltas.
    streams = False
    # When the run first started, which tells it from a deleted one of the same id.
    began = 0.0
    # Whether it was begun before, and stopped or killed.
    was_interrupted = False
    # Whether what is written in its copy is thrown away, as for a review.
    is_thrown_away = False
    # Set while `workspace` is the user's own folder, which must then only be read.
    make_copy: Callable[[], Awaitable[Path]] | None = None

    @cached_property
    def tool_calls(self) -> set[str]:
        """The places that its sessions have given to `in_tool_call`, so that none is used twice."""
        return set()

    @property
    def request(self) -> CallRequest:
        return self._request

    def report(self, activity: Activity | Notice) -> None:
        """Record something that happened in the call. Any thread may do so."""
        self._report(activity)

    async def save(self, step: object) -> None:
        """Make a step of this call durable. It is JSON, and comes back in `CallRequest.steps`."""
        if self.journal:
            self._report(StepSaved(step))
            await self.journal.flush()

    async def named(self, question: Question) -> Question:
        """Make any kind of question this call's. It keeps an id or a member that it has."""
        task_id, member_id = self._request.task_id, question.member_id or self.member_id
        question = replace(question, task_id=task_id, member_id=member_id)
        if question.id or self.messenger is None:
            return question
        return await self.messenger.named(self, question, _tool_keys(self))

    async def put(self, question: Question, decide: Decide | None = None) -> Answer:
        """Put any kind of question, and wait for its answer."""
        if self.messenger is None:
            raise FatalError("this call has no run in which a person could answer")
        return await self.messenger.ask(self, await self.named(question), _tool_keys(self), decide)

    def lacks_approval(self) -> bool:
        """Say whether the running tool call was put to a person before, and has had no yes."""
        if self.messenger is None:
            return False
        keys = _tool_keys(self)
        asked = self.messenger.asked_in(self.id)
        return any(_approves(each, keys) and not is_used_up(each) for each in asked)

    def variant(self, *, report: Report | None = None, tool_key: str | None = None) -> Self:
        """Return a copy that reports elsewhere, or that has a tool call's key."""
        twin = copy(self)
        vars(twin).update(_report=report or self._report, _tool_key=tool_key)
        return twin


class HomeLoop:
    """The event loop that a run is on, for the threads that its executors and tools may use."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._token = current_token()

    def run(self, function: Callable[..., T], *args: object) -> T:
        if threading.get_ident() == self._thread:
            return function(*args)
        return anyio.from_thread.run_sync(function, *args, token=self._token)

    async def wait_for(self, function: Callable[..., Coroutine[Any, Any, T]], *args: object) -> T:
        if threading.get_ident() == self._thread:
            return await function(*args)
        there = partial(anyio.from_thread.run, function, *args, token=self._token)
        return await anyio.to_thread.run_sync(there, abandon_on_cancel=True)


class CallClock:
    """A call's time-out: `scope` is cancelled after that many seconds outside any pause.

    A pause also holds for the `outer` call, which this call's run is inside.
    """

    __slots__ = ("_left", "_loop", "_outer", "_pauses", "scope")

    def __init__(self, seconds: float | None, loop: HomeLoop, outer: "CallClock | None") -> None:
        self._left = math.inf if seconds is None else seconds
        self.scope = anyio.CancelScope(deadline=anyio.current_time() + self._left)
        self._loop = loop
        self._outer = outer
        self._pauses = 0

    def add_pauses(self, count: int) -> None:
        self._loop.run(self._add_pauses, count)
        if self._outer:
            self._outer.add_pauses(count)

    def _add_pauses(self, count: int) -> None:
        now = anyio.current_time()
        if not self._pauses:
            self._left = self.scope.deadline - now
        self._pauses += count
        self.scope.deadline = math.inf if self._pauses else now + self._left


CURRENT: ContextVar[ActiveCall | None] = ContextVar("teamrunner.call", default=None)
# The call that the running tool is of, and the keys of the tool calls it is in, its own last.
_InTool = tuple[CallRequest, tuple[str, ...]]
_TOOL: ContextVar[_InTool | None] = ContextVar("teamrunner.tool", default=None)


def current_call() -> Call:
    """Return the call being served. Raises `LookupError` outside an executor or a tool.

    It also works in a thread that `anyio.to_thread.run_sync` started.
    """
    if (call := CURRENT.get()) is None:
        raise LookupError("current_call() works only inside an executor or tool that a run called")
    return call.variant(tool_key=key) if (key := tool_key()) else call


def tool_key() -> str | None:
    """Return the key of the current call's tool call that is running here, if one is."""
    call = CURRENT.get()
    return keys[-1] if call and (keys := _tool_keys(call)) else None


def _tool_keys(call: ActiveCall) -> tuple[str, ...]:
    tool = _TOOL.get()
    return tool[1] if tool and tool[0] is call.request else ()


@contextmanager
def in_tool_call(place: object) -> Iterator[None]:
    """Give the block a key of its own. `place` tells it from the call's other tool calls."""
    if (call := CURRENT.get()) is None:
        yield
        return
    keys = (*_tool_keys(call), _key_at(call, place))
    token = _TOOL.set((call.request, keys))
    if call.messenger:
        call.messenger.tool_began(call.id, keys)
    try:
        yield
    finally:
        _TOOL.reset(token)
        if call.messenger:
            call.messenger.tool_ended(call.id, keys)


def stopped_at_a_question(place: object) -> bool:
    """Say whether the tool call at this place got no further than a question."""
    if not ((call := CURRENT.get()) and call.messenger):
        return False
    keys = (*_tool_keys(call), _key_at(call, place))
    asked = [each for each in call.messenger.asked_in(call.id) if keys[-1] in each.tool_keys]
    approvals = [each for each in asked if _approves(each, keys)]
    if approvals and all(map(is_used_up, approvals)):
        return waits_inside(asked, keys)
    return bool(approvals) or not all(each.taken for each in asked)


def is_used_up(asked: AskedQuestion) -> bool:
    """Say whether a tool has begun on this approval."""
    yes = isinstance(asked.answer, Verdict) and asked.answer.approved
    return yes and asked.taken > 0 and asked.question.kind == "tool"


def waits_inside(asked: Sequence[AskedQuestion], keys: tuple[str, ...]) -> bool:
    """Say whether a tool call began, and stands at a question of its own."""
    inside = (each for each in asked if keys and each.tool_keys[: len(keys)] == keys)
    return any(each.stands and not _approves(each, keys) for each in inside)


def _approves(asked: AskedQuestion, keys: tuple[str, ...]) -> bool:
    return asked.question.kind == "tool" and asked.tool_keys == keys


def _key_at(call: ActiveCall, place: object) -> str:
    return _digest((tool_key() or call.key, place))


def report(activity: Activity | Notice) -> None:
    """Add an event to the run that made the current call, if there is one."""
    if call := CURRENT.get():
        call.report(activity)


@contextmanager
def clock_stopped(call: ActiveCall | None = None) -> Iterator[None]:
    """Keep a wait that is not the executor's fault from counting towards its time-out."""
    call = call or CURRENT.get()
    if not (call and call.clock):
        yield
        return
    call.clock.add_pauses(1)
    try:
        yield
    finally:
        call.clock.add_pauses(-1)


def _digest(place: object) -> str:
    return hashlib.sha256(ascii(place).encode()).hexdigest()[:32]
