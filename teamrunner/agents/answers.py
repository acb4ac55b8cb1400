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

# A chat template's markup for a call. Any other special token may be that too.
_MARKUP = re.compile(
    r"(?P<call>\[[A-Z_]{0,20}(?:TOOL|CALL)[A-Z_]{0,20}\](?!\()|<(?:\w{1,20}:)?(?:function=|invoke )"
    r"|<[^\s<>]{0,20}?(?i:(?:tool|function)[^\s<>]?(?:call|use)|use_\w{0,9}tool)[^\s<>]{0,20}>)"
    r"|<[|\N{FULLWIDTH VERTICAL LINE}]\w"
)
# How far after a special token the tool's name may come.
_MARKUP_REACH = 120
_MAX_MENTIONS = 50
# What may come before a call that could as well be an example in an answer.
_LEAD_CHARS = 300
# What may stand before a call on its line: a label or a namespace, but not a sentence or an object.
_BEFORE_A_NAME = re.compile(
    r"(?:(?<!\w )(?<![\w`.])|\b(?:functions|tools|default_api)\.|\b(?i:calling(?: tool)?) )\Z"
)
_CALL_FENCE = re.compile(r"```(?:json|xml|text|python|tool\w*|function\w*)?\s")
_NAME_KEYS = re.compile(r"(\w+_)?name|tool|function|action")
_ARGUMENT_KEYS = re.compile(r"(\w+_)?(arguments|args|parameters|params|input)")


def strip_reasoning(text: str, prompt: str) -> str:
    """Return a reply without the reasoning that opens it, or raise `LLMError` if that is cut."""
    try:
        rest = without_reasoning(text, unopened="</think>" not in prompt)
    except UnusableReply as error:
        raise LLMError(str(error)) from None
    # Any other reply keeps its white space, which may be a first line's indentation.
    return text if rest == text.strip() else rest


def prepend_reports(answer: str, remarks: Iterable[str]) -> str:
    """Put before a short answer the reports that the model wrote beside its last tool calls."""
    # A figure or JSON is an answer in itself, and a line before it may be a guess that it corrects.
    stands_alone = bool(_FIGURE_OR_JSON.fullmatch(answer.strip()))
    reports = []
    for remark in remarks:
        with suppress(UnusableReply):
            text = without_reasoning(remark, unopened=True)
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


def is_written_call(text: str, tools: Sequence[ToolSchema], prompt: str) -> bool:
    """Say whether a reply ends in, or mostly is, a call of a tool, in any syntax."""
    named = [tool for tool in tools if tool.name in text]
    # All markup has one of these, which are quicker to look for.
    if ("<" in text or "[" in text) and _has_marked_call(text, named, prompt):
        return True
    if not named or not _ends_at(text, end := _last_bracket(text)):
        return False
    found = _values(text)
    if found and _ends_at(text, text.rfind(source := found[-1].source) + len(source)):
        if _holds_call(found[-1].value, named):
            return True
        # Any other JSON is data, or else the arguments of a name before it.
        end = text.rfind(source)
    return any(_has_plain_call(text, tool, end) for tool in named)


def _has_marked_call(text: str, tools: Sequence[ToolSchema], prompt: str) -> bool:
    names = "|".join(re.escape(tool.name) for tool in tools) or "(?!)"
    name, end, last_start = re.compile(rf"\b(?:{names})\b"), _last_bracket(text), -1
    for markup in islice(_MARKUP.finditer(text), _MAX_MENTIONS):
        at = markup.start()
        start = text.rfind("\n", 0, at) + 1
        lead, opening = text[:start], text[start:at]
        if start == last_start or opening.count("`") % 2 or end < at:
            continue
        last_start, fenced = start, lead.count("```") % 2
        ours = name.search(text, at, end + _MARKUP_REACH if markup["call"] else at + _MARKUP_REACH)
        # Models also call tools that they do not have, unless they were asked for such text.
        misnamed = markup["call"] and not fenced and not _has_call_markup(prompt)
        in_prose = opening[-2:-1].isalnum() and opening.endswith(" ")
        if in_prose or not (ours or misnamed):
            continue
        mostly = end - start > len(text) / 2
        if _ends_at(text, end) and not text.startswith(" ", markup.end()):
            if mostly or len(lead) <= _LEAD_CHARS or not fenced:
                return True
        elif mostly and ours and not opening.strip() and "```" not in lead:
            return True
    return False


def _has_call_markup(text: str) -> bool:
    return any(markup["call"] for markup in _MARKUP.finditer(text))


def _has_plain_call(text: str, tool: ToolSchema, end: int) -> bool:
    """Look before `end` for the tool's name and then its arguments, outside any program."""
    keys = "|".join(map(re.escape, tool.parameters.get("properties", ()))) or "(?!)"
    key = rf"""\s*+\\?["']?(?:{keys})\\?["']?\s*+"""
    # A colon before a word gives a type, as in a signature.
    arguments = re.compile(rf"[^`.]{{0,40}}?[{{(<]{key}(?:[=>]|:\s*+(?![A-Za-z]))")
    mentions = re.compile(rf"{re.escape(tool.name)}(?![\w-])").finditer(text, 0, end)
    for mention in islice(mentions, _MAX_MENTIONS):
        start = text.rfind("\n", 0, mention.start()) + 1
        lead, opening = text[:start], text[start : mention.start()][-_LEAD_CHARS:]
        if len(lead) > max(_LEAD_CHARS, len(text) / 2) or opening.count("`") % 2:
            continue
        bare = opening in ("", "[") and text.startswith(("(", "{"), mention.end())
        if not (bare or (_BEFORE_A_NAME.search(opening) and arguments.match(text, mention.end()))):
            continue
        block = lead[lead.rfind("```") :] if lead.count("```") % 2 else ""
        in_program = " = " in lead + opening or f"{tool.name}(" in lead or opening[:1].isspace()
        if text.startswith("(", mention.end()) and block.strip().count("\n"):
            in_program = True
        if not in_program and (not block or _CALL_FENCE.match(block)):
            return True
    return False


def _holds_call(value: Any, tools: Sequence[ToolSchema]) -> bool:
    """Look in JSON for a tool's name with only its arguments, bare or in an envelope."""
    if isinstance(value, list):
        return bool(value) and _holds_call(value[-1], tools)
    if not isinstance(value, dict):
        return False
    keys = value.keys() - {"id", "type", "role", "content", "thought"}
    if len(keys) == 1 and re.search("tool|function", key := keys.pop()):
        return _holds_call(value[key], tools)
    names = [str(value[key]).rpartition(".")[2] for key in keys if _NAME_KEYS.fullmatch(key)]
    return (
        len(keys) == 2
        and any(map(_ARGUMENT_KEYS.fullmatch, keys))
        and any(tool.name in names for tool in tools)
    )


def _last_bracket(text: str) -> int:
    return max(map(text.rfind, ">}])")) + 1


def _ends_at(text: str, end: int) -> bool:
    return not text[end:].replace("```", "").strip(" \t\r\n]")


def _values(text: str) -> list[Found]:
    try:
        check_size(text)
        return find_json(text)
    except UnusableReply:
        return []
