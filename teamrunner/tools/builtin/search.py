"""The tools `glob` and `grep`. Both match with RE2, whose time is linear for any pattern.

RE2 has no lookarounds or backreferences, and its word classes know only ASCII.
"""

import codecs
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import anyio.from_thread

from teamrunner.core.text import clean, quote
from teamrunner.tools.builtin.access import (
    MAX_FILE_BYTES,
    Workspace,
    WorkspacePath,
    first_lines,
    open_parent,
)
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.layout import layout_of

MAX_FILES = 500
MAX_MATCHES = 200
MAX_SECONDS = 60
_MAX_ALTERNATIVES = 100
_SHOWN_LINE_BYTES = 300


def glob(workspace: Workspace, pattern: str, path: str = ".") -> str:
    names = (_name(file) for file in _files(workspace, workspace.locate(path), pattern))
    shown, more = first_lines(names, MAX_FILES)
    if more:
        shown.append("[more files match; narrow the pattern or the path to see them]")
    return "\n".join(shown) or "No files match."


def grep(
    workspace: Workspace, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False
) -> str:
    regex, start = _regex(pattern, ignore_case), workspace.locate(path)
    skipped: list[WorkspacePath] = []

    def matches() -> Iterator[str]:
        for file in _files(workspace, start, glob):
            try:
                with open_parent(file) as entry:
                    content = entry.read()
            except (OSError, ToolError):
                skipped.append(file)
                continue
            if b"\0" not in content:
                for number, line in _masked_matches(regex, content, workspace):
                    yield f"{_name(file)}:{number}:{line}"
            elif file == start:
                raise ToolError(f"{file} is not UTF-8 text, so it was not searched; use bash")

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


def _files(workspace: Workspace, start: WorkspacePath, pattern: str) -> Iterator[WorkspacePath]:
    wanted = _glob_matcher(pattern, (start.root, workspace.root))
    deadline = time.monotonic() + MAX_SECONDS

    def checkpoint() -> None:
        anyio.from_thread.check_cancelled()
        if time.monotonic() > deadline:
            raise ToolError(f"the search took over {MAX_SECONDS} seconds; narrow the path")

    if not os.path.lexists(start.path):
        raise ToolError(f"there is no file or folder {start}")
    depth = len(start.relative.parts)
    for file in _files_under(start, checkpoint) if os.path.isdir(start.path) else [start]:
        name = file.name
        # Models write a pattern from the workspace as often as from `path`.
        from_start = "/".join(file.relative.parts[depth:]) or name
        matches = wanted(name) or wanted(from_start)
        if matches and workspace.readable(name) and not workspace.hides(name, file):
            yield file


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
        patterns = _Patterns(["*", *lines] if relative.startswith("!") else lines)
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


def _masked_matches(regex: Any, content: bytes, workspace: Workspace) -> Iterator[tuple[int, str]]:
    """Search the masked text, or a long line's cut could leave half of a secret."""
    if any(_matching_lines(regex, content)):
        masked = workspace.mask.hide(content.decode(errors="surrogateescape"))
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


def _name(file: WorkspacePath) -> str:
    name = clean(file.name)
    return name if name.isprintable() else str(file)


# The files that a search looks at: those that git would not ignore


MAX_RULES = 10_000
# Each set of rules, with the length of the path of the folder that it speaks from.
_Rules = list[tuple[int, "_Patterns"]]


def _files_under(start: WorkspacePath, checkpoint: Callable[[], None]) -> Iterator[WorkspacePath]:
    """Yield the regular files, a folder's own before its subfolders', following no link."""
    for relative, entries, is_ignored in folders_under(start, checkpoint):
        for entry in entries:
            checkpoint()
            if entry.is_file(follow_symlinks=False) and not is_ignored(entry.name):
                yield WorkspacePath(start.root, relative / entry.name, start.shared)


def folders_under(
    start: WorkspacePath, checkpoint: Callable[[], None]
) -> Iterator[tuple[PurePath, list[os.DirEntry[str]], Callable[[str], bool]]]:
    """Yield each folder, what it holds besides folders, and whether git ignores a name there."""
    waiting = [(start.path, _rules_above(start))]
    while waiting:
        folder, rules = waiting.pop()
        own = _rules_in(folder)
        # A venv ignores all of itself, and a search that starts in one is meant to look there.
        if not (folder == start.path != start.root and _ignored(own, f"{_prefix(folder)}\1")):
            rules = rules + own
        base, relative = _prefix(folder), folder.relative_to(start.root)
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError:
            continue
        checkpoint()
        inner, files = [], []
        for entry in entries:
            if entry.name.lower() == ".git":
                continue
            if not entry.is_dir(follow_symlinks=False):
                files.append(entry)
            elif not _ignored(rules, f"{base}{entry.name}/"):
                inner.append((Path(entry), rules))
        yield relative, files, partial(_ignored_in, rules, base)
        waiting += reversed(inner)


def _ignored_in(rules: _Rules, folder: str, name: str) -> bool:
    return _ignored(rules, folder + name)


def _rules_above(start: WorkspacePath) -> _Rules:
    """Gather rules from the top of the repository, which may lie above the workspace."""
    outwards = [start.root, *start.root.parents]
    if layout := layout_of(start.root):
        outwards = [folder for folder in outwards if folder.is_relative_to(layout.tree)]
    top = next((folder for folder in outwards if os.path.exists(folder / ".git")), start.root)
    folders = [folder for folder in reversed(start.path.parents) if folder.is_relative_to(top)]
    rules = [rule for folder in folders for rule in _rules_in(folder)]
    # A search that starts inside an ignored folder is meant to look there.
    return [rule for rule in rules if not _ignored([rule], _prefix(start.path))]


def _rules_in(folder: Path) -> _Rules:
    lines: list[str] = []
    for name in (".git/info/exclude", ".gitignore"):
        with (
            suppress(OSError, ToolError),
            open_parent(WorkspacePath(folder, PurePath(name))) as entry,
        ):
            lines += entry.read().decode("utf-8-sig", errors="replace").splitlines()
    if len(lines) > MAX_RULES:
        raise ToolError(f"the .gitignore in {quote(folder.name)} has over {MAX_RULES:,} lines")
    try:
        return [(len(_prefix(folder)), _Patterns(lines))] if lines else []
    except ValueError as error:
        raise ToolError(f"cannot use the .gitignore in {quote(folder.name)}: {error}") from None


def _ignored(rules: _Rules, path: str) -> bool:
    for skip, patterns in reversed(rules):
        if (ignored := patterns.selects(path[skip:])) is not None:
            return ignored
    return False


def _prefix(folder: Path) -> str:
    return folder.as_posix().removesuffix("/") + "/"


# Path patterns as git reads them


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


class _Patterns:
    """The lines of a .gitignore. A line that makes no sense is passed over, as git does.

    pathspec is no substitute: it judges whole paths, and on a walk that skips ignored folders it
    disagrees with git about common rules such as `!*/`, and `build/**` with an exception.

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
                    self._set.Add(_path_regex(clean(pattern).removeprefix("!")))
                    self._selects.append(not pattern.startswith("!"))
        try:
            self._set.Compile()
        except re2.error:
            raise ValueError("the patterns are too many or too long") from None

    def selects(self, path: str) -> bool | None:
        """Say what the last line that matches says, or `None`. A folder's path ends with "/"."""
        matched: Any = self._set.Match(clean(path))  # Line indexes, though the stubs say bool.
        return self._selects[max(matched)] if matched else None


def _path_regex(pattern: str) -> str:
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
