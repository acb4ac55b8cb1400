"""The tool loop: one prompt, taken to an answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from teamrunner.agents.model_call import call_model
from teamrunner.agents.tool_calls import run_tool_calls
from teamrunner.core.errors import LLMError
from teamrunner.core.replies import UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.text import cut, fence
from teamrunner.llm.protocol import ContextOverflowError, LLMClient, LLMRequest, Message
from teamrunner.tools.toolbox import Toolbox

_SUMMARY_TRIES = 4
_LAST_TURN = "You have no tool calls left. Give your final answer now, and say what is unfinished."
_SUMMARISE = (
    "This is a record of work that is not finished. Write notes for going on with it: "
    "what was done and found, which files changed, and what is left."
)
_GO_ON = "You have begun this work already. Go on from your notes."
_RESTATE = "You answered as follows. Give that same answer again, as only the JSON asked for."
_UNFINISHED = {
    "length": "the reply was cut off by the limit on output tokens",
    "refusal": "the model refused",
    "other": "the model stopped before the end of its reply",
}


class Conversation:
    """A history that is only ever added to or begun again, as providers' caches and seals need."""

    def __init__(
        self, client: LLMClient, request: LLMRequest, toolbox: Toolbox, prompt: str
    ) -> None:
        self._client = client
        self._request = request
        self._toolbox = toolbox
        self._prompt = prompt
        self._messages = [Message("user", prompt)]

    async def answer(self, max_steps: int, schema: dict[str, Any] | None) -> str:
        """Return the model's last word, as JSON that fits `schema` if there is one."""
        if not self._toolbox.schemas or max_steps == 1:
            return (await self._ask(self._messages, output_schema=schema)).text
        # Some servers never call a tool while they are held to a schema, so that comes after.
        text = await self._use_tools(max_steps)
        if schema is None or _has_required_keys(text, schema):
            return text
        prompt = f"{self._prompt}\n\n{_RESTATE}\n\n{fence('answer', text)}"
        return (await self._ask([Message("user", prompt)], output_schema=schema)).text

    async def _use_tools(self, max_steps: int) -> str:
        for steps_left in reversed(range(max_steps)):
            last_turn = [] if steps_left else [Message("user", _LAST_TURN)]
            try:
                reply = await self._ask(
                    [*self._messages, *last_turn],
                    tools=self._toolbox.schemas,
                    allow_tool_calls=bool(steps_left),
                )
            except ContextOverflowError:
                if len(self._messages) == 1 or not steps_left:
                    raise
                await self._begin_again()
                continue
            if not reply.tool_calls:
                return reply.text
            if steps_left:
                self._messages += [reply, *await run_tool_calls(self._toolbox, reply.tool_calls)]
        raise LLMError(f"the model gave no answer in {max_steps} steps; raise max_steps")

    async def _begin_again(self) -> None:
        """Replace a history that has outgrown the context with the model's notes on it."""
        record = "\n\n".join(map(_as_record, self._messages))
        limit = len(record)
        for tries_left in reversed(range(_SUMMARY_TRIES)):
            limit //= 2
            prompt = f"{_SUMMARISE}\n\n{fence('record', cut(record, limit))}"
            try:
                notes = await self._ask([Message("user", prompt)])
                break
            except ContextOverflowError:
                if not tries_left:
                    raise
        prompt = f"{self._prompt}\n\n{_GO_ON}\n\n{fence('notes', notes.text)}"
        self._messages = [Message("user", prompt)]

    async def _ask(self, messages: Sequence[Message], **settings: Any) -> Message:
        request = replace(self._request, messages=messages, **settings)
        response = await call_model(self._client, request)
        if response.stop != "end":
            said = f": {cut(response.message.text, 500)}" if response.stop == "refusal" else ""
            raise LLMError(_UNFINISHED.get(response.stop, _UNFINISHED["other"]) + said.rstrip(": "))
        return response.message


def _as_record(message: Message) -> str:
    calls = (f"\ncalled {call.name} with {call.arguments}" for call in message.tool_calls)
    return f"{message.role}: {message.text}{''.join(calls)}"


def _has_required_keys(text: str, schema: dict[str, Any]) -> bool:
    """Say whether an answer looks right already, which saves paying for it twice."""
    try:
        check_size(text)
        found = find_json(without_reasoning(text))
    except UnusableReply:
        return False
    required = set(schema.get("required", ()))
    return any(isinstance(item.value, dict) and required <= item.value.keys() for item in found)
