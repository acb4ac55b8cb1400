"""Finding the files that a search looks at: those that git would not ignore."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from teamrunner.core.text import quote
from teamrunner.tools.builtin.disk import entered
from teamrunner.tools.builtin.paths import Place
from teamrunner.tools.builtin.patterns import Patterns
from teamrunner.tools.tool import ToolError
from teamrunner.workspace.layout import layout_of

MAX_RULES = 10_000
# Each set of rules, with the length of the path of the folder that it speaks from.
_Rules = list[tuple[int, Patterns]]


def files_under(start: Place, checkpoint: Callable[[], None]) -> Iterator[Place]:
    """Yield the regular files, a folder's own before its subfolders', following no link."""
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
        inner = []
        for entry in entries:
            checkpoint()
            if entry.name.lower() == ".git":
                continue
            if entry.is_dir(follow_symlinks=False):
                if not _ignored(rules, f"{base}{entry.name}/"):
                    inner.append((Path(entry), rules))
            elif entry.is_file(follow_symlinks=False) and not _ignored(rules, base + entry.name):
                yield Place(start.root, relative / entry.name, start.shared)
        waiting += reversed(inner)


def _rules_above(start: Place) -> _Rules:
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
        with suppress(OSError, ToolError), entered(Place(folder, PurePath(name))) as entry:
            lines += entry.read().decode("utf-8-sig", errors="replace").splitlines()
    if len(lines) > MAX_RULES:
        raise ToolError(f"the .gitignore in {quote(folder.name)} has over {MAX_RULES:,} lines")
    try:
        return [(len(_prefix(folder)), Patterns(lines))] if lines else []
    except ValueError as error:
        raise ToolError(f"cannot use the .gitignore in {quote(folder.name)}: {error}") from None


def _ignored(rules: _Rules, path: str) -> bool:
    for skip, patterns in reversed(rules):
        if (ignored := patterns.selects(path[skip:])) is not None:
            return ignored
    return False


def _prefix(folder: Path) -> str:
    return folder.as_posix().removesuffix("/") + "/"
