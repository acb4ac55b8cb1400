"""The tool loop: one prompt, taken to an answer."""

from collections import deque
from dataclasses import replace
from itertools import count
from typing import Any

from teamrunner.agents.answers import has_required_keys, is_written_call, spoken, with_reports
from teamrunner.agents.model_call import Counted, OutputCap, call_model
from teamrunner.agents.steps import SavedTurn, Steps
from teamrunner.agents.tool_calls import ToolCalls
from teamrunner.core.errors import LLMError
from teamrunner.core.text import cut, fence
from teamrunner.llm.protocol import (
    BadRequestError,
    ContextOverflowError,
    LLMClient,
    LLMRequest,
    Message,
    RefusalError,
)

_SUMMARY_TRIES = 6
# After a rejection that only may be about length.
_GUESSED_SUMMARY_TRIES = 2
# The turns whose words beside their tool calls may be the real answer.
_LAST_ASIDES = 3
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
_CALL_AGAIN = "Your tool call could not be read, so it did not run. Make it again, with valid JSON."
_EMPTY = "the model's reply was empty"
_WRITTEN_CALL = (
    "the model wrote a tool call as plain text, which is never run; "
    "use a model and a server that support tool calls"
)
_BAD_CALL = "the provider could not read the model's tool call"
_UNFINISHED = {
    "length": "the reply was cut off by the limit on output tokens; raise max_output_tokens",
    "bad_tool_call": _BAD_CALL,
    "other": "the model stopped before the end of its reply",
}
# Stands for a turn whose call the provider could not read. Its text must not pass for an answer.
_UNREADABLE = Message("assistant", "")


class Conversation:
    """A history that is only ever added to or begun again, as providers' caches and seals need.

    Attributes:
        stopped: Why the model was made to answer before it chose to, if it was.
        begun: Whether the model has taken a turn.
    """

    def __init__(
        self, client: LLMClient, request: LLMRequest, tools: ToolCalls, prompt: str, steps: Steps
    ) -> None:
        self.stopped: str | None = None
        self.begun = False
        self._client = client
        self._request = request
        self._tools = tools
        self._prompt = prompt
        self._steps = steps
        self._messages = [Message("user", prompt)]
        self._counted = Counted()
        self._cap = OutputCap()
        self._length_may_matter = True

    async def answer(self, max_steps: int, schema: dict[str, Any] | None) -> str:
        """Return the model's last word, as JSON that fits `schema` if there is one."""
        if self._tools.schemas and max_steps > 1:
            text = await self._use_tools(max_steps, schema)
        else:
            text = await self._ask_alone(self._prompt, schema)
            if self._is_written_call(text, schema):
                raise LLMError(
                    "the model wrote a tool call as its answer, but has no tools to call"
                )
        if not text or text.isspace():
            raise LLMError(_EMPTY)
        return self._tools.redact(text)

    async def _use_tools(self, max_steps: int, schema: dict[str, Any] | None) -> str:
        asides: deque[str] = deque(maxlen=_LAST_ASIDES)
        reminded = False
        for step in count(1):
            if not (saved := self._recall()) and (step >= max_steps or self._tools.stuck):
                break
            reply = saved.reply if saved else await self._turn()
            self.begun = True
            text = "" if reply.tool_calls else spoken(reply.text, self._prompt)
            final = bool(text.strip()) and not self._is_written_call(text, schema)
            if final and (schema is None or has_required_keys(text, schema)):
                # This needs no step: nothing is awaited before the run journals it as the answer.
                return text if schema else with_reports(text, asides)
            if not saved:
                await self._steps.save_reply(reply, self._counted)
            if final:
                return await self._restated(with_reports(text, asides), schema)
            if calls := reply.tool_calls:
                asides.append(reply.text)
                self._messages.append(reply)
                if saved:
                    self._messages += self._tools.recall(calls, saved.results)
                else:
                    self._messages += await self._tools.run(calls, self._steps)
                reminded = False
                continue
            # The work so far is paid for, so it is worth one more turn. Empty turns are refused.
            if text.strip():
                said, reminder, failure = [reply], _CALL_PROPERLY, _WRITTEN_CALL
            elif reply is _UNREADABLE:
                said, reminder, failure = [], _CALL_AGAIN, _BAD_CALL
            else:
                said, reminder, failure = [], _SAY_SOMETHING, _EMPTY
            if reminded:
                raise LLMError(failure)
            self._messages += [*said, Message("user", reminder)]
            reminded = True

        self.stopped = f"the model gave no answer in {max_steps} steps; raise max_steps"
        if self._tools.stuck:
            self.stopped = "the model kept repeating its tool calls, with the same results"
        reply = await self._turn(last=True, schema=schema)
        text = "" if reply.tool_calls else spoken(reply.text, self._prompt)
        if not text.strip() or self._is_written_call(text, schema):
            raise LLMError(self.stopped)
        return text if schema else with_reports(text, asides)

    def _recall(self) -> SavedTurn | None:
        """Return the next turn from before the call was interrupted, if one is left."""
        while self._steps.earlier:
            if isinstance(step := self._steps.earlier.popleft(), SavedTurn):
                self._counted = step.counted
                return step
            self._begin_from(step)
        return None

    def _is_written_call(self, text: str, schema: dict[str, Any] | None) -> bool:
        # A typed answer may well describe a call.
        asked = self._request.system + self._prompt
        return is_written_call(text, self._tools.schemas, asked) and not (
            schema and schema.get("required") and has_required_keys(text, schema)
        )

    async def _restated(self, text: str, schema: dict[str, Any] | None) -> str:
        """Some servers never call a tool while they are held to a schema, so that comes after."""
        prompt = f"{self._prompt}\n\n{_RESTATE}\n\n{fence('answer', text)}"
        return await self._ask_alone(prompt, schema)

    async def _turn(self, *, last: bool = False, schema: dict[str, Any] | None = None) -> Message:
        """Get the next turn, with less of the history if the provider will not take it all."""
        while True:
            request = replace(
                self._request,
                messages=[*self._messages, *([Message("user", _LAST_TURN)] if last else [])],
                tools=self._tools.schemas,
                allow_tool_calls=not last,
                output_schema=schema,
            )
            grown = len(self._messages) > 1
            try:
                # A schema is input that no earlier turn has counted.
                reply = await self._ask(request, None if schema else self._counted)
            except ContextOverflowError:
                if not grown:
                    raise
                tries = _SUMMARY_TRIES
            except BadRequestError:
                if any(message.raw for message in self._messages):
                    # Signed reasoning may be bound to the prompt and tools from before a resume.
                    self._messages = [replace(message, raw=None) for message in self._messages]
                    continue
                # Providers have too many ways of saying "too long" to know them all.
                if not (grown and self._length_may_matter):
                    raise
                tries, self._length_may_matter = _GUESSED_SUMMARY_TRIES, False
            else:
                self._length_may_matter |= grown
                return reply
            await self._begin_again(tries)

    async def _begin_again(self, tries: int) -> None:
        """Replace a history that has outgrown the context with the model's notes on it."""
        record = self._record()
        limit = len(record)
        for tries_left in reversed(range(tries)):
            limit //= 2
            prompt = f"{_SUMMARISE}\n\n{fence('record', cut(record, limit))}"
            try:
                notes = await self._ask_alone(prompt, None)
                break
            except (ContextOverflowError, BadRequestError):
                if not tries_left:
                    raise
        await self._steps.save_notes(notes)
        self._begin_from(notes)

    def _begin_from(self, notes: str) -> None:
        whole = f"The whole record: {self._tools.keep('record', self._record())}"
        parts = [self._prompt, _GO_ON, fence("notes", notes), whole]
        self._messages = [Message("user", "\n\n".join(parts))]
        self._counted = Counted()

    def _record(self) -> str:
        return "\n\n".join(map(_as_record, self._messages))

    async def _ask_alone(self, prompt: str, schema: dict[str, Any] | None) -> str:
        request = replace(self._request, messages=[Message("user", prompt)], output_schema=schema)
        return spoken((await self._ask(request, None)).text, self._prompt)

    async def _ask(self, request: LLMRequest, counted: Counted | None) -> Message:
        response = await call_model(self._client, request, counted, self._cap)
        match response.stop:
            case "end":
                return response.message
            case "bad_tool_call" if request.tools:
                return _UNREADABLE
            case "overflow":
                raise ContextOverflowError("the model's context filled up during its reply")
            case "refusal":
                said = cut(self._tools.redact(response.message.text), 500).strip()
                raise RefusalError(f"the model refused: {said}" if said else "the model refused")
        raise LLMError(_UNFINISHED.get(response.stop, _UNFINISHED["other"]))


def _as_record(message: Message) -> str:
    calls = (f"\ncalled {call.name} with {call.arguments}" for call in message.tool_calls)
    return f"{message.role}: {message.text}{''.join(calls)}"
