"""The tool loop: one prompt, taken to an answer."""

from dataclasses import replace
from itertools import count
from typing import Any

from teamrunner.agents.answers import ends_in_a_written_call, has_required_keys, spoken
from teamrunner.agents.model_call import Counted, call_model
from teamrunner.agents.steps import SavedTurn, Steps
from teamrunner.agents.tool_calls import recall_tool_calls, run_tool_calls
from teamrunner.core.errors import LLMError
from teamrunner.core.text import cut, fence
from teamrunner.llm.protocol import ContextOverflowError, LLMClient, LLMRequest, Message
from teamrunner.tools.toolbox import Toolbox

_SUMMARY_TRIES = 6
_LAST_TURN = "You have no tool calls left. Give your final answer now, and say what is unfinished."
_SUMMARISE = (
    "This is a record of work that is not finished. Write notes for going on with it: "
    "what was done and found, which files changed, and what is left."
)
_GO_ON = "You have begun this work already. Go on from your notes."
_RESTATE = "You answered as follows. Give that same answer again, as only the JSON asked for."
_SAY_SOMETHING = "Your reply was empty. Finish the work, and give your answer."
_CALL_PROPERLY = (
    "That tool call was written as text, so it did not run. Make it as a real tool call, "
    "or give a final answer that does not end in one."
)
_EMPTY = "the model's reply was empty"
_WRITTEN_CALL = (
    "the model wrote a tool call as plain text, which is never run; "
    "use a model and a server that support tool calls"
)
_UNFINISHED = {
    "length": "the reply was cut off by the limit on output tokens; raise max_output_tokens",
    "other": "the model stopped before the end of its reply",
}


class Conversation:
    """A history that is only ever added to or begun again, as providers' caches and seals need."""

    def __init__(
        self, client: LLMClient, request: LLMRequest, toolbox: Toolbox, prompt: str, steps: Steps
    ) -> None:
        self._client = client
        self._request = request
        self._toolbox = toolbox
        self._prompt = prompt
        self._steps = steps
        self._messages = [Message("user", prompt)]
        self._counted = Counted()

    async def answer(self, max_steps: int, schema: dict[str, Any] | None) -> str:
        """Return the model's last word, as JSON that fits `schema` if there is one."""
        if self._toolbox.schemas and max_steps > 1:
            text = await self._use_tools(max_steps, schema)
        else:
            text = await self._ask_alone(self._prompt, schema)
        if not text or text.isspace():
            raise LLMError(_EMPTY)
        return self._toolbox.redact(text)

    async def _use_tools(self, max_steps: int, schema: dict[str, Any] | None) -> str:
        reminded = False
        for step in count(1):
            if not (saved := self._recall()) and step >= max_steps:
                break
            reply = saved.reply if saved else await self._turn()
            text = "" if reply.tool_calls else spoken(reply.text)
            empty = not text.strip()
            final = not (empty or self._is_written_call(text))
            if final and (schema is None or has_required_keys(text, schema)):
                # This needs no step: nothing is awaited before the run journals it as the answer.
                return text
            if not saved:
                await self._steps.save_reply(reply, self._counted)
            if final:
                return await self._restated(text, schema)
            if calls := reply.tool_calls:
                self._messages.append(reply)
                if saved:
                    self._messages += recall_tool_calls(calls, saved.results)
                else:
                    self._messages += await run_tool_calls(self._toolbox, calls, self._steps)
                reminded = False
                continue
            if reminded:
                raise LLMError(_EMPTY if empty else _WRITTEN_CALL)
            # The work so far is paid for, so it is worth one more turn. Empty turns are refused.
            said, reminder = ([], _SAY_SOMETHING) if empty else ([reply], _CALL_PROPERLY)
            self._messages += [*said, Message("user", reminder)]
            reminded = True

        reply = await self._turn(last=True, schema=schema)
        if reply.tool_calls or self._is_written_call(text := spoken(reply.text)):
            raise LLMError(f"the model gave no answer in {max_steps} steps; raise max_steps")
        return text

    def _recall(self) -> SavedTurn | None:
        """Return the next turn from before the call was cut short, if one is left."""
        while self._steps.earlier:
            if isinstance(step := self._steps.earlier.popleft(), SavedTurn):
                self._counted = step.counted
                return step
            self._begin_from(step)
        return None

    def _is_written_call(self, text: str) -> bool:
        return ends_in_a_written_call(text, [tool.name for tool in self._toolbox.schemas])

    async def _restated(self, text: str, schema: dict[str, Any] | None) -> str:
        """Some servers never call a tool while they are held to a schema, so that comes after."""
        prompt = f"{self._prompt}\n\n{_RESTATE}\n\n{fence('answer', text)}"
        return await self._ask_alone(prompt, schema)

    async def _turn(self, *, last: bool = False, schema: dict[str, Any] | None = None) -> Message:
        async def ask() -> Message:
            request = replace(
                self._request,
                messages=[*self._messages, *([Message("user", _LAST_TURN)] if last else [])],
                tools=self._toolbox.schemas,
                allow_tool_calls=not last,
                output_schema=schema,
            )
            # A schema is input that no earlier turn has counted.
            return await self._ask(request, None if schema else self._counted)

        try:
            return await ask()
        except ContextOverflowError:
            if len(self._messages) == 1:
                raise
        await self._begin_again()
        return await ask()

    async def _begin_again(self) -> None:
        """Replace a history that has outgrown the context with the model's notes on it."""
        record = "\n\n".join(map(_as_record, self._messages))
        limit = len(record)
        for tries_left in reversed(range(_SUMMARY_TRIES)):
            limit //= 2
            prompt = f"{_SUMMARISE}\n\n{fence('record', cut(record, limit))}"
            try:
                notes = await self._ask_alone(prompt, None)
                break
            except ContextOverflowError:
                if not tries_left:
                    raise
        await self._steps.save_notes(notes)
        self._begin_from(notes)

    def _begin_from(self, notes: str) -> None:
        self._messages = [Message("user", f"{self._prompt}\n\n{_GO_ON}\n\n{fence('notes', notes)}")]
        self._counted = Counted()

    async def _ask_alone(self, prompt: str, schema: dict[str, Any] | None) -> str:
        request = replace(self._request, messages=[Message("user", prompt)], output_schema=schema)
        return spoken((await self._ask(request, None)).text)

    async def _ask(self, request: LLMRequest, counted: Counted | None) -> Message:
        response = await call_model(self._client, request, counted)
        if response.stop == "refusal":
            said = cut(self._toolbox.redact(response.message.text), 500).strip()
            raise LLMError(f"the model refused: {said}" if said else "the model refused")
        if response.stop != "end":
            raise LLMError(_UNFINISHED.get(response.stop, _UNFINISHED["other"]))
        return response.message


def _as_record(message: Message) -> str:
    calls = (f"\ncalled {call.name} with {call.arguments}" for call in message.tool_calls)
    return f"{message.role}: {message.text}{''.join(calls)}"
