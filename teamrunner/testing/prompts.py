"""Prompts as a recording holds them: labelled parts of text, to compare and to show as a diff.

Each part also has the user's share of it. A later release may word its prompts anew, and a
recording must still replay, so it is then held to that share alone. What is in doubt counts as our
own wording: a change there gets a warning, not a failure.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from difflib import unified_diff
from functools import cache
from hashlib import sha256
from itertools import islice
from pathlib import Path

from teamrunner.agents import agent, definition, loop, talk
from teamrunner.autoteam import prompts as planning
from teamrunner.calls.call import CURRENT, ActiveCall
from teamrunner.core import project
from teamrunner.core.content import Attachment
from teamrunner.core.plans import OUTPUT_ID
from teamrunner.core.questions import Question
from teamrunner.core.stages import CallRequest
from teamrunner.core.text import NOT_THE_USER, cut
from teamrunner.core.tool_schema import BUILT_IN, ToolSchema
from teamrunner.llm.protocol import (
    STANDS_IN_FOR,
    LLMClient,
    LLMRequest,
    Message,
    ToolCall,
    model_name,
)
from teamrunner.runner import inner
from teamrunner.testing.recording import Part
from teamrunner.tools import toolbox
from teamrunner.tools.builtin import SHELL

_SLOT_HEADINGS = ("Guidelines:\n", "Response style:\n")
_ATTACHMENT_LINE = re.compile(r"(?:^|\n)\[the attachment .*\]$", re.MULTILINE)
_BOARD = re.compile(rf"\n\n{re.escape(talk.BOARD)}\n\n<(board(?:-\d+)?)>\n.*?\n</\1>", re.DOTALL)
_FILES, _INSTRUCTIONS = (
    re.compile(rf"(?:\n\n|^){re.escape(words)}\n\n<([\w-]+)>\n.*?\n</\1>", re.DOTALL)
    for words in (project.FILES, project.INSTRUCTIONS)
)
_GUIDANCE = re.compile(r"^<(?:user-guidance|member-note)", re.MULTILINE)
_CONTEXT_LINES = 2
# difflib takes quadratic time, and the start of a change says enough.
_MAX_LINES_COMPARED = 500
_MAX_LINES_SHOWN = 60
_MAX_LINE_CHARS = 600


def of_model(client: LLMClient, request: LLMRequest, brief: str) -> list[Part]:
    """Return a request's parts, the lasting ones first.

    What depends on timing is left out: the budget's output cap, and the board with its tool.
    So is the way out, which is the same for every worker, and the list of the project's files,
    among which the recording itself may be.
    """
    parts: list[Part] = [("model", model_name(STANDS_IN_FOR.get() or client))]
    if request.temperature is not None:
        parts.append(("temperature", repr(float(request.temperature))))
    if request.effort:
        parts.append(("effort", request.effort))
    if request.max_searches:
        parts.append(("web", "allowed"))
    if request.system:
        system = _FILES.sub("", request.system)
        parts.append(_part("system", system, _share_of_system(system)))
    ours = (talk.LEAVE_NOTE.schema, talk.REPORT_BLOCKED.schema)
    tools = {tool.name: tool for tool in request.tools if tool not in ours}
    for name, tool in sorted(tools.items()):
        text = f"{name}\n{tool.description}\n{_json(tool.parameters)}"
        parts.append(_part("tool", text, _share_of_tool(tool, request.system)))
    called: dict[str | None, ToolSchema | None] = {}
    for message in request.messages:
        if message.role == "tool":
            label = "tool error" if message.is_error else "tool result"
            is_users = _is_users(called.get(message.tool_call_id), request.system)
            parts.append(_part(label, message.text, _share_of_result(message) if is_users else ""))
            parts += (_of_attachment(each, is_users) for each in message.attachments)
        elif message.role == "user":
            text = _BOARD.sub("", message.text) if talk.BOARD in message.text else message.text
            # Any change makes a plain text of a prompt that knows its subject.
            text = text.replace(f"\n\n{talk.WAY_OUT}", "") if talk.WAY_OUT in text else text
            parts.append(_part("user", text, _share_of_prompt(text, brief)))
            parts += (_of_attachment(each, True) for each in message.attachments)
        elif message.text or not message.tool_calls:
            share = "" if message.text == loop.LISTENING else message.text
            parts.append(_part(message.role, message.text, share))
        for call in message.tool_calls:
            called[call.id] = tools.get(call.name)
            parts += of_tool(call)
    if not request.allow_tool_calls:
        parts.append(("tool calls", "not allowed"))
    return parts + _schema(request.output_schema)


def of_executor(call: ActiveCall, brief: str) -> list[Part]:
    return [("prompt", call.request.prompt, brief), *_schema(call.output_schema)]


def of_tool(call: ToolCall) -> list[Part]:
    return [("tool call", f"{call.name} {call.arguments}")]


def of_question(question: Question) -> list[Part]:
    """Return what is asked about. The words around a plan or a tool call are ours."""
    if question.kind == "text":
        return [("question", question.text)]
    if question.kind == "tool":
        return [("approval", f"{question.tool} {_json(question.arguments)}")]
    return [("planned", f"{task.id}: {task.description}") for task in question.plan or ()]


def _of_attachment(attachment: Attachment, is_users: bool) -> Part:
    try:
        content = attachment.data.decode()
    except UnicodeDecodeError:
        content = f"sha256:{sha256(attachment.data).hexdigest()}"
    text = f"{attachment.media_type} {attachment.name}\n{content}"
    return _part("attachment", text, text if is_users else "")


def _part(label: str, text: str, share: str) -> Part:
    return (label, text) if share == text else (label, text, share)


def _schema(schema: object) -> list[Part]:
    if schema is None:
        return []
    call, text = CURRENT.get(), _json(schema)
    return [_part("output schema", text, "" if call else text)]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


# The user's share


@cache
def fingerprint(package: Path = Path(__file__).parents[1]) -> str:
    """Return a hash of the source, since one version number may cover many wordings."""
    digest = sha256()
    for file in sorted(package.rglob("*.py"), key=Path.as_posix):
        digest.update(file.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:16]


def brief_of(goal: str | None, request: CallRequest) -> str:
    """Return the user's share of the prompt of a run's call: the goal and the task.

    An inner run's goal may be a prompt of ours, so its calls take the brief of the outer call.
    """
    task = request.task
    given = (
        [task.description, task.acceptance] if task and not task.id.startswith(OUTPUT_ID) else []
    )
    return "\n".join(filter(None, [goal, *given]))


def _share_of_system(text: str) -> str:
    ours = [each.prompt for each in definition.BUILTIN]
    ours += [definition.for_a_small_model(each) for each in ours]
    text = _INSTRUCTIONS.sub("", text)
    for words in (*ours, agent.IN_A_WORKSPACE, *planning.PLAIN_WORDS, *_SLOT_HEADINGS):
        text = text.replace(words, "")
    return "\n".join(filter(None, text.split("\n")))


def _share_of_prompt(text: str, brief: str) -> str:
    if isinstance(text, planning.Prompt):
        return text.subject
    if (call := CURRENT.get()) and call.request.prompt and call.request.prompt in text:
        return brief
    if _GUIDANCE.search(text):
        return ""
    reminders = (loop.LAST_TURN, loop.SUMMARISE, loop.FROM_NOTES, loop.SAY_SOMETHING)
    for words in (*reminders, loop.CALL_PROPERLY, loop.CALL_AGAIN, loop.NOT_SHOWN):
        text = text.partition(words)[0]
    return text.strip()


def _share_of_tool(tool: ToolSchema, system: str) -> str:
    """Leave out the schema of its arguments, since we and pydantic write that."""
    if _is_built_in(tool, system):
        return ""
    return tool.name if _is_a_team(tool) else f"{tool.name}\n{tool.description}"


def _share_of_result(result: Message) -> str:
    text = result.text.removesuffix(loop.NOT_SHOWN).removesuffix(loop.REPEATING)
    text = text.removeprefix(f"{NOT_THE_USER}\n")
    text = _ATTACHMENT_LINE.sub("", text)
    may_be_cut = len(text) > loop.SHOWN_CHARS or loop.CUT_MARK in text
    if may_be_cut or result.is_error or text == toolbox.NO_OUTPUT:
        return ""
    return text


def _is_users(tool: ToolSchema | None, system: str) -> bool:
    return not (tool is None or _is_built_in(tool, system) or _is_a_team(tool))


def _is_built_in(tool: ToolSchema, system: str) -> bool:
    # With no workspace, a user's tool may have such a name.
    has_folder = agent.IN_A_WORKSPACE in system or tool.description.startswith(SHELL)
    in_workspace = tool.name in BUILT_IN and has_folder
    return in_workspace or tool.description in (
        loop.READ_CUT.description,
        talk.ASK_USER.schema.description,
    )


def _is_a_team(tool: ToolSchema) -> bool:
    return inner.GOAL_DESCRIPTION in str(tool.parameters)


# Comparing


def same(old: Sequence[Part], new: Sequence[Part]) -> bool:
    return [part[:2] for part in old] == [part[:2] for part in new]


def users_changes(old: Sequence[Part], new: Sequence[Part]) -> tuple[list[Part], list[Part]]:
    """Return, for each side, the user's share of the parts that the other side lacks."""
    return _users_share_of_extras(old, new), _users_share_of_extras(new, old)


def _users_share_of_extras(parts: Sequence[Part], others: Sequence[Part]) -> list[Part]:
    unmatched = Counter(part[:2] for part in others)
    changed: list[Part] = []
    for part in parts:
        unmatched[part[:2]] -= 1
        if unmatched[part[:2]] < 0 and part[-1]:
            changed.append((part[0], part[-1]))
    return changed


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Count the items that both begin with."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def diff(recorded: Sequence[Part], now: Sequence[Part]) -> str:
    """Return a short unified diff that is safe to print."""
    old, new = _lines(recorded), _lines(now)
    equal = common_prefix(old, new)
    if equal < min(len(old), len(new)):
        # In a long line, the change must not fall into the part that is cut.
        skipped = common_prefix(old[equal], new[equal]) - _MAX_LINE_CHARS // 2
        if skipped > 0:
            old[equal], new[equal] = (f"...{side[equal][skipped:]}" for side in (old, new))
    window = slice(max(equal - _CONTEXT_LINES, 0), equal + _MAX_LINES_COMPARED)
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
