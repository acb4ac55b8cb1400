"""Running the tool calls of one turn."""

from collections.abc import Mapping, Sequence

from teamrunner.agents.steps import Steps
from teamrunner.calls.call import report
from teamrunner.calls.interception import INTERCEPTORS, through
from teamrunner.calls.task_group import plain_task_group
from teamrunner.core.events import ToolCalled, ToolReturned
from teamrunner.core.text import clean, cut
from teamrunner.llm.protocol import Message, ToolCall
from teamrunner.tools.toolbox import Toolbox, ToolResult

MAX_CALLS_IN_A_TURN = 64
_MAX_EVENT_CHARS = 4_000
# A model that writes a file and runs it in one turn means the two in that order.
_CHANGE_THE_WORKSPACE = frozenset({"write", "edit", "bash"})
_TOO_MANY = ToolResult(f"Not run: a turn has {MAX_CALLS_IN_A_TURN} calls at most.", is_error=True)
_INTERRUPTED = ToolResult(
    "This call was interrupted, and its result is unknown: it may have done all, some or none of "
    "its work. Check before you repeat anything that must not happen twice.",
    is_error=True,
)
_NOT_REACHED = ToolResult("Not run: an earlier call of this turn was interrupted.", is_error=True)


async def run_tool_calls(
    toolbox: Toolbox, calls: Sequence[ToolCall], steps: Steps
) -> list[Message]:
    """Return an answer for each call, in order. Calls run at once unless one changes files."""
    results = [_TOO_MANY] * len(calls)

    def shown(text: str) -> str:
        return clean(cut(toolbox.redact(text), _MAX_EVENT_CHARS))

    def announce(call: ToolCall) -> ToolCalled:
        report(called := ToolCalled(shown(call.id), shown(call.name), shown(call.arguments)))
        return called

    async def run(index: int, call: ToolCall, called: ToolCalled) -> None:
        results[index] = result = await _run(toolbox, call)
        report(ToolReturned(called.call_id, called.tool, shown(result.text), result.is_error))
        await steps.save_result(index, result)

    admitted = enumerate(calls[:MAX_CALLS_IN_A_TURN])
    if _run_in_order(calls):
        for index, call in admitted:
            await run(index, call, announce(call))
    else:
        async with plain_task_group() as group:
            for index, call in admitted:
                # Announced here, as tasks start in any order and the reviewer is shown this one.
                group.start_soon(run, index, call, announce(call))
    return _answers(calls, results)


def recall_tool_calls(calls: Sequence[ToolCall], ended: Mapping[int, ToolResult]) -> list[Message]:
    """Answer the calls of a saved turn. None runs again: only the model knows if that is safe."""
    results, missing, in_order = [_TOO_MANY] * len(calls), _INTERRUPTED, _run_in_order(calls)
    for index in range(min(len(calls), MAX_CALLS_IN_A_TURN)):
        results[index] = ended.get(index, missing)
        if in_order and index not in ended:
            missing = _NOT_REACHED
    return _answers(calls, results)


async def _run(toolbox: Toolbox, call: ToolCall) -> ToolResult:
    if not (interceptors := INTERCEPTORS.get()):
        return await toolbox.run(call.name, call.arguments)
    schema = next((schema for schema in toolbox.schemas if schema.name == call.name), None)
    return await through(
        interceptors,
        lambda interceptor, on: interceptor.tool(call, schema, on),
        lambda: toolbox.run(call.name, call.arguments),
    )


def _run_in_order(calls: Sequence[ToolCall]) -> bool:
    return len(calls) == 1 or any(call.name in _CHANGE_THE_WORKSPACE for call in calls)


def _answers(calls: Sequence[ToolCall], results: Sequence[ToolResult]) -> list[Message]:
    return [
        Message("tool", result.text, tool_call_id=call.id, is_error=result.is_error)
        for call, result in zip(calls, results, strict=True)
    ]
