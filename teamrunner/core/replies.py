"""Finding the JSON in a model's reply, in time that grows in line with its length."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from teamrunner.core.limits import MAX_JSON_CHARS, MAX_NESTING
from teamrunner.core.text import quote

_MAX_VALUES = 100
# json-repair is slow on some broken input, and runs on the event loop.
_MAX_REPAIRED_CHARS = 30_000

_REASONING = re.compile(r"\s*<(think|thinking|reasoning)>", re.IGNORECASE)
# Prose is full of brackets, so a value begins only where JSON plausibly follows one.
_OPENING = re.compile(r"""\{\s*+(?:["'“}]|/[/*]|\w++\s*+:)|\[\s*+["'“{\[\]]""")
_TOKEN = re.compile(
    r"""
    (?P<open>[{\[]) | (?P<close>[}\]])
    | "(?:[^"\\]++|\\.)*+"?
    | (?<=[{\[,:\s])'(?:[^'\\]++|\\.)*+'?
    | (?<=[{\[,\s])(?P<comment>//[^\n]*+ | /\*.*?(?:\*/|\Z))
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPED_CODE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_SYNTAX = re.compile(r"""\\++[nrtbf]?|[\s{}\[\],:"'“”]""")


class UnusableReply(Exception):
    """A reply cannot be read. The message says why, for the model that will be asked again."""


@dataclass(slots=True)
class Found:
    """A JSON value and the text it came from. `broken` says why there is no value, if so."""

    source: str
    value: Any = None
    broken: str | None = None
    starts_line: bool = True
    ends_line: bool = True


def without_reasoning(reply: str) -> str:
    """Drop the reasoning blocks that open a reply. Such tags further on are just text."""
    start = 0
    while opening := _REASONING.match(reply, start):
        closing = re.compile(f"</{opening[1]}>", re.IGNORECASE).search(reply, opening.end())
        if closing is None:
            raise UnusableReply("the reply was cut off before the end of its reasoning")
        start = closing.end()
    return reply[start:].strip()


def check_size(reply: str, limit: int = MAX_JSON_CHARS) -> None:
    if len(reply) > limit:
        raise UnusableReply(f"the reply has {len(reply):,} characters; the limit is {limit:,}")


def find_json(text: str) -> list[Found]:
    """Return each outermost JSON object or list. One that is cut off is never mended."""
    if text.startswith(("{", "[")) and text.count("{") + text.count("[") <= MAX_NESTING:
        try:
            return [Found(text, _DECODER.decode(text))]
        except ValueError:
            pass
    found: list[Found] = []
    repairable = _MAX_REPAIRED_CHARS
    for start, end in _spans(text):
        if len(found) == _MAX_VALUES:
            raise UnusableReply(f"the reply holds more than {_MAX_VALUES} JSON values")
        item = Found(text[start:end])
        item.starts_line = not text[text.rfind("\n", 0, start) + 1 : start].strip(" \t`json")
        item.ends_line = not text[end:].partition("\n")[0].strip(" \t\r`.")
        try:
            item.value = _DECODER.decode(item.source)
        except ValueError as error:
            repairable -= len(item.source)
            item.value = _repaired(item.source) if repairable >= 0 else None
            if item.value is None:
                item.broken = f"the JSON is not valid: {error}"
        found.append(item)
    return found


def _spans(text: str) -> Iterator[tuple[int, int]]:
    end = 0
    while opening := _OPENING.search(text, end):
        depth = 0
        for token in _TOKEN.finditer(text, opening.start()):
            if token.lastgroup == "open":
                depth += 1
                if depth > MAX_NESTING:
                    raise UnusableReply(f"the JSON is nested more than {MAX_NESTING} levels deep")
            elif token.lastgroup == "close":
                depth -= 1
                if not depth:
                    break
        else:
            raise UnusableReply("the JSON was cut off, or a quote or bracket in it is not closed")
        end = token.end()
        yield opening.start(), end


def _repaired(source: str) -> Any:
    """Mend slips of punctuation. A repair that adds or loses anything else gives `None`."""
    import json_repair

    source = _TOKEN.sub(lambda token: "" if token.lastgroup == "comment" else token[0], source)
    try:
        value = json_repair.loads(source, skip_json_loads=True)
        mended = json.dumps(value)
    except Exception:  # The library promises nothing about what it raises on wild input.
        return None
    return value if _substance(mended) == _substance(source) else None


def _substance(text: str) -> str:
    text = _ESCAPED_CODE.sub(lambda codes: json.loads(f'"{codes[0]}"'), text)
    return _SYNTAX.sub("", text).lower().replace("none", "null")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if value[key] != item:
                raise UnusableReply(f"the JSON gives the key {quote(key)} two values")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
