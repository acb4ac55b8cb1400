"""A conversation's tool calls: running them, keeping what is cut, and noticing repeats."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic

from teamrunner.agents.steps import Steps
from teamrunner.calls.call import CURRENT, report
from teamrunner.calls.interception import INTERCEPTORS, through
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.commands import CallRequest
from teamrunner.core.errors import unknown
from teamrunner.core.events import ToolCalled, ToolReturned
from teamrunner.core.text import clean, cut, quote
from teamrunner.llm.protocol import Message, ToolCall
from teamrunner.tools.gate import Gate
from teamrunner.tools.tool import Tool, ToolError
from teamrunner.tools.toolbox import CHANGE_FILES, Toolbox, ToolResult

MAX_CALLS_IN_A_TURN = 64
READ_CUT = "read_cut"
READ_CUT_DESCRIPTION = "Read a text that was cut, by the name that is given where it was cut."
# Of one output: if the model's context is unknown, and the bounds if it is known.
SHOWN_CHARS = 30_000
_LEAST_SHOWN_CHARS = 2_000
_MOST_SHOWN_CHARS = 100_000
_MAX_EVENT_CHARS = 4_000

_LONGEST_CYCLE = 4
_CYCLES_BEFORE_WARNING = 3
_TURNS_AFTER_WARNING = 5
# A poll gets the same result too, but it waits. Such a turn counts for a quarter.
_WAIT_SECONDS = 1.0

CUT_MARK = " characters cut; see them with "
REPEATING = (
    "\n\n[You have repeated this with the same result. Do something else, or give your answer. "
    "If you are waiting for something, wait longer between calls. You will be stopped otherwise.]"
)
_TOO_MANY = ToolResult(f"Not run: a turn has {MAX_CALLS_IN_A_TURN} calls at most.", is_error=True)
_INTERRUPTED = ToolResult(
    "This call was interrupted, and its result is unknown: it may have done all, some or none of "
    "its work. Check before you repeat anything that must not happen twice.",
    is_error=True,
)
_NOT_REACHED = ToolResult("Not run: an earlier call of this turn was interrupted.", is_error=True)

# The run's call that the running tool serves. A session inside that tool is not answering it.
IN_A_TOOL_OF: ContextVar[CallRequest | None] = ContextVar("teamrunner.tool", default=None)


class ToolCalls:
    """The tools of one conversation: the toolbox's, and `read_cut`.

    `cuts` has the whole of each text that was cut in the prompt. `read_cut` is offered from the
    first turn or never, as a change of tools voids a provider's cache and its signed reasoning.
    """

    def __init__(self, toolbox: Toolbox, cuts: Mapping[str, str], context: int | None) -> None:
        self.redact = toolbox.redact
        self.schemas = toolbox.schemas
        self._toolbox = toolbox
        self._cuts = dict(cuts)
        # About an eighth of the context.
        shown = context // 2 if context else SHOWN_CHARS
        self._shown = min(max(shown, _LEAST_SHOWN_CHARS), _MOST_SHOWN_CHARS)
        self._reader = READ_CUT
        while any(schema.name == self._reader for schema in self.schemas):
            self._reader += "_"
        if self.schemas or cuts:
            # No rule applies to it: it shows only what the model has been given already.
            tool = Tool(self._reader, READ_CUT_DESCRIPTION, _READ_CUT_PARAMETERS, self._read_cut)
            self._own = Toolbox([tool], Gate())
            self.schemas += self._own.schemas
        self._turns: list[int] = []
        self._turns_left: float | None = None

    @property
    def stuck(self) -> bool:
        """Whether the model was told that it repeats itself, and went on."""
        return self._turns_left is not None and self._turns_left <= 0

    async def run(self, calls: Sequence[ToolCall], steps: Steps) -> list[Message]:
        """Return an answer for each call, in order. Calls run at once unless one changes files."""
        results, began = [_TOO_MANY] * len(calls), monotonic()

        def shown(text: str) -> str:
            return clean(cut(self.redact(text), _MAX_EVENT_CHARS))

        def announce(call: ToolCall) -> ToolCalled:
            report(called := ToolCalled(shown(call.id), shown(call.name), shown(call.arguments)))
            return called

        async def run(index: int, call: ToolCall, called: ToolCalled) -> None:
            results[index] = result = await self._run(call)
            report(ToolReturned(called.call_id, called.tool, result.text, result.is_error))
            await steps.save_result(index, result)

        admitted = enumerate(calls[:MAX_CALLS_IN_A_TURN])
        if _run_in_order(calls):
            for index, call in admitted:
                await run(index, call, announce(call))
        else:
            async with plain_task_group() as group:
                for index, call in admitted:
                    # Announced here: tasks start in any order, and the reviewer is shown this one.
                    group.start_soon(run, index, call, announce(call))
        return self._answers(calls, results, waited=monotonic() - began >= _WAIT_SECONDS)

    def recall(self, calls: Sequence[ToolCall], ended: Mapping[int, ToolResult]) -> list[Message]:
        """Answer a saved turn's calls. None runs again: only the model knows if that is safe."""
        results, missing, in_order = [_TOO_MANY] * len(calls), _INTERRUPTED, _run_in_order(calls)
        for index in range(min(len(calls), MAX_CALLS_IN_A_TURN)):
            results[index] = ended.get(index, missing)
            if in_order and index not in ended:
                missing = _NOT_REACHED
        return self._answers(calls, results, waited=True)

    def keep(self, kind: str, text: str, offset: int = 0) -> str:
        """Keep a text under a name that is the same after a resume, and say how to read it."""
        name = f"{kind}-{len(self._turns)}"
        self._cuts[name] = text
        return f"{self._reader}(name={quote(name)}, offset={offset})"

    async def _run(self, call: ToolCall) -> ToolResult:
        toolbox = self._own if call.name == self._reader else self._toolbox
        schema = next((schema for schema in self.schemas if schema.name == call.name), None)
        served = CURRENT.get()
        token = IN_A_TOOL_OF.set(served._ask if served else None)
        try:
            return await through(
                INTERCEPTORS.get(),
                lambda interceptor, on: interceptor.tool(call, schema, on),
                lambda: toolbox.run(call.name, call.arguments),
            )
        finally:
            IN_A_TOOL_OF.reset(token)

    async def _read_cut(self, name: object, offset: object = 0) -> str:
        if not isinstance(name, str) or name not in self._cuts:
            raise ToolError(unknown("cut text", str(name), self._cuts))
        text, start = self.redact(self._cuts[name]), offset or 0
        if not isinstance(start, int) or not 0 <= start < len(text):
            raise ToolError(f"offset must be a whole number from 0 to {len(text) - 1}")
        if (end := start + self._shown) >= len(text):
            return text[start:]
        return f"{text[start:end]}\n[{len(text) - end:,} characters more; go on with offset={end}]"

    def _answers(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], *, waited: bool
    ) -> list[Message]:
        pairs = list(zip(calls, results, strict=True))
        self._turns.append(hash(frozenset((*_meaning(call), result) for call, result in pairs)))
        texts = [
            result.text if call.name == self._reader else self._fitted(result.text, place)
            for place, (call, result) in enumerate(pairs, 1)
        ]
        if not self._repeating():
            self._turns_left = None
        elif self._turns_left is None:
            # In a result, since some servers refuse a user's turn after a tool's.
            texts[-1] += REPEATING
            self._turns_left = _TURNS_AFTER_WARNING
        else:
            self._turns_left -= 0.25 if waited else 1
        return [
            Message("tool", text, tool_call_id=call.id, is_error=result.is_error)
            for text, (call, result) in zip(texts, pairs, strict=True)
        ]

    def _fitted(self, text: str, place: int) -> str:
        if (excess := len(text) - self._shown) <= 0:
            return text
        head = self._shown // 2
        how = self.keep(f"output{place}", text, head)
        return f"{text[:head]}\n[... {excess:,}{CUT_MARK}{how} ...]\n{text[head + excess :]}"

    def _repeating(self) -> bool:
        return any(
            self._turns[-length * _CYCLES_BEFORE_WARNING :]
            == self._turns[-length:] * _CYCLES_BEFORE_WARNING
            for length in range(1, _LONGEST_CYCLE + 1)
        )


_READ_CUT_PARAMETERS = {
    "properties": {
        "name": {"type": "string"},
        "offset": {"type": "integer", "description": "The character to start at; default: 0"},
    },
    "required": ["name"],
    "additionalProperties": False,
}


def _meaning(call: ToolCall) -> tuple[str, str]:
    """Return the call without the spacing and the order of its arguments."""
    with suppress(ValueError, RecursionError):
        return call.name, json.dumps(json.loads(call.arguments), sort_keys=True)
    return call.name, call.arguments


def _run_in_order(calls: Sequence[ToolCall]) -> bool:
    # A model that writes a file and runs it in one turn means the two in that order.
    return len(calls) == 1 or any(call.name in CHANGE_FILES for call in calls)
