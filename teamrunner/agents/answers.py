"""Telling a model's answer from what only looks like one."""

import re
from collections.abc import Collection
from typing import Any

from teamrunner.core.errors import LLMError
from teamrunner.core.replies import Found, UnusableReply, check_size, find_json, without_reasoning

# How chat templates close a call, which shows when the server did not recognise it.
_CALL_ENDINGS = ("</tool_call>", "</function>", "</function_calls>")
_ONLY_CLOSING = re.compile(r"[\s`\]]*")


def spoken(text: str) -> str:
    """Return a reply without the reasoning that opens it, or raise `LLMError` if that is cut."""
    try:
        rest = without_reasoning(text)
    except UnusableReply as error:
        raise LLMError(str(error)) from None
    # Any other reply keeps its white space, which may be a first line's indentation.
    return text if rest == text.strip() else rest


def has_required_keys(text: str, schema: dict[str, Any]) -> bool:
    """Say whether an answer looks right already, which saves paying for it twice."""
    required = set(schema.get("required", ()))
    return any(
        isinstance(item.value, dict) and required <= item.value.keys() for item in _values(text)
    )


def ends_in_a_written_call(text: str, tools: Collection[str]) -> bool:
    """Say whether the model wrote out a call of one of its tools, and stopped to await it."""
    if text.rstrip().endswith(_CALL_ENDINGS):
        return any(f'"{name}"' in text or f"={name}>" in text for name in tools)
    if '"name"' not in text or not (found := _values(text)):
        return False
    last = found[-1]
    call = last.value[-1] if isinstance(last.value, list) and last.value else last.value
    return (
        isinstance(call, dict)
        and call.keys() in ({"name", "arguments"}, {"name", "parameters"})
        and isinstance(call["name"], str)
        and call["name"] in tools
        and bool(_ONLY_CLOSING.fullmatch(text.rpartition(last.source)[2]))
    )


def _values(text: str) -> list[Found]:
    try:
        check_size(text)
        return find_json(text)
    except UnusableReply:
        return []
