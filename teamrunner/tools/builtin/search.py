"""`glob` and `grep`. Both match with RE2, whose time is linear in the text for any pattern."""

import codecs
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anyio.from_thread

from teamrunner.core.text import clean, quote
from teamrunner.tools.builtin.disk import MAX_FILE_BYTES, entered
from teamrunner.tools.builtin.listing import first_lines
from teamrunner.tools.builtin.paths import Place
from teamrunner.tools.builtin.patterns import MAX_PATTERN_CHARS, Patterns
from teamrunner.tools.builtin.view import View
from teamrunner.tools.builtin.walk import files_under
from teamrunner.tools.tool import ToolError

MAX_FILES = 500
MAX_MATCHES = 200
MAX_SECONDS = 60
_MAX_ALTERNATIVES = 100
_SHOWN_LINE_BYTES = 300


def glob(view: View, pattern: str, path: str = ".") -> str:
    names = (_name(place) for place in _files(view, view.locate(path), pattern))
    shown, more = first_lines(names, MAX_FILES)
    if more:
        shown.append("[more files match; narrow the pattern or the path to see them]")
    return "\n".join(shown) or "No files match."


def grep(
    view: View, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False
) -> str:
    regex, start = _regex(pattern, ignore_case), view.locate(path)
    skipped: list[Place] = []

    def matches() -> Iterator[str]:
        for place in _files(view, start, glob):
            try:
                with entered(place) as entry:
                    content = entry.read()
            except (OSError, ToolError):
                skipped.append(place)
                continue
            if b"\0" not in content:
                for number, line in _masked_matches(regex, content, view):
                    yield f"{_name(place)}:{number}:{line}"
            elif place == start:
                raise ToolError(f"{place} is not UTF-8 text, so it was not searched; use bash")

    shown, more = first_lines(matches(), MAX_MATCHES)
    shown = shown or ["No lines match."]
    if more:
        shown.append("[more lines match; narrow the pattern, the path or the glob to see them]")
    if skipped:
        others = f" and {len(skipped) - 1:,} more" if skipped[1:] else ""
        shown.append(
            f"[not searched, being unreadable or over {MAX_FILE_BYTES:,} bytes: "
            f"{skipped[0]}{others}]"
        )
    return "\n".join(shown)


def _files(view: View, start: Place, pattern: str) -> Iterator[Place]:
    wanted = _glob_matcher(pattern, (start.root, view.root))
    deadline = time.monotonic() + MAX_SECONDS

    def checkpoint() -> None:
        anyio.from_thread.check_cancelled()
        if time.monotonic() > deadline:
            raise ToolError(f"the search took over {MAX_SECONDS} seconds; narrow the path")

    if not os.path.lexists(start.path):
        raise ToolError(f"there is no file or folder {start}")
    depth = len(start.relative.parts)
    for place in files_under(start, checkpoint) if os.path.isdir(start.path) else [start]:
        name = place.name
        # Models write a pattern from the workspace as often as from `path`.
        from_start = "/".join(place.relative.parts[depth:]) or name
        matches = wanted(name) or wanted(from_start)
        if matches and view.readable(name) and not view.hides(name, place):
            yield place


def _glob_matcher(pattern: str, roots: tuple[Path, ...]) -> Callable[[str], bool]:
    import bracex

    _check_size(pattern)
    relative = clean(pattern.strip()) or "*"
    for root in roots:
        relative = relative.removeprefix(f"{root.as_posix()}/")
    if ".." in relative.split("/"):
        raise ToolError(f'{quote(pattern)} has ".." in it; only the workspace can be searched')
    try:
        lines = bracex.expand(relative, keep_escapes=True, limit=_MAX_ALTERNATIVES)
        lines = [line[1:] if line.startswith("./") else line for line in lines]
        lines = [f"{line}**" if line.endswith("/") else line for line in lines]
        patterns = Patterns(["*", *lines] if relative.startswith("!") else lines)
    except (ValueError, RecursionError, bracex.ExpansionLimitException) as error:
        raise ToolError(f"{quote(pattern)} is not a valid glob: {error}") from None
    return lambda name: bool(patterns.selects(name))


def _regex(pattern: str, ignore_case: bool) -> Any:
    import re2

    _check_size(pattern)
    options = re2.Options()
    options.log_errors = False
    options.never_nl = options.never_capture = True
    options.case_sensitive = not ignore_case
    try:
        return re2.compile(f"(?m){clean(pattern)}".encode(), options)
    except re2.error as error:
        why = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        raise ToolError(
            f"{quote(pattern)} is not a valid regular expression ({why:.200}). Put \\ before a "
            "literal ( [ { * + or ?. Lookarounds and backreferences are not supported."
        ) from None


def _check_size(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise ToolError(
            f"the pattern has {len(pattern):,} characters; the limit is {MAX_PATTERN_CHARS:,}"
        )


def _masked_matches(regex: Any, content: bytes, view: View) -> Iterator[tuple[int, str]]:
    """Search the masked text, or a long line's cut could leave half of a secret."""
    if any(_matching_lines(regex, content)):
        masked = view.mask.hide(content.decode(errors="surrogateescape"))
        yield from _matching_lines(regex, masked.encode(errors="surrogateescape"))


def _matching_lines(regex: Any, content: bytes) -> Iterator[tuple[int, str]]:
    """Yield each line's number, as `read` counts it, and the text around its first match."""
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    size = len(content) - content.endswith(b"\n")
    number, at = 1, 0
    while at < len(content) and (match := regex.search(content, at)) and match.start() <= size:
        found = match.start()
        number += content.count(b"\n", at, found)
        start = content.rfind(b"\n", 0, found) + 1
        end = newline if (newline := content.find(b"\n", found)) >= 0 else len(content)
        left = max(start, min(found - _SHOWN_LINE_BYTES // 3, end - _SHOWN_LINE_BYTES))
        right = min(end, left + _SHOWN_LINE_BYTES)
        text = content[left:right].decode(errors="replace")
        yield number, "[...]" * (left > start) + text + "[...]" * (right < end)
        number, at = number + 1, end + 1


def _name(place: Place) -> str:
    name = clean(place.name)
    return name if name.isprintable() else str(place)
