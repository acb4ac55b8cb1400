"""What a call was asked, as text that can be stored, compared and shown as a diff."""

import json
from collections import Counter
from collections.abc import Sequence
from difflib import unified_diff
from itertools import islice

from teamrunner.calls.call import CURRENT, ActiveCall
from teamrunner.core.text import cut
from teamrunner.core.tool_schema import ToolSchema
from teamrunner.llm.protocol import LLMClient, LLMRequest, ToolCall, model_name
from teamrunner.testing import authorship
from teamrunner.testing.recording import Part

_CONTEXT_LINES = 2
# difflib takes quadratic time, and the start of a change says enough.
_MAX_LINES_COMPARED = 500
_MAX_LINES_SHOWN = 60
_MAX_LINE_CHARS = 600


def of_model(client: LLMClient, request: LLMRequest, brief: str) -> list[Part]:
    """What stays the same from turn to turn is first. The output cap, a budget's, is left out."""
    parts: list[Part] = [("model", model_name(client))]
    if request.temperature is not None:
        parts.append(("temperature", repr(float(request.temperature))))
    if request.system:
        parts.append(_part("system", request.system, authorship.in_system(request.system)))
    tools = {tool.name: tool for tool in request.tools}
    for name, tool in sorted(tools.items()):
        text = f"{name}\n{tool.description}\n{_json(tool.parameters)}"
        parts.append(_part("tool", text, authorship.in_tool(tool, request.system)))
    called: dict[str | None, ToolSchema | None] = {}
    for message in request.messages:
        if message.role == "tool":
            label = "tool error" if message.is_error else "tool result"
            share = authorship.in_result(message, called.get(message.tool_call_id), request.system)
            parts.append(_part(label, message.text, share))
        elif message.role == "user":
            parts.append(_part("user", message.text, authorship.in_prompt(message.text, brief)))
        elif message.text or not message.tool_calls:
            parts.append((message.role, message.text))
        for call in message.tool_calls:
            called[call.id] = tools.get(call.name)
            parts += of_tool(call)
    if not request.allow_tool_calls:
        parts.append(("tool calls", "not allowed"))
    return parts + _schema(request.output_schema)


def of_executor(call: ActiveCall, brief: str) -> list[Part]:
    return [("prompt", call._ask.prompt, brief), *_schema(call.output_schema)]


def of_tool(call: ToolCall) -> list[Part]:
    return [("tool call", f"{call.name} {call.arguments}")]


def changed_by_user(parts: Sequence[Part], others: Sequence[Part]) -> list[Part]:
    """Return the user's share of each part that `others` does not have to the letter."""
    unmatched = Counter(part[:2] for part in others)
    changed: list[Part] = []
    for part in parts:
        unmatched[part[:2]] -= 1
        if unmatched[part[:2]] < 0 and part[-1]:
            changed.append((part[0], part[-1]))
    return changed


def shared(first: Sequence[object], second: Sequence[object]) -> int:
    """Count the items that both begin with."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def diff(recorded: Sequence[Part], now: Sequence[Part]) -> str:
    """Return a short unified diff that is safe to print."""
    old, new = _lines(recorded), _lines(now)
    same = shared(old, new)
    if same < min(len(old), len(new)):
        # In a long line, the change must not fall into the part that is cut.
        skipped = shared(old[same], new[same]) - _MAX_LINE_CHARS // 2
        if skipped > 0:
            old[same], new[same] = (f"...{side[same][skipped:]}" for side in (old, new))
    window = slice(max(same - _CONTEXT_LINES, 0), same + _MAX_LINES_COMPARED)
    changes = unified_diff(old[window], new[window], n=_CONTEXT_LINES, lineterm="")
    # Its own heading is left out, and so are its line numbers, which count from the window.
    lines = ["@@" if line.startswith("@@") else _shown(line) for line in islice(changes, 3, None)]
    if (more := len(lines) - _MAX_LINES_SHOWN) > 0:
        half = _MAX_LINES_SHOWN // 2
        lines[half:-half] = [f"[... {more:,} lines cut ...]"]
    return "\n".join(["--- recorded", "+++ now", *lines])


def _lines(parts: Sequence[Part]) -> list[str]:
    return [line for label, text, *_ in parts for line in (f"[{label}]", *text.split("\n"))]


def _shown(line: str) -> str:
    line = cut(line, _MAX_LINE_CHARS).replace("\n", " ")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def _part(label: str, text: str, share: str) -> Part:
    return (label, text) if share == text else (label, text, share)


def _schema(schema: object) -> list[Part]:
    if schema is None:
        return []
    call, text = CURRENT.get(), _json(schema)
    return [_part("output schema", text, "" if call else text)]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
