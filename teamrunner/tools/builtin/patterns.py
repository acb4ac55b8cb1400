"""Path patterns as git reads them, matched by RE2, which no pattern can stall.

pathspec is no substitute: it judges whole paths, and on a walk that skips ignored folders it
disagrees with git about common rules such as `!*/`, and `build/**` with an exception.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from teamrunner.core.text import clean

MAX_PATTERN_CHARS = 2_000
_MAX_MEMORY = 128 * 2**20
_TOKEN = re.compile(
    r"""
      (?P<folders> (?<![^/]) \*\*+ / )
    | (?P<below> (?<![^/]) \*\*+ $ )
    | (?P<star> \*+ )
    | (?P<one> \? )
    | \[ (?P<negated> [!^]?+ ) (?P<members> \]?+ (?: \[:\w+:\] | \\. | [^\]] )*+ ) \]
    | \\? (?P<literal> . )
    """,
    re.VERBOSE | re.DOTALL,
)
_WILDCARDS = {"folders": "(?:.*/)?", "below": ".*[^/]", "star": "[^/]*", "one": "[^/]"}


class Patterns:
    """The lines of a .gitignore. A line that makes no sense is passed over, as git does.

    Raises `ValueError` if there are too many to compile.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        import re2

        options = re2.Options()
        options.log_errors = False
        options.dot_nl = True
        options.max_mem = _MAX_MEMORY
        self._set = re2.Set.FullMatchSet(options)
        self._selects: list[bool] = []
        for line in lines:
            pattern = line.rstrip(" ")
            if pattern.endswith("\\") and pattern != line:
                pattern += " "
            if pattern.strip("!/") and pattern[0] != "#" and len(pattern) <= MAX_PATTERN_CHARS:
                with suppress(re2.error):
                    self._set.Add(_regex(clean(pattern).removeprefix("!")))
                    self._selects.append(not pattern.startswith("!"))
        try:
            self._set.Compile()
        except re2.error:
            raise ValueError("the patterns are too many or too long") from None

    def selects(self, path: str) -> bool | None:
        """Say what the last line that matches says, or `None`. A folder's path ends with "/"."""
        matched: Any = self._set.Match(clean(path))  # Line indexes, though the stubs say bool.
        return self._selects[max(matched)] if matched else None


def _regex(pattern: str) -> str:
    body = pattern.removesuffix("/")
    start = "" if "/" in body else _WILDCARDS["folders"]
    middle = _TOKEN.sub(_translated, body.removeprefix("/"))
    # A name is never empty, so "a/*" must not take the folder "a/" itself.
    if middle.endswith("/[^/]*"):
        middle += "[^/]"
    return start + middle + ("/" if pattern.endswith("/") else "/?")


def _translated(token: re.Match[str]) -> str:
    if token["literal"]:
        return rf"\x{{{ord(token['literal']):x}}}" if token["literal"] != "/" else "/"
    if token["members"]:
        # A "-" at the end would make a range with the "/" that follows it.
        members = re.sub(r"(?<!\\)-$", r"\\-", token["members"])
        return f"[^{members}/]" if token["negated"] else f"[{members}]"
    return _WILDCARDS[token.lastgroup or ""]
