"""Stand-ins for tests: a scripted executor, a scripted model, and a call with no run."""

import inspect
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from anyio import sleep_forever
from anyio.lowlevel import checkpoint
from pydantic import BaseModel
from pydantic_core import to_json

from teamrunner.calls.call import CURRENT, ActiveCall, Decide
from teamrunner.calls.questions import LeftOpen
from teamrunner.core.errors import FatalError, TeamConfigError, unknown
from teamrunner.core.events import Activity, GuidanceGiven, Notice, UsageReported
from teamrunner.core.limits import MAX_DESCRIPTION_CHARS, check_count, checked_id, checked_text
from teamrunner.core.questions import Answer, AskedQuestion, Question
from teamrunner.core.roster import MemberInfo, TeamRole
from teamrunner.core.stages import CallRequest, Purpose
from teamrunner.core.tasks import TaskStatus, TeamTask, Verdict
from teamrunner.core.text import quote
from teamrunner.core.usage import NO_USAGE, Usage
from teamrunner.llm.protocol import LLMRequest, LLMResponse, Message, ToolCall

_REPLIES = "text, a dict, a Verdict, a pydantic model, an exception or a function"
_PURPOSES = {
    TeamRole.LEAD: Purpose.PLAN,
    TeamRole.WORKER: Purpose.WORK,
    TeamRole.REVIEWER: Purpose.REVIEW,
}


class _Scripted:
    """Each task goes through its script from the start, so the order of calls does not matter."""

    _KINDS = _REPLIES

    def __init__(
        self,
        *replies: object,
        lead: object = None,
        reviewer: object = None,
        tasks: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(tasks, Mapping | None):
            raise TeamConfigError(f"tasks must be a dict by task id, not {type(tasks).__name__}")
        roles = {TeamRole.LEAD: lead, TeamRole.REVIEWER: reviewer}
        self._usual = self._script(replies) if replies else ()
        self._by_role = {role: self._script(it) for role, it in roles.items() if it is not None}
        self._by_task = {str(id_): self._script(it) for id_, it in (tasks or {}).items()}
        if not (self._usual or self._by_role or self._by_task):
            raise TeamConfigError(f"a {type(self).__name__} needs at least one reply")
        self._played: Counter[object] = Counter()
        self._asked: list[Any] = []

    def _script(self, given: object) -> tuple[object, ...]:
        script = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not script:
            raise TeamConfigError("a script is empty; give it at least one reply")
        for reply in script:
            if not (callable(reply) or isinstance(reply, Exception)):
                self._converted(reply, TeamConfigError)
        return script

    def _converted(self, reply: object, error: type[Exception]) -> object:
        if isinstance(reply, str):
            return reply
        if not isinstance(reply, dict | Verdict | BaseModel):
            raise error(f"a reply must be {self._KINDS}, not {reply!r:.80}")
        try:
            return to_json(reply).decode()
        except ValueError as why:
            raise error(f"a reply cannot be written as JSON: {why}") from None

    async def _play(self, asked: object) -> object:
        self._asked.append(asked)
        await checkpoint()
        script, place, subject = self._usual, None, "a call outside a run"
        if call := CURRENT.get():
            task_id = call.task.id if call.task else ""
            script = self._by_role.get(call.role) or self._by_task.get(task_id) or script
            # The lead's plans and its output are one script.
            place = (call.run_id, call.role, "" if call.role is TeamRole.LEAD else task_id)
            subject = quote(call.member_id) + (f" on {quote(task_id)}" if task_id else "")
        # Fatal, since a failed attempt would hide the mistake in the test.
        if not script:
            raise FatalError(f"the {type(self).__name__} has no reply for {subject}")
        reply = script[min(self._played[place], len(script) - 1)]
        self._played[place] += 1
        if isinstance(reply, type) and issubclass(reply, Exception):
            raise reply
        if callable(reply):
            reply = reply(asked)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Exception):
            raise reply.with_traceback(None)
        return self._converted(reply, FatalError)


class ScriptedExecutor(_Scripted):
    """An executor that gives its replies in turn to each task, and then repeats the last.

    A reply is text; a dict, `Verdict` or pydantic model, sent as JSON; an exception, which is
    raised; or a function of the prompt that returns one of these. `lead` and `reviewer` are the
    replies in those roles, and `tasks` those for single tasks, by id. Raises `TeamConfigError`
    for an empty script, or a reply of another kind.
    """

    @property
    def prompts(self) -> list[str]:
        """All that it was asked, in order of arrival."""
        return self._asked

    async def execute(self, prompt: str) -> str:
        """Give the next reply. Raises `FatalError` if there is no script for this call."""
        return str(await self._play(prompt))


class ScriptedModel(_Scripted):
    """A free `LLMClient`, scripted like a `ScriptedExecutor`. A function gets the `LLMRequest`.

    A reply may also be a `tool_call(...)`, a list of them for one turn, or an `LLMResponse`.

    Attributes:
        model: The name that it goes by in recordings and traces.
    """

    _KINDS = f"a tool_call(), a list of them, an LLMResponse, {_REPLIES}"
    model: str = "scripted"

    @property
    def requests(self) -> list[LLMRequest]:
        """All that it was asked, in order of arrival."""
        return self._asked

    def max_cost(self, input_tokens: int, output_tokens: int) -> float:
        """Return 0, so that it runs under a cost cap."""
        return 0.0

    async def complete(self, request: LLMRequest) -> LLMResponse:
        """Give the next reply. Raises `FatalError` if there is no script for this call."""
        response = await self._play(request)
        assert isinstance(response, LLMResponse)
        message = response.message
        if message.text and request.on_text:
            request.on_text(message.text)
        calls = tuple(
            replace(call, id=call.id or f"call-{len(request.messages)}-{index}")
            for index, call in enumerate(message.tool_calls)
        )
        return replace(response, message=replace(message, tool_calls=calls))

    def _converted(self, reply: object, error: type[Exception]) -> LLMResponse:
        if isinstance(reply, LLMResponse):
            return reply
        calls = tuple(reply) if isinstance(reply, list | tuple) else (reply,)
        if calls and all(isinstance(call, ToolCall) for call in calls):
            message = Message("assistant", "", calls)
        else:
            message = Message("assistant", str(super()._converted(reply, error)))
        return LLMResponse(message, Usage(calls=1))


def tool_call(name: str, /, **arguments: object) -> ToolCall:
    """Return a reply for a `ScriptedModel` that calls this tool.

    Raises `TeamConfigError` for arguments that are not JSON.
    """
    if not isinstance(name, str):
        raise TeamConfigError(f"tool_call takes the tool's name, not {name!r:.80}")
    try:
        return ToolCall("", name, to_json(arguments).decode())
    except ValueError as why:
        raise TeamConfigError(f"the arguments for {quote(name)} are not JSON: {why}") from None


class _FakeMessenger:
    """Answers from a list, and keeps what it is asked and told."""

    def __init__(self, answers: Iterable[Answer]) -> None:
        self.questions: list[Question] = []
        self.notes: list[GuidanceGiven] = []
        self._answers = deque(answers)

    async def named(self, call: ActiveCall, question: Question, keys: object) -> Question:
        return replace(question, id=f"question-{len(self.questions) + 1}")

    async def ask(
        self, call: ActiveCall, question: Question, keys: object, decide: Decide | None
    ) -> Answer:
        self.questions.append(question)
        if decide:
            with suppress(LeftOpen):
                return await decide()
        # Fatal, since a failed tool call would hide the mistake in the test.
        kind = str if question.kind == "text" else Verdict
        if not (self._answers and isinstance(self._answers[0], kind)):
            wanted = "text" if kind is str else "a Verdict"
            raise FatalError(
                f"fake_call has no answer to {quote(question.text)}; put {wanted} next in answers="
            )
        return self._answers.popleft()

    async def tell(self, call: ActiveCall, note: GuidanceGiven) -> None:
        self.notes.append(note)

    async def guidance(self, call: ActiveCall, start: int) -> tuple[list[GuidanceGiven], int]:
        return [], start

    async def wait_for_guidance(self, start: int) -> None:
        await sleep_forever()

    def asked_in(self, call_id: str) -> list[AskedQuestion]:
        return []

    def other_tasks(self, call: ActiveCall) -> list[TeamTask]:
        return []

    def tool_began(self, call_id: str, keys: object) -> None:
        pass

    tool_ended = tool_began


class FakeCall(ActiveCall):
    """What `current_call()` gives inside `fake_call`.

    Attributes:
        questions: Each `Question` that was asked in the call, in order.
        notes: Each note that was left, with its `text` and `for_task`.
    """

    def __init__(
        self,
        run_id: str,
        request: CallRequest,
        workspace: Path | None,
        context: Any,
        answers: Iterable[Answer] = (),
    ) -> None:
        self._reports: list[Activity | Notice] = []
        super().__init__(run_id, request, workspace, context, self._reports.append)
        self.messenger = messenger = _FakeMessenger(answers)
        self.questions, self.notes = messenger.questions, messenger.notes

    @property
    def usage(self) -> Usage:
        """All that was reported in the call."""
        usages = (each.usage for each in self._reports if isinstance(each, UsageReported))
        return sum(usages, NO_USAGE)


@contextmanager
def fake_call(
    task: str | TeamTask | None = None,
    *,
    role: TeamRole | str = TeamRole.WORKER,
    member_id: str | None = None,
    attempt: int = 1,
    workspace: str | os.PathLike[str] | None = None,
    context: Any = None,
    output_schema: dict[str, Any] | None = None,
    run_id: str = "test",
    answers: Sequence[str | Verdict] = (),
) -> Iterator[FakeCall]:
    """Make `current_call()` work in this `with` block. `task` is a task or its description.

    `answers` go in turn to the questions that no approver decides. The other options are what
    `current_call()` then holds. Raises `TeamConfigError` for a call that no run would make.
    """
    if role not in list(TeamRole):
        raise TeamConfigError(unknown("role", str(role), TeamRole))
    role = TeamRole(role)
    member_id = checked_id("member_id", role.value if member_id is None else member_id)
    check_count("attempt", attempt)
    if role is TeamRole.LEAD and task is not None:
        raise TeamConfigError("a lead's call for a plan has no task; leave it out")
    if role is not TeamRole.LEAD and not isinstance(task, TeamTask):
        text = checked_text("task", "A task" if task is None else task, MAX_DESCRIPTION_CHARS)
        status = TaskStatus.IN_PROGRESS if role is TeamRole.WORKER else TaskStatus.IN_REVIEW
        task = TeamTask("task-1", text, status=status, attempts=attempt)
    assert not isinstance(task, str)
    if not isinstance(workspace, str | os.PathLike | None):
        raise TeamConfigError(f"workspace must be a path, not {type(workspace).__name__}")
    if not (isinstance(answers, list | tuple) and all(isinstance(a, Answer) for a in answers)):
        raise TeamConfigError(f"answers must be a list of texts and Verdicts, not {answers!r:.80}")
    folder = None if workspace is None else Path(workspace).absolute()
    request = CallRequest(
        _PURPOSES[role], MemberInfo(member_id, role), task, attempt, "", output_schema
    )
    call = FakeCall(checked_id("run_id", run_id), request, folder, context, answers)
    before = CURRENT.get()
    CURRENT.set(call)
    try:
        yield call
    finally:
        # Not a reset, which fails if a fixture ends in another context than it began in.
        CURRENT.set(before)
