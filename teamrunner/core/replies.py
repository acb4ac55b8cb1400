"""Finding the JSON in a model's reply, in time that grows in line with its length."""

import json
import re
from dataclasses import dataclass
from typing import Any

from teamrunner.core.limits import MAX_JSON_CHARS, MAX_NESTING
from teamrunner.core.text import quote

_MAX_VALUES = 100
_MAX_REASONING_BLOCKS = 100
# Repair goes token by token, on the event loop.
_MAX_REPAIRED_CHARS = 100_000

_TAG = r"(?:\w{1,20}:)?(?:think|thinking|thought|reasoning)"
# The openings of reasoning that are not tags, each with its end.
_OTHER_ENDS = {
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
_REASONING = re.compile(
    rf"\s*+(?:<({_TAG})>|({'|'.join(map(re.escape, _OTHER_ENDS))}))", re.I | re.A
)
_END_OF_REASONING = re.compile(rf"</({_TAG})>")
# Prose is full of brackets, so a value begins only where JSON plausibly follows one.
_OPENING = re.compile(r"""\{\s*+(?:["'“}]|/[/*]|\w++\s*+:)|\[\s*+["'“{\[\]]""")
_CONTINUATION = re.compile(r"""\s*+,\s*+["'“{\[]""")
# A string may hold a "quoted phrase" or an apostrophe that its writer did not escape.
_STRING = r"""
      "(?: [^"\\]++ | \\. | (?<=[ (])"[^\s,:\]}"\\][^"\\\n]{0,200}+(?<!\s)" )*+"
    | (?<=[{\[,:\s])'(?: [^'\\]++ | \\. | (?<=\w)'(?=\w) )*+'
    | “[^“”]*+”
"""
_COMMENT = r"(?<=[{\[,\s])(?: //[^\n]*+ | /\*.*?(?:\*/|\Z) )"
_BRACKET = re.compile(
    rf"""(?P<open>[{{\[]) | (?P<close>[}}\]]) | {_STRING} | {_COMMENT}
    | (?P<unclosed>" | (?<=[{{\[,:\s])')""",
    re.VERBOSE | re.DOTALL,
)
_TOKEN = re.compile(
    rf"""(?P<gap>(?: \s++ | {_COMMENT} )*+)
    (?: (?P<scalar>(?P<string>{_STRING}) | [\w.+-]++) (?P<key>(?=\s*+:))? | (?P<mark>.) )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"""\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}|')?|\"""")
_ESCAPE_SLIPS = {"\\": "\\\\", "\\'": "'", '"': '\\"'}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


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


def without_reasoning(reply: str, *, unopened: bool = False) -> str:
    """Drop the reasoning blocks that open a reply. Such tags further on are just text.

    Some chat templates open the block in the prompt. `unopened` drops a block with only its end.
    """
    start = 0
    for _ in range(_MAX_REASONING_BLOCKS + 1):
        if not (opening := _REASONING.match(reply, start)):
            break
        end = f"</{opening[1]}>" if opening[1] else _OTHER_ENDS[opening[2].lower()]
        closing = re.compile(re.escape(end), re.IGNORECASE).search(reply, opening.end())
        if closing is None:
            raise UnusableReply("the reply was cut off before the end of its reasoning")
        start = closing.end()
    else:
        raise UnusableReply(f"the reply has more than {_MAX_REASONING_BLOCKS} reasoning blocks")
    if unopened and not start and (closing := _END_OF_REASONING.search(reply)):
        start = 0 if _is_mentioned(closing) else closing.end()
    return reply[start:].strip()


def _is_mentioned(tag: re.Match[str]) -> bool:
    """Say whether a closing tag is part of the answer: paired, quoted, or a word in a sentence."""
    before, after = tag.string[: tag.start()], tag.string[tag.end() : tag.end() + 1]
    line = before.rpartition("\n")[2]
    between_sentences = line.rstrip().endswith((".", "?", "!")) and after in ("\n", "")
    return (
        f"<{tag[1]}>" in before
        or any(text.count(mark) % 2 for text, mark in ((before, "```"), (line, "`"), (line, '"')))
        or (bool(line) and not between_sentences and (line[-1] in " \t'(" or not after))
        or (bool(after) and after in ".,:;)'")
        or (not before and after == " ")
    )


def check_size(reply: str, limit: int = MAX_JSON_CHARS) -> None:
    if len(reply) > limit:
        raise UnusableReply(f"the reply has {len(reply):,} characters; the limit is {limit:,}")


def find_json(text: str) -> list[Found]:
    """Return each outermost JSON object or list. One that is cut off is never repaired."""
    if text.startswith(("{", "[")) and text.count("{") + text.count("[") <= MAX_NESTING:
        try:
            return [Found(text, _DECODER.decode(text))]
        except ValueError:
            pass
    found: list[Found] = []
    repairable, end = _MAX_REPAIRED_CHARS, 0
    while opening := _OPENING.search(text, end):
        start, end = opening.start(), _end_of_value(text, opening.start())
        if len(found) == _MAX_VALUES:
            raise UnusableReply(f"the reply holds more than {_MAX_VALUES} JSON values")
        if _CONTINUATION.match(text, end) and text[start] == "{":
            raise UnusableReply("the JSON goes on after its last bracket; one closes too early")
        item = Found(text[start:end])
        item.starts_line = not text[text.rfind("\n", 0, start) + 1 : start].strip(" \t`json")
        item.ends_line = not text[end:].partition("\n")[0].strip(" \t\r`.")
        try:
            item.value = _DECODER.decode(item.source)
        except (ValueError, RecursionError) as error:
            repairable -= len(item.source)
            item.value = _repaired(item.source) if repairable >= 0 else None
            if item.value is None:
                item.broken = f"the JSON is not valid: {error}"
        found.append(item)
    return found


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for token in _BRACKET.finditer(text, start):
        if token.lastgroup == "open":
            depth += 1
            if depth > MAX_NESTING:
                raise UnusableReply(f"the JSON is nested more than {MAX_NESTING} levels deep")
        elif token.lastgroup == "close":
            depth -= 1
            if not depth:
                return token.end()
        elif token.lastgroup == "unclosed":
            break
    raise UnusableReply("the JSON was cut off, or a quote or bracket in it is not closed")


def _repaired(source: str) -> Any:
    """Read JSON whose slips have one reading, or give `None`. No string is split, joined or cut.

    The slips are comments, commas, quotes, bare keys, stray backslashes and Python's constants.
    """
    pieces: list[str] = []
    for token in _TOKEN.finditer(source):
        is_key, last = token["key"] is not None, pieces[-1] if pieces else "["
        if string := token["string"]:
            piece = f'"{_ESCAPE.sub(lambda m: _ESCAPE_SLIPS.get(m[0], m[0]), string[1:-1])}"'
        elif word := token["scalar"]:
            piece = f'"{word}"' if is_key else _PYTHON_WORDS.get(word, word)
        else:
            piece = token["mark"]
            if piece in "\"'“":
                return None
        if piece in ("}", "]") and last == ",":
            pieces.pop()
        elif piece not in ("}", "]", ",", ":") and last not in ("{", "[", ",", ":"):
            # Two strings side by side on a line may be one string with quotes in it.
            if not (is_key or last in ("}", "]") or "\n" in token["gap"]):
                return None
            pieces.append(",")
        pieces.append(piece)
    try:
        return _DECODER.decode("".join(pieces))
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if value[key] != item:
                raise UnusableReply(f"the JSON gives the key {quote(key)} two values")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
