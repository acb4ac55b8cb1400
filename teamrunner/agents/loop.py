"""The agent's loop: ask the model, run the tools that it calls, and repeat until it answers."""

import hashlib
import json
import logging
import zlib
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from time import monotonic
from typing import Any

from teamrunner.agents.answers import (
    has_required_keys,
    is_written_call,
    prepend_reports,
    strip_reasoning,
)
from teamrunner.agents.model_call import CountedTokens, Models
from teamrunner.agents.talk import Listener
from teamrunner.calls.call import (
    CURRENT,
    ActiveCall,
    in_tool_call,
    report,
    stopped_at_a_question,
    tool_key,
)
from teamrunner.calls.interception import INTERCEPTORS, through
from teamrunner.calls.log import logger
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.content import Attachment
from teamrunner.core.errors import BudgetExhausted, LLMError, TaskBlocked, describe, unknown
from teamrunner.core.events import WEB_SEARCH, ToolCalled, ToolReturned
from teamrunner.core.project import Briefing
from teamrunner.core.prompts import least_of
from teamrunner.core.text import clean, cut, fence, not_the_users, quote
from teamrunner.core.tool_schema import BUILT_IN, ToolSchema
from teamrunner.llm.protocol import (
    BadRequestError,
    ContextOverflowError,
    FatalLLMError,
    LLMClient,
    LLMRequest,
    Message,
    RefusalError,
    ToolCall,
    WebSearch,
    model_name,
)
from teamrunner.tools.schemas import closed_object
from teamrunner.tools.tool import Tool, ToolError
from teamrunner.tools.toolbox import CHANGE_FILES, Toolbox, ToolResult

MAX_CALLS_IN_A_TURN = 64
# How much of one output a model is shown if its context is unknown, and the bounds if it is known.
SHOWN_CHARS = 30_000
_LEAST_SHOWN_CHARS = 2_000
_MOST_SHOWN_CHARS = 100_000
_CHARS_PER_TOKEN = 4
_MAX_EVENT_CHARS = 4_000
_SUMMARY_TRIES = 6
_MAX_PAUSES = 3
# After a rejection that only may be about length.
_GUESSED_SUMMARY_TRIES = 2
# The turns whose words beside their tool calls may be the real answer.
_LAST_REMARKS = 3

# What the loop itself says to the model. testing/ must be able to tell it from the user's words.
LAST_TURN = "You have no tool calls left. Give your final answer now, and say what is unfinished."
SUMMARISE = (
    "This is a record of work that is not finished. Write notes for going on with it: "
    "what was done and found, which files changed, and what is left."
)
FROM_NOTES = "You have begun this work already. Go on from your notes."
RESTATE = "You answered as follows. Give that same answer again, as only the JSON asked for."
SAY_SOMETHING = "Your reply was empty. Finish the work, and give your answer."
CALL_PROPERLY = (
    "That tool call was written as text, so it did not run. Make it as a real tool call, "
    "or give a final answer that does not end in one."
)
CALL_AGAIN = "Your tool call could not be read, so it did not run. Make it again, with valid JSON."
REPEATING = (
    "\n\n[You have repeated this with the same result. Do something else, or give your answer. "
    "If you are waiting for something, wait longer between calls. You will be stopped otherwise.]"
)
ATTACHED = "The user gave these with the goal:"
NOT_SHOWN = "\n[The attachments are not shown: a request that held them was rejected.]"
LISTENING = "I will read what has come in, and then go on."
ANSWER_AGAIN = (
    "This came while you wrote your answer. Do any more work that it calls for, "
    "and then give your whole answer again, in the same form."
)
CUT_MARK = " characters cut; see them with "
READ_CUT = ToolSchema(
    "read_cut",
    "Read a text that was cut, by the name that is given where it was cut.",
    closed_object(
        {"name": {"type": "string"}},
        {"offset": {"type": "integer", "description": "The character to start at; default: 0"}},
    ),
)
_TOO_MANY = ToolResult(f"Not run: a turn has {MAX_CALLS_IN_A_TURN} calls at most.", is_error=True)
_INTERRUPTED = ToolResult(
    "This call was interrupted, and its result is unknown: it may have done all, some or none of "
    "its work. Check before you repeat anything that must not happen twice.",
    is_error=True,
)
_HELD_A_SECRET = ToolResult(
    "Not run: its arguments held a secret, which was not kept while the work was interrupted. "
    "Make the same call again. If it was approved meanwhile, it will not be asked about again.",
    is_error=True,
)
_NOT_REACHED = ToolResult("Not run: an earlier call of this turn was interrupted.", is_error=True)

# Why there is no answer.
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
    """One prompt, taken to an answer.

    The history only grows or starts afresh, and the tools never change, as providers' caches and
    signed reasoning need.

    Args:
        request: The system prompt and the settings for every model call.
        talk: Tools beside the toolbox's, which pass no gate and are safe to run again.
        board: What follows the prompt, to tell of the other tasks.
        attachments: What came with the run's goal.
        briefing: The project, whose folders' instructions are told as the model reaches them.
        schema: The JSON schema that the answer must fit, if any.
        cuts: By name, the whole of each text that was cut in the prompt.
        durable: The run's call, if the steps are to be saved in it and resumed from it.

    Attributes:
        stopped: Why the model was made to answer before it chose to, if it was.
        begun: Whether the model has taken a turn.
    """

    def __init__(
        self,
        models: Models,
        request: LLMRequest,
        toolbox: Toolbox,
        prompt: str,
        *,
        talk: Sequence[Tool],
        board: str,
        attachments: tuple[Attachment, ...],
        briefing: Briefing | None,
        listener: Listener,
        schema: dict[str, Any] | None,
        cuts: Mapping[str, str],
        durable: ActiveCall | None,
    ) -> None:
        self.stopped: str | None = None
        self.begun = False
        self._models = models
        self._request = request
        self._toolbox = toolbox
        self._prompt = prompt = f"{prompt}\n\n{board}" if board else prompt
        self._listener = listener
        self._schema = schema
        self._cuts = dict(cuts)
        self._attachments = attachments
        self._briefing = briefing

        self._reader = READ_CUT
        while any(tool.name == self._reader.name for tool in toolbox.schemas):
            self._reader = replace(READ_CUT, name=f"{self._reader.name}_")
        self._talk = {tool.name: tool for tool in talk}
        self._tools: tuple[ToolSchema, ...] = ()
        if toolbox.schemas or cuts or talk:
            self._tools = (*toolbox.schemas, self._reader, *(tool.schema for tool in talk))
        # One output may take an eighth of the context.
        context = context_tokens(*models.all)
        shown = context * _CHARS_PER_TOKEN // 8 if context else SHOWN_CHARS
        self._shown = min(max(shown, _LEAST_SHOWN_CHARS), _MOST_SHOWN_CHARS)

        self._messages = [self._opening(prompt)]
        self._turns = 0
        # What the model wrote beside its last tool calls.
        self._remarks: deque[str] = deque(maxlen=_LAST_REMARKS)
        # How much of the history the provider has counted, so that the budget reserves less.
        self._counted = CountedTokens()
        # Whether the last turn was neither a call nor an answer.
        self._reminded = False
        # Whether a rejection was taken to mean "too long", and no history has passed since.
        self._guessed_too_long = False
        self._repeats = _Repeats()
        basis = (getattr(models.first, "model", None), request.system, self._tools, prompt)
        self._steps = _Steps(durable, toolbox, basis, board)

    def _opening(self, text: str) -> Message:
        if self._briefing:
            self._briefing.forget()
            if more := self._briefing.reached_by(self._prompt, is_prose=True):
                text = f"{text}\n\n{more}"
        if self._attachments:
            text += f"\n\n{ATTACHED} {', '.join(map(str, self._attachments))}."
        return Message("user", text, attachments=self._attachments)

    async def answer(self, max_steps: int) -> str:
        """Return the model's final answer, or raise `LLMError` if it gives no whole one."""
        loops = bool(self._tools) and max_steps > 1
        reply = saved = await self._resume()
        while True:
            reply = reply or await (self._loop(max_steps) if loops else self._single_turn())
            text = strip_reasoning(reply.text, self._prompt)
            if not loops or self.stopped or self._fits_schema(text):
                if self._remarks and not self._schema:
                    # Some models report beside their last tool calls, and then only say "Done".
                    text = prepend_reports(text, self._remarks)
            else:
                if reply is not saved:
                    await self._steps.save_reply(saved := reply, self._counted)
                if not await self._listener.has_news():
                    text = await self._restate(text)
            if not text or text.isspace():
                raise LLMError(_EMPTY)
            if not await self._listener.has_news():
                # This needs no step: nothing is awaited before the run journals it as the answer.
                return self._toolbox.redact(text)
            if reply is not saved:
                await self._steps.save_reply(reply, self._counted)
            self._set_aside(reply)
            reply = None

    async def _loop(self, max_steps: int) -> Message:
        """Take turns until one is an answer."""
        while self._turns + 1 < max_steps and not self._repeats.stuck:
            reply = await self._next_reply()
            self.begun = True
            if self._answer_in(reply):
                return reply
            await self._steps.save_reply(reply, self._counted)
            self._add_reply(reply)
            if reply.tool_calls:
                await self._run_tools(reply.tool_calls)
        return await self._force_answer(max_steps)

    async def _single_turn(self) -> Message:
        await self._read_guidance()
        request = replace(self._request, messages=[*self._messages], output_schema=self._schema)
        reply = await self._ask(request, None)
        if self._is_written_call(strip_reasoning(reply.text, self._prompt)):
            raise LLMError("the model wrote a tool call as its answer, but has no tools to call")
        return reply

    async def _restate(self, text: str) -> str:
        """Get an answer as JSON. Some servers call no tool while they are held to a schema."""
        said = fence("answer", prepend_reports(text, self._remarks))
        parts = [self._prompt, *self._listener.shown, RESTATE, said]
        return await self._ask_once("\n\n".join(parts), self._schema)

    def _answer_in(self, reply: Message) -> str:
        """Return the reply's text without its reasoning if it is a final answer, or else ""."""
        text = "" if reply.tool_calls else strip_reasoning(reply.text, self._prompt)
        return text if text.strip() and not self._is_written_call(text) else ""

    def _fits_schema(self, text: str) -> bool:
        return self._schema is None or has_required_keys(text, least_of(self._schema))

    def _add_reply(self, reply: Message) -> None:
        """Add a turn that is no answer to the history. One with no call gets one reminder."""
        self._turns += 1
        if reply.tool_calls:
            self._remarks.append(reply.text)
            self._messages.append(reply)
            self._reminded = False
            return
        # Providers refuse an empty turn, so only one with text joins the history.
        if strip_reasoning(reply.text, self._prompt).strip():
            said, reminder, failure = [reply], CALL_PROPERLY, _WRITTEN_CALL
        elif reply is _UNREADABLE:
            said, reminder, failure = [], CALL_AGAIN, _BAD_CALL
        else:
            said, reminder, failure = [], SAY_SOMETHING, _EMPTY
        if self._reminded:
            raise LLMError(failure)
        self._messages += [*said, Message("user", reminder)]
        self._reminded = True

    async def _force_answer(self, max_steps: int) -> Message:
        """Give the model a last turn, with no tool calls."""
        self.stopped = f"the model gave no answer in {max_steps} steps; raise max_steps"
        if self._repeats.stuck:
            self.stopped = "the model kept repeating its tool calls, with the same results"
        if not self._answer_in(reply := await self._next_reply(last=True)):
            raise LLMError(self.stopped)
        return reply

    def _is_written_call(self, text: str) -> bool:
        schema = self._schema
        # A typed answer may well describe a call.
        return is_written_call(text, self._tools, self._request.system + self._prompt) and not (
            schema and schema.get("required") and has_required_keys(text, schema)
        )

    # Guidance

    async def _read_guidance(self) -> None:
        if text := await self._listener.read(self._cuts):
            self._steps.guidance = [self._listener.count, text]
            self._add_guidance(text)

    def _add_guidance(self, text: str) -> None:
        """Add it as a user's turn, which no tool can write. Counted turns stay as they are."""
        self._toolbox.note_users_words(text)
        last = self._messages[-1]
        if last.role == "user":
            self._messages[-1] = replace(last, text=f"{last.text}\n\n{text}")
        elif last.role == "tool":
            # Some servers refuse a user's turn after a tool's.
            self._messages += [Message("assistant", LISTENING), Message("user", text)]
        else:
            self._messages.append(Message("user", f"{text}\n\n{ANSWER_AGAIN}"))

    def _set_aside(self, answer: Message) -> None:
        """Keep an answer that came before new guidance as an ordinary turn. It uses no step."""
        self._messages.append(answer)
        self._remarks.clear()
        self._reminded = False

    # Asking the model

    async def _next_reply(self, *, last: bool = False) -> Message:
        """Get the next turn, with less of the history if the request fails as it is."""
        schema = self._schema if last else None
        await self._read_guidance()
        while True:
            request = replace(
                self._request,
                messages=[*self._messages, *([Message("user", LAST_TURN)] if last else [])],
                tools=self._tools,
                allow_tool_calls=not last,
                output_schema=schema,
            )
            # A schema is input that no earlier turn has counted.
            counted = CountedTokens() if schema else self._counted
            try:
                reply = await self._ask(request, counted)
            except (LLMError, BudgetExhausted) as error:
                if not await self._shrink_history(error, counted):
                    raise
            else:
                if len(self._messages) > 1:
                    self._guessed_too_long = False
                return reply

    async def _ask_once(self, prompt: str, schema: dict[str, Any] | None) -> str:
        """Ask with no history and no tools."""
        messages = [Message("user", prompt)]
        request = replace(self._request, messages=messages, output_schema=schema, max_searches=0)
        return strip_reasoning((await self._ask(request, None)).text, self._prompt)

    async def _ask(self, request: LLMRequest, counted: CountedTokens | None) -> Message:
        for pauses in range(_MAX_PAUSES + 1):
            try:
                response = await self._models.call(request, None if pauses else counted)
            except (BadRequestError, ContextOverflowError) as error:
                # To continue without them would be to answer another question.
                if len(request.messages) == 1 and request.messages[0].attachments:
                    model = model_name(self._models.first)
                    raise FatalLLMError(f"{model} cannot take the attachments: {error}") from None
                raise
            if response.search:
                self._report_search(response.search)
            if response.stop != "paused":
                break
            request = replace(request, messages=[*request.messages, response.message])
        match response.stop:
            case "end":
                # Its blocks would refer to those of the paused turns, which are not kept.
                return replace(response.message, raw=None) if pauses else response.message
            case "bad_tool_call" if request.tools:
                return _UNREADABLE
            case "overflow":
                raise ContextOverflowError("the model's context filled up during its reply")
            case "refusal":
                said = cut(self._toolbox.redact(response.message.text), 500).strip()
                raise RefusalError(f"the model refused: {said}" if said else "the model refused")
        raise LLMError(_UNFINISHED.get(response.stop, _UNFINISHED["other"]))

    def _report_search(self, search: WebSearch) -> None:
        asked = json.dumps({"queries": search.queries}, ensure_ascii=False)
        pages = (" ".join(f"{url} {title}".split()) for url, title in search.sources.items())
        call_id = f"search-{zlib.crc32(ascii(asked).encode()):08x}"
        report(ToolCalled(call_id, WEB_SEARCH, clean(self._toolbox.redact(asked))))
        report(ToolReturned(call_id, WEB_SEARCH, clean("\n".join(pages)), False))

    # Shrinking the history

    async def _shrink_history(self, error: Exception, counted: CountedTokens) -> bool:
        """Take out of the history what may have caused the error. Return whether anything was."""
        messages, rejected = self._messages, isinstance(error, BadRequestError)
        has_turns = len(messages) > 1
        if _may_be_due_to_attachments(error, messages, counted):
            # The model can often do the work without them.
            if log := logger(logging.WARNING):
                log.warning("attachments left out", error=self._toolbox.redact(str(error)))
            self._drop_attachments()
            self._steps.attachments_dropped = True
        elif isinstance(error, ContextOverflowError) and has_turns:
            await self._summarise(_SUMMARY_TRIES)
        elif rejected and any(message.raw for message in messages):
            # Signed reasoning may be bound to the prompt and tools from before a resume.
            self._messages = [replace(message, raw=None) for message in messages]
        elif rejected and has_turns and not self._guessed_too_long:
            # Providers have too many ways of saying "too long" to know them all.
            self._guessed_too_long = True
            await self._summarise(_GUESSED_SUMMARY_TRIES)
        else:
            return False
        return True

    def _drop_attachments(self) -> None:
        self._messages = [
            replace(each, text=each.text + NOT_SHOWN, attachments=()) if _has_files(each) else each
            for each in self._messages
        ]

    async def _summarise(self, tries: int) -> None:
        """Replace a history that has outgrown the context with the model's notes on it."""
        record = _transcript(self._messages)
        limit = len(record)
        for tries_left in reversed(range(tries)):
            limit //= 2
            prompt = f"{SUMMARISE}\n\n{fence('record', cut(record, limit))}"
            try:
                notes = await self._ask_once(prompt, None)
                break
            except (ContextOverflowError, BadRequestError):
                if not tries_left:
                    raise
        await self._steps.save_notes(notes)
        self._restart_from(notes)

    def _restart_from(self, notes: str) -> None:
        whole = f"The whole record: {self._keep_cut('record', _transcript(self._messages))}"
        parts = [self._prompt, FROM_NOTES, fence("notes", notes), whole, *self._listener.shown]
        self._messages = [self._opening("\n\n".join(parts))]
        self._counted = CountedTokens()

    # Running tools

    async def _run_tools(self, calls: Sequence[ToolCall]) -> None:
        """Run a turn's calls and add their results."""
        results, began = [_TOO_MANY] * len(calls), monotonic()
        names = [self._name_call(call) for call in calls[:MAX_CALLS_IN_A_TURN]]
        await self._run_some(calls, dict(enumerate(names)), results)
        self._add_results(calls, results, seconds=monotonic() - began)

    async def _run_some(
        self,
        calls: Sequence[ToolCall],
        names: Mapping[int, str],
        results: list[ToolResult],
        announced: Collection[int] = (),
    ) -> None:
        """Run the calls that `names` has the places of, at once unless one changes files."""

        def shown(text: str) -> str:
            return clean(cut(self._toolbox.redact(text), _MAX_EVENT_CHARS))

        def announce(index: int) -> ToolCalled:
            call = calls[index]
            called = ToolCalled(shown(call.id), shown(call.name), shown(call.arguments))
            if index not in announced:
                report(called)
            return called

        async def run(index: int, called: ToolCalled) -> None:
            # Until its result is saved: a call whose other tools all wait may be stopped.
            with in_tool_call(names[index]):
                try:
                    results[index] = result = await self._run_tool(calls[index])
                except TaskBlocked as error:
                    report(ToolReturned(called.call_id, called.tool, describe(error), False))
                    raise
                report(ToolReturned(called.call_id, called.tool, result.text, result.is_error))
                await self._steps.save_result(index, result)

        if _run_in_order(calls):
            for index in names:
                await run(index, announce(index))
        else:
            async with plain_task_group() as group:
                for index in names:
                    # Announced here: tasks start in any order, and the reviewer is shown this one.
                    group.start_soon(run, index, announce(index))

    async def _run_tool(self, call: ToolCall) -> ToolResult:
        toolbox, reader = self._toolbox, self._reader
        if call.name == reader.name:
            # No rule applies to it: it shows only what the model has been given already.
            tool = Tool(reader.name, reader.description, reader.parameters, self._read_cut)
            toolbox = toolbox.ungated(tool)
        elif call.name in self._talk:
            toolbox = toolbox.ungated(self._talk[call.name])
        schema = next((tool for tool in self._tools if tool.name == call.name), None)
        return await through(
            INTERCEPTORS.get(),
            lambda interceptor, proceed: interceptor.tool(call, schema, proceed),
            lambda: toolbox.run(call.name, call.arguments),
        )

    def _name_call(self, call: ToolCall) -> str:
        """Name a tool call, for its idempotency key, by what it does and how often that was done.

        Not by its place or its id: a model that is asked again after a crash may change both.
        """
        if (served := CURRENT.get()) is None:
            return ""
        # As it is saved, so that a resumed call comes to the same name.
        arguments = _normalised(clean(self._toolbox.redact(call.arguments)))
        action = hashlib.sha256(ascii((tool_key(), call.name, arguments)).encode()).hexdigest()
        name = next(each for n in count() if (each := f"{action}-{n}") not in served.tool_calls)
        served.tool_calls.add(name)
        return name

    def _add_results(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], *, seconds: float
    ) -> None:
        warn = self._repeats.add(calls, results, seconds)
        for place, (call, result) in enumerate(zip(calls, results, strict=True), 1):
            text = result.text
            if len(text) > self._shown and call.name != self._reader.name:
                head, excess = self._shown // 2, len(text) - self._shown
                how = self._keep_cut(f"output{place}", text, head)
                mark = f"\n[... {excess:,}{CUT_MARK}{how} ...]\n"
                text = text[:head] + mark + text[head + excess :]
            if call.name in self._talk:
                self._toolbox.note_users_words(text)
            else:
                text = not_the_users(text)
            briefing = self._briefing if call.name in BUILT_IN else None
            if briefing and (more := briefing.reached_by(call.arguments, is_prose=False)):
                text = f"{text}\n\n{more}"
            if warn and place == len(calls):
                # In a result, since some servers refuse a user's turn after a tool's.
                text += REPEATING
            self._messages.append(
                Message(
                    "tool",
                    text,
                    attachments=result.attachments,
                    tool_call_id=call.id,
                    is_error=result.is_error,
                )
            )

    def _keep_cut(self, kind: str, text: str, offset: int = 0) -> str:
        """Keep a text under a name that is the same after a resume, and say how to read it."""
        name = f"{kind}-{len(self._repeats.turns)}"
        self._cuts[name] = text
        return f"{self._reader.name}(name={quote(name)}, offset={offset})"

    async def _read_cut(self, name: object, offset: object = 0) -> str:
        if not isinstance(name, str) or name not in self._cuts:
            raise ToolError(unknown("cut text", str(name), self._cuts))
        text, start = self._toolbox.redact(self._cuts[name]), offset or 0
        if not isinstance(start, int) or not 0 <= start < len(text):
            raise ToolError(f"offset must be a whole number from 0 to {len(text) - 1}")
        if (end := start + self._shown) >= len(text):
            return text[start:]
        return f"{text[start:end]}\n[{len(text) - end:,} characters more; go on with offset={end}]"

    # Resuming

    async def _resume(self) -> Message | None:
        """Rebuild the history from the saved steps, if any, and return the answer if one is there.

        No model is asked, and no tool is run but one that was stopped at a question.
        """
        answer = None
        for step in (steps := await self._steps.load()):
            if answer:
                self._set_aside(answer)
                answer = None
            if isinstance(step, str):
                self._restart_from(step)
                continue
            if step.guidance:
                self._listener.note_shown(*step.guidance)
                self._add_guidance(step.guidance[1])
            if step.attachments_dropped:
                self._drop_attachments()
            self.begun, self._counted = True, step.counted
            if self._answer_in(step.reply):
                answer = step.reply
                continue
            self._add_reply(step.reply)
            if step.reply.tool_calls:
                await self._restore_results(step, is_last=step is steps[-1])
        return answer

    async def _restore_results(self, turn: "_SavedTurn", *, is_last: bool) -> None:
        """Answer a saved turn's calls. Only the model knows if it is safe to run one again.

        But one that stopped at a question has done nothing yet, nor have those in line behind it.
        """
        calls, missing = turn.reply.tool_calls, _INTERRUPTED
        results, in_order = [_TOO_MANY] * len(calls), _run_in_order(calls)
        names = [self._name_call(call) for call in calls[:MAX_CALLS_IN_A_TURN]]
        stopped: set[int] = set()
        due: dict[int, str] = {}
        for index, name in enumerate(names):
            if index in turn.results:
                results[index] = turn.results[index]
                continue
            may_repeat = calls[index].name in self._talk or stopped_at_a_question(name)
            if is_last and missing is _INTERRUPTED and may_repeat:
                stopped.add(index)
            if missing is _INTERRUPTED and (index in stopped or (in_order and stopped)):
                if index not in turn.masked or calls[index].name in self._talk:
                    due[index] = name
                    continue
                # It would run with the mask in the secret's place, which nobody approved.
                missing = _HELD_A_SECRET
            results[index], missing = missing, _NOT_REACHED if in_order else _INTERRUPTED
            # If the model repeats this call, it gets the same key.
            if served := CURRENT.get():
                served.tool_calls.discard(name)
        await self._run_some(calls, due, results, announced=stopped)
        self._add_results(calls, results, seconds=_Repeats.POLL_SECONDS)


def context_tokens(*clients: LLMClient) -> int | None:
    """Return the smallest context window among the clients that know theirs."""
    sizes = (getattr(client, "context_tokens", None) for client in clients)
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def _may_be_due_to_attachments(
    error: Exception, messages: Sequence[Message], counted: CountedTokens
) -> bool:
    """Whether a request that failed so might pass without its images and PDFs."""
    if isinstance(error, BadRequestError | ContextOverflowError):
        return any(map(_has_files, messages))
    if isinstance(error, FatalLLMError | RefusalError):
        return False
    # A budget reserves much for one that is not yet counted, and a server may crash on it.
    return any(map(_has_files, messages[counted.messages :]))


def _has_files(message: Message) -> bool:
    """Say whether it is a tool's result with attachments. The user's are never left out."""
    return message.role == "tool" and bool(message.attachments)


def _run_in_order(calls: Sequence[ToolCall]) -> bool:
    # A model that writes a file and runs it in one turn means the two in that order.
    return len(calls) == 1 or any(call.name in CHANGE_FILES for call in calls)


def _normalised(arguments: str) -> str:
    """Return a call's arguments without their spacing and order."""
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(arguments), sort_keys=True)
    return arguments


def _transcript(messages: Sequence[Message]) -> str:
    # No line of a tool's output may pass for a user's turn.
    return "\n\n".join(
        f"{message.role}: "
        + message.text.replace("\nuser:", "\n> user:")
        + "".join(f"\ncalled {call.name} with {call.arguments}" for call in message.tool_calls)
        for message in messages
    )


class _Repeats:
    """Notices a model that makes the same calls, with the same results, over and over."""

    LONGEST_CYCLE = 4
    CYCLES_BEFORE_WARNING = 3
    TURNS_AFTER_WARNING = 5
    # A poll gets the same result too, but it waits. Such a turn counts for a quarter.
    POLL_SECONDS = 1.0

    def __init__(self) -> None:
        self.turns: list[int] = []
        self._turns_left: float | None = None

    @property
    def stuck(self) -> bool:
        """Whether the model was warned, and kept repeating itself."""
        return self._turns_left is not None and self._turns_left <= 0

    def add(self, calls: Sequence[ToolCall], results: Sequence[ToolResult], seconds: float) -> bool:
        """Count a turn, and say whether to warn the model now."""
        actions = ((call.name, _normalised(call.arguments)) for call in calls)
        self.turns.append(hash(frozenset(zip(actions, results, strict=True))))
        turns, times = self.turns, self.CYCLES_BEFORE_WARNING
        lengths = range(1, self.LONGEST_CYCLE + 1)
        if not any(turns[-length * times :] == turns[-length:] * times for length in lengths):
            self._turns_left = None
        elif self._turns_left is None:
            self._turns_left = self.TURNS_AFTER_WARNING
            return True
        else:
            self._turns_left -= 0.25 if seconds >= self.POLL_SECONDS else 1
        return False


@dataclass(frozen=True, slots=True)
class _SavedTurn:
    """A reply, and the results of those of its tool calls that ended, by their place in it."""

    reply: Message
    counted: CountedTokens
    attachments_dropped: bool
    guidance: tuple[int, str] | None
    # The places of the calls whose arguments were saved with a secret taken out.
    masked: Collection[int]
    results: dict[int, ToolResult] = field(default_factory=dict)


class _Steps:
    """Saves a conversation in the run's journal, in the format of docs/journal-format.md.

    `basis` is what a request's size depends on besides its turns. With no `call`, nothing is saved.

    Attributes:
        attachments_dropped: Whether that has happened since the last reply was saved.
        guidance: What the model was shown since then: the `Listener`'s count, and the text.
    """

    def __init__(
        self, call: ActiveCall | None, toolbox: Toolbox, basis: object, board: str
    ) -> None:
        self.attachments_dropped = False
        self.guidance: list[object] | None = None
        self._call = call if call and call.journal else None
        self._redact, self._newly_seen = toolbox.redact, toolbox.newly_seen
        self._unhashed = basis
        # Saved with the first step.
        self._board = "" if call and call.request.steps else board

    @cached_property
    def _basis(self) -> int:
        return zlib.crc32(ascii(self._unhashed).encode())

    async def save_reply(self, reply: Message, counted: CountedTokens) -> None:
        if not self._call:
            return
        calls = [(call.id, call.name, call.arguments) for call in reply.tool_calls]
        step: dict[str, object] = {
            "kind": "reply",
            "text": self._safe(reply.text),
            "calls": [list(map(self._safe, call)) for call in calls],
            "raw": self._raw_json(reply.raw),
            "counted": [counted.messages, counted.tokens, self._basis],
        }
        rare = {
            "attachments_dropped": self.attachments_dropped,
            "guidance": self.guidance,
            "board": self._board,
            "masked": [n for n, (*_, given) in enumerate(calls) if self._redact(given) != given],
        }
        self.attachments_dropped, self.guidance, self._board = False, None, ""
        await self._call.save(step | {key: value for key, value in rare.items() if value})

    async def save_result(self, index: int, result: ToolResult) -> None:
        if not (self._call and self._call.journal):
            return
        step = {"kind": "result", "call": index, "text": result.text, "error": result.is_error}
        if seen := self._newly_seen():
            step["seen"] = {self._safe(name): digest for name, digest in seen.items()}
        if result.attachments:
            step["attachments"] = [
                [await self._call.journal.put_blob(each.data), each.media_type, each.name]
                for each in result.attachments
            ]
        await self._call.save(step)

    async def save_notes(self, notes: str) -> None:
        if self._call:
            await self._call.save({"kind": "notes", "text": self._safe(notes)})

    async def load(self) -> list[_SavedTurn | str]:
        """Return the turns that were saved earlier, and as text the notes of each summary."""
        earlier: list[_SavedTurn | str] = []
        if not (self._call and self._call.journal):
            return earlier
        for step in self._call.request.steps:
            if step["kind"] == "reply":
                calls = tuple(ToolCall(*call) for call in step["calls"])
                raw = step["raw"] and json.loads(step["raw"])
                messages, tokens, basis = step["counted"]
                # A count made under another prompt or model would let a reservation fall short.
                counted = (
                    CountedTokens(messages, tokens) if basis == self._basis else CountedTokens()
                )
                reply = Message("assistant", step["text"], calls, raw=raw)
                turn = _SavedTurn(
                    reply,
                    counted,
                    step.get("attachments_dropped", False),
                    step.get("guidance"),
                    step.get("masked", ()),
                )
                earlier.append(turn)
            elif step["kind"] == "result":
                files = [
                    Attachment(await self._call.journal.get_blob(blob), media_type, name)
                    for blob, media_type, name in step.get("attachments", ())
                ]
                turn.results[step["call"]] = ToolResult(step["text"], step["error"], tuple(files))
            else:
                earlier.append(step["text"])
        return earlier

    def _safe(self, text: str) -> str:
        return clean(self._redact(text))

    def _raw_json(self, raw: object) -> str | None:
        """Return it as JSON text, which a journal reads back at any depth. It is never altered."""
        try:
            text = json.dumps(raw, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError):
            return None
        return None if raw is None or self._redact(text) != text else text
