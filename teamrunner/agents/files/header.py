"""The keys of an agent file: its front matter, however it is typed, and their values.

Many headers are not valid YAML, mostly through an unquoted description. Those are read a key at
a time: prose is taken as typed, and a key that limits tools is understood or refuses the file.
"""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from textwrap import dedent

from teamrunner.agents.files.bounded_yaml import Value, YamlSyntaxError, parse_yaml
from teamrunner.core.errors import TeamConfigError, listed
from teamrunner.core.text import quote

MAX_HEADER_LINES = 2_000

_KEY = re.compile(r"""(\s*)["']?(\w[\w-]{0,49})["']?\s*:(.*)""")
# What was meant as a key: in bold, after an invisible character, or with a full-width colon.
_GARBLED_KEY = re.compile(r"[^\w#-]*(\w[\w -]{0,49})\W{0,3}[:\uff1a=]")
_PROSE = frozenset({"name", "description"})
# Any other line that looks like a key, such as `user:`, may be part of a description.
_ENDS_A_DESCRIPTION = _PROSE | {
    *("model", "maxturns", "maxsteps", "steps", "color", "skills", "hooks", "mcpservers"),
    *("memory", "effort", "background", "isolation", "mode", "temperature", "disable", "disabled"),
    *("hidden", "argumenthint", "handoffs", "agents", "target", "metadata", "version", "tags"),
    *("category", "author", "prompt", "userinvocable", "disablemodelinvocation"),
    *("initialprompt", "omitclaudemd", "infer"),
}
# The keys that take tools away. Overlooking one would grant what the file withheld.
_LIMITING = {
    "tools": "tools",
    "allowedtools": "allowedTools",
    "disallowedtools": "disallowedTools",
    "permission": "permission",
    "permissions": "permissions",
    "permissionmode": "permissionMode",
    "readonly": "readonly",
}
# Other programs' names for `disallowedTools`, and guesses at it.
_DENYING = re.compile(r"(exclude|deny|denied|disable|block|forbid)\w{0,3}tools|tools(deny|exclude)")
# Keys that only describe an agent, or say where it is shown.
_LABELS = {
    *("id", "title", "version", "author", "license", "tags", "category", "type", "metadata"),
    *("color", "icon", "emoji", "argumenthint", "mode", "hidden", "userinvocable", "target"),
    "verbose",
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Fields:
    """The top-level keys of one definition. Raises `TeamConfigError` for a doubtful one."""

    def __init__(self, mapping: dict[str, Value]) -> None:
        self._values: dict[str, Value] = {}
        self._unread = {folded(key): key for key in mapping}
        for key, value in mapping.items():
            if folded(key) in self._values:
                raise TeamConfigError(f"{quote(key)} is given twice; keep one")
            if folded(key) not in _LIMITING and (meant := _limiting_key(key)):
                raise TeamConfigError(f"no key {quote(key)}; did you mean {quote(meant)}?")
            self._values[folded(key) or key] = value

    def __contains__(self, key: str) -> bool:
        return folded(key) in self._values

    def get(self, key: str) -> Value:
        self._unread.pop(folded(key), None)
        return self._values.get(folded(key))

    def warn_of_unread(self, warnings: list[str]) -> None:
        """Name the keys that ask for something and that nothing has read."""
        names = [
            written
            for key, written in self._unread.items()
            if key not in _LABELS and _asks_for_something(key, self._values.get(key))
        ]
        if names:
            warnings.append(f"not honoured here: {listed(names)}")

    def text(self, key: str) -> str:
        value = self.get(key)
        if isinstance(value, list | dict):
            raise TeamConfigError(f"{key} must be text, not {shown(value)}; put it in quotes")
        return (value or "").strip()

    def flag(self, key: str) -> bool:
        return self.get(key) is not None and flag(key, self.get(key))

    def count(self, *keys: str) -> int | None:
        """Return the smallest number given under any of the keys."""
        counts = []
        for key in keys:
            if text := self.text(key):
                if not re.fullmatch(r"\+?0*[1-9]\d{0,9}(\.0+)?", text):
                    raise TeamConfigError(
                        f"{key} must be a whole number from 1 up, not {quote(text)}"
                    )
                counts.append(int(float(text)))
        return min(counts, default=None)

    def model(self, key: str) -> str | None:
        """Return the model as written, the first of a list, or `None` for the agent's own."""
        value = self.get(key)
        if isinstance(value, list):
            value = value[0] if value else None
        if isinstance(value, list | dict):
            raise TeamConfigError(f"{key} must be a model's name, not {shown(value)}")
        name = (value or "").strip()
        return None if name.lower() in ("", "inherit") else name


def folded(key: str) -> str:
    """Make `maxSteps`, `max_steps` and `Max-Steps` one key."""
    return re.sub(r"[\W_]+", "", key).lower()


def _limiting_key(key: str) -> str | None:
    """Return the key that limits tools which this one is, or nearly is."""
    if _DENYING.fullmatch(folded(key)):
        return "disallowedTools"
    nearest = get_close_matches(folded(key[:50]), _LIMITING, n=1, cutoff=0.88)
    return _LIMITING[nearest[0]] if nearest else None


def flag(key: str, value: Value) -> bool:
    if isinstance(value, str) and (word := value.strip().lower()) in _FLAGS:
        return _FLAGS[word]
    raise TeamConfigError(f"{key} must be true or false, not {shown(value)}")


def shown(value: Value) -> str:
    """Name a value in an error message."""
    if isinstance(value, str):
        return quote(value)
    return "nothing" if value is None else "a list" if isinstance(value, list) else "a map"


def _asks_for_something(key: str, value: Value) -> bool:
    # Copilot's `infer` is the one switch that is on unless a file turns it off.
    switch = _FLAGS.get(value.strip().lower()) if isinstance(value, str) else None
    return bool(value) and switch is not (key == "infer")


def split_front_matter(text: str) -> tuple[dict[str, Value], str]:
    """Return the header's keys and the text after it, or raise `TeamConfigError`."""
    lines = text.split("\n")
    start = next((n for n, line in enumerate(lines) if line.strip()), 0)
    if not _is_rule(lines[start]):
        raise TeamConfigError("not an agent definition: it does not start with a --- header")
    # A rule that is indented further belongs to a block of text in the header.
    margin = _indent(lines[start]) + 1
    candidates = range(start + 1, min(len(lines), start + MAX_HEADER_LINES + 2))
    end = next((n for n in candidates if _is_rule(lines[n]) and _indent(lines[n]) <= margin), None)
    if end is None:
        raise TeamConfigError(f"no --- line closes the header within {MAX_HEADER_LINES:,} lines")

    header = dedent("\n".join(line.rstrip() for line in lines[start + 1 : end]))
    keys = _header(header, start + 2)
    _refuse_cut_header(keys, lines, end + 1)
    return keys, "\n".join(lines[end + 1 :]).strip()


def _header(text: str, first_line: int) -> dict[str, Value]:
    try:
        whole = parse_yaml(text, first_line)
    except YamlSyntaxError:
        whole = None
    except TeamConfigError:
        # Two `user:` lines in a description are no repeated key. A real fault is raised below.
        if not _has_loose_description(text):
            raise
        whole = None
    if isinstance(whole, dict) and not _has_loose_description(text):
        return whole

    keys: dict[str, Value] = {}
    for number, key, lines in _sections(text, first_line):
        if key in keys:
            raise TeamConfigError(f"line {number}: {quote(key)} is given twice; keep one")
        keys[key] = _section_value(key, lines, number)
    return keys


def _has_loose_description(text: str) -> bool:
    """Whether YAML would take part of the description for a key, a list or a comment."""
    for _, key, lines in _sections(text, 1, strict=False):
        if folded(key) == "description":
            opening = next(filter(None, lines), "").strip()
            return _is_plain(opening) and bool(
                re.search(r"^[\[{]|^- |: |:$|\s#\S", opening)
                or any(re.match(r"(user|assistant):", line, re.IGNORECASE) for line in lines)
            )
    return False


def _sections(
    text: str, first_line: int, *, strict: bool = True
) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each key's line number, the key, and the lines of its value."""
    section: tuple[int, str, list[str]] | None = None
    for number, line in enumerate(text.split("\n"), first_line):
        match = _KEY.fullmatch(line)
        if match and (section is None or _starts_section(match, section[1], section[2][0])):
            if section:
                yield section
            section = number, match[2], [match[3].strip()]
        elif section:
            section[2].append(line)
        elif strict and line.strip() and not line.lstrip().startswith("#"):
            raise TeamConfigError(f"line {number}: expected `key: value`, not {quote(line)}")
    if section:
        yield section


def _starts_section(match: re.Match[str], open_key: str, opening: str) -> bool:
    indent, key = match[1], match[2]
    known = folded(key) in _ENDS_A_DESCRIPTION or _limiting_key(key) is not None
    if indent:
        # A stray space before a key: nothing nests under a value that began on its key's line.
        nests = not opening or opening[0] in "|>[{#&"
        return known and (len(indent) == 1 or not nests)
    return known or folded(open_key) != "description" or not _is_plain(opening)


def _section_value(key: str, lines: list[str], number: int) -> Value:
    raw = "\n".join(lines).strip()
    prose = folded(key) in _PROSE
    if folded(key) == "description" and _is_plain(raw):
        _refuse_hidden_key(lines, number)
        return raw
    if raw in ("*", "[*]", "- *"):
        return "*"
    try:
        parsed = parse_yaml("key: " + "\n".join(lines), number)
    except YamlSyntaxError as error:
        if not _limiting_key(key):
            _refuse_hidden_key(lines, number)
            return re.sub(r"\A[|>][+-]?\n", "", raw)
        raise TeamConfigError(
            f"{key} cannot be read: {error}; indent evenly with spaces, and quote any *"
        ) from None
    assert isinstance(parsed, dict)
    if len(parsed) > 1 and not prose:
        _refuse_hidden_key(lines, number)
    return raw if prose and len(parsed) > 1 else parsed["key"]


def _refuse_hidden_key(lines: list[str], first_line: int) -> None:
    for number, line in enumerate(lines[1:], first_line + 1):
        if (match := _GARBLED_KEY.match(line)) and _limiting_key(match[1]):
            raise TeamConfigError(
                f"line {number}: {quote(line)} is inside another value; type it as `key: value`"
            )


def _refuse_cut_header(keys: dict[str, Value], lines: list[str], body: int) -> None:
    """Refuse a header that a --- line in its description closed before its tools were named."""
    given = {_limiting_key(key) for key in keys}
    stray = None
    for number, line in enumerate(lines[body : body + MAX_HEADER_LINES], body + 1):
        if line.lstrip().startswith(("```", "~~~")):
            return
        if _is_rule(line) and stray:
            raise TeamConfigError(f"{stray} comes after the --- on line {body}; move it above")
        match = _KEY.fullmatch(line)
        if not match:
            # Only keys and their values stand between a header's last keys and its end.
            stray = stray if not line or line[0] in " \t-]" else None
        elif not match[1] and match[2] in ("tools", "disallowedTools", "permission"):
            stray = stray if match[2] in given else f"line {number}: {quote(match[2])}"


def _is_plain(value: str) -> bool:
    return not value.startswith(("'", '"', "|", ">"))


def _is_rule(line: str) -> bool:
    return line.strip() == "---"


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
