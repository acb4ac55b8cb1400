"""An executor and a model that say what they were told to."""

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anyio.lowlevel import checkpoint
from pydantic import BaseModel
from pydantic_core import to_json

from teamrunner.calls.call import CURRENT
from teamrunner.core.errors import FatalError, TeamConfigError
from teamrunner.core.roster import TeamRole
from teamrunner.core.tasks import Verdict
from teamrunner.core.text import quote
from teamrunner.core.usage import Usage
from teamrunner.llm.protocol import LLMRequest, LLMResponse, Message, ToolCall


class _Scripted:
    """Each task goes through its script from the start, so the order of calls does not matter."""

    _KINDS = "text, a dict, a Verdict, a pydantic model, an exception or a function"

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
                self._shaped(reply, TeamConfigError)
        return script

    def _shaped(self, reply: object, error: type[Exception]) -> object:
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
        return self._shaped(reply, FatalError)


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

    _KINDS = f"a tool_call(), a list of them, an LLMResponse, {_Scripted._KINDS}"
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

    def _shaped(self, reply: object, error: type[Exception]) -> LLMResponse:
        if isinstance(reply, LLMResponse):
            return reply
        calls = tuple(reply) if isinstance(reply, list | tuple) else (reply,)
        if calls and all(isinstance(call, ToolCall) for call in calls):
            message = Message("assistant", "", calls)
        else:
            message = Message("assistant", str(super()._shaped(reply, error)))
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
