"""Telling a model's answer from what only looks like one."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from teamrunner.core.errors import LLMError
from teamrunner.core.replies import Found, UnusableReply, check_size, find_json, without_reasoning
from teamrunner.core.tool_schema import ToolSchema

# Shorter than this, in UTF-8, one line is taken for a remark unless it states something.
_REPORT_BYTES = 100
_LEAD_IN = (":", "\N{FULLWIDTH COLON}", "...", "\N{HORIZONTAL ELLIPSIS}")
_STATEMENT = re.compile(r"\n|:\s|\N{FULLWIDTH COLON}|(?<![\w.-])\d")
_FIGURE_OR_JSON = re.compile(r"[^\w\s]*\d\S*(?: \w+\.?)?|\{.*\}|\[.*\]", re.DOTALL)

# A chat template's own markup: a special token, or a tag that speaks of calls.
_MARKER = re.compile(
    r"(?:<[|\N{FULLWIDTH VERTICAL LINE}]|\[[A-Z_]{4,40}\](?!\(| \w| \Z)"
    r"|<[\w:]{0,20}?(?i:tool|function|invoke|call))[^`]*+\Z"
)
_MARKER_REACH = 120
_MAX_MENTIONS = 50
# What may come before a call that could as well be an example in an answer.
_LEAD_CHARS = 300


def spoken(text: str, prompt: str) -> str:
    """Return a reply without the reasoning that opens it, or raise `LLMError` if that is cut."""
    try:
        rest = without_reasoning(text, unopened="</think>" not in prompt)
    except UnusableReply as error:
        raise LLMError(str(error)) from None
    # Any other reply keeps its white space, which may be a first line's indentation.
    return text if rest == text.strip() else rest


def with_reports(answer: str, asides: Iterable[str]) -> str:
    """Put before a short answer the reports that the model wrote beside its last tool calls."""
    # A figure or JSON is an answer in itself, and a line before it may be a guess that it corrects.
    stands_alone = bool(_FIGURE_OR_JSON.fullmatch(answer.strip()))
    reports = []
    for aside in asides:
        with suppress(UnusableReply):
            text = without_reasoning(aside, unopened=True)
            if text.endswith(_LEAD_IN):
                text = text.rpartition("\n")[0].rstrip()
            size = len(text.encode(errors="replace"))
            says_more = size > 2 * len(answer.encode(errors="replace"))
            states = size >= _REPORT_BYTES or _STATEMENT.search(text)
            if says_more and ("\n" in text if stands_alone else states):
                reports.append(text)
    return "\n\n".join([*dict.fromkeys(reports), answer])


def has_required_keys(text: str, schema: dict[str, Any]) -> bool:
    """Say whether an answer looks right already, which saves paying for it twice."""
    required = set(schema.get("required", ()))
    return any(
        isinstance(item.value, dict) and required <= item.value.keys() for item in _values(text)
    )


def is_written_call(text: str, tools: Sequence[ToolSchema]) -> bool:
    """Say whether a reply ends in, or mostly is, a call of one of these tools, in any syntax."""
    named = [tool for tool in tools if tool.name in text]
    return any(_calls(text, tool) for tool in named) or (bool(named) and _ends_in_json(text, named))


def _calls(text: str, tool: ToolSchema) -> bool:
    """Look for the tool's name after a template's markup, or before one of its own parameters."""
    keys = "|".join(map(re.escape, tool.parameters.get("properties", ()))) or "(?!)"
    arguments = re.compile(rf"""[^`.]{{0,40}}?[{{(<]\s*+\\?["']?(?:{keys})\\?["']?\s*+[:=>]""")
    # After a word and a space, the name is prose or a definition.
    name = re.escape(tool.name)
    mentions = re.finditer(rf"{name}(?<![\w`]{name})(?<!\w {name})(?![\w-])", text)
    end = max(map(text.rfind, ">}])")) + 1
    ends_reply = text[end:].strip() in ("", "```")
    for mention in islice(mentions, _MAX_MENTIONS):
        marker = _MARKER.search(text, max(mention.start() - _MARKER_REACH, 0), mention.start())
        at = (marker or mention).start()
        start = text.rfind("\n", 0, at) + 1
        lead, opening = text[:start], text[start:at]
        mostly = end - start > len(text) / 2
        prominent = mostly or len(lead) <= _LEAD_CHARS
        if opening.count("`") % 2 or end < at:
            continue
        if marker and ends_reply:
            is_call = prominent or not lead.count("```") % 2
        elif marker:
            is_call = mostly and not opening.strip() and "```" not in lead
        else:
            bare = opening in ("", "[") and text.startswith(("(", "{"), mention.end())
            in_program = " = " in text[:at] or f"{tool.name}(" in text[:at]
            has_arguments = bare or bool(arguments.match(text, mention.end()))
            is_call = ends_reply and prominent and has_arguments and not in_program
        if is_call:
            return True
    return False


def _ends_in_json(text: str, tools: Sequence[ToolSchema]) -> bool:
    """Look for the wire formats' own shape, which is a call whatever its arguments are."""
    if not (found := _values(text)):
        return False
    last = found[-1]
    call = last.value[-1] if isinstance(last.value, list) and last.value else last.value
    return (
        isinstance(call, dict)
        and call.keys() - {"id", "type"} in ({"name", "arguments"}, {"name", "parameters"})
        and any(call["name"] == tool.name for tool in tools)
        and not text.rpartition(last.source)[2].replace("```", "").strip(" \t\r\n]")
    )


def _values(text: str) -> list[Found]:
    try:
        check_size(text)
        return find_json(text)
    except UnusableReply:
        return []
